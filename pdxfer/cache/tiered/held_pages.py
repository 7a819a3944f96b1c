"""The prefix index, and holds on the host pages that it finds."""

import math
from collections.abc import Sequence
from typing import Self

import numpy as np

from pdxfer._index import PrefixIndex


def private_index(pages: int) -> PrefixIndex:
    """Only this process's threads take its lock, so it needs no time-out and no file."""
    memory = np.zeros(PrefixIndex.bytes_for(pages), np.uint8)
    return PrefixIndex(memory, pages, 0, True, math.inf, -1)


class HeldPages:
    """Holds the host pages of a prompt's longest known prefix, and any reserved to extend it.

    Nothing evicts them before `release`, which may be called twice.
    """

    def __init__(self, index: PrefixIndex, keys: Sequence[bytes]) -> None:
        self._index, self.keys = index, keys
        self.pages = index.match(b"".join(keys))
        self.reserved = self.pages[:0]

    def __len__(self) -> int:
        return len(self.pages)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    @property
    def lacking(self) -> int:
        """Keys that have no page yet, not even a reserved one."""
        return len(self.keys) - len(self.pages) - len(self.reserved)

    def extend(self, end: int) -> None:
        """Also holds those of the first `end` pages that others have published since."""
        found = self._index.match(b"".join(self.keys[len(self) : end]))
        self.pages = np.concatenate((self.pages, found))

    def reserve(self, evict: bool) -> None:
        """Takes as many of the lacking pages as it can."""
        self.reserved = np.concatenate((self.reserved, self._index.reserve(self.lacking, evict)))

    def publish(self, count: int, uses: int) -> None:
        """Lets others find the first `count` reserved pages, which the caller has filled."""
        keys = b"".join(self.keys[len(self) : len(self) + count])
        filled = self._index.publish(self.reserved[:count], keys, uses)
        self.pages, self.reserved = np.concatenate((self.pages, filled)), self.reserved[count:]

    def release(self) -> None:
        held = np.concatenate((self.pages, self.reserved))
        self.pages = self.reserved = held[:0]
        self._index.release(held)
