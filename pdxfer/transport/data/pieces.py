"""The route as the native engine takes it."""

from collections.abc import Sequence

from pdxfer.errors import Unsupported
from pdxfer.transport.data import _ucx
from pdxfer.transport.data.rings import SMALL_RING, HostBuffer, RingShape
from pdxfer.transport.peer import Negotiated
from pdxfer.transport.wire.routes import RouteTable


def link_parts(
    negotiated: Negotiated,
    pieces: Sequence[_ucx.Piece],
    *,
    ring: RingShape,
    scratch: HostBuffer | None,
) -> _ucx.LinkParts:
    """What both ends of a link are made from. `pieces` has one entry for each of the route's."""
    route = negotiated.route
    # What can be sent must not depend on which ring a link has room for.
    slot_bytes = min(ring.slot_bytes, SMALL_RING.slot_bytes)
    for piece in route.pieces:
        if (size := len(piece.heads) * piece.tensor.row_bytes) > slot_bytes:
            raise Unsupported(
                f"One row of layer {piece.layer}'s {piece.tensor.name} has {size:,} bytes, and "
                f"the slots of decode's ring have {slot_bytes:,}."
            )
    src_tables = list(route.prefill.tables)
    return _ucx.LinkParts(
        pieces=pieces,
        tables=[_native_table(table, src_tables.index(table.src.name)) for table in route.tables],
        ring_slots=ring.slots,
        slot_bytes=ring.slot_bytes,
        sum=_sum_kind(negotiated),
        scratch=scratch.memory.address if scratch else 0,
        scratch_bytes=scratch.memory.size if scratch else 0,
    )


def _sum_kind(negotiated: Negotiated) -> _ucx.SumKind:
    if not negotiated.checksums:
        return _ucx.SumKind.none
    return _ucx.SumKind.xxh3 if "xxh3 checksums" in negotiated.peer_knows else _ucx.SumKind.legacy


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
