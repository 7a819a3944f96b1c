"""What a save, a lookup and a load do, as the cache's threads run them."""

import contextlib
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np

from pdxfer.cache.host.ranks import Group, smallest_and_largest
from pdxfer.cache.layout.planner import Ids
from pdxfer.cache.tiered.back_end import BackEnd
from pdxfer.cache.tiered.caller_blocks import CallerBlocks
from pdxfer.cache.tiered.feed import Feed
from pdxfer.cache.tiered.hashing import Prompt
from pdxfer.cache.tiered.held_pages import HeldPages
from pdxfer.cache.tiered.request import Request
from pdxfer.cache.tiered.search import Hit, Search
from pdxfer.cache.tiered.section import Section

log = logging.getLogger(__name__)

# For each policy, which use of a page sends it to storage: its first, its second, or none.
WRITE_POLICIES = {"write_through": 1, "write_through_selective": 2, "write_back": None}
# Each try ends at a page that was evicted or damaged, and the next looks for a shorter prefix.
_MOST_FETCH_TRIES = 4

_COUNTS = (
    *("host_hit_tokens", "storage_hit_tokens", "missed_tokens", "saved_tokens"),
    *("lookups", "missed_lookups", "lookup_tokens", "lookup_host_tokens", "lookup_storage_tokens"),
)
_STORAGE_COUNTS = (
    *("backed_up_pages", "lost_pages", "fetched_pages", "unreadable_pages"),
    *("storage_errors", "storage_timeouts"),
)


@dataclass
class Query:
    """What one call looks for, and the host pages that it holds meanwhile."""

    prompt: Prompt
    limit: int
    """The longest hit that is of use."""
    request: Request
    page_holds: contextlib.ExitStack
    accepts: Callable[[int], bool] = lambda end: True
    """Says whether a hit of this length is of use. A load may lack the blocks for its window."""


@dataclass
class Destination:
    """Where a load writes, and how it tells of its progress."""

    blocks: CallerBlocks
    cached_tokens: int
    """The blocks have this many leading tokens: the caller's, and then those copied early."""
    by_layer: bool
    report: Callable[[int | None, int], None]
    """Is given a layer that has landed, or None when the hit is settled, and the hit."""


