"""`deepspeed.x.y` as a view of `zeropp.x.y`, plus the names that only libraries want."""

import importlib
import importlib.metadata
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch

import zeropp
from zeropp import log, torch_private
from zeropp.config import read_config


def _initialize(*args: Any, **kwargs: Any) -> Any:
    if kwargs.keys() == {"model", "config"} and not args:
        kwargs["config"] = _for_reference_model(read_config(kwargs["config"]))
    if "accelerate" in sys.modules:
        importlib.import_module("zeropp.integrations.pretrained").apply()
    if "trl.trainer.utils" in sys.modules:
        importlib.import_module("zeropp.integrations.patches").apply_to_trl()
    return zeropp.initialize(*args, **kwargs)


def _for_reference_model(config: dict[str, Any]) -> dict[str, Any]:
    """TRL gives a frozen model the training config, less its optimizer and at stage 0."""
    zero = config.get("zero_optimization")
    if "optimizer" not in config and isinstance(zero, dict) and zero.get("stage") == 0:
        for name in ("zero_quantized_gradients", "zero_quantized_weights", "zeropp_loco_param"):
            zero.pop(name, None)
        for name in ("weight_delta_bits", "gradient_bits", "intra_node_bits"):
            (config.get("zeropp") or {}).pop(name, None)
    return config


def _clone_tensors_for_torch_save(item: Any, device: torch.device | str = "cpu") -> Any:
    """Parameters are views of flat buffers, and `torch.save` would write each buffer whole."""
    clones: dict[Any, torch.Tensor] = {}

    def clone(tensor: torch.Tensor) -> torch.Tensor:
        # Tied weights stay one tensor, which is how `save_pretrained` knows them.
        view = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
        if view not in clones:
            clones[view] = tensor.detach().to(device, copy=True)
        return clones[view]

    return torch_private.tree_map_only(torch.Tensor, clone, item)


_EXTRAS: dict[str, dict[str, Any]] = {
    "deepspeed": {"initialize": _initialize},
    "deepspeed.checkpoint.utils": {"clone_tensors_for_torch_save": _clone_tensors_for_torch_save},
    "deepspeed.launcher": {},
    "deepspeed.launcher.runner": {"DEEPSPEED_ENVIRONMENT_NAME": ".deepspeed_env"},
    # transformers swaps this out and back around `Init`, and calls it only if `Init` does.
    "deepspeed.runtime.zero.partition_parameters": {"zero_wrapper_for_fp_tensor_constructor": None},
}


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
        if path in _EXTRAS or (not name.startswith("_") and _behind(path)):
            return importlib.import_module(path)
        if value is self:
            raise AttributeError(_missing(path))
        return value


class _Importer:
    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] != "deepspeed":
            return None
        if name not in _EXTRAS and _behind(name) is None:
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
