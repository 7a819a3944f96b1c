"""Remembers for a while why a request failed, to tell a rank that comes late."""

import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

Clock = Callable[[], float]
T = TypeVar("T")
_MOST = 1 << 14


class RecentFailures(Generic[T]):
    def __init__(self, seconds: float, clock: Clock = time.monotonic) -> None:
        self._seconds, self._clock = seconds, clock
        self._entries: OrderedDict[str, tuple[float, T]] = OrderedDict()

    def add(self, request_id: str, grave: T) -> None:
        self.forget(request_id)
        self._entries[request_id] = self._clock() + self._seconds, grave
        if len(self._entries) > _MOST:
            self._entries.popitem(last=False)

    def get(self, request_id: str) -> T | None:
        entry = self._entries.get(request_id)
        return entry[1] if entry else None

    def forget(self, request_id: str) -> None:
        self._entries.pop(request_id, None)

    def expire(self) -> None:
        while self._entries and next(iter(self._entries.values()))[0] <= self._clock():
            self._entries.popitem(last=False)
