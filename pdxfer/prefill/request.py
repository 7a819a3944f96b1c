"""What prefill knows of one request. Only protocol.py changes these objects."""

import math

from pdxfer.errors import PdxferError
from pdxfer.prefill.link import SendLink
from pdxfer.prefill.source import Source
from pdxfer.transport.data import _ucx
from pdxfer.transport.peer import Peer
from pdxfer.transport.stats import TransferStats, bytes_by_lane
from pdxfer.transport.wire.states import State
from pdxfer.waiting import Signal

DecodePeer = Peer[SendLink, "PrefillLeg"]


class PrefillLeg:
    """The part of a request that goes to one decode rank. Messages name it by its `number`."""

    request: "PrefillRequest"
    """Deleted once the leg has settled, so that the two are freed without the garbage collector."""

    def __init__(self, request: "PrefillRequest", peer: DecodePeer, number: int) -> None:
        self.request, self.peer, self.number = request, peer, number
        self.state = State.OFFERED
        self.send: _ucx.Send | None = None
        """The engine's progress, from the grant on."""
        self.cached_tokens: int | None = None
        """How many leading tokens the peer has already, as its grant says."""


class PrefillRequest:
    """Its times are on the protocol's clock, and 0 for what has not happened."""

    def __init__(self, request_id: str, source: Source, metadata: bytes) -> None:
        self.id, self.source, self.metadata = request_id, source, metadata
        self.legs: list[PrefillLeg] = []
        self.unsettled_legs = 0
        self.addressed = False
        """Whether the caller named decode's ranks. Otherwise they ask for the request."""
        self.covered = False
        """Whether it has a leg to every rank that it owes."""
        self.result: bytes | None = None
        """None until the caller has given every layer, and said so."""
        self.lease = math.inf
        """How long decode may then take, in seconds. Each renewal starts it again."""
        self.deadline = math.inf
        self.ended = False
        """Whether it is done or has failed. The source of a failed one may still be read."""
        self.error: PdxferError | None = None
        self.finished = False
        """Whether it has ended, and nothing reads its source any more."""
        self.finishes = Signal()
        """Fires when it ends, and again when it is finished."""
        self.began_at = self.granted_at = self.last_layer_at = self.ended_at = 0.0

    @property
    def cached_tokens(self) -> int | None:
        """The leading tokens that every decode rank has already, once all have granted."""
        counts = [leg.cached_tokens for leg in self.legs if not leg.peer.has_no_data]
        granted = [count for count in counts if count is not None]
        return min(granted, default=0) if self.covered and granted == counts else None

    @property
    def stats(self) -> TransferStats:
        sends = [leg.send for leg in self.legs if leg.send]
        return TransferStats(
            lanes=bytes_by_lane([send.bytes for send in sends]),
            grant_wait=max(self.granted_at - self.began_at, 0),
            busy=max([send.busy_seconds for send in sends], default=0),
            last_layer_wait=self.last_layer_at and max(self.ended_at - self.last_layer_at, 0),
        )
