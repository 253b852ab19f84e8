"""`TiledMLP`, `TiledFusedLogitsLoss` and `sequence_tiled_compute`, against the code untiled."""

from collections import Counter
from functools import partial
from unittest import mock

import oracle
import pytest
import torch
from tile_models import autocast, gradients
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from wide_cases import wide

from zeropp.comm.mesh import Mesh
from zeropp.errors import UsageError
from zeropp.runtime.sequence_parallel.ulysses_sp import (
    TiledFusedLogitsLoss,
    TiledMLP,
    sequence_tiled_compute,
)


class TiledBlock(oracle.Block):
    def forward(self, x, shards, listed):
        if not shards:
            return super().forward(x)
        params = list(self.parameters()) if listed else None
        return TiledMLP.apply(oracle.Block.forward, self, x, shards, params)


def token_losses(model, x, y, mask=None):
    losses = F.cross_entropy(model.head(x).float().flatten(0, -2), y.flatten(), reduction="none")
    return losses.sum() if mask is None else (losses * mask.flatten()).sum()


class Tiled(oracle.Stack):
    """`shards` is a number for each rank, or None for the plain code."""

    def __init__(self, shards=None, loss="fused", recompute=None, listed=True, tied=False):
        super().__init__(2, TiledBlock, recompute)
        self.shards, self.kind, self.listed = shards, loss, listed
        if tied:
            self.head.weight = self.embed.weight

    @property
    def own_shards(self):
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        return self.shards and self.shards[rank]

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            call = partial(block, shards=self.own_shards, listed=self.listed)
            reentrant = self.recompute == "reentrant"
            x = checkpoint(call, x, use_reentrant=reentrant) if self.recompute else call(x)
        return x if self.kind == "outside" else self.loss(x, tokens)

    def loss(self, x, tokens):
        y, mask, shards = tokens.roll(1, 1), tokens > 3, self.own_shards
        params = list(self.head.parameters()) if self.listed else None
        if not shards:
            total = token_losses(self, x, y, mask)
        elif self.kind == "general":
            sharded, passed = {"x": x, "y": y, "mask": mask}, {"model": self}
            total = sequence_tiled_compute(
                token_losses, 6, shards, sharded, passed, "x", params, 0, "sum"
            )
        else:
            total = TiledFusedLogitsLoss.apply(
                token_losses, self, x, y, mask, shards, params, "sum"
            )
        return total / mask.sum()


def gradients_of(make, dtype=None, scale=1.0):
    model = oracle.build(make, 0)
    for index, weight in enumerate([0.25, -2.0]):
        with autocast(dtype):
            loss = model(model.batch(torch.Generator().manual_seed(index)))
        (loss * weight * scale).backward()
    return loss, gradients(model)


@pytest.mark.parametrize("recompute", [None, "plain", "reentrant"])
@pytest.mark.parametrize("listed", [True, False])
@pytest.mark.parametrize("loss", ["fused", "general"])
@pytest.mark.parametrize("shards", [1, 4, 50])
def test_later_factors_reach_every_gradient_with_no_engine(shards, loss, listed, recompute):
    found = gradients_of(partial(Tiled, [shards], loss, recompute, listed))
    torch.testing.assert_close(found, gradients_of(Tiled))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_backward_runs_under_the_autocast_of_forward(dtype):
    found, expected = (gradients_of(partial(Tiled, shards), dtype) for shards in ([3], None))
    torch.testing.assert_close(found, expected, rtol=0, atol=4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=["given", "cast inside"])
def test_a_loss_scale_saves_fp16_gradients_from_underflow(dtype):
    weight = nn.Parameter(torch.ones(4, dtype=dtype))
    x, y = torch.ones(1, 6, 4, dtype=dtype), torch.zeros(1, 6)

    def tiny(_, x, y):
        return (x.half() * weight.half()).float().sum() * 2.0**-30

    (TiledFusedLogitsLoss.apply(tiny, None, x, y, None, 3, [weight], "sum") * 2**20).backward()
    assert weight.grad.tolist() == [6 * 2**-10] * 4


@pytest.mark.slow
@pytest.mark.parametrize("fused", [False, True])
def test_the_gradients_of_many_tiles_are_summed_in_fp32(fused):
    """In bf16, a sum of ones stops at 256."""
    layer, x = nn.Linear(2, 2).bfloat16(), torch.ones(1, 320, 2, dtype=torch.bfloat16)
    if fused:
        out = TiledFusedLogitsLoss.apply(
            lambda m, x, _: m(x).sum(), layer, x, x, None, 320, None, "sum"
        )
    else:
        out = TiledMLP.apply(nn.Linear.forward, layer, x, 320).sum()
    out.backward()
    assert (layer.weight.grad == 320).all() and (layer.bias.grad == 320).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_weights_hooks_run_once(dtype):
    model, calls = oracle.build(partial(Tiled, [3]), 0).to(dtype), Counter()
    for name, param in model.named_parameters():
        param.register_hook(lambda _, name=name: calls.update([name]))
    model(model.batch(torch.Generator())).backward()
    assert calls == dict.fromkeys(dict(model.named_parameters()), 1)


