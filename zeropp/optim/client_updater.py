"""Running an optimizer for which we have no kernel, by its own `step`.

Note [Stand-ins]
For the length of its step, the optimizer's groups list fp32 stand-ins for what this rank steps in
place of the parameters, and its `state` is theirs. Everything else is the script's own object, so
inner optimizers, counters and settings need no care. An element-wise optimizer gets this rank's
flat pieces of the masters. Any other gets whole tensors: see `owner_updater.py`.
"""

import contextlib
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
from zeropp.optim.step_hooks import call_step_hooks
from zeropp.optim.updaters import State, Updater, is_elementwise, plain_tensors
from zeropp.plan.layout import Piece, Slot
from zeropp.state.bucket import Bucket
from zeropp.state.gradients import Gradients
from zeropp.state.store import MemoryStore, Store

_SHARED = "shared."  # starts a key that the optimizer keeps once for all its parameters
_COUNTER = "attribute."  # starts a key for a number that the optimizer keeps as an attribute
_ALREADY_FLAT = ".flat"  # ends the key of a vector that would pass for flattened state
BY_POSITION = "index2config"
_STATE_KEYS: dict[type, tuple[str, ...]] = {
    **dict.fromkeys((Muon, torch.optim.Muon), ("momentum_buffer",)),
    Lamb: ("exp_avg", "exp_avg_sq"),
}


