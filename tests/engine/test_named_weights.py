"""`engine.named_weights` gives the plain model's state dict, in bounded bytes and memory."""

import itertools
import weakref
from functools import partial
from unittest import mock

import oracle
import packed_models
import pytest
import torch
import torch.distributed as dist
from oracle import Stack, config, sgd
from torch import nn

import zeropp
from zeropp.errors import UsageError
from zeropp.training import copies

BF16 = {"bf16": {"enabled": True}}


class Varied(Stack):
    def __init__(self):
        super().__init__()
        self.head.weight = self.embed.weight
        self.blocks[1].up.requires_grad_(False)
        self.blocks[1].register_buffer("table", torch.rand(3))
        self.register_buffer("count", torch.tensor(7))
        self.register_buffer("scratch", torch.zeros(2), persistent=False)


def sent(engine):
    stats = engine.stats()
    return stats["bytes_inside_node"] + stats["bytes_across_nodes"]


def stream_after_a_step(settings):
    engine = oracle.start(Varied, settings)
    model, moved, kept = engine.module, [], []
    oracle.advance(engine, range(1))
    model.blocks[0].up.bias.data.add_(1)  # an edit that no master has taken in
    engine.empty_partition_cache()
    before = sent(engine)
    with zeropp.zero.GatheredParameters(model.parameters()):
        whole = sent(engine) - before
        state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for dtype in (None, torch.float32, torch.float16):
        before = sent(engine)
        kept.append((dtype, list(engine.named_weights(dtype))))
        moved.append(sent(engine) - before)
    trained = dict(engine.named_weights(exclude_frozen_parameters=True))
    assert state.keys() - trained.keys() == {"blocks.1.up.weight", "blocks.1.up.bias"}
    oracle.advance(engine, range(1, 2))  # which must leave the copies as they are
    for dtype, pairs in kept:
        expected = {n: t.to(dtype) if dtype and n != "count" else t for n, t in state.items()}
        torch.testing.assert_close(dict(pairs), expected, rtol=0, atol=0)
        assert len(pairs) == len(state)
        assert all(type(t) is torch.Tensor and not t.requires_grad for _, t in pairs)
    Varied().load_state_dict(dict(kept[0][1]))
    return whole, moved


@pytest.mark.parametrize(
    ("size", "settings"),
    [
        *(pytest.param(2, config(stage, **BF16), id=f"stage {stage}") for stage in range(4)),
        pytest.param(3, config(3), id="stage 3, fp32"),
        pytest.param(4, config(3, zero={"zero_hpz_partition_size": 2}), id="stage 3, hpZ"),
        pytest.param(
            2,
            config(2, zero={"offload_optimizer": {"device": "cpu"}}, zeropp={"overlap_step": True}),
            id="stage 2, overlapped",
        ),
    ],
)
def test_it_gives_copies_of_the_state_dict_for_one_gather(ranks, size, settings):
    results = ranks.run(size, stream_after_a_step, settings)
    whole = sum(each for each, _ in results)
    moved = [sum(column) for column in zip(*(each for _, each in results))]
    assert max(moved) <= whole
    assert moved[2] * (1 if "bf16" in settings else 2) == moved[0]  # it travels in the narrower


def wide_layers(bias):
    return nn.Sequential(*(nn.Linear(128, 128, bias) for _ in range(5)))


def wide_blocks():
    return Stack(5, partial(oracle.Block, 128, 128))


def memory_while_streaming(make):
    """In largest units: the most that was ever allocated, and what was ahead of the caller."""
    engine = oracle.start(make, config(3))
    unit = 4 * max(each.numel for each in engine._runtime.model.units)
    alive, peaks, ahead, allocate = weakref.WeakSet(), [], [], copies._with_own_piece

    def held():
        return sum(storage.nbytes() for storage in alive) / unit

    def watched(home, dtype):
        alive.add((flat := allocate(home, dtype)).untyped_storage())
        peaks.append(held())
        return flat

    with mock.patch.object(copies, "_with_own_piece", watched):
        for _, tensor in engine.named_weights():
            ahead.append(held() - tensor.nbytes / unit)
    return max(peaks), max(ahead[1:])


# Where each tensor is a whole unit, the loop variable and the next tensor leave no room for more.
@pytest.mark.parametrize(
    ("make", "prefetches"),
    [(wide_blocks, True), (partial(wide_layers, True), True), (partial(wide_layers, False), False)],
)
def test_it_prefetches_within_two_units(ranks, make, prefetches):
    for peak, ahead in ranks.run(2, memory_while_streaming, make):
        assert peak <= 2
        assert (ahead > 0.99) == prefetches


