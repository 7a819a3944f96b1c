"""Reads values in the forms that people write them."""

import math
import operator
import os
import re
from collections.abc import Collection
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeVar

import torch

from pdxfer.errors import InvalidArgument

Name = TypeVar("Name", bound=str)

_DTYPE_ALIASES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "f16": "float16",
    "half": "float16",
    "fp32": "float32",
    "f32": "float32",
    "float": "float32",
    "fp8": "float8_e4m3fn",
    "float8": "float8_e4m3fn",
    "fp8_e4m3": "float8_e4m3fn",
    "float8_e4m3": "float8_e4m3fn",
    "fp8_e5m2": "float8_e5m2",
    "u8": "uint8",
    "i8": "int8",
}
_DTYPES = ("bfloat16", "float16", "float32", "float8_e4m3fn", "float8_e5m2", "uint8", "int8")
_SIZE = re.compile(r"(\d{1,20}(?:\.\d{0,9})?|\.\d{1,9})\s*(?:([kmgt])(ib|i|b)?|b|bytes)?", re.ASCII)


def dtype_name(dtype: str | torch.dtype) -> str:
    """torch's name for `bf16`, `BFloat16`, `torch.bfloat16` and the like."""
    name = str(dtype).strip().lower().removeprefix("torch.")
    name = _DTYPE_ALIASES.get(name, name)
    if name not in _DTYPES:
        raise InvalidArgument(f"dtype {dtype!r} is not one of {', '.join(_DTYPES)}.")
    return name


def parse_size(size: int | str, name: str = "size") -> int:
    """Bytes. `GB` is 10^9; `GiB`, and a bare `g` as in Docker and Java, are 2^30."""
    if not isinstance(size, str):
        return whole_number(name, size, 0)
    match = _SIZE.fullmatch(size.strip().lower())
    if not match:
        raise InvalidArgument(f"{name} is {size!r}. Write it as 8GiB, 8 GB, 8g, or in bytes.")
    number, prefix, suffix = match.groups()
    unit = (1000 if suffix == "b" else 1024) ** ("kmgt".index(prefix) + 1 if prefix else 0)
    return int(Decimal(number) * unit)


def user_path(name: str, path: object) -> Path:
    """With ~ expanded, or left as it is for a user who does not exist."""
    if not isinstance(path, str | os.PathLike):
        raise InvalidArgument(f"{name} is {path!r}, and must be a path.")
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's own raises RuntimeError)


def whole_number(name: str, value: Any, least: int, most: int | None = None) -> int:
    """`value` as an int, from NumPy's and torch's integers too."""
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or number < least or (most is not None and number > most):
        bounds = f"{least} or more" if most is None else f"from {least} to {most}"
        raise InvalidArgument(f"{name} is {value!r}, and must be a whole number, {bounds}.")
    return number


def choice(name: str, value: object, choices: Collection[Name]) -> Name:
    """One of `choices`, in any case and with `-` for `_`."""
    chosen = str(value).strip().lower().replace("-", "_")
    for known in choices:
        if known == chosen:
            return known
    raise InvalidArgument(f"{name} is {value!r}, and must be one of {', '.join(choices)}.")


def seconds(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise InvalidArgument(f"{name} is {value!r}, and must be a finite number of seconds.")
    return float(value)
