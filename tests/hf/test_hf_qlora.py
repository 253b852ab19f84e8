"""LoRA on a quantized base that `from_pretrained` loads, against the same run under DDP."""

import gc
import itertools
import subprocess
import sys
from unittest import mock

import pytest
import torch
import transformers
from hf_runs import PROBE, arguments, config_for, is_sharded, logged, samples
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from ranks import Log
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, Trainer

pytestmark = pytest.mark.slow

pytest.importorskip("bitsandbytes")

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
KINDS = {
    "nf4": NF4,
    "double, in bf16": NF4
    | {"bnb_4bit_use_double_quant": True, "bnb_4bit_quant_storage": "bfloat16"},
    "8 bits": {"load_in_8bit": True},
}
LAYERS, WIDTH = 4, 128
CODES = LAYERS * (4 + 3 * 2) * WIDTH**2  # in each layer, four squares and three oblongs


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_hidden_layers": LAYERS}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, vocab_size=16)
    folder = tmp_path_factory.mktemp("llama")
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def load(folder, kind):
    quantization = {"quantization_config": BitsAndBytesConfig(**KINDS[kind])} if kind else {}
    return AutoModelForCausalLM.from_pretrained(folder, **quantization)


def storages_alive():
    """Of every tensor in the process, whoever holds it."""
    gc.collect()
    tensors = (each for each in gc.get_objects() if issubclass(type(each), torch.Tensor))
    with torch._C.DisableTorchFunctionSubclass():
        return {t.untyped_storage() for t in tensors if torch._C._has_storage(t) and not t.is_meta}


def fine_tune(base, kind, output, config, resume=None, **changes):
    args = arguments(output, config, **{"max_steps": 3, "warmup_steps": 0} | changes)
    model = prepare_model_for_kbit_training(load(base, kind), args.gradient_checkpointing)
    weight = model.model.layers[0].mlp.up_proj.weight
    torch.manual_seed(1)
    model = get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj", "down_proj"]))
    trainer = Trainer(model, args, train_dataset=samples(24))
    trainer.remove_callback(transformers.PrinterCallback)
    assert is_sharded(weight) == bool(config and args.world_size > 1)
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model()
    with torch.no_grad():  # in training mode, since bitsandbytes may evaluate in fewer bits
        logits = model(PROBE.to(args.device)).logits.cpu()
    stats = trainer.model_wrapped.stats() if config else None
    return logged(trainer) | {"logits": logits, "stats": stats}


def assert_same_run(ours, theirs):
    assert len(set(ours["loss"])) == 3
    for name in ("loss", "grad_norm"):
        assert ours[name] == pytest.approx(theirs[name], rel=1e-4), name
    torch.testing.assert_close(ours["logits"], theirs["logits"], atol=1e-4, rtol=0)


LOAD_WITHOUT_ZEROPP = """
import sys, torch
sys.modules["zeropp"] = None
from peft import PeftModel
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
base, adapter, out = sys.argv[1:]
nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
model = AutoModelForCausalLM.from_pretrained(base, quantization_config=nf4)
model = PeftModel.from_pretrained(model, adapter).train()
torch.save(model(torch.arange(1, 9, device=model.device)[None]).logits.cpu(), out)
"""


@pytest.mark.parametrize("kind", KINDS)
def test_stage_3_gives_the_unsharded_losses(pair, llama, tmp_path, kind):
    changes = {"gradient_checkpointing": kind == "nf4"}
    ddp = pair.run(fine_tune, llama, kind, tmp_path / "ddp", None, **changes)[0]
    ours = pair.run(fine_tune, llama, kind, tmp_path / "ours", config_for(3), **changes)[0]
    if kind == "8 bits":  # it rounds activations, so after a step the order of sums shows
        assert ours["loss"][0] == pytest.approx(ddp["loss"][0], rel=1e-6)
        assert ours["grad_norm"][0] == pytest.approx(ddp["grad_norm"][0], rel=1e-4)
    else:
        assert_same_run(ours, ddp)
    if kind == "nf4":
        paths = llama, tmp_path / "ours", tmp_path / "logits"
        subprocess.run([sys.executable, "-c", LOAD_WITHOUT_ZEROPP, *paths], check=True)
        torch.testing.assert_close(torch.load(tmp_path / "logits"), ours["logits"])


