"""The way of tokens to their experts, and of the results back.

Note [Routes]
A token takes the expert group's hops outermost first. At each hop it is copied once to every member
behind which it has any expert, with its choices and their weights. So it crosses to a node once,
and then to each of that node's ranks once, however many of their experts it uses. Results come back
the same way, and are added up before each hop. Each direction is the other's backward.

The sizes of all messages follow from counts that each rank makes of its own tokens. The group
shares those on the device, and reading them is the only time that the host waits.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from zeropp.comm.collective import Action
from zeropp.comm.expert_group import ExpertGroup
from zeropp.plan.topology import fan_out
from zeropp.training.first_order import first_order_only
from zeropp.training.runtime import Runtime


class _Copies:
    """Copies of some rows, sorted by where they go."""

    def __init__(self, targets: Tensor, nowhere: int, count: int) -> None:
        """Each row has a row of `targets`. `count` of all those are below `nowhere`."""
        self.choices = targets.flatten().argsort(stable=True)[:count]
        self._sources = self.choices // targets.shape[1]
        of_each_row = (targets < nowhere).sum(1)
        self._by_row, self._starts = self.choices.argsort(), of_each_row.cumsum(0) - of_each_row

    def of(self, rows: Tensor) -> Tensor:
        return rows.index_select(0, self._sources)

    def add_up(self, copies: Tensor) -> Tensor:
        """Sum each row's copies. Unlike `index_add_`, this adds in fp32 and in a fixed order."""
        if not len(copies):
            return copies.new_zeros(len(self._starts), copies.shape[1])
        return torch.nn.functional.embedding_bag(
            self._by_row, copies.detach().contiguous(), self._starts, mode="sum"
        )


@dataclass(frozen=True)
class _Crossing:
    """How many rows this rank sends to each member of one hop, and gets from each."""

    group: ExpertGroup
    depth: int
    sent: list[int]
    received: list[int]


@dataclass(frozen=True)
class _Leg:
    """One hop of a route, or with no `crossing` its end, from a rank to that rank's experts."""

    name: str
    runtime: Runtime
    copies: _Copies
    crossing: _Crossing | None

    def carry(self, outward: bool, in_backward: bool, tensors: list[Tensor]) -> list[Tensor]:
        if outward:
            tensors = list(map(self.copies.of, tensors))
        if way := self.crossing:
            what = (Action.TO_EXPERTS if outward else Action.FROM_EXPERTS)(self.name, way.depth)
            if in_backward:
                what = Action.IN_BACKWARD(what)
                self.runtime.reach_exchange(())
            sizes = (way.sent, way.received) if outward else (way.received, way.sent)
            tensors = way.group.trade(what, way.depth, tensors, *sizes)
        return tensors if outward else list(map(self.copies.add_up, tensors))


