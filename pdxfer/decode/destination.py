"""Where a request's tokens go in decode's pool."""

from collections.abc import Mapping
from typing import NamedTuple

from pdxfer.cache.layout.planner import BlockTables, Ids, check_distinct, check_in_pool, used_ids
from pdxfer.cache.layout.tables import ids_by_table, token_span
from pdxfer.cache.pool import KVPool, memory_of
from pdxfer.checks import whole_number
from pdxfer.errors import InvalidBlocks

# Over all tables. It keeps a grant within the size of message at which prefill hangs up.
MAX_GRANTED_IDS = 1 << 24


class Shortage(NamedTuple):
    too_large: bool
    """Whether even an empty pool would be too small."""
    text: str
    """Such as "9 blocks, and 4 of 8 are free"."""


class Destination:
    """Checked block ids, held from here until `hold.lift()`."""

    def __init__(
        self, pool: KVPool, block_ids: BlockTables, tokens: int, cached_tokens: int, owned: bool
    ) -> None:
        spec, self.tokens = pool.spec, tokens
        self.cached_tokens = whole_number("cached_tokens", cached_tokens, 0, tokens)
        self.owned = owned
        """Whether decode allocated the blocks, and not its caller."""
        self.ids = ids_by_table(block_ids, memory_of(pool).table_blocks)
        self.by_table = isinstance(block_ids, Mapping)
        self.starts: dict[str, int] = {}
        written: dict[str, Ids] = {}
        for table, ids in self.ids.items():
            blocks = memory_of(pool).table_blocks[table]
            self.starts[table], self.end = token_span(spec, table, tokens, self.cached_tokens)
            written[table] = used_ids(ids, spec.block_size, blocks, self.starts[table], self.end)
            # Holding checks the written ids for repeats. Ids before a window may be placeholders.
            if len(written[table]) < len(ids):
                live = ids[token_span(spec, table, tokens, 0)[0] // spec.block_size :]
                check_in_pool(live, blocks)
                check_distinct(live)
        needed = spec.blocks_for(tokens)
        if (count := needed * len(self.ids)) > MAX_GRANTED_IDS:
            raise InvalidBlocks(f"The grant has {count:,} ids, over {MAX_GRANTED_IDS:,}.")
        self.hold = memory_of(pool).blocks.hold(self.ids if owned else written, owns=owned)
        self.packed_ids = {
            table: ids[:needed].astype("<i4").tobytes() for table, ids in self.ids.items()
        }

    @staticmethod
    def shortage(pool: KVPool, tokens: int) -> Shortage:
        """What `allocate` needs for a request, beside what the pool has."""
        memory = memory_of(pool)
        needed = memory.blocks_needed(tokens)
        return Shortage(not memory.blocks.could_ever_give(needed), memory.describe_need(tokens))

    @classmethod
    def allocate(cls, pool: KVPool, tokens: int, cached_tokens: int) -> "Destination | None":
        """None while the pool has too few free blocks."""
        ids = memory_of(pool).blocks.try_alloc(pool.spec.blocks_for(tokens))
        if ids is None:
            return None
        try:
            return cls(pool, ids, tokens, cached_tokens, owned=True)
        finally:
            memory_of(pool).blocks.free(
                ids
            )  # the hold alone keeps them now, so no pool.free() can take them
