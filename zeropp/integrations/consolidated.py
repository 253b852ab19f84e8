"""The state dict that an engine last gathered for rank 0.

OpenRLHF gathers one, and then calls PEFT's `save_pretrained` on rank 0 alone without passing it.
That call cannot gather, so it is given these values.
"""

import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from zeropp.engine import DeepSpeedEngine


class _Gathered(NamedTuple):
    engine: Callable[[], DeepSpeedEngine | None]
    traffic: tuple[int, ...]
    state: Callable[[], Any]


_latest = weakref.WeakKeyDictionary[nn.Module, _Gathered]()


def remember(engine: DeepSpeedEngine, state: dict[str, Any] | None) -> dict[str, Any] | None:
    """`state`, which is None on the other ranks. It is forgotten when the script drops it."""
    kept = None if state is None else OrderedDict(state)  # a plain dict has no weak references
    held = (lambda: None) if kept is None else weakref.ref(kept)
    _latest[engine.module] = _Gathered(weakref.ref(engine), _traffic(engine), held)
    return kept


def is_current(model: nn.Module) -> bool:
    """Alike on all ranks. At stage 3, no weight changes without a step or a gather."""
    engine = _latest[model].engine() if model in _latest else None
    return engine is not None and _traffic(engine) == _latest[model].traffic


def state_of(model: nn.Module) -> Any:
    return _latest[model].state()


def _traffic(engine: DeepSpeedEngine) -> tuple[int, ...]:
    stats = engine.stats()
    return engine.micro_steps, stats["bytes_inside_node"], stats["bytes_across_nodes"]
