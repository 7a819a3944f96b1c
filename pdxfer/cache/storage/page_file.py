"""The bytes of one page file, as docs/format.md fixes them."""

import ctypes
import struct
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import xxhash

from pdxfer._native import CpuExecutor
from pdxfer.cache.host.layout import ALIGNMENT, aligned
from pdxfer.cache.layout.planner import Ids, Pairing, View

VERSION = 1
HEADER_BYTES = ALIGNMENT
_MAGIC = b"PDXFERKV"
# Magic, version, the name's length, the payload's length, and the payload's checksum.
_FIELDS = struct.Struct("<8sIIQ16s")
_copier = CpuExecutor(1)

Span = tuple[int, int]
"""An address, and a number of bytes."""


def file_bytes(part_bytes: Iterable[int]) -> int:
    return HEADER_BYTES + sum(map(aligned, part_bytes))


def memory_at(address: int, nbytes: int) -> memoryview:
    return memoryview((ctypes.c_ubyte * nbytes).from_address(address)).cast("B")


def header(name: str, payload: Iterable[memoryview]) -> bytes:
    checksum, nbytes = xxhash.xxh3_128(), 0
    for chunk in payload:
        checksum.update(chunk)
        nbytes += len(chunk)
    fields = _FIELDS.pack(_MAGIC, VERSION, len(name), nbytes, checksum.digest())
    return (fields + name.encode()).ljust(HEADER_BYTES, b"\0")


def fault(found: bytes, name: str, payload: Iterable[memoryview]) -> str | None:
    """What is wrong with a file, given its header and the rest."""
    if len(found) < HEADER_BYTES or not found.startswith(_MAGIC):
        return "it has no header"
    _, version, _, nbytes, checksum = _FIELDS.unpack_from(found)
    if version != VERSION:
        return f"it has format version {version}, and this pdxfer reads version {VERSION}"
    expected = header(name, payload)
    *_, actual_bytes, actual_checksum = _FIELDS.unpack_from(expected)
    if nbytes != actual_bytes:
        return f"it has {actual_bytes} bytes of payload, and its header says {nbytes}"
    if checksum != actual_checksum:
        return "its checksum is wrong"
    return None if found == expected else "its header is not this page's"


class PageImage:
    """A page file as spans of memory.

    Parts stay where they are as far as the I/O can reach them there. The header, the padding and
    parts in several pieces go through a scratch buffer.
    """

    def __init__(
        self,
        parts: Sequence[tuple[Ids, int]],
        reachable: Callable[[int, int], bool],
        scratch: Callable[[int], int],
    ) -> None:
        """Each part is the addresses of its pieces, and the bytes of one."""
        in_place = [
            nbytes - nbytes % ALIGNMENT if len(at) == 1 and reachable(int(at[0]), nbytes) else 0
            for at, nbytes in parts
        ]
        rests = [
            len(at) * nbytes - kept for (at, nbytes), kept in zip(parts, in_place, strict=True)
        ]
        cursor = scratch(file_bytes(rests))
        self.spans: list[Span] = [(cursor, HEADER_BYTES)]
        self._staged: list[tuple[Ids, Ids, int]] = []
        self._padding: list[Span] = []
        cursor += HEADER_BYTES
        for (pieces, nbytes), kept, rest in zip(parts, in_place, rests, strict=True):
            if kept:
                self.spans.append((int(pieces[0]), kept))
            if rest:
                self.spans.append((cursor, aligned(rest)))
                places = cursor + np.arange(len(pieces)) * nbytes
                self._staged.append((pieces + kept, places, nbytes - kept))
                self._padding.append((cursor + rest, aligned(rest) - rest))
                cursor += aligned(rest)

    def seal(self, name: str) -> None:
        """Makes the spans ready to be written."""
        for pieces, places, nbytes in self._staged:
            _copy(pieces, places, nbytes, streaming=False)
        for address, nbytes in self._padding:
            ctypes.memset(address, 0, nbytes)
        head, *payload = (memory_at(*span) for span in self.spans)
        head[:] = header(name, payload)

    def unseal(self, name: str) -> str | None:
        """After the spans were read: says what is wrong, or else puts every part in place."""
        head, *payload = (memory_at(*span) for span in self.spans)
        if wrong := fault(bytes(head), name, payload):
            return wrong
        for pieces, places, nbytes in self._staged:
            _copy(places, pieces, nbytes, streaming=True)
        return None


def _copy(sources: Ids, destinations: Ids, nbytes: int, streaming: bool) -> None:
    # With a block stride of one byte, an address is a block id.
    anywhere = [View(0, 0, 1, range(1), nbytes, 1, nbytes, nbytes)]
    plan = Pairing(anywhere, anywhere).plan_unchecked(sources, destinations, 0, len(sources))
    _copier.run(plan, streaming)
