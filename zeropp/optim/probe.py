"""Finding out, by experiment, how an unknown optimizer's work may be shared among ranks.

Note [The probe]
Copies of the optimizer train a few small dummy tensors on made-up gradients, in three ways: all
together, as one process would; cut into flat slices on two copies, as shards would be; and whole
but divided between two copies, as owners would have them. A way is sound if it ends where the
first does. The optimizer itself, the model and the random number generators stay as they were.
"""

import contextlib
import copy
import itertools
import random
import types
import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from zeropp import torch_private
from zeropp.optim import nesting
from zeropp.optim.client_updater import BY_POSITION, lists_beside, tags_of
from zeropp.plan.layout import full_shape
from zeropp.state.parameter import keeper_of

_STEPS = 12  # enough for what happens every few steps, as in Lookahead or SOAP
# The length of a dimension, by the number of them. From the longest on, state may be quantized.
_TINY, _LONGEST = {1: 64, 2: 12, 3: 4}, {1: 4096, 2: 128, 3: 16}
_LEAST_RATE = 0.01  # a warm-up may have set the rate to zero
_LEAST_DECAY = 0.1  # of one that is on, so that what it depends on shows
_MOST_KINDS, _SMALL_HELPER = 16, 10_000
_ROUNDING = 1e-4  # of the distance that a tensor has moved


class Finding(NamedTuple):
    slicing_matters: bool
    splitting_matters: bool


class Inconclusive(Exception):
    """Its message completes "the optimizer ..."."""


class Communicates(Inconclusive):
    pass


class _Dummy(NamedTuple):
    param: Tensor  # the real one, whose group and tags it takes
    start: Tensor
    grads: list[Tensor]


# What a copy of the optimizer gets: for some dummies, by their index, a slice or else the whole.
_Share = dict[int, slice | None]


def probe(optimizer: Optimizer, device: torch.device, thorough: bool = True) -> Finding:
    """Involves no other rank. Unless it is `thorough`, tiny tensors are enough if they work."""
    # Tiny ones first: Shampoo would make a square matrix as wide as each large slice is long.
    with contextlib.suppress(Inconclusive):
        finding = _try(optimizer, device, _TINY)
        if finding.slicing_matters or not thorough:
            return finding
    return _try(optimizer, device, _LONGEST)


