"""Requests that have no blocks yet: those the caller has not seen, and the line for the pool."""

from collections import OrderedDict

from pdxfer.decode.request import Request
from pdxfer.errors import Overloaded
from pdxfer.transport.wire.failures import Clock

MAX_WAITING_BYTES = 256 << 20


class WaitingOffers:
    """Ordered dicts serve as queues that a request can leave from anywhere."""

    def __init__(self, limit: int, timeout: float, clock: Clock) -> None:
        self._limit, self._timeout, self._clock = limit, timeout, clock
        self._bytes = 0
        self._waiting: dict[Request, int] = {}
        self._deadlines: dict[Request, float] = {}
        self._unseen = OrderedDict[Request, None]()
        self._line = OrderedDict[Request, None]()
        self._first_in_line: Request | None = None

    def enter(self, request: Request, metadata_bytes: int) -> None:
        if len(self._waiting) >= self._limit:
            raise Overloaded(f"Decode has its limit of {self._limit} offers waiting for blocks.")
        self._waiting[request] = 0
        self._deadlines[request] = self._clock() + self._timeout
        self._unseen[request] = None
        self.charge(request, metadata_bytes)

    def charge(self, request: Request, size: int) -> None:
        """Counts the metadata or a result that a request keeps, if it is waiting."""
        if request in self._waiting:
            if self._bytes + size > MAX_WAITING_BYTES:
                raise Overloaded(
                    f"The waiting offers have {self._bytes:,} bytes of metadata and results."
                )
            self._bytes += size
            self._waiting[request] += size

    def leave(self, request: Request) -> None:
        if request in self._waiting:
            self._bytes -= self._waiting.pop(request)
            for queue in (self._deadlines, self._unseen):
                queue.pop(request, None)
            self.leave_line(request)

    def next_unseen(self) -> Request | None:
        return self._unseen.popitem(last=False)[0] if self._unseen else None

    def join_line(self, request: Request) -> None:
        """Its caller's own deadline applies from here on."""
        self._deadlines.pop(request, None)
        self._line[request] = None
        self._first_in_line = next(iter(self._line))

    def leave_line(self, request: Request) -> None:
        if self._line.pop(request, True) is None:
            self._first_in_line = next(iter(self._line), None)
            self.wake_line()

    def is_next(self, request: Request) -> bool:
        return request is self._first_in_line

    def wake_line(self) -> None:
        """The pool calls this from any thread, without the role's lock."""
        if request := self._first_in_line:
            request.changed.notify()

    def overdue(self) -> list[Request]:
        found, now = [], self._clock()
        for request, deadline in self._deadlines.items():
            if deadline > now:
                break
            found.append(request)
        return found
