"""A role's ZeroMQ sockets, and how each is read.

libzmq's own thread answers heartbeats, so a peer that holds its GIL is not taken for dead.
Everything here runs under the role's lock, which is what lets several threads share the sockets.
"""

import sys
import time
from collections.abc import Callable

import zmq
from zmq.utils.monitor import parse_monitor_message

from pdxfer._native import ZmqSocket
from pdxfer.errors import Overloaded
from pdxfer.transport.control.addresses import Address
from pdxfer.transport.control.auth import SharedKey
from pdxfer.transport.control.reactor import Reactor
from pdxfer.transport.wire.codec import MAX_MESSAGE_BYTES

QUEUED_FRAMES = 1 << 16
LINGER_MS = 250
_FRAMES_IN_A_TURN = 64
_PYZMQ_LIBRARY = str(sys.modules[zmq.backend.Socket.__module__].__file__)
_HAS_FRAMES, _TAKES_FRAMES = int(zmq.POLLIN), int(zmq.POLLOUT)
Socket = zmq.Socket[bytes]


class Reader:
    """A socket whose descriptor signals only changes, so each use must look for frames again.

    `read_one` handles the next message.
    """

    def __init__(self, reactor: Reactor, socket: Socket, read_one: Callable[[], None]) -> None:
        self.socket, self._reactor, self._read_one = socket, reactor, read_one
        self.native = ZmqSocket(_PYZMQ_LIBRARY, socket.underlying)
        """The same socket, for calls that keep the GIL. It is valid while `is_open`."""
        self.is_open = True
        self.on_blocked: Callable[[], None] | None = None
        """Called when every frame has been read, and the socket can send none."""
        self._fd = socket.fileno()
        reactor.watch(self._fd, self.read)
        reactor.soon(self.read)

    def look_again(self) -> None:
        if self.is_open:
            events = self.native.events()
            if events & _HAS_FRAMES or (self.on_blocked and not events & _TAKES_FRAMES):
                self._reactor.soon(self.read)

    def read(self, most: int = _FRAMES_IN_A_TURN) -> None:
        try:
            for _ in range(most):
                if not self.is_open:
                    return
                events = self.native.events()
                if not events & _HAS_FRAMES:
                    if self.on_blocked and not events & _TAKES_FRAMES:
                        self.on_blocked()
                    return
                self._read_one()
        except BaseException:
            self.look_again()  # Otherwise the frames behind this one would wait for ever.
            raise
        self.look_again()

    def close(self, linger_ms: int = 0) -> None:
        if self.is_open:
            self.is_open, self.on_blocked = False, None
            self._reactor.unwatch(self._fd)
            self.socket.close(linger_ms)


class Sockets:
    """Makes sockets with the role's key, limits and heartbeats."""

    def __init__(self, reactor: Reactor, key: SharedKey | None, peer_timeout: float) -> None:
        self.reactor, self.key = reactor, key
        self._peer_timeout_ms = min(peer_timeout * 1000, 2**31 - 1)
        self._context = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, 16384)

    def plain(self, kind: int) -> Socket:
        try:
            return self._context.socket(kind)
        except zmq.ZMQError as error:
            raise Overloaded(f"There is no socket to spare: {error}.") from None

    def for_peers(self, kind: int, address: Address) -> Socket:
        socket = self.plain(kind)
        socket.ipv6 = address.is_ipv6
        socket.linger = LINGER_MS  # This also holds for a connection that libzmq ends by itself.
        socket.maxmsgsize = MAX_MESSAGE_BYTES
        socket.sndhwm = socket.rcvhwm = QUEUED_FRAMES
        # Silence is noticed after at most one interval and one timeout.
        socket.heartbeat_ivl = max(int(self._peer_timeout_ms * 0.1), 1)
        socket.heartbeat_timeout = max(int(self._peer_timeout_ms * 0.7), 1)
        return socket

    def monitor(self, socket: Socket, wanted: int, on_event: Callable[[int, int], None]) -> Reader:
        """Reports each event of a socket's TCP connections, and its value. It takes two files."""
        # pyzmq's default name has the descriptor in it, which a socket that lingers may still use.
        name = f"inproc://monitor-{time.monotonic_ns()}"
        events = self.plain(zmq.PAIR)
        try:
            socket.monitor(name, wanted)
        except zmq.ZMQError as error:
            events.close()
            raise Overloaded(f"There is no socket to spare: {error}.") from None
        events.connect(name)

        def read_one() -> None:
            message = parse_monitor_message(events.recv_multipart())
            on_event(message["event"], message["value"])

        return Reader(self.reactor, events, read_one)

    def close(self) -> None:
        """Every socket has been closed. This waits a moment for last frames to leave."""
        self._context.term()
