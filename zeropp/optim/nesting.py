"""The optimizers inside a client's optimizer, and where each of them keeps its state.

A wrapper such as Lookahead holds another optimizer, and the two may share their parameter groups,
their state, both or neither. A *nest* is an optimizer followed by all that it holds. Most
optimizers hold none, and are a nest of one.
"""

import contextlib
import copy
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from zeropp import torch_private

_PREFIX = re.compile(r"wrapper\d+\.")
_STANDARD = ("param_groups", "defaults", "state")


def nested_optimizers(client: Optimizer) -> list[Optimizer]:
    """`client` and then every optimizer that it holds, directly or not."""
    found = [client]
    for optimizer in found:
        for _, value in held_values(optimizer):
            if isinstance(value, Optimizer) and value not in found:
                found.append(value)
    return found


def held_values(optimizer: Optimizer) -> Iterator[tuple[str, Any]]:
    """Yield (attribute name, value) for all it holds outside its parameter groups and state."""
    attributes = vars(optimizer).items()
    # A wrapper may have names of its own for an inner optimizer's parameter groups and state.
    nest = [optimizer, *(value for _, value in attributes if isinstance(value, Optimizer))]
    seen = {id(getattr(each, name, None)) for each in nest for name in _STANDARD}

    def leaves(value: Any) -> Iterator[Any]:
        if not isinstance(value, dict | list | tuple | set):
            yield value
        elif id(value) not in seen:
            seen.add(id(value))
            for item in (*value, *value.values()) if isinstance(value, dict) else value:
                yield from leaves(item)

    return ((name, leaf) for name, value in attributes for leaf in leaves(value))


def held_tensors(optimizer: Optimizer) -> dict[str, list[Tensor]]:
    """Return the tensors in `held_values` by "Class.attribute". A parameter's id counts as it."""
    by_id = {id(param): param for group in optimizer.param_groups for param in group["params"]}
    held = defaultdict(list)
    for attribute, value in held_values(optimizer):
        tensor = by_id.get(value) if isinstance(value, int) else value
        if isinstance(tensor, Tensor):
            held[f"{type(optimizer).__name__}.{attribute}"].append(tensor)
    return held


class StateTable:
    """One `state` dictionary, which several optimizers of a nest may share under any names.

    The engine has one `State` for each parameter. Where a wrapper and its inner optimizer both keep
    state for a parameter, the wrapper's keys get a prefix in it.
    """

    def __init__(self, owner: Optimizer, nest: list[Optimizer], prefix: str) -> None:
        self.owner, self._prefix = owner, prefix
        self.params = {param for group in owner.param_groups for param in group["params"]}
        self.live: dict[Any, Any] = defaultdict(dict)  # what the owner's own `step` works on
        self.shared_keys: list[str] = []  # keys of `live` that are strings, not parameters
        self.holders = [each for each in nest if getattr(each, "state", None) is owner.state]
        self._places = [
            (vars(each), name)
            for each in nest
            for name, value in vars(each).items()
            if value is owner.state
        ]

    def installed(self) -> list[dict[Any, Any]]:
        """Return the dict in each attribute that held the state. A script may have replaced one."""
        return [attributes[name] for attributes, name in self._places]

    def install(self, state: dict[Any, Any]) -> None:
        for attributes, name in self._places:
            attributes[name] = state

    @contextlib.contextmanager
    def going_live(self) -> Iterator[None]:
        """Install `live` as the state for the owner's `step`, which may add keys or replace it."""
        shown, live, length = self.installed()[0], self.live, len(self.live)
        self.install(live)
        try:
            yield
        finally:
            self.live = next((each for each in self.installed() if each is not live), live)
            if self.live is not live or len(live) != length:
                self.shared_keys = [key for key in self.live if isinstance(key, str)]
            self.install(self.live if shown is live else shown)

    def share(self, key: str, value: Any) -> None:
        if key not in self.shared_keys:
            self.shared_keys.append(key)
        self.live[key] = copy.deepcopy(value)

    def unshare(self, key: str) -> None:
        if key in self.shared_keys:
            self.shared_keys.remove(key)
            del self.live[key]

    def label(self, key: Any) -> Any:
        """Return the name that the owner's `key` has in the engine's `State`."""
        return f"{self._prefix}{key}" if self._prefix else key

    def owns(self, label: Any) -> bool:
        found = _PREFIX.match(str(label))
        return (found[0] if found else "") == self._prefix

    def key_of(self, label: Any) -> Any:
        return label.removeprefix(self._prefix) if self._prefix else label


def state_tables(nest: list[Optimizer]) -> list[StateTable]:
    tables: list[StateTable] = []
    for optimizer in reversed(nest):
        state = getattr(optimizer, "state", None)
        # A wrapper's `state` may also be a property that joins those of the others.
        stored = isinstance(state, dict) and any(state is each for each in vars(optimizer).values())
        if stored and not any(state is each.owner.state for each in tables):
            params = [param for group in optimizer.param_groups for param in group["params"]]
            taken = any(not each.params.isdisjoint(params) for each in tables)
            tables.append(StateTable(optimizer, nest, f"wrapper{len(tables)}." if taken else ""))
    return tables


def complete(nest: list[Optimizer]) -> None:
    """Add the hook tables and `defaults` that a wrapper lacks if it skips `Optimizer.__init__`."""
    for optimizer in nest:
        torch_private.add_hook_tables(optimizer)
        if not hasattr(optimizer, "defaults"):
            optimizer.defaults = getattr(nest[-1], "defaults", {})
