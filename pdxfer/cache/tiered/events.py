"""Events for routers: the pages of one section that enter and leave the tiers."""

import contextlib
import itertools
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from pdxfer._index import PrefixIndex
from pdxfer.cache.tiered.hashing import Prompt
from pdxfer.cache.tiered.kinds import PageKind
from pdxfer.errors import Timeout

Change = Literal["stored", "removed", "cleared"]
Tier = Literal["host", "storage"]

# The feed follows this many stored pages of a kind, and reports the oldest beyond that as removed.
_MOST_ANNOUNCED = 1 << 18
_AUDIT_BATCH = 256


class CacheEvent(NamedTuple):
    """A page has entered or left a tier, or with "cleared" all pages of those `tables` have left.

    A page is named by `tables` and `key` together. The last three fields are set for a page that
    is "stored", if a call on this cache has named it: in a shared pool, others store pages too.
    """

    kind: Change
    tier: Tier
    key: bytes
    tables: tuple[str, ...]
    start: int = 0
    """The position in its prompt of the first of `token_ids`."""
    token_ids: Sequence[int] = ()
    label: object = None
    """What that call was given as `label`."""


class _Origin(NamedTuple):
    prompt: Prompt
    page: int
    end: int


class SectionFeed:
    """One section's events. Its memory is bounded, whether or not anybody takes them."""

    def __init__(self, kind: PageKind, index: PrefixIndex, pages: int) -> None:
        self._kind, self._index, self._tables = kind, index, tuple(kind.layout.tables)
        self._lock = threading.Lock()
        self._most_origins = 2 * pages + 1024
        self._origins: OrderedDict[bytes, _Origin] = OrderedDict()
        self._generation = 0
        self._journal_position = 0
        self._cleared: dict[Tier, None] = {}
        # The pages that storage is thought to have, the longest unchecked first.
        self._in_storage: OrderedDict[bytes, None] = OrderedDict()
        # What has changed there since the last `take`, by key. None stands for a removal.
        self._storage_changes: dict[bytes, CacheEvent | None] = {}

    def describe(self, prompt: Prompt, end: int, keys: Sequence[bytes]) -> None:
        """Remembers whose pages these are. Called before they can enter a tier."""
        with self._lock:
            for page, key in zip(self._kind.pages(end), keys, strict=True):
                known = self._origins.pop(key, None)
                keeps_label = (
                    known and prompt.label is None and known.prompt.generation == prompt.generation
                )
                origin = _Origin(prompt, page, end)
                self._origins[key] = known if known and keeps_label else origin
            while len(self._origins) > self._most_origins:
                self._origins.popitem(last=False)

    def note_storage(self, keys: Sequence[bytes], are_stored: bool) -> None:
        with self._lock:
            for key in keys:
                if not are_stored:
                    self._note_removed(key)
                elif key not in self._in_storage and (event := self._stored("storage", key)):
                    self._in_storage[key] = None
                    # A removal that is waiting here cancels out: the reader still has the page.
                    if self._storage_changes.pop(key, event):
                        self._storage_changes[key] = event
            while len(self._in_storage) > _MOST_ANNOUNCED:
                self._note_removed(next(iter(self._in_storage)))

    def announced(self, most: int | None) -> Iterator[list[bytes]]:
        """Batches of the stored pages that were checked longest ago. They now count as checked."""
        with self._lock:
            keys = list(itertools.islice(self._in_storage, most))
            for key in keys:
                self._in_storage.move_to_end(key)
        return (keys[at : at + _AUDIT_BATCH] for at in range(0, len(keys), _AUDIT_BATCH))

    def forget(self, generation: int) -> None:
        """Reports both tiers as cleared, since no page of an earlier generation is a hit."""
        with self._lock:
            self._generation = max(generation, self._generation)
            self._cleared = {"host": None, "storage": None}
            self._in_storage.clear()
            self._storage_changes.clear()

    def take(self) -> list[CacheEvent]:
        with self._lock:
            events = [CacheEvent("cleared", tier, b"", self._tables) for tier in self._cleared]
            self._cleared = {}
            with contextlib.suppress(Timeout):  # The changes of a shared index wait in its journal.
                events += self._host_events()
            changes, self._storage_changes = self._storage_changes, {}
        removed = CacheEvent("removed", "storage", b"", self._tables)
        return events + [event or removed._replace(key=key) for key, event in changes.items()]

    def _host_events(self) -> list[CacheEvent]:
        self._journal_position, changes = self._index.changes(self._journal_position)
        events = []
        for change, run in itertools.groupby(changes, lambda entry: entry[0]):
            if change == "stored":
                # A reader wants parents first, and a fresh start lists pages in no order.
                stored = filter(None, (self._stored("host", key) for _, key in run))
                events += sorted(stored, key=lambda event: event.start)
            else:
                keys = [key for _, key in run] if change == "removed" else [b""]
                events += [CacheEvent(change, "host", key, self._tables) for key in keys]
        return events

    def _stored(self, tier: Tier, key: bytes) -> CacheEvent | None:
        """None for a page of a call from before a reset, which no prompt can hit any more."""
        event = CacheEvent("stored", tier, key, self._tables)
        if not (origin := self._origins.get(key)):
            return event
        if origin.prompt.generation < self._generation:
            return None
        tokens = self._kind.tokens_in(origin.page, origin.end)
        token_ids = origin.prompt.token_ids(tokens.start, tokens.stop)
        return event._replace(start=tokens.start, token_ids=token_ids, label=origin.prompt.label)

    def _note_removed(self, key: bytes) -> None:
        if key in self._in_storage:
            del self._in_storage[key]
            # If the reader has not heard of the page yet, it need hear nothing.
            if not self._storage_changes.pop(key, None):
                self._storage_changes[key] = None
