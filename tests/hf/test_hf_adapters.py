"""PEFT's adapters, trained and saved by Trainer at stage 3, against the same under DDP."""

from unittest import mock

import pytest
import torch
from hf_runs import arguments, config_for, samples
from peft import AdaLoraConfig, LoraConfig, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file
from transformers import (
    AutoModelForCausalLM,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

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
    saving = {"save_strategy": "steps", "save_steps": 2}
    args = arguments(output, config, max_steps=3, warmup_steps=0, **saving)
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
        files = output.rglob("adapter_model.safetensors")
        saved.append({file.relative_to(output): load_file(file) for file in files})
    assert len(saved[0]) >= 3
    torch.testing.assert_close(*saved, atol=1e-5, rtol=1e-4)


def save_as_a_node_of_its_own(pretrained, output):
    """With `save_on_each_node`, each node's first rank writes to that node's disk."""
    with mock.patch.object(TrainingArguments, "should_save", True):
        folder = output / f"node{torch.distributed.get_rank()}"
        args = arguments(folder, config_for(3), max_steps=1, warmup_steps=0)
        model = AutoModelForCausalLM.from_pretrained(pretrained)
        trainer = Trainer(fewer_tokens_and_a_frozen_adapter(model), args, train_dataset=samples(8))
        trainer.remove_callback(PrinterCallback)
        trainer.train()
        trainer.save_model()
    files = folder.rglob("adapter_model.safetensors")
    return {file.relative_to(folder): load_file(file) for file in files}


@pytest.mark.slow
def test_each_node_that_saves_gets_the_adapters(pair, pretrained, tmp_path):
    first, second = pair.run(save_as_a_node_of_its_own, pretrained, tmp_path)
    assert len(first) == 2
    torch.testing.assert_close(second, first, rtol=0, atol=0)
