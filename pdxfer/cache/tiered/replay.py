"""Runs a trace of requests through the cache's index, to show what a pool would hit."""

import hashlib
import heapq
import json
from collections.abc import Sequence
from pathlib import Path

from pdxfer.cache.tiered.held_pages import HeldPages, private_index
from pdxfer.errors import InvalidArgument

Trace = Sequence[Sequence[bytes]]
"""The keys of each request's pages."""


def read_trace(path: Path) -> Trace:
    """Reads Mooncake's format: a JSON object on each line, whose `hash_ids` name its pages."""
    keys: dict[tuple[bytes, int], bytes] = {}
    trace = []
    try:
        with path.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                if not line.strip():
                    continue
                # As in the cache, a key stands for all the pages before it too.
                key, request = b"", []
                for page in _hash_ids(line, f"Line {number} of {path}"):
                    if (key, page) not in keys:
                        keys[key, page] = hashlib.sha256(b"%b %d" % (key, page)).digest()
                    request.append(key := keys[key, page])
                trace.append(request)
    except OSError as error:
        raise InvalidArgument(f"The trace {path} cannot be read: {error.strerror}.") from error
    if not keys:
        raise InvalidArgument(f"The trace {path} has no pages.")
    return trace


def index_hits(trace: Trace, pages: int, *, learns: bool) -> int:
    """The pages hit if each request loads and then saves, with the calls that the cache makes."""
    index, hits = private_index(pages), 0
    for keys in trace:
        with HeldPages(index, keys) as held:
            hits += len(held)
            if learns:
                index.learn(held.pages, True)
            held.reserve(evict=True)
            held.publish(len(held.reserved), uses=1)
            if learns:
                index.learn(held.pages, False)
    return hits


def most_hits(trace: Trace, pages: int) -> int:
    """The pages hit by a cache that knows the future, and drops what is needed last."""
    next_use: dict[bytes, int] = {}
    next_uses = []
    for number, keys in reversed(list(enumerate(trace))):
        next_uses.append([next_use.get(key) for key in keys])
        next_use.update(dict.fromkeys(keys, number))
    cached: dict[bytes, int] = {}
    latest_first: list[tuple[int, int, bytes]] = []
    hits = 0
    for keys, uses in zip(trace, reversed(next_uses), strict=True):
        # A page is needed no later than those that extend it, so what is cached is a prefix.
        for depth, (key, use) in enumerate(zip(keys, uses, strict=True)):
            hits += cached.pop(key, None) is not None
            if use is not None:
                cached[key] = use
                heapq.heappush(latest_first, (-use, -depth, key))
        while len(cached) > pages:
            negated_use, _, key = heapq.heappop(latest_first)
            if cached.get(key) == -negated_use:
                del cached[key]
    return hits


def _hash_ids(line: bytes, where: str) -> list[int]:
    try:
        ids = json.loads(line)["hash_ids"]
    except (ValueError, KeyError, TypeError, RecursionError):
        ids = None
    if not isinstance(ids, list) or not all(type(page) is int for page in ids):
        raise InvalidArgument(
            f"{where} is {line.strip()!r:.80}, and must be JSON with a list of integers, hash_ids."
        )
    return ids
