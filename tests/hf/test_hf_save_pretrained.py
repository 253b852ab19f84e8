"""Each way that scripts call `save_pretrained` on a stage-3 model writes all of it."""

import pytest
import torch
from accelerate import Accelerator
from hf_runs import start_afresh
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from zeropp.integrations import ZeroppPlugin
from zeropp.zero import GatheredParameters


def build(pretrained, lora):
    model = AutoModelForCausalLM.from_pretrained(pretrained)
    torch.manual_seed(1)
    config = LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False)
    return get_peft_model(model, config) if lora else model


def save_every_way(pretrained, lora, folder):
    start_afresh()
    build(pretrained, lora).save_pretrained(
        folder / "plain", is_main_process=torch.distributed.get_rank() == 0
    )
    accelerator = Accelerator(deepspeed_plugin=ZeroppPlugin(zero_stage=3))
    model, first = build(pretrained, lora), accelerator.is_main_process
    loader = torch.utils.data.DataLoader(range(4))
    engine, *_ = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)

    state = accelerator.get_state_dict(engine)
    model.save_pretrained(folder / "by the book", is_main_process=first, state_dict=state)
    model.save_pretrained(folder / "state alone", state_dict=accelerator.get_state_dict(model))
    model.save_pretrained(folder / "bare")
    model.save_pretrained(
        folder / "as under DDP", is_main_process=first, state_dict=model.state_dict()
    )
    with GatheredParameters([p for p in model.parameters() if p.requires_grad]):
        if first:
            model.save_pretrained(folder / "gathered")
    engine._consolidated_16bit_state_dict()
    model.save_pretrained(folder / "given None", state_dict=None)
    if first:
        model.save_pretrained(folder / "alone")  # as OpenRLHF saves an adapter
        model.save_pretrained(folder / "all alone", state_dict=accelerator.get_state_dict(engine))
    accelerator.wait_for_everyone()
    accelerator.free_memory()


@pytest.mark.parametrize("lora", [False, True], ids=["whole", "LoRA"])
@pytest.mark.slow
def test_every_way_writes_what_the_plain_model_does(pair, pretrained, tmp_path, lora):
    pair.run(save_every_way, pretrained, lora, tmp_path)
    name = "adapter_model.safetensors" if lora else "model.safetensors"
    expected = load_file(tmp_path / "plain" / name)
    ways = "by the book", "state alone", "bare", "as under DDP", "gathered", "given None"
    for way in (*ways, "alone", "all alone"):
        torch.testing.assert_close(load_file(tmp_path / way / name), expected, atol=0, rtol=0)
