"""msgpack within limits, so that no frame can take much time or memory."""

from collections.abc import Mapping
from typing import Any

import msgpack
import numpy as np
import torch

from pdxfer.errors import InvalidArgument, ProtocolError

MAX_MESSAGE_BYTES = 80 << 20
# A prompt of a million token ids fits. A peer of the first release takes only 1 MiB.
MAX_METADATA_BYTES = 6 << 20
MAX_ITEMS = 1 << 20
MAX_DEPTH = 32
# Items are counted only as their list ends, so long nested lists must be ruled out ahead.
# Only a grant is this large, and its ids are bytes.
_LARGE_BYTES, _LONGEST_IN_LARGE = 8 << 20, 1024
# Up to here msgpack's own limits, which are the length of the data, are enough.
_SMALL_BYTES = 1024
EMPTY_MAPPING = b"\x80"
ATTACHED = "pdxfer:attached"
"""The entry of a result that holds what pdxfer's own adapters send."""


def pack(value: object) -> bytes:
    packed: bytes = msgpack.packb(value, default=_plain)
    return packed


def unpack(data: bytes) -> Any:
    try:
        limits = _limits(data) if len(data) > _SMALL_BYTES else {}
        return msgpack.unpackb(data, strict_map_key=False, ext_hook=_refuse_extension, **limits)
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise ProtocolError(f"A message cannot be read: {type(error).__name__} {error}") from None


def pack_mapping(name: str, mapping: Mapping[str, Any] | None) -> bytes:
    """A caller's metadata or result, checked as the other side will check it."""
    if mapping is None:
        return EMPTY_MAPPING
    try:
        packed = pack(dict(mapping) if isinstance(mapping, Mapping) else mapping)
        unpack_mapping(packed)
    except (TypeError, ValueError, OverflowError, RuntimeError, ProtocolError) as error:
        raise InvalidArgument(
            f"{name} must be a dict of plain values (text, bytes, numbers, lists, dicts): {error}"
        ) from None
    return packed


def attach(result: bytes, attached: Mapping[str, Any]) -> bytes:
    return pack_mapping("The result", unpack_mapping(result) | {ATTACHED: attached})


def unpack_mapping(data: bytes) -> dict[str, Any]:
    if data == EMPTY_MAPPING:
        return {}
    if len(data) > MAX_METADATA_BYTES:
        raise ProtocolError(f"It has {len(data):,} bytes, and the limit is {MAX_METADATA_BYTES:,}.")
    mapping = unpack(data)
    if not isinstance(mapping, dict):
        raise ProtocolError(f"It is a {type(mapping).__name__}.")
    level: list[Any] = [mapping]
    for _ in range(MAX_DEPTH):
        values = (
            value for held in level for value in (held.values() if type(held) is dict else held)
        )
        level = [value for value in values if type(value) in (dict, list)]
        if not level:
            return mapping
    raise ProtocolError(f"It is nested more than {MAX_DEPTH} deep.")


def _limits(data: bytes) -> dict[str, Any]:
    items = 0

    def count(container: Any) -> Any:
        nonlocal items
        items += len(container) + 1
        if items > MAX_ITEMS:
            raise ValueError(f"it has more than {MAX_ITEMS} items")
        return container

    # Lists are allocated at the length that they claim, which skipping proves without allocating.
    longest = min(len(data), MAX_ITEMS) if len(data) <= _LARGE_BYTES else _LONGEST_IN_LARGE
    limits = {"max_array_len": longest, "max_map_len": longest}
    skipper = msgpack.Unpacker(max_buffer_size=len(data), read_size=len(data), **limits)
    skipper.feed(data)
    skipper.skip()
    return {"list_hook": count, "object_hook": count, **limits}


def _plain(value: object) -> object:
    if isinstance(value, np.generic | np.ndarray | torch.Tensor):
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")


def _refuse_extension(code: int, _: bytes) -> None:
    raise ValueError(f"it has the extension type {code}")
