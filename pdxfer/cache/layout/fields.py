"""Checks the fields of the specs, which come from callers and from peers alike."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from pdxfer.checks import flag, whole_number
from pdxfer.errors import InvalidArgument


def set_fields(instance: object, **values: object) -> None:
    """Stores checked values in a frozen dataclass."""
    for name, value in values.items():
        object.__setattr__(instance, name, value)


def optional_count(name: str, value: object, most: int) -> int | None:
    return None if value is None else whole_number(name, value, 1, most)


def optional_flag(name: str, value: object) -> bool | None:
    return None if value is None else flag(name, value)


def text(name: str, value: object) -> str:
    if not isinstance(value, str) or not 0 < len(value) <= 1024:
        raise InvalidArgument(f"{name} is {value!r}, and must be text of 1 to 1024 characters.")
    return value


def all_of(kind: type, name: str, values: object) -> tuple[Any, ...]:
    if not isinstance(values, Iterable):
        raise InvalidArgument(f"{name} is {values!r}, and must be a list of {kind.__name__}s.")
    listed = tuple(values)
    for value in listed:
        if not isinstance(value, kind):
            raise InvalidArgument(f"{name} holds {value!r}, and must hold {kind.__name__}s.")
    return listed


def by_layer(name: str, values: object, last: int) -> dict[int, Any]:
    if not isinstance(values, Mapping):
        raise InvalidArgument(f"{name} is {values!r:.80}, and must be a dict by layer.")
    return {whole_number(f"a layer in {name}", at, 0, last): one for at, one in values.items()}


def by_table(name: str, values: object) -> dict[str, Any]:
    if not isinstance(values, Mapping):
        raise InvalidArgument(f"{name} is {values!r:.80}, and must be a dict by table.")
    return {text(f"a table in {name}", table): one for table, one in values.items()}


def settings_as_text(settings: Any) -> dict[str, str]:
    """Values become text, so that they are equal again after crossing the wire."""
    try:
        return {
            text("a setting's name", name): value
            if isinstance(value, str)
            else json.dumps(value, sort_keys=True)
            for name, value in sorted(settings.items())
        }
    except (AttributeError, TypeError, ValueError):
        raise InvalidArgument(
            f"settings is {settings!r:.80}, and must map names to text or other JSON values."
        ) from None


def scales_as_floats(scales: Any) -> dict[str, float]:
    try:
        return {str(name): float(scale) for name, scale in scales.items()}
    except (AttributeError, TypeError, ValueError, RuntimeError):
        raise InvalidArgument(
            f"tensor_scales holds {scales!r}, and must map each layer to numbers by tensor name."
        ) from None
