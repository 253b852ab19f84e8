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
from zeropp.optim.updaters import State, Updater, is_elementwise
from zeropp.plan.layout import Piece, Slot
from zeropp.state.bucket import Bucket
from zeropp.state.gradients import Gradients
from zeropp.state.store import Access, Store

_SHARED = "shared."  # starts a key that the optimizer keeps once for all its parameters
_ALREADY_FLAT = ".flat"  # ends the key of a vector that would pass for flattened state


class ClientUpdater(Updater):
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
        # By the id of a group's list of parameters: that list, and what takes its place.
        self._substitutes: dict[int, tuple[list[Tensor], dict[str, list[Any]]]] = {}

    def _make_stand_in(self, bucket: Bucket, piece: Piece) -> Tensor:
        param = piece.slot.param
        is_own_master = bucket.gradients and bucket.gradients.shown and not bucket.has_own_master
        # Then it serves an optimizer that also reaches it in other ways. torch's do not, and read
        # the `.grad` of a plain tensor faster.
        if is_own_master and not _is_torchs(self._nest[0]):
            return param
        stand_in = self._cut(piece, bucket.master.resident()).detach().requires_grad_()
        # Scripts tag parameters for their optimizers, as with `param.lr_scale = 0.1`.
        vars(stand_in).update({k: v for k, v in vars(param).items() if not k.startswith("ds_")})
        return stand_in

    def update(
        self, sums: dict[Bucket, Gradients], active: set[Slot], grad_scale: float
    ) -> Iterator[Bucket]:
        for bucket, gradients in sums.items():
            with gradients.total.open(Access.UPDATE) as total:
                scaled = total.float().mul_(grad_scale)
            for piece in bucket.pieces:
                grad = self._cut(piece, scaled) if piece.slot in active else None
                torch_private.set_grad(self._stand_ins[piece.slot], grad)
        client = self._nest[0]
        try:
            # The engine calls the step hooks itself, at times when the model is as they expect.
            with self._standing_in(), torch_private.without_step_hooks(client), torch.no_grad():
                type(client).step(client)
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
                lists = self._substitute(group)
                undo.callback(group.update, {key: group[key] for key in lists})
                group.update(lists)
            for table in self._tables:
                undo.enter_context(table.going_live())
            yield

    def _substitute(self, group: dict[str, Any]) -> dict[str, list[Any]]:
        params = group["params"]
        if id(params) not in self._substitutes:
            # At stage 0 frozen parameters keep their places, for lists that run beside this one.
            kept = [self._whole or param in self._by_param for param in params]
            lists: dict[str, list[Any]] = {
                key: [item for item, keep in zip(group[key], kept, strict=True) if keep]
                for key in ("params", "param_names")
                if key in group
            }
            lists["params"] = [self._by_param.get(param, param) for param in lists["params"]]
            self._substitutes[id(params)] = params, lists
        return self._substitutes[id(params)][1]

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
        return state

    def write_state(self, piece: Piece, state: State) -> None:
        stand_in = self._stand_ins[piece.slot]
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
