"""Reads values in the forms that people write them.

A value may come from Python, NumPy or torch, or as text from JSON, a flag or the environment. Each
reader takes all of those, and raises InvalidArgument with the argument's name for anything else.
"""

import math
import operator
import os
import re
from collections.abc import Collection, Iterable, Mapping
from datetime import timedelta
from decimal import Decimal
from numbers import Real
from pathlib import Path
from typing import Any, SupportsIndex, TypeVar

import numpy as np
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
_DTYPES = (
    "bfloat16",
    "float16",
    "float32",
    "float8_e4m3fn",
    "float8_e5m2",
    "uint8",
    "int8",
    "int16",
    "int32",
    "int64",
    "bool",
    "float64",
    "float8_e8m0fnu",
    "float8_e4m3fnuz",
)
_FLAGS = dict.fromkeys(("true", "yes", "on", "1"), True)
_FLAGS |= dict.fromkeys(("false", "no", "off", "0", ""), False)
# The digits are bounded, because 1e999999999 would take minutes to turn into an int.
_NUMBER_AND_UNIT = re.compile(
    r"([+-]?(?:\d(?:_?\d){0,29}(?:\.\d{0,20})?|\.\d{1,20})(?:e[+-]?\d{1,2})?)\s*([a-z]*)", re.ASCII
)
_NO_UNIT = {"": 1}
_SIZE_UNITS = {"": 1, "b": 1, "bytes": 1} | {
    prefix + suffix: (1000 if suffix == "b" else 1024) ** power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix in ("", "i", "ib", "b")
}
_TIME_UNITS: dict[str, int | Decimal] = {
    "": 1,
    "ms": Decimal("0.001"),
    "s": 1,
    "sec": 1,
    "m": 60,
    "min": 60,
    "h": 3600,
}
# Locks and sockets overflow on a longer wait. Whoever writes 1e12 means "do not give up".
_LONGEST_WAIT = 14 * 24 * 3600


def dtype_name(dtype: str | torch.dtype) -> str:
    """torch's name for `bf16`, `BFloat16`, `torch.bfloat16`, `np.float16` and the like."""
    written = dtype.__name__ if isinstance(dtype, type) else str(dtype)
    name = _spelling(written).removeprefix("torch.")
    name = _DTYPE_ALIASES.get(name, name)
    if name not in _DTYPES:
        raise InvalidArgument(f"dtype {dtype!r} is not one of {', '.join(_DTYPES)}.")
    return name


def torch_device(device: Any) -> torch.device:
    """Also from `CUDA:0`, and from a GPU's number alone. The device need not exist."""
    number = as_integer(device)
    try:
        if number is not None:
            return torch.device("cuda", number)
        return torch.device(_spelling(device) if isinstance(device, str) else device)
    except (RuntimeError, TypeError, ValueError):
        raise InvalidArgument(
            f"device is {device!r:.80}, and must be cpu, cuda or cuda:N."
        ) from None


def as_integer(value: Any) -> int | None:
    """`value` as an int if it is exactly one, as `8e6`, `"8"` and `torch.tensor(8)` are."""
    if type(value) is int:
        return value
    number = _number(value, _NO_UNIT)
    return int(number) if number is not None and number == int(number) else None


def whole_number(name: str, value: Any, least: int, most: int | None = None) -> int:
    number = as_integer(value)
    if number is None or number < least or (most is not None and number > most):
        bounds = f"{least} or more" if most is None else f"from {least} to {most}"
        raise InvalidArgument(f"{name} is {value!r:.80}, and must be a whole number, {bounds}.")
    return number


def positive_number(name: str, value: Any) -> float:
    number = _number(value, _NO_UNIT)
    if number is None or number <= 0:
        raise InvalidArgument(f"{name} is {value!r:.80}, and must be a finite number above 0.")
    return float(number)


def parse_size(size: Any, name: str = "size") -> int:
    """Bytes, rounded down. `GB` is 10^9; `GiB`, and a bare `g` as in Docker and Java, are 2^30."""
    number = _number(size, _SIZE_UNITS)
    # A fraction such as 0.8 or 1.5 was meant as a share, or in a unit that was left out.
    if number is None or number < 0 or (number < 1000 and number != int(number)):
        raise InvalidArgument(f"{name} is {size!r:.80}. Write it as 8GiB, 8 GB, 8g, or in bytes.")
    return int(number)


def seconds(name: str, value: Any) -> float:
    """Also from a timedelta, and from text with a unit, such as `500ms` or `2 min`."""
    if type(value) in (int, float) and 0 <= value <= _LONGEST_WAIT:
        return float(value)
    number = _number(value.total_seconds() if isinstance(value, timedelta) else value, _TIME_UNITS)
    if number is None or number < 0:
        raise InvalidArgument(f"{name} is {value!r:.80}, and must be a finite number of seconds.")
    return min(float(number), float(_LONGEST_WAIT))


def flag(name: str, value: Any) -> bool:
    """Text is read for what it says, where `bool("false")` would be true. None is false."""
    plain = _unwrapped(value)
    if plain is None or isinstance(plain, int):
        return bool(plain)
    if isinstance(plain, str) and _spelling(plain) in _FLAGS:
        return _FLAGS[_spelling(plain)]
    raise InvalidArgument(f"{name} is {value!r:.80}, and must be true or false.")


def choice(name: str, value: object, choices: Collection[Name]) -> Name:
    """One of `choices`, in any case and with `-` and `_` alike."""
    chosen = _spelling(str(value))
    for known in choices:
        if _spelling(known) == chosen:
            return known
    raise InvalidArgument(f"{name} is {value!r:.80}, and must be one of {', '.join(choices)}.")


def text_list(name: str, value: Any) -> list[str]:
    """From a list of text, or from one text with commas or spaces between the entries."""
    if isinstance(value, str):
        return value.replace(",", " ").split()
    entries = list(value) if isinstance(value, Iterable) else [value]
    if not all(isinstance(entry, str) for entry in entries):
        raise InvalidArgument(f"{name} is {value!r:.80}, and must be text or a list of text.")
    return [entry.strip() for entry in entries]


def user_path(name: str, path: object) -> Path:
    """With ~ expanded, or left as it is for a user who does not exist."""
    if not isinstance(path, str | os.PathLike) or "\0" in (text := os.fsdecode(path)):
        raise InvalidArgument(f"{name} is {path!r:.80}, and must be a path.")
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path's own raises RuntimeError)


def _spelling(text: str) -> str:
    return text.strip().lower().replace("-", "_")


def _unwrapped(value: Any) -> Any:
    """The Python value in a NumPy scalar, or in an array or tensor that has one element."""
    if isinstance(value, torch.Tensor):
        return value.item() if value.numel() == 1 and not value.is_meta else value
    return value.item() if isinstance(value, np.generic | np.ndarray) and value.size == 1 else value


def _number(value: Any, units: Mapping[str, int | Decimal]) -> Decimal | None:
    """Exact and finite, or None. A bool is no number: it is a sign of arguments out of order."""
    value = _unwrapped(value)
    if isinstance(value, str):
        match = _NUMBER_AND_UNIT.fullmatch(value.strip().lower())
        return Decimal(match[1]) * units[match[2]] if match and match[2] in units else None
    if isinstance(value, bool):
        return None
    if isinstance(value, SupportsIndex) and not isinstance(value, np.ndarray | torch.Tensor):
        return Decimal(operator.index(value))
    if isinstance(value, Real | Decimal) and math.isfinite(value):
        return Decimal(float(value))
    return None
