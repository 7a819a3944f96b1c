"""The route as the native engine takes it, and the staging memory beside it."""

from collections.abc import Sequence

from pdxfer.cache.memory.host_memory import HostMemory
from pdxfer.errors import Unsupported
from pdxfer.transport.data import _ucx
from pdxfer.transport.data.contexts import UcxContexts
from pdxfer.transport.wire.routes import Route, RouteTable


class Staging:
    """Host memory that this rank's executor can reach: the ring, or a slot for checksums."""

    def __init__(self, contexts: UcxContexts, size: int, shared: bool = False) -> None:
        self.memory = HostMemory.allocate(size, "ring", shared)
        self._pin = contexts.copier.pin(self.memory.address, size)

    def close(self) -> None:
        self._pin.close()


def link_parts(
    connection: _ucx.Connection,
    route: Route,
    pieces: Sequence[_ucx.Piece],
    *,
    ring_slots: int,
    slot_bytes: int,
    scratch: Staging | None,
) -> _ucx.LinkParts:
    """What both ends of a link are made from. `pieces` has one entry for each of the route's."""
    for piece in route.pieces:
        if (size := len(piece.heads) * piece.tensor.row_bytes) > slot_bytes:
            raise Unsupported(
                f"One row of layer {piece.layer}'s {piece.tensor.name} has {size:,} bytes, and "
                f"the slots of decode's ring have {slot_bytes:,}."
            )
    src_tables = list(route.prefill.tables)
    return _ucx.LinkParts(
        connection=connection,
        pieces=pieces,
        tables=[_native_table(table, src_tables.index(table.src.name)) for table in route.tables],
        ring_slots=ring_slots,
        slot_bytes=slot_bytes,
        scratch=scratch.memory.address if scratch else 0,
    )


def _native_table(table: RouteTable, src_table: int) -> _ucx.RouteTable:
    return _ucx.RouteTable(
        src_table=src_table,
        src_block_rows=table.state_rows or table.src.block_rows,
        dst_block_rows=table.dst_block_rows,
        ratio=table.dst.ratio,
        opaque=table.dst.opaque,
        is_state=bool(table.state_rows),
        dcp_rank=table.dst.dcp_rank,
        dcp_size=table.dst.dcp_size,
        interleave=table.dst.interleave,
    )
