"""Telling apart the uses of a parameter that reach `__torch_function__`."""

from typing import Any

SHAPE_QUERIES = {
    *("shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__"),
    *("nbytes", "stride", "storage_offset", "is_contiguous", "dim_order"),
}
MEMORY_QUERIES = {"data_ptr", "storage", "untyped_storage"}
_VALUE_PROPERTIES = {"data", "T", "mT", "H", "mH", "real", "imag"}
_BOOKKEEPING = {
    *("requires_grad_", "register_hook", "register_post_accumulate_grad_hook", "retain_grad"),
    *("element_size", "get_device", "_has_compatible_shallow_copy_type", "_is_view", "new"),
    *("__hash__", "__dir__"),
}
_IN_PLACE_OPERATORS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__ipow__"}
_PROPERTY_ACCESS = "__get__", "__set__", "__delete__"


def name_of(func: Any) -> str:
    """Return the name of `func`, or of the property that it gets, sets or deletes."""
    name: str = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", "") if name in _PROPERTY_ACCESS else name


def writes_first(name: str) -> bool:
    """Whether the function of this `name` changes its first argument in place."""
    return name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))


def is_bookkeeping(func: Any) -> bool:
    """Whether `func` touches neither a tensor's values nor its memory, as with `.dtype`."""
    name = name_of(func)
    if getattr(func, "__name__", "") in _PROPERTY_ACCESS:
        return name not in _VALUE_PROPERTIES
    asks_of_kind = name.startswith("is_") and name != "is_nonzero"
    return name in _BOOKKEEPING or asks_of_kind or name.startswith("new_")
