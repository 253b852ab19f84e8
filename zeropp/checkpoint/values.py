"""Client, scheduler and extra state as JSON and tensors, so that loading them runs no code.

Note [What was saved comes back]
A record holds all that Python keeps on a value: its class, its content and its attributes (Note
[Classes by name]), and which values are one object or share memory. A value with any other state
is refused. So is one that does not come back: `encode` compares each value that it writes as text
with what that text would load as, and ends by loading the whole record as a resumed run would.
"""

import dataclasses
import functools
import hashlib
import json
import re
import reprlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from zeropp.checkpoint import forms, tensor_values
from zeropp.checkpoint.classes import Attributes, Unsaveable
from zeropp.checkpoint.forms import array as array
from zeropp.checkpoint.stored import DTYPE_NAMES, raw
from zeropp.checkpoint.tensor_values import Dense
from zeropp.errors import CheckpointError, RankError
from zeropp.params.state_view import LazyDict

MAX_DEPTH = 64
SCALARS = (type(None), bool, int, float, str)
_MAX_REPEATED = 1 << 24  # values in a record, counting a shared one at each place, beyond its size
_LONG_INT = 1 << 2000  # Python may be set to refuse 640 decimal digits
_SURROGATE = re.compile("[\ud800-\udbff]")
_WITHOUT_IDENTITY = {*forms.ATOMS, "tuple", "frozenset", "Size", "enum", "class", "global"}

_Place = tuple[Any, str, Any]  # the place around it, a format for `reprlib.repr(key)`, and the key


def check_tensor(value: Tensor, where: str) -> None:
    if value.dtype not in DTYPE_NAMES or value.layout != torch.strided or value.is_meta:
        raise CheckpointError(
            f"{where} cannot be saved: it is a {value.layout} tensor of {value.dtype} on "
            f"{value.device}. Make it a dense tensor of a common dtype."
        )


@dataclasses.dataclass
class _Object:
    """A value that can be changed, so that it matters whether two places hold the same one."""

    value: Any  # kept alive, so that its `id` stays its own
    json: Any = None  # None while its parts are being visited
    number: int | None = None  # once it has been seen twice


class _Encoder:
    def __init__(self) -> None:
        self.dense: list[Dense] = []
        self.refusal: str | None = None
        self._objects: dict[int, _Object] = {}
        self._gathered: dict[Any, Tensor] = {}
        self._shared = 0

    def visit(self, value: Any, place: _Place, depth: int) -> Any:
        if _is_json(value):
            return value
        try:
            return self._visit(value, place, depth)
        except RankError:
            raise
        except Exception as error:
            # The walk goes on, as the other ranks may be gathering sharded values that come later.
            self.refusal = self.refusal or f"{_spell(place)} cannot be saved: {_cause(error)}"
            return None

    def _visit(self, given: Any, place: _Place, depth: int) -> Any:
        if seen := self._objects.get(id(given)):
            if seen.json is None:
                raise Unsaveable("it contains itself. Leave out the reference that leads back.")
            if seen.number is None:
                seen.number, self._shared = self._shared, self._shared + 1
            return {"same": seen.number}
        if depth > MAX_DEPTH:
            raise Unsaveable(f"it nests over {MAX_DEPTH} deep. Flatten it.")
        value: Any = dict(given.items()) if issubclass(type(given), LazyDict) else given
        if issubclass(type(value), Tensor):
            value = tensor_values.without_engine(value, self._gathered)
        tag = "list" if type(value) is list else forms.tag_of(value)
        if tag in _WITHOUT_IDENTITY:
            return self._take_apart(tag, value, place, depth)
        seen = self._objects[id(given)] = _Object(given)
        seen.json = self._take_apart(tag, value, place, depth)
        return seen

    def _take_apart(self, tag: str, value: Any, place: _Place, depth: int) -> Any:
        if tag == "tensor":
            self.dense.append(Dense(value.resolve_conj().resolve_neg()))
            return self.dense[-1]
        visit = functools.partial(self.visit, depth=depth + 1)
        if tag == "list" or tag in forms.SEQUENCES:
            items = [visit(item, (place, "[{}]", index)) for index, item in enumerate(value)]
            return items if tag == "list" else {tag: items}
        form = forms.FORMS[tag]
        parts = form.split(value)
        if form.split is forms.pairs:
            step = ".{}" if type(value) is Attributes else "[{}]"
            return {tag: [[visit(half, (place, step, pair[0])) for half in pair] for pair in parts]}
        if tag in forms.ATOMS:
            loaded = form.join(parts)
            if not (loaded == value if value == value else repr(loaded) == repr(value)):
                raise Unsaveable(f"it would load as {loaded!r:.100}. Pass it as text or numbers.")
        return {tag: [visit(part, place) for part in parts]}


