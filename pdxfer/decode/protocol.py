"""Every decision that decode makes about a request. prefill/protocol.py shows the messages.

The rule that matters most is when a request's blocks go back. They stay held until the caller has
released them and every leg has settled. A leg that fails settles only when both our own engine and
the remote writer are known to have stopped, and until then its blocks are in quarantine. A time-out
never ends that.

Everything here runs under the role's lock, and nothing waits.
"""

import itertools
import logging
import time
from collections.abc import Callable, Sequence

from pdxfer.cache.pool import KVPool
from pdxfer.decode.destination import Destination
from pdxfer.decode.request import DecodeLeg, DecodeRequest, PrefillPeer
from pdxfer.decode.waiting_offers import WaitingOffers
from pdxfer.errors import (
    Aborted,
    ChecksumMismatch,
    InvalidState,
    OutOfBlocks,
    Overloaded,
    PdxferError,
    ProtocolError,
    SpecMismatch,
    Timeout,
    copy_of,
)
from pdxfer.transport.data._ucx import Event, EventKind
from pdxfer.transport.stats import Tally
from pdxfer.transport.wire import messages
from pdxfer.transport.wire.codec import unpack_mapping
from pdxfer.transport.wire.failures import Clock, FailedRequest, RecentFailures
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
from pdxfer.transport.wire.routes import Rank
from pdxfer.transport.wire.states import DECODE, SETTLED, State, Step, advance
from pdxfer.waiting import Signal

log = logging.getLogger(__name__)

MAX_LEGS_OF_A_PEER = 1 << 16


