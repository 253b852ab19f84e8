"""Trainer on zeropp against the same Trainer under DDP."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hf_runs import PROBE, arguments, config_for, fine_tune, logged, samples
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, Trainer

from zeropp import CombinedOptimizer, ZeRORuntimeException
from zeropp.errors import ConfigError, UsageError

pytestmark = pytest.mark.slow

SAMPLE_CONFIGS = sorted((Path(__file__).parents[3] / "shared/data/configs").glob("*.json"))
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}


def assert_same_run(ours, theirs):
    assert (ours["wrapper"], theirs["wrapper"]) == ("zeropp", "torch")
    for name in ("loss", "grad_norm", "learning_rate", "eval_loss", "final_loss"):
        assert ours[name] == pytest.approx(theirs[name], rel=1e-4), name
    torch.testing.assert_close(ours["logits"], theirs["logits"], atol=1e-4, rtol=0)
    assert ours["generated"] == theirs["generated"]


@pytest.fixture(scope="module")
def train(pair, pretrained, tmp_path_factory):
    def run(config, ranks=pair, **changes):
        output = tmp_path_factory.mktemp("run")
        return ranks.run(fine_tune, pretrained, output, config, **changes)[0] | {"output": output}

    return run


@pytest.fixture(scope="module")
def ddp(train):
    return train(None)


@pytest.mark.parametrize(
    ("stage", "zero", "changes"),
    [
        (1, {}, {}),
        (2, {}, {}),
        (3, {}, {}),
        (3, OFFLOAD | {"offload_param": {"device": "cpu"}}, {}),
        (3, {}, {"gradient_checkpointing": True}),
        (2, {}, {"use_cpu": False}),
    ],
    ids=["1", "2", "3", "offload", "recompute", "without use_cpu"],
)
def test_trainer_logs_what_it_logs_under_ddp(train, ddp, stage, zero, changes):
    run = train(config_for(stage, **zero), **changes)
    assert len(run["loss"]) == 6 and run["born_sharded"] == (stage == 3)
    assert_same_run(run, ddp)


@pytest.mark.parametrize(
    ("optim", "library"),
    [
        ("adafactor", "transformers"),
        ("adamw_bnb_8bit", "bitsandbytes"),
        ("paged_adamw_8bit", "bitsandbytes"),
        ("adamw_torch_8bit", "torchao"),
        ("adamw_torch_4bit", "torchao"),
    ],
)
@pytest.mark.sample(
    "adafactor-transformers", "paged_adamw_8bit-bitsandbytes", "adamw_torch_4bit-torchao"
)
def test_optimizers_that_need_whole_tensors_work_by_trainers_names(train, alone, optim, library):
    pytest.importorskip(library)
    changes = {"optim": optim, "compiles": False}
    run = train(config_for(3), save_strategy="steps", save_steps=2, **changes)
    assert_same_run(run, train(None, **changes))
    checkpoint = str(run["output"] / "checkpoint-2")
    changes |= {"resume": checkpoint, "gradient_accumulation_steps": 4}
    assert train(config_for(2), alone, **changes)["loss"] == pytest.approx(run["loss"], rel=1e-4)


def two_optimizers(model):
    blocks = list(model.transformer.h.parameters())
    others = [param for param in model.parameters() if param not in set(blocks)]
    return CombinedOptimizer([torch.optim.Adafactor(blocks), torch.optim.SGD(others, 0.1)])


def test_an_optimizer_that_is_given_to_trainer_is_the_one_that_steps(train):
    run = train(config_for(3), optimizer=two_optimizers)
    assert_same_run(run, train(None, optimizer=two_optimizers))


def test_loco_stays_close(train, ddp):
    run = train(config_for(3, zero_quantized_gradients=True, zeropp_loco_param={}))
    assert run["final_loss"] != ddp["final_loss"]
    assert run["final_loss"] == pytest.approx(ddp["final_loss"], rel=5e-3)


def with_more_tokens(model):
    """New rows are drawn at random, which ranks do in their own ways, so they are then set."""
    import deepspeed

    model.resize_token_embeddings(model.config.vocab_size + 3)
    weight = model.get_input_embeddings().weight
    with deepspeed.zero.GatheredParameters(weight, modifier_rank=0), torch.no_grad():
        weight[-3:] = weight[:3]
    return model


def test_resizing_embeddings_at_stage_3(train, ddp):
    run = train(config_for(3), prepare=with_more_tokens)
    assert run["logits"].shape[-1] == ddp["logits"].shape[-1] + 3
    assert_same_run(run, train(None, prepare=with_more_tokens))


def with_lora(model):
    config = LoraConfig(target_modules=["c_attn"], modules_to_save=["ln_f"], fan_in_fan_out=True)
    return get_peft_model(model, config)


LOAD_WITHOUT_ZEROPP = """
import sys, torch
sys.modules["zeropp"] = None
from peft import PeftModel
from transformers import AutoModelForCausalLM as Model
base, adapter, out, *whole = sys.argv[1:]
models = [PeftModel.from_pretrained(Model.from_pretrained(base), adapter)]
models += [Model.from_pretrained(folder) for folder in whole]
torch.save([model(torch.arange(1, 9)[None]).logits for model in models], out)
"""


def test_saved_models_and_adapters_load_without_zeropp(train, pretrained, tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 3}
    lora = train(config_for(3), prepare=with_lora, **saving)
    assert_same_run(lora, train(None, prepare=with_lora))
    whole = [train(config_for(stage)) for stage in (2, 3)]
    folders = [pretrained, lora["output"], tmp_path / "logits", *(run["output"] for run in whole)]
    subprocess.run([sys.executable, "-c", LOAD_WITHOUT_ZEROPP, *folders], check=True)
    for logits, run in zip(torch.load(tmp_path / "logits"), [lora, *whole], strict=True):
        torch.testing.assert_close(logits, run["logits"])

    # Masters and two moments of the adapter, and nothing of the frozen model.
    checkpoint = lora["output"] / "checkpoint-3"
    trained = sum(t.numel() for t in load_file(checkpoint / "adapter_model.safetensors").values())
    shards = checkpoint.glob("global_step3/*.safetensors")
    tensors = [tensor for file in shards for tensor in load_file(file).values()]
    assert sum(t.numel() for t in tensors if t.is_floating_point()) == 3 * trained
    resumed = train(config_for(3), prepare=with_lora, resume=str(checkpoint))
    assert resumed["loss"] == pytest.approx(lora["loss"], rel=1e-6)


def test_with_local_steps_trainer_evaluates_and_saves_one_model(pair, pretrained, tmp_path):
    config = config_for(2) | {"zeropp": {"ranks_per_node": 1, "local_steps": {}}}
    runs = pair.run(fine_tune, pretrained, tmp_path, config)
    assert torch.equal(runs[0]["logits"], runs[1]["logits"])
    assert runs[0]["final_loss"] < runs[0]["loss"][0] - 0.3
    saved = AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(saved(PROBE).logits, runs[1]["logits"])


IN_CONFIG = {
    "optimizer": {
        "type": "AdamW",
        "params": dict.fromkeys(["lr", "eps", "betas", "weight_decay"], "auto"),
    },
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": dict.fromkeys(["warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto"),
    },
}


@pytest.mark.parametrize(
    ("stage", "blocks"), [(3, []), (2, ["optimizer"]), (3, ["optimizer", "scheduler"])], ids=str
)
def test_a_run_on_two_ranks_resumes_on_one(train, alone, stage, blocks):
    config = config_for(stage) | {name: IN_CONFIG[name] for name in blocks}
    whole = train(config, save_strategy="steps", save_steps=2)
    checkpoint = str(whole["output"] / "checkpoint-2")
    resumed = train(config, alone, resume=checkpoint, gradient_accumulation_steps=4)
    assert len(set(whole["learning_rate"])) > 3
    assert resumed["learning_rate"] == whole["learning_rate"]
    assert resumed["loss"] == pytest.approx(whole["loss"], rel=1e-4)
    torch.testing.assert_close(resumed["logits"], whole["logits"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("stage", [2, 3])
def test_the_best_model_is_loaded_at_the_end(train, stage):
    every_two = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 2}
    # The worst is asked for, since the best is the last and would need no loading.
    worst = {"load_best_model_at_end": True, "greater_is_better": True, "save_steps": 2}
    run = train(config_for(stage), **every_two, **worst)
    assert run["final_loss"] == pytest.approx(run["eval_loss"][0], rel=1e-6)
    assert run["final_loss"] > run["eval_loss"][2] + 0.01


def evaluate_untrained(pretrained, output, config):
    args = arguments(output, config)
    model = AutoModelForCausalLM.from_pretrained(pretrained)
    return Trainer(model, args, eval_dataset=samples(8)).evaluate()["eval_loss"]


def test_evaluating_without_training(pair, pretrained, tmp_path):
    expected = pair.run(evaluate_untrained, pretrained, tmp_path, None)
    config = config_for(3) | IN_CONFIG
    assert pair.run(evaluate_untrained, pretrained, tmp_path, config) == pytest.approx(expected)


def test_without_the_gather_flag_the_whole_model_is_saved(train):
    run = train(config_for(3, stage3_gather_16bit_weights_on_model_save=False))
    model = AutoModelForCausalLM.from_pretrained(run["output"])
    torch.testing.assert_close(model(PROBE).logits, run["logits"])


def three_steps(pretrained, output, config, **changes):
    """What three steps logged, or the error that refused them."""
    try:
        args = arguments(output, config, **{"max_steps": 3, "warmup_steps": 0} | changes)
        model = AutoModelForCausalLM.from_pretrained(pretrained)
        trainer = Trainer(model, args, train_dataset=samples(4) * 6)
        trainer.train()
    except (ConfigError, UsageError, ZeRORuntimeException) as error:
        return error
    return logged(trainer) | {"skipped": trainer.model_wrapped.skipped_steps}


def test_the_offload_guard_reaches_a_trainer_user(train, pair, pretrained, tmp_path):
    config = config_for(2, **OFFLOAD)
    for error in pair.run(three_steps, pretrained, tmp_path, config, optim="sgd"):
        assert isinstance(error, ZeRORuntimeException)
        assert "your SGD" in str(error) and "DeepSpeedCPUAdam" in str(error)
        assert '"zero_force_ds_cpu_optimizer": false' in str(error)
    allowed = config | {"zero_force_ds_cpu_optimizer": False}
    assert_same_run(train(allowed, optim="sgd"), train(None, optim="sgd"))


def test_trainer_reads_files_as_people_save_them(train, ddp, tmp_path):
    text = "// mine\n" + json.dumps(config_for("3"), indent=1).replace("true", "true,")
    (tmp_path / "ds.json").write_text(text, encoding="utf-16")
    run = train(str(tmp_path / "ds.json"))
    assert run["born_sharded"]
    assert_same_run(run, ddp)


@pytest.mark.parametrize("file", SAMPLE_CONFIGS, ids=lambda file: file.stem)
def test_configs_of_real_projects_run_as_they_are(pair, pretrained, tmp_path, file):
    config = json.loads(file.read_text())
    fp16 = config.get("fp16", {}).get("enabled") is True
    changes = {"fp16": fp16, "bf16": "bf16" in config and not fp16}
    if config["gradient_accumulation_steps"] != "auto":
        changes["gradient_accumulation_steps"] = config["gradient_accumulation_steps"]
    if "scheduler" in config:  # DeepSpeed's schedules make two updates at a rate of zero
        changes["max_steps"] = 6
    run = pair.run(three_steps, pretrained, tmp_path, str(file), **changes)[0]
    if "zero_hpz_partition_size" in config["zero_optimization"]:
        assert isinstance(run, ConfigError) and "Use one of [1, 2]" in str(run)
        config["zero_optimization"]["zero_hpz_partition_size"] = 2
        run = pair.run(three_steps, pretrained, tmp_path, config, **changes)[0]
    assert len(run["loss"]) - run["skipped"] >= 3
    assert run["loss"][-1] < run["loss"][0] - 0.05
