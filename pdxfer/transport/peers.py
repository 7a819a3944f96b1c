"""A role's peers: dials and greets them, hands on what they say about requests, and drops them."""

import logging
import os
import secrets
import socket
import time
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from pdxfer.cache.pool import KVPool
from pdxfer.errors import (
    Aborted,
    InvalidState,
    Overloaded,
    PdxferError,
    PeerLost,
    PeerUnreachable,
    ProtocolError,
    SpecMismatch,
    TransportError,
)
from pdxfer.transport import descriptors
from pdxfer.transport.control.addresses import Address
from pdxfer.transport.control.connection import ControlConnection
from pdxfer.transport.control.dialler import DialledConnection
from pdxfer.transport.control.listener import Listener
from pdxfer.transport.control.reactor import Reactor
from pdxfer.transport.control.sockets import Sockets
from pdxfer.transport.data._ucx import Event, EventKind
from pdxfer.transport.data.local_socket import LocalListener
from pdxfer.transport.forks import disown_in_children
from pdxfer.transport.links import Links
from pdxfer.transport.options import Options
from pdxfer.transport.peer import LegT, LinkT, Negotiated, Peer
from pdxfer.transport.stats import PathStats, Tally
from pdxfer.transport.wire import messages
from pdxfer.transport.wire.compatibility import check_compatible
from pdxfer.transport.wire.features import FEATURES, check_peer_knows, features_of
from pdxfer.transport.wire.messages import (
    Goodbye,
    Hello,
    Invitation,
    Keys,
    LinkMessage,
    Message,
    Probe,
    Probed,
    Ready,
)
from pdxfer.transport.wire.routes import Rank, Route
from pdxfer.waiting import Signal

log = logging.getLogger(__name__)

MAX_PEERS = 1024
# The engine may notice that a peer closed before ZeroMQ has delivered its last words.
_LAST_WORDS_SECONDS = 1.0
T = TypeVar("T")


class RoleProtocol(Protocol[LinkT, LegT]):
    """What prefill's and decode's protocol.py have in common. All of it runs under the lock."""

    rank: Rank
    tally: Tally
    drained: Signal
    """Fires when `in_flight` reaches 0."""

    @property
    def in_flight(self) -> int:
        """How many requests that the caller knows of have not ended."""

    def on_hello(self, peer: Peer[LinkT, LegT]) -> None: ...
    def on_message(self, peer: Peer[LinkT, LegT], message: Message) -> None: ...
    def on_event(self, peer: Peer[LinkT, LegT], event: Event) -> None: ...
    def on_drop(self, peer: Peer[LinkT, LegT], error: PdxferError) -> None: ...
    def on_tick(self) -> None: ...
    def on_close(self, error: PdxferError) -> None: ...


