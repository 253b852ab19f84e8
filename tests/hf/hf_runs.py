"""Training runs through the Hugging Face libraries. Each runs on every rank."""

import os
import string
import sys

import torch
import transformers
from accelerate.state import AcceleratorState, GradientState, PartialState
from tokenizers import Regex, Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, Trainer
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

# transformers is imported first, as import sorters have it: each run here opts in late.
from zeropp.integrations import TrainingArguments
from zeropp.runtime.zero.partition_parameters import ZeroParamStatus

AUTO = {
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
}
VOCABULARY = ["<eos>", *string.ascii_lowercase, " ", ","]
PROBE = torch.arange(1, 9)[None]


def config_for(stage, **zero):
    # A threshold of 0 keeps the tiny model's blocks apart, as a real model's are.
    sizes = {"stage3_param_persistence_threshold": 0}
    gather = {"stage3_gather_16bit_weights_on_model_save": True}
    return AUTO | {"zero_optimization": {"stage": stage} | sizes | gather | zero}


def make_pretrained(folder):
    torch.manual_seed(0)
    shape = {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 64}
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    tokens = {"vocab_size": len(VOCABULARY), "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(**shape, **no_dropout, **tokens)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    letters = Tokenizer(models.WordLevel({c: i for i, c in enumerate(VOCABULARY)}, "<eos>"))
    letters.pre_tokenizer = pre_tokenizers.Split(Regex("."), "isolated")
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=letters, eos_token="<eos>", pad_token="<eos>"
    ).save_pretrained(folder)


def samples(count, seed=0):
    """Samples with different numbers of labels, so that averaging them wrongly shows."""
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(1, 9, (count, 12), generator=generator)
    labels = tokens.masked_fill(torch.arange(12) < torch.arange(count)[:, None] % 7, -100)
    return [{"input_ids": x, "labels": y} for x, y in zip(tokens, labels)]


def is_sharded(param):
    return getattr(param, "ds_status", None) is ZeroParamStatus.NOT_AVAILABLE


def start_afresh():
    """Forget the last run, which these libraries keep in globals and the environment."""
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    unset_hf_deepspeed_config()
    if bitsandbytes := sys.modules.get("bitsandbytes"):
        bitsandbytes.optim.GlobalOptimManager.get_instance().initialize()
    for name in [name for name in os.environ if name.startswith("ACCELERATE_")]:
        del os.environ[name]
    if 0 < torch.cuda.device_count() < int(os.environ.get("WORLD_SIZE", "1")):
        # Ranks share a card, and accelerate would take a rank's number for its card's.
        os.environ["ACCELERATE_BYPASS_DEVICE_MAP"] = "true"
        PartialState.wait_for_everyone = lambda _: torch.distributed.barrier()
    transformers.logging.disable_progress_bar()


def arguments(output, config, kind=TrainingArguments, **changes):
    start_afresh()
    defaults = {
        "use_cpu": not torch.cuda.is_available(),
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 2,
        "learning_rate": 1e-2,
        "weight_decay": 0.1,
        "adam_epsilon": 1e-5,
        "warmup_steps": 2,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "report_to": "none",
    }
    return kind(output_dir=str(output), deepspeed=config, **defaults | changes)


def logged(trainer):
    """Each logged quantity's values, in order."""
    history = trainer.state.log_history
    names = ("loss", "grad_norm", "learning_rate", "eval_loss")
    return {name: [float(row[name]) for row in history if name in row] for name in names}


def fine_tune(
    pretrained, output, config, prepare=None, resume=None, compiles=True, optimizer=None, **changes
):
    """20 samples on 2 ranks: each epoch ends with a step of one micro-batch, not two."""
    args = arguments(output, config, **changes)
    model = AutoModelForCausalLM.from_pretrained(pretrained)
    born_sharded = all(is_sharded(p) for p in model.parameters())
    torch.manual_seed(1)
    model = prepare(model) if prepare else model
    data = {"train_dataset": samples(20), "eval_dataset": samples(8, seed=1)}
    trainer = Trainer(model, args, **data, optimizers=(optimizer and optimizer(model), None))
    trainer.remove_callback(transformers.PrinterCallback)
    with torch.compiler.set_stance("default" if compiles else "force_eager"):  # torchao's is slow
        trainer.train(resume_from_checkpoint=resume)
    final_loss = trainer.evaluate()["eval_loss"]
    trainer.save_model()
    probe = PROBE.to(args.device)
    with torch.no_grad():
        logits = model(probe).logits.cpu()
    return logged(trainer) | {
        "wrapper": type(trainer.model_wrapped).__module__.partition(".")[0],
        "born_sharded": born_sharded,
        "final_loss": final_loss,
        "logits": logits,
        "generated": model.generate(input_ids=probe, max_new_tokens=4, pad_token_id=0).tolist(),
    }
