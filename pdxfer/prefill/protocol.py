"""Every decision that prefill makes about a request.

A request goes to each rank of one decode replica, and the part for one rank is a leg. A leg that
succeeds has these messages, of which Finish may come at any time after the Offer:

    prefill                          decode
       Offer   ------------------>           a request id, and its tokens
               <------------------   Grant   the blocks to write; the engine starts sending
       Finish  ------------------>           the caller gave every layer
               <------------------   Done    every byte has landed

Either side may send Abort instead. Prefill then stops its engine, and answers with Stopped, which
tells decode that no write can follow.

Everything here runs under the role's lock, and nothing waits.
"""

import logging
import math
import time
from collections.abc import Sequence

from pdxfer.errors import (
    Aborted,
    InvalidArgument,
    Overloaded,
    PdxferError,
    PeerLost,
    PeerUnreachable,
    ProtocolError,
    Timeout,
    copy_of,
)
from pdxfer.prefill.request import DecodePeer, PrefillLeg, PrefillRequest
from pdxfer.transport.data._ucx import Event, EventKind
from pdxfer.transport.stats import Tally
from pdxfer.transport.wire import messages
from pdxfer.transport.wire.codec import EMPTY_MAPPING
from pdxfer.transport.wire.failures import Clock, FailedRequest, RecentFailures
from pdxfer.transport.wire.messages import (
    Abort,
    Done,
    Finish,
    Grant,
    Offer,
    Renew,
    Stopped,
    Want,
    Withdraw,
)
from pdxfer.transport.wire.routes import MissingRanks, Rank
from pdxfer.transport.wire.states import PREFILL, SETTLED, State, Step, advance
from pdxfer.waiting import Signal

log = logging.getLogger(__name__)

MAX_WANTS = 1 << 16
# Puts cannot be taken back one by one. A peer that accepts none for this long is cut off.
_STOP_SECONDS = 5.0


