"""Sequence parallelism on NCCL: its results, and what a steady step asks of the hosts."""

from unittest import mock

import pytest
import torch.distributed as dist
from sequence_runs import Run, assert_same, build, draw, slices
from stand_in import counting

from zeropp.comm.control import Control


class WithPlainExperts(Run):
    """To choose a kernel for them, transformers would ask the card for its memory's clock."""

    def model(self):
        model = super().model()
        model.set_experts_implementation("eager")
        return model


@pytest.mark.parametrize(
    ("family", "kind", "size", "stage"), [("gpt_oss", "packed", 2, 3), ("mistral", "padded", 4, 2)]
)
def test_it_trains_as_one_process_does(ranks, family, kind, size, stage):
    run = WithPlainExperts(family, kind, recompute="non-reentrant")
    results = ranks.run(4, run.on_slices, size, stage, zeropp={"ranks_per_node": 2})
    assert_same(results, run.in_one_process())


class Deep(Run):
    def model(self):
        return build("mistral", num_hidden_layers=self.steps)


def count_a_steady_step(depth, stage):
    engine = Deep(steps=depth).start(2, stage)
    engine.set_train_batch_size(engine.train_micro_batch_size_per_gpu())
    loader = iter(slices([draw("packed", dist.get_rank())] * 2, engine.mpu))
    for batch in loader:
        with (
            mock.patch.object(Control, "agree", autospec=True, side_effect=Control.agree) as agree,
            counting() as counts,
        ):
            engine.backward(engine(**batch, labels=batch["shift_labels"]).loss)
            engine.step()
    return counts.host_waits, agree.call_count


@pytest.mark.parametrize("stage", [2, 3])
def test_more_layers_make_the_host_wait_no_more(ranks, stage):
    shallow, deep = (ranks.run(2, count_a_steady_step, depth, stage) for depth in (1, 3))
    assert deep == shallow