class _Carried(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leg: _Leg, outward: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.leg, ctx.outward, ctx.wanted = leg, outward, [each.requires_grad for each in tensors]
        ctx.save_for_backward(tensors[0].new_empty(0))
        results = leg.carry(outward, False, list(tensors))
        ctx.mark_non_differentiable(*(r for r, wanted in zip(results, ctx.wanted) if not wanted))
        return tuple(results)

    @staticmethod
    @first_order_only("Expert parallelism")
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        # Unpacking makes a recompute, and the unit's gathers, come before this on every rank.
        _ = ctx.saved_tensors
        given = [grad for grad, wanted in zip(grads, ctx.wanted, strict=True) if wanted]
        carried = iter(ctx.leg.carry(not ctx.outward, True, given))
        return None, None, *(next(carried) if wanted else None for wanted in ctx.wanted)


def _any_of(targets: Tensor, nowhere: int) -> Tensor:
    """Return a flag for each row and each target below `nowhere`: whether the row has it."""
    flags = targets.new_zeros(len(targets), nowhere + 1, dtype=torch.bool)
    return flags.scatter_(1, targets.long(), True)[:, :nowhere]


class Route:
    """One call of a layer's experts. With no `group`, this rank runs all of them by itself."""

    def __init__(
        self, name: str, runtime: Runtime, group: ExpertGroup | None, experts: int
    ) -> None:
        self._name, self._runtime, self._group, self._experts = name, runtime, group, experts
        self._hops, self._part = (group.hops, group.part) if group else ([], 0)
        self._each = experts // fan_out(self._hops)
        self.own = slice(self._part * self._each, (self._part + 1) * self._each)
        # After the hops from a depth on, a token is on a rank whose part equals that of its expert
        # modulo this: see Note [Hops].
        self._moduli = [fan_out(self._hops[depth:]) for depth in range(len(self._hops) + 1)]
        self._legs: list[_Leg] = []

    def to_experts(
        self, states: Tensor, chosen: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, list[int]]:
        """Return a row for each use of this rank's experts, sorted by expert.

        That is the hidden states, the experts and their weights, and how many rows each expert has.
        """
        chosen = chosen.clamp(max=self._experts).int()  # which stands for no expert, from here on
        *by_hop, by_expert = np.split(self._share_counts(chosen), np.cumsum(self._moduli[:-1]), 1)
        loads = by_expert.sum(0).tolist()
        if self._group:
            self._group.loads[self._name] = loads
        for depth in reversed(range(len(self._hops))):
            crossing, size = self._crossing(depth, by_hop[depth]), self._hops[depth].size
            members = self._residues(chosen, depth) // self._moduli[depth + 1]
            targets = torch.where(
                _any_of(members, size), torch.arange(size, device=chosen.device), size
            )
            copies = _Copies(targets, size, sum(crossing.sent))
            states, chosen, weights = self._go(copies, crossing, states, chosen, weights)
            is_ours = self._residues(chosen, depth) == self._part % self._moduli[depth]
            chosen = torch.where(is_ours, chosen, self._experts)
        sizes = loads[self.own]
        copies = _Copies(chosen, self._experts, sum(sizes))
        (states,) = self._go(copies, None, states)
        chosen, weights = (each.flatten().gather(0, copies.choices) for each in (chosen, weights))
        return states, chosen.long(), weights, sizes

    def back(self, results: Tensor) -> Tensor:
        """Return the sum of the `results` for each of this rank's own tokens."""
        for leg in reversed(self._legs):
            (results,) = _Carried.apply(leg, False, results)
        return results

    def _go(self, copies: _Copies, crossing: _Crossing | None, *tensors: Tensor) -> Any:
        self._legs.append(_Leg(self._name, self._runtime, copies, crossing))
        return _Carried.apply(self._legs[-1], True, *tensors)

    def _residues(self, chosen: Tensor, depth: int) -> Tensor:
        """Return each choice's part modulo that of `depth`, or the modulus for no expert."""
        modulus = self._moduli[depth]
        return torch.where(chosen < self._experts, chosen // self._each % modulus, modulus)

    def _share_counts(self, chosen: Tensor) -> np.ndarray:
        """Return a row for each rank: its tokens for each residue of each hop, then each expert."""
        counts = [
            _any_of(self._residues(chosen, depth), modulus).sum(0)
            for depth, modulus in enumerate(self._moduli[:-1])
        ]
        uses = chosen.flatten().long()
        loads = uses.new_zeros(self._experts + 1).scatter_add_(0, uses, torch.ones_like(uses))
        table = own = torch.cat([*counts, loads[:-1]]).int()
        if self._group:
            table = self._group.all_gather(Action.COUNT_TOKENS(self._name), own, counted=False)
        on_host = table.view(-1, len(own)).cpu().numpy()
        if failure := self._runtime.model.mesh.world.queue.failure:
            raise failure  # an aborted collective leaves garbage in its output
        return on_host

    def _crossing(self, depth: int, counts: np.ndarray) -> _Crossing:
        assert self._group is not None
        hop, modulus, behind = self._hops[depth], *self._moduli[depth : depth + 2]
        # By now each member has the tokens of the `behind` ranks that it reaches by the outer hops.
        by_member = counts.reshape(-1, hop.size, behind, hop.size, behind)[self._part // modulus]
        rows = by_member[..., self._part % behind].sum(1)  # from each member, to each
        sent, received = rows[hop.position].tolist(), rows[:, hop.position].tolist()
        return _Crossing(self._group, depth, sent, received)
