"""What `optimizer.state` shows of the state that an engine has cut into pieces.

Note [The client's state]
Each tensor there is a sharded one that reads and writes the updater's own, so an edit in place
takes effect at once. Any other edit, such as removing an entry or setting a count, is found by
comparing the entries with what we put there, before the state is next used. Only the ranks that
have a piece of a parameter know what state it has, so the entries are made at the first look after
each step, when the ranks pool that or one pulls it. A script that never looks pays nothing.
"""

import functools
import itertools
import operator
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zeropp import torch_private
from zeropp.comm.collective import Action
from zeropp.errors import UsageError
from zeropp.optim.client_updater import COUNTER, SHARED, is_torchs
from zeropp.optim.nesting import StateTable
from zeropp.optim.stepper import Stepper
from zeropp.optim.updaters import (
    State,
    Updater,
    from_whole,
    is_elementwise,
    map_tensors,
    plain_tensors,
    unflattened,
)
from zeropp.params.state_shelf import StateOffer
from zeropp.plan.layout import Piece, Slot
from zeropp.state.sharded import ShardedTensor
from zeropp.state.shards import Cell, Layout
from zeropp.training.runtime import Phase, Runtime


class LazyDict(dict[Any, Any]):
    """A dict that is brought up to date before each use."""

    refresh: Callable[[], Callable[[], None] | None] = staticmethod(lambda: None)  # a weak method

    def __reduce__(self) -> Any:
        """A copy belongs to no engine. This is the mapping that `weights_only` loads."""
        return OrderedDict, (), None, None, iter(self.items())


