"""A role's data paths: builds a link for each peer, and runs them all on one native engine."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from pdxfer.cache.pool import KVPool
from pdxfer.errors import PdxferError, ProtocolError, TransportError
from pdxfer.transport import descriptors
from pdxfer.transport.control.addresses import interface_for
from pdxfer.transport.control.reactor import Reactor
from pdxfer.transport.data import _ucx
from pdxfer.transport.data.contexts import UcxContexts, ucx_errors
from pdxfer.transport.data.probes import Probes
from pdxfer.transport.data.rings import Rings
from pdxfer.transport.options import Options
from pdxfer.transport.peer import Link, LinkT, Peer

AnyPeer = Peer[Any, Any]
EngineLink = _ucx.Sender | _ucx.Receiver


class Links:
    """Everything but the constructor and the two steps of closing runs under `lock`."""

    def __init__(self, pool: KVPool, options: Options, reactor: Reactor) -> None:
        self.lock, self._reactor = reactor.lock, reactor
        self.contexts = UcxContexts(pool, options.devices)
        self.rings = Rings(self.contexts.copier)
        self.probes = Probes(self.contexts.copier)
        self.engine = _ucx.Engine()
        # Mapping or pinning a large pool takes seconds, and so does undoing it. No peer must wait.
        self._builder = ThreadPoolExecutor(1, "pdxfer-link")
        self._running: dict[AnyPeer, EngineLink] = {}
        self._peers_by_link: dict[int, AnyPeer] = {}
        self._events: deque[_ucx.Event] = deque()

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
                cause = error if isinstance(error, PdxferError) else TransportError(repr(error))
                with self.lock:
                    peer.drop_at = -math.inf, cause
                self._reactor.tick_soon()

        self._builder.submit(guarded)

    def require_rdma(self, with_puts: bool) -> None:
        """Raises Unsupported unless the cards work. The role has not started, so it may wait."""
        # Registering GPU memory changes the current device, so it stays off the caller's thread.
        self._builder.submit(self.contexts.require_rdma, with_puts).result()

    def add_running(self, peer: AnyPeer, running: EngineLink) -> None:
        """Records that the engine has the peer's link, and will report on it."""
        self._running[peer] = running
        self._peers_by_link[running.id] = peer

    def cut(self, peer: AnyPeer) -> None:
        """Ends a peer's link. If the engine has it, the event `closed` says when that is done."""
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
        self.engine.close_descriptors()
        self.probes.close()
        self.contexts.close()
