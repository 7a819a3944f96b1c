"""A role's peers: dials and greets them, hands on what they say, and drops them."""

import abc
import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import ClassVar, Generic, Literal, TypeVar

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
from pdxfer.transport.control.addresses import Address, interface_for
from pdxfer.transport.control.channel import Channel, ControlConnection
from pdxfer.transport.control.reactor import Reactor
from pdxfer.transport.data import _ucx
from pdxfer.transport.data.contexts import UcxContexts, ucx_errors
from pdxfer.transport.data.local_socket import LocalListener
from pdxfer.transport.options import Options
from pdxfer.transport.peer import LegT, LinkT, Negotiated, Peer
from pdxfer.transport.stats import Tally
from pdxfer.transport.trace import Trace
from pdxfer.transport.wire import messages
from pdxfer.transport.wire.messages import Goodbye, Hello, Message
from pdxfer.transport.wire.routes import Rank, Route, check_compatible
from pdxfer.waiting import Signal

log = logging.getLogger(__name__)

MAX_PEERS = 1024
# UCX may notice that a peer closed before ZeroMQ has delivered its last words.
_LAST_WORDS_SECONDS = 1.0
T = TypeVar("T")


class Peers(abc.ABC, Generic[LinkT, LegT]):
    """Everything but the constructor and `shut_down` runs under `lock`."""

    role: ClassVar[Literal["prefill", "decode"]]

    def __init__(self, pool: KVPool, options: Options) -> None:
        self.options = options
        self.rank = Rank(self.role, pool.spec, pool.shard, pool.layers)
        self.lock = threading.RLock()
        self.changed = Signal(self.lock)
        self.tally = Tally()
        self.trace = None if options.trace is None else Trace(options.trace, self.role)
        self.closed = False
        self.address: Address | None = None
        self._bound_host: str | None = None
        self._epoch = secrets.token_hex(8)
        self._other = "decode" if self.role == "prefill" else "prefill"
        self._peers: dict[ControlConnection, Peer[LinkT, LegT]] = {}
        self._dialled: dict[Address, Peer[LinkT, LegT]] = {}
        self._linked: dict[int, tuple[Peer[LinkT, LegT], _ucx.Sender | _ucx.Receiver]] = {}
        self.fabric = UcxContexts(pool, options.devices)
        self.engine = _ucx.Engine()
        # Mapping or pinning a large pool takes seconds, and so does undoing it. No peer must wait.
        self._builder = ThreadPoolExecutor(1, "pdxfer-link")
        self._reactor = Reactor(self.lock, f"pdxfer-{self.role}")
        self._reactor.watch(self.engine.events_fd, self._read_events)
        self._reactor.on_tick.append(self._tick)
        self._channel = Channel(self._reactor, self, options.key, options.peer_timeout)

    @abc.abstractmethod
    def _on_hello(self, peer: Peer[LinkT, LegT], terms: Negotiated) -> None: ...

    @abc.abstractmethod
    def _on_message(self, peer: Peer[LinkT, LegT], message: Message) -> None: ...

    @abc.abstractmethod
    def _on_event(
        self, peer: Peer[LinkT, LegT], kind: _ucx.EventKind, transfer: int, text: str
    ) -> None: ...

    @abc.abstractmethod
    def _on_drop(self, peer: Peer[LinkT, LegT], error: PdxferError) -> None: ...

    @abc.abstractmethod
    def _abort_all(self, error: PdxferError) -> None: ...

    @abc.abstractmethod
    def _expire(self) -> None: ...

    def start(self, listen: str | None) -> None:
        try:
            if listen is not None:
                self._listen(Address.parse(listen, listening=True))
            self._reactor.start()
        except BaseException:
            self.shut_down()
            raise

    def check_open(self) -> None:
        if self.closed:
            raise InvalidState(f"This {self.role} is closed.")

    def dialled(self, address: Address) -> Peer[LinkT, LegT] | None:
        return self._dialled.get(address)

    def dial(self, address: Address, resolved: Address) -> Peer[LinkT, LegT]:
        """The peer at an address, which may not have answered yet."""
        self.check_open()
        if address not in self._dialled:
            self._check_room(len(self._peers) + 1)
            peer = self._add(self._channel.dial(resolved), f"{self._other} at {address}")
            self._dialled[address] = peer
            self._greet(peer)
        return self._dialled[address]

    def give_up_on(self, peer: Peer[LinkT, LegT]) -> None:
        """Stops dialling a peer that never answered, unless somebody still waits for it."""
        if not peer.terms and not peer.legs and not peer.waiters:
            self.drop(peer, PeerUnreachable(f"{peer} did not answer."))

    def drop(self, peer: Peer[LinkT, LegT], error: PdxferError, expected: bool = False) -> None:
        if peer.error:
            return
        expected = expected or self.closed or isinstance(error, PeerLost | PeerUnreachable)
        log.log(logging.INFO if expected else logging.WARNING, "Dropping %s: %s", peer, error)
        # The traceback's frames would keep this board, and its pool, alive in a cycle.
        peer.error, peer.connected = error.with_traceback(None), False
        peer.send(messages.failure(Goodbye, error))
        peer.line.close()
        peer.close_rendezvous()
        del self._peers[peer.line]
        self._dialled = {
            address: kept for address, kept in self._dialled.items() if kept is not peer
        }
        self._on_drop(peer, error)
        for linked, running in self._linked.values():
            if linked is peer:
                running.close()
                break
        else:
            self._close_link(peer)
        self.changed.notify()

    def shut_down(self) -> None:
        with self.lock:
            self.closed = True
            self._abort_all(Aborted(f"The {self.role} was closed."))
            for peer in list(self._peers.values()):
                self.drop(peer, PeerLost(f"The {self.role} was closed."))
        self._builder.shutdown()
        self._reactor.stop()
        self.engine.shut_down()
        with self.lock:
            self._read_events()
        self._channel.close()
        self._reactor.close()
        self.fabric.close()
        if self.trace:
            self.trace.save()

    def on_frame(self, line: ControlConnection, frame: bytes) -> None:
        is_new = line not in self._peers
        peer = self._peers.get(line) or self._add(line, f"a caller from {line.peer_host}")
        try:
            self.check_open()
            if not frame and peer.terms:
                return  # a probe
            message = messages.decode(frame)
            if isinstance(message, Goodbye):
                # A peer that was refused says so too, and the refusal has been logged.
                self.drop(peer, message.as_error(f"{peer} hung up", PeerLost), expected=is_new)
            elif isinstance(message, Hello):
                if peer.terms:
                    raise ProtocolError(f"{peer} said hello twice.")
                self._read_hello(peer, message)
            elif not peer.terms:
                # ZeroMQ redials by itself, and delivers what was meant for the old connection.
                raise PeerLost(f"This {self.role} has restarted, or has dropped {peer}.")
            elif message:
                self._on_message(peer, message)
        except PdxferError as error:
            self.drop(peer, error)
        except Exception:
            self.drop(peer, ProtocolError(f"A message of {peer} could not be handled."))
            raise

    def on_lost(self, line: ControlConnection, kind: type[PdxferError], why: str) -> None:
        if peer := self._peers.get(line):
            self.drop(peer, kind(f"{peer} {why}"))

    def _listen(self, address: Address) -> None:
        resolved = self.options.check_may_listen(address)
        self._bound_host = resolved.host
        self.address = Address(address.host, self._channel.listen(resolved))

    def _add(self, line: ControlConnection, name: str) -> Peer[LinkT, LegT]:
        peer = self._peers[line] = Peer[LinkT, LegT](line, name)
        return peer

    def _check_room(self, peers: int) -> None:
        if peers > MAX_PEERS:
            raise Overloaded(f"This {self.role} has its limit of {MAX_PEERS} peers.")

    def _greet(self, peer: Peer[LinkT, LegT]) -> None:
        options, rank = self.options, self.rank
        if self.role == "prefill" and options.transport == "auto":
            try:
                peer.rendezvous = LocalListener()
            except OSError as error:
                log.warning("No Unix sockets (%s), so peers on this host use the network.", error)
        hello = Hello(
            role=self.role,
            epoch=self._epoch,
            name=str(self.address or f"{socket.gethostname()}, pid {os.getpid()}"),
            spec=messages.spec_fields(rank.spec),
            shard=messages.shard_fields(rank.shard, rank.layers),
            transport=options.transport,
            lane=options.lane,
            checksums=options.checksums,
            rendezvous=peer.rendezvous.name if peer.rendezvous else None,
        )
        peer.send(hello)

    def _read_hello(self, peer: Peer[LinkT, LegT], hello: Hello) -> None:
        if peer not in self._dialled.values():
            self._check_room(len(self._peers))
            peer.name = f"{hello.role} at {hello.name}"
            self._greet(peer)  # also to one that is refused, so that it sees the cause for itself
        if hello.role == self.role:
            raise SpecMismatch(f"{peer} is a {hello.role} too. Connect a prefill to a decode.")
        spec, shard = messages.read_spec_and_shard(hello)
        rank = Rank(hello.role, spec, shard, shard.layers_of(spec))
        if shard.tp_size * shard.pp_size > 1:
            peer.name += f" ({shard})"
        check_compatible(self.rank, rank, peer.name)
        peer.terms = Negotiated(
            rank,
            Route(self.rank, rank) if self.role == "prefill" else Route(rank, self.rank),
            _agree("transport", self.options.transport, hello.transport, peer.name),
            _agree("lane", self.options.lane, hello.lane, peer.name),
            self.options.checksums or hello.checksums,
            hello.rendezvous,
        )
        log.info("Hello from %s, epoch %s.", peer, hello.epoch)
        if peer.has_no_data:
            peer.close_rendezvous()
            self._set_connected(peer)
        self._on_hello(peer, peer.terms)

    def _build(
        self, peer: Peer[LinkT, LegT], make: Callable[[str], LinkT], then: Callable[[LinkT], None]
    ) -> None:
        """Runs `make(interface)` off the control thread, and `then(link)` if the peer is there."""
        if peer.has_begun_link:
            raise ProtocolError(f"{peer} sent its keys twice.")
        peer.has_begun_link = True
        host = None if peer in self._dialled.values() else self._bound_host

        def work() -> None:
            if peer.error:
                return None
            try:
                with ucx_errors():
                    link = make(interface_for(host, peer.line.peer_host))
                    with self.lock:
                        if peer.error:
                            return link.close()
                        peer.link = link
                        then(link)
            except Exception as error:
                cause = error if isinstance(error, PdxferError) else TransportError(repr(error))
                with self.lock:
                    self.drop(peer, cause)

        self._builder.submit(work)

    def _close_link(self, peer: Peer[LinkT, LegT]) -> None:
        link, peer.link = peer.link, None
        if link:
            try:
                self._builder.submit(link.close)
            except RuntimeError:  # the role or the interpreter is shutting down
                link.close()

    def _run_link(self, peer: Peer[LinkT, LegT], running: _ucx.Sender | _ucx.Receiver) -> None:
        self._linked[running.id] = peer, running

    def _set_connected(self, peer: Peer[LinkT, LegT]) -> None:
        peer.connected = not peer.error
        self.changed.notify()

    def _read_events(self) -> None:
        kinds = _ucx.EventKind
        for kind, link, transfer, text in self.engine.take_events():
            peer, _ = self._linked.pop(link) if kind is kinds.closed else self._linked[link]
            if kind is kinds.connected:
                self._set_connected(peer)
            elif kind is kinds.violated:
                self.drop(peer, ProtocolError(f"{peer} broke the protocol: {text}."))
            elif kind is kinds.broken:
                cause = PeerLost if peer.connected else TransportError
                error = cause(f"The data path to {peer} failed. {text}.")
                peer.deadline = time.monotonic() + _LAST_WORDS_SECONDS, error
            self._on_event(peer, kind, transfer, text)

    def _tick(self) -> None:
        now = time.monotonic()
        for peer in list(self._peers.values()):
            if peer.terms or peer.legs or peer.waiters:
                peer.idle_since = now
            if peer.deadline and now > peer.deadline[0]:
                self.drop(peer, peer.deadline[1])
            elif now > peer.idle_since + self.options.timeout:
                self.give_up_on(peer)
        self._expire()


def _agree(name: str, ours: T, theirs: T, peer: str) -> T:
    if "auto" not in (ours, theirs) and ours != theirs:
        raise SpecMismatch(
            f"{peer} has {name}={theirs!r}, this side has {ours!r}. Leave one of them at 'auto'."
        )
    return theirs if ours == "auto" else ours
