"""What decode knows of one request. Only protocol.py changes these objects."""

import math
from collections.abc import Callable

from pdxfer.decode.destination import Destination
from pdxfer.decode.link import ReceiveLink
from pdxfer.errors import PdxferError
from pdxfer.transport.data import _ucx
from pdxfer.transport.peer import Peer
from pdxfer.transport.stats import TransferStats, bytes_by_lane
from pdxfer.transport.wire.routes import MissingRanks
from pdxfer.transport.wire.states import SETTLED, State
from pdxfer.waiting import Signal

PrefillPeer = Peer[ReceiveLink, "DecodeLeg"]


class DecodeLeg:
    """The part of a request that comes from one prefill rank. Messages name it by its `number`."""

    request: "DecodeRequest"
    """Deleted once the leg has settled, so that the two are freed without the garbage collector."""

    def __init__(self, request: "DecodeRequest", peer: PrefillPeer, number: int) -> None:
        self.request, self.peer, self.number = request, peer, number
        self.state = State.OFFERED
        self.grant: _ucx.Grant | None = None
        """The engine's record of what may be written and what has landed."""
        self.result: bytes | None = None
        """None until the peer's Finish has come."""


class DecodeRequest:
    """Its times are on the protocol's clock, and 0 for what has not happened."""

    def __init__(self, request_id: str) -> None:
        self.id = request_id
        self.tokens: int | None = None
        self.metadata: bytes | None = None
        self.legs: list[DecodeLeg] = []
        """All its legs. Those of ranks that owe this one nothing only pass on failures."""
        self.senders: list[DecodeLeg] = []
        """The legs that carry data."""
        self.sources: list[PrefillPeer] = []
        """The peers that were asked for it, if decode is the side that dials."""
        self.missing_ranks: MissingRanks | None = None
        """The senders that have not offered it yet, or None before any offer."""
        self.claimed = False
        """Whether decode's caller knows of it."""
        self.is_uncollected = False
        """Whether it was put in line for blocks by a caller that polls, and has yet to get them."""
        self.destination: Destination | None = None
        """Its blocks, from the grant on."""
        self.deadline: tuple[float, float] = math.inf, math.inf
        """When it fails unless it has ended, and how many seconds it was given."""
        self.ended = False
        """Whether it is done or has failed. The blocks of a failed one may still be written."""
        self.error: PdxferError | None = None
        self.wants_release = False
        self.is_still_read: Callable[[], bool] | None = None
        """Set at its release, if the caller's GPU work may go on reading the blocks."""
        self.released = False
        """Whether its blocks have gone back, which they do when nothing can touch them."""
        self.changed = Signal()
        """Fires at each step that a caller may await: the grant, a layer, the end, the release."""
        self.ends = Signal()
        """Fires only when the request ends, so that done() is not woken for each layer."""
        self.offered_at = self.granted_at = self.finish_came_at = self.ended_at = 0.0

    @property
    def settled(self) -> bool:
        """Whether it has ended, and nothing can write its blocks."""
        return self.ended and all(leg.state in SETTLED for leg in self.senders)

    @property
    def stats(self) -> TransferStats:
        grants = [leg.grant for leg in self.senders if leg.grant]
        landings = [time for grant in grants for time in grant.landed_at if time]
        return TransferStats(
            lanes=bytes_by_lane([grant.bytes for grant in grants]),
            grant_wait=self.offered_at and max(self.granted_at - self.offered_at, 0),
            busy=max(landings, default=0) - min(landings, default=0),
            last_layer_wait=self.finish_came_at and max(self.ended_at - self.finish_came_at, 0),
        )

    def has_landed(self, layer: int) -> bool:
        """Whether the layer has landed from every sender.

        If it has not, this also asks the engine to report when it does, and `changed` then fires.
        """
        if self.missing_ranks is None or layer in self.missing_ranks.tp_ranks:
            return False
        return all(
            leg.grant.watch(layer) if leg.grant else layer not in leg.peer.rank.layers
            for leg in self.senders
        )

    def awaited(self) -> str:
        """Says what it is waiting for."""
        waits = [
            f"{leg.peer} has not {'finished' if leg.peer.connected else 'connected'}"
            for leg in self.senders
            if leg.state not in SETTLED
        ]
        if self.missing_ranks or self.missing_ranks is None:
            missing = [str(self.missing_ranks)] if self.missing_ranks else []
            missing += [str(peer) for peer in self.unheard_sources() if not peer.has_no_data]
            waits.append(f"nothing has come from {', '.join(missing) or 'any prefill'}")
        return "; ".join(waits)

    def unheard_sources(self) -> list[PrefillPeer]:
        """The peers that were asked for it, and have not offered it."""
        return [peer for peer in self.sources if all(leg.peer is not peer for leg in self.legs)]