class DecodeProtocol:
    def __init__(
        self,
        rank: Rank,
        pool: KVPool,
        tally: Tally,
        timeout: float,
        max_pending: int,
        clock: Clock = time.monotonic,
    ) -> None:
        self.rank, self.tally, self._pool = rank, tally, pool
        self._timeout, self._clock = timeout, clock
        self.open: dict[str, list[DecodeRequest]] = {}
        """The requests that have not ended, by id. An id that is used again names a new one."""
        self.holding: dict[DecodeRequest, None] = {}
        """The requests that hold blocks, oldest first."""
        self.waiting = WaitingOffers(max_pending, timeout, clock)
        self.offered = Signal()
        """Wakes one waiter for each offer that the caller can claim."""
        self.in_flight = 0
        self.drained = Signal()
        self.unstopped_writers = 0
        """How many dropped peers on this host may still be writing."""
        self.writer_stopped = Signal()
        self._failed = RecentFailures(timeout, clock)
        self._is_serving_queue = False

    # What the caller does.

    def check_unexpected(self, request_id: str) -> None:
        if any(request.claimed for request in self.open.get(request_id, ())):
            raise InvalidState(f"Request {request_id!r} is expected already, and has not ended.")

    def ask(
        self,
        request_id: str,
        sources: Sequence[PrefillPeer],
        destination: Destination | None = None,
    ) -> DecodeRequest:
        """Claims a request that prefill may or may not have offered, and may grant it blocks."""
        offered = self.open.get(request_id)
        request = offered[0] if offered else self._open(request_id)
        self._claim(request)
        self._stop_waiting(request)
        request.sources = list(sources)
        for peer in sources:
            peer.waiters += 1
        if (failure := self._failed.get(request_id)) and not request.senders:
            if not failure.claimed:  # Prefill gave up before decode's caller came.
                failure.claimed = True
                self.fail(request, failure.error)
            elif not failure.told:
                self._failed.forget(request_id)
        if destination:
            if request.tokens not in (None, destination.tokens):
                self.fail(request, _token_mismatch(request_id, request.tokens, destination.tokens))
            request.tokens = destination.tokens
        # Asking comes before the grant, which at once completes a rank that has no cache.
        if not request.ended:
            for peer in request.unheard_sources():
                peer.send(Want(request_id=request_id))
        if destination:
            self.grant(request, destination)
        return request

    def claim_next(self) -> DecodeRequest | None:
        """The oldest offer that the caller has not seen."""
        if not self.waiting.unclaimed:
            return None
        request, _ = self.waiting.unclaimed.popitem(last=False)
        self._claim(request)
        return request

    def grant(self, request: DecodeRequest, destination: Destination) -> None:
        """Gives a request its blocks, and tells each sender that has offered it."""
        request.destination, request.granted_at = destination, self._clock()
        self.holding[request] = None
        self._stop_waiting(request)
        for leg in request.senders:
            self._start(leg)
        self._finish_if_settled(request)

    def queue_for_blocks(self, request: DecodeRequest, cached_tokens: int, timed: bool) -> None:
        """Grants the pool's blocks in turn. A `timed` caller keeps the deadline itself."""
        if not request.ended:
            if timed:
                self.waiting.deadlines.pop(request, None)
            self.waiting.block_queue[request] = cached_tokens
            self.serve_block_queue()
        if request in self.waiting.block_queue:
            shortage = Destination.shortage(self._pool, request.tokens or 0)
            if shortage.too_large:
                too_large = f"Request {request.id!r} is larger than the whole pool"
                self.fail(request, OutOfBlocks(f"{too_large}: it needs {shortage.text}."))

    def await_collection(self, request: DecodeRequest, is_uncollected: bool) -> None:
        """While this is set, a failure gives the blocks back: the caller cannot release them."""
        request.is_uncollected = is_uncollected

    def serve_block_queue(self) -> None:
        """Called whenever blocks have become free, or the first in the queue has left it."""
        if self._is_serving_queue:
            return
        self._is_serving_queue = True
        try:
            while self.waiting.block_queue:
                request, cached_tokens = next(iter(self.waiting.block_queue.items()))
                try:
                    destination = Destination.allocate(
                        self._pool, request.tokens or 0, cached_tokens
                    )
                except PdxferError as error:
                    self.fail(request, error)
                    continue
                if not destination:
                    break
                self.grant(request, destination)
        finally:
            self._is_serving_queue = False

    def set_deadline(self, request: DecodeRequest, seconds: float) -> None:
        request.deadline = self._clock() + seconds, seconds

    def time_out(
        self, request: DecodeRequest, seconds: float, lacks: str = "all its layers"
    ) -> None:
        """Fails a request whose caller will wait no longer, and says what it was waiting for."""
        name = f"Request {request.id!r}"
        if request.destination:
            late = f"{name} lacks {lacks} after {seconds:g} s: {request.awaited()}."
            self.fail(request, Timeout(late))
        elif request in self.waiting.block_queue:
            needs = Destination.shortage(self._pool, request.tokens or 0).text
            self.fail(request, OutOfBlocks(f"{name} needs {needs} after {seconds:g} s in line."))
        else:
            late = f"Decode granted no blocks to request {request.id!r} in {seconds:g} s."
            self.fail(request, Timeout(late))

    def fail(self, request: DecodeRequest, error: PdxferError) -> None:
        """Ends a request on both sides. Blocks that may still be written go into quarantine."""
        if request.ended:
            return
        log.info("Request %r failed: %s", request.id, error)
        request.error = copy_of(error)
        request.wants_release |= request.is_uncollected
        self._end(request)
        if not self._failed.get(request.id) or request.legs:
            told = [leg.peer.rank.position for leg in request.legs]
            self._failed.add(request.id, FailedRequest(error, told, claimed=request.claimed))
        for leg in request.legs:
            if leg.state not in SETTLED:
                leg.peer.send(messages.failure(Abort, error, transfer=leg.number))
                self._step(leg, Step.ABORT)
            if leg.state is State.REVOKING and leg.peer.link:
                leg.peer.link.stop(leg.number)
                if not leg.peer.link.one_sided:  # Only our own engine writes the pool.
                    self._step(leg, Step.WRITER_STOPS)
        if request.destination and not request.settled:
            request.destination.hold.quarantine(True)
        self._finish_if_settled(request)

    def release(
        self,
        request: DecodeRequest,
        cause: PdxferError,
        is_still_read: Callable[[], bool] | None = None,
    ) -> None:
        """The blocks go back now, or as soon as nothing can touch them. May be called again."""
        if not request.wants_release:
            request.wants_release, request.is_still_read = True, is_still_read
        self.fail(request, cause)
        self._finish_if_settled(request)

    def check_readers(self, request: DecodeRequest) -> None:
        """A GPU cannot say when it has passed an event, so somebody must keep asking."""
        if request.is_still_read:
            self._finish_if_settled(request)

    # What happens to the role. Peers calls these.

    def on_hello(self, peer: PrefillPeer) -> None:
        """There is nothing to do before its link is connected, or it offers a request."""

    def on_message(self, peer: PrefillPeer, message: messages.Message) -> None:
        match message:
            case Offer():
                self._on_offer(peer, message)
            case Finish() | Abort() | Stopped() if message.transfer not in peer.legs:
                pass  # It crossed with our Abort or Done.
            case Finish():
                self._on_finish(peer.legs[message.transfer], message.result)
            case Abort():
                leg = peer.legs[message.transfer]
                context = f"{peer} ended request {leg.request.id!r}"
                self._abandon(leg, message.as_error(context, Aborted))
            case Stopped():
                leg = peer.legs[message.transfer]
                if not leg.request.error:
                    early = f"{peer} stopped request {leg.request.id!r} without aborting it."
                    self._abandon(leg, ProtocolError(early))
                if leg.state not in SETTLED:
                    self._step(leg, Step.WRITER_STOPS)
            case _:
                kind = type(message).__name__
                raise ProtocolError(f"{peer} sent {kind}, which is not its to send.")

    def on_event(self, peer: PrefillPeer, event: Event) -> None:
        leg = peer.legs.get(event.leg)
        match event.kind:
            case EventKind.landed if leg:
                leg.request.changed.notify()
                self._complete(leg)
            case EventKind.stopped if leg:
                self._step(leg, Step.ENGINE_STOPS)
            case EventKind.corrupt if leg:
                self._on_corrupt(leg, event.piece)
            case EventKind.connected:
                for waiting in list(peer.legs.values()):
                    self._start(waiting)
            case EventKind.closed:
                self._on_link_closed(peer)

    def on_drop(self, peer: PrefillPeer, error: PdxferError) -> None:
        for leg in list(peer.legs.values()):
            if peer.has_no_data and leg.state not in SETTLED:
                self._step(leg, Step.COMPLETE)  # It owed nothing, so nothing is lost.
            elif leg.state not in SETTLED:
                self.fail(leg.request, error)
        if peer.waiters and not peer.has_no_data:
            for request in self._open_requests():
                if peer in request.unheard_sources():
                    self.fail(request, error)

    def on_tick(self) -> None:
        now = self._clock()
        self._failed.expire()
        for request in self.waiting.overdue():
            self.time_out(request, self._timeout)
        for request in list(self.holding):
            if request.deadline[0] <= now and not request.ended:
                self.time_out(request, request.deadline[1])
            self.check_readers(request)

    def on_close(self, error: PdxferError) -> None:
        self.waiting.block_queue.clear()
        for request in self._open_requests():
            self.fail(request, error)
        for request in list(self.holding):
            # Blocks that decode allocated and filled are still its caller's to use, and release.
            if request.error or not (request.destination and request.destination.owned):
                self.release(request, error)
        self.offered.notify()

    # The end of a quarantine.

    def _on_link_closed(self, peer: PrefillPeer) -> None:
        """The peer was dropped, and now our engine has let go of its link.

        That closed our sockets or UCX worker, which stops any writer across a network. Nothing
        stops a writer on this host, so its blocks stay in quarantine until it closes or dies.
        """
        link = peer.link
        assert link, "the engine closes only a link that it was given"
        for leg in list(peer.legs.values()):
            self._step(leg, Step.ENGINE_STOPS)
        self.unstopped_writers += 1
        if peer.legs and link.one_sided and link.on_this_host:
            link.when_writer_stops(lambda: self._on_writer_stopped(peer))
        else:
            self._on_writer_stopped(peer)

    def _on_writer_stopped(self, peer: PrefillPeer) -> None:
        for leg in list(peer.legs.values()):
            self._step(leg, Step.WRITER_STOPS)
        peer.close_link()
        self.unstopped_writers -= 1
        self.writer_stopped.notify()

    # The steps of a leg.

    def _on_offer(self, peer: PrefillPeer, offer: Offer) -> None:
        if offer.transfer <= peer.last_leg_number:
            return None  # It is a repeat.
        if len(peer.legs) >= MAX_LEGS_OF_A_PEER:
            raise ProtocolError(f"{peer} has more than {MAX_LEGS_OF_A_PEER} requests open.")
        peer.last_leg_number = offer.transfer
        # Bad metadata drops the peer now, and so fails no caller later.
        unpack_mapping(offer.metadata)
        if failure := self._failed.get(offer.request_id):
            if peer.rank.position.can_share_replica(failure.told):  # This rank comes too late.
                failure.told.append(peer.rank.position)
                return peer.send(messages.failure(Abort, failure.error, transfer=offer.transfer))
            failure.claimed = True  # This is a retry, which expect() must not take for the old one.

        request = self._request_for(peer, offer.request_id)
        leg = peer.legs[offer.transfer] = DecodeLeg(request, peer, offer.transfer)
        request.legs.append(leg)
        if not peer.has_no_data:
            request.senders.append(leg)
        heard = frozenset(other.peer.rank.position for other in request.senders or request.legs)
        request.missing_ranks = self.rank.missing_ranks(heard)
        if not peer.has_no_data:
            try:
                self._admit(leg, offer)
            except PdxferError as error:
                self.fail(request, error)
        self._finish_if_settled(request)

    def _request_for(self, peer: PrefillPeer, request_id: str) -> DecodeRequest:
        """The open request with this id that still lacks this rank, or else a new one."""
        for request in self.open.get(request_id, ()):
            others = (leg.peer.rank.position for leg in request.senders)
            if peer.rank.position.can_share_replica(others) and peer in (request.sources or [peer]):
                return request
        return self._open(request_id)

    def _admit(self, leg: DecodeLeg, offer: Offer) -> None:
        request = leg.request
        if request.tokens not in (None, offer.tokens):
            raise _token_mismatch(request.id, offer.tokens, request.tokens)
        if len(request.senders) == 1:
            request.tokens, request.metadata = offer.tokens, offer.metadata
            request.offered_at = self._clock()
            if not request.claimed:
                self.waiting.add(request, len(offer.metadata))
                self.offered.notify_one()
        self._start(leg)

    def _start(self, leg: DecodeLeg) -> None:
        """Sends a leg's grant, if its request has blocks and its link is connected."""
        peer, request = leg.peer, leg.request
        if leg.state is not State.OFFERED or not peer.connected or not peer.link:
            return
        if destination := request.destination:
            try:
                leg.grant = peer.link.start(leg.number, destination)
            except PdxferError as error:
                self.fail(request, error)
                return
            self._step(leg, Step.GRANT)
            cached, ids = destination.cached_tokens, destination.packed_ids
            peer.send(Grant(transfer=leg.number, cached_tokens=cached, block_ids=ids))
            request.changed.notify()  # Whoever awaits a layer can now watch the grant.
            self._complete(leg)  # A full hit has nothing to wait for.

    def _on_finish(self, leg: DecodeLeg, result: bytes) -> None:
        if leg.result is not None:
            return None  # It is a repeat.
        unpack_mapping(result)
        kept = b"" if leg.peer.has_no_data else result
        try:
            self.waiting.charge(leg.request, len(kept))
        except Overloaded as error:
            return self.fail(leg.request, error)
        leg.result, leg.request.finish_came_at = kept, self._clock()
        self._complete(leg)

    def _complete(self, leg: DecodeLeg) -> None:
        """A leg is done when all its bytes have landed and its Finish has come, in either order."""
        if leg.state is State.WRITING and leg.grant and leg.grant.complete:
            self._step(leg, Step.LAND)
        if leg.result is not None and (leg.state is State.LANDED or leg.peer.has_no_data):
            leg.peer.send(Done(transfer=leg.number))
            self._step(leg, Step.COMPLETE)

    def _on_corrupt(self, leg: DecodeLeg, number: int) -> None:
        assert leg.peer.negotiated
        piece = leg.peer.negotiated.route.pieces[number]
        error = ChecksumMismatch(
            f"Request {leg.request.id!r}: layer {piece.layer}'s {piece.tensor.name}, heads "
            f"{piece.heads[0]} to {piece.heads[-1]}, is not what {leg.peer} sent."
        )
        log.error("%s", error)
        self.fail(leg.request, error)

    def _abandon(self, leg: DecodeLeg, error: PdxferError) -> None:
        self.fail(leg.request, error)
        if leg.state is State.OFFERED:  # It owed nothing, and the request was done without it.
            self._step(leg, Step.ABORT)

    def _step(self, leg: DecodeLeg, step: Step) -> None:
        leg.state = advance(DECODE, leg.state, step)
        if leg.state in SETTLED:
            request = leg.request
            del leg.peer.legs[leg.number], leg.request
            self._finish_if_settled(request)

    # The steps of a request.

    def _open(self, request_id: str) -> DecodeRequest:
        request = DecodeRequest(request_id)
        self.open.setdefault(request_id, []).append(request)
        return request

    def _open_requests(self) -> list[DecodeRequest]:
        return [request for same_id in self.open.values() for request in same_id]

    def _claim(self, request: DecodeRequest) -> None:
        request.claimed = True
        self.in_flight += 1

    def _stop_waiting(self, request: DecodeRequest) -> None:
        was_queued = request in self.waiting.block_queue
        self.waiting.remove(request)
        if was_queued:
            self.serve_block_queue()

    def _finish_if_settled(self, request: DecodeRequest) -> None:
        """Ends a request that has all it needs. This is the one place that lets go of blocks."""
        destination = request.destination
        if not request.ended:
            if destination:
                covered = request.missing_ranks is not None and not request.missing_ranks
                covered |= not self.rank.tables  # A stage without a cache needs no sender.
                if covered and all(leg.state is State.DONE for leg in request.senders):
                    self._end(request)
            elif not request.claimed and all(leg.state in SETTLED for leg in request.legs):
                self._end(request)  # Only ranks that owe this one nothing knew of it.
        if destination and not request.released and request.settled:
            if request.error:
                destination.hold.quarantine(False)
            if request.is_still_read and not request.is_still_read():
                request.is_still_read = None
            if request.wants_release and not request.is_still_read:
                del self.holding[request]
                destination.hold.lift()
                request.released = True
        request.changed.notify()

    def _end(self, request: DecodeRequest) -> None:
        request.ended, request.ended_at = True, self._clock()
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
        if request.claimed or request.senders:  # Otherwise it was only other ranks' request.
            self.tally.add(request.id, request.stats, request.error)
        if trace := self.tally.trace:
            since = itertools.repeat(max(request.granted_at, request.offered_at))
            for leg in request.senders:
                if leg.grant:
                    trace.add_transfer(request.id, str(leg.peer), since, leg.grant.landed_at)
        self.in_flight -= request.claimed
        if not self.in_flight:
            self.drained.notify()
        request.ends.notify()
        self._stop_waiting(request)


def _token_mismatch(request_id: str, offered: int | None, expected: int | None) -> SpecMismatch:
    return SpecMismatch(
        f"Request {request_id!r} is offered with {offered} tokens, and decode expects {expected}."
    )
