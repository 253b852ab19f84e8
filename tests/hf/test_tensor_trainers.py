"""Trainer and TRL under tensor parallelism, against DDP on as many ranks as there are groups."""

import hf_runs
import pytest
import safetensors.torch
import torch
import transformers
from expert_runs import some, wide
from hf_runs import arguments, config_for, fine_tune, logged, samples
from tensor_runs import language_model

pytestmark = pytest.mark.slow


def split(stage):
    return config_for(stage) | {"tensor_parallel": {"autotp_size": 2}}


def assert_same(ours, theirs, *folders):
    for name in "loss", "grad_norm":
        torch.testing.assert_close(ours[name], theirs[name], rtol=2e-4, atol=0)
    saved = (safetensors.torch.load_file(folder / "model.safetensors") for folder in folders)
    torch.testing.assert_close(*saved, rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("family", "stage"), some([("tied llama", 3)], [("tied llama", 3), ("qwen3", 0), ("phi3", 2)])
)
def test_trainer_matches_ddp(ranks, tmp_path, family, stage):
    base, ours, theirs = (tmp_path / name for name in ("base", "ours", "theirs"))
    language_model(family).save_pretrained(base)
    expected = ranks.run(2, fine_tune, base, theirs, None, adam_epsilon=1e-4)[0]
    for found in ranks.run(4, fine_tune, base, ours, split(stage), adam_epsilon=1e-4):
        assert_same(found, expected, ours, theirs)
        assert found["generated"] == expected["generated"]
        assert found["born_sharded"] == (stage == 3)
        assert found["final_loss"] == pytest.approx(expected["final_loss"], rel=2e-5)


def fine_tune_by_trl(base, output, config):
    import datasets
    import trl

    args = arguments(output, config, trl.SFTConfig, adam_epsilon=1e-4, bf16=False, max_steps=3)
    data = datasets.Dataset.from_list([{"input_ids": x["input_ids"].tolist()} for x in samples(24)])
    trainer = trl.SFTTrainer(str(base), args, train_dataset=data)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    trainer.save_model()
    return logged(trainer)


@wide
def test_trls_loss_reads_the_whole_head(ranks, tmp_path):
    base, ours, theirs = (tmp_path / name for name in ("base", "ours", "theirs"))
    hf_runs.make_pretrained(base)  # for its tokenizer
    language_model("qwen3").save_pretrained(base)
    expected = ranks.run(2, fine_tune_by_trl, base, theirs, None)[0]
    assert_same(ranks.run(4, fine_tune_by_trl, base, ours, split(2))[0], expected, ours, theirs)
