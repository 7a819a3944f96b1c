"""A role's statistics in SGLang's /metrics, which adds up the files of all its processes."""

import functools
from typing import Any

from pdxfer.integrations._readings import FAMILIES, readings
from pdxfer.transport.role import Role
from pdxfer.transport.stats import WAIT_BOUNDS, TransferStats


class Meter:
    def __init__(self, role: Role, name: str, rank: int) -> None:
        self._role, self._name, self._rank = role, name, str(rank)
        self._reported: dict[tuple[str, tuple[str, ...]], int] = {}
        self.update()

    def update(self) -> None:
        for family, labels, value in readings(self._role):
            before = self._reported.get((family, labels))
            # SGLang allocates the pages, so the pool's own count of free ones says nothing.
            if family != "free_blocks" and isinstance(value, int) and value != before:
                self._reported[family, labels] = value
                metric = _metric(family).labels(*labels, self._rank)
                if FAMILIES[family].kind == "counter":
                    metric.inc(value - (before or 0))
                else:
                    metric.set(value)

    def observe(self, stats: TransferStats) -> None:
        """Histograms take single waits, not a role's totals."""
        labels = self._name, self._rank
        _metric("grant_wait_seconds").labels(*labels).observe(stats.grant_wait)
        _metric("last_layer_wait_seconds").labels(*labels).observe(stats.last_layer_wait)


@functools.cache
def _metric(name: str) -> Any:
    # It must not be imported before SGLang has set the folder for those files.
    import prometheus_client

    family = FAMILIES[name]
    arguments = f"sglang:pdxfer_{name}", family.help, [*family.labels, "rank"]
    if family.kind == "histogram":
        return prometheus_client.Histogram(*arguments, buckets=WAIT_BOUNDS)
    if family.kind == "gauge":
        return prometheus_client.Gauge(*arguments, multiprocess_mode="mostrecent")
    return prometheus_client.Counter(*arguments)
