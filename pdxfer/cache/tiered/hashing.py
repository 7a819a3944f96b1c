"""The key of each page of a prompt: SGLang's chained SHA-256."""

import contextlib
import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pdxfer._index import chain_keys, pack_tokens
from pdxfer.checks import whole_number
from pdxfer.errors import InvalidArgument

KEY_BYTES = 32
_TOKEN_BYTES = 4

TokenIds = Sequence[int] | NDArray[np.integer[Any]] | torch.Tensor
Content = Mapping[int, bytes | str]


def page_keys(
    token_ids: TokenIds,
    page_tokens: int,
    adapter: str | None = None,
    salt: str | None = None,
    content: Content | None = None,
    weights: str | None = None,
) -> list[bytes]:
    """A key for each whole page. Each depends on everything before it.

    `content` maps a token's position to a hash of what stands behind it, such as an image.
    """
    tokens, step = _packed(token_ids), page_tokens * _TOKEN_BYTES
    key, keys = _seed(adapter, salt, weights), list[bytes]()
    for page, mark in _marks(content, page_tokens).items():
        if page < len(tokens) // step:
            keys += chain_keys(key, tokens[len(keys) * step : (page + 1) * step], step)
            key = keys[page] = hashlib.sha256(b"pdxfer-content-v1" + keys[page] + mark).digest()
    return keys + chain_keys(key, tokens[len(keys) * step :], step)


def _packed(token_ids: TokenIds) -> bytes:
    """As little-endian uint32."""
    if isinstance(token_ids, list | tuple):
        with contextlib.suppress(TypeError):
            return pack_tokens(token_ids)  # many times as fast as NumPy
    try:
        ids = np.asarray(token_ids.cpu() if torch.is_tensor(token_ids) else token_ids)
        if ids.ndim == 1 and (ids.dtype.kind in "iu" or not ids.size):
            packed = ids.astype("<u4")
            if np.array_equal(packed, ids):
                return packed.tobytes()
    except (TypeError, ValueError, OverflowError, RuntimeError):
        pass
    raise InvalidArgument(
        f"Token ids must be a flat list of integers from 0 to 2**32 - 1, not {token_ids!r:.80}."
    )


def _seed(adapter: str | None, salt: str | None, weights: str | None) -> bytes:
    """What precedes the first page. Without `weights` it is SGLang's, for extra_key and salt."""
    seed = b""
    if adapter is not None or salt is not None:
        fields = _field("adapter", adapter) + _field("salt", salt)
        seed = hashlib.sha256(b"sglang-cache-namespace-v1" + fields).digest()
    if weights is not None:
        seed = hashlib.sha256(b"pdxfer-weights-v1" + _field("weights", weights) + seed).digest()
    return seed


def _marks(content: Content | None, page_tokens: int) -> dict[int, bytes]:
    """By page, in order."""
    if not isinstance(content, Mapping | None):
        raise InvalidArgument(f"content is {content!r:.80}, and must map positions to hashes.")
    by_position = {
        whole_number("a position in content", position, 0, 1 << 32): digest
        for position, digest in (content or {}).items()
    }
    marks: dict[int, bytes] = defaultdict(bytes)
    for position, digest in sorted(by_position.items()):
        if digest is None:
            raise InvalidArgument(f"content[{position}] is None, and must be a hash.")
        field = _field("a content hash", digest)
        marks[position // page_tokens] += position.to_bytes(8, "little") + field
    return marks


def _field(name: str, value: object) -> bytes:
    """With its length, so that no two lists of fields join to the same bytes."""
    if value is None:
        return b"\0"
    if not isinstance(value, str | bytes):
        raise InvalidArgument(f"{name} is {value!r:.80}, and must be text or bytes.")
    raw = value.encode(errors="surrogatepass") if isinstance(value, str) else value
    return b"\1" + len(raw).to_bytes(8, "little") + raw
