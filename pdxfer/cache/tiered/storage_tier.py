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
from pdxfer.cache.tiered.held_pages import HeldPages
from pdxfer.cache.tiered.request import Request
from pdxfer.cache.tiered.stored_format import StoredFormat
from pdxfer.errors import Timeout

log = logging.getLogger(__name__)

# Queued backups may name this many pages, at 8 bytes each, or the section's pages if that is more.
_MOST_QUEUED_PAGES = 1 << 22
# This many misses are also looked for among pdxfer 0.1's pages, so that the log can name `adopt`.
_MOST_PROBES_FOR_ADOPTABLE_PAGES = 1000


@dataclass
class _Read:
    """One batch on its way from storage. Requests for the same prefix share it."""

    first_key: bytes
    last_key: bytes
    job: Future[None] = field(default_factory=Future)
    users: int = 1
    """The job itself and the requests that wait. The last to go releases `pages`."""
    pages: list[Ids] = field(default_factory=list)


class StorageTier:
    """One section's way to storage. Thread-safe.

    `count`, `exists` and `audit` call storage themselves, so only the back end's threads may run
    them. The other methods hand their work to those threads.
    """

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
        self._form, older = naming.format, naming.format_without_settings
        self.removable_forms = [self._form, older] if older else [self._form]
        """What an invalidation removes. A later cache could adopt pages that this one does not."""
        # The formats that pages are read from. They are written in the first.
        self._forms = self.removable_forms if adopt else [self._form]
        self._probes_left = _MOST_PROBES_FOR_ADOPTABLE_PAGES if older and not adopt else 0
        self._lock = threading.RLock()
        self._reads: dict[tuple[bytes, bytes], _Read] = {}
        # The held pages of each backup that has not begun, by its first and last page.
        self._queued: dict[tuple[int, int], Ids] = {}
        self._queued_pages = 0

    def count(self, keys: Sequence[bytes]) -> int:
        """How many of the leading pages storage has."""

        def count() -> int:
            # A prefix may go on in another format, and then again in the first.
            found, before = 0, -1
            while found != before:
                before = found
                for form in self._forms:
                    if found < len(keys):
                        found += self._storage.count(form, keys[found:])
                if len(self._forms) == 1:
                    break
            if not found:
                self._log_adoptable_pages(keys[0])
            return found

        return self._back_end.call(0, count)

    def exists(self, keys: Sequence[bytes]) -> list[bool]:
        return self._back_end.call([False] * len(keys), lambda: self._exists(keys))

    def audit(self, most: int | None) -> None:
        """Tells the feed of pages that storage has evicted, which no back end reports itself."""
        for keys in self._feed.announced(most) if self._feed else ():
            there = self._back_end.call([True] * len(keys), lambda: self._exists(keys))  # noqa: B023
            self._tell_feed([k for k, has in zip(keys, there, strict=True) if not has], False)

    def fetch(self, held: HeldPages, request: Request, on_batch: Callable[[], None]) -> bool:
        """Extends held pages with those that storage has. Says whether there was time for all.

        It reads on past a damaged page, since a back end drops only the damaged pages that it has
        read, and the next save must be able to mend all of them.
        """
        keys = held.keys
        starts = deque(range(len(held), len(keys), self._batch_pages))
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
                held.extend(end)
                if not ended:
                    return False
                self._leave_read(reads.popleft()[1])
                if starts or reads:
                    on_batch()
        finally:
            for _, read in reversed(reads):
                self._leave_read(read)
        used = keys[: len(held)]
        self._back_end.readers.submit(lambda: self._touch(used))
        return True

    def back_up(self, pages: Ids) -> None:
        """Queues held pages, and holds them on until they are written."""
        ends = int(pages[0]), int(pages[-1])
        with self._lock:
            if ends in self._queued:
                return  # These pages are held, so the backup that is waiting has the same keys.
            is_full = self._queued_pages + len(pages) > max(_MOST_QUEUED_PAGES, self._host.pages)
            if is_full or not self._back_end.usable():
                self._back_end.add("lost_pages", len(pages))
                self._back_end.warn("A backup was lost, since storage is failing or far behind.")
                return
            self._index.hold_again(pages)
            self._queued[ends] = pages
            self._queued_pages += len(pages)

        def dequeue() -> None:
            with self._lock:
                self._queued_pages -= len(self._queued.pop(ends))

        def write() -> None:
            dequeue()
            try:
                self._write(split_keys(self._index.keys(pages)))
            except Timeout as error:  # Another process keeps a shared index locked.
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

    def reserve(self, held: HeldPages, request: Request) -> None:
        """Reserves the lacking pages, and waits for the writes that stand in the way."""
        back_end, deadline = self._back_end, time.monotonic() + request.timeout
        while not request.cancelled:
            # Read first: a write that ends after `reserve` has looked must not go unnoticed.
            writes = back_end.writers.unfinished()
            held.reserve(evict=not self._write_back)
            if self._write_back and not back_end.usable():
                self._evict_now(held)
            if not held.lacking:
                return
            if self._write_back and len(due := self._index.next_to_evict(held.lacking)):
                writes = [self._start_eviction(due)]
            if not writes:
                return
            late = back_end.stuck() or not request.wait(*writes) or time.monotonic() > deadline
            if late and not request.cancelled:
                back_end.note_slow("has not written the pages that fill the host pool")
                # Backups that wait for stuck storage must not take the host pool with them.
                for write in back_end.writers.unfinished() if back_end.stuck() else ():
                    write.cancel()
                self._evict_now(held)
                return

    def _join_read(self, keys: Sequence[bytes]) -> _Read:
        """Starts to read a batch, unless that is under way. The caller must `_leave_read` later."""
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
        for pages in read.pages:
            self._index.release(pages)

    def _read(self, keys: Sequence[bytes], read: _Read) -> None:
        found = self._index.match_each(b"".join(keys))
        read.pages.append(found[found >= 0])
        absent = [key for key, page in zip(keys, found.tolist(), strict=True) if page < 0]
        with HeldPages(self._index, absent) as held:
            self.reserve(held, Request(self._back_end.timeout))
            if count := len(held.reserved):
                whole = self._get(absent[len(held) : len(held) + count], held.reserved)
                good = [*whole, False].index(False)
                held.publish(good, uses=0)
                self._back_end.add("fetched_pages", good)
                self._back_end.add("unreadable_pages", count - sum(whole))
            self._index.hold_again(held.pages)
            read.pages.append(held.pages)

    def _get(self, keys: Sequence[bytes], pages: Ids) -> list[bool]:
        whole = [False] * len(keys)
        for form in self._forms:
            if due := [at for at, good in enumerate(whole) if not good]:
                # After a failure the back end may still write these pages, so none is tried again.
                got = self._move(form, [keys[at] for at in due], pages[due], write=False)
                if got is None:
                    return whole
                for at, good in zip(due, got, strict=False):
                    whole[at] = good
        for outcome in (True, False):
            self._tell_feed([k for k, w in zip(keys, whole, strict=True) if w == outcome], outcome)
        return whole

    def _write(self, keys: Sequence[bytes]) -> None:
        # Looked up anew, because an invalidation may have come since the write was queued.
        with HeldPages(self._index, keys) as held:
            keys = keys[: len(held)]
            # The prompt counts as used before the writes too, or its new pages could evict its old.
            self._touch(keys)
            puts: deque[Future[None]] = deque()
            try:
                for at in range(0, len(keys), self._batch_pages):
                    if len(puts) > self._storage.batches_in_flight:
                        puts.popleft().result()
                    batch = slice(at, at + self._batch_pages)
                    put = partial(self._put, keys[batch], held.pages[batch])
                    puts.append(self._back_end.batch_writers.submit(put))
            finally:
                wait(puts)  # The pages must stay held until every put has ended.
            for last in puts:
                last.result()
            self._touch(keys)

    def _put(self, keys: Sequence[bytes], pages: Ids) -> None:
        outcomes = self._move(self._form, keys, pages, write=True) or []
        stored = [key for key, good in zip(keys, outcomes, strict=False) if good]
        self._tell_feed(stored, True)
        self._back_end.add("backed_up_pages", len(stored))
        self._back_end.add("lost_pages", len(keys) - len(stored))
        self._back_end.add("batches", 1)

    def _move(
        self, form: PageFormat, keys: Sequence[bytes], pages: Ids, *, write: bool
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

    def _evict_now(self, held: HeldPages) -> None:
        """Evicts without waiting for storage. Under write_back, those pages count as lost."""
        held.reserve(evict=False)
        lacking = held.lacking
        held.reserve(evict=True)
        if self._write_back:
            self._back_end.add("lost_pages", lacking - held.lacking)

    def _start_eviction(self, pages: Ids) -> Future[None]:
        """Under write_back, writes held pages to storage and then evicts them."""

        def write() -> None:
            try:
                # Leaves are evicted before their parents, so this is the order of a prompt.
                self._write(split_keys(self._index.keys(pages))[::-1])
            finally:
                try:
                    self._index.evict(pages)
                except Timeout:  # A shared index is locked, and only a release can be put off.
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

    def _log_adoptable_pages(self, key: bytes) -> None:
        if self._probes_left > 0 and (older := self._naming.format_without_settings):
            self._probes_left -= 1
            if self._storage.count(older, [key]):
                self._probes_left = 0
                log.warning(
                    "Storage has pages of %s that do not record the model's settings, as those of "
                    "pdxfer 0.1 do not, so they are misses. If the settings have not changed "
                    "since, use them with TieredCache(..., adopt=True).",
                    older.model,
                )
