"""A request's source blocks, and how far each of its layers is computed."""

import threading

import numpy as np
import torch

from pdxfer.cache.layout.planner import BlockTables, Ids, check_distinct, check_in_pool
from pdxfer.cache.layout.tables import ids_by_table, token_span
from pdxfer.cache.memory.copier import DeviceEvent
from pdxfer.cache.pool import check_layer, memory_of
from pdxfer.checks import whole_number
from pdxfer.errors import InvalidArgument, InvalidBlocks, InvalidLayer
from pdxfer.transport.data import _ucx
from pdxfer.transport.data.contexts import UcxContexts


class Source:
    """Thread-safe. It has a lock of its own, so that a forward pass never waits for the role's."""

    def __init__(
        self, engine: _ucx.Engine, fabric: UcxContexts, block_ids: BlockTables, tokens: int
    ) -> None:
        # Not the pool itself, which a request that waits for the collector must not keep alive.
        pool = fabric.pool
        self._spec, self._layers, self._table_blocks = (
            pool.spec,
            pool.layers,
            memory_of(pool).table_blocks,
        )
        self._mark = fabric.copier.record_event if fabric.copier.on_gpu else None
        self.tokens, self._blocks = tokens, pool.spec.blocks_for(tokens)
        self._lock = threading.Lock()
        self._ids: dict[str, Ids] = {}
        self._tokens_with_blocks = 0  # in every table
        self._events: list[torch.cuda.Event] = []  # alive for as long as the engine may query them
        self._reading = memory_of(pool).blocks.hold_for_reading()
        self._is_held = False
        self.native = _ucx.Source(
            engine,
            len(self._table_blocks),
            pool.layers.stop,
            tokens,
            pool.spec.block_size,
            pool.spec.opaque,
        )
        self.extend(block_ids)

    def hold(self) -> None:
        """Keeps the blocks from the pool's `alloc` until `release`, and those that come later."""
        with self._lock:
            self._is_held = True
            for table in self._ids:
                self._hold_from(table, 0)

    def release(self) -> None:
        """Lets go of the blocks, once nothing reads them. May be called twice."""
        with self._lock:
            self._is_held = False
            self._reading.lift()

    def _hold_from(self, table: str, first: int) -> None:
        live = token_span(self._spec, table, self.tokens, 0)[0] // self._spec.block_size
        self._reading.add(self._ids[table][max(first, live) : self._blocks], table)

    def extend(self, block_ids: BlockTables) -> None:
        joined, size = ids_by_table(block_ids, self._table_blocks), self._spec.block_size
        with self._lock:
            for table, known in self._ids.items():
                joined[table] = np.concatenate((known, joined[table]))
            for table, ids in joined.items():
                # An engine may have recycled the blocks before a window.
                live = ids[token_span(self._spec, table, self.tokens, 0)[0] // size :]
                check_in_pool(live, self._table_blocks[table])
                check_distinct(live)
            for number, (table, ids) in enumerate(joined.items()):
                first = min(len(self._ids.get(table, ())), self._blocks)
                self.native.set_ids(number, first, ids[first : self._blocks])
            before = self._ids
            self._ids, self._tokens_with_blocks = joined, min(map(len, joined.values())) * size
            for table in joined if self._is_held else ():
                self._hold_from(table, len(before[table]))

    def ids_so_far(self, table: str, end: int) -> Ids:
        """Ids for the tokens before `end`, to estimate run lengths. Unknown ones count as apart."""
        ids = self._ids[table]
        missing = self._spec.blocks_for(end) - len(ids)
        return ids if missing <= 0 else np.concatenate((ids, np.zeros(missing, np.int64)))

    def give(self, layer: int, start: int, end: int | None, event: DeviceEvent) -> None:
        if type(layer) is not int or layer not in self._layers:
            layer = check_layer(layer, self._layers)
        if end is None and start == 0:
            start, end = 0, self.tokens
        else:
            start = whole_number("start", start, 0, self.tokens)
            end = whole_number("end", self.tokens if end is None else end, start, self.tokens)
        if end > self._tokens_with_blocks:
            self._check_blocks(layer, end)
        handle = self._keep(event) if self._mark or event is not None else 0
        if not self.native.give(layer, start, end, handle):
            raise InvalidLayer(
                f"Layer {layer} was given twice, for some of tokens {start} to {end}."
            )

    def check_complete(self) -> None:
        reached = self.native.reached()
        if missing := [layer for layer in self._layers if reached[layer] < self.tokens]:
            raise InvalidLayer(
                f"The layers {missing} were never given in full: layer {missing[0]} has "
                f"{reached[missing[0]]} of {self.tokens} tokens. Call layer() for each."
            )

    def _check_blocks(self, layer: int, end: int) -> None:
        blocks = len(self._ids[self._spec.layer(layer).table])
        if end > blocks * self._spec.block_size:
            raise InvalidBlocks(
                f"{end} tokens need {self._spec.blocks_for(end)} blocks of "
                f"{self._spec.block_size}, and {blocks} were given. "
                "Pass more to send() or extend()."
            )

    def _keep(self, event: DeviceEvent) -> int:
        """The handle of the caller's event, or else of one that is recorded now."""
        if not self._mark:
            raise InvalidArgument("event is for a pool on a GPU, and this one is on the CPU.")
        if event is None:
            event = self._mark()
        if not isinstance(event, torch.cuda.Event):
            raise InvalidArgument(f"event is a {type(event).__name__}, not a torch.cuda.Event.")
        if not event.cuda_event:
            raise InvalidArgument("event was never recorded. Call its record() first.")
        self._events.append(event)
        return int(event.cuda_event)
