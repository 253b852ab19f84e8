"""`deepspeed.x.y` as a view of `zeropp.x.y`, plus the names in `names/`."""

import importlib
import importlib.metadata
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from zeropp import log
from zeropp.integrations.names import NAMES

_EXTRAS = {f"deepspeed.{path}".rstrip("."): names for path, names in NAMES.items()}
_PACKAGES = {name.rsplit(".", up)[0] for name in _EXTRAS for up in range(name.count(".") + 1)}


def _missing(name: str) -> str:
    return (
        f"zeropp stands in for DeepSpeed here, and does not provide {name}. It covers ZeRO "
        "data-parallel training: see docs/migrating.md."
    )


def _behind(name: str) -> ModuleType | None:
    """zeropp's module at the place that `name` has in DeepSpeed."""
    ours = "zeropp" + name.removeprefix("deepspeed")
    try:
        return importlib.import_module(ours)
    except ModuleNotFoundError as error:
        if not f"{ours}.".startswith(f"{error.name}."):
            raise
        return None


class _View(ModuleType):
    def __getattr__(self, name: str) -> Any:
        path = f"{self.__name__}.{name}"
        value = getattr(_behind(self.__name__), name, self) if name != "__file__" else self
        if value is not self and not isinstance(value, ModuleType):
            return value
        if path in _PACKAGES or (not name.startswith("_") and _behind(path)):
            return importlib.import_module(path)
        if value is self:
            raise AttributeError(_missing(path))
        return value


class _Importer:
    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] != "deepspeed":
            return None
        if name not in _PACKAGES and _behind(name) is None:
            raise ModuleNotFoundError(_missing(name))
        return importlib.util.spec_from_loader(name, cls, is_package=True)  # type: ignore[arg-type]

    @staticmethod
    def create_module(spec: ModuleSpec) -> ModuleType:
        return _View(spec.name)

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        vars(module).update(_EXTRAS.get(module.__name__, {}))


def install() -> None:
    """Put the view in the place of the `deepspeed` module that is being imported."""
    file = sys.modules.pop("deepspeed").__file__
    sys.meta_path.insert(0, _Importer)
    root = importlib.import_module("deepspeed")
    vars(root).update(__file__=file, __version__=importlib.metadata.version("deepspeed"))
    log.info("`deepspeed` is zeropp in this process.")
