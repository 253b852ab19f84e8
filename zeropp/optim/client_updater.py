"""Running an optimizer for which we have no kernel, by its own `step`.

Note [Stand-ins]
For the length of its step, the optimizer's parameter groups list fp32 *stand-ins* in place of the
parameters: one for each master, or piece of one, that this rank steps. Its `state` is then the
stand-ins' state. Everything else is the script's own object, so inner optimizers, counters and
settings need no care. An element-wise optimizer gets this rank's flat pieces of the masters. See
`owner_updater.py` and `sharded_updater.py` for the other kinds.
"""

import contextlib
import functools
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from zeropp import torch_private
from zeropp.optim.lamb import Lamb
from zeropp.optim.muon import Muon
from zeropp.optim.nesting import StateTable
from zeropp.optim.step_hooks import replaced_step
from zeropp.optim.updaters import (
    ALREADY_FLAT,
    State,
    Updater,
    as_whole,
    from_whole,
    is_elementwise,
    map_tensors,
    plain_tensors,
)
from zeropp.plan.layout import Piece, Slot
from zeropp.state.bucket import Bucket
from zeropp.state.gradients import Gradients
from zeropp.state.sharded import ShardedTensor, unsharded
from zeropp.state.store import MemoryStore, Store

SHARED = "shared."  # starts a key that the optimizer keeps once for all its parameters
COUNTER = "attribute."  # starts a key for a number that the optimizer keeps as an attribute
BY_POSITION = "index2config"  # bitsandbytes' table of settings: see `_renumbered`
_STATE_KEYS: dict[type, tuple[str, ...]] = {
    **dict.fromkeys((Muon, torch.optim.Muon), ("momentum_buffer",)),
    Lamb: ("exp_avg", "exp_avg_sq"),
}


