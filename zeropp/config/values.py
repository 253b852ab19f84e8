"""The kinds of value a config holds, each read the way people write it."""

import math
import os
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

_DTYPE_NAMES = {
    "float32": "fp32",
    "float": "fp32",
    "float16": "fp16",
    "half": "fp16",
    "bfloat16": "bf16",
    "bfp16": "bf16",
}


def number_if_written_as_one(value: Any) -> Any:
    """`"5e8"` and `"8"` become numbers; anything else is returned as it is."""
    if isinstance(value, str):
        for kind in (int, float):
            try:
                return kind(value)
            except ValueError:
                continue
    return value


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return number_if_written_as_one(value)


def _rounded_down(value: Any) -> Any:
    value = _number(value)
    return math.floor(value) if isinstance(value, float) and math.isfinite(value) else value


def _none_if_never(value: Any) -> Any:
    return None if _is_unbounded(_number(value)) else value


def _is_unbounded(value: Any) -> bool:
    return isinstance(value, int | float) and (value <= 0 or value == math.inf)


def zero_if_unlimited(limit: Any) -> Any:
    """People turn clipping off with 0, -1, false and infinity."""
    return 0.0 if _is_unbounded(number_if_written_as_one(limit)) else limit


def is_auto(value: Any) -> bool:
    return isinstance(value, str) and value.strip().lower() == "auto"


def is_off(value: Any) -> bool:
    """Whether a key's value leaves its feature unused, as `{"enabled": false}` does."""
    if isinstance(value, dict) and "enabled" in value:
        value = value["enabled"]
    if isinstance(value, str):
        return _word(value) in ("false", "0", "", "no", "off", "none")
    return value in (None, False, {}, [])


def _word(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _choice(value: Any) -> Any:
    value = _word(_number(value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _dtype(value: Any) -> str:
    name = _word(str(value)).removeprefix("torch.")
    return _DTYPE_NAMES.get(name, name)


def _path(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


Choice = BeforeValidator(_choice)
DtypeName = BeforeValidator(_dtype)

Flag = Annotated[bool, BeforeValidator(_word)]
# DeepSpeed only tests these for truth, and configs give them words such as "torch_impl".
Truthy = Annotated[bool, BeforeValidator(lambda value: not is_off(value))]
Count = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_number)]
Whole = Annotated[int, Field(lt=2**63), BeforeValidator(_number)]
Positive = Annotated[int, Field(ge=1, lt=2**63), BeforeValidator(_number)]
# transformers has written sizes such as 0.9 * hidden_size**2 unrounded.
Size = Annotated[int, Field(ge=0), BeforeValidator(_rounded_down)]
Period = Annotated[Positive | None, BeforeValidator(_none_if_never)]
Real = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_number)]
Limit = Annotated[Real, BeforeValidator(zero_if_unlimited)]
PositiveReal = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_number)]
Fraction = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_number)]
Folder = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$"), BeforeValidator(_path)]
Bits = Annotated[Literal[8, 4, 3, 2], Choice]
Dtype = Annotated[Literal["fp32", "bf16", "fp16"], DtypeName]
