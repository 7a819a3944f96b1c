"""A whole cache's events: those of each section, and the evictions that storage keeps quiet."""

import time
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial

from pdxfer.cache.tiered.back_end import BackEnd
from pdxfer.cache.tiered.events import CacheEvent
from pdxfer.cache.tiered.request import Request
from pdxfer.cache.tiered.section import Section

# While events are taken, this many stored pages of each section are looked for each second.
_AUDITED_PAGES = 1024


class Feed:
    """No back end reports what it evicts, so an audit looks for the pages that were announced."""

    def __init__(self, sections: Sequence[Section], back_end: BackEnd | None) -> None:
        self._feeds = [section.feed for section in sections if section.feed]
        self._tiers = [section.storage for section in sections if section.storage]
        self._back_end = back_end
        self._audit: Future[None] | None = None
        self._next_audit = 0.0

    def take(self) -> list[CacheEvent]:
        """Never waits for storage: what an audit finds comes with a later call."""
        now, is_auditing = time.monotonic(), self._audit and not self._audit.done()
        if self._back_end and now >= self._next_audit and not is_auditing:
            self._next_audit = now + 1
            self._audit = self._back_end.searchers.submit(partial(self._look, _AUDITED_PAGES))
        return [event for feed in self._feeds for event in feed.take()]

    def audit_all(self, request: Request) -> None:
        """Looks for every announced page, and waits for that as long as the request may."""
        if (back_end := self._back_end) and back_end.usable():
            back_end.wait(request, back_end.searchers.submit(partial(self._look, None)))

    def forget(self, generation: int) -> None:
        """Reports every page as gone, and no longer announces those of earlier generations."""
        for feed in self._feeds:
            feed.forget(generation)

    def _look(self, most: int | None) -> None:
        for tier in self._tiers:
            tier.audit(most)
