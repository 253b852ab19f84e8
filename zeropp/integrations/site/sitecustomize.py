"""Runs as each child process starts, so it must not import torch or zeropp itself.

See Note [Answering to DeepSpeed's name].
"""

import ctypes
import importlib
import importlib.util
import os
import signal
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_PR_SET_PDEATHSIG = 1


class _EnableWithAccelerate:
    """An import hook: a script that never imports accelerate does not pay for it."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "accelerate":
            return None
        others = (finder for finder in sys.meta_path if finder is not _EnableWithAccelerate)
        spec: Any = next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            if importlib.util.find_spec("zeropp"):  # the child may be another environment's
                importlib.import_module("zeropp.integrations").enable()

        spec.loader.exec_module = exec_module
        return spec


def _run_hidden_sitecustomize() -> None:
    here = os.path.dirname(__file__)
    spec = PathFinder.find_spec("sitecustomize", [path for path in sys.path if path != here])
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _EnableWithAccelerate)
    # Each rank has its own session, so a killed launcher would leave it running.
    if sys.platform == "linux" and os.environ.get("ZEROPP_LAUNCHER_PID") == str(os.getppid()):
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    _run_hidden_sitecustomize()
