"""Joins decode's protocol to its peers, sets up the data path from each, and ends quarantines."""

import functools
import itertools
import logging
import threading
import time

from pdxfer.cache.pool import KVPool, memory_of
from pdxfer.decode.link import ReceiveLink
from pdxfer.decode.protocol import DecodeProtocol
from pdxfer.decode.request import Leg, PrefillPeer, Request
from pdxfer.errors import ChecksumMismatch, PdxferError
from pdxfer.transport.data import _ucx
from pdxfer.transport.data.contexts import ucx_errors
from pdxfer.transport.options import Options
from pdxfer.transport.peer import Negotiated
from pdxfer.transport.peers import Peers
from pdxfer.transport.stats import Tally
from pdxfer.transport.trace import Trace
from pdxfer.transport.wire.messages import Message, Ready
from pdxfer.transport.wire.states import Step

log = logging.getLogger(__name__)

# How long closing waits for writers on this host to stop. The quarantine goes on without it.
_CLOSE_SECONDS = 2.0


class DecodeBoard(Peers[ReceiveLink, Leg]):
    role = "decode"

    def __init__(self, pool: KVPool, options: Options, max_pending: int) -> None:
        super().__init__(pool, options)
        self.inbox = DecodeProtocol(self.rank, self.changed, options.timeout, max_pending)
        self.inbox.on_end = functools.partial(_record, self.tally, self.trace)
        self._wardens: set[threading.Thread] = set()
        memory_of(pool).blocks.on_free.add(self.inbox.lobby.wake_line)

    def shut_down(self) -> None:
        super().shut_down()
        memory_of(self.fabric.pool).blocks.on_free.discard(self.inbox.lobby.wake_line)
        deadline = time.monotonic() + min(_CLOSE_SECONDS, self.options.timeout)
        for warden in tuple(self._wardens):
            warden.join(max(deadline - time.monotonic(), 0))

    def _on_hello(self, peer: PrefillPeer, terms: Negotiated) -> None:
        if terms.route:
            self._build(
                peer,
                lambda interface: ReceiveLink(self.fabric, terms, interface),
                lambda link: peer.send(link.keys),
            )

    def _on_message(self, peer: PrefillPeer, message: Message) -> None:
        if isinstance(message, Ready) and peer.link:
            with ucx_errors():
                self._run_link(peer, peer.link.run(self.engine, message))
        else:
            self.inbox.on_message(peer, message)

    def _on_event(self, peer: PrefillPeer, kind: _ucx.EventKind, transfer: int, text: str) -> None:
        match kind:
            case _ucx.EventKind.landed:
                self.inbox.on_landed(peer, transfer)
            case _ucx.EventKind.stopped:
                self.inbox.on_step(peer, transfer, Step.ENGINE_STOPS)
            case _ucx.EventKind.connected:
                self.inbox.on_connected(peer)
            case _ucx.EventKind.corrupt:
                self._on_corrupt(peer, transfer, int(text))
            case _ucx.EventKind.closed:
                self._on_cut(peer)

    def _on_drop(self, peer: PrefillPeer, error: PdxferError) -> None:
        self.inbox.on_drop(peer, error)

    def _abort_all(self, error: PdxferError) -> None:
        for request in [request for same_id in self.inbox.open.values() for request in same_id]:
            self.inbox.fail(request, error)
        for request in list(self.inbox.holding):
            # Blocks that decode allocated and filled are still its caller's to use, and release.
            if request.error or not (request.target and request.target.owned):
                self.inbox.release(request, error)
        self.inbox.offered.notify()

    def _expire(self) -> None:
        self.inbox.expire()

    def _on_corrupt(self, peer: PrefillPeer, transfer: int, piece: int) -> None:
        if (leg := peer.legs.get(transfer)) and peer.terms:
            part = peer.terms.route.parts[piece]
            error = ChecksumMismatch(
                f"Request {leg.request.id!r}: layer {part.layer}'s {part.tensor.name}, heads "
                f"{part.heads[0]} to {part.heads[-1]}, is not what {peer} sent."
            )
            log.error("%s", error)
            self.inbox.fail(leg.request, error)

    def _on_cut(self, peer: PrefillPeer) -> None:
        """The peer's UCX worker is gone, which stops any writer but one on this host."""
        link = peer.link
        assert link, "the engine closes only a link that it was given"

        def step_all(step: Step) -> None:
            for transfer in list(peer.legs):
                self.inbox.on_step(peer, transfer, step)

        def writer_stopped() -> None:
            step_all(Step.WRITER_STOPS)
            self._close_link(peer)

        def guard() -> None:
            # This thread keeps the tensors alive, also once the role and the pool are dropped.
            assert link.lifeline
            link.lifeline.wait_for_end(link.writer_on_gpu)
            with self.lock:
                writer_stopped()
            self._wardens.discard(warden)

        step_all(Step.ENGINE_STOPS)
        if not link.lifeline or not link.one_sided or not peer.legs:
            return writer_stopped()
        warden = threading.Thread(target=guard, name="pdxfer-quarantine", daemon=True)
        self._wardens.add(warden)
        warden.start()


def _record(tally: Tally, trace: Trace | None, request: Request) -> None:
    if request.claimed or request.senders:  # else it was only other ranks' request
        tally.add(request.id, request.stats, request.error)
    if trace:
        since = itertools.repeat(max(request.granted, request.offered))
        for leg in request.senders:
            if leg.grant:
                trace.add_transfer(request.id, str(leg.peer), since, leg.grant.landed_at)
