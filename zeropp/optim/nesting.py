"""The optimizers inside a client's optimizer, and where each of them keeps its state.

A wrapper such as Lookahead holds another optimizer, and the two may share their groups, their
state, both or neither. Most optimizers hold none, and are a nest of one.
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
    """What it keeps apart from its groups and state, each with the name of its attribute."""
    attributes = vars(optimizer).items()
    # A wrapper may have names of its own for the groups and state of an inner optimizer.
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
    """By the full name of the attribute. The id of a parameter counts as that parameter."""
    by_id = {id(param): param for group in optimizer.param_groups for param in group["params"]}
    held = defaultdict(list)
    for attribute, value in held_values(optimizer):
        tensor = by_id.get(value) if isinstance(value, int) else value
        if isinstance(tensor, Tensor):
            held[f"{type(optimizer).__name__}.{attribute}"].append(tensor)
    return held


class StateTable:
    """One `state` dictionary, which several optimizers of a nest may share under any names.

    The engine has one state for each parameter. Where a wrapper and its inner optimizer both keep
    some, the wrapper's keys get a prefix there.
    """

    def __init__(self, owner: Optimizer, nest: list[Optimizer], prefix: str) -> None:
        self.owner, self._prefix = owner, prefix
        self.params = {param for group in owner.param_groups for param in group["params"]}
        self.live: dict[Any, Any] = defaultdict(dict)  # what the owner's own `step` works on
        self.shared_keys: list[str] = []  # those in `live` that are not about one parameter
        self.holders = [each for each in nest if getattr(each, "state", None) is owner.state]
        self._places = [
            (vars(each), name)
            for each in nest
            for name, value in vars(each).items()
            if value is owner.state
        ]

    def installed(self) -> list[dict[Any, Any]]:
        """What each of its names holds now. They differ after a script has assigned to one."""
        return [attributes[name] for attributes, name in self._places]

    def install(self, state: dict[Any, Any]) -> None:
        for attributes, name in self._places:
            attributes[name] = state

    @contextlib.contextmanager
    def going_live(self) -> Iterator[None]:
        """Around the owner's `step`, which may add keys to the state or replace it."""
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
        """The engine's name for `key`."""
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
    """Many wrappers never call `Optimizer.__init__`. Give them what it would have."""
    for optimizer in nest:
        torch_private.add_hook_tables(optimizer)
        if not hasattr(optimizer, "defaults"):
            optimizer.defaults = getattr(nest[-1], "defaults", {})
