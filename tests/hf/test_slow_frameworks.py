"""`wall_clock_breakdown` under Trainer, and with each kind of parallelism."""

from dataclasses import replace
from unittest import mock

import expert_runs
import oracle
import pytest
import tensor_runs
import torch
import torch.distributed as dist
import transformers
from hf_runs import arguments, config_for, samples
from sequence_runs import Run, draw
from still_clock import about, still_clock

from zeropp.comm.links import HostLink

pytestmark = pytest.mark.slow
DELAY = 0.1  # for each of a step's four samples


def trainer_with_a_slow_loader(pretrained, output):
    def collate_slowly_on_rank_1(rows):
        sleep(DELAY * len(rows) * dist.get_rank())
        return transformers.default_data_collator(rows)

    config = config_for(3) | {"wall_clock_breakdown": True}
    args = arguments(output, config, num_train_epochs=1, eval_strategy="steps", eval_steps=5)
    model = transformers.AutoModelForCausalLM.from_pretrained(pretrained)
    data = {"train_dataset": samples(88), "eval_dataset": samples(4, seed=1)}
    trainer = transformers.Trainer(model, args, collate_slowly_on_rank_1, **data)
    trainer.remove_callback(transformers.PrinterCallback)
    with still_clock() as sleep:
        trainer.train()
    speed = trainer.model_wrapped.stats()["speed"]
    trainer.model_wrapped.destroy()
    return speed


def test_a_slow_loader_is_named_though_trainer_waits_in_its_own_collective(
    pair, pretrained, tmp_path
):
    speed = pair.run(trainer_with_a_slow_loader, pretrained, tmp_path)[0]
    assert (speed["findings"][0]["cause"], speed["findings"][0]["ranks"]) == ("loader", [1])
    assert speed["findings"][0]["seconds"] == about(4 * DELAY)
    assert speed["tokens_per_second"] * speed["total_seconds"] == pytest.approx(8 * 12)


def with_slow_exchanges(kind):
    """Only the links of the group's own exchanges are slow."""

    def crawl(link, *messages, exchange=HostLink._exchange):
        sleep(0.02 * (link.cargo == kind))
        exchange(link, *messages)

    top = {"wall_clock_breakdown": True, "steps_per_print": 6}
    with still_clock() as sleep, mock.patch.object(HostLink, "_exchange", crawl):
        if kind == "sequences":
            engine = Run().start(2, 2, **top)
            link = engine.mpu.sequence_group._link
            engine.set_train_batch_size(2 * engine.train_micro_batch_size_per_gpu())
            with mock.patch.object(link, "hop", replace(link.hop, crosses_nodes=True)):
                Run().advance(engine, range(3))
        else:
            settings = expert_runs.config(2, 2, zeropp={"ranks_per_node": 1}, **top)
            engine = oracle.start(expert_runs.Mixture, settings, oracle.sgd)
            oracle.advance(engine, range(6))
    engine.destroy()
    return engine.stats()["speed"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="it slows the links of CPU ranks")
@pytest.mark.parametrize("kind", ["sequences", "experts"])
def test_exchanges_count_as_communication_and_each_token_once(pair, kind):
    speed = pair.run(with_slow_exchanges, kind)[0]
    (link,) = (each for each in speed["findings"] if each["cause"] == "link")
    assert speed["communication_seconds"] > 8 * 0.02
    if kind == "sequences":  # steps 3 to 6 had batches 4 to 11
        tokens = sum(draw("packed", number)["input_ids"].numel() for number in range(4, 12)) / 4
        assert "Lower sequence_parallel_size from 2" in link["text"]
    else:
        tokens = 2 * (2 + 5)
    assert speed["tokens_per_second"] * speed["total_seconds"] == pytest.approx(tokens)


def tensor_group_with_a_slow_rank():
    settings = tensor_runs.config(2, 2, 2, wall_clock_breakdown=True, steps_per_print=10)
    with still_clock() as sleep:
        engine = oracle.start(tensor_runs.Language, settings, tensor_runs.sgd)
        first = engine.module.lm.model.layers[0]
        first.register_forward_pre_hook(lambda *_: sleep(2 * DELAY * dist.get_rank()))
        tensor_runs.advance(engine, range(10))
    engine.destroy()
    return engine.stats()["speed"]


def test_a_tensor_groups_slow_rank_is_told_from_its_peer_and_their_batch_counts_once(pair):
    speed = pair.run(tensor_group_with_a_slow_rank)[0]
    assert (speed["findings"][0]["cause"], speed["findings"][0]["ranks"]) == ("compute", [1])
    assert speed["findings"][0]["seconds"] == about(4 * DELAY)  # in two micro-batches
    assert speed["tokens_per_second"] * speed["total_seconds"] == pytest.approx(2 * (2 + 5))
    assert speed["samples_per_second"] * speed["total_seconds"] == pytest.approx(8)
