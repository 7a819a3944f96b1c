"""Pages of host memory behind one rank's device pool."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Self

import torch

from pdxfer._native import BlockClaims
from pdxfer.cache.host.budget import HostBudget
from pdxfer.cache.host.layout import HostLayout
from pdxfer.cache.host.pages import Buffers, HostPages, Rows
from pdxfer.cache.host.ranks import Group, check_group, smallest
from pdxfer.cache.host.sizes import check_pool_and_budget, count_pages, usual_budget, warn_if_small
from pdxfer.cache.layout.planner import BlockIds, BlockTables, Ids, as_ids, check_in_pool, used_ids
from pdxfer.cache.pool import KVPool, check_layer, memory_of
from pdxfer.checks import flag, seconds, whole_number
from pdxfer.errors import InvalidArgument, InvalidBlocks, OutOfBlocks, Unsupported

_ALLOCATED = 1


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
        check_pool_and_budget(pool, budget)
        if not (allocator is None or callable(allocator)):
            raise InvalidArgument(f"allocator is {allocator!r:.80}, and must be a function.")
        pin, timeout = flag("pin", pin), seconds("timeout", timeout)
        form = HostLayout(pool.spec, pool.shard, layout, page_size)
        if states := [name for name, table in form.tables.items() if table.kind == "state"]:
            raise Unsupported(
                f"The table {states[0]!r} holds states, and a HostPool's pages hold tokens. "
                "Use a TieredCache."
            )
        self.page_tokens, self.page_bytes = form.page_tokens, form.page_bytes
        (wanted,) = count_pages(pool, [form], host_bytes, ratio)
        self.pages = smallest(wanted, check_group(group), timeout)
        self._host = HostPages(
            pool,
            form,
            self.pages,
            pin=pin,
            budget=budget or usual_budget(pool),
            allocator=allocator,
        )
        self.clear()
        warn_if_small(pool, form, self.pages)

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
        return self._host.memory

    def alloc(self, count: int) -> list[int]:
        """Takes `count` free pages, or raises OutOfBlocks."""
        self._host.check_open()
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
        ids = self._page_ids(pages)
        with self._held_rows(block_ids, len(ids)) as rows:
            self._host.copy_in(ids, rows, self._host.record_event())

    def load(self, pages: BlockIds, block_ids: BlockTables, layer: int | None = None) -> None:
        """Fills blocks from pages, for one layer or all. Returns with the bytes in place."""
        layer = None if layer is None else check_layer(layer, self._host.pool.layers)
        ids = self._page_ids(pages)
        with self._held_rows(block_ids, len(ids)) as rows:
            self._host.copy_out(ids, rows, layer, self._host.record_event())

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
        return self._host.buffers(self._page_ids(pages))

    def close(self) -> None:
        """Unpins the memory, and lets go of it and of the device pool. May be called twice."""
        self._host.close()

    def _page_ids(self, pages: BlockIds) -> Ids:
        self._host.check_open()
        ids = as_ids(pages)
        check_in_pool(ids, self.pages)
        return ids

    def _pieces(self, page: int) -> list[torch.Tensor]:
        return self._host.pieces(whole_number("page", page, 0, self.pages - 1))

    @contextlib.contextmanager
    def _held_rows(self, block_ids: BlockTables, pages: int) -> Iterator[dict[str, Rows]]:
        """The rows of so many pages, in blocks that `alloc` passes by while the copy runs."""
        memory, rows = memory_of(self._host.pool), {}
        for name, ids in memory.ids_by_table(block_ids).items():
            table = memory.tables[name]
            end = pages * self.page_tokens // table.block_tokens * table.block_rows
            used = used_ids(ids, table.block_rows, memory.table_blocks[name], 0, end)
            rows[name] = Rows(used, 0, end)
        hold = memory.blocks.hold_for_reading({name: some.ids for name, some in rows.items()})
        try:
            yield rows
        finally:
            hold.lift()
