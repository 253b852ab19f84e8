"""In real saves, client state comes back equal, or every rank refuses it at once."""

import random

import drawn_values
import oracle
import pytest
import torch
import torch.distributed as dist
from torch import nn

import zeropp
from zeropp.errors import CheckpointError


def save_drawn(folder, stage):
    engine = oracle.start(lambda: oracle.Stack(depth=1), oracle.config(stage))
    drawer = drawn_values.Drawer(random.Random(dist.get_rank()))
    state = nn.BatchNorm1d(2).state_dict()  # so the outermost dict has an attribute too
    state.update({str(index): drawer.value() for index in range(40)})
    engine.save_checkpoint(folder, client_state=state, async_save=stage == 3)
    drawn_values.assert_same(engine.load_checkpoint(folder)[1], state)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.slow
def test_drawn_values_come_back_on_each_rank(ranks, tmp_path, stage):
    ranks.run(2, save_drawn, tmp_path, stage)


def save_copies(folder):
    engine = oracle.start(lambda: oracle.Stack(depth=1), oracle.config(2))
    rank, zeros = dist.get_rank(), torch.zeros(2, 1 << 17)
    state = {
        "average": zeros,
        "own": torch.full([3], rank),
        "turned": torch.zeros(1 + rank, 2 - rank),
    }
    engine.save_checkpoint(folder, client_state=state)
    torch.testing.assert_close(engine.load_checkpoint(folder)[1], state, rtol=0, atol=0)
    return zeros.nbytes


def test_what_all_ranks_hold_is_written_once(ranks, tmp_path):
    size = ranks.run(2, save_copies, tmp_path)[0]
    assert size < sum(path.stat().st_size for path in tmp_path.rglob("*.safetensors")) < 2 * size


def tied():
    model = oracle.Stack(depth=1)
    model.head.weight = model.embed.weight
    model.head.weight.note = "tied"
    return model


def save_sharded(folder, stage):
    engine = oracle.start(tied, oracle.config(stage))
    oracle.advance(engine, range(1))
    model, weight = engine.module, engine.module.head.weight
    state = {"model": model.state_dict(), "own": weight, "adam": engine.optimizer.state[weight]}
    with pytest.raises(CheckpointError, match=r"client_state\['hook'\] cannot.*on rank 1"):
        engine.save_checkpoint(folder, client_state={"hook": dist.get_rank() and print} | state)
    assert not any(folder.iterdir())
    dist.barrier()

    engine.save_checkpoint(folder, client_state=state)
    loaded = engine.load_checkpoint(folder)[1]
    own, weights = loaded["own"], loaded["model"]
    assert (type(own), own.requires_grad, vars(own)) == (nn.Parameter, True, {"note": "tied"})
    assert own.data_ptr() == weights["head.weight"].data_ptr() == weights["embed.weight"].data_ptr()
    assert own.untyped_storage().nbytes() == own.nbytes  # and not its whole bucket
    assert weights._metadata == state["model"]._metadata
    moment = zeropp.utils.safe_get_full_optimizer_state(weight, "exp_avg")
    assert torch.equal(loaded["adam"]["exp_avg"], moment.cpu())
    with zeropp.zero.GatheredParameters(model.parameters()):
        expected = {name: value.cpu() for name, value in model.state_dict().items()}
        torch.testing.assert_close(dict(weights), expected, rtol=0, atol=0)


@pytest.mark.parametrize("stage", [2, 3])
def test_sharded_values_come_back_as_plain_ones(ranks, tmp_path, stage):
    ranks.run(2, save_sharded, tmp_path, stage)
