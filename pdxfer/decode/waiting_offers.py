"""The offers that have no blocks yet, and the two queues in which they wait."""

from collections import OrderedDict

from pdxfer.decode.request import DecodeRequest
from pdxfer.errors import Overloaded
from pdxfer.transport.wire.failures import Clock

MAX_WAITING_BYTES = 256 << 20


class WaitingOffers:
    """Ordered dicts serve as the queues, since a request that fails leaves from anywhere."""

    def __init__(self, limit: int, timeout: float, clock: Clock) -> None:
        self._limit, self._timeout, self._clock = limit, timeout, clock
        self._bytes = 0
        self._bytes_by_request: dict[DecodeRequest, int] = {}
        self.deadlines: dict[DecodeRequest, float] = {}
        """When each offer times out, soonest first."""
        self.unclaimed = OrderedDict[DecodeRequest, None]()
        """The offers that decode's caller has not taken yet."""
        self.block_queue = OrderedDict[DecodeRequest, int]()
        """The offers that wait for the pool's blocks, with the cached tokens of each."""

    def add(self, request: DecodeRequest, metadata_bytes: int) -> None:
        """Raises Overloaded if too many wait already."""
        if len(self._bytes_by_request) >= self._limit:
            raise Overloaded(f"Decode has its limit of {self._limit} offers waiting for blocks.")
        self._bytes_by_request[request] = 0
        self.deadlines[request] = self._clock() + self._timeout
        self.unclaimed[request] = None
        self.charge(request, metadata_bytes)

    def charge(self, request: DecodeRequest, size: int) -> None:
        """Counts the metadata or a result that a request keeps, if it is waiting."""
        if request in self._bytes_by_request:
            if self._bytes + size > MAX_WAITING_BYTES:
                raise Overloaded(
                    f"The waiting offers have {self._bytes:,} bytes of metadata and results."
                )
            self._bytes += size
            self._bytes_by_request[request] += size

    def remove(self, request: DecodeRequest) -> None:
        self._bytes -= self._bytes_by_request.pop(request, 0)
        for queue in (self.deadlines, self.unclaimed, self.block_queue):
            queue.pop(request, None)

    def overdue(self) -> list[DecodeRequest]:
        found, now = [], self._clock()
        for request, deadline in self.deadlines.items():
            if deadline > now:
                break
            found.append(request)
        return found
