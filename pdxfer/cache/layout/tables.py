"""Block tables: the ids that a caller gives for a request, and the rows that each table has."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from pdxfer.cache.layout.planner import BlockTables, Ids, as_ids, check_in_pool
from pdxfer.cache.layout.shard import Shard
from pdxfer.cache.layout.spec import KVSpec, TableKind
from pdxfer.errors import InvalidBlocks, Unsupported

PLACEHOLDER = -1
"""Stands in a list of ids where a request has no block: before a window, or before a state."""


@dataclass(frozen=True, slots=True)
class Table:
    """A block table as one rank has it. This is the one place that says which rows a request has.

    Rows are numbered as the rank stores them: row r is in the block at place r // block_rows of
    the request's ids. A state counts as the single row of its block.
    """

    name: str
    kind: TableKind
    block_tokens: int
    """The tokens that one id covers, those of the other context-parallel ranks included."""
    block_rows: int
    window: int | None
    chunked: bool
    """Whether the window starts afresh at each multiple of its length, and does not slide."""
    ratio: int
    """The tokens in one row."""
    opaque: bool
    dcp_rank: int
    dcp_size: int
    interleave: int
    """How many rows in turn go to one context-parallel rank."""

    @classmethod
    def of(cls, spec: KVSpec, shard: Shard, name: str) -> "Table":
        table = spec.table(name)
        block_size, ratio = table.block_size or spec.block_size, table.ratio or 1
        block_rows = 1 if table.kind == "state" else block_size // ratio
        split = table.interleaved and shard.dcp_size > 1
        interleave = max(shard.dcp_interleave // ratio, 1) if split else 1
        if block_rows % interleave:
            raise Unsupported(
                f"dcp_interleave is {shard.dcp_interleave}, and must divide the block size of the "
                f"table {name!r}, {block_size}."
            )
        dcp_rank, dcp_size = (shard.dcp_rank, shard.dcp_size) if split else (0, 1)
        return cls(
            name=name,
            kind=table.kind,
            block_tokens=block_size * dcp_size,
            block_rows=block_rows,
            window=table.window,
            chunked=table.chunked,
            ratio=ratio,
            opaque=bool(table.opaque),
            dcp_rank=dcp_rank,
            dcp_size=dcp_size,
            interleave=interleave,
        )

    @property
    def has_every_token(self) -> bool:
        """False for a window and a state, whose rows depend on where a request ends."""
        return self.kind in ("full", "compressed")

    def blocks_for(self, tokens: int) -> int:
        """How many ids cover this many tokens."""
        return -(-tokens // self.block_tokens)

    def rows(self, tokens: int, cached: int = 0) -> range:
        """The rows that a request of `tokens` needs, less those of its first `cached` tokens.

        A state is never left out: having a prefix's attention says nothing about its state.
        """
        if self.kind == "state":
            blocks = self.blocks_for(tokens)
            return range(max(blocks - 1, 0), blocks)
        first = cached
        if self.window:
            first = max(first, tokens - (tokens % self.window if self.chunked else self.window))
        start, end = self._rows_before(first), self._rows_before(tokens)
        if not self.opaque or start >= end:
            return range(start, end)
        if cached % self.block_tokens:
            raise Unsupported(
                f"cached_tokens is {cached}, and the opaque table {self.name!r} moves only whole "
                f"blocks of {self.block_tokens}."
            )
        return range(start - start % self.block_rows, end + -end % self.block_rows)

    def positions(self, tokens: int, cached: int = 0) -> range:
        """The places in a request's ids of the blocks that hold `rows`."""
        rows = self.rows(tokens, cached)
        first = rows.start // self.block_rows
        return range(first, -(-rows.stop // self.block_rows) if rows else first)

    def used_ids(self, ids: Ids, blocks: int, tokens: int, cached: int = 0) -> Ids:
        """The ids at `positions`, checked against a table of `blocks`. No others are looked at."""
        positions = self.positions(tokens, cached)
        if positions and len(ids) < positions.stop:
            raise self.too_few_ids(tokens, positions.stop, len(ids))
        used = ids[positions.start : positions.stop]
        check_in_pool(used, blocks)
        return used

    def too_few_ids(self, tokens: int, needed: int, given: int, advice: str = "") -> InvalidBlocks:
        where = "" if self.name == "full" else f" for the table {self.name!r}"
        if self.kind == "state":
            advice += " A state is in the last of them. Those before it may be -1."
        return InvalidBlocks(
            f"{tokens} tokens need {needed} blocks of {self.block_tokens}, and {given} were "
            f"given{where}.{advice}"
        )

    def _rows_before(self, token: int) -> int:
        rows = token // self.ratio
        if self.dcp_size == 1:
            return rows
        rounds, rest = divmod(rows, self.interleave * self.dcp_size)
        in_last_round = min(max(rest - self.dcp_rank * self.interleave, 0), self.interleave)
        return rounds * self.interleave + in_last_round


def tables_of(spec: KVSpec, shard: Shard) -> dict[str, Table]:
    """The tables that a rank's layers use, in the order of their first tensors."""
    names = dict.fromkeys(
        spec.table_of(layer, tensor)
        for layer in shard.layers_of(spec)
        for tensor in spec.layer(layer).tensors
    )
    return {name: Table.of(spec, shard, name) for name in names}


def places_used(positions: Iterable[range]) -> range:
    """From the first to the last place that any table uses of a list of ids that they share."""
    used = [some for some in positions if some] or [range(0)]
    return range(min(some.start for some in used), max(some.stop for some in used))


def ids_by_table(
    block_ids: BlockTables, tables: Collection[str], overlaid: bool = False
) -> dict[str, Ids]:
    """A private copy of the ids of each of `tables`. One plain list stands for all of them.

    A mapping may have more tables than this rank, since a scheduler gives every pipeline stage
    the same one. `overlaid` says that some of the tables lie over the same memory.
    """
    if not isinstance(block_ids, Mapping):
        ids = as_ids(block_ids)
        if overlaid and len(ids):
            raise InvalidBlocks(
                f"Some of the tables {list(tables)} lie over the same memory, so one list of ids "
                "cannot serve them all. Give a dict by table."
            )
        return dict.fromkeys(tables, ids)
    if not set(tables) <= set(block_ids):
        raise InvalidBlocks(
            f"The block ids are for the tables {list(block_ids)}, and this rank has {list(tables)}."
        )
    return {table: as_ids(block_ids[table]) for table in tables}
