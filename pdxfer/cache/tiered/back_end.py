"""A cache's storage back end, behind threads of its own, so that its failures are only misses.

A request waits for those threads with a deadline and may give up. They keep their pages held until
the back end can no longer touch them.
"""

import contextlib
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, TypeVar

from pdxfer._index import PrefixIndex
from pdxfer.cache.layout.planner import Ids
from pdxfer.cache.storage import PageFormat, Storage
from pdxfer.cache.tiered.request import Request
from pdxfer.cache.workers import Workers
from pdxfer.errors import PdxferError, StorageError, Timeout

log = logging.getLogger(__name__)
T = TypeVar("T")

MOST_WAITING_CALLS = 448
"""More calls than this do without storage, so that threads are left for hits in the host pool."""

# After an error the back end is left alone for this long, so that a backlog fails at once.
_REST_SECONDS = 1.0
# A back end that still uses this share of a section for failed batches is given no more.
_MOST_QUARANTINED_SHARE = 0.25
_SECONDS_BETWEEN_WARNINGS = 10.0


class BackEnd:
    """Only the threads of this object call the storage."""

    def __init__(self, storage: Storage, timeout: float) -> None:
        self.storage, self.timeout = storage, timeout
        self.searchers = Workers("search", 4)
        """They ask storage which pages it has."""
        self.readers = Workers("prefetch", storage.batches_in_flight)
        self.writers = Workers("backup", storage.batches_in_flight)
        """Each has one backup, and hands that to `batch_writers` batch by batch."""
        self.batch_writers = Workers("put", storage.batches_in_flight)
        self._remover = Workers("remove", 1)
        self._waiting_calls = threading.BoundedSemaphore(MOST_WAITING_CALLS)
        self._lock = threading.Lock()
        # The share of its section in each failed batch that the back end may still touch. The
        # future ends when those pages have been released.
        self._quarantined: dict[Future[None], float] = {}
        self._late_writes: set[Future[None]] = set()
        self._invalidations = 0
        self._calls_began: dict[int, float] = {}
        self._rest_until = self._quiet_until = 0.0
        self._lost_at_flush = 0
        self.suspended = False
        """Whether storage is out of use because it may still have pages that were invalidated."""
        self.counts: Counter[str] = Counter()

    def call(self, miss: T, work: Callable[[], T]) -> T:
        """Whatever goes wrong in a back end is a miss and a log line."""
        if self._left_alone():
            return miss
        self._calls_began[threading.get_ident()] = time.monotonic()
        try:
            return work()
        except Exception as error:
            self._rest_until = time.monotonic() + _REST_SECONDS
            self.add("storage_errors", 1)
            unexpected = not isinstance(error, PdxferError)
            log.warning("Storage failed, so its pages are misses: %s", error, exc_info=unexpected)
            return miss
        finally:
            del self._calls_began[threading.get_ident()]

    @contextlib.contextmanager
    def permission_to_wait(self) -> Iterator[bool]:
        """Says whether a request may wait for storage now."""
        if self._left_alone():
            yield False
        elif self.stuck():
            self.note_slow(f"has not ended a call in {self.timeout:g} s")
            yield False
        elif not self._waiting_calls.acquire(blocking=False):
            self.note_slow(f"has {MOST_WAITING_CALLS} calls waiting for it")
            yield False
        else:
            try:
                yield True
            finally:
                self._waiting_calls.release()

    def wait(self, request: Request, *jobs: Future[Any]) -> bool:
        """As `request.wait`, and a time-out is counted and logged."""
        ended = request.wait(*jobs)
        if not ended and request.timed_out:
            self.note_slow(f"has not answered in {request.timeout:g} s")
        return ended

    def note_slow(self, how: str) -> None:
        """Counts a call that had to do without storage."""
        self.add("storage_timeouts", 1)
        self.add("storage_errors", 1)
        self.warn(f"Storage {how}, so calls go on without it.")

    def warn(self, message: str) -> None:
        """Logs a warning, unless another came in the last few seconds."""
        if (now := time.monotonic()) >= self._quiet_until:
            self._quiet_until = now + _SECONDS_BETWEEN_WARNINGS
            log.warning("%s", message)

    def flush(self, request: Request) -> bool:
        """Whether every page that was due since the last flush reached storage."""
        writes = self.writers.unfinished()
        while writes := [write for write in writes if not write.done()]:
            batches = self.counts["batches"]
            request.note_progress()
            if not request.wait(*writes) and (
                request.cancelled or self.counts["batches"] == batches
            ):
                raise Timeout(f"Storage has written nothing for {request.timeout} s.")
        with self._lock:
            before, self._lost_at_flush = self._lost_at_flush, self.counts["lost_pages"]
            return before == self._lost_at_flush

    def remove(self, forms: Sequence[PageFormat], clear_host: Callable[[], None]) -> Future[None]:
        """Keeps storage out of use while `clear_host` runs, and until the pages are removed.

        Nothing stops the removal, since storage cannot be used again before it has ended.
        """
        with self._lock:
            self._invalidations += 1
            self.suspended, invalidation = True, self._invalidations
        try:
            clear_host()
        except Exception as error:
            log.warning("Storage is left alone until an invalidate() succeeds: %s", error)
            raise
        return self._remover.submit(partial(self._remove_stored, forms, invalidation))

    def quarantine(
        self, index: PrefixIndex, pages: Ids, share: float, released: Future[None], *, write: bool
    ) -> None:
        """Keeps pages from other prompts until the back end says that it cannot touch them."""
        ended: Future[None] = Future()
        index.hold_again(pages)
        with self._lock:
            self._quarantined[ended] = share
            if write:
                self._late_writes.add(ended)

        def release(_: Future[None]) -> None:
            if released.cancelled() or released.exception():
                return  # The back end could not stop its I/O, so the pages stay held for good.
            index.release(pages)
            with self._lock:
                del self._quarantined[ended]
                self._late_writes.discard(ended)
            ended.set_result(None)

        released.add_done_callback(release)

    def close(self) -> bool:
        """Finishes the backups. False means that the back end is stuck, and may yet use pages."""
        with contextlib.suppress(Timeout):
            if not self.stuck():
                self.flush(Request(self.timeout))
        # Readers first, since they may start writes. A removal that is owed is not dropped.
        for workers in (self.searchers, self.readers, self.writers):
            for job in workers.unfinished():
                job.cancel()
        in_order = self.searchers, self.readers, self.writers, self.batch_writers, self._remover
        idle = [workers.close(0.1 if self.stuck() else self.timeout + 1) for workers in in_order]
        if all(idle) and self._quarantined:
            # Closing the back end is the last way to end its I/O, and that may hang too.
            closer = Workers("close", 1)
            closer.submit(self.storage.close)
            idle.append(closer.close(self.timeout))
        return all(idle) and not self._quarantined

    def stuck(self) -> bool:
        """Whether some call of the storage has been running for longer than the time-out."""
        now = time.monotonic()
        return now - min(list(self._calls_began.values()), default=now) >= self.timeout

    def usable(self) -> bool:
        return not (self._left_alone() or self.stuck())

    def add(self, name: str, count: int) -> None:
        with self._lock:
            self.counts[name] += count

    def _remove_stored(self, forms: Sequence[PageFormat], invalidation: int) -> None:
        # A write that began before could land after the removal.
        wait(self.writers.unfinished())
        with self._lock:
            late_writes = list(self._late_writes)
        wait(late_writes)
        try:
            for form in forms:
                self.storage.clear(form)
        except Exception as error:
            problem = (
                f"The stored pages could not be removed ({error}). This cache leaves storage "
                "alone until an invalidate() succeeds."
            )
            log.warning("%s", problem)
            raise StorageError(problem) from error
        with self._lock:
            self.suspended = invalidation != self._invalidations

    def _left_alone(self) -> bool:
        """Whether storage gets no calls for now, and every page counts as a miss."""
        with self._lock:
            quarantined = sum(self._quarantined.values())
        return (
            self.suspended
            or time.monotonic() < self._rest_until
            or quarantined >= _MOST_QUARANTINED_SHARE
        )
