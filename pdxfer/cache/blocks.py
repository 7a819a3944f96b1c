"""A pool's record of its blocks: free, allocated, held by writers or readers, or quarantined."""

import threading
import time
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pdxfer._native import BlockClaims
from pdxfer.cache.layout.planner import Ids, check_distinct, check_in_pool
from pdxfer.errors import BlocksInUse, InvalidArgument, InvalidBlocks, OutOfBlocks
from pdxfer.waiting import Monitor, Signal

_ALLOCATED, _WRITTEN = 1, 2


@dataclass(frozen=True, slots=True)
class _TableClaims:
    """One table's side of the claims on its memory, which other tables may lie over too.

    Claims are counted in the memory's smallest blocks, and a block of this table covers `scale`
    of those. An engine has blocks of two sizes where its attention kernel needs smaller ones.
    """

    claims: BlockClaims
    blocks: int
    scale: int

    def units(self, ids: Ids) -> Ids:
        if self.scale == 1:
            return ids
        return (ids[:, None] * self.scale + np.arange(self.scale)).ravel()

    def is_free(self) -> NDArray[np.bool_]:
        """By block id."""
        bits = np.frombuffer(self.claims.free_bits(), np.uint8)
        free = np.unpackbits(bits, count=self.blocks * self.scale, bitorder="little").view(bool)
        return free if self.scale == 1 else np.asarray(free.reshape(-1, self.scale).all(axis=1))


