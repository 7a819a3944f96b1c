"""What decode knows of one request."""

from pdxfer.decode.destination import Destination
from pdxfer.decode.link import ReceiveLink
from pdxfer.errors import PdxferError
from pdxfer.transport.data import _ucx
from pdxfer.transport.peer import Peer
from pdxfer.transport.stats import TransferStats, bytes_by_lane
from pdxfer.transport.wire.routes import MissingRanks, RankPosition
from pdxfer.transport.wire.states import SETTLED, State
from pdxfer.waiting import Signal

PrefillPeer = Peer[ReceiveLink, "Leg"]


class Leg:
    def __init__(self, request: "Request", peer: PrefillPeer, transfer: int) -> None:
        self.request, self.peer, self.transfer = request, peer, transfer
        self.state = State.OFFERED
        self.grant: _ucx.Grant | None = None
        self.result: bytes | None = None


class Request:
    def __init__(self, request_id: str, changed: Signal) -> None:
        self.id, self.changed = request_id, changed
        self.ending = changed.sibling()
        """For those who wait only for the end, whom each step would wake in vain."""
        self.tokens: int | None = None
        self.metadata: bytes | None = None
        self.senders: list[Leg] = []
        self.bystanders: list[Leg] = []
        """Legs of ranks that owe this one nothing. They only pass on failures."""
        self.sources: list[PrefillPeer] = []
        """The peers that were asked for it, if decode is the side that dials."""
        self.gaps: MissingRanks | None = None
        """The senders that are still missing, or None before any offer."""
        self.claimed = False
        """Whether decode's caller knows of it."""
        self.target: Destination | None = None
        self.released = False
        self.error: PdxferError | None = None
        self.offered = self.granted = self.finished = self.ended = 0.0

    @property
    def legs(self) -> list[Leg]:
        return self.senders + self.bystanders

    @property
    def seats(self) -> list[RankPosition]:
        return [leg.peer.rank.seat for leg in self.legs]

    @property
    def settled(self) -> bool:
        """Whether it has ended, and nothing can write its blocks."""
        return bool(self.ended) and all(leg.state in SETTLED for leg in self.senders)

    @property
    def stats(self) -> TransferStats:
        grants = [leg.grant for leg in self.senders if leg.grant]
        landings = [time for grant in grants for time in grant.landed_at if time]
        return TransferStats(
            lanes=bytes_by_lane(grant.bytes for grant in grants),
            grant_wait=self.offered and max(self.granted - self.offered, 0),
            busy=max(landings, default=0) - min(landings, default=0),
            last_layer_wait=self.finished and max(self.ended - self.finished, 0),
        )

    def has_landed(self, layer: int) -> bool:
        """If not, `changed` is notified when it may have."""
        if self.gaps is None or layer in self.gaps.tp_ranks:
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
        silent = [str(peer) for peer in self.unheard_sources() if not peer.has_no_data]
        if self.gaps or self.gaps is None:
            missing = ", ".join([*([str(self.gaps)] if self.gaps else []), *silent])
            waits.append(f"nothing has come from {missing or 'any prefill'}")
        return "; ".join(waits)

    def unheard_sources(self) -> list[PrefillPeer]:
        return [peer for peer in self.sources if all(leg.peer is not peer for leg in self.legs)]