def _try(optimizer: Optimizer, device: torch.device, longest: dict[int, int]) -> Finding:
    nest = nesting.nested_optimizers(optimizer)
    with _leaving_no_trace(device):
        sample = enumerate(_sample(optimizer))
        dummies = [_make_dummy(param, n, device, longest) for n, param in sample]
        indices = range(len(dummies))
        cuts = [max(1, dummy.start.numel() * 3 // 7) for dummy in dummies]
        heads: _Share = {n: slice(cuts[n]) for n in indices}
        tails: _Share = {n: slice(cuts[n], None) for n in indices if dummies[n].start.numel() > 1}
        try:
            moved, again = (_train(nest, dummies, [dict.fromkeys(indices)]) for _ in range(2))
        except Inconclusive:
            raise
        except Exception as error:
            raise Inconclusive(f"raised {type(error).__name__} ({error})") from error
        if not any(map(_shows, moved, dummies)) or not torch.cat(moved).isfinite().all():
            raise Inconclusive("hardly moved them, or moved them to Inf or NaN")

        def matters(shares: list[_Share]) -> bool:
            try:
                found = _train(nest, dummies, [share for share in shares if share])
            except Exception:
                return True
            return not all(map(_agrees, found, moved, again, dummies))

        halves = [dict.fromkeys(indices[first::2]) for first in range(2)]
        return Finding(matters([heads, tails]), matters(halves))


def _shows(moved: Tensor, dummy: _Dummy) -> bool:
    """A move that is hardly more than rounding would agree with any other."""
    return bool(moved.norm() > 100 * torch.finfo(moved.dtype).eps * dummy.start.norm())


def _agrees(found: Tensor, moved: Tensor, again: Tensor, dummy: _Dummy) -> bool:
    """An optimizer that draws random numbers need agree only as well as it does with itself."""
    rounding = _ROUNDING * moved.norm() + torch.finfo(moved.dtype).eps * dummy.start.norm()
    return bool((found - moved).norm() <= rounding + 3 * (again - moved).norm())


def _sample(optimizer: Optimizer) -> list[Tensor]:
    """The two largest parameters of each kind that the optimizer could tell apart."""
    kinds = defaultdict(list)
    for group in optimizer.param_groups:
        choices = [(key, v) for key, v in group.items() if isinstance(v, bool | str)]
        for param in group["params"]:
            if param.requires_grad and full_shape(param).numel():
                flags = [(key, v) for key, v in tags_of(param).items() if isinstance(v, bool)]
                kinds[(len(full_shape(param)), *map(str, group), *choices, *flags)].append(param)
    return [
        param
        for alike in itertools.islice(kinds.values(), _MOST_KINDS)
        for param in sorted(alike, key=lambda each: -full_shape(each).numel())[:2]
    ]


def _make_dummy(param: Tensor, number: int, device: torch.device, limits: dict[int, int]) -> _Dummy:
    """Gradients keep a direction, and differ in size by element, by tensor and by step."""
    real = full_shape(param)
    longest = limits.get(len(real), limits[3])
    if len(real) == 2 and min(real) < longest:  # a thin matrix, such as LoRA's, may stay longer
        longest *= min(8, longest // min(real))
    shape = [min(size, longest) for size in real]
    generator = torch.Generator().manual_seed(number)
    draws = torch.randn(_STEPS + 3, *shape, generator=generator, dtype=torch.float32, device="cpu")
    start, direction, spread, *noises = draws.to(device)
    sizes = (0.3 ** (number % 3) * 0.1 ** (step % 3) for step in itertools.count())
    grads = [(direction + noise) * spread.exp() * size for noise, size in zip(noises, sizes)]
    return _Dummy(param, 0.05 * start, grads)


def _train(nest: list[Optimizer], dummies: list[_Dummy], shares: list[_Share]) -> list[Tensor]:
    """How far each dummy's elements have moved."""

    def cut(tensor: Tensor, part: slice | None) -> Tensor:
        return (tensor if part is None else tensor.flatten()[part]).clone()

    ends: list[list[Tensor]] = [[] for _ in dummies]
    for share in shares:
        tensors = {n: nn.Parameter(cut(dummies[n].start, part)) for n, part in share.items()}
        for n, tensor in tensors.items():
            vars(tensor).update(tags_of(dummies[n].param))
        twin = _Twins(nest, {dummies[n].param: tensor for n, tensor in tensors.items()}).outermost
        for step in range(_STEPS):
            for n, tensor in tensors.items():
                tensor.grad = cut(dummies[n].grads[step], share[n])
            with torch.no_grad(), torch_private.without_step_hooks(twin):
                type(twin).step(twin)
        for n, tensor in tensors.items():
            ends[n].append(tensor.detach().flatten())
    return [torch.cat(parts) - dummy.start.flatten() for parts, dummy in zip(ends, dummies)]


class _Twins:
    """Copies of a nest of optimizers, with `stand_ins` for some parameters and without the rest.

    `copy.deepcopy` would drop an optimizer's attributes, and copy any model that they lead to.
    """

    def __init__(self, nest: list[Optimizer], stand_ins: dict[Tensor, Tensor]) -> None:
        self._nest, self._stand_ins = nest, stand_ins
        self._groups = {id(group) for each in nest for group in each.param_groups}
        self._params = {p for each in nest for group in each.param_groups for p in group["params"]}
        self._made: dict[int, Any] = {id(each): object.__new__(type(each)) for each in nest}
        for each in nest:
            attributes = torch_private.attributes_but_hooks(each)
            for wrapped in ("step", "zero_grad"):  # by a scheduler or an engine, for the original
                attributes.pop(wrapped, None)
            twin = self._made[id(each)]
            vars(twin).update({name: self._copy(value) for name, value in attributes.items()})
            torch_private.add_hook_tables(twin)
        self.outermost: Optimizer = self._made[id(nest[0])]

    def _copy(self, value: Any) -> Any:
        if id(value) not in self._made:
            self._made[id(value)] = self._make(value)
        return self._made[id(value)]

    def _make(self, value: Any) -> Any:
        if isinstance(value, nn.Parameter):
            return self._stand_ins.get(value, nn.Parameter(torch.empty(0)))
        if isinstance(value, Tensor):
            return value.detach().clone()
        if isinstance(value, nn.Module):  # through the model, the step could reach real weights
            own = list(value.parameters())
            small = sum(full_shape(param).numel() for param in own) < _SMALL_HELPER
            is_helper = small and self._params.isdisjoint(own) and not any(map(keeper_of, own))
            return copy.deepcopy(value) if is_helper else nn.Module()
        if isinstance(value, torch.Generator):  # each copy draws other numbers, as from torch's own
            return torch.Generator(value.device).manual_seed(random.getrandbits(62))
        if isinstance(value, np.random.Generator):
            return np.random.default_rng(random.getrandbits(62))
        if isinstance(value, types.MethodType) and value.__self__ in self._nest:
            return types.MethodType(value.__func__, self._copy(value.__self__))
        if id(value) in self._groups:
            return self._make_group(value)
        if isinstance(value, dict):
            return self._make_table(value)
        if type(value) in (list, tuple, set):
            return type(value)(map(self._copy, value))
        with contextlib.suppress(TypeError, copy.Error):  # such as a lock or a Python module
            twin = copy.copy(value)
            if hasattr(twin, BY_POSITION):  # the dummies have other places
                setattr(twin, BY_POSITION, {})
            return twin
        return value

    def _make_group(self, group: dict[str, Any]) -> dict[str, Any]:
        places = [n for n, param in enumerate(group["params"]) if param in self._stand_ins]
        lists = lists_beside(group, self._nest) | {"params": group["params"]}
        twin = {key: self._copy(value) for key, value in group.items() if key not in lists}
        twin |= {key: [self._copy(items[n]) for n in places] for key, items in lists.items()}
        if isinstance(rate := twin.get("lr"), Tensor):
            rate.clamp_(min=_LEAST_RATE)
        elif isinstance(rate, int | float):
            twin["lr"] = max(rate, _LEAST_RATE)
        if isinstance(decay := twin.get("weight_decay"), float) and decay > 0:
            twin["weight_decay"] = max(decay, _LEAST_DECAY)
        return twin

    def _make_table(self, table: dict[Any, Any]) -> dict[Any, Any]:
        twin = self._made[id(table)] = copy.copy(table)
        twin.clear()
        for key, value in dict.items(table):
            if not isinstance(key, Tensor):
                twin[key] = self._copy(value)
            elif key in self._stand_ins:
                stand_in = self._stand_ins[key]
                if not isinstance(value, dict):
                    twin[stand_in] = self._copy(value)
                elif (state := _first_state(value, key, stand_in)) is not None:
                    twin[stand_in] = state
        return twin


def _first_state(state: dict[Any, Any], param: Tensor, stand_in: Tensor) -> dict[Any, Any] | None:
    """Some optimizers make state in their constructor. Other shapes are left for a step to make."""
    twin = {}
    for key, value in state.items():
        if not isinstance(value, Tensor) or not value.dim():
            twin[key] = copy.deepcopy(value)
        elif value.shape == full_shape(param) and not torch_private.is_wrapper(value):
            first = value.detach()[(0,) * value.dim()]
            twin[key] = first.to(stand_in.device).expand_as(stand_in).clone()
        else:
            return None
    return twin


@contextlib.contextmanager
def _leaving_no_trace(device: torch.device) -> Iterator[None]:
    def refuse() -> None:
        raise Communicates("communicates with other ranks in its step")

    with contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.enter_context(torch.random.fork_rng([] if device.type == "cpu" else [device]))
        undo.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.compiler.set_stance("force_eager"))  # or each shape would compile
        undo.enter_context(torch_private.BeforeCollectives(refuse))
        yield
