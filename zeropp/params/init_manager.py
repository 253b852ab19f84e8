"""The manager of the parameters that `zero.Init` has sharded and no engine has adopted yet.

There are no units yet, so each parameter is sharded alone, and `initialize` repacks them. One
module's parameters are whole at a time: those being built, or those last touched, such as by a
parent's initialiser. When the next module's turn comes, they are sharded from rank 0's values.

Note [Crossing the bus]
A model is usually built on the host, and its initialisers must run there to draw the numbers of a
plain build, while its shards and NCCL are on the device. So values cross the bus only where they
are needed: to the device from the one rank whose values count, and to the host on a rank that
reads them. An operation that sets every value, as loading and most initialisers do, reads none.

Note [Experts on one rank]
With expert parallelism, one layer's experts may be more than every rank can spare the memory for.
So a tensor of them is sharded as soon as it is made, and is whole only on the rank whose values
count: rank 0 while an initialiser fills it, or the modifier of `GatheredParameters`. Another rank
that reads it in such a block has it gathered for all. An engine takes it over a part at a time.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from zeropp import torch_private
from zeropp.comm import heap, routes, timeouts
from zeropp.comm.collective import Action, Collective
from zeropp.comm.mesh import Mesh
from zeropp.comm.world import current_world
from zeropp.config import ConfigSource
from zeropp.formats import Element
from zeropp.params.built_pulls import BuiltOffer
from zeropp.params.gathered import has_modifier, pin_for_modifier
from zeropp.plan import policy
from zeropp.plan.bucket import Buffer
from zeropp.plan.grid import Grid
from zeropp.plan.layout import full_shape
from zeropp.plan.owners import Span
from zeropp.plan.packed import BYTES
from zeropp.plan.topology import own_range, owners
from zeropp.state import file_store, managers, parameter
from zeropp.state.store import MemoryStore, Store


@dataclass(eq=False)
class _Record:
    """A parameter's values are in its `shard`, or else `on_device`, or else in the parameter."""

    name: str
    param: weakref.ref[nn.Parameter]
    module: int  # the number of the module that registered it
    place: policy.Place  # where the shard is kept
    shard: Store | None = None
    on_device: Tensor | None = None  # whole, but not yet asked for on the host
    pins: int = 0
    holds_experts: bool = False  # see Note [Experts on one rank]
    # While such a tensor is pinned on one rank only: that rank, and this rank's shard from before.
    lent: tuple[int, Store] | None = None


def _keep(shard: Tensor, place: policy.Place) -> Store:
    heap.limit_growth()  # the whole weights that were sharded before this one have been freed
    if place.disk is None:
        return MemoryStore(shard)
    store = file_store.zeros(Buffer(len(shard), Element.of(shard.dtype), place))
    store.write(shard)
    return store


