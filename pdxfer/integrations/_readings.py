"""The `stats()` of roles and caches as metrics, for Prometheus, vLLM and SGLang."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from pdxfer.cache.tiered import TieredCache
from pdxfer.errors import InvalidState
from pdxfer.transport.role import Role, name_of
from pdxfer.transport.stats import TransferStats, Waits

Source = Role | TieredCache


class Family(NamedTuple):
    kind: str
    labels: tuple[str, ...]
    help: str


class Reading(NamedTuple):
    family: str
    labels: tuple[str, ...]
    value: int | Waits


Change = tuple[str, tuple[str, ...], float]
"""A family, its labels' values, and a counter's rise, a gauge's new level or one wait."""

_BY_OUTCOME = ("role", "outcome", "lane")
FAMILIES = {
    "requests": Family("counter", _BY_OUTCOME, "Transfers that ended."),
    "bytes": Family("counter", _BY_OUTCOME, "Bytes moved by the transfers that ended."),
    "grant_wait_seconds": Family("histogram", ("role",), "From the offer to decode's grant."),
    "last_layer_wait_seconds": Family("histogram", ("role",), "From the last layer to the end."),
    "requests_in_flight": Family("gauge", ("role",), "Transfers that have not ended."),
    "free_blocks": Family("gauge", ("role",), "Blocks that the pool could allocate."),
    "quarantined_blocks": Family("gauge", ("role",), "Blocks that a failed writer may touch."),
    "cache_hit_tokens": Family("counter", ("tier",), "Tokens loaded from the cache."),
    "cache_missed_tokens": Family("counter", (), "Tokens that the cache did not have."),
    "cache_lookups": Family("counter", ("result",), "Lookups that found a prefix, or nothing."),
    "cache_saved_tokens": Family("counter", (), "Tokens copied to the host pool."),
    "cache_pages": Family("gauge", ("state",), "Pages of the host pool."),
    "cache_page_events": Family("counter", ("event",), "Pages evicted, stored, fetched or lost."),
    "cache_storage_errors": Family("counter", (), "Storage calls that failed."),
}


def readings(source: Source) -> Iterator[Reading]:
    return _of_role(source) if isinstance(source, Role) else _of_cache(source)


class ChangeTracker:
    """The engines keep their own Prometheus metrics, which take changes and not totals."""

    def __init__(self, rank: int, without: Collection[str]) -> None:
        """`rank` becomes the last label of every change. The families in `without` are left out."""
        self._rank, self._without = str(rank), without
        self._reported: dict[tuple[str, tuple[str, ...]], int] = {}

    def changes_of(self, source: Source) -> Iterator[Change]:
        """The counters and gauges that have changed since the last call."""
        for family, labels, value in readings(source):
            before = self._reported.get((family, labels))
            if family not in self._without and isinstance(value, int) and value != before:
                self._reported[family, labels] = value
                is_counter = FAMILIES[family].kind == "counter"
                yield family, (*labels, self._rank), value - (before or 0) if is_counter else value

    def waits_of(self, role: str, stats: TransferStats) -> Iterator[Change]:
        """What one request adds to the histograms."""
        yield "grant_wait_seconds", (role, self._rank), stats.grant_wait
        yield "last_layer_wait_seconds", (role, self._rank), stats.last_layer_wait


def apply_change(metric: Any, kind: str, value: float) -> None:
    """`metric` is one of prometheus_client's, with its labels given."""
    method = {"counter": "inc", "gauge": "set", "histogram": "observe"}[kind]
    getattr(metric, method)(value)


def _of_role(source: Role) -> Iterator[Reading]:
    stats, role = source.stats(), name_of(source)
    for family, outcomes in (("requests", stats["requests"]), ("bytes", stats["bytes"])):
        for outcome, lanes in outcomes.items():
            for lane, count in lanes.items():
                yield Reading(family, (role, outcome, lane), count)
    yield Reading("grant_wait_seconds", (role,), stats["grant_wait"])
    yield Reading("last_layer_wait_seconds", (role,), stats["last_layer_wait"])
    yield Reading("requests_in_flight", (role,), stats["requests_in_flight"])
    yield Reading("free_blocks", (role,), stats["free_blocks"])
    yield Reading("quarantined_blocks", (role,), stats["quarantined_blocks"])


def _of_cache(cache: TieredCache) -> Iterator[Reading]:
    try:
        stats = cache.stats()
    except InvalidState:  # a closed cache must not fail the whole scrape
        return
    for tier in ("host", "storage"):
        yield Reading("cache_hit_tokens", (tier,), stats[f"{tier}_hit_tokens"])
    for name in ("missed_tokens", "saved_tokens", "storage_errors"):
        yield Reading(f"cache_{name}", (), stats[name])
    yield Reading("cache_lookups", ("hit",), stats["lookups"] - stats["missed_lookups"])
    yield Reading("cache_lookups", ("miss",), stats["missed_lookups"])
    for state in ("free", "cached", "held"):
        yield Reading("cache_pages", (state,), stats[f"{state}_pages"])
    for event in ("evicted", "backed_up", "lost", "fetched", "unreadable"):
        yield Reading("cache_page_events", (event,), stats[f"{event}_pages"])
