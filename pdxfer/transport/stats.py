"""What one request moved and when, and a role's totals."""

import bisect
import itertools
import logging
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

from pdxfer.cache.pool import KVPool
from pdxfer.errors import PdxferError
from pdxfer.transport.trace import Trace

log = logging.getLogger(__name__)

WAIT_BOUNDS = (1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, math.inf)
_LANE_NAMES = ("mapped", "put", "packed")  # This is the order of Lane in csrc/transfer/route.h.


@dataclass(frozen=True)
class TransferStats:
    """One rank's view of a request. Times are in seconds, and 0 for what has not happened."""

    lanes: dict[str, int]
    """Bytes, by the lanes that carried any."""
    grant_wait: float
    """From `send()` to the last grant, or on decode from the first offer to the grant."""
    busy: float
    """On prefill, how long bytes were on the move. On decode, from the first layer to the last."""
    last_layer_wait: float
    """From prefill's last layer to the end of the request. Decode counts from prefill's Finish."""

    @property
    def bytes(self) -> int:
        return sum(self.lanes.values())


def bytes_by_lane(counts: Iterable[Sequence[int]]) -> dict[str, int]:
    totals = map(sum, zip(*counts, strict=True))
    return {lane: total for lane, total in zip(_LANE_NAMES, totals, strict=False) if total}


class Waits(TypedDict):
    count: int
    seconds: float
    buckets: dict[float, int]
    """How many were no longer than each bound, in seconds."""


class PathStats(TypedDict):
    """What UCX really chose in order to reach one peer."""

    medium: str
    """One of "host", "rdma" and "tcp"."""
    transports: list[str]
    """Each with its device, as in "rc_mlx5/mlx5_0:1"."""


class RoleStats(TypedDict):
    """What a role has done since it started. docs/observability.md describes each entry."""

    requests: dict[str, dict[str, int]]
    bytes: dict[str, dict[str, int]]
    grant_wait: Waits
    last_layer_wait: Waits
    requests_in_flight: int
    free_blocks: int
    quarantined_blocks: int
    paths: dict[str, PathStats]


class Tally:
    """Adds up, and logs, the requests that end. It runs under the role's lock."""

    def __init__(self, role: str, trace: Path | None) -> None:
        self.trace = Trace(trace, role) if trace else None
        # Both by outcome, then by lane.
        self._requests: dict[str, Counter[str]] = defaultdict(Counter)
        self._bytes: dict[str, Counter[str]] = defaultdict(Counter)
        self._grant_waits, self._last_layer_waits = _Histogram(), _Histogram()

    def add(self, request_id: str, stats: TransferStats, error: PdxferError | None) -> None:
        outcome, lanes = type(error).__name__ if error else "done", "+".join(stats.lanes) or "none"
        self._requests[outcome][lanes] += 1
        for lane, count in stats.lanes.items():
            self._bytes[outcome][lane] += count
        if not error:
            self._grant_waits.add(stats.grant_wait)
            self._last_layer_waits.add(stats.last_layer_wait)
            log.debug("Request %r is done: %s", request_id, stats)

    def close(self) -> None:
        if self.trace:
            self.trace.save()

    def report(self, pool: KVPool, in_flight: int, paths: dict[str, PathStats]) -> RoleStats:
        return RoleStats(
            requests={outcome: dict(lanes) for outcome, lanes in self._requests.items()},
            bytes={outcome: dict(lanes) for outcome, lanes in self._bytes.items()},
            grant_wait=self._grant_waits.report(),
            last_layer_wait=self._last_layer_waits.report(),
            requests_in_flight=in_flight,
            free_blocks=pool.free_blocks,
            quarantined_blocks=pool.quarantined_blocks,
            paths=paths,
        )


class _Histogram:
    def __init__(self) -> None:
        self._counts, self._seconds = [0] * len(WAIT_BOUNDS), 0.0

    def add(self, seconds: float) -> None:
        self._counts[bisect.bisect_left(WAIT_BOUNDS, seconds)] += 1
        self._seconds += seconds

    def report(self) -> Waits:
        buckets = dict(zip(WAIT_BOUNDS, itertools.accumulate(self._counts), strict=True))
        return Waits(count=sum(self._counts), seconds=self._seconds, buckets=buckets)
