"""What storage back ends do without the GIL."""

from collections.abc import Sequence

from pdxfer.cache.host.pages import Buffers

_Shares = Sequence[tuple[str, str, int, str, list[int]]]

BUFFER_BYTES: int
"""The size of each channel's buffer."""

class Stalled(RuntimeError):
    """I/O was given up on, and may touch its memory until `Store.settle` returns True."""

class Usrbio:
    """3FS's functions for I/O, and the memory that they can reach. Pointers are integers."""

    def __init__(self, library: int, timeout: float, /) -> None: ...
    def add_iov(self, iov: int, base: int, nbytes: int, /) -> None: ...

class Store:
    """A folder of pages; csrc/store/store.h has the details. Its failures are RuntimeError.

    Give it channels for reading and for writing before any other call. It is thread-safe then.
    """

    def __init__(self, root: bytes, cap: int | None, direct: bool, /) -> None: ...
    def add_system_channel(self, write: bool, /) -> None: ...
    def add_usrbio_channel(
        self, write: bool, api: Usrbio, ring: int, entries: int, buffer: int, /
    ) -> None: ...
    def exists(self, shares: _Shares, keys: Sequence[bytes], leading: bool, /) -> list[bool]:
        """With `leading`, the list ends before the first page that is not there."""
    def put(
        self, shares: _Shares, keys: Sequence[bytes], buffers: Sequence[Buffers], /
    ) -> list[bool]: ...
    def get(
        self, shares: _Shares, keys: Sequence[bytes], buffers: Sequence[Buffers], /
    ) -> list[bool]: ...
    def touch(self, shares: _Shares, keys: Sequence[bytes], /) -> None: ...
    def verify(self, fingerprint: str, suffix: str, key: bytes, version_1: bool, /) -> str | None:
        """What is wrong with a page, if anything."""
    def clear(self, fingerprint: str, /) -> int:
        """Removes the segments of a fingerprint, or all if it is empty. Counts their pages."""
    def bytes_by_fingerprint(self) -> dict[str, int]: ...
    def take_warnings(self) -> list[bytes]: ...
    def lacks_marker(self) -> bool:
        """Whether a `put` has found the folder without its pdxfer.json since the last call."""
    def settle(self) -> bool:
        """Whether all I/O that was given up on has ended."""
    def maintain(self) -> None:
        """Sweeps up after dead writers, and sets the total under the cap right."""
    def wants_maintenance(self) -> bool: ...
    def stop_maintenance(self) -> None: ...

def checksums(
    names: Sequence[str], addresses: Sequence[Sequence[int]], sizes: Sequence[Sequence[int]], /
) -> bytes:
    """16 bytes for each name: the XXH3-128 of its pieces of memory, itself, and zeros to a KiB."""
