"""A request's source blocks, and how far each of its layers is computed."""

import threading
from collections.abc import Mapping

import numpy as np
import torch

from pdxfer.cache.layout.planner import BlockTables
from pdxfer.cache.layout.tables import ids_by_table, places_used
from pdxfer.cache.memory.copier import DeviceEvent
from pdxfer.cache.pool import check_layer, memory_of
from pdxfer.checks import whole_number
from pdxfer.errors import InvalidArgument, InvalidLayer
from pdxfer.prefill.source_ids import SourceIds
from pdxfer.transport.data import _ucx
from pdxfer.transport.data.contexts import UcxContexts


class Source:
    """Checks what the caller says of a request, and hands it to the engine's thread.

    Thread-safe. It has a lock of its own, so that a forward pass never waits for the role's.
    """

    def __init__(
        self, engine: _ucx.Engine, contexts: UcxContexts, block_ids: BlockTables, tokens: int
    ) -> None:
        # Not the pool or its memory, which a request that awaits the collector must not keep alive.
        pool, memory = contexts.pool, memory_of(contexts.pool)
        self._spec, self._layers, self._overlaid = pool.spec, pool.layers, memory.overlaid
        self._record_event = contexts.copier.record_event if contexts.copier.on_gpu else None
        self.tokens = tokens
        self._lock = threading.Lock()
        self._ids = {
            name: SourceIds(table, memory.table_blocks[name], tokens)
            for name, table in memory.tables.items()
        }
        self._tokens_with_blocks = 0  # in every table
        self._events: list[torch.cuda.Event] = []  # alive for as long as the engine may query them
        self._reading = memory.blocks.hold_for_reading()
        self._is_held = False
        # The engine knows a state's table as one block.
        counts = [
            1 if ids.table.kind == "state" else ids.positions.stop for ids in self._ids.values()
        ]
        self.native = _ucx.Source(engine, counts, pool.layers.stop, tokens)
        self.extend(block_ids)

    def hold(self) -> None:
        """Keeps the blocks from the pool's `alloc` until `release`, and those that come later."""
        with self._lock:
            self._is_held = True
            for table, ids in self._ids.items():
                for live in ids.live:
                    self._reading.add(live, table)

    def release(self) -> None:
        """Lets go of the blocks, once nothing reads them. May be called twice."""
        with self._lock:
            self._is_held = False
            self._reading.lift()

    def extend(self, block_ids: BlockTables) -> None:
        """Takes the ids in all tables, or raises and takes none."""
        rows = ids_by_table(block_ids, self._ids, self._overlaid)
        given = block_ids if isinstance(block_ids, Mapping) else dict.fromkeys(rows, block_ids)
        shared = None
        if len(rows) > 1 and not isinstance(block_ids, Mapping):
            shared = places_used(ids.positions for ids in self._ids.values())
        with self._lock:
            additions = [
                (ids, ids.check(rows[table], shared or ids.positions, _is_array(given[table])))
                for table, ids in self._ids.items()
            ]
            covered = self.tokens
            for number, (ids, addition) in enumerate(additions):
                ids.add(addition)
                covered = min(covered, ids.tokens_covered())
                if len(addition.live):
                    first = 0 if ids.table.kind == "state" else addition.position
                    self.native.set_ids(number, first, addition.live)
                    if self._is_held:
                        self._reading.add(addition.live, ids.table.name)
            self._tokens_with_blocks = covered

    def give(self, layer: int, start: int, end: int | None, event: DeviceEvent) -> None:
        """Says that a layer's tokens [start, end) are written, once `event` has fired."""
        if type(layer) is not int or layer not in self._layers:
            layer = check_layer(layer, self._layers)
        if end is None and type(start) is int and start == 0:
            start, end = 0, self.tokens
        else:
            start = whole_number("start", start, 0, self.tokens)
            end = whole_number("end", self.tokens if end is None else end, start, self.tokens)
        if end > self._tokens_with_blocks:
            self._check_blocks(layer, end)
        handle = self._keep(event) if self._record_event or event is not None else 0
        if not self.native.give(layer, start, end, handle):
            raise InvalidLayer(
                f"Layer {layer} was given twice, for some of tokens {start} to {end}."
            )

    def check_complete(self) -> None:
        """Raises unless every layer that has tensors was given in full."""
        reached = self.native.reached()
        missing = [
            layer
            for layer in self._layers
            if reached[layer] < self.tokens and self._spec.layer(layer).tensors
        ]
        if missing:
            raise InvalidLayer(
                f"The layers {missing} were never given in full: layer {missing[0]} has "
                f"{reached[missing[0]]} of {self.tokens} tokens. Call layer() for each."
            )

    def _check_blocks(self, layer: int, end: int) -> None:
        with self._lock:
            for tensor in self._spec.layer(layer).tensors:
                self._ids[self._spec.table_of(layer, tensor)].require(end)
            self._tokens_with_blocks = min(ids.tokens_covered() for ids in self._ids.values())

    def _keep(self, event: DeviceEvent) -> int:
        """The handle of the caller's event, or else of one that is recorded now."""
        if not self._record_event:
            raise InvalidArgument("event is for a pool on a GPU, and this one is on the CPU.")
        if event is None:
            event = self._record_event()
        if not isinstance(event, torch.cuda.Event):
            raise InvalidArgument(f"event is a {type(event).__name__}, not a torch.cuda.Event.")
        if not event.cuda_event:
            raise InvalidArgument("event was never recorded. Call its record() first.")
        self._events.append(event)
        return int(event.cuda_event)


def _is_array(row: object) -> bool:
    return isinstance(row, np.ndarray | torch.Tensor)
