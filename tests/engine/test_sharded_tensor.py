"""Any operation on a sharded tensor gives what it gives on the whole one."""

import ctypes
import random

import oracle
import pytest
import torch
from idioms import seen_on_host

from zeropp.comm.mesh import Mesh
from zeropp.comm.world import current_world
from zeropp.plan.owners import Span
from zeropp.state.sharded import ShardedTensor
from zeropp.state.shards import Cell, InMemory, Layout, ShardGroup

SHAPE = 6, 5

# Each takes two tensors that are cut alike, one that is cut otherwise, and a plain one.
LOCAL = [
    lambda a, b, c, w: a * b + w,
    lambda a, b, c, w: torch.where(w > 0, a, 2 * b).double(),
    lambda a, b, c, w: a.addcdiv_(b, w.abs() + 1, value=0.5),
    lambda a, b, c, w: a.lerp_(w[0], 0.25).clamp_(min=w[:, :1]),
    lambda a, b, c, w: torch.maximum(a, b, out=b),
    lambda a, b, c, w: a.view(-1).mul_(2).view(5, 6).sign(),
    lambda a, b, c, w: a.masked_fill_(b > 0, 3).copy_(a.to(torch.bfloat16)),
    lambda a, b, c, w: a[1:4, ::2].mul_(0.5),
    lambda a, b, c, w: a.t().unbind()[2].fill_(1),
    lambda a, b, c, w: a.index_fill_(1, torch.tensor([1, 3], device=w.device), 2),
    lambda a, b, c, w: torch.zeros_like(a).add_(a.new_ones(5)).pow(2),
    lambda a, b, c, w: torch._foreach_add_([a, c], [b, w], alpha=0.5),
    lambda a, b, c, w: torch._foreach_addcmul([a, b], [b, b], [w, a], torch.tensor([1.0, 2.0])),
    lambda a, b, c, w: a.clone().unsqueeze_(0).squeeze_(0),
    lambda a, b, c, w: torch.frexp(a),
    lambda a, b, c, w: [(old := a.data), setattr(a, "data", b * 2), old],
]
REDUCING = [
    lambda a, b, c, w: [a.sum(), a.mean(), a.max(), a.min(), a.amax((0, 1), keepdim=True)],
    lambda a, b, c, w: [a.norm(p) for p in (0, 1, 2, 3, float("inf"), -float("inf"), "fro")],
    lambda a, b, c, w: [(a > 1).any(), (a > -9).all(), (a > 0).sum(), a.relu().count_nonzero()],
    lambda a, b, c, w: torch.dot(a.view(-1), b.flatten()),
    lambda a, b, c, w: torch._foreach_norm([a, w, c, b]),
    lambda a, b, c, w: a.div_(a.norm() + 1),
]
GATHERING = [
    lambda a, b, c, w: a + c,
    lambda a, b, c, w: c.sub_(a),
    lambda a, b, c, w: w.add_(a),
    lambda a, b, c, w: [
        a.sum(0),
        a.mean(-1, keepdim=True),
        a.max(1).values,
        a.std(),
        a.norm(dim=0),
    ],
    lambda a, b, c, w: a.addmm_(b, c.t() @ w, alpha=0.1),
    lambda a, b, c, w: a[:2].add_(a[2:4]),
    lambda a, b, c, w: [a.__setitem__(b > 0, 0), a.__setitem__(b[:, 0] > 0, w[0])],
    lambda a, b, c, w: [torch.cat([a, w]), a.t().reshape(-1), a[2, 3], a.sort().values],
    lambda a, b, c, w: torch.tensor([torch.equal(a, a.clone()), torch.equal(a, b), bool(a[0, 0])]),
    lambda a, b, c, w: a.view(torch.int32).sub_(1 << 23).view(torch.float32),
    lambda a, b, c, w: torch._foreach_mul_([w, a.t()], [a, c.t()]),
    lambda a, b, c, w: setattr(w, "data", a + 1),
    lambda a, b, c, w: a.sum(dim=0, keepdim=True) + a[None].expand(2, 6, 5),
]
OPERATIONS = LOCAL + REDUCING + GATHERING


def operands(group, seed):
    """Without a `group` they are plain. Some ranks have no piece of one or the other."""
    generator, draw = torch.Generator().manual_seed(seed), random.Random(seed)
    values = [torch.randn(SHAPE, generator=generator).to(oracle.device()) for _ in range(4)]
    if group is None:
        return values
    first, other = (Span(start, 30, 72) for start in draw.sample(range(43), 2))

    def sharded(whole, span):
        layout = Layout("a tensor", [span], group)
        piece = layout.cut(whole).clone()
        return ShardedTensor.of(Cell(layout, InMemory(piece), whole.dtype, whole.device), SHAPE)

    return [*map(sharded, values, (first, first, other)), values[3]]


def connect(ranks_per_node):
    return ShardGroup(Mesh.of_hosts(current_world()).connect(ranks_per_node))


def play(seeds, ranks_per_node=None):
    group, seen = ranks_per_node and connect(ranks_per_node), []
    for seed in seeds:
        tensors, draw = operands(group, seed), random.Random(seed)
        with torch.inference_mode(seed % 5 == 0):
            for operation in [OPERATIONS[seed % len(OPERATIONS)], *draw.sample(OPERATIONS, 2)]:
                seen.append(seen_on_host([operation(*tensors), tensors]))
    return seen


@pytest.mark.parametrize(("size", "ranks_per_node"), [(1, 1), (2, 2), (3, 3), (4, 2)])
@pytest.mark.sample("1-1", "3-3", "4-2")
@pytest.mark.slow
def test_drawn_operations_give_torchs_results(ranks, size, ranks_per_node):
    seeds = range(size * 100, size * 100 + 2 * len(OPERATIONS))
    for seen in ranks.run(size, play, seeds, ranks_per_node):
        torch.testing.assert_close(seen, play(seeds), rtol=1e-5, atol=1e-5)


def traffic():
    group, found = connect(2), []
    for operation in OPERATIONS:
        presence, tensors = group.mesh.world._presence, operands(group, 0)
        before = presence.agreements, group.bytes_gathered
        operation(*tensors)
        found.append((presence.agreements > before[0], group.bytes_gathered > before[1]))
    return found


def test_only_the_last_rule_gathers(ranks):
    found = ranks.run(2, traffic)[0]
    assert found[: len(LOCAL)] == [(False, False)] * len(LOCAL)
    assert [gathers for _, gathers in found[len(LOCAL) :]] == [False] * len(REDUCING) + [
        True
    ] * len(GATHERING)


def draw_random_numbers(sharded):
    tensor = operands(connect(2) if sharded else None, 0)[0]
    torch.manual_seed(3)
    return seen_on_host(
        [torch.randn_like(tensor), tensor.clone().normal_(), tensor.bernoulli_(0.5)]
    )


def test_random_numbers_are_those_of_one_process(ranks):
    torch.testing.assert_close(*(ranks.run(2, draw_random_numbers, each) for each in (True, False)))


def write_through_a_pointer():
    group = connect(2)
    tensor = operands(group, 0)[0]
    ctypes.memset(tensor.data_ptr(), 0, 4 * 29)
    group.reshard()
    return tensor.is_dense, tensor.count_nonzero().item()


@pytest.mark.skipif(torch.cuda.is_available(), reason="the host writes through the pointer")
def test_a_kernel_that_takes_a_pointer_works_on_the_whole_tensor(ranks):
    assert ranks.run(2, write_through_a_pointer) == [(True, 1)] * 2
