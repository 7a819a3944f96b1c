"""The prefix index. csrc/index/prefix_index.h describes each call. Keys are joined digests."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

_Ids = NDArray[np.int64]

MOST_MEMBERS: int

def pack_tokens(ids: Sequence[int], /) -> bytes:
    """As little-endian uint32. Raises TypeError unless all are plain ints that fit."""

def chain_keys(seed: bytes, tokens: bytes, page_bytes: int, /) -> list[bytes]:
    """For each whole page, the SHA-256 of the key before it (at first `seed`) and the page."""

def try_lock_byte(fd: int, byte: int, kind: int, /) -> bool:
    """F_OFD_SETLK, which some builds of Python lack. False means that a holder is in the way."""

class PrefixIndex:
    """A call raises Timeout if another member keeps the lock for `timeout` seconds."""

    def __init__(
        self,
        memory: NDArray[np.uint8],
        pages: int,
        member: int,
        create: bool,
        timeout: float,
        lock_fd: int,
        /,
    ) -> None: ...
    @staticmethod
    def bytes_for(pages: int, /) -> int: ...
    def match(self, keys: bytes, /) -> _Ids: ...
    def match_each(self, keys: bytes, /) -> _Ids: ...
    def contains(self, keys: bytes, /) -> _Ids: ...
    def changes(
        self, position: int, /
    ) -> tuple[int, list[tuple[Literal["stored", "removed", "cleared"], bytes]]]:
        """The position for the next call, and each change with its key."""

    def reserve(self, count: int, evict: bool, /) -> _Ids: ...
    def publish(self, ids: _Ids, keys: bytes, uses: int, /) -> _Ids: ...
    def use(self, ids: _Ids, /) -> _Ids: ...
    def learn(self, ids: _Ids, is_load: bool, /) -> None: ...
    def next_to_evict(self, count: int, /) -> _Ids: ...
    def keys(self, ids: _Ids, /) -> bytes: ...
    def hold_again(self, ids: _Ids, /) -> None: ...
    def release(self, ids: _Ids, /) -> None: ...
    def evict(self, ids: _Ids, /) -> None: ...
    def clear(self) -> None: ...
    def dismiss(self, member: int, /) -> None: ...
    def members(self) -> int: ...
    def counts(self) -> tuple[int, int, int, int]:
        """Pages that are free, cached and held, and evictions so far."""