def _is_json(value: Any) -> bool:
    kind = type(value)
    if kind is int:
        return bool(-_LONG_INT < value < _LONG_INT)
    return not _SURROGATE.search(value) if kind is str else kind in SCALARS


def _spell(place: _Place) -> str:
    outer, step, key = place
    if outer is None:
        return str(key)
    return _spell(outer) + step.format(key if step == ".{}" else _key_text(key))


def _key_text(key: Any) -> str:
    if type(key) is int and not _is_json(key):
        return "..."
    return repr(key) if type(key) is str else reprlib.repr(key)


def _cause(error: Exception) -> str:
    if isinstance(error, Unsaveable):
        return str(error)
    return (
        f"it would not load back ({error!r:.200}). Pass numbers, strings, tensors and containers "
        "of them."
    )


def _to_json(node: _Object | Dense) -> Any:
    if isinstance(node, _Object) and node.number is not None:
        return {"shared": [node.number, node.json]}
    return node.json


def encode(root: Any, name: str) -> tuple[bytes, list[Tensor]]:
    """JSON, and the tensors that it refers to by position. Collective, if any is sharded."""
    encoder = _Encoder()
    tree = encoder.visit(root, (None, "", name), 0)
    if encoder.refusal:
        raise CheckpointError(encoder.refusal)
    tensors = tensor_values.lay_out(encoder.dense)
    text = json.dumps(tree, separators=(",", ":"), default=_to_json).encode()
    try:
        decode(text, lambda index: tensors[index].detach())
    except Exception as error:
        raise CheckpointError(f"{name} cannot be saved: {_cause(error)}") from error
    return text, tensors


def copy_to_host(value: Any) -> Any:
    """A copy that shares nothing with `value`, and that any rank can unpickle."""
    text, tensors = encode(value, "A value")
    return decode(text, lambda index: tensors[index].detach().to("cpu", copy=True))


def decode(text: bytes, tensor: Callable[[int], Tensor]) -> Any:
    """`tensor` gives the one at a position."""
    attached: dict[int, Tensor] = {}
    shared: dict[int, tuple[Any, int]] = {}  # each with the number of values in it
    # By sharing, a small file can describe an endless tree, which whoever walks it would not leave.
    count, limit = 0, len(text) + _MAX_REPEATED

    def visit(value: Any, depth: int) -> Any:
        nonlocal count
        count += 1
        if type(value) in SCALARS:
            return value
        if depth > 2 * MAX_DEPTH + 2:  # a mapping takes two levels
            raise ValueError("nested too deeply")
        if type(value) is list:
            return [visit(item, depth + 1) for item in value]
        ((tag, parts),) = value.items()
        if tag == "tensor":
            if parts not in attached:  # several views may name it
                attached[parts] = tensor(parts)
            return attached[parts]
        if tag == "shared":
            before, found = count, visit(parts[1], depth)
            shared[parts[0]] = found, count - before
            return found
        if tag == "same":
            found, size = shared[parts]
            if (count := count + size) > limit:
                raise ValueError(f"its shared values stand for over {_MAX_REPEATED} others")
            return found
        return forms.FORMS[tag].join(visit([*parts], depth))

    return visit(json.loads(text), 0)


def decode_record(text: bytes, tensor: Callable[[int], Tensor]) -> dict[str, Any]:
    if not isinstance(record := decode(text, tensor), dict):
        raise ValueError("a record is no dict")
    return record


def digest(tensor: Tensor) -> bytes:
    """Equal for two tensors only if a data file would hold the same for both."""
    found = hashlib.sha256(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
    found.update(raw(tensor))
    return found.digest()
