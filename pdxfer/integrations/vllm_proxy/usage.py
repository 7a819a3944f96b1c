"""Gives decode's reply the count of cached tokens that one server would have reported.

Decode counts every token that it received as cached. What was really reused is what prefill found
in its caches. Decode cannot be told that, because it is called before prefill has answered.
"""

import json
from collections.abc import AsyncIterable, AsyncIterator
from typing import Any, NamedTuple

from pdxfer.integrations.vllm_proxy.servers import params_in

# The completions, the responses and the messages API each have their own names for the two counts.
_DETAILS = ("prompt_tokens_details", "input_tokens_details")
_CACHED = ("cached_tokens", "cache_read_input_tokens")
_WRITTEN = ("created_cache_tokens", "cache_write_tokens", "cache_creation_input_tokens")


class CacheUse(NamedTuple):
    """The prompt's tokens that prefill found cached, and those that it cached, if it says."""

    cached: int
    written: int | None


def cache_use_in(reply: object) -> CacheUse | None:
    """From prefill's reply. Its `usage` has the counts only if the server was asked for details."""
    counts = _counts_in(_member(reply, "usage"))
    cached = _first_number(counts, _CACHED)
    if cached is None:
        cached = _first_number(params_in(reply), ("remote_prefill_cached_tokens",))
    return None if cached is None else CacheUse(cached, _first_number(counts, _WRITTEN))


async def corrected(body: AsyncIterable[bytes], use: CacheUse) -> AsyncIterator[bytes]:
    """Takes a JSON reply, which is one line, or a stream of events, which has JSON on its lines."""
    unfinished: list[bytes] = []
    async for data in body:
        lines, newline, rest = data.rpartition(b"\n")
        if newline:
            yield _corrected_lines(b"".join([*unfinished, lines, newline]), use)
            unfinished.clear()
        unfinished.append(rest)
    if last := b"".join(unfinished):
        yield _corrected_lines(last, use)


def _corrected_lines(text: bytes, use: CacheUse) -> bytes:
    if b'"cache' not in text:  # as in nearly every event of a stream
        return text
    return b"\n".join(_corrected_line(line, use) for line in text.split(b"\n"))


def _corrected_line(line: bytes, use: CacheUse) -> bytes:
    prefix = b"data: " if line.startswith(b"data: ") else b""
    try:
        event = json.loads(line.removeprefix(prefix))
    except (ValueError, RecursionError):
        return line
    holder = _member(event, "response") or _member(event, "message") or event
    counts = _counts_in(_member(holder, "usage"))
    if _first_number(counts, _CACHED) is None:
        return line
    _correct(counts, use)
    return prefix + json.dumps(event, separators=(",", ":")).encode()


def _correct(counts: dict[str, Any], use: CacheUse) -> None:
    cached_before, written_before = (_first_number(counts, n) or 0 for n in (_CACHED, _WRITTEN))
    cached, written = use.cached, written_before if use.written is None else use.written
    if turns := counts.get("cached_tokens_per_turn"):  # only the first turn came from prefill
        turns[0] = cached
        cached = sum(turns)
    if "input_tokens" in counts:  # the messages API leaves both counts out of this one
        total = counts["input_tokens"] + cached_before + written_before
        counts["input_tokens"] = max(total - cached - written, 0)
    for names, value in ((_CACHED, cached), (_WRITTEN, written)):
        counts.update({name: value for name in names if counts.get(name) is not None})


def _counts_in(usage: dict[str, Any]) -> dict[str, Any]:
    """The object that has the counts: the usage's details, or in the messages API the usage."""
    return next(filter(None, (_member(usage, name) for name in _DETAILS)), usage)


def _member(value: object, name: str) -> dict[str, Any]:
    member = value.get(name) if isinstance(value, dict) else None
    return member if isinstance(member, dict) else {}


def _first_number(counts: dict[str, Any], names: tuple[str, ...]) -> int | None:
    return next((counts[name] for name in names if isinstance(counts.get(name), int)), None)
