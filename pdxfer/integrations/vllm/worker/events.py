"""Turns the cache's events, which name pages, into vLLM's, which name blocks by vLLM's hashes."""

import copy
from collections.abc import Iterable, Iterator

from vllm.distributed.kv_events import MEDIUM_CPU, MEDIUM_STORAGE, BlockRemoved, BlockStored

from pdxfer.cache.tiered import CacheEvent

_MEDIA = {"host": MEDIUM_CPU, "storage": MEDIUM_STORAGE}
# These have an entry for each block, or are None. 0.32 lacks the last.
_FIELDS_BY_BLOCK = ("block_hashes", "extra_keys", "lookahead_token_ids")


class BlockEvents:
    """A block is in a tier while the page with its last token is."""

    def __init__(self, page_tokens: int, full_tables: set[str]) -> None:
        self._page_tokens, self._full_tables = page_tokens, full_tables
        # By tier and page key, what to publish when that page leaves.
        self._removals: dict[str, dict[bytes, BlockRemoved]] = {tier: {} for tier in _MEDIA}

    def translate(self, events: Iterable[CacheEvent]) -> Iterator[BlockStored | BlockRemoved]:
        for event in events:
            if self._full_tables.isdisjoint(event.tables):
                continue  # Windows and states have pages of their own, under the same keys.
            removals = self._removals[event.tier]
            if event.kind == "cleared":
                # AllBlocksCleared would also take back what vLLM has cached since its reset.
                yield from removals.values()
                removals.clear()
            elif event.kind == "removed":
                if event.key in removals:
                    yield removals.pop(event.key)
            elif event.key not in removals and (stored := self._blocks_of(event)):
                removals[event.key] = BlockRemoved(
                    stored.block_hashes, stored.medium, stored.group_idx
                )
                yield stored

    def _blocks_of(self, event: CacheEvent) -> BlockStored | None:
        """The part of the prompt's event, which is the label, that one whole page covers."""
        prompt = event.label
        is_whole = len(event.token_ids) == self._page_tokens
        if not isinstance(prompt, BlockStored) or not is_whole:
            return None
        size = prompt.block_size
        first = event.start // size
        end = min((event.start + self._page_tokens) // size, len(prompt.block_hashes))
        if first >= end:
            return None
        part = copy.copy(prompt)
        part.parent_block_hash = prompt.block_hashes[first - 1] if first else None
        part.token_ids = prompt.token_ids[first * size : end * size]
        part.medium = _MEDIA[event.tier]
        for field in _FIELDS_BY_BLOCK:
            if values := getattr(prompt, field, None):
                setattr(part, field, values[first:end])
        return part
