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
    return None if _number(value) in (0, math.inf) else value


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
Count = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_number)]
Whole = Annotated[int, Field(lt=2**63), BeforeValidator(_number)]
Positive = Annotated[int, Field(ge=1, lt=2**63), BeforeValidator(_number)]
# transformers has written sizes such as 0.9 * hidden_size**2 unrounded.
Size = Annotated[int, Field(ge=0), BeforeValidator(_rounded_down)]
Period = Annotated[Positive | None, BeforeValidator(_none_if_never)]
Real = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_number)]
PositiveReal = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_number)]
Fraction = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_number)]
Folder = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$"), BeforeValidator(_path)]
Bits = Annotated[Literal[8, 4, 3, 2], Choice]
Dtype = Annotated[Literal["fp32", "bf16", "fp16"], DtypeName]