def test_tiles_have_deepspeeds_shapes_and_a_mean_is_over_tiles():
    x, y, shapes = torch.ones(2, 7, 4), torch.zeros(2, 7), []

    def spy(*args, **kwargs):
        tensors = [each for each in (*args, *kwargs.values()) if torch.is_tensor(each)]
        shapes.append([tuple(each.shape) for each in tensors])
        return tensors[0]

    def shapes_of(result, expected):
        torch.testing.assert_close(result, torch.as_tensor(expected))
        return [shapes.pop(0) for _ in list(shapes)]

    assert shapes_of(TiledMLP.apply(spy, None, x, 3, []), x) == [[(2, n, 4)] for n in (3, 3, 1)]
    mean = TiledFusedLogitsLoss.apply(lambda *a: spy(*a).sum(), None, x, y, None, 3, [], "mean")
    assert shapes_of(mean, 56 / 3) == [[(n, 4), (n,)] for n in (5, 5, 4)]
    stacked = sequence_tiled_compute(lambda x: spy(x).sum(), 7, 3, {"x": x}, {}, "x", [], 0, None)
    assert shapes_of(stacked, [24.0, 24, 8]) == [[(2, n, 4)] for n in (3, 3, 1)]
    shapes_of(sequence_tiled_compute(spy, 7, 3, {"x": x, "y": y}, {}, "x"), 1.0)


def test_tensors_that_the_function_reaches_by_itself_get_their_gradients():
    def gradients_with(shards):
        torch.manual_seed(0)
        leaves = [
            torch.randn(*shape, requires_grad=True) for shape in [(2, 5, 3), (2, 5), (3,), (3,)]
        ]
        x, y, leaf, other = leaves
        computed = other.exp()

        def loss(closed, x, y):
            return ((x * closed).sum(-1) * y).sin().sum()

        def tiled(closed):
            return TiledFusedLogitsLoss.apply(loss, closed, x, y, None, shards, None, "sum")

        losses = [tiled(each) if shards else loss(each, x, y) for each in (leaf, computed)]
        return torch.autograd.grad(losses[0] * 3 + losses[1], leaves)

    torch.testing.assert_close(gradients_with(3), gradients_with(None))


def test_only_the_input_is_kept_for_backward():
    block, x, saved = oracle.Block(), torch.randn(2, 8, 13, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        TiledMLP.apply(oracle.Block.forward, block, x, 4)
    assert [each.data_ptr() for each in saved] == [x.data_ptr()]


def test_mistakes_are_named():
    block, x = oracle.Block(), torch.randn(2, 8, 13, requires_grad=True)
    with pytest.raises(UsageError, match="shards is 0"):
        TiledMLP.apply(oracle.Block.forward, block, x, 0)
    with pytest.raises(UsageError, match=r"y of shape \(2, 7\)"):
        TiledFusedLogitsLoss.apply(None, block, x, torch.zeros(2, 7), None, 2)
    with pytest.raises(UsageError, match="output_reduction is 'none'"):
        TiledFusedLogitsLoss.apply(None, block, x, x, None, 2, None, "none")
    with pytest.raises(UsageError, match="a tensor of one element"):
        TiledFusedLogitsLoss.apply(lambda m, x, y: m(x), block, x, x, None, 2)
    with pytest.raises(UsageError, match="must be seqlen, 9"):
        sequence_tiled_compute(block, 9, 2, {"x": x}, {}, "x")

    dropping = nn.Sequential(nn.Dropout(), block)
    output = TiledMLP.apply(nn.Sequential.forward, dropping, x, 2)
    dropping.eval()
    with pytest.raises(UsageError, match="ran differently in backward"):
        output.sum().backward()
    tiled = TiledBlock()
    others = {name: 2 * param for name, param in tiled.named_parameters()}
    with pytest.raises(UsageError, match="functional_call"):
        torch.func.functional_call(tiled, others, (x, 2, True)).sum().backward()
    output = TiledMLP.apply(oracle.Block.forward, block, edited := x * 1, 2)
    edited += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


# With an engine


def loss_outside(forward, backward, batch):
    model = getattr(forward, "module", forward)
    backward(model.loss(forward(batch), batch))


def train_and_count(make, settings, loop):
    """Also returns how often each collective ran in the last step."""
    engine, calls, submit = oracle.start(make, settings, oracle.sgd), Counter(), Mesh.submit

    def counting(mesh, what, *args, **kwargs):
        calls[str(what)] += 1
        return submit(mesh, what, *args, **kwargs)

    norms = oracle.advance(engine, range(2), loop)
    with mock.patch.object(Mesh, "submit", counting):
        norms += oracle.advance(engine, range(2, 3), loop)
    return (norms, oracle.weights(engine)), calls


@pytest.mark.slow
@pytest.mark.parametrize("recompute", [None, "plain", "reentrant"])
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("loss", ["fused", "general", "outside"])
@pytest.mark.parametrize("stage", [wide(0), wide(1), 2, 3, "3, small units"])
def test_ranks_with_different_tiles_train_as_one_process_and_send_no_more(
    ranks, stage, loss, tied, recompute
):
    small = {"stage3_max_live_parameters": 400} if stage == "3, small units" else {}
    settings = oracle.config(3 if small else stage, accumulation=2, zero=small)
    loop = loss_outside if loss == "outside" else oracle.one_backward
    make = partial(Tiled, loss=loss, recompute=recompute, tied=tied, listed=tied)
    tiled, plain = (
        ranks.run(2, train_and_count, partial(make, shards), settings, loop)
        for shards in ([5, 1], None)
    )
    expected = oracle.train_plain(make, 2, settings, oracle.sgd, loop=loop)
    oracle.assert_same([result for result, _ in tiled], expected)
    assert 0 < tiled[0][1].total() <= plain[0][1].total(), (tiled[0][1], plain[0][1])


@pytest.mark.slow
@pytest.mark.parametrize("stage", [wide(1), 3])
def test_fp16_with_a_loss_scale_trains_as_without_tiles(ranks, stage):
    settings = oracle.config(stage, accumulation=2, fp16={"enabled": True, "loss_scale": 1024})
    make = partial(Tiled, listed=False)
    tiled, plain = (
        ranks.run(2, oracle.train_sharded, partial(make, shards), settings, oracle.sgd)
        for shards in ([5, 2], None)
    )
    oracle.assert_same(tiled, plain[0], tolerance=2e-4)
