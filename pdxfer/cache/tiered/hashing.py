"""The keys of a prompt's pages. Those of whole pages are SGLang's chained SHA-256."""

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


class Prompt:
    """Token ids, and the keys of their pages. Each key depends on everything before it.

    `content` maps a token's position to a hash of what stands behind it, such as an image.
    Only events use the last two: the caller's `label`, and the cache's `generation` at the call.
    """

    def __init__(
        self,
        token_ids: TokenIds,
        page_tokens: int,
        seed: bytes = b"",
        content: Content | None = None,
        *,
        label: object = None,
        generation: int = 0,
    ) -> None:
        self.page_tokens, self.label, self.generation = page_tokens, label, generation
        self._seed, self._packed = seed, _packed(token_ids)
        self._content = _content_by_page(content, page_tokens)
        self.tokens = len(self._packed) // _TOKEN_BYTES
        self.keys = self._whole_page_keys()

    def key_at(self, end: int) -> bytes:
        """The key of the first `end` tokens, which need not fill their last page."""
        page, rest = divmod(end, self.page_tokens)
        if not rest:
            return self.keys[page - 1] if page else hashlib.sha256(self._seed).digest()
        tokens = self._packed[(end - rest) * _TOKEN_BYTES : end * _TOKEN_BYTES]
        content = b"".join(field for at, field in self._content.get(page, ()) if at < end)
        parent = self.key_at(end - rest)
        return hashlib.sha256(b"pdxfer-tail-v1" + parent + _field("", tokens) + content).digest()

    def token_ids(self, start: int, end: int) -> list[int]:
        ids: list[int] = np.frombuffer(self._packed, "<u4")[start:end].tolist()
        return ids

    def _whole_page_keys(self) -> list[bytes]:
        tokens, step = self._packed, self.page_tokens * _TOKEN_BYTES
        key, keys = self._seed, list[bytes]()
        for page, fields in self._content.items():
            if page < len(tokens) // step:
                keys += chain_keys(key, tokens[len(keys) * step : (page + 1) * step], step)
                content = b"".join(field for _, field in fields)
                key = hashlib.sha256(b"pdxfer-content-v1" + keys[page] + content).digest()
                keys[page] = key
        return keys + chain_keys(key, tokens[len(keys) * step :], step)


def page_keys(
    token_ids: TokenIds,
    page_tokens: int,
    adapter: str | None = None,
    salt: str | None = None,
    content: Content | None = None,
    weights: str | None = None,
) -> list[bytes]:
    """A key for each whole page."""
    return Prompt(token_ids, page_tokens, seed_of(adapter, salt, weights), content).keys


def key_from(key: bytes, start: int) -> bytes:
    """The key of a page that has rows only from the token `start` on, as a window's first has."""
    return hashlib.sha256(b"pdxfer-from-v1" + key + start.to_bytes(8, "little")).digest()


def split_keys(joined: bytes) -> list[bytes]:
    return [joined[at : at + KEY_BYTES] for at in range(0, len(joined), KEY_BYTES)]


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


def seed_of(
    adapter: str | None, salt: str | None, weights: str | None, reset: str | None = None
) -> bytes:
    """What precedes the first page. Without `weights` and `reset` it is the same as in SGLang."""
    seed = b""
    if adapter is not None or salt is not None:
        fields = _field("adapter", adapter) + _field("salt", salt)
        seed = hashlib.sha256(b"sglang-cache-namespace-v1" + fields).digest()
    if weights is not None:
        seed = hashlib.sha256(b"pdxfer-weights-v1" + _field("weights", weights) + seed).digest()
    if reset is not None:
        seed = hashlib.sha256(b"pdxfer-reset-v1" + _field("name", reset) + seed).digest()
    return seed


def _content_by_page(
    content: Content | None, page_tokens: int
) -> dict[int, list[tuple[int, bytes]]]:
    """Each position, and the bytes that stand for it in a key. Pages and positions are in order."""
    if not isinstance(content, Mapping | None):
        raise InvalidArgument(f"content is {content!r:.80}, and must map positions to hashes.")
    by_position = {
        whole_number("a position in content", position, 0, 1 << 32): digest
        for position, digest in (content or {}).items()
    }
    by_page: dict[int, list[tuple[int, bytes]]] = defaultdict(list)
    for position, digest in sorted(by_position.items()):
        if digest is None:
            raise InvalidArgument(f"content[{position}] is None, and must be a hash.")
        field = _field("a content hash", digest)
        by_page[position // page_tokens].append((position, position.to_bytes(8, "little") + field))
    return by_page


def _field(name: str, value: object) -> bytes:
    """With its length, so that no two lists of fields join to the same bytes."""
    if value is None:
        return b"\0"
    if not isinstance(value, str | bytes):
        raise InvalidArgument(f"{name} is {value!r:.80}, and must be text or bytes.")
    raw = value.encode(errors="surrogatepass") if isinstance(value, str) else value
    return b"\1" + len(raw).to_bytes(8, "little") + raw
