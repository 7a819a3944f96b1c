"""Ordered frames to and from each peer over ZeroMQ, and word when a peer is gone.

libzmq's own thread answers heartbeats, so a peer that holds its GIL is not taken for dead.
Everything here runs under the role's lock, which is what lets several threads share the sockets.
"""

import errno
import logging
import sys
import time
from collections.abc import Callable
from typing import Protocol

import zmq
from zmq.utils.monitor import parse_monitor_message

from pdxfer._native import ZmqSocket
from pdxfer.errors import (
    AddressUnavailable,
    AuthenticationFailed,
    Overloaded,
    PdxferError,
    PeerLost,
    TransportError,
)
from pdxfer.transport.control.addresses import Address
from pdxfer.transport.control.auth import SharedKey
from pdxfer.transport.control.reactor import Reactor
from pdxfer.transport.wire.codec import MAX_MESSAGE_BYTES

log = logging.getLogger(__name__)

_QUEUED_FRAMES = 1 << 16
_FRAMES_IN_A_TURN = 64
_LINGER_MS = 250
_PYZMQ_LIBRARY = str(sys.modules[zmq.backend.Socket.__module__].__file__)
Socket = zmq.Socket[bytes]


class Handler(Protocol):
    def on_frame(self, line: "ControlConnection", frame: bytes) -> None: ...
    def on_lost(self, line: "ControlConnection", kind: type[PdxferError], why: str) -> None: ...


class _Reader:
    """A socket whose descriptor signals only changes, so each use must look for frames again.

    `read_one` handles the next message.
    """

    def __init__(self, reactor: Reactor, socket: Socket, read_one: Callable[[], None]) -> None:
        self.socket, self._reactor, self._read_one = socket, reactor, read_one
        self.native = ZmqSocket(_PYZMQ_LIBRARY, socket.underlying)
        """The same socket, for calls that keep the GIL. It is valid while `is_open`."""
        self.is_open = True
        self._fd = socket.fileno()
        reactor.watch(self._fd, self.read)
        reactor.soon(self.read)

    def look_again(self) -> None:
        if self.is_open and self.native.has_frames():
            self._reactor.soon(self.read)

    def read(self, most: int = _FRAMES_IN_A_TURN) -> None:
        try:
            for _ in range(most):
                if not (self.is_open and self.native.has_frames()):
                    return
                self._read_one()
        except BaseException:
            self.look_again()  # Otherwise the frames behind this one would wait for ever.
            raise
        self.look_again()

    def close(self, linger_ms: int = 0) -> None:
        if self.is_open:
            self.is_open = False
            self._reactor.unwatch(self._fd)
            self.socket.close(linger_ms)


class ControlConnection:
    """One connection. It is never resumed: a peer that comes back is a new line."""

    def __init__(self, channel: "Channel", reader: _Reader, routing_id: bytes | None) -> None:
        self.peer_host = ""
        self.is_open = True
        self._channel, self._reader, self._routing_id = channel, reader, routing_id
        self._monitor: _Reader | None = None
        self._linger_ms = _LINGER_MS

    def send(self, frame: bytes) -> None:
        """Never blocks and never raises. A failure comes later, as the loss of the line."""
        if not self.is_open:
            return
        failure = self._reader.native.send(self._routing_id or b"", frame)
        if failure == errno.EAGAIN:
            if self._monitor:  # a dialler gets the same error once libzmq has given up on the peer
                self._monitor.read()
            if self.is_open:
                self._lose(Overloaded, f"has left {_QUEUED_FRAMES} messages unread.")
        elif failure:
            self._lose(PeerLost, "has gone, or stopped answering.")
        self._reader.look_again()

    def close(self) -> None:
        self.is_open = False
        self._channel._lines.discard(self)
        if self._routing_id is not None:
            self._channel._accepted.pop(self._routing_id, None)
        elif self._monitor and self._reader.is_open:
            self._reader.socket.disable_monitor()
            self._monitor.close()
            self._reader.close(self._linger_ms)

    def _lose(self, kind: type[PdxferError], why: str) -> None:
        def report() -> None:
            self._reader.read(_QUEUED_FRAMES)  # its last words come first
            if self in self._channel._lines:
                self._channel._handler.on_lost(self, kind, why)

        self.is_open, self._linger_ms = False, 0
        self._channel._reactor.soon(report)


