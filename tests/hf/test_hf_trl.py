"""TRL's trainers on zeropp against the same trainers under DDP."""

import pytest
import torch
from hf_runs import PROBE, arguments, config_for, logged
from transformers import AutoModelForCausalLM, AutoTokenizer

import zeropp.integrations
from zeropp.integrations import enable

pytestmark = pytest.mark.slow

WORDS = ["to be", "or not to be", "that is", "the question", "whether tis", "nobler", "in", "mind"]


def trl_run(kind, pretrained, output, config):
    import trl
    from datasets import Dataset
    from peft import LoraConfig

    enable()
    common = {"max_steps": 4, "bf16": False, "learning_rate": 1e-3, "warmup_steps": 0}
    args = arguments(output, config, trl.DPOConfig if kind == "dpo" else trl.SFTConfig, **common)
    model = AutoModelForCausalLM.from_pretrained(pretrained)
    tokenizer = AutoTokenizer.from_pretrained(pretrained)
    shared = {"model": model, "args": args, "processing_class": tokenizer}
    torch.manual_seed(1)
    if kind == "dpo":
        pairs = {"prompt": WORDS, "chosen": [" yes"] * 8, "rejected": [" never"] * 8}
        reference = AutoModelForCausalLM.from_pretrained(pretrained)
        data = Dataset.from_dict(pairs)
        trainer = trl.DPOTrainer(**shared, ref_model=reference, train_dataset=data)
    else:
        lora = LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True) if kind == "lora" else None
        data = Dataset.from_dict({"text": WORDS})
        trainer = trl.SFTTrainer(**shared, train_dataset=data, peft_config=lora)
    trainer.train()
    # Once the weights are gathered, ranks may stop generating at different lengths.
    length = 2 + 3 * args.process_index
    with trl.models.unwrap_model_for_generation(trainer.model_wrapped, trainer.accelerator) as m:
        tokens = m.generate(input_ids=PROBE, max_new_tokens=length, synced_gpus=False)
    return logged(trainer), tokens.tolist()


@pytest.mark.parametrize("kind", ["sft", "lora", "dpo"])
def test_trl_at_stage_3_logs_what_it_logs_under_ddp(pair, pretrained, tmp_path, kind):
    pytest.importorskip("trl")
    expected = pair.run(trl_run, kind, pretrained, tmp_path, None)
    runs = pair.run(trl_run, kind, pretrained, tmp_path, config_for(3))
    for (log, tokens), (expected_log, expected_tokens) in zip(runs, expected, strict=True):
        assert log["loss"][-1] < log["loss"][0]
        assert log["loss"] == pytest.approx(expected_log["loss"], rel=1e-4)
        assert log["grad_norm"] == pytest.approx(expected_log["grad_norm"], rel=1e-3)
        assert tokens == expected_tokens


def start_teacher(config):
    zeropp.integrations.enable()
    import deepspeed

    engine, *_ = deepspeed.initialize(args=None, model=torch.nn.Linear(2, 2), config=config)
    return engine.zero_optimization_stage()


def test_a_teacher_takes_the_training_config_as_ms_swift_passes_it(pair):
    zero = {"stage": 0, "zero_quantized_gradients": True}
    assert pair.run(start_teacher, {"train_batch_size": 2, "zero_optimization": zero}) == [0, 0]


def test_dpo_with_quantized_gradients_though_its_reference_is_at_stage_0(
    pair, pretrained, tmp_path
):
    pytest.importorskip("trl")
    config = config_for(2, zero_quantized_gradients=True, zeropp_loco_param={})
    log, _ = pair.run(trl_run, "dpo", pretrained, tmp_path, config)[0]
    assert log["loss"][-1] < 0.9 * log["loss"][0]
