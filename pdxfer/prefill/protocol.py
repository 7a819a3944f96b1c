"""Prefill's side of the protocol. It does no I/O of its own, and runs under the role's lock."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pdxfer.errors import (
    Aborted,
    InvalidArgument,
    Overloaded,
    PdxferError,
    PeerUnreachable,
    ProtocolError,
    Timeout,
)
from pdxfer.prefill.link import SendLink
from pdxfer.prefill.source import Source
from pdxfer.transport.data import _ucx
from pdxfer.transport.peer import Peer
from pdxfer.transport.stats import TransferStats, bytes_by_lane
from pdxfer.transport.wire import messages
from pdxfer.transport.wire.codec import pack_mapping
from pdxfer.transport.wire.failures import Clock, RecentFailures
from pdxfer.transport.wire.messages import (
    Abort,
    Done,
    Finish,
    Grant,
    Offer,
    Stopped,
    Want,
    Withdraw,
)
from pdxfer.transport.wire.routes import MissingRanks, Rank, RankPosition
from pdxfer.transport.wire.states import PREFILL, SETTLED, State, Step, advance
from pdxfer.waiting import Signal

log = logging.getLogger(__name__)

MAX_WANTS = 1 << 16
DecodePeer = Peer[SendLink, "Leg"]


class Request:
    def __init__(self, request_id: str, source: Source, metadata: bytes, changed: Signal) -> None:
        self.id, self.source, self.metadata, self.changed = request_id, source, metadata, changed
        self.legs: list[Leg] = []
        self.addressed = False
        """Whether the caller named decode's ranks. Otherwise they ask for the request."""
        self.covered = False
        """Whether it has a leg to every rank that it owes."""
        self.result: bytes | None = None
        self.error: PdxferError | None = None
        self.began = self.granted = self.last_layer = self.ended = 0.0
        self.renewed = -math.inf

    @property
    def settled(self) -> bool:
        return all(leg.state in SETTLED for leg in self.legs)

    @property
    def stats(self) -> TransferStats:
        sends = [leg.send for leg in self.legs if leg.send]
        return TransferStats(
            lanes=bytes_by_lane(send.bytes for send in sends),
            grant_wait=max(self.granted - self.began, 0),
            busy=max((send.busy_seconds for send in sends), default=0),
            last_layer_wait=self.last_layer and max(self.ended - self.last_layer, 0),
        )


class Leg:
    def __init__(self, request: Request, peer: DecodePeer, transfer: int) -> None:
        self.request, self.peer, self.transfer = request, peer, transfer
        self.state = State.OFFERED
        self.send: _ucx.Send | None = None


@dataclass
class FailureRecord:
    """A failed request that not every decode rank had asked for. Each is told when it asks."""

    error: PdxferError
    tokens: int
    told: list[RankPosition]


