"""A pool's record of its blocks: free, allocated, held by writers or readers, or quarantined."""

import threading
from collections.abc import Callable, Iterable, Mapping

from pdxfer._native import BlockClaims
from pdxfer.cache.layout.planner import Ids, check_distinct, check_in_pool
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
        self._claims_by_block = BlockClaims(max(table_blocks.values()))
        # `alloc` gives ids that are good in every table, so the rest count as taken for ever.
        everything = self.alloc(self._claims_by_block.free)
        self._claims_by_block.remove(everything[: self.total], _ALLOCATED)
        self._lock = threading.Lock()
        self.quarantined = 0
        self.on_free: set[Callable[[], None]] = set()

    @property
    def free_count(self) -> int:
        return self._claims_by_block.free

    def try_alloc(self, count: int) -> Ids | None:
        return self._claims_by_block.take(count, _ALLOCATED) if count <= self.free_count else None

    def alloc(self, count: int) -> Ids:
        ids = self.try_alloc(count)
        if ids is None:
            raise OutOfBlocks(
                f"{count} blocks were asked for, and {self.free_count} of {self.total} are free."
            )
        return ids

    def free(self, ids: Ids) -> None:
        check_in_pool(ids, self.total)
        if (block := self._claims_by_block.remove(ids, _ALLOCATED)) >= 0:
            check_distinct(ids)
            raise InvalidBlocks(f"Block {block} cannot be freed, because it is not allocated.")
        self._announce()

    def hold(self, written: Mapping[str, Ids]) -> "Hold":
        """Reserves blocks, by table, for one request to write. The ids must be in the pool."""
        hold = Hold(self)
        for table, ids in written.items():
            if (block := self._claims_by_block.add(ids, self._claims[table])) >= 0:
                hold.lift()
                check_distinct(ids)
                raise BlocksInUse(
                    f"Block {block} is held by another request, live or quarantined. "
                    "Wait until its release() has returned."
                )
            hold.ids[table] = ids
        return hold

    def hold_for_reading(self, ids: Iterable[Ids] = ()) -> "ReadHold":
        """Keeps blocks from `alloc` while something reads them. The ids must be in the pool."""
        hold = ReadHold(self)
        for some in ids:
            hold.add(some)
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
            self._blocks._claims_by_block.remove(ids, self._blocks._claims[table])
        self._blocks._announce()


class ReadHold:
    """Blocks that something reads. `alloc` passes them by, even after their owner has freed them.

    A block may have many readers, and a writer beside them: a caller may offer a request first,
    and then fill its blocks from the cache.
    """

    def __init__(self, blocks: Blocks) -> None:
        self._blocks = blocks
        self._ids: list[Ids] = []

    def add(self, ids: Ids) -> None:
        """Holds more blocks. The caller must not change `ids` afterwards."""
        self._blocks._claims_by_block.add_reader(ids)
        self._ids.append(ids)

    def lift(self) -> None:
        """May be called twice."""
        while self._ids:
            self._blocks._claims_by_block.remove_reader(self._ids.pop())
        self._blocks._announce()