def _refreshing(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(self: LazyDict, *args: Any, **kwargs: Any) -> Any:
        if refresh := self.refresh():
            refresh()
        return method(self, *args, **kwargs)

    return call


for _name in (
    *("__getitem__", "__setitem__", "__delitem__", "__contains__", "__iter__", "__len__"),
    *("__eq__", "__ne__", "__or__", "__ior__", "__reversed__", "get", "items", "keys", "values"),
    *("copy", "pop", "popitem", "setdefault", "update", "clear"),
):
    setattr(LazyDict, _name, _refreshing(getattr(dict, _name)))


class _Entries(LazyDict):
    """`optimizer.state`, which like torch's gives each parameter a dict when asked for one."""

    def __missing__(self, key: Any) -> Any:
        own = self[key] = LazyDict()
        own.refresh = self.refresh
        return own

    def __reduce__(self) -> Any:
        return defaultdict, (dict,), None, None, iter(self.items())


class _Elements(NamedTuple):
    """Describes state that has a value for each element of its parameter."""

    dtype: torch.dtype


class _Values:
    """Reads and writes one tensor of the updater's state, as the `Values` of a sharded tensor.

    The tensor is element-wise state if `index` is None, and else the `index`th one inside the entry
    of the rank that holds the parameter whole.
    """

    def __init__(
        self, view: "StateView", piece: Piece, label: Any, index: int | None, dtype: torch.dtype
    ) -> None:
        self._updater: Updater = view.stepper.updater_of[piece.slot]
        self._runtime, self._offer = weakref.ref(view.runtime), view.offer
        self._piece, self._label, self._index = piece, label, index
        self._nothing = torch.empty(0, dtype=dtype, device=view.device)

    def _inner(self) -> Tensor:
        tensors = plain_tensors(self._updater.read_state(self._piece)[self._label])
        return [tensor for tensor in tensors if tensor.dim()][self._index or 0].detach()

    def read(self) -> Tensor:
        if runtime := self._runtime():
            runtime.restore_parked()
        if not self._piece.length:
            return self._nothing
        if self._index is None:
            return self._updater.read_elements(self._piece, self._label, 0, self._piece.length)
        return self._inner().reshape(-1)

    def comes_in_pieces(self) -> bool:
        return True

    def stamp(self) -> None:
        """Only steps and edits change the state."""

    def pull(self, layout: Layout) -> Tensor:
        whole = self._offer.pull(layout, self._piece.slot, self._label, self._index)
        if whole is None:
            raise UsageError(f"The optimizer no longer has {layout.name}.")
        return whole

    def write(self, piece: Tensor) -> None:
        if self._piece.length and self._index is None:
            self._updater.write_elements(self._piece, self._label, 0, piece)
        elif self._piece.length:
            inner = self._inner()
            inner.copy_(piece.view_as(inner))


_FROM_SCRIPT = object()  # the `description` of a value that the script put in an entry


class _Given:
    """A value that was put into an entry, and how it looked then."""

    def __init__(self, value: Any, description: Any) -> None:
        self.value, self.description = value, description
        self._leaves, self._numbers = _contents(value)
        ours = () if description is _FROM_SCRIPT else plain_tensors(value)
        self.cells = [each.cell for each in ours if isinstance(each, ShardedTensor)]

    def is_for(self, elements: _Elements) -> bool:
        return isinstance(self.description, _Elements) and self.description == elements

    def is_untouched(self, value: Any) -> bool:
        leaves, numbers = _contents(value)
        same = len(leaves) == len(self._leaves) and all(map(operator.is_, leaves, self._leaves))
        return same and numbers == self._numbers


def _contents(value: Any) -> tuple[list[Any], list[Any]]:
    """Return the leaves of `value`, and numbers that change if a plain tensor there is edited."""
    leaves = torch_private.tree_flatten(value)[0]
    plain = [each for each in leaves if type(each) is Tensor]
    # An edit through `.data` leaves the version as it was.
    counts = [each.item() for each in plain if each.is_cpu and not each.dim()]
    return leaves, [*map(torch_private.version, plain), *counts]


def outline_share(stepper: Stepper, number: int) -> dict[str, tuple[int, State]]:
    """Describe the state, in one table, of each parameter that starts in this rank's shard."""
    table = stepper.tables[number]
    return {
        piece.slot.name: _describe(stepper, table, piece)
        for piece in stepper.pieces
        if piece.start == 0 and piece.slot.param in table.params
        if stepper.updater_of[piece.slot].has_state(piece)
    }


def _describe(stepper: Stepper, table: StateTable, piece: Piece) -> tuple[int, State]:
    """Return the index of the shard that holds the parameter, and an outline of its state.

    The index is -1 if the parameter is cut across shards. Only scalars and shared state keep
    their values in the outline.
    """

    def outline(tensor: Tensor) -> Tensor:
        return torch.empty_like(tensor, device="meta") if tensor.dim() else tensor.cpu()

    state = {}
    for label, value in stepper.updater_of[piece.slot].outline_state(piece).items():
        if not table.owns(label) or str(label).startswith(COUNTER):
            continue
        key = table.key_of(label)
        if str(key).startswith(SHARED):
            state[key] = map_tensors(Tensor.cpu, from_whole(value))
        elif is_elementwise(value) and value.shape == (piece.length,):
            state[key] = _Elements(value.dtype)
        else:
            state[key] = map_tensors(outline, value)
    if type(state.get("step")) is int and is_torchs(table.owner):
        state["step"] = torch.tensor(float(state["step"]), device="cpu")
    is_part = piece.length < piece.slot.numel
    return -1 if is_part else stepper.shards.index, state


class StateView:
    """One table of an optimizer's state. See Note [The client's state]."""

    def __init__(
        self, stepper: Stepper, runtime: Runtime, table: StateTable, offer: StateOffer
    ) -> None:
        self.stepper, self.runtime, self._table, self.offer = stepper, runtime, table, offer
        self.device = runtime.model.mesh.world.device
        self._given: dict[Any, dict[Any, _Given]] = {}  # by parameter, and None for shared keys
        self.is_current = False
        self._copies: list[Tensor] = []  # the plain tensors in the entries, which a step outdates
        self._versions: list[int] = []
        self.entries = self._new(_Entries)

    def _new(self, kind: type[LazyDict]) -> LazyDict:
        made = kind()
        made.refresh = weakref.WeakMethod(self._refresh)
        return made

    # From the engine to the entries

    def _refresh(self) -> None:
        if self.is_current or self.runtime.phase is Phase.STEP:
            return
        self._check_outdated_copies()
        self.runtime.restore_parked()
        described = self._outline()
        homes = self.stepper.editor.homes
        shared: State = {}
        for param in (
            param for group in self._table.owner.param_groups for param in group["params"]
        ):
            if param in homes:
                holder, state = described.get(homes[param][0].name, (0, {}))
                shared |= {
                    key: value for key, value in state.items() if str(key).startswith(SHARED)
                }
                self._show(param, holder, {key: state[key] for key in state if key not in shared})
        self._fill(self.entries, None, {k.removeprefix(SHARED): v for k, v in shared.items()}, None)
        self.is_current = True

    def _outline(self) -> dict[str, tuple[int, State]]:
        mesh, table = self.runtime.model.step_mesh, self.stepper.tables.index(self._table)
        own = outline_share(self.stepper, table)
        if not self.stepper.shards.mesh.links:
            return own
        what = Action.CHECKSUMMED(Action.READ_STATE(), table)
        return mesh.read(
            what,
            lambda: mesh.all_reduce_object(what, own, operator.or_),
            lambda: self.offer.pull_outline(table),
        )

    def _show(self, param: Any, holder: int, described: State) -> None:
        own = dict.get(self.entries, param)
        if not described and own is None:
            return
        if not isinstance(own, LazyDict):
            earlier, own = own, self._new(LazyDict)
            dict.update(own, earlier or ())
            dict.__setitem__(self.entries, param, own)
        slot = self.stepper.editor.homes[param][0]
        self._fill(own, param, described, functools.partial(self._make, slot, holder))

    def _fill(self, own: LazyDict, param: Any, described: State, make: Any) -> None:
        """Fill the dict `own` with the `described` state.

        Tensors from an earlier look are reused and brought up to date, since a script may hold
        them.
        """
        before, now = self._given.get(param, {}), {}
        for key, description in described.items():
            old = before.pop(unflattened(key), None)
            if old and isinstance(description, _Elements) and old.is_for(description):
                value = old.value
            elif old and type(description) is type(old.value) is Tensor and not description.dim():
                value = old.value.copy_(description)
            else:
                value = make(key, description) if make else description
            now[unflattened(key)] = _Given(value, description)
            dict.__setitem__(own, unflattened(key), value)
        for key, old in before.items():
            if old.description is _FROM_SCRIPT:  # a fused step has no place for a script's own keys
                now[key] = old
            else:
                dict.pop(own, key, None)
        self._given[param] = now

    def _make(self, slot: Slot, holder: int, key: Any, description: Any) -> Any:
        shards, label = self.stepper.shards, self._table.label(key)
        piece = self.stepper.editor.piece_of(slot)
        name = Action.TENSOR_OF(str(unflattened(key)), slot.name)

        def sharded(layout: Any, index: int | None, dtype: torch.dtype, shape: Any) -> Tensor:
            values = _Values(self, piece, label, index, dtype)
            return ShardedTensor.of(Cell(layout, values, dtype, self.device, True), shape)

        if isinstance(description, _Elements):
            layout = self.stepper.editor.layout_of(str(unflattened(key)), slot)
            shape = slot.shape if key == unflattened(key) else (slot.numel,)
            return sharded(layout, None, description.dtype, shape)
        indices = itertools.count()

        def inner(tensor: Tensor) -> Tensor:
            if not tensor.is_meta:
                return tensor.clone()
            if holder < 0:
                raise UsageError(
                    f"{str(name).capitalize()} was made for slices of that parameter, so it has no "
                    'whole value. Leave zeropp.optimizer_steps at "auto".'
                )
            layout = shards.layout_on(holder, name, tensor.numel())
            return sharded(layout, next(indices), tensor.dtype, tensor.shape)

        return map_tensors(inner, description)

    # From the entries to the engine

    def take_edits(self) -> None:
        if not self.is_current:  # any edit through the entries would have refreshed them
            self._check_outdated_copies()
            return
        added, removed, leaving = self._find_edits()
        _detach_from_engine(leaving)
        if added or removed:
            with self.stepper.shards.meeting_to_edit("the optimizer's state"):
                self.stepper.editor.put(self._table, added, removed)

    def expire(self) -> None:
        """Mark the entries as out of date, because the state is about to change."""
        if self.is_current:
            given = (each for own in self._given.values() for each in own.values())
            ours = (each.value for each in given if each.description is not _FROM_SCRIPT)
            self._copies = [value for value in ours if type(value) is Tensor]
            self._versions = list(map(torch_private.version, self._copies))
        self.is_current = False

    def _check_outdated_copies(self) -> None:
        if list(map(torch_private.version, self._copies)) != self._versions:
            self._copies, self._versions = [], []
            raise UsageError(
                "A count from optimizer.state was kept over a step and then changed, when it was "
                "out of date. Take it from optimizer.state again after each step."
            )

    def _find_edits(self) -> tuple[dict[Any, Any], dict[Any, Any], list[weakref.ref[Cell]]]:
        added: dict[Any, Any] = {}
        removed: dict[Any, Any] = {}
        leaving: list[weakref.ref[Cell]] = []
        entries = dict(dict.items(self.entries))
        shared = {key: value for key, value in entries.items() if isinstance(key, str)}
        for param in [
            None,
            *(each for each in self.stepper.editor.homes if each in self._table.params),
        ]:
            own = dict(dict.items(shared if param is None else entries.get(param, {})))
            given = self._given.setdefault(param, {})
            gone = [key for key in given if key not in own or not given[key].is_untouched(own[key])]
            leaving += [weakref.ref(cell) for key in gone for cell in given.pop(key).cells]
            new = {key: value for key, value in own.items() if key not in given}
            if param is None:
                added |= new
                removed |= dict.fromkeys(gone)
            elif gone or new:
                added[param], removed[param] = new, gone if given else None
            given |= {key: _Given(value, _FROM_SCRIPT) for key, value in new.items()}
        return added, removed, leaving

    def forget(self) -> None:
        """Start empty entries, as all state is being replaced. Held tensors keep their values."""
        leaving = [
            weakref.ref(cell)
            for own in self._given.values()
            for g in own.values()
            for cell in g.cells
        ]
        self._given, self.is_current, self._copies, self._versions = {}, False, [], []
        _freeze([self.entries, *dict.values(self.entries)])
        self.entries = self._new(_Entries)
        self._table.install(self.entries)
        _detach_from_engine(leaving)


def _freeze(tables: list[Any]) -> None:
    for table in tables:
        if isinstance(table, LazyDict):
            table.refresh = lambda: None


def _detach_from_engine(cells: list[weakref.ref[Cell]]) -> None:
    for reference in cells:
        if (cell := reference()) and cell.in_engine:
            cell.leave_engine()