class PrefillProtocol:
    def __init__(
        self, rank: Rank, changed: Signal, timeout: float, clock: Clock = time.monotonic
    ) -> None:
        self._rank, self._changed, self._clock = rank, changed, clock
        self.in_flight: dict[Request, None] = {}
        self.on_end: Callable[[Request], None] = lambda request: None
        self._unaddressed: dict[str, list[Request]] = {}
        self._wants: dict[str, list[DecodePeer]] = {}
        self._withdrawn = RecentFailures[tuple[PdxferError, RankPosition]](timeout, clock)
        self._graves = RecentFailures[FailureRecord](timeout, clock)

    def begin(self, request: Request, peers: Sequence[DecodePeer] | None) -> None:
        request.began, request.addressed = self._clock(), peers is not None
        self.in_flight[request] = None
        if peers is not None:
            for peer in peers:
                self._offer(request, peer)
            return self._check_ranks(request)
        self._unaddressed.setdefault(request.id, []).append(request)
        if (grave := self._graves.get(request.id)) and not grave.told:
            self._graves.forget(request.id)  # a new attempt, and nobody heard of the old one
        for peer in self._wants.pop(request.id, []):
            self._serve(peer, request.id)
        if withdrawn := self._withdrawn.get(request.id):
            self._withdrawn.forget(request.id)
            error, seat = withdrawn
            self.fail(request, error)
            if grave := self._graves.get(request.id):
                grave.told.append(seat)

    def finish(self, request: Request, result: bytes) -> None:
        request.result = result
        for leg in request.legs:
            if leg.state not in SETTLED and not request.error:
                leg.peer.send(Finish(transfer=leg.transfer, result=result))
        self._review(request)

    def fail(self, request: Request, error: PdxferError) -> None:
        if request.ended:
            return
        log.info("Request %r failed: %s", request.id, error)
        request.error = error
        self._end(request)
        if not request.addressed and not request.covered:
            told = [leg.peer.rank.seat for leg in request.legs]
            self._graves.add(request.id, FailureRecord(error, request.source.tokens, told))
        for leg in request.legs:
            if leg.state not in SETTLED:
                leg.peer.send(messages.failure(Abort, error, transfer=leg.transfer))
                self._step(leg, Step.ABORT)
                if leg.state is State.STOPPING and leg.peer.link:
                    leg.peer.link.stop(leg.transfer)

    def overdue(self, request: Request, seconds: float) -> Timeout:
        """Says what the request is still waiting for."""
        waits = [
            f"{leg.peer} has not "
            + ("answered" if not leg.peer.terms else "had it all" if leg.send else "granted it")
            for leg in request.legs
            if leg.state not in SETTLED
        ]
        gaps = self._gaps(request)
        if gaps or not request.legs:
            waits.append(f"nothing has come from {gaps or 'any decode'}")
        kind = Timeout if all(leg.peer.terms for leg in request.legs) else PeerUnreachable
        return kind(f"Request {request.id!r} is not done after {seconds:g} s: {'; '.join(waits)}.")

    def expire(self) -> None:
        self._withdrawn.expire()
        self._graves.expire()

    def on_hello(self, peer: DecodePeer) -> None:
        for leg in list(peer.legs.values()):
            self._check_ranks(leg.request)

    def on_message(self, peer: DecodePeer, message: messages.Message) -> None:
        if isinstance(message, Want):
            return self._on_want(peer, message.request_id)
        if isinstance(message, messages.Renew):
            return self._on_renew(message.request_id)
        if isinstance(message, Withdraw):
            return self._on_withdraw(peer, message)
        if not isinstance(message, Grant | Done | Abort):
            raise ProtocolError(f"{peer} sent {type(message).__name__}, which is not its to send.")
        leg = peer.legs.get(message.transfer)
        if leg is None:
            return None  # it crossed with our Abort
        if isinstance(message, Grant):
            self._on_grant(leg, message)
        elif isinstance(message, Done):
            self._on_done(leg)
        else:
            context = f"{peer} ended request {leg.request.id!r}"
            self.fail(leg.request, message.as_error(context, Aborted))

    def on_stopped(self, peer: DecodePeer, transfer: int) -> None:
        if leg := peer.legs.get(transfer):
            self._step(leg, Step.ENGINE_STOPS)

    def on_drop(self, peer: DecodePeer, error: PdxferError) -> None:
        for request_id in [wanted for wanted, peers in self._wants.items() if peer in peers]:
            self._forget_want(peer, request_id)
        for leg in list(peer.legs.values()):
            if peer.has_no_data and leg.state is State.OFFERED:
                self._step(leg, Step.COMPLETE)
            else:
                self.fail(leg.request, error)

    def _offer(self, request: Request, peer: DecodePeer) -> None:
        peer.last_transfer += 1
        leg = peer.legs[peer.last_transfer] = Leg(request, peer, peer.last_transfer)
        request.legs.append(leg)
        tokens, metadata = request.source.tokens, request.metadata
        peer.send(
            Offer(transfer=leg.transfer, request_id=request.id, tokens=tokens, metadata=metadata)
        )
        if request.result is not None:
            peer.send(Finish(transfer=leg.transfer, result=request.result))

    def _on_want(self, peer: DecodePeer, request_id: str) -> None:
        seat = peer.rank.seat
        if (withdrawn := self._withdrawn.get(request_id)) and not seat.can_share_replica(
            withdrawn[1:]
        ):
            self._withdrawn.forget(request_id)  # a new attempt
        if (grave := self._graves.get(request_id)) and seat.can_share_replica(grave.told):
            grave.told.append(seat)
            return self._offer_failed(peer, request_id, grave)
        self._serve(peer, request_id)

    def _offer_failed(self, peer: DecodePeer, request_id: str, grave: FailureRecord) -> None:
        transfer = peer.last_transfer = peer.last_transfer + 1
        tokens, metadata = grave.tokens, pack_mapping("metadata", None)
        peer.send(Offer(transfer=transfer, request_id=request_id, tokens=tokens, metadata=metadata))
        peer.send(messages.failure(Abort, grave.error, transfer=transfer))
        peer.send(Stopped(transfer=transfer))

    def _serve(self, peer: DecodePeer, request_id: str) -> None:
        if request := self._open_to(peer, request_id):
            self._offer(request, peer)
            self._check_ranks(request)
        elif len(self._wants) >= MAX_WANTS:
            raise Overloaded(f"{MAX_WANTS} requests are wanted already, and none was sent.")
        elif peer not in self._wants.setdefault(request_id, []):
            self._wants[request_id].append(peer)

    def _on_renew(self, request_id: str) -> None:
        for request in self._unaddressed.get(request_id, ()):
            request.renewed = self._clock()

    def _on_withdraw(self, peer: DecodePeer, message: Withdraw) -> None:
        # If an offer has left already, decode answers that instead.
        if self._forget_want(peer, message.request_id) and message.error:
            error = message.as_error(f"{peer} ended request {message.request_id!r}", Aborted)
            self._withdrawn.add(message.request_id, (error, peer.rank.seat))

    def _open_to(self, peer: DecodePeer, request_id: str) -> Request | None:
        for request in self._unaddressed.get(request_id, ()):
            if peer.rank.seat.can_share_replica(leg.peer.rank.seat for leg in request.legs):
                return request
        return None

    def _forget_want(self, peer: DecodePeer, request_id: str) -> bool:
        peers = self._wants.get(request_id, [])
        if peer not in peers:
            return False
        peers.remove(peer)
        if not peers:
            del self._wants[request_id]
        return True

    def _on_grant(self, leg: Leg, grant: Grant) -> None:
        if leg.state is not State.OFFERED:
            return None  # a repeat
        if not leg.peer.link:
            raise ProtocolError(f"{leg.peer} sent a grant, and has no data path.")
        try:
            leg.send = leg.peer.link.start(leg.request.source, grant)
        except PdxferError as error:
            return self.fail(leg.request, error)
        leg.request.granted = self._clock()
        self._step(leg, Step.GRANT)

    def _on_done(self, leg: Leg) -> None:
        written = leg.send.written if leg.send else leg.peer.has_no_data
        if not written or leg.request.result is None:
            early = f"{leg.peer} calls request {leg.request.id!r} done, and it is not."
            return self.fail(leg.request, ProtocolError(early))
        self._step(leg, Step.COMPLETE)

    def _gaps(self, request: Request) -> MissingRanks | None:
        seats = frozenset(leg.peer.rank.seat for leg in request.legs if leg.peer.terms)
        return self._rank.gaps(seats) if seats else None

    def _check_ranks(self, request: Request) -> None:
        if not all(leg.peer.terms for leg in request.legs):
            return None
        gaps = self._gaps(request)
        if request.addressed:
            seats = [leg.peer.rank.seat for leg in request.legs]
            if not all(seat.can_share_replica(seats[:at]) for at, seat in enumerate(seats)):
                names = ", ".join(str(leg.peer) for leg in request.legs)
                error = InvalidArgument(f"`to` must be the ranks of one replica, and has {names}.")
                return self.fail(request, error)
            if gaps:
                return self.fail(request, InvalidArgument(f"`to` lacks the address of {gaps}."))
        request.covered = not gaps
        self._review(request)

    def _step(self, leg: Leg, step: Step) -> None:
        leg.state = advance(PREFILL, leg.state, step)
        if leg.state in SETTLED:
            del leg.peer.legs[leg.transfer]
            if leg.state is State.FAILED:
                leg.peer.send(Stopped(transfer=leg.transfer))
            self._review(leg.request)

    def _review(self, request: Request) -> None:
        if request.settled:
            if request.covered and request.result is not None and not request.ended:
                self._end(request)
            request.changed.notify()

    def _end(self, request: Request) -> None:
        request.ended = self._clock()
        del self.in_flight[request]
        self.on_end(request)
        if not request.addressed:
            self._unaddressed[request.id].remove(request)
            if not self._unaddressed[request.id]:
                del self._unaddressed[request.id]
        request.changed.notify()
        self._changed.notify()
