"""Trainer and TRL with `tile_tokens`, against the same trainers under DDP."""

import pytest
import torch
from hf_runs import arguments, config_for, logged, samples
from ranks import Log
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer
from wide_cases import wide

from zeropp.integrations import enable

pytestmark = pytest.mark.slow

WORDS = ["to be or not", "that is the question", "whether tis nobler", "in the mind to suffer"] * 2


def mean_logit(prediction):
    return {"logit": prediction.predictions.mean().item()}


def make_trainer(kind, pretrained, output, config):
    common = {"max_steps": 2, "bf16": False, "learning_rate": 1e-3, "warmup_steps": 0}
    if kind in ("plain", "smoothed"):
        args = arguments(
            output, config, label_smoothing_factor=0.1 * (kind == "smoothed"), **common
        )
        data = {"train_dataset": samples(16), "eval_dataset": samples(6, seed=1)}
        model = AutoModelForCausalLM.from_pretrained(pretrained)
        return Trainer(model, args, **data, compute_metrics=mean_logit)

    import trl
    from datasets import Dataset

    args = arguments(output, config, trl.DPOConfig if kind == "dpo" else trl.SFTConfig, **common)
    model = AutoModelForCausalLM.from_pretrained(pretrained)
    shared = {"args": args, "processing_class": AutoTokenizer.from_pretrained(pretrained)}
    if kind == "sft":
        return trl.SFTTrainer(model, **shared, train_dataset=Dataset.from_dict({"text": WORDS}))
    pairs = Dataset.from_dict({"prompt": WORDS, "chosen": [" yes"] * 8, "rejected": [" never"] * 8})
    reference = AutoModelForCausalLM.from_pretrained(pretrained)
    return trl.DPOTrainer(model, reference, **shared, train_dataset=pairs)


def train(kind, pretrained, output, config):
    enable()
    torch.manual_seed(1)
    trainer, widths = make_trainer(kind, pretrained, output, config), []
    activation = trainer.model.transformer.h[0].mlp.act
    activation.register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[:-1].numel()))
    with Log() as said:
        trainer.train()
    figures = logged(trainer)["loss"] + logged(trainer)["grad_norm"]
    if trainer.eval_dataset:
        figures += map(trainer.evaluate().get, ["eval_loss", "eval_logit"])
    last_step = trainer.state.log_history[1]
    figures += [last_step[name] for name in ("entropy", "mean_token_accuracy") if name in last_step]
    return figures, max(widths), said.text


@pytest.mark.parametrize("kind", ["plain", wide("smoothed"), "sft", "dpo"])
def test_a_trainer_logs_what_it_does_under_ddp(pair, pretrained, tmp_path, kind):
    pytest.importorskip("trl")
    expected, untiled, _ = pair.run(train, kind, pretrained, tmp_path, None)[0]
    config = config_for(3) | {"zeropp": {"tile_tokens": 7}}
    figures, widest, said = pair.run(train, kind, pretrained, tmp_path, config)[0]
    assert figures == pytest.approx(expected, rel=2e-4)
    assert widest == 7 < untiled and "whole" not in said
