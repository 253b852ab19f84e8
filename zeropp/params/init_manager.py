"""The manager of the parameters that `zero.Init` has sharded and no engine has adopted yet.

There are no units yet, so each parameter is sharded alone, and `initialize` repacks them. One
module's parameters are whole at a time: those being built, or those last touched, such as by a
parent's initialiser. When the next module's turn comes, they are sharded from rank 0's values.

Note [Crossing the bus]
A model is usually built on the host, and its initialisers must run there to draw the numbers of a
plain build, while its shards and NCCL are on the device. So values cross the bus only where they
are needed: to the device from the one rank whose values count, and to the host on a rank that
reads them. An operation that sets every value, as loading and most initialisers do, reads none.
"""

import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from zeropp import torch_private
from zeropp.comm import heap, timeouts
from zeropp.comm.collective import Action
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
from zeropp.plan.packed import BYTES
from zeropp.plan.topology import own_range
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
        return self._mesh

    # Building

    def admit(self, param: nn.Parameter, name: str, module: nn.Module, place: policy.Place) -> None:
        number = self._module_numbers.setdefault(module, next(self._numbers))
        self._make_room(number, [])
        record = self._records[param] = _Record(name, weakref.ref(param), number, place)
        self._whole[record] = None
        parameter.mark_sharded(param, param.shape)
        managers.set_manager(param, self)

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
        if not record.pins and not pin_for_modifier(param):
            self._make_room(record.module, [])
            self.mesh.barrier(Action.OVERWRITE(record.name, tuple(full_shape(param))))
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
        return record.shard.read() if record.shard else self._cut(self._values(param), record.place)

    def hand_over(self, param: nn.Parameter) -> Tensor:
        self._gather(param)
        values = self._values(param)
        self._whole.pop(self._records.pop(param), None)
        return values

    # Moving one parameter's values

    def _values(self, param: nn.Parameter) -> Tensor:
        """Return the whole values of a parameter that is not sharded, wherever they are."""
        on_device: Tensor | None = self._records[param].on_device
        return param.data if on_device is None else on_device

    def _shard(self, param: nn.Parameter, source: int) -> None:
        record, mesh = self._records[param], self.mesh
        values = self._values(param)
        if mesh.rank == source:
            whole = values.to(mesh.world.device)
        else:
            whole = values.new_empty(values.shape, device=mesh.world.device)
        mesh.broadcast(Action.SHARD(record.name), whole, source)
        record.shard, record.on_device = _keep(self._cut(whole, record.place), record.place), None
        self._whole.pop(record, None)
        self._offer.add(record)
        parameter.mark_sharded(param, whole.shape)
        parameter.release(param, param.new_empty(0))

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
        if record.shard is not None:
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
