"""Pages of one layout in host memory, and the copies between them and the device pool."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np
import torch

from pdxfer.cache.host.budget import HostBudget
from pdxfer.cache.host.layout import HostLayout
from pdxfer.cache.layout.planner import BlockIds, Ids, Pairing, View, as_ids
from pdxfer.cache.memory.copier import Copier, DeviceEvent
from pdxfer.cache.memory.private_memory import private_memory
from pdxfer.cache.pool import KVPool, memory_of
from pdxfer.errors import InvalidArgument, InvalidState


class Buffers(NamedTuple):
    """One tensor of some pages: a row of addresses for each page, with `nbytes` at each."""

    addresses: Ids
    nbytes: int


class Rows(NamedTuple):
    """The rows of one table that a copy moves. Rows and `ids` count from the copy's first page."""

    ids: Ids
    start: int
    end: int


class HostPages:
    """The memory behind a HostPool, or behind one section of a cache. Its owner checks page ids."""

    def __init__(
        self,
        pool: KVPool,
        layout: HostLayout,
        pages: int,
        *,
        pin: bool,
        budget: HostBudget,
        allocator: Callable[[int], torch.Tensor] | None,
    ) -> None:
        self.layout, self.pages, self.page_bytes = layout, pages, layout.page_bytes
        # A forked child does not inherit the memory, unless that is the caller's own.
        self._only_process = None if allocator else os.getpid()
        with contextlib.ExitStack() as self._cleanup:
            self._copier = Copier(pool.device)
            self._cleanup.callback(self._copier.close)
            memory = self._allocate(budget, allocator or private_memory)
            if pin:
                self._cleanup.callback(self._copier.pin(memory.data_ptr(), len(memory)).close)
            self._mapped: _Mapped | None = _Mapped(memory, layout, self.pages, pool)
            self._cleanup = self._cleanup.pop_all()

    @property
    def pool(self) -> KVPool:
        return self.check_open().pool

    @property
    def memory(self) -> torch.Tensor:
        return self.check_open().memory

    def record_event(self) -> DeviceEvent:
        """Stands for the work that this thread has given the device, which a copy must follow."""
        return self._copier.record_event()

    def copy_in(self, pages: Ids, rows: Mapping[str, Rows], after: DeviceEvent) -> None:
        """Fills pages from the device's blocks, all layers."""
        for copy in self.check_open().to_host:
            ids, start, end = copy.rows_of(rows)
            self._copier.write_back(copy.pairing.plan(ids, pages, start, end), after)

    def copy_out(
        self, pages: Ids, rows: Mapping[str, Rows], layer: int | None, after: DeviceEvent
    ) -> None:
        """Fills the device's blocks from pages, for one layer or all."""
        for copy in self.check_open().to_device[layer]:
            ids, start, end = copy.rows_of(rows)
            self._copier.run(copy.pairing.plan(pages, ids, start, end), after)

    def buffers(self, pages: BlockIds) -> dict[str, Buffers]:
        ids, base, found = as_ids(pages), self.memory.data_ptr(), {}
        for stack, offset in zip(self.layout.stacks, self.check_open().offsets, strict=True):
            slots = ids[:, None] + np.arange(stack.pieces) * self.pages
            found[stack.name] = Buffers(
                base + offset + slots * stack.page_stride, stack.piece_bytes
            )
        return found

    def pieces(self, page: int) -> list[torch.Tensor]:
        """A page's bytes where they are, as one view for each stack."""
        mapped = self.check_open()
        return [
            mapped.memory[offset + page * stack.page_stride :].as_strided(
                (stack.pieces, stack.piece_bytes), (self.pages * stack.page_stride, 1)
            )
            for stack, offset in zip(self.layout.stacks, mapped.offsets, strict=True)
        ]

    def zero(self, page: int) -> None:
        for pieces in self.pieces(page):
            pieces.numpy().fill(0)  # torch would start its threads for this

    def dismiss_dead(self) -> None:
        """Takes back the pages that killed processes held, where processes share them."""

    def close(self) -> None:
        """Does nothing in a forked child, since the pins and the locks are its parent's."""
        if not self._is_in_child():
            self._mapped = None
            self._cleanup.close()

    def check_open(self) -> "_Mapped":
        if self._is_in_child():
            raise InvalidState("The host pool belongs to the process that made it. Make one here.")
        if (mapped := self._mapped) is None:
            raise InvalidState("The host pool is closed.")
        return mapped

    def _is_in_child(self) -> bool:
        return self._only_process not in (None, os.getpid())

    def _allocate(
        self, budget: HostBudget, allocator: Callable[[int], torch.Tensor]
    ) -> torch.Tensor:
        nbytes = self.layout.nbytes(self.pages)
        self._cleanup.callback(budget._book(nbytes).close)
        memory = allocator(nbytes)
        if not (
            torch.is_tensor(memory)
            and (memory.dtype, memory.device.type, memory.stride()) == (torch.uint8, "cpu", (1,))
            and len(memory) >= nbytes
        ):
            raise InvalidArgument(f"The allocator gave {memory!r:.80}, not {nbytes} flat bytes.")
        return memory[:nbytes]


class _Copy(NamedTuple):
    """The tensors that one plan can move: those of one table, with blocks of the same rows."""

    table: str
    state_rows: int
    """Callers count a state as one row, and the planner needs its own rows. Otherwise 1."""
    pairing: Pairing

    def rows_of(self, rows: Mapping[str, Rows]) -> Rows:
        ids, start, end = rows[self.table]
        return Rows(ids, start * self.state_rows, end * self.state_rows)


class _Mapped:
    """Both pools' memory and all that points into it, so that `close` drops them together."""

    def __init__(self, memory: torch.Tensor, layout: HostLayout, pages: int, pool: KVPool) -> None:
        self.memory, self.pool, self.offsets = memory, pool, layout.offsets(pages)
        host, device = layout.views(memory.data_ptr(), pages), memory_of(pool).views

        def pair(layers: Iterable[int], to_host: bool) -> list[_Copy]:
            sides: dict[tuple[str, int], tuple[list[View], list[View]]]
            sides = defaultdict(lambda: ([], []))
            for layer in layers:
                for tensor in pool.spec.layer(layer).tensors:
                    if (table := pool.spec.table_of(layer, tensor)) in layout.tables:
                        on_device, on_host = device[layer][tensor.name], host[layer][tensor.name]
                        sources, destinations = sides[table, tensor.rows or 1]
                        sources.append(on_device if to_host else on_host)
                        destinations.append(on_host if to_host else on_device)
            return [
                _Copy(table, rows, Pairing(*both, memory=(memory, pool)))
                for (table, rows), both in sides.items()
            ]

        self.to_host = pair(pool.layers, True)
        self.to_device = {None: pair(pool.layers, False)} | {
            layer: pair([layer], False) for layer in pool.layers
        }
