"""Where a request's rows go in decode's pool."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from pdxfer._native import first_outside
from pdxfer.cache.layout.planner import BlockTables, Ids, check_in_pool
from pdxfer.cache.layout.tables import PLACEHOLDER, places_used
from pdxfer.cache.pool import KVPool, PoolMemory, memory_of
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
    """Checked block ids, held from here until `hold.lift()`.

    Only the blocks that are written are held, unless decode allocated them: a cached prefix may be
    shared with other requests, and placeholders and padding name no block.
    """

    def __init__(
        self, pool: KVPool, block_ids: BlockTables, tokens: int, cached_tokens: int, owned: bool
    ) -> None:
        memory = memory_of(pool)
        self.tokens = tokens
        self.cached_tokens = cached = whole_number("cached_tokens", cached_tokens, 0, tokens)
        self.owned = owned
        """Whether decode allocated the blocks, and not its caller."""
        self.by_table = isinstance(block_ids, Mapping)
        self.ids = memory.ids_by_table(block_ids)
        self.packed_ids: dict[str, bytes] = {}
        """By table, as a grant carries them."""
        held: dict[str, Ids] = {}
        has_spare = False
        for name, table in memory.tables.items():
            ids, needed = self.ids[name], table.blocks_for(tokens)
            # Holding checks these for repeats.
            held[name] = table.used_ids(ids, memory.table_blocks[name], tokens, cached)
            if owned:
                held[name] = ids[table.positions(tokens).start :] if self.by_table else ids
            self.packed_ids[name] = ids[:needed].astype("<i4").tobytes()
            has_spare |= len(ids) > needed
        if (count := sum(map(len, self.packed_ids.values())) // 4) > MAX_GRANTED_IDS:
            raise InvalidBlocks(f"The grant has {count:,} ids, over {MAX_GRANTED_IDS:,}.")
        if cached:
            self._check_prefix(memory)
        if has_spare and not owned:
            self._drop_padding(memory)
        self.hold = memory.blocks.hold(held, owns=owned)
        self._note_states(memory)

    @property
    def block_ids(self) -> list[int] | dict[str, list[int]]:
        """In the form that the caller gave them."""
        tables = {table: ids.tolist() for table, ids in self.ids.items()}
        return tables if self.by_table else next(iter(tables.values()), [])

    @staticmethod
    def shortage(pool: KVPool, tokens: int) -> Shortage:
        """What `allocate` needs for a request, beside what the pool has."""
        memory = memory_of(pool)
        needed = memory.blocks_needed(tokens)
        return Shortage(not memory.blocks.could_ever_give(needed), memory.describe_need(tokens))

    @classmethod
    def allocate(cls, pool: KVPool, tokens: int, cached_tokens: int) -> "Destination | None":
        """None while the pool has too few free blocks."""
        memory = memory_of(pool)
        if (ids := memory.try_alloc_for(tokens)) is None:
            return None
        try:
            destination = cls(pool, ids, tokens, cached_tokens, owned=True)
        finally:
            # The hold alone keeps them from here on, so that no pool.free() can take them.
            memory.free(ids)
        destination._note_states(memory)  # Freeing has dropped what was known of the blocks.
        return destination

    def _note_states(self, memory: PoolMemory) -> None:
        """Lets an adapter refuse to go on from a state at any token but the request's last."""
        for name, table in memory.tables.items():
            if table.kind == "state" and self.tokens:
                block = int(self.ids[name][table.blocks_for(self.tokens) - 1])
                memory.blocks.arrived_states[name][block] = self.tokens

    def _check_prefix(self, memory: PoolMemory) -> None:
        """A block of the cached prefix that is named a second time would be overwritten.

        An engine that does not say where its prefix is gives placeholders for it.
        """
        named: dict[str, Ids] = {}
        for name, table in memory.tables.items():
            used = table.positions(self.tokens)
            ids = self.ids[name][used.start : used.stop]
            if len(ids) < len(used):
                raise table.too_few_ids(self.tokens, used.stop, len(self.ids[name]))
            named[name] = ids[ids != PLACEHOLDER]
            check_in_pool(named[name], memory.table_blocks[name])
        memory.blocks.check_apart(named)

    def _drop_padding(self, memory: PoolMemory) -> None:
        """Keeps ids beyond the request's only if they can all be blocks, for the tokens to come."""
        tables = memory.tables
        for names in [[name] for name in tables] if self.by_table else [list(tables)]:
            ids, blocks = self.ids[names[0]], max(memory.table_blocks[name] for name in names)
            needed = max(tables[name].blocks_for(self.tokens) for name in names)
            live = ids[places_used(tables[name].positions(self.tokens) for name in names).start :]
            if first_outside(ids[needed:], blocks) is not None or len(np.unique(live)) < len(live):
                self.ids.update(dict.fromkeys(names, ids[:needed]))
