"""Block tables: the ids that a caller gives for a request, and the tokens that each table moves."""

from collections.abc import Collection, Mapping

from pdxfer.cache.layout.planner import BlockTables, Ids, as_ids
from pdxfer.cache.layout.spec import KVSpec
from pdxfer.errors import InvalidBlocks, Unsupported


def ids_by_table(block_ids: BlockTables, tables: Collection[str]) -> dict[str, Ids]:
    """A private copy of the ids of each of `tables`. One plain list stands for all of them.

    A mapping may have more tables than this rank, since a scheduler gives every pipeline stage
    the same one.
    """
    if not isinstance(block_ids, Mapping):
        return dict.fromkeys(tables, as_ids(block_ids))
    if not set(tables) <= set(block_ids):
        raise InvalidBlocks(
            f"The block ids are for the tables {list(block_ids)}, and this rank has {list(tables)}."
        )
    return {table: as_ids(block_ids[table]) for table in tables}


def token_span(spec: KVSpec, table: str, tokens: int, cached: int) -> tuple[int, int]:
    """The tokens [start, end) that are sent for one block table."""
    start = max(cached, tokens - (spec.tables[table] or tokens))
    if not spec.opaque:
        return start, tokens
    end = spec.blocks_for(tokens) * spec.block_size
    if cached < tokens and cached % spec.block_size:
        raise Unsupported(
            f"cached_tokens is {cached}, and the layout {spec.layout} moves only whole blocks of "
            f"{spec.block_size}."
        )
    return (end if start >= tokens else start - start % spec.block_size), end
