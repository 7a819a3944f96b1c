"""Finds the longest prefix of a prompt that every kind of page can serve."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pdxfer.cache.tiered.hashing import Prompt
from pdxfer.cache.tiered.section import Section

# A search goes back from the prompt's end by this many pages at a time, and stops at its first hit.
_PAGES_IN_STEP = 256


class Hit(NamedTuple):
    """The leading tokens of a prompt that a cache has."""

    tokens: int
    storage_tokens: int
    """How many of them the host pool alone could not have served."""


class Search:
    """One look at the host pool, and perhaps storage. It holds no page, so its answer may age.

    With `in_storage` it calls the back end, and must run on one of the back end's threads.
    """

    def __init__(self, sections: Sequence[Section], prompt: Prompt, in_storage: bool) -> None:
        self._prompt, self._in_storage = prompt, in_storage
        self._full = next((one for one in sections if one.kind.rule == "full"), None)
        self._marks = next((one for one in sections if one.kind.rule == "mark"), None)
        # States come first, since they are the fewest and so rule out the most.
        self._sections = sorted(sections, key=lambda one: one.kind.rule != "state")
        self._known: dict[str, dict[bytes, bool]] = {one.kind.name: {} for one in sections}

    def hits(self, limit: int) -> Iterator[int]:
        """Every length up to `limit` that can be served, the longest first."""
        size = self._prompt.page_tokens
        pages = self._whole_pages(limit // size)
        if not self._marks:
            yield from range(pages * size, 0, -size)
            return
        for last in range(pages, -1, -_PAGES_IN_STEP):
            step = range(last, max(last - _PAGES_IN_STEP, -1), -1)
            marked = self._there(self._marks, [self._prompt.key_at(page * size) for page in step])
            ends: list[int] = []
            for page, has_tails in zip(step, marked, strict=True):
                if has_tails:
                    ends += range(min((page + 1) * size - 1, limit), page * size, -1)
                ends += [page * size] if page else []
                if has_tails or page == step[-1]:
                    yield from self._servable(ends)
                    ends = []

    def _whole_pages(self, most: int) -> int:
        """How many of the leading full pages are there."""
        if not (full := self._full):
            return most
        keys = self._prompt.keys[: min(most, full.host.pages)]
        count = [*full.in_host(keys), False].index(False)
        if self._in_storage and full.storage and count < len(keys):
            count += full.storage.count(keys[count:])
        return count

    def _servable(self, ends: list[int]) -> Iterator[int]:
        # The outer pages of each prefix rule out nearly all, in one question for each section.
        for section in self._sections:
            ends = [end for end in ends if len(section.kind.pages(end)) <= section.host.pages]
            if section is self._full:
                ends = self._with_page(section, ends, -1, tails_only=True)
            elif section is not self._marks:
                ends = self._with_page(section, self._with_page(section, ends, -1), 0)
        windows = [section for section in self._sections if section.kind.rule == "window"]
        for end in ends:
            if all(all(self._there(one, one.kind.keys(self._prompt, end))) for one in windows):
                yield end

    def _with_page(
        self, section: Section, ends: list[int], place: int, tails_only: bool = False
    ) -> list[int]:
        """The prefixes that have their first (0) or last (-1) page of a kind, or need none."""
        kind, prompt = section.kind, self._prompt
        keys = {
            end: kind.key(prompt, pages[place], end)
            for end in ends
            if (pages := kind.pages(end)) and (end % prompt.page_tokens or not tails_only)
        }
        there = dict(zip(keys, self._there(section, list(keys.values())), strict=True))
        return [end for end in ends if there.get(end, True)]

    def _there(self, section: Section, keys: list[bytes]) -> list[bool]:
        known = self._known[section.kind.name]
        if new := list(itertools.filterfalse(known.__contains__, keys)):
            known.update(zip(new, section.in_host(new), strict=True))
            absent = [key for key in new if not known[key]]
            if absent and self._in_storage and section.storage:
                known.update(zip(absent, section.storage.exists(absent), strict=True))
        return [known[key] for key in keys]