class Controller:
    """Every method blocks, takes checked arguments, and counts in tokens."""

    def __init__(
        self,
        sections: Sequence[Section],
        back_end: BackEnd | None,
        feed: Feed | None,
        *,
        write_policy: str,
        learns: bool,
        batch_pages: int,
        threshold: int,
        group: Group,
    ) -> None:
        self.sections, self.back_end, self.feed = sections, back_end, feed
        self._policy, self._batch_pages, self._group = write_policy, batch_pages, group
        self._learns = learns
        self._threshold = max(threshold, 1)
        self._page_tokens = sections[0].kind.layout.page_tokens
        self.has_tails = sections[-1].kind.rule == "mark"
        """Whether the model has windows or states, so that a hit may end inside a page."""
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()
        self._has_warned_of_placeholders = False

    def usable_tokens(self, tokens: int) -> int:
        """The longest hit that a prompt of this length can have."""
        return tokens if self.has_tails else tokens - tokens % self._page_tokens

    def save(self, query: Query, ends: Sequence[int], blocks: CallerBlocks) -> int:
        """Keeps the full pages up to the query's limit, and all other pages of each of `ends`."""
        self._dismiss_dead()
        first, size = self.sections[0], self._page_tokens
        reach = query.limit  # how far the full pages go, once they are saved
        if first.kind.rule == "full":
            end = reach if reach in ends else reach - reach % size
            reach = min(len(self._save_pages(first, query, end, blocks)) * size, end)
        if not self.has_tails:
            return reach
        # A window or a state is of no use beyond the full pages, nor without the other kinds.
        for end in ends:
            # A shorter prefix that ends inside a page needs a full page of its own, its tail.
            needs_tail = end % size and end != query.limit
            if (end - end % size if needs_tail else end) > reach:
                continue
            for section in self.sections:
                if section.kind.rule == "full" and not needs_tail:
                    continue
                if len(section.kind.pages(end)) > section.host.pages:
                    break
                held = self._save_pages(section, query, end, blocks)
                if len(held) < len(held.keys):
                    break
        return self._longest(query, query.limit, in_storage=False)

    def lookup(self, query: Query, fetch: bool) -> Hit:
        """With `fetch`, what is in storage is read, and counts only if it arrives whole."""
        in_host = self._hold_longest(query, query.limit)[0]
        if fetch:
            tokens = self._fetch(query, in_host)
        else:
            tokens = self._ask_storage(query, query.limit, in_host)

        def shorter(limit: int) -> int:
            found = self._longest(query, limit, in_storage=False)
            return found if fetch else self._ask_storage(query, limit, found)

        tokens = self._agree(query, tokens, shorter)
        hit = Hit(tokens, max(tokens - in_host, 0))
        self._add(
            lookups=1,
            missed_lookups=not tokens,
            lookup_tokens=query.prompt.tokens,
            lookup_host_tokens=hit.tokens - hit.storage_tokens,
            lookup_storage_tokens=hit.storage_tokens,
        )
        return hit

    def prefetch(self, query: Query) -> int:
        return self._fetch(query, self._hold_longest(query, query.limit)[0])

    def load(self, query: Query, to: Destination, use_storage: bool) -> int:
        request, cached = query.request, to.cached_tokens
        query.accepts = lambda end: self._has_blocks(to.blocks, end, cached)
        if self._group is not None:  # the other ranks wait for this one, and not for ever
            request.deadline = min(request.deadline, time.monotonic() + request.timeout)
        hit, holds = self._hold_longest(query, query.limit)
        if use_storage and self._fetch(query, hit, to) > hit:
            hit, holds = self._hold_longest(query, query.limit)

        def shorter(limit: int) -> int:
            nonlocal holds
            found, holds = self._hold_longest(query, limit)
            return found

        hit = self._agree(query, 0 if request.cancelled else hit, shorter)
        pages = [
            held.pages[: len(section.kind.pages(hit))]
            for section, held in zip(self.sections, holds, strict=True)
        ]
        self._copy_out(request, to, hit, pages)
        uses = [one.index.use(some) for one, some in zip(self.sections, pages, strict=True)]
        for section, some in zip(self.sections, pages, strict=True):
            self._learn(section, some, is_load=True)
        self._count_hit(uses, hit, query.limit, cached)
        if self._policy == "write_through_selective":
            for section, some, earlier_uses in zip(self.sections, pages, uses, strict=True):
                self._back_up(section, some, earlier_uses)
        return hit

    def flush(self, request: Request) -> bool:
        """Waits for the backups that are queued. False means that some were lost."""
        complete = not self.back_end or self.back_end.flush(request)
        if self.feed:
            self.feed.audit_all(request)
        return complete

    def invalidate(self, remove_stored: bool) -> Future[None] | None:
        """Empties the host pool. Returns the removal of the stored pages, if one has begun."""
        # A removal that failed is still owed, whatever the new weights are called.
        if self.back_end and (remove_stored or self.back_end.suspended):
            tiers = [section.storage for section in self.sections if section.storage]
            forms = [form for tier in tiers for form in tier.removable_forms]
            return self.back_end.remove(forms, self.clear_host)
        self.clear_host()
        return None

    def clear_host(self) -> None:
        for section in self.sections:
            section.index.clear()

    def stats(self) -> dict[str, int]:
        self._dismiss_dead()
        pages: Counter[str] = Counter()
        for section in self.sections:
            if section.kind.rule != "mark":
                free, cached, in_use, evicted = section.index.counts()
                pages.update(
                    host_pages=section.host.pages,
                    free_pages=free,
                    cached_pages=cached,
                    held_pages=in_use,
                    evicted_pages=evicted,
                    host_bytes=section.host.pages * section.host.page_bytes,
                    cached_bytes=cached * section.host.page_bytes,
                )
        stored = self.back_end.counts if self.back_end else Counter()
        return {
            **{name: self._counts[name] for name in _COUNTS},
            **pages,
            **{name: stored[name] for name in _STORAGE_COUNTS},
        }

    def _hold(self, section: Section, query: Query, end: int) -> HeldPages:
        keys = section.kind.keys(query.prompt, end)
        if section.feed:
            section.feed.describe(query.prompt, end, keys)
        return query.page_holds.enter_context(HeldPages(section.index, keys))

    def _save_pages(
        self, section: Section, query: Query, end: int, blocks: CallerBlocks
    ) -> HeldPages:
        """Copies the pages of one kind that a prefix needs and the host pool lacks."""
        kind, held = section.kind, self._hold(section, query, end)
        known, uses, numbers = len(held), section.index.use(held.pages), kind.pages(end)
        if section.storage:
            section.storage.reserve(held, query.request)
        else:
            held.reserve(evict=True)
        while count := min(len(held.reserved), self._batch_pages):
            pages, batch = held.reserved[:count], numbers[len(held) : len(held) + count]
            for at in {0, count - 1} if kind.rule in ("full", "window") else ():
                # The rest of a partly filled page would take another prompt's KV to storage.
                if len(kind.tokens_in(batch[at], end)) < self._page_tokens:
                    section.host.zero(int(pages[at]))
            with query.request.copying():
                section.host.copy_in(pages, blocks.rows(kind, end, batch), blocks.after)
            held.publish(count, uses=1)
        self._learn(section, held.pages, is_load=False)
        self._back_up(section, held.pages, np.pad(uses, (0, len(held) - known)))
        if section is self.sections[0] and len(held) > known:
            last = kind.tokens_in(numbers[len(held) - 1], end)
            first = 0 if kind.rule == "state" else kind.tokens_in(numbers[known], end).start
            self._add(saved_tokens=last.stop - first)
        return held

    def _longest(self, query: Query, limit: int, in_storage: bool) -> int:
        hits = Search(self.sections, query.prompt, in_storage).hits(limit)
        return next(filter(query.accepts, hits), 0)

    def _hold_longest(self, query: Query, limit: int) -> tuple[int, list[HeldPages]]:
        """The longest hit in the host pool, and its held pages in each section."""
        if not self.has_tails:
            held = self._hold(self.sections[0], query, limit)
            return len(held) * self._page_tokens, [held]
        while True:
            end = self._longest(query, limit, in_storage=False)
            holds = [self._hold(section, query, end) for section in self.sections]
            if all(len(held) == len(held.keys) for held in holds):
                return end, holds
            limit = end - 1  # A page was evicted between the search and the hold.

    def _ask_storage(self, query: Query, limit: int, in_host: int) -> int:
        """The longest hit of both tiers, if storage answers in time and adds enough."""
        if not (back_end := self.back_end) or limit - in_host < self._threshold:
            return in_host
        with back_end.permission_to_wait() as may_wait:
            if not may_wait:
                return in_host
            asked = back_end.searchers.submit(lambda: self._longest(query, limit, in_storage=True))
            if not back_end.wait(query.request, asked):
                asked.cancel()
                return in_host
        return asked.result() if asked.result() - in_host >= self._threshold else in_host

    def _fetch(self, query: Query, in_host: int, to: Destination | None = None) -> int:
        """Reads as long a prefix as there is time for, holds it, and returns its tokens."""
        limit = query.limit
        for _ in range(_MOST_FETCH_TRIES if self.has_tails else 1):
            end = self._ask_storage(query, limit, in_host)
            if end == in_host or not self.back_end:
                break
            self._dismiss_dead()
            with self.back_end.permission_to_wait() as may_wait:
                in_time = may_wait and all(
                    self._fetch_pages(section, query, end, to) for section in self.sections
                )
            in_host, limit = self._hold_longest(query, end)[0], end - 1
            if in_host == end or not in_time:
                break
        return in_host

    def _fetch_pages(
        self, section: Section, query: Query, end: int, to: Destination | None
    ) -> bool:
        held = self._hold(section, query, end)

        def copy_early() -> None:
            # With tails or a group, a page that has arrived may yet prove to be no part of the hit.
            if to and not (to.by_layer or self.has_tails or self._group is not None):
                self._copy_early(query.request, to, held)

        return not section.storage or section.storage.fetch(held, query.request, copy_early)

    def _copy_early(self, request: Request, to: Destination, held: HeldPages) -> None:
        """Copies what has arrived to the device, while storage reads the next batches."""
        section, size = self.sections[0], self._page_tokens
        for first in range(to.cached_tokens // size, len(held), self._batch_pages):
            batch = range(first, min(first + self._batch_pages, len(held)))
            rows = to.blocks.rows(section.kind, batch.stop * size, batch, to.cached_tokens)
            with request.copying():
                hold = to.blocks.hold_for_writing(batch.stop * size, to.cached_tokens)
                request.holds.callback(hold.lift)
                section.host.copy_out(held.pages[first : batch.stop], rows, None, to.blocks.after)
            to.cached_tokens = batch.stop * size
        request.note_progress()

    def _copy_out(self, request: Request, to: Destination, hit: int, pages: list[Ids]) -> None:
        # The caller's own state is newer than that of a hit which adds nothing, so it must stay.
        copies = [
            (one.host, some, to.blocks.rows(one.kind, hit, one.kind.pages(hit), to.cached_tokens))
            for one, some in zip(self.sections, pages, strict=True)
            if hit > to.cached_tokens and len(some)
        ]
        with request.copying():
            if copies:
                request.holds.callback(to.blocks.hold_for_writing(hit, to.cached_tokens).lift)
                to.blocks.note_loaded_states(hit)
        to.report(None, hit)
        # One copy is faster, but a cancellation would have to wait for all of a long one.
        is_long = hit - to.cached_tokens > self._batch_pages * self._page_tokens
        steps = self.sections[0].kind.layout.layers if to.by_layer or is_long else [None]
        for layer in steps:
            with request.copying():
                for host, some, rows in copies:
                    host.copy_out(some, rows, layer, to.blocks.after)
                if layer == steps[-1]:
                    request.holds.close()
            to.report(layer, hit)

    def _agree(self, query: Query, hit: int, shorter: Callable[[int], int]) -> int:
        """The longest hit that every rank can serve. `shorter` gives this rank's, up to a limit."""
        if self._group is None:
            return hit
        # The ranks compare a key, to be sure that they mean one prompt. It is not the key at the
        # query's limit, which depends on a rank's own blocks and so may differ between stages.
        asked = self.usable_tokens(query.prompt.tokens)
        subject = int.from_bytes(query.prompt.key_at(asked)[:7], "little")
        while True:
            # Another rank may spend its whole time-out on storage before it answers.
            timeout = 2 * query.request.timeout
            least, most = smallest_and_largest(hit, self._group, timeout, subject)
            # A rank that has a longer prefix need not have the window or state of a shorter one.
            if least in (0, most) or not self.has_tails:
                return least
            hit = shorter(least)

    def _has_blocks(self, blocks: CallerBlocks, end: int, cached: int) -> bool:
        fits = blocks.can_take(end, cached)
        if not fits and not self._has_warned_of_placeholders:
            self._has_warned_of_placeholders = True
            log.warning(
                "A load passed over a hit of %d tokens, because it was given no blocks for the "
                "window or state there. Call lookup() first, and allocate for its result.",
                end,
            )
        return fits

    def _learn(self, section: Section, pages: Ids, *, is_load: bool) -> None:
        """Tells the eviction policy of a use. Marks are plentiful, and simply age out."""
        if self._learns and section.kind.rule != "mark":
            section.index.learn(pages, is_load)

    def _back_up(self, section: Section, pages: Ids, earlier_uses: Ids) -> None:
        due_at = WRITE_POLICIES[self._policy]
        # A mark is evicted long after its state, which nobody else could find in storage till then.
        if section.kind.rule == "mark" and due_at is None:
            due_at = 1
        if section.storage and due_at and len(due := np.flatnonzero(earlier_uses + 1 >= due_at)):
            # From the first page on, since storage may have evicted what it once had.
            section.storage.back_up(pages[: due[-1] + 1])

    def _count_hit(self, earlier_uses: list[Ids], hit: int, asked: int, cached: int) -> None:
        """Counts a load's tokens by tier. A page with no earlier use has come from storage."""
        size, loaded, from_storage = self._page_tokens, max(hit - cached, 0), 0
        for section, uses in zip(self.sections, earlier_uses, strict=True):
            starts = np.flatnonzero(uses == 0) * size
            if section.kind.rule == "full":
                tokens = np.minimum(starts + size, hit) - np.maximum(starts, cached)
                from_storage = int(tokens[tokens > 0].sum())
            elif len(starts):  # Without that window or state there would have been no hit.
                from_storage = loaded
        self._add(
            host_hit_tokens=loaded - from_storage,
            storage_hit_tokens=from_storage,
            missed_tokens=max(asked - max(hit, cached), 0),
        )

    def _dismiss_dead(self) -> None:
        for section in self.sections:
            section.host.dismiss_dead()

    def _add(self, **counts: int) -> None:
        with self._lock:
            self._counts.update({name: int(count) for name, count in counts.items()})