class ClientUpdater(Updater):
    calls_global_pre_hooks = True
    _lists_frozen = False  # whether the groups keep the parameters that have no stand-in

    def __init__(
        self,
        nest: list[Optimizer],
        tables: list[StateTable],
        masters: dict[Piece, Tensor],
        threads: int | None,
    ) -> None:
        """`masters` are the values to step, in the shapes that the optimizer is to see."""
        self._nest, self._tables, self.threads = nest, tables, threads
        self.pieces = list(masters)
        self._saved_keys = _STATE_KEYS.get(type(nest[0]))
        self._masters = {piece.slot: master for piece, master in masters.items()}
        self._stand_ins = {slot: m.detach().requires_grad_() for slot, m in self._masters.items()}
        self._by_param = {slot.param: self._seen_as(slot) for slot in self._masters}
        # By the id of a group's list of parameters: that list, the places in it that this rank
        # steps, and their stand-ins.
        self._substitutes: dict[int, tuple[list[Tensor], list[int], list[Tensor]]] = {}
        self._places: dict[int, list[int]] = {}  # the same places, by the id of the group
        self._by_position: dict[Optimizer, dict[tuple[int, int], Any]] = {}
        self._counters: set[tuple[int, str]] = set()  # attributes that a step has changed

    @abstractmethod
    def _seen_as(self, slot: Slot) -> Tensor:
        """The object that the optimizer finds in its groups, and files the state under."""

    @abstractmethod
    def _disguised(self) -> contextlib.AbstractContextManager[None]:
        """Around the step: make each stand-in answer for its parameter."""

    def keys_of(self, slot: Slot) -> tuple[str, ...] | None:
        return self._saved_keys

    def _numbers(self) -> dict[tuple[int, str], float]:
        """The attributes that may be counters, by their optimizer's place in the nest and name."""
        return {
            (place, name): value
            for place, optimizer in enumerate(self._nest)
            for name, value in vars(optimizer).items()
            if type(value) in (int, float)
        }

    def _step(self, grads: dict[Slot, Tensor], scale: float) -> None:
        """Step the masters once. `grads` are flat, and are scaled in place."""
        for slot, grad in grads.items():
            grad = grad.float() if scale == 1 else grad.float().mul_(scale)
            torch_private.set_grad(self._stand_ins[slot], grad.view_as(self._masters[slot]))
        client, before = self._nest[0], self._numbers()
        try:
            with self._standing_in(), _on_threads(self.threads), torch.no_grad():
                call_step_hooks(None, client, "step_pre")
                # The engine calls the other hooks, at times when the model is as they expect.
                # Not every optimizer can step nothing, as a rank must if there are few tensors.
                idle = contextlib.suppress(*[] if self._masters else [Exception])
                with torch_private.without_step_hooks(client), idle:
                    type(client).step(client)
            self._counters |= {key for key, _ in self._numbers().items() - before.items()}
        finally:
            for slot, stand_in in self._stand_ins.items():
                torch_private.set_grad(stand_in, None)
                if stand_in.data_ptr() != self._masters[slot].data_ptr():  # by `p.data = ...`
                    stand_in.data = self._masters[slot].copy_(stand_in.data)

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
        params = group["params"]
        if id(params) not in self._substitutes:
            places = [n for n, p in enumerate(params) if self._lists_frozen or p in self._by_param]
            stand_ins = [self._by_param.get(params[n], params[n]) for n in places]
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
        """bitsandbytes keeps settings by a parameter's place in its group, which has changed."""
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

    def stores(self) -> list[Store]:
        tensors = plain_tensors([list(table.live.values()) for table in self._tables])
        return [MemoryStore(tensor) for tensor in dict.fromkeys(tensors) if tensor.dim()]

    def read_state(self, piece: Piece) -> State:
        shape, state = self._masters[piece.slot].shape, {}
        for table in self._tables:
            for key, value in table.live.get(self._seen_as(piece.slot), {}).items():
                plain = isinstance(value, Tensor) and not torch_private.is_wrapper(value)
                if plain and value.shape == shape and key != "step":
                    value = value.detach().reshape(-1)
                elif plain and value.shape == (piece.length,):
                    key = f"{key}{_ALREADY_FLAT}"
                state[table.label(key)] = value
            state |= {table.label(_SHARED + key): table.live[key] for key in table.shared_keys}
        for place, name in sorted(self._counters):
            state[f"{_COUNTER}{place}.{name}"] = getattr(self._nest[place], name)
        return state

    def write_state(self, piece: Piece, state: State) -> None:
        master, state = self._masters[piece.slot], dict(state)
        for label in [label for label in state if str(label).startswith(_COUNTER)]:
            place, name = label.removeprefix(_COUNTER).split(".", 1)
            value = state.pop(label)
            for optimizer in self._nest[int(place) : int(place) + 1]:
                setattr(optimizer, name, value)
                self._counters.add((int(place), name))
        for table in self._tables:
            if piece.slot.param not in table.params:
                continue
            own = table.live[self._seen_as(piece.slot)] = {}
            for label in filter(table.owns, state):
                key, value = table.key_of(label), state[label]
                if str(key).startswith(_SHARED):
                    table.share(key.removeprefix(_SHARED), value)
                elif str(key).endswith(_ALREADY_FLAT):
                    own[key.removesuffix(_ALREADY_FLAT)] = value.to(master.device, copy=True)
                else:
                    own[key] = _adopt(key, value, master, table.owner)

    def write_elements(self, piece: Piece, key: str, start: int, values: Tensor) -> None:
        self.read_state(piece)[key][start : start + len(values)].copy_(values)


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
        super().__init__(nest, tables, masters, threads)

    def _seen_as(self, slot: Slot) -> Tensor:
        return self._stand_ins[slot]

    @contextlib.contextmanager
    def _disguised(self) -> Iterator[None]:
        """Scripts tag parameters for their own optimizers, as with `param.lr_scale = 0.1`."""
        for param, stand_in in () if _is_torchs(self._nest[0]) else self._by_param.items():
            vars(stand_in).update(tags_of(param))
        yield

    def update(
        self, sums: dict[Bucket, Gradients], active: set[Slot], grad_scale: float
    ) -> Iterator[Bucket]:
        grads = {
            piece.slot: piece.of_shard(gradients.total.resident())
            for bucket, gradients in sums.items()
            for piece in bucket.pieces
            if piece.slot in active
        }
        self._step(grads, grad_scale)
        yield from map(self._finish, sums)


def tags_of(param: Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(param).items() if not name.startswith("ds_")}


def lists_beside(group: dict[str, Any], nest: list[Optimizer]) -> dict[str, Any]:
    """A group's lists with an item for each parameter, such as `param_names`."""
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


def _is_torchs(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.")


def _adopt(key: Any, value: Any, master: Tensor, owner: Optimizer) -> Any:
    """A copy of `value` in the form in which the optimizer would have made it."""
    if torch_private.is_wrapper(value):
        return value.to(master.device)
    if is_elementwise(value):
        dtype = master.dtype if value.is_floating_point() and _is_torchs(owner) else value.dtype
        value = value.detach().to(
            master.device, dtype, copy=True, memory_format=torch.contiguous_format
        )
        return value.view(master.shape) if value.shape == (master.numel(),) else value
    if key == "step" and _is_torchs(owner):
        on_device = owner.defaults.get("fused") or owner.defaults.get("capturable")
        return torch.tensor(float(value), device=master.device if on_device else "cpu")
    return value.clone() if isinstance(value, Tensor) else value