def save_quantized(base, folder):
    arguments(folder, None)
    load(base, "double, in bf16").save_pretrained(folder)


def test_a_base_that_was_saved_quantized_trains_and_resumes(pair, alone, llama, tmp_path):
    base, saving = tmp_path / "base", {"save_strategy": "steps", "save_steps": 1}
    alone.run(save_quantized, llama, base)
    ours = pair.run(fine_tune, base, None, tmp_path / "ours", config_for(3), **saving)[0]
    assert_same_run(ours, pair.run(fine_tune, base, None, tmp_path / "ddp", None)[0])
    resume = {"resume": str(tmp_path / "ours/checkpoint-1"), "gradient_accumulation_steps": 4}
    resumed = alone.run(fine_tune, base, None, tmp_path / "again", config_for(3), **resume)[0]
    assert_same_run(resumed, ours)


def bytes_while_loading(base, output, config):
    """As the last weight is quantized, and once the model is loaded."""
    from bitsandbytes import functional

    def measure():
        sizes.append(sum(storage.nbytes() for storage in storages_alive() - earlier))

    def quantize(*args, **kwargs):
        if next(count) == 7 * LAYERS:
            measure()
        return original(*args, **kwargs)

    args, original = arguments(output, config), functional.quantize_4bit
    sizes, count, earlier = [], itertools.count(1), storages_alive()
    with mock.patch.object(functional, "quantize_4bit", quantize):
        model = load(base, "nf4")
    measure()
    del args, model  # transformers forgets the config with its arguments
    return sizes


def test_a_rank_holds_its_share_of_the_base(hf_ranks, llama, tmp_path):
    whole = CODES // 2 + CODES // 64 * 4  # an fp32 scale for 64 codes
    others, in_hand = 4 * WIDTH * (2 * 16 + 2 * LAYERS + 1), 4 * 2 * WIDTH**2
    for loading, loaded in hf_ranks.run(4, bytes_while_loading, llama, tmp_path, config_for(3)):
        assert whole / 4 < loaded - others < 1.05 * whole / 4
        assert loading < loaded + in_hand
    for run in hf_ranks.run(4, fine_tune, llama, "nf4", tmp_path, config_for(3), max_steps=1):
        assert whole / 4 < run["stats"]["memory"]["weights"] < 1.2 * whole / 4


def use_on_one_rank(base, output, config):
    args = arguments(output, config)
    with Log() as log, torch.no_grad():
        with args.main_process_first():
            model = load(base, "nf4").train()
        logits = model(PROBE.to(args.device)).logits.cpu() if args.process_index == 0 else None
        if args.process_index == 0:
            load(base, "nf4").save_pretrained(output / "saved")
    torch.manual_seed(1)
    model = get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj"]))
    trainer = Trainer(model, args, train_dataset=samples(8))
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return logits, logged(trainer)["loss"], log.text


def test_one_rank_may_load_call_and_save_it_before_all_train(hf_ranks, pair, llama, tmp_path):
    hf_ranks.stop()  # in new processes zeropp has yet to connect the ranks, which one alone cannot
    logits, losses, said = pair.run(use_on_one_rank, llama, tmp_path / "ours", config_for(3))[0]
    expected = pair.run(use_on_one_rank, llama, tmp_path / "ddp", None)[0]
    assert torch.equal(logits, expected[0])
    assert losses == pytest.approx(expected[1], rel=1e-4)
    assert f"{CODES // 2 + CODES // 16:,} bytes of its weights are now whole" in said
    saved = [load_file(tmp_path / run / "saved/model.safetensors") for run in ("ours", "ddp")]
    torch.testing.assert_close(*saved, rtol=0, atol=0)
