"""What a save, a lookup and a load do, as the cache's threads run them."""

import threading
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait

import numpy as np

from pdxfer._index import PrefixIndex
from pdxfer.cache.host.pool import HostPool
from pdxfer.cache.host.ranks import Group, smallest
from pdxfer.cache.layout.planner import Ids
from pdxfer.cache.memory.copier import DeviceEvent
from pdxfer.cache.pool import memory_of
from pdxfer.cache.tiered.pending import Load, Request
from pdxfer.cache.tiered.prefix import Lease
from pdxfer.cache.tiered.shared_pool import SharedHostPool
from pdxfer.cache.tiered.storage_tier import StorageTier

# The use of a page that sends it to storage.
WRITE_POLICIES = {"write_through": 1, "write_through_selective": 2, "write_back": None}


class Controller:
    """Every method blocks, takes checked arguments, and counts in pages."""

    def __init__(
        self,
        host: HostPool,
        index: PrefixIndex,
        storage: StorageTier | None,
        *,
        write_policy: str,
        batch_pages: int,
        group: Group,
    ) -> None:
        self._host, self._index, self._storage = host, index, storage
        self._policy, self._batch_pages, self._group = write_policy, batch_pages, group
        self.blocks_in_page = host._layout.page_size // host._layout.spec.block_size
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()

    def save(
        self, keys: Sequence[bytes], tables: Mapping[str, Ids], after: DeviceEvent, request: Request
    ) -> int:
        self._dismiss_dead()
        with Lease(self._index, keys) as lease:
            known, uses = len(lease), lease.use(len(lease))
            if self._storage:
                self._storage.reserve(lease, request)
            else:
                lease.reserve(evict=True)
            while count := min(len(lease.reserved), self._batch_pages):
                first = len(lease) * self.blocks_in_page
                blocks = {table: ids[first:] for table, ids in tables.items()}
                with request.copying():
                    self._host._backup(blocks, lease.reserved[:count], after)
                lease.publish(count, uses=1)
            self._back_up(keys, np.pad(uses, (0, len(lease) - known)))
            self._add(saved_tokens=(len(lease) - known) * self._host.page_tokens)
            return len(lease)

    def lookup(self, keys: Sequence[bytes], request: Request) -> int:
        with Lease(self._index, keys) as lease:
            hit = self._storage.count(keys, len(lease), request) if self._storage else len(lease)
            return self._agree(hit, keys, request)

    def prefetch(self, keys: Sequence[bytes], request: Request) -> int:
        with self._find(keys, request, use_storage=True) as lease:
            return len(lease)

    def load(
        self,
        keys: Sequence[bytes],
        tables: Mapping[str, Ids],
        cached_tokens: int,
        use_storage: bool,
        after: DeviceEvent,
        watcher: Load,
        request: Request,
    ) -> int:
        pool, layout = self._host._pool, self._host._layout
        if self._group is not None:  # the other ranks wait for this one, and not for ever
            request.deadline = min(request.deadline, time.monotonic() + request.timeout)
        with self._find(keys, request, use_storage) as lease:
            hit = self._agree(0 if request.cancelled else len(lease), keys, request)
            # Of the leading tokens, this rank has those in its own slots.
            first_row = -((pool.shard.dcp_rank - cached_tokens) // pool.shard.dcp_size)
            first_row = min(first_row, hit * layout.page_size)
            written = slice(first_row // pool.spec.block_size, hit * self.blocks_in_page)
            with request.copying():
                hold = memory_of(pool).blocks.hold(
                    {table: ids[written] for table, ids in tables.items()}
                )
                request.holds.callback(hold.lift)
            watcher._report(None, hit)
            # One copy is faster, but a cancellation would have to wait for all of a long one.
            steps = pool.layers if watcher._by_layer or hit > self._batch_pages else [None]
            for layer in steps:
                with request.copying():
                    self._host._load(lease.pages[:hit], tables, layer, first_row, after)
                    if layer == steps[-1]:
                        request.holds.close()
                watcher._report(layer, hit)
            uses = lease.use(hit)
            self._count_hit(uses, len(keys), cached_tokens)
            if self._policy == "write_through_selective":
                self._back_up(keys, uses)
            return hit

    def flush(self, saves: Sequence[Future[None]], request: Request) -> bool:
        wait(saves)  # each has deadlines of its own
        return self._storage.flush(request) if self._storage else True

    def invalidate(self, remove_stored: bool, request: Request) -> None:
        # A removal that failed is still owed, whatever the new weights are called.
        if self._storage and (remove_stored or self._storage.suspended):
            with self._storage.emptied(request):
                self._index.clear()
        else:
            self._index.clear()

    def stats(self) -> dict[str, int]:
        self._dismiss_dead()
        free, cached, held, evicted = self._index.counts()
        stored = self._storage.counts if self._storage else Counter()
        return {
            **{
                f"{name}_tokens": self._counts[f"{name}_tokens"]
                for name in ("host_hit", "storage_hit", "missed", "saved")
            },
            "host_pages": self._host.pages,
            "free_pages": free,
            "cached_pages": cached,
            "held_pages": held,
            "evicted_pages": evicted,
            **{
                f"{name}_pages": stored[f"{name}_pages"]
                for name in ("backed_up", "lost", "fetched", "unreadable")
            },
            "storage_errors": stored["storage_errors"],
        }

    def _find(self, keys: Sequence[bytes], request: Request, use_storage: bool) -> Lease:
        if self._storage and use_storage:
            self._dismiss_dead()
            return self._storage.fetch(keys, request)
        return Lease(self._index, keys)

    def _agree(self, hit: int, keys: Sequence[bytes], request: Request) -> int:
        subject = int.from_bytes(keys[-1][:7], "little") if keys else 0
        # Another rank may spend its whole time-out on storage before it answers.
        return smallest(hit, self._group, 2 * request.timeout, subject)

    def _back_up(self, keys: Sequence[bytes], earlier_uses: Ids) -> None:
        due_at = WRITE_POLICIES[self._policy]
        if self._storage and due_at and len(due := np.flatnonzero(earlier_uses + 1 >= due_at)):
            # From the first page on, since storage may have evicted what it once had.
            self._storage.back_up(keys[: due[-1] + 1])

    def _count_hit(self, earlier_uses: Ids, asked: int, cached_tokens: int) -> None:
        """A page that was never used came from storage, if only in a prefetch."""
        size = self._host.page_tokens
        tokens = np.clip(np.arange(1, asked + 1) * size - cached_tokens, 0, size)
        hit = tokens[: len(earlier_uses)]
        self._add(
            host_hit_tokens=int(hit[earlier_uses > 0].sum()),
            storage_hit_tokens=int(hit[earlier_uses == 0].sum()),
            missed_tokens=int(tokens[len(hit) :].sum()),
        )

    def _dismiss_dead(self) -> None:
        if isinstance(self._host, SharedHostPool):
            self._host.dismiss_dead()

    def _add(self, **counts: int) -> None:
        with self._lock:
            self._counts.update(counts)
