"""A role's data paths: builds a link for each peer, and runs them all on one native engine."""

import logging
import math
import socket
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from pdxfer.cache.pool import KVPool
from pdxfer.errors import PdxferError, ProtocolError, TransportError, Unsupported
from pdxfer.transport import descriptors
from pdxfer.transport.control.addresses import interface_for
from pdxfer.transport.control.reactor import Reactor
from pdxfer.transport.data import _ucx
from pdxfer.transport.data.contexts import UcxContexts, ucx_errors
from pdxfer.transport.data.ends import End, SocketEnd, socket_threads
from pdxfer.transport.data.probes import Probes
from pdxfer.transport.data.rings import Rings
from pdxfer.transport.data.tcp.connector import TcpConnector
from pdxfer.transport.options import Options
from pdxfer.transport.peer import AnyPeer, Link, LinkT, Negotiated, Peer

log = logging.getLogger(__name__)

EngineLink = _ucx.Sender | _ucx.Receiver


class Links:
    """Everything but the constructor and the two steps of closing runs under `lock`."""

    def __init__(self, pool: KVPool, options: Options, reactor: Reactor) -> None:
        self.lock, self._reactor, self._options = reactor.lock, reactor, options
        self.contexts = UcxContexts(pool, options.devices)
        self.rings = Rings(self.contexts.copier)
        self.probes = Probes(self.contexts.copier)
        self.tcp = TcpConnector(reactor, options, partial(_drop_soon, reactor))
        self.socket_threads = socket_threads()
        self.engine = _ucx.Engine()
        # Mapping or pinning a large pool takes seconds, and so does undoing it. No peer must wait.
        self._builder = ThreadPoolExecutor(1, "pdxfer-link")
        self._running: dict[AnyPeer, EngineLink] = {}
        self._peers_by_link: dict[int, AnyPeer] = {}
        self._events: deque[_ucx.Event] = deque()

    def check_unchecked_port(self, peer: AnyPeer, negotiated: Negotiated) -> None:
        """Logs, or refuses, a peer whose link would open UCX's TCP port."""
        if negotiated.may_use_sockets or negotiated.transport == "rdma":
            return
        cause = "it runs an older release" if negotiated.lane != "put" else "the lane is 'put'"
        if not self._options.unchecked_ports:
            raise Unsupported(
                f"A link to {peer} would open UCX's TCP port, because {cause}, and "
                "unchecked_ports=False forbids that. Upgrade that peer and leave its lane at "
                "'auto', or use transport='rdma'."
            )
        log.log(
            logging.INFO if self._options.lane == "put" else logging.WARNING,
            "The link to %s opens UCX's TCP port, because %s. Whoever reaches that port can write "
            "anywhere in this process. unchecked_ports=False refuses such a peer.",
            peer.name,  # A handler may keep the record, which must not keep the pool.
            cause,
        )

    def build(
        self, peer: Peer[LinkT, Any], make: Callable[[str], LinkT], then: Callable[[LinkT], None]
    ) -> None:
        """Runs `make(local_host)` on another thread, then `then(link)` if the peer is there."""
        if peer.has_begun_link:
            raise ProtocolError(f"{peer} sent its keys twice.")
        peer.has_begun_link = True

        def work() -> None:
            descriptors.check_room(f"a link to {peer}")
            link = make(interface_for(peer.local_host, peer.connection.peer_host))
            with self.lock:
                if peer.error:
                    return link.close()
                peer.link = link
                then(link)

        self.in_background(peer, work)

    def in_background(self, peer: AnyPeer, work: Callable[[], None]) -> None:
        """Runs `work` without the lock, after all earlier work. A failure drops the peer."""

        def guarded() -> None:
            if peer.error:
                return
            try:
                with ucx_errors():
                    work()
            except Exception as error:
                _drop_soon(self._reactor, peer, error)

        self._builder.submit(guarded)

    def require_rdma(self, with_puts: bool) -> None:
        """Raises Unsupported unless the cards work. The role has not started, so it may wait."""
        # Registering GPU memory changes the current device, so it stays off the caller's thread.
        self._builder.submit(self.contexts.require_rdma, with_puts).result()

    def run(self, peer: AnyPeer, end: End, start: Callable[["Links"], EngineLink]) -> None:
        """Has `start` give a link to the engine: now, or over TCP once it has its sockets."""

        def hand_to_engine() -> None:
            running = self._running[peer] = start(self)
            self._peers_by_link[running.id] = peer
            end.path.log(peer)

        def take_sockets(sockets: list[socket.socket]) -> None:
            assert isinstance(end, SocketEnd)
            end.sockets = sockets
            hand_to_engine()

        if end.is_tcp_socket:
            self.tcp.connect(peer, take_sockets)
        else:
            hand_to_engine()

    def cut(self, peer: AnyPeer) -> None:
        """Ends a peer's link. If the engine has it, the event `closed` says when that is done."""
        self.tcp.forget(peer)
        if running := self._running.pop(peer, None):
            running.close()
        else:
            peer.close_link()

    def dispose(self, link: Link) -> None:
        try:
            self._builder.submit(link.close)
        except RuntimeError:  # The role or the interpreter is shutting down.
            link.close()

    def take_events(self) -> Iterator[tuple[AnyPeer, _ucx.Event]]:
        """Those that the caller does not get to, because it is interrupted, come again."""
        self._events.extend(self.engine.take_events())
        while self._events:
            event = self._events.popleft()
            yield self._peers_by_link[event.link], event
            if event.kind is _ucx.EventKind.closed:
                del self._peers_by_link[event.link]

    def stop(self) -> None:
        """Ends the threads. The engine's last events can still be taken."""
        self._builder.shutdown()
        self.engine.shut_down()

    def close(self) -> None:
        self.tcp.close()
        self.engine.close_descriptors()
        del self.socket_threads  # This ends them.
        self.probes.close()
        self.contexts.close()


def _drop_soon(reactor: Reactor, peer: AnyPeer, error: Exception) -> None:
    """For any thread, on which making the peer's link has failed."""
    cause = error if isinstance(error, PdxferError) else TransportError(repr(error))
    with reactor.lock:
        peer.drop_at = -math.inf, cause
    reactor.tick_soon()
