"""Decode's side of the protocol. It does no I/O of its own, and runs under the role's lock."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pdxfer.decode.destination import Destination
from pdxfer.decode.request import Leg, PrefillPeer, Request
from pdxfer.decode.waiting_offers import WaitingOffers
from pdxfer.errors import (
    Aborted,
    InvalidState,
    Overloaded,
    PdxferError,
    ProtocolError,
    SpecMismatch,
    Timeout,
)
from pdxfer.transport.wire import messages
from pdxfer.transport.wire.codec import unpack_mapping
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
from pdxfer.transport.wire.routes import Rank, RankPosition
from pdxfer.transport.wire.states import DECODE, SETTLED, State, Step, advance
from pdxfer.waiting import Signal

log = logging.getLogger(__name__)

MAX_LEGS_OF_A_PEER = 1 << 16


@dataclass
class FailureRecord:
    """A failed request. A rank that has not heard of the failure is told at its next offer."""

    error: PdxferError
    told: list[RankPosition]
    claimed: bool


class DecodeProtocol:
    def __init__(
        self,
        rank: Rank,
        changed: Signal,
        timeout: float,
        max_pending: int,
        clock: Clock = time.monotonic,
    ) -> None:
        self._rank, self._changed, self._timeout, self._clock = rank, changed, timeout, clock
        self.offered = changed.sibling()
        self.lobby = WaitingOffers(max_pending, timeout, clock)
        self.open: dict[str, list[Request]] = {}
        """Requests that have not ended. An id that is used again names a new one."""
        self.holding: dict[Request, None] = {}
        """Requests that hold blocks."""
        self.on_end: Callable[[Request], None] = lambda request: None
        self._graves = RecentFailures[FailureRecord](timeout, clock)

    def check_unexpected(self, request_id: str) -> None:
        if any(request.claimed for request in self.open.get(request_id, ())):
            raise InvalidState(f"Request {request_id!r} is expected already, and has not ended.")

    def expect(
        self, request_id: str, tokens: int, target: Destination, sources: Sequence[PrefillPeer]
    ) -> Request:
        waiting = self.open.get(request_id)
        request = waiting[0] if waiting else self._open(request_id)
        request.claimed, request.sources = True, list(sources)
        for peer in sources:
            peer.waiters += 1
        if (grave := self._graves.get(request_id)) and not request.senders:
            if not grave.claimed:  # prefill gave up before decode's caller came
                grave.claimed = True
                self.fail(request, grave.error)
            elif not grave.told:
                self._graves.forget(request_id)
        if request.tokens not in (None, tokens):
            self.fail(request, _token_mismatch(request_id, request.tokens, tokens))
        request.tokens = tokens
        self.grant(request, target)
        if not request.ended:
            for peer in request.unheard_sources():
                peer.send(Want(request_id=request_id))
        return request

    def grant(self, request: Request, target: Destination) -> None:
        request.target, request.granted = target, self._clock()
        self.holding[request] = None
        self.lobby.leave(request)
        for leg in request.senders:
            self._start(leg)
        self._review(request)

    def fail(self, request: Request, error: PdxferError) -> None:
        if request.ended:
            return
        log.info("Request %r failed: %s", request.id, error)
        request.error = error
        self._end(request)
        if not self._graves.get(request.id) or request.legs:
            self._graves.add(request.id, FailureRecord(error, request.seats, request.claimed))
        for leg in request.legs:
            if leg.state not in SETTLED:
                leg.peer.send(messages.failure(Abort, error, transfer=leg.transfer))
                self._step(leg, Step.ABORT)
            if leg.state is State.REVOKING and leg.peer.link:
                leg.peer.link.stop(leg.transfer)
                if not leg.peer.link.one_sided:
                    self._step(leg, Step.WRITER_STOPS)
        if request.target and not request.settled:
            request.target.hold.quarantine(True)
        self._review(request)

    def release(self, request: Request, cause: PdxferError) -> None:
        """The blocks go back now, or as soon as no writer can touch them."""
        request.released = True
        self.fail(request, cause)
        self._review(request)

    def expire(self) -> None:
        self._graves.expire()
        for request in self.lobby.overdue():
            late = f"Decode granted no blocks to request {request.id!r} in {self._timeout:g} s."
            self.fail(request, Timeout(late))

    def on_message(self, peer: PrefillPeer, message: messages.Message) -> None:
        if isinstance(message, Offer):
            return self._on_offer(peer, message)
        if not isinstance(message, Finish | Abort | Stopped):
            raise ProtocolError(f"{peer} sent {type(message).__name__}, which is not its to send.")
        leg = peer.legs.get(message.transfer)
        if leg is None:
            return None  # it crossed with our Abort or Done
        if isinstance(message, Finish):
            self._on_finish(leg, message.result)
        elif isinstance(message, Stopped):
            if not leg.request.error:
                early = f"{peer} stopped request {leg.request.id!r} without aborting it."
                self._abandon(leg, ProtocolError(early))
            self.on_step(peer, leg.transfer, Step.WRITER_STOPS)
        else:
            self._abandon(
                leg, message.as_error(f"{peer} ended request {leg.request.id!r}", Aborted)
            )

    def on_connected(self, peer: PrefillPeer) -> None:
        for leg in list(peer.legs.values()):
            self._start(leg)

    def on_landed(self, peer: PrefillPeer, transfer: int) -> None:
        if leg := peer.legs.get(transfer):
            self._complete(leg)
            leg.request.changed.notify()

    def on_step(self, peer: PrefillPeer, transfer: int, step: Step) -> None:
        """For ENGINE_STOPS and WRITER_STOPS."""
        if leg := peer.legs.get(transfer):
            self._step(leg, step)

    def on_drop(self, peer: PrefillPeer, error: PdxferError) -> None:
        for leg in list(peer.legs.values()):
            if peer.has_no_data:
                self._step(leg, Step.COMPLETE)
            else:
                self.fail(leg.request, error)
        if peer.waiters and not peer.has_no_data:
            for request in list(self.holding):
                if peer in request.unheard_sources():
                    self.fail(request, error)

    def _open(self, request_id: str) -> Request:
        request = Request(request_id, self._changed.sibling())
        self.open.setdefault(request_id, []).append(request)
        return request

    def _on_offer(self, peer: PrefillPeer, offer: Offer) -> None:
        if offer.transfer <= peer.last_transfer:
            return None  # a repeat
        if len(peer.legs) >= MAX_LEGS_OF_A_PEER:
            raise ProtocolError(f"{peer} has more than {MAX_LEGS_OF_A_PEER} requests open.")
        peer.last_transfer = offer.transfer
        unpack_mapping(offer.metadata)
        if grave := self._graves.get(offer.request_id):
            if peer.rank.seat.can_share_replica(grave.told):
                grave.told.append(peer.rank.seat)
                return peer.send(messages.failure(Abort, grave.error, transfer=offer.transfer))
            grave.claimed = True  # this is a new attempt

        request = self._request_for(peer, offer.request_id)
        leg = peer.legs[offer.transfer] = Leg(request, peer, offer.transfer)
        (request.bystanders if peer.has_no_data else request.senders).append(leg)
        heard = request.senders or request.bystanders
        request.gaps = self._rank.gaps(frozenset(other.peer.rank.seat for other in heard))
        if not peer.has_no_data:
            try:
                self._admit(leg, offer)
            except PdxferError as error:
                self.fail(request, error)
        self._review(request)

    def _on_finish(self, leg: Leg, result: bytes) -> None:
        if leg.result is not None:
            return None  # a repeat
        unpack_mapping(result)
        kept = b"" if leg.peer.has_no_data else result
        try:
            self.lobby.charge(leg.request, len(kept))
        except Overloaded as error:
            return self.fail(leg.request, error)
        leg.result, leg.request.finished = kept, self._clock()
        self._complete(leg)

    def _request_for(self, peer: PrefillPeer, request_id: str) -> Request:
        for request in self.open.get(request_id, ()):
            seats = (leg.peer.rank.seat for leg in request.senders)
            if peer.rank.seat.can_share_replica(seats) and peer in (request.sources or [peer]):
                return request
        return self._open(request_id)

    def _admit(self, leg: Leg, offer: Offer) -> None:
        request = leg.request
        if request.tokens not in (None, offer.tokens):
            raise _token_mismatch(request.id, offer.tokens, request.tokens)
        if len(request.senders) == 1:
            request.tokens, request.metadata = offer.tokens, offer.metadata
            request.offered = self._clock()
            if not request.claimed:
                self.lobby.enter(request, len(offer.metadata))
                self.offered.notify()
        self._start(leg)

    def _start(self, leg: Leg) -> None:
        peer, target = leg.peer, leg.request.target
        if leg.state is State.OFFERED and target and peer.connected and peer.link:
            leg.grant = peer.link.start(leg.transfer, target)
            self._step(leg, Step.GRANT)
            cached, ids = target.cached_tokens, target.packed_ids
            peer.send(Grant(transfer=leg.transfer, cached_tokens=cached, block_ids=ids))
            self._complete(leg)  # a full hit has nothing to wait for
            leg.request.changed.notify()  # whoever awaits a layer can now watch the grant

    def _complete(self, leg: Leg) -> None:
        if leg.state is State.WRITING and leg.grant and leg.grant.complete:
            self._step(leg, Step.LAND)
        if leg.result is not None and (leg.state is State.LANDED or leg.peer.has_no_data):
            self._step(leg, Step.COMPLETE)  # first, so that the caller wakes while Done is sent
            leg.peer.send(Done(transfer=leg.transfer))

    def _abandon(self, leg: Leg, error: PdxferError) -> None:
        self.fail(leg.request, error)
        if leg.state is State.OFFERED:  # a bystander of a request that was complete
            self._step(leg, Step.ABORT)

    def _step(self, leg: Leg, step: Step) -> None:
        leg.state = advance(DECODE, leg.state, step)
        if leg.state in SETTLED:
            del leg.peer.legs[leg.transfer]
            self._review(leg.request)

    def _review(self, request: Request) -> None:
        if not request.ended:
            if request.target:
                covered = request.gaps is not None and not request.gaps
                if covered and all(leg.state is State.DONE for leg in request.senders):
                    self._end(request)
            elif not request.claimed and all(leg.state in SETTLED for leg in request.legs):
                self._end(request)  # only bystanders knew of it
        if request.target and request.settled:
            request.target.hold.quarantine(False)
            if request.released and self.holding.pop(request, True) is None:
                request.target.hold.lift()
        request.changed.notify()

    def _end(self, request: Request) -> None:
        request.ended = self._clock()
        self.on_end(request)
        self.lobby.leave(request)
        self.open[request.id].remove(request)
        if not self.open[request.id]:
            del self.open[request.id]
        for peer in request.unheard_sources():
            peer.send(
                messages.failure(Withdraw, request.error, request_id=request.id)
                if request.error
                else Withdraw(request_id=request.id, error="", reason="")
            )
        for peer in request.sources:
            peer.waiters -= 1
        request.ending.notify()
        self._changed.notify()


def _token_mismatch(request_id: str, offered: int | None, expected: int | None) -> SpecMismatch:
    return SpecMismatch(
        f"Request {request_id!r} is offered with {offered} tokens, and decode expects {expected}."
    )
