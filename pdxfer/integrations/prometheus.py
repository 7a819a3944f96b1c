"""The `stats()` of roles and caches as Prometheus metrics. docs/observability.md lists them."""

from collections.abc import Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

from pdxfer.cache.tiered import TieredCache
from pdxfer.errors import InvalidArgument, InvalidState, Unsupported
from pdxfer.prefill.role import Prefill
from pdxfer.transport.role import Role
from pdxfer.transport.stats import Waits

try:
    from prometheus_client import REGISTRY, CollectorRegistry, Metric
    from prometheus_client.registry import Collector
    from prometheus_client.utils import floatToGoString
except ImportError as error:
    raise Unsupported("Metrics need prometheus-client: pip install 'pdxfer[metrics]'.") from error

__all__ = ["register"]

Source = Role | TieredCache
_COLLECTORS = WeakKeyDictionary[CollectorRegistry, "_Collector"]()


class Family(NamedTuple):
    kind: str
    labels: tuple[str, ...]
    help: str


class Reading(NamedTuple):
    family: str
    labels: tuple[str, ...]
    value: int | Waits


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
    "cache_missed_tokens": Family("counter", (), "Tokens that a load did not find."),
    "cache_saved_tokens": Family("counter", (), "Tokens copied to the host pool."),
    "cache_pages": Family("gauge", ("state",), "Pages of the host pool."),
    "cache_page_events": Family("counter", ("event",), "Pages evicted, stored, fetched or lost."),
    "cache_storage_errors": Family("counter", (), "Storage calls that failed."),
}


def register(*sources: Source, registry: CollectorRegistry = REGISTRY, **labels: str) -> None:
    """Exports roles and caches for as long as they exist. They are read only at a scrape.

    `labels` go on each of their samples, and tell two sources of one kind apart. Of two with
    the same labels, the later replaces the earlier.
    """
    if registry not in _COLLECTORS:
        registry.register(_COLLECTORS.setdefault(registry, _Collector()))
    known, labels = _COLLECTORS[registry].sources, {k: str(v) for k, v in labels.items()}
    for source in sources:
        if not isinstance(source, Role | TieredCache):
            raise InvalidArgument(f"register() takes roles and caches, not {source!r:.80}.")
        for other, its_labels in list(known.items()):
            if type(other) is type(source) and its_labels == labels:
                del known[other]  # as after a restart: one series cannot have two sources
        known[source] = labels


def role_name(role: Role) -> str:
    return "prefill" if isinstance(role, Prefill) else "decode"


def readings(source: Source) -> Iterator[Reading]:
    return _of_role(source) if isinstance(source, Role) else _of_cache(source)


def _of_role(source: Role) -> Iterator[Reading]:
    stats, role = source.stats(), role_name(source)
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
    for state in ("free", "cached", "held"):
        yield Reading("cache_pages", (state,), stats[f"{state}_pages"])
    for event in ("evicted", "backed_up", "lost", "fetched", "unreadable"):
        yield Reading("cache_page_events", (event,), stats[f"{event}_pages"])


class _Collector(Collector):
    """One for each registry, since a family may appear only once in a scrape."""

    def __init__(self) -> None:
        self.sources = WeakKeyDictionary[Source, dict[str, str]]()

    def collect(self) -> list[Metric]:
        metrics: dict[str, Metric] = {}
        for source, constant in list(self.sources.items()):
            for key, values, value in readings(source):
                family, name = FAMILIES[key], f"pdxfer_{key}"
                metric = metrics.setdefault(key, Metric(name, family.help, family.kind))
                labels = constant | dict(zip(family.labels, values, strict=True))
                if isinstance(value, int):
                    suffix = "_total" if family.kind == "counter" else ""
                    metric.add_sample(name + suffix, labels, value)
                    continue
                for bound, count in value["buckets"].items():
                    limit = floatToGoString(bound)  # type: ignore[no-untyped-call]
                    metric.add_sample(f"{name}_bucket", labels | {"le": limit}, count)
                metric.add_sample(f"{name}_count", labels, value["count"])
                metric.add_sample(f"{name}_sum", labels, value["seconds"])
        return list(metrics.values())