def stop_early(kept, model, step):
    if dist.is_initialized():
        weights = kept["engine"].named_weights()
        list(itertools.islice(weights, 3 + step))
        if dist.get_rank() == 0:  # the others' are never closed
            weights.close()
        kept[step] = weights


def train_and_stop_early(stage):
    kept = {"engine": (engine := oracle.start(Stack, config(stage), sgd))}
    norms = oracle.advance(engine, range(3), between=partial(stop_early, kept))
    weights = engine.named_weights()
    next(weights)
    trained = oracle.weights(engine)
    oracle.advance(engine, range(1))
    with pytest.raises(UsageError, match="would mix two versions"):
        next(weights)
    with pytest.raises(UsageError, match="floating-point torch.dtype"):
        engine.named_weights("bf16")
    return norms, trained


@pytest.mark.parametrize("stage", [2, 3])
def test_stopping_early_is_safe_and_stepping_in_the_middle_is_refused(ranks, stage):
    expected = oracle.train_plain(Stack, 2, config(stage), sgd)
    oracle.assert_same(ranks.run(2, train_and_stop_early, stage), expected)


def stream_an_edit_inside_a_block():
    engine = oracle.start(Stack, config(3, **BF16))
    bias = engine.module.head.bias
    with zeropp.zero.GatheredParameters(bias):
        bias.data.add_(1)  # as when adapters are merged for an inference server
        return torch.equal(dict(engine.named_weights())["head.bias"], bias)


def test_it_shows_the_edits_of_an_open_block(ranks):
    assert all(ranks.run(2, stream_an_edit_inside_a_block))


def stream_with_local_steps(stage, inside_block):
    settings = config(stage, zeropp={"local_steps": {"every": 8}, "shard_size": 1})
    engine = oracle.start(Stack, settings, sgd)
    oracle.advance(engine, range(2))
    own = oracle.weights(engine)
    with zeropp.zero.GatheredParameters(engine.module.head.bias, enabled=inside_block):
        return own, {name: tensor.cpu() for name, tensor in engine.named_weights()}


@pytest.mark.parametrize(("stage", "inside_block"), [(2, False), (3, False), (3, True)])
def test_with_local_steps_it_gives_the_mean(ranks, stage, inside_block):
    (first, found), (second, _) = ranks.run(2, stream_with_local_steps, stage, inside_block)
    assert not torch.equal(first["head.bias"], second["head.bias"])
    mean = {name: (first[name] + second[name]) / 2 for name in first}
    torch.testing.assert_close(found, mean, rtol=0, atol=0)


def stream_packed(bases, stage):
    make = partial(packed_models.Model, bases)
    expected = oracle.build(make, 0).state_dict()
    engine = oracle.start(make, config(stage), sgd)
    found = dict(engine.named_weights(torch.float16))
    assert found.keys() == expected.keys()
    for name, tensor in found.items():
        if ".base." not in name or name.endswith("bias"):
            assert torch.equal(tensor.cpu(), expected[name].half()), name
        elif type(expected[name]) is torch.Tensor:
            assert packed_models.bits(tensor) == packed_models.bits(expected[name]), name
        else:
            assert torch.equal(tensor.dequantize().cpu(), expected[name].dequantize()), name


@pytest.mark.slow
@pytest.mark.parametrize("stage", [2, 3])
def test_packed_weights_come_as_they_are_stored(ranks, stage):
    pytest.importorskip("bitsandbytes")
    pytest.importorskip("torchao")
    ranks.run(2, stream_packed, [*packed_models.MIXED, packed_models.TORCHAO[0]], stage)


def stream_in_own_dtypes(stage):
    engine = oracle.start(Stack, config(stage))
    return dict(engine.named_weights(torch.float16 if dist.get_rank() else torch.bfloat16))


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.slow
def test_ranks_may_ask_for_different_dtypes(ranks, stage):
    plain = oracle.build(Stack, 0).state_dict()
    for found, dtype in zip(
        ranks.run(2, stream_in_own_dtypes, stage), (torch.bfloat16, torch.half)
    ):
        expected = {name: tensor.to(dtype) for name, tensor in plain.items()}
        torch.testing.assert_close(found, expected, rtol=0, atol=0, check_device=False)
