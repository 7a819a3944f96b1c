"""A role's statistics in SGLang's /metrics, which adds up the files of all its processes."""

import functools
from typing import Any

from pdxfer.integrations._readings import FAMILIES, ChangeTracker, apply_change
from pdxfer.transport.role import Role
from pdxfer.transport.stats import WAIT_BOUNDS, TransferStats


class Meter:
    """Keeps one rank's metrics up to date."""

    def __init__(self, role: Role, name: str, rank: int) -> None:
        self._role, self._name = role, name
        # SGLang allocates the pages, so the pool's own count of free ones says nothing.
        self._tracker = ChangeTracker(rank, without=["free_blocks"])
        self.update()

    def update(self, succeeded: TransferStats | None = None) -> None:
        """`succeeded` has the statistics of a request that has just ended well."""
        changes = list(self._tracker.changes_of(self._role))
        if succeeded:
            changes += self._tracker.waits_of(self._name, succeeded)
        for family, labels, value in changes:
            apply_change(_metric(family).labels(*labels), FAMILIES[family].kind, value)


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
