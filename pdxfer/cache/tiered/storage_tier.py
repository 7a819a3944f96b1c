"""Moves one section's pages between the host pool and storage, in the background and in batches."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import partial

from pdxfer._index import PrefixIndex
from pdxfer.cache.host.pages import HostPages
from pdxfer.cache.layout.planner import Ids
from pdxfer.cache.storage import BuffersInUse, PageFormat
from pdxfer.cache.tiered.back_end import BackEnd
from pdxfer.cache.tiered.events import SectionFeed
from pdxfer.cache.tiered.hashing import split_keys
from pdxfer.cache.tiered.pending import Request
from pdxfer.cache.tiered.prefix import Lease
from pdxfer.cache.tiered.stored_format import StoredFormat
from pdxfer.errors import Timeout

log = logging.getLogger(__name__)

# Queued backups may name this many pages, at 8 bytes each, or the section's pages if that is more.
_MOST_QUEUED_PAGES = 1 << 22
# So many misses are also looked for among the first release's pages, in order to tell of those.
_MOST_PROBES_FOR_RELEASED_PAGES = 1000


@dataclass
class _Read:
    """One batch on its way from storage. Requests for the same prefix share it."""

    first_key: bytes
    last_key: bytes
    job: Future[None] = field(default_factory=Future)
    users: int = 1
    """The job itself and the requests that wait. The last to go releases `held`."""
    held: list[Ids] = field(default_factory=list)


class StorageTier:
    """`count` and `exists` call the back end, so they are for its threads. The others wait."""

    def __init__(
        self,
        back_end: BackEnd,
        host: HostPages,
        index: PrefixIndex,
        naming: StoredFormat,
        *,
        feed: SectionFeed | None,
        write_back: bool,
        batch_pages: int,
        adopt: bool,
    ) -> None:
        self._back_end, self._storage = back_end, back_end.storage
        self._host, self._index, self._naming, self._feed = host, index, naming, feed
        self._write_back, self._batch_pages = write_back, batch_pages
        self._form, released = naming.format, naming.released_format
        self.removable_forms = [self._form, released] if released else [self._form]
        """What an invalidation removes. A later cache could adopt pages that this one does not."""
        # The formats that pages are read from. They are written in the first.
        self._forms = self.removable_forms if adopt else [self._form]
        self._probes_left = _MOST_PROBES_FOR_RELEASED_PAGES if released and not adopt else 0
        self._lock = threading.RLock()
        self._reads: dict[tuple[bytes, bytes], _Read] = {}
        # The held pages of each backup that has not begun, by its first and last page.
        self._queued: dict[tuple[int, int], Ids] = {}
        self._queued_pages = 0

    def count(self, keys: Sequence[bytes]) -> int:
        """How many of the leading pages storage has."""

        def count() -> int:
            found, before = 0, -1
            while found != before:
                before = found
                for form in self._forms:
                    if found < len(keys):
                        found += self._storage.count(form, keys[found:])
                if len(self._forms) == 1:
                    break
            if not found:
                self._tell_of_released_pages(keys[0])
            return found

        return self._back_end.call(0, count)

    def exists(self, keys: Sequence[bytes]) -> list[bool]:
        return self._back_end.call([False] * len(keys), lambda: self._exists(keys))

    def audit(self, most: int | None) -> None:
        """Tells the feed of pages that storage has evicted, which no back end reports itself."""
        for keys in self._feed.announced(most) if self._feed else ():
            there = self._back_end.call([True] * len(keys), lambda: self._exists(keys))  # noqa: B023
            self._tell_feed([k for k, has in zip(keys, there, strict=True) if not has], False)

    def fetch(self, lease: Lease, request: Request, on_batch: Callable[[], None]) -> bool:
        """Extends a lease from storage. Says whether the request had time for every batch.

        It reads on past a damaged page, since a back end drops only the damaged pages that it has
        read, and the next save must be able to mend all of them.
        """
        keys = lease.keys
        starts = deque(range(len(lease), len(keys), self._batch_pages))
        reads: deque[tuple[int, _Read]] = deque()
        if not starts:
            return True
        # One more than the back end runs at once, so that it is never idle. But reads that hang
        # keep their pages, so they get no more than half of the section.
        most = min(self._storage.batches_in_flight + 1, self._host.pages // (2 * self._batch_pages))
        try:
            while starts or reads:
                while starts and len(reads) < max(most, 1):
                    start = starts.popleft()
                    end = min(start + self._batch_pages, len(keys))
                    reads.append((end, self._join_read(keys[start:end])))
                end, read = reads[0]
                ended = self._back_end.wait(request, read.job)
                lease.extend(end)
                if not ended:
                    return False
                self._leave_read(reads.popleft()[1])
                if starts or reads:
                    on_batch()
        finally:
            for _, read in reversed(reads):
                self._leave_read(read)
        used = keys[: len(lease)]
        self._back_end.readers.submit(lambda: self._touch(used))
        return True

    def back_up(self, pages: Ids) -> None:
        """Queues held pages, and holds them on until they are written."""
        name = int(pages[0]), int(pages[-1])
        with self._lock:
            if name in self._queued:
                return  # These pages are held, so the backup that is waiting has the same keys.
            is_full = self._queued_pages + len(pages) > max(_MOST_QUEUED_PAGES, self._host.pages)
            if is_full or not self._back_end.usable():
                self._back_end.add("lost_pages", len(pages))
                self._back_end.warn("A backup was lost, since storage is failing or far behind.")
                return
            self._index.hold_again(pages)
            self._queued[name] = pages
            self._queued_pages += len(pages)

        def dequeue() -> None:
            with self._lock:
                self._queued_pages -= len(self._queued.pop(name))

        def write() -> None:
            dequeue()
            try:
                self._write(split_keys(self._index.keys(pages)))
            except Timeout as error:  # of a shared index
                self._back_end.add("lost_pages", len(pages))
                log.warning("A backup was lost: %s", error)
            finally:
                self._index.release(pages)

        def end(job: Future[None]) -> None:
            if job.cancelled():
                dequeue()
                self._index.release(pages)
                self._back_end.add("lost_pages", len(pages))

        self._back_end.writers.submit(write).add_done_callback(end)

    def reserve(self, lease: Lease, request: Request) -> None:
        """Finds pages for a lease, and waits for the writes that stand in the way."""
        back_end, deadline = self._back_end, time.monotonic() + request.timeout
        while not request.cancelled:
            # Read first: a write that ends after `reserve` has looked must not go unnoticed.
            writes = back_end.writers.unfinished()
            lease.reserve(evict=not self._write_back)
            if self._write_back and not back_end.usable():
                self._evict_now(lease)
            if not lease.lacking:
                return
            if self._write_back and len(oldest := self._index.oldest(lease.lacking)):
                writes = [self._start_eviction(oldest)]
            if not writes:
                return
            late = back_end.stuck() or not request.wait(*writes) or time.monotonic() > deadline
            if late and not request.cancelled:
                back_end.note_slow("has not written the pages that fill the host pool")
                # Backups that wait for stuck storage must not take the host pool with them.
                for write in back_end.writers.unfinished() if back_end.stuck() else ():
                    write.cancel()
                self._evict_now(lease)
                return

    def _join_read(self, keys: Sequence[bytes]) -> _Read:
        with self._lock:
            read = self._reads.get((keys[0], keys[-1]))
            if read and not read.job.done():
                read.users += 1
                return read
            new = _Read(keys[0], keys[-1], users=2)
            new.job = self._back_end.readers.submit(lambda: self._read(keys, new))
            self._reads[keys[0], keys[-1]] = new
        new.job.add_done_callback(lambda _: self._leave_read(new))
        return new

    def _leave_read(self, read: _Read) -> None:
        with self._lock:
            read.users -= 1
            if read.users == 1:
                read.job.cancel()  # It has ended already, or else nobody waits for it any more.
                return
            if read.users:
                return
            del read.job  # Its callback names the read, and such a cycle would keep the pools.
            if self._reads.get((read.first_key, read.last_key)) is read:
                del self._reads[read.first_key, read.last_key]
        for pages in read.held:
            self._index.release(pages)

    def _read(self, keys: Sequence[bytes], read: _Read) -> None:
        found = self._index.match_each(b"".join(keys))
        read.held.append(found[found >= 0])
        absent = [key for key, page in zip(keys, found.tolist(), strict=True) if page < 0]
        with Lease(self._index, absent) as lease:
            self.reserve(lease, Request(self._back_end.timeout))
            if count := len(lease.reserved):
                whole = self._get(absent[len(lease) : len(lease) + count], lease.reserved)
                good = [*whole, False].index(False)
                lease.publish(good, uses=0)
                self._back_end.add("fetched_pages", good)
                self._back_end.add("unreadable_pages", count - sum(whole))
            self._index.hold_again(lease.pages)
            read.held.append(lease.pages)

    def _get(self, keys: Sequence[bytes], pages: Ids) -> list[bool]:
        whole = [False] * len(keys)
        for form in self._forms:
            if due := [at for at, good in enumerate(whole) if not good]:
                # After a failure the back end may still write these pages, so none is tried again.
                if (got := self._move(form, [keys[at] for at in due], pages[due], False)) is None:
                    return whole
                for at, good in zip(due, got, strict=False):
                    whole[at] = good
        for outcome in (True, False):
            self._tell_feed([k for k, w in zip(keys, whole, strict=True) if w == outcome], outcome)
        return whole

    def _write(self, keys: Sequence[bytes]) -> None:
        # Looked up anew, because an invalidation may have come since the write was queued.
        with Lease(self._index, keys) as lease:
            keys = keys[: len(lease)]
            # Before too, or the new pages could evict the ones that they extend.
            self._touch(keys)
            puts: deque[Future[None]] = deque()
            try:
                for at in range(0, len(keys), self._batch_pages):
                    if len(puts) > self._storage.batches_in_flight:
                        puts.popleft().result()
                    batch = slice(at, at + self._batch_pages)
                    put = partial(self._put, keys[batch], lease.pages[batch])
                    puts.append(self._back_end.putters.submit(put))
            finally:
                wait(puts)  # The lease must outlast them.
            for last in puts:
                last.result()
            self._touch(keys)

    def _put(self, keys: Sequence[bytes], pages: Ids) -> None:
        outcomes = self._move(self._form, keys, pages, True) or []
        stored = [key for key, good in zip(keys, outcomes, strict=False) if good]
        self._tell_feed(stored, True)
        self._back_end.add("backed_up_pages", len(stored))
        self._back_end.add("lost_pages", len(keys) - len(stored))
        self._back_end.add("batches", 1)

    def _move(
        self, form: PageFormat, keys: Sequence[bytes], pages: Ids, write: bool
    ) -> list[bool] | None:
        """Writes or reads held pages. Says for each whether that worked, or None for no answer."""

        def move() -> list[bool] | None:
            call = self._storage.put if write else self._storage.get
            try:
                return call(form, keys, self._naming.split(self._host.buffers(pages)))
            except BuffersInUse as error:
                share = len(pages) / self._host.pages
                self._back_end.quarantine(self._index, pages, share, error.released, write=write)
                raise

        return self._back_end.call(None, move)

    def _evict_now(self, lease: Lease) -> None:
        """Under write_back, the pages that this evicts were due in storage."""
        lease.reserve(evict=False)
        lacking = lease.lacking
        lease.reserve(evict=True)
        if self._write_back:
            self._back_end.add("lost_pages", lacking - lease.lacking)

    def _start_eviction(self, pages: Ids) -> Future[None]:
        def write() -> None:
            try:
                # Leaves are evicted before their parents, so this is the order of a prompt.
                self._write(split_keys(self._index.keys(pages))[::-1])
            finally:
                try:
                    self._index.evict(pages)
                except Timeout:  # of a shared index, which a release outlasts
                    self._index.release(pages)

        def end(job: Future[None]) -> None:
            if job.cancelled():
                self._index.release(pages)

        job = self._back_end.writers.submit(write)
        job.add_done_callback(end)
        return job

    def _exists(self, keys: Sequence[bytes]) -> list[bool]:
        by_form = [self._storage.exists(form, keys) for form in self._forms]
        return [any(answers) for answers in zip(*by_form, strict=True)]

    def _touch(self, keys: Sequence[bytes]) -> None:
        self._back_end.call(None, lambda: self._storage.touch(self._form, keys))

    def _tell_feed(self, keys: Sequence[bytes], are_stored: bool) -> None:
        if self._feed:
            self._feed.note_storage(keys, are_stored)

    def _tell_of_released_pages(self, key: bytes) -> None:
        if self._probes_left > 0 and (released := self._naming.released_format):
            self._probes_left -= 1
            if self._storage.count(released, [key]):
                self._probes_left = 0
                log.warning(
                    "Storage has pages of %s that do not record the model's settings, as those of "
                    "the first release do not, so they are misses. If the settings have not "
                    "changed since, use them with TieredCache(..., adopt=True).",
                    released.model,
                )
