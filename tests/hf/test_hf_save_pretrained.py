"""Each way that scripts call `save_pretrained` on a stage-3 model writes all of it."""

import pytest
import torch
from accelerate import Accelerator
from hf_runs import arguments, config_for, samples, start_afresh
from peft import AdaLoraConfig, LoraConfig, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, PrinterCallback, Trainer, TrainerCallback

from zeropp.errors import UsageError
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
    state = engine._consolidated_16bit_state_dict()
    for way in ("consolidated", "consolidated again") if first or not lora else ():
        model.save_pretrained(folder / way)  # OpenRLHF saves an adapter on rank 0 alone
    if first:
        with pytest.raises(UsageError, match="got state_dict=None for a stage-3 model"):
            model.save_pretrained(folder / "refused", state_dict=None)
    accelerator.free_memory()


@pytest.mark.parametrize("lora", [False, True], ids=["whole", "LoRA"])
@pytest.mark.slow
def test_every_way_writes_what_the_plain_model_does(pair, pretrained, tmp_path, lora):
    pair.run(save_every_way, pretrained, lora, tmp_path)
    name = "adapter_model.safetensors" if lora else "model.safetensors"
    expected = load_file(tmp_path / "plain" / name)
    ways = "by the book", "state alone", "bare", "as under DDP", "gathered", "consolidated again"
    for way in ways:
        torch.testing.assert_close(load_file(tmp_path / way / name), expected, atol=0, rtol=0)


TARGETS = {"target_modules": ["c_attn"], "fan_in_fan_out": True}


def fewer_tokens_and_a_frozen_adapter(model):
    model.resize_token_embeddings(16)
    torch.manual_seed(1)  # resizing draws more numbers on some ranks than on others
    model = get_peft_model(model, LoraConfig(**TARGETS))
    model.add_adapter("reference", LoraConfig(**TARGETS))
    return model


def a_prompt(model):
    return get_peft_model(model, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))


def transformers_own_adapter(model):
    model.add_adapter(LoraConfig(**TARGETS))
    return model


def adalora(model):
    return get_peft_model(model, AdaLoraConfig(**TARGETS, total_step=6, init_r=4, target_r=2))


class Allocating(TrainerCallback):
    """AdaLoRA reads the gradients after the step, and zeroes some of its weights."""

    def on_optimizer_step(self, args, state, control, model, **_):
        model.base_model.update_and_allocate(state.global_step)


def train_and_save(adapt, pretrained, output, config):
    args = arguments(output, config, max_steps=3, warmup_steps=0)
    model = AutoModelForCausalLM.from_pretrained(pretrained)
    torch.manual_seed(1)
    model = adapt(model)
    callbacks = [Allocating()] if adapt is adalora else []
    trainer = Trainer(model, args, train_dataset=samples(20), callbacks=callbacks)
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    trainer.save_model()
    model.save_pretrained(output / "bare", is_main_process=args.process_index == 0)


@pytest.mark.parametrize(
    "adapt", [fewer_tokens_and_a_frozen_adapter, a_prompt, transformers_own_adapter, adalora]
)
@pytest.mark.slow
def test_trainer_saves_the_adapters_that_it_saves_under_ddp(pair, pretrained, tmp_path, adapt):
    saved = []
    for output, config in ((tmp_path / "ours", config_for(3)), (tmp_path / "ddp", None)):
        pair.run(train_and_save, adapt, pretrained, output, config)
        saved.append({f.relative_to(output): load_file(f) for f in output.rglob("*.safetensors")})
    assert len(saved[0]) >= 2
    torch.testing.assert_close(*saved, atol=1e-5, rtol=1e-4)