class PrefillProtocol:
    def __init__(
        self, rank: Rank, tally: Tally, timeout: float, clock: Clock = time.monotonic
    ) -> None:
        self.rank, self.tally, self._timeout, self._clock = rank, tally, timeout, clock
        self.drained = Signal()
        # These two dicts serve as sets that keep their order.
        self.open: dict[PrefillRequest, None] = {}
        """The requests that have not ended."""
        self._stopping: dict[PrefillRequest, None] = {}
        """The requests that have failed, and whose source the engine may still be reading."""
        # Where decode is the side that dials, it asks for a request by its id, with a Want. The
        # request and the Want may come in either order, and either may fail before the other.
        self._unaddressed: dict[str, list[PrefillRequest]] = {}
        self._wants: dict[str, list[DecodePeer]] = {}
        self._failed_here = RecentFailures(timeout, clock)
        self._failed_in_decode = RecentFailures(timeout, clock)
        self._needless: dict[str, float] = {}
        """Requests that decode has completed, of which this rank owes nothing, and since when."""

    @property
    def in_flight(self) -> int:
        return len(self.open)

    @property
    def wanted(self) -> list[str]:
        return list(self._wants)

    # What the caller does.

    def begin(self, request: PrefillRequest, peers: Sequence[DecodePeer] | None) -> None:
        """Offers a request to `peers`, or with None to the ranks that ask for it."""
        request.began_at, request.addressed = self._clock(), peers is not None
        request.source.hold()
        self.open[request] = None
        if peers is not None:
            for peer in peers:
                self._offer(request, peer)
            return self._check_ranks(request)
        self._unaddressed.setdefault(request.id, []).append(request)
        if (earlier := self._failed_here.get(request.id)) and not earlier.told:
            self._failed_here.forget(request.id)  # This is a retry that nobody need hear about.
        for peer in self._wants.pop(request.id, []):
            self._serve(peer, request.id)
        request.covered |= self._needless.pop(request.id, None) is not None
        if withdrawn := self._failed_in_decode.get(request.id):
            self._failed_in_decode.forget(request.id)
            self.fail(request, withdrawn.error)
            if failure := self._failed_here.get(request.id):
                failure.told += withdrawn.told

    def note_layer(self, request: PrefillRequest, layer: int) -> None:
        """Records when a layer was given. It alone needs no lock, as a forward pass calls it."""
        since, request.last_layer_at = request.last_layer_at, self._clock()
        if trace := self.tally.trace:
            since = since or request.began_at
            trace.add(request.id, "compute", int(layer), since, request.last_layer_at)

    def finish(self, request: PrefillRequest, result: bytes, lease: float) -> None:
        """The caller has given every layer. Decode has `lease` seconds to take the rest."""
        request.lease, request.deadline = lease, self._clock() + lease
        if request.result is None and not request.ended:
            request.result = result
            for leg in request.legs:
                if leg.state not in SETTLED:
                    leg.peer.send(Finish(transfer=leg.number, result=result))
            self._finish_if_settled(request)

    def fail(self, request: PrefillRequest, error: PdxferError) -> None:
        """Ends a request on both sides. It is finished once the engine has stopped reading."""
        if request.ended:
            return
        log.info("Request %r failed: %s", request.id, error)
        request.error = copy_of(error)
        self._stopping[request] = None
        self._end(request)
        if not request.addressed and not request.covered:
            told = [leg.peer.rank.position for leg in request.legs]
            self._failed_here.add(
                request.id, FailedRequest(error, told, tokens=request.source.tokens)
            )
        for leg in request.legs:
            if leg.state not in SETTLED:
                leg.peer.send(messages.failure(Abort, error, transfer=leg.number))
                self._step(leg, Step.ABORT)
                if leg.state is State.STOPPING and leg.peer.link:
                    leg.peer.link.stop(leg.number)
        self._finish_if_settled(request)

    def check_lease(self, request: PrefillRequest) -> None:
        """Fails a request whose lease has run out, and says what it was still waiting for."""
        if request.ended or self._clock() < request.deadline:
            return
        waits = [_awaited(leg) for leg in request.legs if leg.state not in SETTLED]
        missing = self._missing_ranks(request)
        if missing or not request.legs:
            waits.append(f"nothing has come from {missing or 'any decode'}")
        silent = [leg.peer for leg in request.legs if not leg.peer.negotiated]
        for peer in silent:
            peer.wanted_at = -math.inf  # Dialling stops, unless others still wait for it.
        late = f"Request {request.id!r} is not done after {request.lease:g} s: {'; '.join(waits)}."
        self.fail(request, PeerUnreachable(late) if silent else Timeout(late))

    # What happens to the role. Peers calls these.

    def on_hello(self, peer: DecodePeer) -> None:
        for request in [leg.request for leg in peer.legs.values()]:
            self._check_ranks(request)

    def on_message(self, peer: DecodePeer, message: messages.Message) -> None:
        match message:
            case Grant() | Done() | Abort() if message.transfer not in peer.legs:
                pass  # It crossed with our Abort.
            case Grant():
                self._on_grant(peer.legs[message.transfer], message)
            case Done():
                self._on_done(peer.legs[message.transfer])
            case Abort():
                request = peer.legs[message.transfer].request
                self.fail(
                    request, message.as_error(f"{peer} ended request {request.id!r}", Aborted)
                )
            case Want():
                self._on_want(peer, message.request_id)
            case Withdraw():
                self._on_withdraw(peer, message)
            case Renew():
                for request in self._unaddressed.get(message.request_id, ()):
                    request.deadline = self._clock() + request.lease
            case _:
                kind = type(message).__name__
                raise ProtocolError(f"{peer} sent {kind}, which is not its to send.")

    def on_event(self, peer: DecodePeer, event: Event) -> None:
        """The engine has stopped reading for one leg, or for all the legs to a peer."""
        if event.kind is EventKind.stopped and (leg := peer.legs.get(event.leg)):
            self._step(leg, Step.ENGINE_STOPS)
        elif event.kind is EventKind.closed:
            peer.close_link()
            for leg in list(peer.legs.values()):
                self._step(leg, Step.ENGINE_STOPS)

    def on_drop(self, peer: DecodePeer, error: PdxferError) -> None:
        for request_id in [wanted for wanted, peers in self._wants.items() if peer in peers]:
            self._forget_want(peer, request_id)
        for leg in list(peer.legs.values()):
            if leg.state is State.OFFERED and peer.has_no_data:
                self._step(leg, Step.COMPLETE)  # It was owed nothing, so nothing is lost.
            elif leg.state not in SETTLED:
                self.fail(leg.request, error)

    def on_tick(self) -> None:
        now = self._clock()
        self._failed_in_decode.expire()
        self._failed_here.expire()
        self._needless = {
            name: at for name, at in self._needless.items() if now < at + self._timeout
        }
        for request in [request for request in self.open if request.deadline <= now]:
            self.check_lease(request)
        for request in self._stopping:
            if now < request.ended_at + min(_STOP_SECONDS, self._timeout):
                break
            for leg in request.legs:
                if leg.state not in SETTLED:
                    leg.peer.drop_at = -math.inf, PeerLost(f"{leg.peer} has stopped taking data.")

    def on_close(self, error: PdxferError) -> None:
        for request in list(self.open):
            self.fail(request, error)

    # The steps of a leg.

    def _offer(self, request: PrefillRequest, peer: DecodePeer) -> None:
        number = peer.last_leg_number = peer.last_leg_number + 1
        leg = peer.legs[number] = PrefillLeg(request, peer, number)
        request.legs.append(leg)
        request.unsettled_legs += 1
        tokens, metadata = request.source.tokens, request.metadata
        peer.send(Offer(transfer=number, request_id=request.id, tokens=tokens, metadata=metadata))
        if request.result is not None:
            peer.send(Finish(transfer=number, result=request.result))

    def _on_grant(self, leg: PrefillLeg, grant: Grant) -> None:
        if leg.state is not State.OFFERED:
            return None  # It is a repeat.
        if not leg.peer.link:
            raise ProtocolError(f"{leg.peer} sent a grant, and has no data path.")
        try:
            leg.send = leg.peer.link.start(leg.request.source, grant)
        except PdxferError as error:
            return self.fail(leg.request, error)
        leg.request.granted_at, leg.cached_tokens = self._clock(), grant.cached_tokens
        self._step(leg, Step.GRANT)

    def _on_done(self, leg: PrefillLeg) -> None:
        # Believing an early Done would free the source while the engine still reads it.
        written = leg.send.written if leg.send else leg.peer.has_no_data
        if not written or leg.request.result is None:
            early = f"{leg.peer} calls request {leg.request.id!r} done, and it is not."
            return self.fail(leg.request, ProtocolError(early))
        self._step(leg, Step.COMPLETE)

    def _step(self, leg: PrefillLeg, step: Step) -> None:
        leg.state = advance(PREFILL, leg.state, step)
        if leg.state in SETTLED:
            request = leg.request
            del leg.peer.legs[leg.number], leg.request
            request.unsettled_legs -= 1
            if leg.state is State.FAILED:
                leg.peer.send(Stopped(transfer=leg.number))
            self._finish_if_settled(request)

    def _finish_if_settled(self, request: PrefillRequest) -> None:
        """This is the one place that lets go of a request's source."""
        if request.unsettled_legs or request.finished:
            return
        if not request.ended and request.covered and request.result is not None:
            self._end(request)
        if request.ended:
            self._stopping.pop(request, None)
            request.source.release()
            request.finished = True
            request.finishes.notify()

    def _end(self, request: PrefillRequest) -> None:
        request.ended, request.ended_at = True, self._clock()
        del self.open[request]
        if not request.addressed:
            self._unaddressed[request.id].remove(request)
            if not self._unaddressed[request.id]:
                del self._unaddressed[request.id]
        self.tally.add(request.id, request.stats, request.error)
        if trace := self.tally.trace:
            for leg in request.legs:
                if send := leg.send:
                    trace.add_transfer(request.id, str(leg.peer), send.began, send.ended)
        request.finishes.notify()
        if not self.open:
            self.drained.notify()

    # Which ranks a request goes to.

    def _missing_ranks(self, request: PrefillRequest) -> MissingRanks | None:
        """None until some decode rank has said hello, which shows how decode is split."""
        positions = frozenset(leg.peer.rank.position for leg in request.legs if leg.peer.negotiated)
        return self.rank.missing_ranks(positions) if positions else None

    def _check_ranks(self, request: PrefillRequest) -> None:
        """Once all its peers have said hello, sees whether they make up a whole replica."""
        if not all(leg.peer.negotiated for leg in request.legs):
            return None
        missing = self._missing_ranks(request)
        if request.addressed:
            positions = [leg.peer.rank.position for leg in request.legs]
            if not all(one.can_share_replica(positions[:at]) for at, one in enumerate(positions)):
                names = ", ".join(str(leg.peer) for leg in request.legs)
                error = InvalidArgument(f"`to` must be the ranks of one replica, and has {names}.")
                return self.fail(request, error)
            if missing:
                return self.fail(request, InvalidArgument(f"`to` lacks the address of {missing}."))
        request.covered = not missing
        self._finish_if_settled(request)

    def _on_want(self, peer: DecodePeer, request_id: str) -> None:
        position = peer.rank.position
        withdrawn = self._failed_in_decode.get(request_id)
        if withdrawn and not position.can_share_replica(withdrawn.told):
            self._failed_in_decode.forget(request_id)  # The rank that gave up is trying again.
        failure = self._failed_here.get(request_id)
        if not failure or not position.can_share_replica(failure.told):
            return self._serve(peer, request_id)
        # This rank comes too late. It is told of the failure through a leg that ends at once.
        failure.told.append(position)
        number = peer.last_leg_number = peer.last_leg_number + 1
        tokens = failure.tokens
        peer.send(
            Offer(transfer=number, request_id=request_id, tokens=tokens, metadata=EMPTY_MAPPING)
        )
        peer.send(messages.failure(Abort, failure.error, transfer=number))
        peer.send(Stopped(transfer=number))

    def _serve(self, peer: DecodePeer, request_id: str) -> None:
        """Offers a request to a rank that wants it, now or as soon as the caller sends it."""
        for request in self._unaddressed.get(request_id, ()):
            if peer.rank.position.can_share_replica(leg.peer.rank.position for leg in request.legs):
                self._offer(request, peer)
                return self._check_ranks(request)
        if len(self._wants) >= MAX_WANTS:
            raise Overloaded(f"{MAX_WANTS} requests are wanted already, and none was sent.")
        if peer not in self._wants.setdefault(request_id, []):
            self._wants[request_id].append(peer)

    def _on_withdraw(self, peer: DecodePeer, message: Withdraw) -> None:
        # If an offer has left already, decode answers that instead.
        if not self._forget_want(peer, message.request_id):
            return
        if message.error:
            error = message.as_error(f"{peer} ended request {message.request_id!r}", Aborted)
            self._failed_in_decode.add(
                message.request_id, FailedRequest(error, [peer.rank.position])
            )
        elif (
            not self.rank.missing_ranks(frozenset([peer.rank.position]))
            and len(self._needless) < MAX_WANTS
        ):
            self._needless[message.request_id] = self._clock()

    def _forget_want(self, peer: DecodePeer, request_id: str) -> bool:
        """Says whether the peer was still waiting for the request."""
        peers = self._wants.get(request_id, [])
        if peer not in peers:
            return False
        peers.remove(peer)
        if not peers:
            del self._wants[request_id]
        return True


def _awaited(leg: PrefillLeg) -> str:
    if not leg.peer.negotiated:
        return f"{leg.peer} has not answered"
    return f"{leg.peer} has not {'had it all' if leg.send else 'granted it'}"
