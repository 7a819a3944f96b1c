"""Pages of host memory behind one rank's device pool."""

import contextlib
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, Self

import numpy as np
import torch

from pdxfer._native import BlockClaims
from pdxfer.cache.host.budget import HostBudget, local_ranks
from pdxfer.cache.host.layout import HostLayout
from pdxfer.cache.host.ranks import Group, check_group, smallest
from pdxfer.cache.layout.planner import (
    BlockIds,
    BlockTables,
    Ids,
    Pairing,
    View,
    as_ids,
    check_in_pool,
)
from pdxfer.cache.layout.tables import ids_by_table
from pdxfer.cache.memory.copier import Copier, DeviceEvent
from pdxfer.cache.memory.private_memory import private_memory
from pdxfer.cache.pool import MAX_BLOCKS, KVPool, check_layer, memory_of
from pdxfer.checks import parse_size, seconds, whole_number
from pdxfer.errors import InvalidArgument, InvalidBlocks, InvalidState, OutOfBlocks

log = logging.getLogger(__name__)

_ALLOCATED = 1


class Buffers(NamedTuple):
    """One tensor of some pages: a row of addresses for each page, with `nbytes` at each."""

    addresses: Ids
    nbytes: int


class HostPool:
    """Whole pages in host memory, and the copies to and from the device pool. Thread-safe.

    It has `host_bytes`, or `ratio` times the device pool's blocks. The ranks of `group` all get
    the smallest number of pages among them. `allocator(nbytes)` may supply the memory, as a uint8
    tensor. docs/cache.md describes the rest.
    """

    pages: int
    page_tokens: int
    page_bytes: int

    def __init__(
        self,
        pool: KVPool,
        host_bytes: int | str | None = None,
        *,
        ratio: float | None = None,
        layout: str = "page_first",
        page_size: int | None = None,
        pin: bool = True,
        budget: HostBudget | None = None,
        group: Group = None,
        allocator: Callable[[int], torch.Tensor] | None = None,
        timeout: float = 30,
    ) -> None:
        if not isinstance(pool, KVPool) or not isinstance(budget, HostBudget | None):
            raise InvalidArgument(f"pool is {pool!r} and budget {budget!r}: see their types.")
        self._timeout = seconds("timeout", timeout)
        self._layout = HostLayout(pool.spec, pool.shard, layout, page_size)
        self.page_tokens, self.page_bytes = self._layout.page_tokens, self._layout.page_bytes
        device_pages = pool.blocks * pool.spec.block_size / self._layout.page_size
        wanted = self._wanted_pages(host_bytes, ratio, device_pages)
        self.pages = smallest(wanted, check_group(group), self._timeout)
        with contextlib.ExitStack() as self._cleanup:
            self._copier = Copier(pool.device)
            self._cleanup.callback(self._copier.close)
            memory = self._allocate(budget or _usual_budget(pool), allocator or private_memory)
            if pin:
                self._cleanup.callback(self._copier.pin(memory.data_ptr(), len(memory)).close)
            self._cleanup = self._cleanup.pop_all()
        self._mapped: _Mapped | None = _Mapped(memory, self._layout, self.pages, pool)
        self.clear()
        if self.pages < device_pages:
            log.warning(
                "The host pool holds %d tokens, fewer than the device pool's %d: expect few hits.",
                *(self.pages * self.page_tokens, device_pages * self.page_tokens),
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def free_pages(self) -> int:
        return self._claims.free

    @property
    def memory(self) -> torch.Tensor:
        """All of the pool's bytes, for registering with a network card or a storage client."""
        return self._open().memory

    def alloc(self, count: int) -> list[int]:
        """Takes `count` free pages, or raises OutOfBlocks."""
        self._open()
        count = whole_number("count", count, 0)
        pages = self._claims.take(min(count, self.pages + 1), _ALLOCATED)
        if pages is None:
            raise OutOfBlocks(
                f"{count} pages were asked for, and {self.free_pages} of {self.pages} are free."
            )
        taken: list[int] = pages.tolist()
        return taken

    def free(self, pages: BlockIds) -> None:
        if (page := self._claims.remove(self._page_ids(pages), _ALLOCATED)) >= 0:
            raise InvalidBlocks(f"Host page {page} cannot be freed, because it is not allocated.")

    def clear(self) -> None:
        """Frees every page."""
        self._claims = BlockClaims(self.pages)

    def backup(self, block_ids: BlockTables, pages: BlockIds) -> None:
        """Fills pages from the device's blocks, all layers. Returns with the bytes in place."""
        self._backup(self._tables(block_ids), self._page_ids(pages), self._copier.record_event())

    def load(self, pages: BlockIds, block_ids: BlockTables, layer: int | None = None) -> None:
        """Fills blocks from pages, for one layer or all. Returns with the bytes in place."""
        layer = None if layer is None else check_layer(layer, self._pool.layers)
        self._load(
            self._page_ids(pages), self._tables(block_ids), layer, 0, self._copier.record_event()
        )

    def get_page(self, page: int) -> torch.Tensor:
        """A copy of a page's `page_bytes`, tensor after tensor, each in the layout's order."""
        return torch.cat([pieces.flatten() for pieces in self._pieces(page)])

    def set_page(self, page: int, data: torch.Tensor) -> None:
        """The reverse of `get_page`."""
        if not torch.is_tensor(data) or data.nbytes != self.page_bytes:
            found = f"{data.nbytes} bytes" if torch.is_tensor(data) else type(data).__name__
            raise InvalidArgument(f"A page is a tensor of {self.page_bytes} bytes, not {found}.")
        targets = self._pieces(page)
        flat = data.detach().contiguous().view(-1).view(torch.uint8)
        for target, source in zip(
            targets, torch.split(flat, [t.numel() for t in targets]), strict=True
        ):
            target.copy_(source.view(target.shape))

    def buffers(self, pages: BlockIds) -> dict[str, Buffers]:
        """Where pages are, by tensor and in the order of `get_page`. Valid until `close`."""
        ids, base = self._page_ids(pages), self.memory.data_ptr()
        found = {}
        for stack, offset in zip(self._layout.stacks, self._open().offsets, strict=True):
            slots = ids[:, None] + np.arange(stack.pieces) * self.pages
            found[stack.name] = Buffers(
                base + offset + slots * stack.page_stride, stack.piece_bytes
            )
        return found

    def close(self) -> None:
        """Unpins the memory, and lets go of it and of the device pool. May be called twice."""
        self._mapped = None
        self._cleanup.close()

    @property
    def _pool(self) -> KVPool:
        return self._open().pool

    def _open(self) -> "_Mapped":
        if (mapped := self._mapped) is None:
            raise InvalidState("The host pool is closed.")
        return mapped

    def _wanted_pages(self, nbytes: int | str | None, ratio: float | None, device: float) -> int:
        if nbytes is not None and ratio is not None:
            raise InvalidArgument(f"The host pool has the size {nbytes} and the ratio {ratio}.")
        if nbytes is not None:
            pages = self._layout.pages_in(min(parse_size(nbytes, "host_bytes"), 1 << 62))
        elif isinstance(ratio := 2 if ratio is None else ratio, int | float) and 0 < ratio < 1e9:
            pages = math.ceil(device * ratio)
        else:
            raise InvalidArgument(f"ratio is {ratio!r}, and must be a positive number.")
        if not pages:
            raise InvalidArgument(
                f"host_bytes is {nbytes}, and one page takes {self._layout.nbytes(1):,} bytes."
            )
        return min(pages, MAX_BLOCKS)

    def _allocate(
        self, budget: HostBudget, allocator: Callable[[int], torch.Tensor]
    ) -> torch.Tensor:
        nbytes = self._layout.nbytes(self.pages)
        self._cleanup.callback(budget._book(nbytes).close)
        memory = allocator(nbytes)
        if not (
            torch.is_tensor(memory)
            and (memory.dtype, memory.device.type, memory.stride()) == (torch.uint8, "cpu", (1,))
            and len(memory) >= nbytes
        ):
            raise InvalidArgument(f"The allocator gave {memory!r:.80}, not {nbytes} flat bytes.")
        return memory[:nbytes]

    def _page_ids(self, pages: BlockIds) -> Ids:
        self._open()
        ids = as_ids(pages)
        check_in_pool(ids, self.pages)
        return ids

    def _tables(self, block_ids: BlockTables) -> dict[str, Ids]:
        """The checked ids of each block table. One list stands for all of them."""
        sizes = memory_of(self._pool).table_blocks
        tables = ids_by_table(block_ids, sizes)
        for table, ids in tables.items():
            check_in_pool(ids, sizes[table])
        return tables

    def _backup(self, tables: Mapping[str, Ids], pages: Ids, after: DeviceEvent) -> None:
        rows = len(pages) * self._layout.page_size
        for table, pairing in self._open().to_host.items():
            self._copier.write_back(pairing.plan(tables[table], pages, 0, rows), after)

    def _load(
        self,
        pages: Ids,
        tables: Mapping[str, Ids],
        layer: int | None,
        first_row: int,
        after: DeviceEvent,
    ) -> None:
        rows = len(pages) * self._layout.page_size
        for table, pairing in self._open().to_device[layer].items():
            self._copier.run(pairing.plan(pages, tables[table], first_row, rows), after)

    def _pieces(self, page: int) -> list[torch.Tensor]:
        page, mapped = whole_number("page", page, 0, self.pages - 1), self._open()
        return [
            mapped.memory[offset + page * stack.page_stride :].as_strided(
                (stack.pieces, stack.piece_bytes), (self.pages * stack.page_stride, 1)
            )
            for stack, offset in zip(self._layout.stacks, mapped.offsets, strict=True)
        ]


class _Mapped:
    """Both pools' memory and all that points into it, so that `close` drops them together."""

    def __init__(self, memory: torch.Tensor, layout: HostLayout, pages: int, pool: KVPool) -> None:
        self.memory, self.pool, self.offsets = memory, pool, layout.offsets(pages)
        host = layout.views(memory.data_ptr(), pages)

        def pair(layers: Iterable[int], to_host: bool) -> dict[str, Pairing]:
            sides: dict[str, tuple[list[View], list[View]]] = defaultdict(lambda: ([], []))
            for layer in layers:
                sources, destinations = sides[pool.spec.layer(layer).table]
                for name, view in memory_of(pool).views[layer].items():
                    sources.append(view if to_host else host[layer][name])
                    destinations.append(host[layer][name] if to_host else view)
            return {table: Pairing(*both, memory=(memory, pool)) for table, both in sides.items()}

        self.to_host = pair(pool.layers, True)
        self.to_device = {None: pair(pool.layers, False)} | {
            layer: pair([layer], False) for layer in pool.layers
        }


def _usual_budget(pool: KVPool) -> HostBudget:
    ranks = pool.shard.tp_size * pool.shard.pp_size
    if pool.device.type == "cuda":
        ranks = min(ranks, torch.cuda.device_count())
    return HostBudget(ranks=local_ranks(ranks))
