"""Running a function on tiles of its inputs, and each tile again when backward reaches it.

Note [Tiles in the graph]
Every tile builds its own part of the real graph, so hooks, `torch.autograd.grad` and weights that
nobody has listed all work, and autograd delivers one gradient to each weight after the last tile.
But the graph keeps none of a tile's tensors. The first one that backward asks for runs the tile
again, as far as its last saved tensor, which for an MLP leaves out the last product.

The whole inputs are saved once, before any tile runs. Non-reentrant checkpointing stops its own
recompute at the last tensor that a layer saves. So a layer that ends in a tiled MLP is recomputed
only up to the MLP, and the tiles' recompute takes the place of the rest. A reentrant one runs the
whole layer, and its backward follows at once. There the last tile keeps its tensors, as backward
starts with that tile and would only make them again.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from zeropp import torch_private
from zeropp.errors import UsageError
from zeropp.sequence.tiles import graphs
from zeropp.sequence.tiles.units import OneCall
from zeropp.training.randomness import RandomState
from zeropp.training.saved_tensors import hooks_beneath_stage_3


def run_tiles(
    function: Callable[..., Any],
    inputs: Sequence[Tensor],
    size: int,
    dim: int = 0,
    weights: Sequence[Tensor] = (),
) -> list[Any]:
    """Return what `function` makes of each tile: `size` places along `dim` of all the `inputs`.

    `weights` are the tensors that all tiles use. Leaving one out costs only precision in 16 bits.
    """
    call, device = OneCall(weights), inputs[0].device
    with call.forward(inputs), graphs.autocast(device, graphs.autocast_dtype(device)):
        if not torch.is_grad_enabled():
            return [function(*tile) for tile in _split(inputs, size, dim)]
        count = -(-inputs[0].shape[dim] // size)
        # A sum of two is rounded once either way.
        sums = _WideSums([*weights, *call.parts] if count > 2 else ())
        inputs = sums.attach(inputs)
        job = _Job(function, inputs, size, dim, call, weights)
        # A recompute that is not reentrant has hooks open, which expect forward's tensors again.
        is_reentrant = torch_private.autograd_is_running() and hooks_beneath_stage_3() is None
        outputs = []
        for index, tile in enumerate(_split(inputs, size, dim)):
            first_number, recomputed = torch_private.next_node_number(), _Tile(job, index)
            if is_reentrant and index == count - 1:
                outputs.append(function(*tile))
            else:
                with graphs.saving(recomputed.pack, recomputed.unpack):
                    outputs.append(function(*tile))
            sums.divert(outputs[-1], first_number, tile)
        return outputs


def _split(inputs: Sequence[Tensor], size: int, dim: int) -> Iterator[tuple[Tensor, ...]]:
    return zip(*(each.split(size, dim) for each in inputs), strict=True)


class _Keep(torch.autograd.Function):
    """Saves tensors through whatever hooks are open, for as long as its node lives."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        return anchor.clone()


class _Job:
    """What the tiles of one call share. Only their graphs hold it, so it ends with the last."""

    def __init__(
        self,
        function: Callable[..., Any],
        inputs: Sequence[Tensor],
        size: int,
        dim: int,
        call: OneCall,
        weights: Sequence[Tensor],
    ) -> None:
        self.function, self.call, self.device = function, call, inputs[0].device
        self.autocast_dtype = graphs.autocast_dtype(self.device)
        self._size, self._dim = size, dim
        self._weight_ids = {*map(id, weights)} - {id(torch_private.view_base(x)) for x in inputs}
        self._differentiable = [each.requires_grad for each in inputs]
        self._versions = [(_without_memory(each), torch_private.version(each)) for each in inputs]
        anchor = torch.empty(0, device="cpu", requires_grad=True)
        self._kept = _Keep.apply(anchor, *(each.detach() for each in inputs))
        self._unpacked: Sequence[Tensor] | None = None

    def kind_of(self, saved: Tensor) -> tuple[object, ...]:
        """What must be the same in a recompute. That includes which weight a tensor is, if any."""
        base = torch_private.view_base(saved)
        original = torch_private.leaf_copied_to(base)
        source = id(base if original is None else original)
        return saved.shape, saved.dtype, source in self._weight_ids and source

    def tile(self, index: int) -> list[Tensor]:
        if self._unpacked is None:  # checkpointing lets a tensor be unpacked only once
            self._unpacked = self._kept.grad_fn.saved_tensors
        for watched in self._versions:
            graphs.check_unedited(*watched)
        start, dim = index * self._size, self._dim
        length = min(self._size, self._unpacked[0].shape[dim] - start)
        return [
            each.narrow(dim, start, length).detach().requires_grad_(differentiable)
            for each, differentiable in zip(self._unpacked, self._differentiable, strict=True)
        ]