class Channel:
    def __init__(
        self, reactor: Reactor, handler: Handler, key: SharedKey | None, peer_timeout: float
    ) -> None:
        self._reactor, self._handler, self._key = reactor, handler, key
        self._peer_timeout_ms = min(peer_timeout * 1000, 2**31 - 1)
        self._context = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, 16384)
        self._readers: list[_Reader] = []
        self._lines: set[ControlConnection] = set()
        self._accepted: dict[bytes, ControlConnection] = {}
        self._probe_until = 0.0
        reactor.on_tick.append(self._probe)

    def listen(self, address: Address) -> int:
        """Takes a resolved address, and returns the port."""
        socket = self._socket(zmq.ROUTER, address)
        socket.router_mandatory = True
        if self._key:
            self._authenticate_with(self._key)
            self._key.secure_listener(socket)
        router = _Reader(self._reactor, socket, lambda: self._read_routed(router))
        self._readers += [router, self._monitor(socket, self._on_listener_event)]
        try:
            socket.bind(str(address))
        except zmq.ZMQError as error:
            raise AddressUnavailable(
                f"Cannot listen on {address}: {zmq.strerror(error.errno or 0)}. "
                "Use an address of this host and a free port, or port 0 for any."
            ) from None
        return int(socket.get_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def dial(self, address: Address) -> ControlConnection:
        """Keeps trying until somebody answers. Frames queue meanwhile."""
        socket = self._socket(zmq.DEALER, address)
        socket.reconnect_ivl, socket.reconnect_ivl_max, socket.handshake_ivl = 20, 200, 0
        if self._key:
            self._key.secure_dialler(socket)
        greeted = False

        def on_event(event: int) -> None:
            nonlocal greeted
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                greeted = True
            elif greeted:
                line._lose(PeerLost, "has gone, or stopped answering.")
            else:
                has = "this key" if self._key else "no key"
                line._lose(AuthenticationFailed, f"hung up. Is it pdxfer, and does it have {has}?")

        line = ControlConnection(
            self, _Reader(self._reactor, socket, lambda: self._read_dialled(line)), None
        )
        line._monitor = self._monitor(socket, on_event)
        self._lines.add(line)
        try:
            socket.connect(str(address))
        except zmq.ZMQError as error:
            line._lose(TransportError, f"cannot be dialled: {error}.")
        return line

    def close(self) -> None:
        """Waits a moment for last frames to leave."""
        for line in list(self._lines):
            line.close()
        for reader in self._readers:
            reader.close(_LINGER_MS)
        self._context.term()
        self._readers.clear()
        del self._handler  # old requests still refer to their lines, and must not keep a pool alive

    def _socket(self, kind: int, address: Address) -> Socket:
        try:
            socket = self._context.socket(kind)
        except zmq.ZMQError as error:
            raise Overloaded(f"There is no socket to spare for {address}: {error}.") from None
        socket.ipv6 = address.is_ipv6
        socket.linger = _LINGER_MS  # also for a connection that libzmq ends by itself
        socket.maxmsgsize = MAX_MESSAGE_BYTES
        socket.sndhwm = socket.rcvhwm = _QUEUED_FRAMES
        # Silence is noticed after at most one interval and one timeout.
        socket.heartbeat_ivl = max(int(self._peer_timeout_ms * 0.1), 1)
        socket.heartbeat_timeout = max(int(self._peer_timeout_ms * 0.7), 1)
        return socket

    def _monitor(self, socket: Socket, on_event: Callable[[int], None]) -> _Reader:
        # pyzmq's default name has the descriptor in it, which a socket that lingers may still use.
        name = f"inproc://monitor-{time.monotonic_ns()}"
        events = socket.get_monitor_socket(
            zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED, name
        )
        return _Reader(
            self._reactor,
            events,
            lambda: on_event(parse_monitor_message(events.recv_multipart())["event"]),
        )

    def _authenticate_with(self, key: SharedKey) -> None:
        """Answers libzmq's questions (ZAP, RFC 27) about each client."""
        socket = self._context.socket(zmq.REP)
        socket.bind("inproc://zeromq.zap.01")

        def answer() -> None:
            version, request, _, host, _, mechanism, *credentials = socket.recv_multipart()
            admitted = mechanism == b"CURVE" and key.admits(credentials[0])
            if not admitted:
                log.warning("Refused %r, which does not have the key.", host)
            socket.send_multipart([version, request, b"200" if admitted else b"400", b"", b"", b""])

        self._readers.append(_Reader(self._reactor, socket, answer))

    def _read_routed(self, router: _Reader) -> None:
        if received := router.native.receive(True):
            routing_id, frame, peer_host = received
            if routing_id not in self._accepted:
                self._accepted[routing_id] = ControlConnection(self, router, routing_id)
                self._lines.add(self._accepted[routing_id])
            self._accepted[routing_id].peer_host = peer_host
            self._handler.on_frame(self._accepted[routing_id], frame)

    def _read_dialled(self, line: ControlConnection) -> None:
        if received := line._reader.native.receive(False):
            _, frame, line.peer_host = received
            self._handler.on_frame(line, frame)

    def _on_listener_event(self, event: int) -> None:
        if event == zmq.EVENT_DISCONNECTED:
            # Then only at each tick, or a stranger who keeps hanging up could flood the peers.
            if not self._probe_until:
                self._reactor.soon(self._probe)
            self._probe_until = time.monotonic() + 2

    def _probe(self) -> None:
        """A listener is not told who left, but sending an empty frame to that one fails."""
        if self._probe_until:
            for line in list(self._accepted.values()):
                line.send(b"")
            if time.monotonic() > self._probe_until:
                self._probe_until = 0
