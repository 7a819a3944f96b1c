"""One request's blocks in a pool, read and written by token or as a state."""

import contextlib
from collections.abc import Iterator

import torch

from pdxfer.cache.layout.planner import BlockTables, Ids, check_distinct, check_in_pool
from pdxfer.cache.layout.spec import MAX_TOKENS, TableKind, TensorSpec
from pdxfer.cache.layout.tables import PLACEHOLDER, Table
from pdxfer.cache.pool import KVPool, memory_of
from pdxfer.errors import InvalidBlocks, InvalidState

# What the pool's record says of a block that has no state: a length that no caller asks for.
_NO_STATE = MAX_TOKENS + 1


class RequestBlocks:
    """Values come and go as [rows, heads, width], where a row is a token unless it is compressed.

    A cache in transformers is never closed, so it cannot hold its blocks. It watches them, and
    stops with an error once one of them has been freed or given to somebody else.
    """

    def __init__(self, pool: KVPool, block_ids: BlockTables) -> None:
        self._pool, self._memory = pool, memory_of(pool)
        self._ids = self._memory.ids_by_table(block_ids)
        real = {table: ids[ids != PLACEHOLDER] for table, ids in self._ids.items()}
        for table, ids in real.items():
            check_in_pool(ids, self._memory.table_blocks[table])
        self._real, self._watch = real, self._memory.blocks.watch(real)
        self._distinct = dict.fromkeys(real, 0)
        """How many leading ids of each table are known to differ. The rest may be padding."""

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Every read and write goes inside this, so that nobody is given the blocks meanwhile."""
        hold = self._memory.blocks.hold_for_reading(self._real)
        try:
            if self._watch.lost is not None:
                raise InvalidState(
                    f"Block {self._watch.lost} has been freed or given to another request since "
                    "this cache was made. A cache that stores or sends needs its blocks for as "
                    "long as the model runs: release or free them afterwards."
                )
            yield
        finally:
            hold.lift()

    def wait_for_device(self) -> None:
        """Waits for the reads and writes on the GPU, which the blocks' next owner would not do."""
        if self._pool.device.type == "cuda":
            torch.cuda.current_stream(self._pool.device).synchronize()

    def read(self, layer: int, tensor: TensorSpec, start: int, end: int) -> torch.Tensor:
        """The rows of the tokens [start, end), or the state after `end` tokens."""
        table, view = self.table(layer, tensor), self._view(layer, tensor)
        if table.kind == "state":
            return (
                view[self._state_to_read(table, end)].clone() if end else torch.zeros_like(view[0])
            )
        blocks, rows = self._slots(table, start, end)
        if (blocks == PLACEHOLDER).any():
            raise InvalidBlocks(
                f"Layer {layer} needs the tokens {start} to {end}, and the table {table.name!r} "
                f"has {PLACEHOLDER} in place of a block for some of them."
            )
        return view[blocks, rows]

    def write(
        self, layer: int, tensor: TensorSpec, start: int, end: int, values: torch.Tensor
    ) -> None:
        """The counterpart of `read`. Windows and states that have no block are passed over."""
        table, view = self.table(layer, tensor), self._view(layer, tensor)
        values = values.detach().to(view.device)
        if table.kind == "state":
            if (block := int(self._used_ids(table, end)[-1])) != PLACEHOLDER:
                view[block] = values
            return
        blocks, rows = self._slots(table, start, end)
        if not (kept := blocks != PLACEHOLDER).all():
            if table.kind != "window":
                raise InvalidBlocks(f"The table {table.name!r} needs a block for every token.")
            blocks, rows, values = blocks[kept], rows[kept], values[kept.to(values.device)]
        view[blocks, rows] = values

    def forget_states(self, after: int) -> None:
        """Records that no block has a state of more than `after` tokens.

        The model has a state only where a forward pass ends, and `TieredCache.save` must not take
        what lies in the other blocks for one.
        """
        for table, record in self._records("state"):
            for block in self._real[table.name].tolist():
                if record.get(block, _NO_STATE) > after:
                    record[block] = _NO_STATE

    def record_state(self, tokens: int) -> None:
        """Records that the blocks have the state after this many tokens, in every layer."""
        for table, record in self._records("state") if tokens else ():
            if (block := int(self._used_ids(table, tokens)[-1])) != PLACEHOLDER:
                record[block] = tokens

    def unrecord_state(self, tokens: int) -> None:
        """Records that the block for this state has none, before the first layer overwrites it."""
        for table, record in self._records("state") if tokens else ():
            record[int(self._used_ids(table, tokens)[-1])] = _NO_STATE
            record.pop(PLACEHOLDER, None)

    def record_windows(self, start: int, end: int) -> None:
        """Records that the window tables have been written for the tokens [start, end).

        `TieredCache.save` then keeps the window at the last page boundary too, so that the same
        prompt hits again and has a token left to compute.
        """
        for table, record in self._records("window"):
            size, ids = table.block_tokens, self._used_ids(table, end).tolist()
            for position in range(start // size, len(ids)):
                block, first = ids[position], position * size
                if block != PLACEHOLDER and (start <= first or record.get(block, 0) >= start):
                    record[block] = min(end, first + size)

    def forget_windows(self, tokens: int) -> None:
        """Vouches only for the windows after `tokens`. Other blocks may hold an earlier prompt."""
        for table, record in self._records("window"):
            for block in self._real[table.name].tolist():
                record.pop(block, None)
        windows = [table.window or 0 for table, _ in self._records("window")]
        self.record_windows(max(tokens - min(windows, default=0) + 1, 0), tokens)

    def has_block(self, layer: int, tensor: TensorSpec, token: int) -> bool:
        blocks, _ = self._slots(self.table(layer, tensor), token, token + 1)
        return bool(blocks != PLACEHOLDER)

    def table(self, layer: int, tensor: TensorSpec) -> Table:
        return self._memory.tables[self._pool.spec.table_of(layer, tensor)]

    def _records(self, kind: TableKind) -> list[tuple[Table, dict[int, int]]]:
        tables = [table for table in self._memory.tables.values() if table.kind == kind]
        return [(table, self._memory.blocks.state_tokens[table.name]) for table in tables]

    def _state_to_read(self, table: Table, tokens: int) -> int:
        block = int(self._used_ids(table, tokens)[-1])
        arrived = self._memory.blocks.arrived_states[table.name].get(block, tokens)
        held = self._memory.blocks.state_tokens[table.name].get(block, arrived)
        if block == PLACEHOLDER or held != tokens:
            what = "no state" if held in (tokens, _NO_STATE) else f"the state after {held} tokens"
            raise InvalidBlocks(
                f"The cache needs the state after {tokens} tokens, and its block has {what}. A "
                "state serves only the length at which it was sent, stored or loaded."
            )
        return block

    def _view(self, layer: int, tensor: TensorSpec) -> torch.Tensor:
        """As [blocks, rows, heads, width]."""
        view = self._pool.layer(layer)[tensor.name]
        view = view if tensor.width else view[..., None]
        if not tensor.heads:
            return view[:, :, None]
        return view if self._pool.spec.layout == "NHD" and not tensor.rows else view.transpose(1, 2)

    def _used_ids(self, table: Table, tokens: int) -> Ids:
        ids, count = self._ids[table.name], table.blocks_for(tokens)
        if len(ids) < count:
            raise table.too_few_ids(tokens, count, len(ids))
        # One block may serve for each state in turn.
        if table.kind != "state" and count > self._distinct[table.name]:
            check_distinct(ids[:count][ids[:count] != PLACEHOLDER])
            self._distinct[table.name] = count
        return ids[:count]

    def _slots(self, table: Table, start: int, end: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The block of each row, and its place in that block. They stay on the CPU."""
        rows = torch.arange(start // table.ratio, end // table.ratio)
        ids = torch.from_numpy(self._used_ids(table, end - end % table.ratio))
        return ids[rows // table.block_rows], rows % table.block_rows
