"""Remembers for a while why a request failed, to tell a rank that comes late."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from pdxfer.errors import PdxferError, copy_of
from pdxfer.transport.wire.routes import RankPosition

Clock = Callable[[], float]
_MOST = 1 << 14


@dataclass
class FailedRequest:
    error: PdxferError
    told: list[RankPosition]
    """The other side's ranks that know of it. One of them that comes again is making a retry."""
    tokens: int = 0
    """For prefill, which must offer a request in order to abort it."""
    claimed: bool = False
    """For decode: whether its own caller knows of the failure."""

    def __post_init__(self) -> None:
        self.error = copy_of(self.error)


class RecentFailures:
    """The requests that failed in the last `seconds`, by id."""

    def __init__(self, seconds: float, clock: Clock) -> None:
        self._seconds, self._clock = seconds, clock
        self._entries: OrderedDict[str, tuple[float, FailedRequest]] = OrderedDict()

    def add(self, request_id: str, failure: FailedRequest) -> None:
        self.forget(request_id)
        self._entries[request_id] = self._clock() + self._seconds, failure
        if len(self._entries) > _MOST:
            self._entries.popitem(last=False)

    def get(self, request_id: str) -> FailedRequest | None:
        entry = self._entries.get(request_id)
        return entry[1] if entry else None

    def forget(self, request_id: str) -> None:
        self._entries.pop(request_id, None)

    def expire(self) -> None:
        while self._entries and next(iter(self._entries.values()))[0] <= self._clock():
            self._entries.popitem(last=False)
