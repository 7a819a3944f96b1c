"""Moves pages between the host pool and storage, in the background and in batches.

Only this module's own threads call the back end. A request waits for them with a deadline and may
give up, while they keep their pages held until the back end can no longer touch them.
"""

import contextlib
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import TypeVar

from pdxfer._index import PrefixIndex
from pdxfer.cache.host.pool import Buffers, HostPool
from pdxfer.cache.layout.planner import Ids
from pdxfer.cache.storage import BuffersInUse, Storage
from pdxfer.cache.tiered.hashing import KEY_BYTES
from pdxfer.cache.tiered.pending import Request
from pdxfer.cache.tiered.prefix import Lease
from pdxfer.cache.tiered.stored_format import StoredFormat
from pdxfer.cache.workers import Workers
from pdxfer.errors import PdxferError, StorageError, Timeout

log = logging.getLogger(__name__)
T = TypeVar("T")

# After an error the back end is left alone for this long, so that a backlog fails at once.
_REST_SECONDS = 1.0
# A back end that still uses this share of the host pool for failed batches is given no more.
_MOST_QUARANTINED_SHARE = 0.25


class StorageTier:
    def __init__(
        self,
        storage: Storage,
        host: HostPool,
        index: PrefixIndex,
        naming: StoredFormat,
        *,
        write_back: bool,
        batch_pages: int,
        threshold_pages: int,
        timeout: float,
    ) -> None:
        self._storage, self._host, self._index, self._naming = storage, host, index, naming
        self._form = naming.format
        self._write_back, self._batch_pages = write_back, batch_pages
        self._threshold_pages, self._timeout = threshold_pages, timeout
        self._askers = Workers("ask", 4)
        self._readers = Workers("prefetch", storage.batches_in_flight)
        self._writers = Workers("backup", storage.batches_in_flight)
        self._remover = Workers("remove", 1)
        self._lock = threading.Lock()
        # The number of pages in each failed batch that the back end may still touch. The future
        # ends when those pages have been released.
        self._quarantined: dict[Future[None], int] = {}
        self._late_writes: set[Future[None]] = set()
        self._invalidations = 0
        self._fetching: dict[bytes, Future[None]] = {}
        self._calls_began: dict[int, float] = {}
        self._rest_until = 0.0
        self.suspended = False
        self._lost_at_flush = 0
        self.counts: Counter[str] = Counter()

    def count(self, keys: Sequence[bytes], known: int, request: Request) -> int:
        """The length of the hit, given that the host pool has the first `known` pages."""
        rest = keys[known : self._host.pages]
        if len(rest) < self._threshold_pages or not self._usable():
            return known
        asked = self._askers.submit(lambda: self._call(0, self._storage.count, self._form, rest))
        if not request.wait(asked):
            asked.cancel()
            return known
        return known + (asked.result() if asked.result() >= self._threshold_pages else 0)

    def fetch(self, keys: Sequence[bytes], request: Request) -> Lease:
        """Brings as much of a prefix into the host pool as the request has time for."""
        lease = Lease(self._index, keys)
        try:
            wanted = self.count(keys, len(lease), request)
            while len(lease) < wanted:
                batch = self._start_batch(
                    keys[: min(len(lease) + self._batch_pages, wanted)], lease
                )
                ended = request.wait(batch)
                shorter, lease = lease, Lease(self._index, keys)
                grew = len(lease) > len(shorter)
                shorter.release()
                if not ended or not grew:
                    break
        except BaseException:
            lease.release()
            raise
        return lease

    def back_up(self, keys: Sequence[bytes]) -> None:
        """Queues a prefix that is in the host pool, and holds it there until it is written."""
        if not self._usable():
            self._add("lost_pages", len(keys))
            return
        lease = Lease(self._index, keys)

        def end(job: Future[None]) -> None:
            lease.release()
            if job.cancelled():
                self._add("lost_pages", len(keys))

        def write() -> None:
            try:
                with lease:
                    self._write(keys)
            except Timeout as error:  # of a shared index
                self._add("lost_pages", len(keys))
                log.warning("A backup was lost: %s", error)

        self._writers.submit(write).add_done_callback(end)

    def reserve(self, lease: Lease, request: Request) -> None:
        """Finds pages for a lease, and waits for the writes that stand in the way."""
        deadline = time.monotonic() + request.timeout
        while not request.cancelled:
            # Read first: a write that ends after `reserve` has looked must not go unnoticed.
            writes = self._writers.unfinished()
            lease.reserve(evict=not self._write_back)
            if self._write_back and not self._usable():
                self._evict_now(lease)
            if not lease.lacking:
                return
            if self._write_back and len(oldest := self._index.oldest(lease.lacking)):
                writes = [self._start_eviction(oldest)]
            if not writes:
                return
            late = self._stuck() or not request.wait(*writes) or time.monotonic() > deadline
            if late and not request.cancelled:
                # Backups that wait for stuck storage must not take the host pool with them.
                for write in self._writers.unfinished() if self._stuck() else ():
                    write.cancel()
                self._evict_now(lease)
                return

    def flush(self, request: Request) -> bool:
        """Whether every page that was due since the last flush reached storage."""
        writes = self._writers.unfinished()
        while writes := [write for write in writes if not write.done()]:
            batches = self.counts["batches"]
            if not request.wait(*writes) and (
                request.cancelled or self.counts["batches"] == batches
            ):
                raise Timeout(f"Storage has written nothing for {request.timeout} s.")
        with self._lock:
            before, self._lost_at_flush = self._lost_at_flush, self.counts["lost_pages"]
            return before == self._lost_at_flush

    @contextlib.contextmanager
    def emptied(self, request: Request) -> Iterator[None]:
        """Keeps storage out of use while the block runs, and until its pages are removed.

        The removal goes on if the request is cancelled or runs out of time, since storage cannot
        be used again before it has ended.
        """
        with self._lock:
            self._invalidations += 1
            self.suspended, invalidation = True, self._invalidations
        for queued in self._remover.unfinished():
            queued.cancel()
        try:
            yield
        except Exception as error:
            log.warning("Storage is left alone until an invalidate() succeeds: %s", error)
            raise
        removal = self._remover.submit(partial(self._remove_stored, invalidation))
        if not Request(request.timeout).wait(removal):
            problem = (
                f"The stored pages have not been removed after {request.timeout} s. This cache "
                "leaves storage alone until they are."
            )
            log.warning("%s", problem)
            raise StorageError(problem)
        removal.result()

    def _remove_stored(self, invalidation: int) -> None:
        # A write that began before could land after the removal.
        wait(self._writers.unfinished())
        with self._lock:
            late_writes = list(self._late_writes)
        wait(late_writes)
        try:
            self._storage.clear(self._form)
        except Exception as error:
            problem = (
                f"The stored pages could not be removed ({error}). This cache leaves storage "
                "alone until an invalidate() succeeds."
            )
            log.warning("%s", problem)
            raise StorageError(problem) from error
        with self._lock:
            self.suspended = invalidation != self._invalidations

    def close(self) -> bool:
        """Finishes the backups. False means that the back end is stuck, and may yet use pages."""
        with contextlib.suppress(Timeout):
            if not self._stuck():
                self.flush(Request(self._timeout))
        # Readers first, since they may start writes.
        crews = (self._askers, self._readers, self._writers, self._remover)
        for crew in crews:
            for job in crew.unfinished():
                job.cancel()
        idle = [crew.close(0.1 if self._stuck() else self._timeout + 1) for crew in crews]
        if all(idle) and self._quarantined:
            # Closing the back end is the last way to end its I/O, and that may hang too.
            closer = Workers("close", 1)
            closer.submit(self._storage.close)
            idle.append(closer.close(self._timeout))
        return all(idle) and not self._quarantined

    def _start_batch(self, keys: Sequence[bytes], lease: Lease) -> Future[None]:
        """Requests for the same prefix share one read."""
        first = keys[len(lease)]
        with self._lock:
            self._fetching = {key: job for key, job in self._fetching.items() if not job.done()}
            if first not in self._fetching:
                self._fetching[first] = self._readers.submit(partial(self._read, keys))
            return self._fetching[first]

    def _read(self, keys: Sequence[bytes]) -> None:
        with Lease(self._index, keys) as lease:
            self.reserve(lease, Request(self._timeout))
            if count := len(lease.reserved):
                batch = keys[len(lease) : len(lease) + count]
                whole = self._move(batch, lease.reserved, write=False)
                good = [*whole[:count], False].index(False)
                lease.publish(good, uses=0)
                self._add("fetched_pages", good)
                self._add("unreadable_pages", count - sum(whole))
            self._call(None, self._storage.touch, self._form, keys[: len(lease)])

    def _write(self, keys: Sequence[bytes]) -> None:
        # Looked up anew, because an invalidation may have come since the write was queued.
        with Lease(self._index, keys) as lease:
            keys = keys[: len(lease)]
            # Before too, or the new pages could evict the ones that they extend.
            self._call(None, self._storage.touch, self._form, keys)
            for at in range(0, len(keys), self._batch_pages):
                batch = slice(at, at + self._batch_pages)
                self._put(keys[batch], lease.pages[batch])
            self._call(None, self._storage.touch, self._form, keys)

    def _evict_now(self, lease: Lease) -> None:
        """Under write_back, the pages that this evicts were due in storage."""
        lease.reserve(evict=False)
        lacking = lease.lacking
        lease.reserve(evict=True)
        if self._write_back:
            self._add("lost_pages", lacking - lease.lacking)

    def _start_eviction(self, pages: Ids) -> Future[None]:
        def write() -> None:
            try:
                joined = self._index.keys(pages)
                # Parents are newer than their leaves, so this is the order of a prompt.
                self._write(
                    [joined[at : at + KEY_BYTES] for at in range(0, len(joined), KEY_BYTES)][::-1]
                )
            finally:
                try:
                    self._index.evict(pages)
                except Timeout:  # of a shared index, which a release outlasts
                    self._index.release(pages)

        def end(job: Future[None]) -> None:
            if job.cancelled():
                self._index.release(pages)

        job = self._writers.submit(write)
        job.add_done_callback(end)
        return job

    def _put(self, keys: Sequence[bytes], pages: Ids) -> None:
        stored = sum(self._move(keys, pages, write=True))
        self._add("backed_up_pages", stored)
        self._add("lost_pages", len(keys) - stored)
        self._add("batches", 1)

    def _move(self, keys: Sequence[bytes], pages: Ids, *, write: bool) -> list[bool]:
        """Writes or reads held pages, and says for each whether that worked."""

        def move() -> list[bool]:
            call = self._storage.put if write else self._storage.get
            try:
                return call(self._form, keys, self._buffers(pages))
            except BuffersInUse as error:
                self._quarantine(pages, error.released, write=write)
                raise

        return self._call([False] * len(keys), move)

    def _quarantine(self, pages: Ids, released: Future[None], *, write: bool) -> None:
        """Keeps pages from other prompts until the back end says that it cannot touch them."""
        ended: Future[None] = Future()
        self._index.hold_again(pages)
        with self._lock:
            self._quarantined[ended] = len(pages)
            if write:
                self._late_writes.add(ended)

        def release(_: Future[None]) -> None:
            if released.cancelled() or released.exception():
                return  # The back end could not stop its I/O, so the pages stay held for good.
            self._index.release(pages)
            with self._lock:
                del self._quarantined[ended]
                self._late_writes.discard(ended)
            ended.set_result(None)

        released.add_done_callback(release)

    def _buffers(self, pages: Ids) -> list[Buffers]:
        return self._naming.split(self._host.buffers(pages))

    def _call(self, miss: T, method: Callable[..., T], *arguments: object) -> T:
        """Whatever goes wrong in a back end is a miss and a log line."""
        if self._left_alone():
            return miss
        self._calls_began[threading.get_ident()] = time.monotonic()
        try:
            return method(*arguments)
        except Exception as error:
            self._rest_until = time.monotonic() + _REST_SECONDS
            self._add("storage_errors", 1)
            unexpected = not isinstance(error, PdxferError)
            log.warning("Storage failed, so its pages are misses: %s", error, exc_info=unexpected)
            return miss
        finally:
            del self._calls_began[threading.get_ident()]

    def _stuck(self) -> bool:
        now = time.monotonic()
        return now - min(list(self._calls_began.values()), default=now) >= self._timeout

    def _usable(self) -> bool:
        return not (self._left_alone() or self._stuck())

    def _left_alone(self) -> bool:
        with self._lock:
            quarantined = sum(self._quarantined.values())
        return (
            self.suspended
            or time.monotonic() < self._rest_until
            or quarantined >= self._host.pages * _MOST_QUARANTINED_SHARE
        )

    def _add(self, name: str, count: int) -> None:
        with self._lock:
            self.counts[name] += count
