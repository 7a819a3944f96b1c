"""A pool's record of its blocks: free, allocated, held for a request's writes, or quarantined."""

import threading
from collections.abc import Callable, Mapping

from pdxfer._native import Ledger
from pdxfer.cache.planner import Ids, check_distinct, check_in_pool
from pdxfer.errors import BlocksInUse, InvalidBlocks, OutOfBlocks

_ALLOCATED = 1


class Blocks:
    """A block is free when it is neither allocated nor held. Thread-safe.

    Engines allocate for themselves, so a request may hold blocks that were never allocated here.
    Each table has a claim of its own, because one id names different memory in different layers.
    """

    def __init__(self, table_blocks: Mapping[str, int]) -> None:
        self._claims = {table: _ALLOCATED << (1 + at) for at, table in enumerate(table_blocks)}
        self.total = min(table_blocks.values())
        self._ledger = Ledger(max(table_blocks.values()))
        # `alloc` gives ids that are good in every table, so the rest count as taken for ever.
        everything = self.alloc(self._ledger.free)
        self._ledger.remove(everything[: self.total], _ALLOCATED)
        self._lock = threading.Lock()
        self.quarantined = 0
        self.on_free: set[Callable[[], None]] = set()

    @property
    def free_count(self) -> int:
        return self._ledger.free

    def try_alloc(self, count: int) -> Ids | None:
        return self._ledger.take(count, _ALLOCATED) if count <= self.free_count else None

    def alloc(self, count: int) -> Ids:
        ids = self.try_alloc(count)
        if ids is None:
            raise OutOfBlocks(
                f"{count} blocks were asked for, and {self.free_count} of {self.total} are free."
            )
        return ids

    def free(self, ids: Ids) -> None:
        check_in_pool(ids, self.total)
        if (block := self._ledger.remove(ids, _ALLOCATED)) >= 0:
            check_distinct(ids)
            raise InvalidBlocks(f"Block {block} cannot be freed, because it is not allocated.")
        self._announce()

    def hold(self, written: Mapping[str, Ids]) -> "Hold":
        """Reserves blocks, by table, for one request to write. The ids must be in the pool."""
        hold = Hold(self)
        for table, ids in written.items():
            if (block := self._ledger.add(ids, self._claims[table])) >= 0:
                hold.lift()
                check_distinct(ids)
                raise BlocksInUse(
                    f"Block {block} is held by another request, live or quarantined. "
                    "Wait until its release() has returned."
                )
            hold.ids[table] = ids
        return hold

    def _announce(self) -> None:
        for listener in tuple(self.on_free):
            listener()


class Hold:
    """One request's blocks. No other request is granted them, and `alloc` passes them by."""

    def __init__(self, blocks: Blocks) -> None:
        self.ids: dict[str, Ids] = {}
        self._blocks = blocks
        self._quarantined = 0

    def quarantine(self, on: bool) -> None:
        count = len(set().union(*(ids.tolist() for ids in self.ids.values()))) if on else 0
        with self._blocks._lock:
            self._blocks.quarantined += count - self._quarantined
            self._quarantined = count

    def lift(self) -> None:
        """May be called twice."""
        self.quarantine(False)
        while self.ids:
            table, ids = self.ids.popitem()
            self._blocks._ledger.remove(ids, self._blocks._claims[table])
        self._blocks._announce()
