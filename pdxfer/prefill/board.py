"""Joins prefill's protocol to its peers, and sets up the data path to each."""

import functools
import logging
from io import FileIO

from pdxfer.cache.pool import KVPool
from pdxfer.errors import PdxferError, ProtocolError
from pdxfer.prefill.link import SendLink
from pdxfer.prefill.protocol import DecodePeer, Leg, PrefillProtocol, Request
from pdxfer.transport.data import _ucx
from pdxfer.transport.options import Options
from pdxfer.transport.peer import Negotiated
from pdxfer.transport.peers import Peers
from pdxfer.transport.stats import Tally
from pdxfer.transport.trace import Trace
from pdxfer.transport.wire.messages import Keys, Message

log = logging.getLogger(__name__)


class PrefillBoard(Peers[SendLink, Leg]):
    role = "prefill"

    def __init__(self, pool: KVPool, options: Options) -> None:
        super().__init__(pool, options)
        self.outbox = PrefillProtocol(self.rank, self.changed, options.timeout)
        self.outbox.on_end = functools.partial(_record, self.tally, self.trace)

    def _on_hello(self, peer: DecodePeer, terms: Negotiated) -> None:
        self.outbox.on_hello(peer)

    def _on_message(self, peer: DecodePeer, message: Message) -> None:
        if isinstance(message, Keys) and peer.terms and not peer.has_no_data:
            self._link(peer, peer.terms, message)
        else:
            self.outbox.on_message(peer, message)

    def _on_event(self, peer: DecodePeer, kind: _ucx.EventKind, transfer: int, text: str) -> None:
        if kind is _ucx.EventKind.stopped:
            self.outbox.on_stopped(peer, transfer)
        elif kind is _ucx.EventKind.closed and peer.link:
            self._close_link(peer)
            for unsettled in list(peer.legs):
                self.outbox.on_stopped(peer, unsettled)

    def _on_drop(self, peer: DecodePeer, error: PdxferError) -> None:
        self.outbox.on_drop(peer, error)

    def _abort_all(self, error: PdxferError) -> None:
        for request in list(self.outbox.in_flight):
            self.outbox.fail(request, error)

    def _expire(self) -> None:
        self.outbox.expire()

    def _link(self, peer: DecodePeer, terms: Negotiated, keys: Keys) -> None:
        lifeline, fds = None, list[int]()
        if keys.token is not None:
            if not peer.rendezvous:
                raise ProtocolError(f"{peer} claims a rendezvous that it was not given.")
            lifeline, fds = peer.rendezvous.accept(keys.token)
        peer.close_rendezvous()
        memfds = [FileIO(fd, "r+") for fd in fds]

        def make(interface: str) -> SendLink:
            try:
                return SendLink(self.fabric, terms, keys, interface, lifeline, memfds)
            finally:
                for file in memfds:
                    file.close()

        def run(link: SendLink) -> None:
            ready = link.ready_message()
            self._run_link(peer, link.run(self.engine))
            peer.send(ready)
            log.info("The lane to %s is %s.", peer, link.lanes)

        self._build(peer, make, run)


def _record(tally: Tally, trace: Trace | None, request: Request) -> None:
    tally.add(request.id, request.stats, request.error)
    if trace:
        for leg in request.legs:
            if send := leg.send:
                trace.add_transfer(request.id, str(leg.peer), send.began, send.ended)
