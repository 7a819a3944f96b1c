"""The device blocks that a caller gave to one save or load: their checks, and their rows."""

import numpy as np

from pdxfer.cache.blocks import Hold, ReadHold
from pdxfer.cache.host.pages import Rows
from pdxfer.cache.layout.planner import BlockTables, Ids, check_distinct, check_in_pool
from pdxfer.cache.layout.tables import PLACEHOLDER, Table
from pdxfer.cache.memory.copier import DeviceEvent
from pdxfer.cache.pool import KVPool, memory_of
from pdxfer.cache.tiered.kinds import PageKind


class CallerBlocks:
    """Ids that the call has no use for, such as a row's padding, are never looked at."""

    def __init__(self, pool: KVPool, block_ids: BlockTables, after: DeviceEvent) -> None:
        self._memory = memory_of(pool)
        self._ids = self._memory.ids_by_table(block_ids)
        self.after = after
        """The device's work that the caller gave it before the call. Copies wait for it."""

    def check_for_saving(self, tokens: int, ends: list[int]) -> ReadHold:
        """Checks and holds the blocks of the first `tokens`, and of the windows and states."""
        used: dict[str, Ids] = {}
        for name, table in self._memory.tables.items():
            ids, blocks = self._ids[name], self._memory.table_blocks[name]
            prefixes = [tokens] if table.has_every_token else ends
            by_prefix = [table.used_ids(ids, blocks, end) for end in prefixes]
            for some in by_prefix:
                # A row that is too short, and padded with 0s, would save block 0 as the prompt's.
                check_distinct(some)
            used[name] = np.concatenate([ids[:0], *by_prefix])
        return self._memory.blocks.hold_for_reading(used)

    def check_for_loading(self, tokens: int, cached: int) -> ReadHold:
        """Checks the blocks that a hit of up to `tokens` may write, and keeps them from `alloc`."""
        used: dict[str, Ids] = {}
        for name, table in self._memory.tables.items():
            table.rows(tokens, cached)  # An opaque table refuses to start inside a block.
            ids = self._ids[name][cached // table.block_tokens : table.blocks_for(tokens)]
            used[name] = ids if table.has_every_token else ids[ids != PLACEHOLDER]
            check_in_pool(used[name], self._memory.table_blocks[name])
        tables = self._memory.tables
        self._memory.blocks.check_apart(
            {name: ids for name, ids in used.items() if tables[name].has_every_token}
        )
        return self._memory.blocks.hold_for_reading(used)

    def hold_for_writing(self, end: int, cached: int) -> Hold:
        """Raises BlocksInUse if a transfer or another load writes one of them."""
        return self._memory.blocks.hold(
            {name: self._ids_at(table, end, cached) for name, table in self._memory.tables.items()}
        )

    def note_loaded_states(self, end: int) -> None:
        """Lets an adapter refuse to go on from a loaded state at any other token."""
        for name, table in self._memory.tables.items():
            if table.kind == "state":
                self._memory.blocks.arrived_states[name][int(self._ids_at(table, end)[0])] = end

    @property
    def room(self) -> int:
        """The most tokens that the ids of every table cover."""
        tables = self._memory.tables
        return min(len(ids) * tables[name].block_tokens for name, ids in self._ids.items())

    def can_take(self, end: int, cached: int) -> bool:
        """Whether the windows and states of a prefix have blocks, and not placeholders."""
        return end <= cached or all(
            table.has_every_token or PLACEHOLDER not in self._ids_at(table, end, cached)
            for table in self._memory.tables.values()
        )

    def ends_in(self, tokens: int, page_tokens: int) -> list[int]:
        """The prefixes of a computed prompt whose windows and states are in the blocks.

        That is the whole prompt alone, unless the blocks' writer has recorded more. Then it may
        also be the last whole page before the prompt's end, and the newest recorded state. A block
        before the window proves nothing by having an id: a transfer would not have written it.
        """
        ends = {tokens, (tokens - 1) // page_tokens * page_tokens}
        for name, table in self._memory.tables.items():
            if table.kind == "state" and (record := self._memory.blocks.state_tokens.get(name)):
                ids = self._ids[name][: table.blocks_for(tokens)].tolist()
                ends.add(max((n for i in ids if (n := record.get(i, 0)) <= tokens), default=0))
        tables = self._memory.tables.values()
        return sorted(
            end for end in ends if end > 0 and all(self._has(t, end, tokens) for t in tables)
        )

    def rows(self, kind: PageKind, end: int, pages: range, cached: int = 0) -> dict[str, Rows]:
        """What a copy moves for some of a prefix's pages, by table."""
        rows, page_tokens = {}, kind.layout.page_tokens
        for name, table in kind.layout.tables.items():
            if table.kind == "state":
                rows[name] = Rows(self._ids_at(table, end), 0, 1)
                continue
            blocks_in_page = page_tokens // table.block_tokens
            before = pages.start * blocks_in_page * table.block_rows
            needed = table.rows(end, cached)
            start = max(needed.start - before, 0)
            stop = min(needed.stop - before, len(pages) * blocks_in_page * table.block_rows)
            rows[name] = Rows(
                self._ids[name][pages.start * blocks_in_page :], start, max(stop, start)
            )
        return rows

    def _ids_at(self, table: Table, end: int, cached: int = 0) -> Ids:
        positions = table.positions(end, cached)
        return self._ids[table.name][positions.start : positions.stop]

    def _has(self, table: Table, end: int, computed: int) -> bool:
        """Whether a table has what a prefix needs, once `computed` tokens have gone through it."""
        if table.has_every_token:
            return True
        record = self._memory.blocks.state_tokens.get(table.name, {})
        ids = self._ids_at(table, end).tolist()
        if table.kind == "state":
            # With no id the answer is yes, so that the check of the ids names what is wrong.
            return record.get(ids[0], computed) == end if ids else end == computed
        if table.rows(end).start >= table.rows(self._written_to(table, computed)).start:
            return True
        # The later blocks must have records too. A load or a transfer drops the records of those
        # that it writes, and the ones before them may then be left from another prompt.
        positions = range(table.positions(end).start, table.blocks_for(computed))
        ids = self._ids[table.name][positions.start : positions.stop].tolist()
        return len(ids) == len(positions) and all(
            record.get(block, 0) >= min((position + 1) * table.block_tokens, computed)
            for position, block in zip(positions, ids, strict=True)
        )

    def _written_to(self, table: Table, computed: int) -> int:
        """Where a window stands. That is past `computed` if a caller saves only a beginning."""
        size, record = table.block_tokens, self._memory.blocks.state_tokens.get(table.name, {})
        later = self._ids[table.name][computed // size :].tolist() if record else []
        # An id that is only padding may have the record of some other place.
        ends = (
            end
            for position, block in enumerate(later, computed // size)
            if position * size < (end := record.get(block, 0)) <= (position + 1) * size
        )
        return max([computed, *ends])
