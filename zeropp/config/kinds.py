"""Looking up a key's type and default in the schema, and checking a value against that type."""

import functools
import typing
from typing import Annotated, Any

from pydantic import TypeAdapter, ValidationError

from zeropp.config.params import USUAL_PARAMS
from zeropp.config.schema import Block, Config


@functools.cache
def kinds_of(block: type[Block]) -> dict[str, Any]:
    """The type of each of a block's keys, with its constraints."""
    return {name: info.rebuild_annotation() for name, info in block.model_fields.items()}


def block_of(kind: Any) -> type[Block] | None:
    """The block in `kind`, which may be optional."""
    if typing.get_origin(kind) is Annotated:
        return None
    options = typing.get_args(kind) or (kind,)
    return next((o for o in options if type(o) is type(Block)), None)


def value_at(tree: Any, key: str) -> Any:
    """What nested dicts hold under a dotted key, or None."""
    for name in key.split("."):
        tree = tree.get(name) if isinstance(tree, dict) else None
    return tree


def default_of(key: str) -> Any:
    """The value of a dotted key that is left out, or None if it has none."""
    if ".params." in key:
        return USUAL_PARAMS.get(key.rpartition(".")[2])
    return value_at(_defaults(), key)


@functools.cache
def _defaults() -> dict[str, Any]:
    return Config().model_dump()


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def validated(kind: Any, value: Any) -> Any:
    """`value` as a `kind`. A ValueError says why it is none, in a clause that starts with "it"."""
    try:
        return _adapter(kind).validate_python(value)
    except ValidationError as error:
        why = error.errors()[0]["msg"].removeprefix("Value error, ").replace("Input", "it")
    raise ValueError(why)
