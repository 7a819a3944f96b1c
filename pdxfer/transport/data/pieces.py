"""The route as the native engine takes it, and the staging memory beside it."""

from collections.abc import Iterable, Sequence

import numpy as np

from pdxfer.cache.memory.host_memory import HostMemory
from pdxfer.errors import Unsupported
from pdxfer.transport.data import _ucx
from pdxfer.transport.data.contexts import UcxContexts
from pdxfer.transport.peer import Negotiated

NativeView = tuple[int, int, int, int]
NOWHERE: NativeView = (0, 0, 0, 0)


def piece_row(
    src: NativeView,
    dst: NativeView,
    shape: tuple[int, int],
    layer: int,
    tables: tuple[int, int],
    kind: int = 0,
    regions: tuple[int, int] = (0, 0),
) -> tuple[int, ...]:
    """A Piece of csrc/transfer/route.h. `shape` is heads and row bytes."""
    return (*src, *dst, *shape, layer, *tables, kind, *regions)


class Staging:
    """Host memory that this rank's executor can reach: the ring, or a slot for checksums."""

    def __init__(self, fabric: UcxContexts, size: int, shared: bool = False) -> None:
        self.memory = HostMemory.allocate(size, "ring", shared)
        self._pin = fabric.copier.pin(self.memory.address, size)

    def close(self) -> None:
        self._pin.close()


def link_parts(
    connection: _ucx.Connection,
    terms: Negotiated,
    rows: Iterable[Sequence[int]],
    ring: tuple[int, int],
    scratch: Staging | None,
) -> _ucx.LinkParts:
    route = terms.route
    for part in route.parts:
        if (size := len(part.heads) * part.tensor.row_bytes) > ring[1]:
            raise Unsupported(
                f"One token of layer {part.layer}'s {part.tensor.name} has {size:,} bytes, and the "
                f"limit is {ring[1]:,}."
            )
    block_sizes = route.prefill.spec.block_size, route.decode.spec.block_size
    address = scratch.memory.address if scratch else 0
    return _ucx.LinkParts(connection, np.array(list(rows), np.int64), block_sizes, ring, address)
