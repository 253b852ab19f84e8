"""Run accelerate, Trainer, PEFT, TRL and DeepSpeed scripts on zeropp.

Note [Answering to DeepSpeed's name]
Those libraries have no registry of back ends: they look for a package and a distribution
called `deepspeed`, and import it wherever they need it. The `site` folder holds both, and
is on no path until `enable()` or `zeropp launch` puts it there. Its `deepspeed.py` turns
into `facade.py`, a view of zeropp. Being on PYTHONPATH, it reaches child processes too,
where its `sitecustomize.py` calls `enable()` as soon as accelerate is imported.
"""

import importlib
import importlib.util
import os
import sys
from typing import TYPE_CHECKING, Any

from zeropp.errors import UsageError

if TYPE_CHECKING:
    from zeropp.integrations.plugin import ZeroppPlugin
    from zeropp.integrations.trainer import TrainingArguments

__all__ = ["TrainingArguments", "ZeroppPlugin", "enable"]

_SITE = os.path.join(os.path.dirname(os.path.abspath(__file__)), "site")
_LAZY = {"ZeroppPlugin": "plugin", "TrainingArguments": "trainer"}


def enable() -> None:
    """Make `import deepspeed` give zeropp, in this process and in those it starts."""
    imported = sys.modules.get("deepspeed")
    if imported is not None and os.path.dirname(getattr(imported, "__file__", "")) != _SITE:
        raise UsageError(
            "The real DeepSpeed is already imported, so zeropp cannot take its place. Call "
            "zeropp.integrations.enable() before `import deepspeed`, or start the script "
            "with `zeropp launch`."
        )
    if _SITE not in sys.path:
        sys.path.insert(0, _SITE)
    _enable_in_children()
    importlib.import_module("deepspeed")
    if importlib.util.find_spec("accelerate"):
        importlib.import_module("accelerate")  # first, since in a child it calls enable()
        importlib.import_module(f"{__name__}.patches").apply()


def _enable_in_children() -> None:
    paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    others = [path for path in paths if path not in ("", _SITE)]
    os.environ["PYTHONPATH"] = os.pathsep.join([_SITE, *others])


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"{name} needs {error.name}: pip install 'zeropp[hf]'") from error
