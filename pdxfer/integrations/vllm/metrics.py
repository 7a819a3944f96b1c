"""Carries the workers' statistics to vLLM's log and its /metrics."""

import time
from collections import Counter
from typing import Any, TypeVar

import prometheus_client
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from pdxfer.integrations._readings import (
    FAMILIES,
    Change,
    ChangeTracker,
    Family,
    Source,
    apply_change,
)
from pdxfer.integrations.vllm.outcomes import USUAL_FAILURES
from pdxfer.transport.stats import WAIT_BOUNDS, TransferStats

S = TypeVar("S", bound=Source)

ALL_RANKS = "all"
"""The `rank` label of what the scheduler counts."""

_FAMILIES = FAMILIES | {
    "recomputed_tokens": Family("counter", ("outcome",), "Prompt tokens of failed transfers."),
}
# Only the scheduler sees the requests that never reach a worker, and it allocates the blocks.
_FROM_THE_SCHEDULER = ("requests", "free_blocks")
_READ_EVERY_SECONDS = 1.0


class Meter:
    """One rank's changes since vLLM last asked, which it does at every step."""

    def __init__(self, rank: int) -> None:
        self.is_due = True
        """Makes the next `take` read the sources, which it otherwise does once a second."""
        self._rank = str(rank)
        self._sources: list[Source] = []
        self._changes: list[Change] = []
        self._tracker = ChangeTracker(rank, without=_FROM_THE_SCHEDULER)
        self._read_at = 0.0

    def watch(self, source: S) -> S:
        self._sources.append(source)
        return source

    def observe(self, role: str, stats: TransferStats) -> None:
        self._changes += self._tracker.waits_of(role, stats)

    def count_miss(self, tokens: int) -> None:
        """The cache counts only what a load misses, and vLLM loads only what a lookup has found."""
        self._changes.append(("cache_missed_tokens", (self._rank,), tokens))

    def take(self) -> "Stats | None":
        if not self.is_due and time.monotonic() < self._read_at + _READ_EVERY_SECONDS:
            return None
        self.is_due, self._read_at = False, time.monotonic()
        changes, self._changes = self._changes, []
        for source in self._sources:
            changes += self._tracker.changes_of(source)
        return Stats({"changes": changes}) if changes else None


class Stats(KVConnectorStats):
    """Changes on their way from a worker or the scheduler to vLLM's HTTP process."""

    data: dict[str, list[Change]]

    def reset(self) -> None:
        self.data = {}

    def is_empty(self) -> bool:
        return not self.data.get("changes")

    def aggregate(self, other: "Stats") -> "Stats":
        self.data.setdefault("changes", []).extend(other.data.get("changes", ()))
        return self

    def reduce(self) -> dict[str, int]:
        """The counters for vLLM's periodic log line, summed over the ranks."""
        totals = Counter[str]()
        for name, labels, value in self.data.get("changes", ()):
            if _FAMILIES[name].kind == "counter" and value:
                totals[".".join((name, *labels[:-1]))] += int(value)
        return dict(totals)


class PromMetrics(KVConnectorPromMetrics):
    """The `vllm:pdxfer_*` metrics, in vLLM's HTTP process."""

    def __init__(
        self, config: Any, kinds: dict[type, Any], labels: list[str], engines: dict[int, list[Any]]
    ) -> None:
        super().__init__(config, kinds, labels, engines)
        makers: dict[str, tuple[type, dict[str, Any]]] = {
            "counter": (prometheus_client.Counter, {}),
            "gauge": (prometheus_client.Gauge, {"multiprocess_mode": "mostrecent"}),
            "histogram": (prometheus_client.Histogram, {"buckets": list(WAIT_BOUNDS[:-1])}),
        }
        self._metrics = {}
        for name, family in _FAMILIES.items():
            kind, options = makers[family.kind]
            self._metrics[name] = kinds[kind](
                name=f"vllm:pdxfer_{name}",
                documentation=family.help,
                labelnames=[*labels, *family.labels, "rank"],
                **options,
            )
        for engine in engines.values():
            for outcome in USUAL_FAILURES:
                self._metrics["recomputed_tokens"].labels(*engine, outcome, ALL_RANKS)
                for role in ("prefill", "decode"):
                    self._metrics["requests"].labels(*engine, role, outcome, "none", ALL_RANKS)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for name, labels, value in transfer_stats_data.get("changes", ()):
            metric = self._metrics[name].labels(*self.per_engine_labelvalues[engine_idx], *labels)
            apply_change(metric, _FAMILIES[name].kind, value)
