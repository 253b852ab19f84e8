"""OmegaConf's configs as plain containers, which load without running a resolver."""

import dataclasses
import functools
import importlib
import operator
import re
from typing import Any

from zeropp.checkpoint.classes import exactly, name_of
from zeropp.errors import CheckpointError

_CLASSES = {"omegaconf.dictconfig:DictConfig", "omegaconf.listconfig:ListConfig"}
_RESOLVER = re.compile(r"\$\{.*:", re.DOTALL)
_INTERPOLATION = re.compile(r"(\\*)\$\{")


def is_config(kind: type) -> bool:
    return name_of(kind) in _CLASSES


def _library() -> Any:
    try:
        return importlib.import_module("omegaconf")
    except ImportError as error:
        raise CheckpointError("This checkpoint holds a config: pip install omegaconf.") from error


def _written(node: Any) -> Any:
    """Calls of resolvers give way to their values, but the environment may hold secrets."""
    library = _library()
    if not library.OmegaConf.is_config(node):
        return node
    written = library.OmegaConf.to_container(node)
    for key in list(written) if isinstance(written, dict) else range(len(written)):
        text = written[key]
        if isinstance(text, str) and ("oc.env" in text or not _RESOLVER.search(text)):
            continue
        try:
            written[key] = _written(node[key])
        except library.errors.OmegaConfBaseException:
            continue  # it is missing or cannot be resolved, and stays as it was written
    return written


def split_config(config: Any) -> list[Any]:
    """A part of a config that refers to other keys is saved inside its root, with its path."""
    written, path = _written(config), list[Any]()
    node, refers = config, "${" in repr(written)
    while refers and (parent := node._get_parent()) is not None:
        path.insert(0, key := node._key())
        node, inner, written = parent, written, _written(parent)
        written[key] = inner  # `config` may be an edited copy of the parent's own
    return [written, bool(_library().OmegaConf.is_struct(config)), path]


def join_config(parts: list[Any]) -> Any:
    def as_text(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: as_text(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(as_text, value))
        if dataclasses.is_dataclass(value):  # OmegaConf would make a node of it
            raise ValueError("a config holds a dataclass")
        calls_resolver = isinstance(value, str) and _RESOLVER.search(value)
        return _INTERPOLATION.sub(r"\1\1\\${", value) if calls_resolver else value

    if not isinstance(parts[0], dict | list):
        raise ValueError("a config is no container")
    library = _library().OmegaConf
    root = library.create(as_text(parts[0]), flags={"allow_objects": True})
    path = exactly(list, parts[2]) if parts[2:] else []  # format 2 has none
    config = functools.reduce(operator.getitem, path, root)
    library.set_struct(config, parts[1] or None)
    return config


def join_class(parts: list[Any]) -> Any:
    """Lightning stores the class of its hyperparameters, and calls it: so no others are allowed."""
    if parts[0] not in _CLASSES:
        raise ValueError("it names a class that is not allowed")
    return getattr(_library(), parts[0].partition(":")[2])
