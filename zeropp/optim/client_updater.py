"""Running an optimizer for which we have no kernel, by its own `step`.

Note [Stand-ins]
For the length of its step, the optimizer's groups list this rank's pieces of the masters in place
of the parameters, and its `state` is theirs. Everything else is the script's own object, so inner
optimizers, counters and settings need no care. At stage 0 a piece is a whole parameter and is
given its real shape, so that the optimizer computes what it would without us.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from zeropp import torch_private
from zeropp.optim.nesting import StateTable
from zeropp.optim.step_hooks import call_step_hooks
from zeropp.optim.updaters import State, Updater, is_elementwise
from zeropp.plan.layout import Piece, Slot
from zeropp.state.bucket import Bucket
from zeropp.state.gradients import Gradients
from zeropp.state.store import Access, Store

_SHARED = "shared."  # starts a key that the optimizer keeps once for all its parameters
_COUNTER = "attribute."  # starts a key for a number that the optimizer keeps as an attribute
_ALREADY_FLAT = ".flat"  # ends the key of a vector that would pass for flattened state


class ClientUpdater(Updater):
    calls_global_pre_hooks = True

    def __init__(
        self, nest: list[Optimizer], tables: list[StateTable], buckets: list[Bucket], whole: bool
    ) -> None:
        self._nest, self._tables, self._whole = nest, tables, whole
        self._cut = _in_its_shape if whole else Piece.of_shard
        self._stand_ins = {
            piece.slot: self._make_stand_in(bucket, piece)
            for bucket in buckets
            for piece in bucket.pieces
        }
        self._by_param = {slot.param: each for slot, each in self._stand_ins.items()}
        # By the id of a group's list of parameters: that list, the places in it that this rank
        # steps, and their stand-ins.
        self._substitutes: dict[int, tuple[list[Tensor], list[int], list[Tensor]]] = {}
        self._counters: set[tuple[int, str]] = set()  # attributes that a step has changed

    def _make_stand_in(self, bucket: Bucket, piece: Piece) -> Tensor:
        param = piece.slot.param
        is_own_master = bucket.gradients and bucket.gradients.shown and not bucket.has_own_master
        # Then it serves an optimizer that also reaches it in other ways. torch's do not, and read
        # the `.grad` of a plain tensor faster.
        if is_own_master and not _is_torchs(self._nest[0]):
            return param
        return self._cut(piece, bucket.master.resident()).detach().requires_grad_()

    def _copy_tags(self) -> None:
        """Scripts tag parameters for their own optimizers, as with `param.lr_scale = 0.1`."""
        for param, stand_in in () if _is_torchs(self._nest[0]) else self._by_param.items():
            vars(stand_in).update({k: v for k, v in vars(param).items() if not k.startswith("ds_")})

    def _numbers(self) -> dict[tuple[int, str], float]:
        """The attributes that may be counters, by their optimizer's place in the nest and name."""
        return {
            (place, name): value
            for place, optimizer in enumerate(self._nest)
            for name, value in vars(optimizer).items()
            if type(value) in (int, float)
        }

    def update(
        self, sums: dict[Bucket, Gradients], active: set[Slot], grad_scale: float
    ) -> Iterator[Bucket]:
        for bucket, gradients in sums.items():
            with gradients.total.open(Access.UPDATE) as total:
                scaled = total.float().mul_(grad_scale)
            for piece in bucket.pieces:
                grad = self._cut(piece, scaled) if piece.slot in active else None
                torch_private.set_grad(self._stand_ins[piece.slot], grad)
        client, before = self._nest[0], self._numbers()
        self._copy_tags()
        try:
            with self._standing_in(), torch.no_grad():
                call_step_hooks(None, client, "step_pre")
                # The engine calls the other hooks, at times when the model is as they expect.
                with torch_private.without_step_hooks(client):
                    type(client).step(client)
            self._counters |= {key for key, _ in self._numbers().items() - before.items()}
        finally:
            for bucket in sums:
                self._finish(bucket)
        for bucket in sums:
            if bucket.step_copy is not None:
                bucket.step_copy.write(bucket.master.read())
            yield bucket

    def _finish(self, bucket: Bucket) -> None:
        master = bucket.master.resident()
        start, width = master.data_ptr(), master.element_size()
        for piece in bucket.pieces:
            stand_in = self._stand_ins[piece.slot]
            torch_private.set_grad(stand_in, None)
            if stand_in.data_ptr() != start + width * piece.offset:  # by `p.data = p.data - ...`
                stand_in.data = self._cut(piece, master).copy_(stand_in.data)

    @contextlib.contextmanager
    def _standing_in(self) -> Iterator[None]:
        """See Note [Stand-ins]."""
        groups = {id(group): group for each in self._nest for group in each.param_groups}
        with contextlib.ExitStack() as undo:
            for group in groups.values():
                undo.enter_context(self._substituted(group))
            for table in self._tables:
                undo.enter_context(table.going_live())
            yield

    @contextlib.contextmanager
    def _substituted(self, group: dict[str, Any]) -> Iterator[None]:
        params = group["params"]
        if id(params) not in self._substitutes:
            places = [n for n, param in enumerate(params) if self._whole or param in self._by_param]
            stand_ins = [self._by_param.get(params[n], params[n]) for n in places]
            self._substitutes[id(params)] = params, places, stand_ins
        _, places, stand_ins = self._substitutes[id(params)]
        # A list with an item for each parameter, such as `param_names`, must stay beside them.
        beside = {
            key: value
            for key, value in group.items()
            if isinstance(value, list | tuple) and len(value) == len(params) > len(places)
            if key != "params" and not any(key in each.defaults for each in self._nest)
        }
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

    def stores(self) -> list[Store]:
        states = (state for table in self._tables for state in table.live.values())
        values = (value for state in states if isinstance(state, dict) for value in state.values())
        return [Store(value) for value in values if is_elementwise(value)]

    def read_state(self, piece: Piece) -> State:
        stand_in, state = self._stand_ins[piece.slot], {}
        for table in self._tables:
            for key, value in table.live.get(stand_in, {}).items():
                if isinstance(value, Tensor) and value.shape == stand_in.shape and key != "step":
                    value = value.detach().reshape(-1)
                elif isinstance(value, Tensor) and value.shape == (piece.length,):
                    key = f"{key}{_ALREADY_FLAT}"
                state[table.label(key)] = value
            state |= {table.label(_SHARED + key): table.live[key] for key in table.shared_keys}
        for place, name in sorted(self._counters):
            state[f"{_COUNTER}{place}.{name}"] = getattr(self._nest[place], name)
        return state

    def write_state(self, piece: Piece, state: State) -> None:
        stand_in, state = self._stand_ins[piece.slot], dict(state)
        for label in [label for label in state if str(label).startswith(_COUNTER)]:
            place, name = label.removeprefix(_COUNTER).split(".", 1)
            value = state.pop(label)
            for optimizer in self._nest[int(place) : int(place) + 1]:
                setattr(optimizer, name, value)
                self._counters.add((int(place), name))
        for table in self._tables:
            if piece.slot.param not in table.params:
                continue
            own = table.live[stand_in] = {}
            for label in filter(table.owns, state):
                key, value = table.key_of(label), state[label]
                if str(key).startswith(_SHARED):
                    table.share(key.removeprefix(_SHARED), value)
                elif str(key).endswith(_ALREADY_FLAT):
                    own[key.removesuffix(_ALREADY_FLAT)] = value.to(stand_in.device, copy=True)
                else:
                    own[key] = _adopt(key, value, stand_in, table.owner)

    def write_elements(self, piece: Piece, key: str, start: int, values: Tensor) -> None:
        self.read_state(piece)[key][start : start + len(values)].copy_(values)


def _in_its_shape(piece: Piece, flat: Tensor) -> Tensor:
    return piece.slot.view(flat)


def _is_torchs(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.")


def _adopt(key: Any, value: Any, stand_in: Tensor, owner: Optimizer) -> Any:
    """A copy of `value` in the form in which the optimizer would have made it."""
    if is_elementwise(value):
        dtype = stand_in.dtype if value.is_floating_point() else value.dtype
        value = value.detach().to(stand_in.device, dtype, copy=True)
        return value.view(stand_in.shape) if value.shape == (stand_in.numel(),) else value
    if key == "step" and _is_torchs(owner):
        on_device = owner.defaults.get("fused") or owner.defaults.get("capturable")
        return torch.tensor(float(value), device=stand_in.device if on_device else "cpu")
    return value.clone() if isinstance(value, Tensor) else value