class Peers(Generic[LinkT, LegT]):
    """Everything but the constructor, `start` and `shut_down` runs under the reactor's lock.

    `set_up_link` is given the messages that make a data path, from a peer's Hello to its Ready.
    """

    def __init__(
        self,
        pool: KVPool,
        options: Options,
        protocol: RoleProtocol[LinkT, LegT],
        set_up_link: Callable[[Links, Peer[LinkT, LegT], LinkMessage], None],
    ) -> None:
        self.options, self.protocol, self._set_up_link = options, protocol, set_up_link
        self.closed = False
        self.address: Address | None = None
        self._role = protocol.rank.role
        self._needs = features_of(protocol.rank)
        self._bound_host: str | None = None
        self._epoch = secrets.token_hex(8)
        self._peers: dict[ControlConnection, Peer[LinkT, LegT]] = {}
        self._dialled: dict[Address, Peer[LinkT, LegT]] = {}
        descriptors.check_room(f"a {self._role}")
        self.reactor = Reactor(f"pdxfer-{self._role}")
        self.links = Links(pool, options, self.reactor)
        self.reactor.watch(self.links.engine.events_fd, self._read_events)
        self.reactor.on_tick.append(self._tick)
        self._sockets = Sockets(self.reactor, options.key, options.peer_timeout)
        self._listener = Listener(self._sockets, self)
        disown_in_children(self)

    def start(self, listen: str | None) -> None:
        try:
            if self.options.transport == "rdma":
                self.links.require_rdma(with_puts=self.options.lane == "put")
            if listen is not None:
                self._listen(Address.parse(listen, listening=True))
            self.reactor.start()
        except BaseException:
            self.shut_down()
            raise

    def check_open(self) -> None:
        if self.closed:
            raise InvalidState(f"This {self._role} is closed.")

    def disown(self) -> None:
        self.reactor.disown()
        self._listener.disown()
        self.links.tcp.close()

    def paths(self) -> dict[str, PathStats]:
        return {
            peer.name: PathStats(
                medium=peer.link.path.medium, transports=list(peer.link.path.transports)
            )
            for peer in self._peers.values()
            if peer.connected and peer.link
        }

    def dialled(self, address: Address) -> Peer[LinkT, LegT] | None:
        return self._dialled.get(address)

    def dial(self, address: Address) -> Peer[LinkT, LegT]:
        """The peer at an address, which may not have answered yet."""
        self.check_open()
        if address not in self._dialled:
            name = f"{'decode' if self._role == 'prefill' else 'prefill'} at {address}"
            self._check_room(name, len(self._peers) + 1)
            refused_timeout = self.options.refused_timeout
            connection = DialledConnection(self._sockets, self, address, refused_timeout)
            peer = self._add(connection, name, address)
            self._dialled[address] = peer
            self._greet(peer)
        return self._dialled[address]

    def give_up_on(self, peer: Peer[LinkT, LegT]) -> None:
        """Stops dialling a peer that never answered, unless somebody still waits for it."""
        if not peer.negotiated and not peer.legs and not peer.waiters:
            self.drop(peer, PeerUnreachable(f"{peer} did not answer."))

    def drop(self, peer: Peer[LinkT, LegT], error: PdxferError, expected: bool = False) -> None:
        """Says goodbye to a peer, fails its requests and cuts its link. It never comes back."""
        if peer.error:
            return
        expected = expected or self.closed or isinstance(error, PeerLost | PeerUnreachable)
        log.log(logging.INFO if expected else logging.WARNING, "Dropping %s: %s", peer, error)
        # The traceback's frames would keep this object, and its pool, alive in a cycle.
        peer.error, peer.connected = error.with_traceback(None), False
        peer.send(messages.failure(Goodbye, error))
        peer.connection.close()
        peer.close_listener()
        del self._peers[peer.connection]
        if peer.address:
            del self._dialled[peer.address]
        self.protocol.on_drop(peer, error)
        self.links.cut(peer)
        peer.changed.notify()

    def shut_down(self) -> None:
        with self.reactor.lock:
            self.closed = True
            self.protocol.on_close(Aborted(f"The {self._role} was closed."))
            for peer in list(self._peers.values()):
                self.drop(peer, PeerLost(f"The {self._role} was closed."))
        self.reactor.stop()
        self.links.stop()
        with self.reactor.lock:
            self._read_events()
        self._listener.close()
        self._sockets.close()
        self.reactor.close()
        self.links.close()

    def on_frame(self, connection: ControlConnection, frame: bytes) -> None:
        is_new = connection not in self._peers
        peer = self._peers.get(connection) or self._add(
            connection, f"a caller from {connection.peer_host}"
        )
        try:
            self.check_open()
            if not frame and peer.negotiated:
                return  # An empty frame only probes whether this side is still there.
            match messages.decode(frame):
                case Goodbye() as goodbye:
                    # A peer that was refused says so too, and the refusal has been logged.
                    self.drop(peer, goodbye.as_error(f"{peer} hung up", PeerLost), expected=is_new)
                case Hello() as hello:
                    self._read_hello(peer, hello)
                case _ if not peer.negotiated:
                    # It sent this before it learned that its old connection had ended.
                    raise PeerLost(f"This {self._role} has restarted, or has dropped {peer}.")
                case Probe() | Probed() | Keys() | Ready() as message:
                    self._set_up_link(self.links, peer, message)
                case Invitation() as invitation:
                    self.links.tcp.on_invitation(peer, invitation)
                case message if message:
                    self.protocol.on_message(peer, message)
        except PdxferError as error:
            self.drop(peer, error)
        except BaseException:
            # After a bug, or a KeyboardInterrupt, the message may be half handled.
            self.drop(peer, ProtocolError(f"A message of {peer} could not be handled."))
            raise

    def on_lost(self, connection: ControlConnection, kind: type[PdxferError], why: str) -> None:
        if peer := self._peers.get(connection):
            self.drop(peer, kind(f"{peer} {why}"))

    def _listen(self, address: Address) -> None:
        resolved = self.options.check_may_listen(address)
        self._bound_host = resolved.host
        self.address = Address(address.host, self._listener.listen(resolved))
        self.links.tcp.listen(resolved.host)

    def _add(
        self, connection: ControlConnection, name: str, address: Address | None = None
    ) -> Peer[LinkT, LegT]:
        peer = Peer[LinkT, LegT](connection, name, self.links.dispose, address)
        peer.local_host = None if address else self._bound_host
        self._peers[connection] = peer
        return peer

    def _check_room(self, name: str, peers: int) -> None:
        if peers > MAX_PEERS:
            raise Overloaded(f"This {self._role} has its limit of {MAX_PEERS} peers.")
        unfinished = sum(not peer.connected for peer in self._peers.values())
        descriptors.check_room(name, unfinished + 1)

    def _greet(self, peer: Peer[LinkT, LegT]) -> None:
        options, rank = self.options, self.protocol.rank
        if self._role == "prefill" and options.transport == "auto":
            try:
                peer.listener = LocalListener()
            except OSError as error:
                log.warning("No Unix sockets (%s), so peers on this host use the network.", error)
        hello = Hello(
            role="prefill" if self._role == "prefill" else "decode",
            epoch=self._epoch,
            name=str(self.address or f"{socket.gethostname()}, pid {os.getpid()}"),
            spec=messages.spec_fields(rank.spec),
            shard=messages.shard_fields(rank.shard, rank.layers),
            transport=options.transport,
            lane=options.lane,
            checksums=options.checksums,
            rendezvous=peer.listener.name if peer.listener else None,
            knows=list(FEATURES),
            needs=self._needs,
            on_gpu=self.links.contexts.copier.on_gpu,
            has_card=self.links.contexts.has_card,
        )
        peer.send(hello)

    def _read_hello(self, peer: Peer[LinkT, LegT], hello: Hello) -> None:
        if peer.negotiated:
            raise ProtocolError(f"{peer} said hello twice.")
        if not peer.address:
            peer.name = f"{hello.role} at {hello.name}"
        # This comes before the greeting, which such a peer would misread.
        check_peer_knows(self._needs, hello, peer.name)
        if not peer.address:
            self._check_room(peer.name, len(self._peers))
            self._greet(peer)  # One that is refused is greeted too, to see the cause for itself.
        if hello.role == self._role:
            raise SpecMismatch(f"{peer} is a {hello.role} too. Connect a prefill to a decode.")
        spec, shard = messages.read_spec_and_shard(hello)
        own, rank = self.protocol.rank, Rank(hello.role, spec, shard, shard.layers_of(spec))
        if shard.tp_size * shard.pp_size * shard.dcp_size > 1:
            peer.name += f" ({shard})"
        check_compatible(own, rank, peer.name)
        peer.negotiated = Negotiated(
            rank=rank,
            route=Route(own, rank) if self._role == "prefill" else Route(rank, own),
            transport=_agree("transport", self.options.transport, hello.transport, peer.name),
            lane=_agree("lane", self.options.lane, hello.lane, peer.name),
            checksums=self.options.checksums or hello.checksums,
            rendezvous=hello.rendezvous,
            peer_knows=frozenset(hello.knows),
            peer_on_gpu=hello.on_gpu,
            peer_has_card=hello.has_card,
        )
        log.info("Hello from %s, epoch %s.", peer, hello.epoch)
        if peer.negotiated.route:
            self.links.check_unchecked_port(peer, peer.negotiated)
            self._set_up_link(self.links, peer, hello)
        else:
            peer.has_no_data = True
            peer.close_listener()
            _set_connected(peer)
        self.protocol.on_hello(peer)

    def _read_events(self) -> None:
        for peer, event in self.links.take_events():
            match event.kind:
                case EventKind.connected:
                    _set_connected(peer)
                case EventKind.violated:
                    self.drop(peer, ProtocolError(f"{peer} broke the protocol: {event.text}."))
                case EventKind.broken:
                    cause = PeerLost if peer.connected else TransportError
                    error = cause(f"The data path to {peer} failed. {event.text}.")
                    peer.drop_at = time.monotonic() + _LAST_WORDS_SECONDS, error
            self.protocol.on_event(peer, event)

    def _tick(self) -> None:
        self._read_events()  # An interrupted caller may have left some.
        self.protocol.on_tick()
        now = time.monotonic()
        for peer in list(self._peers.values()):
            if peer.negotiated or peer.legs or peer.waiters:
                peer.wanted_at = now
            if peer.drop_at and now >= peer.drop_at[0]:
                self.drop(peer, peer.drop_at[1])
            elif now > peer.wanted_at + self.options.timeout:
                self.give_up_on(peer)


def _set_connected(peer: Peer[LinkT, LegT]) -> None:
    peer.connected = not peer.error
    peer.changed.notify()


def _agree(name: str, ours: T, theirs: T, peer: str) -> T:
    if "auto" not in (ours, theirs) and ours != theirs:
        raise SpecMismatch(
            f"{peer} has {name}={theirs!r}, this side has {ours!r}. Leave one of them at 'auto'."
        )
    return theirs if ours == "auto" else ours