class ClientUpdater(Updater):
    def __init__(
        self,
        nest: list[Optimizer],
        tables: list[StateTable],
        buckets: list[Bucket],
        masters: dict[Piece, Tensor],
        threads: int | None,
    ) -> None:
        """`masters` are the values to step, in the shapes that the optimizer is to see."""
        self._nest, self._tables, self._threads = nest, tables, threads
        self.pieces = list(masters)
        self.state_keys = _STATE_KEYS.get(type(nest[0]))
        self._masters = {piece.slot: master for piece, master in masters.items()}
        self._gradient_pieces = {
            bucket: [bucket.piece_of(slot) for slot in bucket.slots if slot in self._masters]
            for bucket in buckets
        }
        self._stand_ins = {
            slot: self._shaped(slot, master.detach()).requires_grad_()
            for slot, master in self._masters.items()
        }
        self._by_param = {slot.param: self._seen_as(slot) for slot in self._masters}
        # By the id of a parameter group's "params" list: that list, the indices in it of the
        # parameters that this rank steps, and their stand-ins.
        self._substitutes: dict[int, tuple[list[Tensor], list[int], list[Tensor]]] = {}
        self._places: dict[int, list[int]] = {}  # the same indices, by the parameter group's id
        self._by_position: dict[Optimizer, dict[tuple[int, int], Any]] = {}
        self._counters: set[tuple[int, str]] = set()  # attributes that a step has changed

    @abstractmethod
    def _seen_as(self, slot: Slot) -> Tensor:
        """Return the tensor that the optimizer sees for `slot`, and keys its state by."""

    def _shaped(self, slot: Slot, piece: Tensor) -> Tensor:
        """Return a flat master or gradient in the form that the optimizer is to see."""
        return piece.view_as(self._masters[slot])

    def _gradient(self, slot: Slot, flat: Tensor) -> Tensor:
        return self._shaped(slot, flat)

    def _disguised(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which each stand-in passes for its parameter: here, by a swap."""
        return swapped(self._stand_ins)

    def _numbers(self) -> dict[tuple[int, str], Any]:
        """Snapshot the optimizers' scalar attributes, to find the counters that a step changes.

        Keys are an optimizer's index in the nest and a name. Values include a tensor's version.
        """
        return {
            (place, name): (value, torch_private.version(value) if type(value) is Tensor else 0)
            for place, optimizer in enumerate(self._nest)
            for name, value in vars(optimizer).items()
            if type(value) in (int, float, bool) or (type(value) is Tensor and value.numel() == 1)
        }

    def _own_gradients(
        self, sums: dict[Bucket, Gradients], active: set[Slot], scale: float
    ) -> tuple[dict[Slot, Tensor], float]:
        """Return this rank's gradient for each `active` slot, and the scale yet to be applied."""
        in_place = all(each.total.dtype == torch.float32 for each in sums.values())
        grads: dict[Slot, Tensor] = {}
        for bucket, gradients in sums.items():
            if in_place:  # narrower sums would lose precision, so `_step` scales a copy
                gradients.change_factor(1.0)
            total, pieces = gradients.total.resident(), self._gradient_pieces[bucket]
            grads |= {piece.slot: piece.of_shard(total) for piece in pieces if piece.slot in active}
        return grads, 1.0 if in_place else scale

    def _step(self, grads: dict[Slot, Tensor], scale: float) -> None:
        """Step the masters once, by `scale` times the flat `grads`."""
        client = self._nest[0]
        step = replaced_step(client) or functools.partial(type(client).step, client)
        try:
            for slot, grad in grads.items():
                grad = grad.float() if scale == 1 else grad.float().mul_(scale)
                torch_private.set_grad(self._stand_ins[slot], self._gradient(slot, grad))
            # With few tensors, a rank may have none to step. Some optimizers raise on that.
            idle = contextlib.suppress(*[] if self._masters else [Exception])
            # The engine calls the step hooks itself, while the parameters have their own contents.
            with self._running(), torch_private.without_step_hooks(client), idle:
                step()
        finally:
            for stand_in in self._stand_ins.values():
                torch_private.set_grad(stand_in, None)

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        """Let the optimizer's own code work on the masters, and note the counters it changes."""
        before = self._numbers()
        try:
            with self._standing_in(), _on_threads(self._threads), torch.no_grad():
                yield
            self._counters |= {key for key, _ in self._numbers().items() - before.items()}
        finally:
            for slot, stand_in in self._stand_ins.items():
                master = self._masters[slot]
                if type(stand_in) is Tensor and stand_in.data_ptr() != master.data_ptr():
                    self._take_replaced_data(slot, stand_in, master)

    def _take_replaced_data(self, slot: Slot, stand_in: Tensor, master: Tensor) -> None:
        """The step assigned `param.data = values`, so copy those values into the master.

        Any state that kept the old `.data` shares the master's memory, and is cloned first.
        """
        own = [table.live.get(self._seen_as(slot)) for table in self._tables]
        for tensor in plain_tensors(own):
            if torch_private.storage_id(tensor) == torch_private.storage_id(master):
                tensor.data = tensor.clone()
        stand_in.data = master.copy_(stand_in.data)

    @staticmethod
    def _finish(bucket: Bucket) -> Bucket:
        if bucket.step_copy is not None:
            bucket.step_copy.write(bucket.master.read())
        return bucket

    @contextlib.contextmanager
    def _standing_in(self) -> Iterator[None]:
        """See Note [Stand-ins]."""
        groups = {id(group): group for each in self._nest for group in each.param_groups}
        with contextlib.ExitStack() as undo:
            undo.enter_context(self._disguised())
            for group in groups.values():
                undo.enter_context(self._substituted(group))
            for each in self._nest:
                if hasattr(manager := getattr(each, "mng", None), BY_POSITION):
                    undo.enter_context(self._renumbered(each, manager))
            for table in self._tables:
                undo.enter_context(table.going_live())
            yield

    @contextlib.contextmanager
    def _substituted(self, group: dict[str, Any]) -> Iterator[None]:
        """List only this rank's stand-ins in a parameter group, and cut its other lists alike."""
        params = group["params"]
        if id(params) not in self._substitutes:
            places = [n for n, p in enumerate(params) if p in self._by_param]
            stand_ins = [self._by_param[params[n]] for n in places]
            self._substitutes[id(params)] = params, places, stand_ins
        _, places, stand_ins = self._substitutes[id(params)]
        self._places[id(group)] = places
        beside = lists_beside(group, self._nest) if len(places) < len(params) else {}
        group.update({key: [items[n] for n in places] for key, items in beside.items()})
        group["params"] = stand_ins
        try:
            yield
        finally:
            for key, items in beside.items():
                if isinstance(items, list):  # the step may have changed it
                    for place, item in zip(places, group[key]):
                        items[place] = item
            group.update(beside, params=params)

    @contextlib.contextmanager
    def _renumbered(self, optimizer: Optimizer, manager: Any) -> Iterator[None]:
        """bitsandbytes keys settings by index in a parameter group, which substitution shifts."""
        table = getattr(manager, BY_POSITION)
        if optimizer not in self._by_position:
            self._by_position[optimizer] = {
                (number, place): table[number, was]
                for number, group in enumerate(optimizer.param_groups)
                for place, was in enumerate(self._places[id(group)])
                if (number, was) in table
            }
        setattr(manager, BY_POSITION, self._by_position[optimizer])
        try:
            yield
        finally:
            setattr(manager, BY_POSITION, table)

    def _state_tensors(self) -> Iterator[Tensor]:
        return plain_tensors([list(table.live.values()) for table in self._tables])

    def stores(self) -> list[Store]:
        return [MemoryStore(each) for each in dict.fromkeys(self._state_tensors()) if each.dim()]

    def read_state(self, piece: Piece) -> State:
        state: State = {}
        for table in self._tables:
            own: State = {}
            for key, value in table.live.get(self._seen_as(piece.slot), {}).items():
                own |= self._export(piece, key, value)
            for key in table.shared_keys:
                own[SHARED + key] = as_whole(map_tensors(unsharded, table.live[key]))
            state |= {table.label(key): value for key, value in own.items()}
        for place, name in sorted(self._counters):
            state[f"{COUNTER}{place}.{name}"] = as_whole(getattr(self._nest[place], name))
        return state

    def _export(self, piece: Piece, key: Any, value: Any) -> State:
        """Convert one entry of the optimizer's own state to entries of a `State`."""
        plain = isinstance(value, Tensor) and not torch_private.is_wrapper(value)
        if plain and value.shape == self._masters[piece.slot].shape and key != "step":
            return {key: value.detach().reshape(-1)}
        return {f"{key}{ALREADY_FLAT}" if plain and value.shape == (piece.length,) else key: value}

    def write_state(self, piece: Piece, state: State) -> None:
        state = dict(state)
        for label in [label for label in state if str(label).startswith(COUNTER)]:
            place, name = label.removeprefix(COUNTER).split(".", 1)
            value = from_whole(state.pop(label))
            for optimizer in self._nest[int(place) : int(place) + 1]:
                if isinstance(old := getattr(optimizer, name, None), Tensor):
                    value = torch.as_tensor(value).to(old.device, copy=True)
                setattr(optimizer, name, value)
                self._counters.add((int(place), name))
        for table in self._tables:
            if piece.slot.param not in table.params:
                continue
            own = {table.key_of(label): state[label] for label in filter(table.owns, state)}
            for key in [key for key in own if str(key).startswith(SHARED)]:
                table.share(key.removeprefix(SHARED), from_whole(own.pop(key)))
            table.live[self._seen_as(piece.slot)] = self._import(piece, own, table.owner)
            if not own:
                del table.live[self._seen_as(piece.slot)]

    def _import(self, piece: Piece, state: State, owner: Optimizer) -> State:
        """Return a copy of `state` in the optimizer's own form: the inverse of `_export`."""
        master, own = self._masters[piece.slot], {}
        for key, value in state.items():
            value = adopt(key, from_whole(value), master.device, owner)
            if str(key).endswith(ALREADY_FLAT):
                key = key.removesuffix(ALREADY_FLAT)
            elif is_elementwise(value) and value.shape == (master.numel(),):
                value = value.view(master.shape)
            own[key] = value
        return own

    def write_elements(self, piece: Piece, key: str, start: int, values: Tensor) -> None:
        from_whole(self.read_state(piece)[key])[start : start + len(values)].copy_(values)


class SliceUpdater(ClientUpdater):
    """For an optimizer that updates each element on its own."""

    def __init__(
        self,
        nest: list[Optimizer],
        tables: list[StateTable],
        buckets: list[Bucket],
        threads: int | None,
    ) -> None:
        masters = {p: p.of_shard(b.master.resident()) for b in buckets for p in b.pieces}
        super().__init__(nest, tables, buckets, masters, threads)

    def _seen_as(self, slot: Slot) -> Tensor:
        return self._stand_ins[slot]

    @contextlib.contextmanager
    def _disguised(self) -> Iterator[None]:
        """Copy to the stand-ins what a script has set on parameters, as `param.lr_scale = 0.1`."""
        for param, stand_in in () if is_torchs(self._nest[0]) else self._by_param.items():
            vars(stand_in).update(tags_of(param))
        yield

    def update(
        self, sums: dict[Bucket, Gradients], active: set[Slot], grad_scale: float
    ) -> Iterator[Bucket]:
        self._step(*self._own_gradients(sums, active, grad_scale))
        yield from map(self._finish, sums)


def tags_of(param: Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(param).items() if not name.startswith("ds_")}


def lists_beside(group: dict[str, Any], nest: list[Optimizer]) -> dict[str, Any]:
    """Return a parameter group's lists that have an item for each parameter, as `param_names`."""
    return {
        key: value
        for key, value in group.items()
        if isinstance(value, list | tuple) and len(value) == len(group["params"])
        if key != "params" and not any(key in getattr(each, "defaults", ()) for each in nest)
    }


@contextlib.contextmanager
def _on_threads(threads: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    if threads:
        torch.set_num_threads(threads)
    try:
        yield
    finally:
        if threads:
            torch.set_num_threads(before)


def is_torchs(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.")


def adopt(key: Any, value: Any, device: torch.device, owner: Optimizer) -> Any:
    """Copy a state's `value` to the dtype and device that `owner` would have given it."""
    if torch_private.is_wrapper(value):
        return map_tensors(lambda inner: inner.to(device, copy=True), value)
    if key == "step" and is_torchs(owner) and not is_elementwise(value):
        on_device = owner.defaults.get("fused") or owner.defaults.get("capturable")
        return torch.tensor(float(value), device=device if on_device else "cpu")
    if not isinstance(value, Tensor):
        return value
    dtype = torch.float32 if value.is_floating_point() and is_torchs(owner) else value.dtype
    device = value.device if key == "step" and not value.dim() else device
    return value.detach().to(device, dtype, copy=True, memory_format=torch.contiguous_format)


@contextlib.contextmanager
def swapped(stand_ins: dict[Slot, Tensor]) -> Iterator[None]:
    """Inside this context, each parameter object has its stand-in's contents, and vice versa.

    Optimizers also know parameters by their ids and through modules, as bitsandbytes does to
    keep an embedding's state in 32 bits. Assigning to `.data` would not do: a change of dtype
    makes autograd drop the node from which the engine takes the gradient.
    """
    torch.clear_autocast_cache()  # it refers to the parameters, which forbids a swap

    def hand_cell(source: Any, target: Any) -> None:
        target.cell = vars(source).pop("cell")

    with contextlib.ExitStack() as undo:
        for slot, stand_in in stand_ins.items():
            param, kind = slot.param, type(slot.param)
            undo.callback(setattr, param, "__class__", kind)
            # A released parameter has a subclass that gathers on use, which must not run here.
            param.__class__ = plain = getattr(kind, "plain_class", kind)
            stand_in.requires_grad = param.requires_grad
            if isinstance(stand_in, ShardedTensor):
                param.__class__ = _sharded_class(plain)
                hand_cell(stand_in, param)
                undo.callback(hand_cell, param, stand_in)
            torch_private.swap_contents(param, stand_in)
            undo.callback(torch_private.swap_contents, param, stand_in)
        yield


@functools.cache
def _sharded_class(plain: type) -> type:
    return type(plain.__name__, (ShardedTensor, plain), {})