class Blocks:
    """A block is free when it is neither allocated nor held. Thread-safe.

    Engines allocate for themselves, so a request may hold blocks that were never allocated here.
    One id names different bytes in different tables, unless `memories` gives them the same label.
    A call that names no table means the id in every table, as a plain list of ids does.
    """

    def __init__(
        self, table_blocks: Mapping[str, int], memories: Mapping[str, object] | None = None
    ) -> None:
        sharing: dict[object, dict[str, int]] = defaultdict(dict)
        for table, blocks in table_blocks.items():
            sharing[memories[table] if memories else table][table] = blocks
        self._tables: dict[str, _TableClaims] = {}
        # For each memory, the table over it that has the largest blocks.
        self._memories: list[_TableClaims] = []
        for counts in sharing.values():
            most = max(counts.values())
            if most and any(most % blocks for blocks in counts.values()):
                raise InvalidArgument(
                    f"Tables over the same memory have the block counts {counts}. Each must "
                    "divide the largest."
                )
            claims = BlockClaims(most)
            for table, blocks in counts.items():
                self._tables[table] = _TableClaims(claims, blocks, most // blocks if most else 1)
            self._memories.append(self._tables[min(counts, key=counts.__getitem__)])
        self.total = min(table_blocks.values())
        self.quarantined = 0
        self.state_tokens: dict[str, dict[int, int]] = defaultdict(dict)
        """By table and block, the number of tokens that a state comes after, or up to which a
        window's block is written, where the writer has said so. An entry is dropped when its block
        changes hands."""
        self.arrived_states: dict[str, dict[int, int]] = defaultdict(dict)
        """The same, as a transfer or a load left it. An engine may since have advanced the state
        in place, so this is a reason to refuse another length, and proves nothing."""
        self._watches: weakref.WeakSet[Watch] = weakref.WeakSet()
        self._lock = threading.RLock()
        self._monitor = Monitor()
        self._lines: dict[str | None, OrderedDict[Signal, None]] = defaultdict(OrderedDict)
        """By table, the callers that wait for blocks. Only the first of a line is ever woken."""
        self.on_free: set[Callable[[], None]] = set()
        """These are called whenever blocks may have become free."""

    def total_in(self, table: str | None) -> int:
        return self.total if table is None else self._named(table)[0].blocks

    def free_in(self, table: str | None) -> int:
        tables = self._named(table)
        if len(tables) == 1 and tables[0].scale == 1:
            return tables[0].claims.free
        return int(np.count_nonzero(self._is_free(table)))

    def could_ever_give(self, counts: Mapping[str | None, int]) -> bool:
        """Whether all these blocks, by table, would fit if every block were free."""
        units: dict[BlockClaims, int] = defaultdict(int)
        for table, count in counts.items():
            for one in self._named(table):
                units[one.claims] += count * one.scale
        return all(units[one.claims] <= one.blocks * one.scale for one in self._memories)

    def try_alloc(self, count: int, table: str | None = None) -> Ids | None:
        """Takes the lowest free blocks, since neighbours move as one run. None if too few are."""
        tables = self._named(table)
        if count > tables[0].blocks:
            return None
        with self._lock:
            if len(tables) == 1 and tables[0].scale == 1:
                ids = tables[0].claims.take(count, _ALLOCATED)
            else:
                ids = np.flatnonzero(self._is_free(table))[:count].copy()
                if len(ids) < count:
                    return None
                for one in tables:
                    one.claims.add(one.units(ids), _ALLOCATED)
            if ids is not None:
                self._change_hands(ids if table is None else {table: ids})
            return ids

    def try_alloc_by_table(self, counts: Mapping[str, int]) -> dict[str, Ids] | None:
        """Takes blocks in each table, or none at all."""
        taken: dict[str, Ids] = {}
        with self._lock:
            for table, count in counts.items():
                if (ids := self.try_alloc(count, table)) is None:
                    self._unallocate(taken)
                    return None
                taken[table] = ids
        return taken

    def alloc(self, count: int, table: str | None = None) -> Ids:
        ids = self.try_alloc(count, table)
        if ids is None:
            raise self._too_few(count, table)
        return ids

    async def alloc_when_free(self, count: int, table: str | None, timeout: float) -> Ids:
        """Callers are served in the order in which they came, so that none is passed for ever."""
        if count > self.total_in(table):
            raise self._too_few(count, table)
        deadline, turn = time.monotonic() + timeout, Signal()
        with self._lock:
            line = self._lines[table]
            line[turn] = None

        def can_be_served() -> bool:
            with self._lock:
                return next(iter(line)) is turn and self.free_in(table) >= count

        try:
            while await self._monitor.wait(turn, can_be_served, deadline - time.monotonic()):
                if (ids := self.try_alloc(count, table)) is not None:
                    return ids
            raise self._too_few(count, table, f" after {timeout:g} s in line")
        finally:
            with self._lock:
                del line[turn]
            self._wake_first_in_line()

    def free(self, ids: Ids | Mapping[str, Ids]) -> None:
        """Changes nothing unless all of the blocks are allocated."""
        with self._lock:
            self._unallocate(ids)
            self._change_hands(ids)
        self._announce()

    def hold(self, written: Mapping[str, Ids], owns: bool = False) -> "Hold":
        """Reserves blocks, by table, for one request to write. The ids must be in the pool.

        `owns` says that the hold stands in for an allocation, so that lifting it frees them.
        """
        hold = Hold(self)
        for table, ids in written.items():
            one = self._tables[table]
            if (unit := one.claims.add(one.units(ids), _WRITTEN)) >= 0:
                hold.lift()
                self.check_apart(written)
                raise BlocksInUse(
                    f"Block {unit // one.scale} is held by another request, live or quarantined. "
                    "Wait until its release() has returned."
                )
            hold.ids[table] = ids
        hold.owns = owns
        self._change_hands(written)
        return hold

    def hold_for_reading(self, ids: Iterable[Ids] | Mapping[str, Ids] = ()) -> "ReadHold":
        """Keeps blocks from `alloc` while something reads them. The ids must be in the pool."""
        hold = ReadHold(self)
        if isinstance(ids, Mapping):
            for table, some in ids.items():
                hold.add(some, table)
        else:
            for some in ids:
                hold.add(some)
        return hold

    def watch(self, ids: Mapping[str, Ids]) -> "Watch":
        """Watches blocks for a user that cannot hold them, since it never learns of its own end."""
        watch = Watch()
        for table, some in ids.items():
            one = self._tables[table]
            watch.ids_by_unit[one.claims].update(
                zip(one.units(some).tolist(), np.repeat(some, one.scale).tolist(), strict=True)
            )
        with self._lock:
            self._watches.add(watch)
        return watch

    def check_apart(self, ids: Mapping[str, Ids]) -> None:
        """Refuses ids that name the same bytes twice, in one table or in two."""
        by_memory: dict[BlockClaims, dict[str, Ids]] = defaultdict(dict)
        for table, some in ids.items():
            check_distinct(some)
            one = self._tables[table]
            for other, others in by_memory[one.claims].items():
                if len(both := np.intersect1d(one.units(some), others)):
                    raise InvalidBlocks(
                        f"Block id {both[0] // one.scale} of the table {table!r} is also given for "
                        f"{other!r}, which lies over the same memory."
                    )
            by_memory[one.claims][table] = one.units(some)

    def _named(self, table: str | None) -> list[_TableClaims]:
        if table is None:
            return self._memories
        if not isinstance(table, str) or table not in self._tables:
            raise InvalidArgument(f"This rank has the tables {list(self._tables)}, not {table!r}.")
        return [self._tables[table]]

    def _is_free(self, table: str | None) -> NDArray[np.bool_]:
        total, (first, *others) = self.total_in(table), self._named(table)
        free = first.is_free()[:total]
        for other in others:
            free &= other.is_free()[:total]
        return free

    def _unallocate(self, ids: Ids | Mapping[str, Ids]) -> None:
        named = _by_table(ids)
        for table, some in named:
            check_in_pool(some, self.total_in(table))
        steps = [(one, some) for table, some in named for one in self._named(table)]
        for at, (one, some) in enumerate(steps):
            if (unit := one.claims.remove(one.units(some), _ALLOCATED)) >= 0:
                for earlier, freed in steps[:at]:
                    earlier.claims.add(earlier.units(freed), _ALLOCATED)
                check_distinct(some)
                raise InvalidBlocks(
                    f"Block {unit // one.scale} cannot be freed, because it is not allocated."
                )

    def _change_hands(self, ids: Ids | Mapping[str, Ids]) -> None:
        """Whatever was known of these blocks' contents, in any table over them, ends here."""
        if not (self._watches or self.state_tokens or self.arrived_states):
            return
        with self._lock:
            for table, some in _by_table(ids):
                for one in self._named(table):
                    units = one.units(some).tolist()
                    for watch in self._watches:
                        watch.note_change(one.claims, units)
                    for name, known in (*self.state_tokens.items(), *self.arrived_states.items()):
                        if known and (state := self._tables[name]).claims is one.claims:
                            for unit in units:
                                known.pop(unit // state.scale, None)

    def _too_few(self, count: int, table: str | None, when: str = "") -> OutOfBlocks:
        where = "" if table is None else f" in the table {table!r}"
        return OutOfBlocks(
            f"{count} blocks were asked for{where}, and {self.free_in(table)} of "
            f"{self.total_in(table)} are free{when}."
        )

    def _wake_first_in_line(self) -> None:
        with self._lock:
            firsts = [next(iter(line)) for line in self._lines.values() if line]
        for turn in firsts:
            turn.notify()

    def _announce(self) -> None:
        if self._lines:
            self._wake_first_in_line()
        for listener in tuple(self.on_free):
            listener()


def _by_table(ids: Ids | Mapping[str, Ids]) -> list[tuple[str | None, Ids]]:
    return list(ids.items()) if isinstance(ids, Mapping) else [(None, ids)]


class Watch:
    """Learns that blocks have changed hands: that they were freed, allocated or granted."""

    def __init__(self) -> None:
        self.lost: int | None = None
        """A block that has changed hands. It is set before the call that took it returns."""
        self.ids_by_unit: dict[BlockClaims, dict[int, int]] = defaultdict(dict)

    def note_change(self, claims: BlockClaims, units: list[int]) -> None:
        if self.lost is None and (watched := self.ids_by_unit.get(claims)):
            self.lost = next((watched[unit] for unit in units if unit in watched), None)


class Hold:
    """One request's blocks. No other request is granted them, and `alloc` passes them by."""

    def __init__(self, blocks: Blocks) -> None:
        self.ids: dict[str, Ids] = {}
        self.owns = False
        self._blocks = blocks
        self._quarantined = 0

    def quarantine(self, on: bool) -> None:
        """Changes only what the pool counts as quarantined. The blocks are held either way."""
        if not on and not self._quarantined:
            return
        count = len(set().union(*(ids.tolist() for ids in self.ids.values()))) if on else 0
        with self._blocks._lock:
            self._blocks.quarantined += count - self._quarantined
            self._quarantined = count

    def lift(self) -> None:
        """Ends the hold. May be called twice."""
        self.quarantine(False)
        if self.owns:
            self._blocks._change_hands(self.ids)
        while self.ids:
            table, ids = self.ids.popitem()
            one = self._blocks._tables[table]
            one.claims.remove(one.units(ids), _WRITTEN)
        self._blocks._announce()


class ReadHold:
    """Blocks that something reads. `alloc` passes them by, even after their owner has freed them.

    A block may have many readers, and a writer beside them: a caller may offer a request first,
    and then fill its blocks from the cache.
    """

    def __init__(self, blocks: Blocks) -> None:
        self._blocks = blocks
        self._held: list[tuple[BlockClaims, Ids]] = []

    def add(self, ids: Ids, table: str | None = None) -> None:
        """Holds more blocks, in one table or in all. The caller must not change `ids` after."""
        for one in self._blocks._named(table):
            units = one.units(ids if table else ids[ids < one.blocks])
            one.claims.add_reader(units)
            self._held.append((one.claims, units))

    def lift(self) -> None:
        """Ends the hold. May be called twice."""
        while self._held:
            claims, units = self._held.pop()
            claims.remove_reader(units)
        self._blocks._announce()
