"""What one request moved, and when."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pdxfer.transport._ucx import Lane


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
    return {lane.name: total for lane, total in zip(Lane, totals, strict=False) if total}