class InitManager(managers.Manager):
    def __init__(self, grid: Grid | None) -> None:
        """Parameters are sharded along the rows of `grid`, or over all ranks if it is None."""
        self.open_blocks, self._grid = 0, grid
        self._records = WeakIdKeyDictionary()
        self._whole: dict[_Record, None] = {}  # neither sharded nor pinned, oldest first
        # Modules get numbers because an `id` may be reused after a module dies, on some ranks only.
        self._module_numbers = WeakIdKeyDictionary()
        self._numbers = itertools.count()
        self._mesh: Mesh | None = None
        self._timeout_seconds = 0.0

    def connect(self, config: ConfigSource) -> Mesh:
        """Meet the other ranks, for a block whose `config` may have a timeout. Collective."""
        configured = timeouts.configured(config)
        if configured or not self.open_blocks:
            self._timeout_seconds = configured or timeouts.default_seconds()
        self.mesh.control.timeout_seconds = self._timeout_seconds
        return self.mesh

    @property
    def mesh(self) -> Mesh:  # type: ignore[override]
        # Blocks that end while a RankError passes must not wait again, for a new world.
        world = current_world(even_if_failed=True)
        if self._mesh is None or self._mesh.world is not world:
            self._mesh = Mesh.of_hosts(world, self._timeout_seconds).connect(grid=self._grid)
            self._whole, self._offer = {}, BuiltOffer(self._mesh)
            # Ranks name modules to each other by number, whatever each built in an earlier world.
            self._module_numbers, self._numbers = WeakIdKeyDictionary(), itertools.count()
        return self._mesh

    # Building

    def admit(
        self,
        param: nn.Parameter,
        name: str,
        module: nn.Module,
        place: policy.Place,
        experts: bool = False,
    ) -> None:
        number = self._module_numbers.setdefault(module, next(self._numbers))
        self._make_room(number, [])
        record = self._records[param] = _Record(name, weakref.ref(param), number, place)
        self._whole[record] = None
        parameter.mark_sharded(param, param.shape)
        managers.set_manager(param, self)
        if experts:
            record.holds_experts = True
            self._shard(param, source=0)

    def shard_all(self) -> None:
        self._shard_whole(list(self._whole), spare_viewed=False)
        heap.trim()

    def _make_room(self, module: int, operands: list[Tensor]) -> None:
        """Shard the whole parameters, except those of `module`, `operands` and any with a view."""
        in_use = {id(operand) for operand in operands}
        others = [r for r in self._whole if r.module != module and id(r.param()) not in in_use]
        self._shard_whole(others, spare_viewed=True)

    def _shard_whole(self, records: list[_Record], spare_viewed: bool) -> None:
        """Shard `records`. With `spare_viewed`, skip any that may yet be written through a view.

        Whether there is a view, and even whether the parameter still exists, can depend on when
        each rank's garbage collector ran. So the ranks pool what they see, and act on that.
        """
        if not records:
            return
        params = [record.param() for record in records]
        seen = {
            (index, "gone" if param is None else "viewed")
            for index, param in enumerate(params)
            if param is None or (spare_viewed and torch_private.holders(param) > 1)
        }
        seen = self.mesh.all_reduce_object(Action.SHARD(records[0].name), seen, set.union)
        for index, (record, param) in enumerate(zip(records, params, strict=True)):
            if param is None or (index, "gone") in seen:
                del self._whole[record]
            elif (index, "viewed") not in seen:
                self._shard(param, source=0)

    def cast(self, param: nn.Parameter, dtype: torch.dtype) -> None:
        record = self._records[param]
        if record.shard is not None:
            if record.shard.dtype != dtype:
                record.shard = _keep(record.shard.read().to(dtype), record.place)
            parameter.release(param, param.new_empty(0, dtype=dtype))

    # As a manager

    def in_use(self, param: nn.Parameter) -> bool:
        return self.open_blocks > 0 or (param in self._records and self._records[param].pins > 0)

    def summon(self, param: nn.Parameter, operands: list[Tensor]) -> Tensor:
        record, is_traced = self._records[param], torch.jit.is_tracing()
        with torch_private.outside_jit_trace():
            self._call_in(param)
            if not record.pins and not pin_for_modifier(param):
                if not is_traced:  # a trace is run at once, and cannot ask for its weights
                    self._make_room(record.module, operands)
                self._gather(param)
                self._whole[record] = None
            self._show(param)
        return param

    def read(self, param: nn.Parameter) -> Tensor:
        record = self._records[param]
        if record.shard is None or has_modifier():
            return super().read(param)
        what = Action.READ(f"{record.name} of module {record.module}")
        return self.mesh.read(
            what,
            lambda: self._joined(param),
            lambda: self._offer.pull(what, record, full_shape(param)),
            patient=True,  # a rank that has gone on may drop the model
        )

    def overwrite(self, param: nn.Parameter, fill: Callable[[Tensor], object]) -> None:
        record = self._records[param]
        self._call_in(param)
        if not record.pins and not pin_for_modifier(param):
            self._make_room(record.module, [])
            self.mesh.barrier(Action.OVERWRITE(record.name, tuple(full_shape(param))))
            if record.holds_experts:
                if self.mesh.rank == 0:
                    values = param.new_empty(full_shape(param), requires_grad=param.requires_grad)
                    fill(values)
                    parameter.bind(param, values.data)
                self._shard(param, source=0)
                return
        if parameter.is_released(param):
            values = param.new_empty(full_shape(param), requires_grad=param.requires_grad)
            fill(values)  # if this raises, the old values are still there
            parameter.bind(param, values.data)
            record.shard = record.on_device = None
        else:
            fill(param)
        if not record.pins:
            self._whole[record] = None

    def pin(self, params: list[nn.Parameter], modifier_rank: int | None) -> None:
        for param in params:
            record = self._records[param]
            if record.holds_experts and record.shard and modifier_rank is not None:
                self._lend(param, modifier_rank)
            else:
                self._gather(param)
            self._whole.pop(record, None)
            record.pins += 1
            # On a GPU, showing a parameter that was built on the host copies it over the bus. In
            # a block with a modifier, as when loading, the other ranks seldom read it and the
            # modifier often only overwrites it. So there it stays released until it is first read.
            crosses_bus = param.is_cpu and policy.has_own_memory(self.mesh.world.device)
            if modifier_rank is None or not crosses_bus:
                self._show(param)
            vars(param)["ds_status"] = parameter.ZeroParamStatus.AVAILABLE

    def unpin(self, params: list[nn.Parameter], modifier_rank: int | None) -> None:
        for param in params:
            record = self._records[param]
            record.pins -= 1
            if not record.pins:
                self._shard(param, modifier_rank or 0)
            elif modifier_rank is not None:
                self.mesh.broadcast(Action.SHARE(record.name), self._values(param), modifier_rank)

    def local_values(self, param: nn.Parameter) -> Tensor:
        record = self._records[param]
        shard = record.lent[1] if record.lent else record.shard
        return shard.read() if shard else self._cut(self._values(param), record.place)

    def hand_over(self, param: nn.Parameter) -> Tensor:
        self._gather(param)
        values = self._values(param)
        self._whole.pop(self._records.pop(param), None)
        return values

    def hand_over_parts(self, param: nn.Parameter, parts: Sequence[range]) -> Iterator[Tensor]:
        record, mesh = self._records[param], self.mesh
        if record.shard is None:
            yield from super().hand_over_parts(param, parts)
            return
        shard = record.shard.read()
        index = own_range(mesh.shards, mesh.hops).start
        for part in parts:
            span = Span(part.start, len(part), len(shard) * mesh.shards)
            values, own = (
                shard.new_empty(len(part), device=mesh.world.device),
                span.within(index, mesh.shards),
            )
            if own:
                first = part.start + own.start - index * len(shard)
                values[own.start : own.stop] = shard[first : first + len(own)]
            what = Action.GATHER_BUILT(record.name, tuple(full_shape(param)))
            mesh.run(what, functools.partial(routes.to_everyone, mesh, [(span, values)]))
            yield values
        del self._records[param]

    # Moving one parameter's values

    def _values(self, param: nn.Parameter) -> Tensor:
        """Return the whole values of a parameter that is not sharded, wherever they are."""
        on_device: Tensor | None = self._records[param].on_device
        return param.data if on_device is None else on_device

    def _shard(self, param: nn.Parameter, source: int) -> None:
        record, mesh = self._records[param], self.mesh
        if record.holds_experts:
            shape = full_shape(param)
            shard = param.new_zeros(-(-shape.numel() // mesh.shards), device=mesh.world.device)
            own = self._values(param).reshape(-1) if mesh.rank == source else None
            self._carry(Action.SHARD(record.name), routes.to_shards, param, shard, own, source)
            shard, record.lent = shard.to(record.place.device), None
        else:
            values = self._values(param)
            if mesh.rank == source:
                whole = values.to(mesh.world.device)
            else:
                whole = values.new_empty(values.shape, device=mesh.world.device)
            mesh.broadcast(Action.SHARD(record.name), whole, source)
            shard, shape = self._cut(whole, record.place), whole.shape
        record.shard, record.on_device = _keep(shard, record.place), None
        self._whole.pop(record, None)
        self._offer.add(record)
        parameter.mark_sharded(param, shape)
        parameter.release(param, param.new_empty(0))

    def _lend(self, param: nn.Parameter, rank: int) -> None:
        """Gather the parameter on `rank` only: see Note [Experts on one rank]. Collective."""
        record, shape, device = self._records[param], full_shape(param), self.mesh.world.device
        assert record.shard is not None
        shard = record.shard.read().to(device)
        whole = shard.new_empty(shape.numel()) if self.mesh.rank == rank else None
        what = Action.GATHER_BUILT(record.name, tuple(shape))
        self._carry(what, routes.to_owners, param, shard, whole, rank)
        record.lent, record.shard = (rank, record.shard), None
        record.on_device = None if whole is None else whole.view(shape).data

    def _call_in(self, param: nn.Parameter) -> None:
        """If this rank needs a parameter that is lent to another, have all ranks gather it."""
        if (lent := self._records[param].lent) and lent[0] != self.mesh.rank:
            pin_for_modifier(param)

    def _carry(
        self,
        what: Collective,
        direction: Callable[[Mesh, list[routes.Move]], None],
        param: nn.Parameter,
        shard: Tensor,
        whole: Tensor | None,
        rank: int,
    ) -> None:
        """Move values between every rank's `shard` and the flat `whole`, which only `rank` has."""
        mesh = self.mesh
        span = Span(0, full_shape(param).numel(), len(shard) * mesh.shards)
        route = routes.plan_route(span, owners(mesh.hops).index(rank), mesh.hops)
        move = routes.Move(route, shard[: len(route.piece)], whole)
        mesh.run(what, lambda: direction(mesh, [move]))
        mesh.world.queue.confirm_results()

    def _cut(self, whole: Tensor, place: policy.Place) -> Tensor:
        """Return this rank's shard of `whole`, padded so that all ranks' have one size."""
        mesh = self.mesh
        own = own_range(-(-whole.numel() // mesh.shards) * mesh.shards, mesh.hops)
        values = whole.reshape(-1)[own.start : own.stop]
        shard = whole.new_zeros(len(own), device=place.device)
        shard[: len(values)] = values
        return shard

    def _gather(self, param: nn.Parameter) -> None:
        """All-gather the parameter's shards into its record's `on_device`. Collective."""
        record = self._records[param]
        if record.lent:
            (rank, record.shard), record.lent = record.lent, None
            whole, record.shard = self._joined(param), None
            if rank != self.mesh.rank:  # which has it already, and may have edited it
                record.on_device = whole
        elif record.shard is not None:
            record.on_device, record.shard = self._joined(param), None

    def _joined(self, param: nn.Parameter) -> Tensor:
        record, shape = self._records[param], full_shape(param)
        shard = record.shard.read().view(BYTES)  # NCCL lacks some of the dtypes of packed weights
        whole = self.mesh.join(Action.GATHER_BUILT(record.name, tuple(shape)), shard)
        self.mesh.world.queue.confirm_results()
        return whole.view(record.shard.dtype)[: shape.numel()].view(shape).data

    def _show(self, param: nn.Parameter) -> None:
        """Move the gathered values from `on_device` into the parameter, on this rank alone."""
        record = self._records[param]
        if record.on_device is not None:
            parameter.bind(param, record.on_device.to(param.device))
            record.on_device = None