def _without_memory(tensor: Tensor) -> Tensor:
    """Return an empty tensor whose version follows that of `tensor`."""
    alias = tensor.detach()
    alias.data = alias.new_empty(0)
    return alias


class _HasAllItNeeds(Exception):
    """Ends the recompute of a tile."""


class _Tile:
    """The saved-tensor hooks of one tile."""

    def __init__(self, job: _Job, index: int) -> None:
        self._job, self._index = job, index
        self._random = RandomState(job.device)
        self._kinds: list[object] = []  # of the tensors that it saved
        self._recomputed: dict[int, Tensor] = {}

    def pack(self, tensor: Tensor) -> int:
        self._kinds.append(self._job.kind_of(tensor))
        return len(self._kinds) - 1

    def unpack(self, position: int) -> Tensor:
        if position not in self._recomputed:
            self._recompute()
        return self._recomputed.pop(position)

    def _recompute(self) -> None:
        job, saved, kinds = self._job, [], []

        def keep(tensor: Tensor) -> None:
            saved.append(tensor.detach())
            kinds.append(job.kind_of(tensor))
            if len(saved) == len(self._kinds):
                raise _HasAllItNeeds

        tile = job.tile(self._index)
        with (
            contextlib.suppress(_HasAllItNeeds),
            job.call.recompute(),
            self._random.restored(),
            graphs.autocast(job.device, job.autocast_dtype),
            torch.enable_grad(),
            graphs.saving(keep, _never_unpacked),
        ):
            job.function(*tile)
        if kinds != self._kinds:
            raise UsageError(
                "A tile ran differently in backward than in forward. Between the two, do not "
                "change what its function does, as by `eval()`, switching adapters or swapping "
                "weights, which `torch.func.functional_call` does."
            )
        self._recomputed = dict(enumerate(saved))
        saved.clear()  # `keep` may outlive this call, in a graph that a hook has held on to


def _never_unpacked(_: None) -> Tensor:
    raise UsageError("A tiled function cannot take gradients of its own values while it runs.")


class _WideSums:
    """Adds up the tiles' gradients of 16-bit weights in fp32.

    Autograd would add them in 16 bits, where a sum of 256 like terms stops growing. So hooks take
    them off their edges, and a node that comes before all the tiles hands over the sums.
    """

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self._weights = [w for w in dict.fromkeys(weights) if w.requires_grad and w.itemsize == 2]
        self._places: dict[tuple[Any, int], int] = {}  # of a weight's edge, in `_weights`
        self._sums = _Sums()
        self._carrier = 0  # the input that passes through the node

    def attach(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        floats = [index for index, each in enumerate(inputs) if each.is_floating_point()]
        if not (self._weights and floats):
            return inputs
        self._carrier = index = max(floats, key=lambda index: inputs[index].requires_grad)
        carried = _HandOver.apply(self._sums, inputs[index], *self._weights)
        edges = carried.grad_fn.next_functions[1:]
        self._places = {edge: place for place, edge in enumerate(edges)}
        return [*inputs[:index], carried, *inputs[index + 1 :]]

    def divert(self, output: Any, first_number: int, tile: Sequence[Tensor]) -> None:
        if not self._places:
            return
        exits = list(graphs.exits_of(output, first_number))
        carrier = get_gradient_edge(tile[self._carrier]).node
        if not any(each.target is carrier for each in exits):
            return  # backward may never reach the node that hands the sums over
        for node, position, target, target_output in exits:
            if (place := self._places.get((target, target_output))) is not None:
                node.register_hook(self._sums.taker(position, place))


class _Sums:
    def __init__(self) -> None:
        self._graph: int | None = None
        self._by_place: dict[int, Tensor] = {}

    def of_this_backward(self) -> dict[int, Tensor]:
        if self._graph != torch_private.running_graph():  # an earlier one may have left some
            self._graph, self._by_place = torch_private.running_graph(), {}
        return self._by_place

    def taker(self, position: int, place: int) -> Callable[..., Any]:
        def take(grads: tuple[Tensor | None, ...], _: Any) -> Any:
            if (grad := grads[position]) is None or grad.is_sparse:
                return None
            sums = self.of_this_backward()
            sums[place] = sums[place].add_(grad) if place in sums else grad.float()
            return (*grads[:position], None, *grads[position + 1 :])

        return take


class _HandOver(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sums: _Sums, carrier: Tensor, *weights: Tensor) -> Tensor:
        ctx.sums, ctx.dtypes = sums, [each.dtype for each in weights]
        return carrier.view_as(carrier)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        sums = ctx.sums.of_this_backward()
        narrowed = (sums.pop(at).to(to) if at in sums else None for at, to in enumerate(ctx.dtypes))
        return None, grad, *narrowed
