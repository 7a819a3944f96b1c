"""The socket on which a role is dialled, and the connections that it accepts."""

import errno
import logging
import math
import os
import time

import zmq

from pdxfer.errors import AddressUnavailable, Overloaded, PeerLost
from pdxfer.transport.control.addresses import Address
from pdxfer.transport.control.auth import SharedKey
from pdxfer.transport.control.connection import GONE, NOT_READING, ControlConnection, Handler
from pdxfer.transport.control.sockets import LINGER_MS, Reader, Sockets

log = logging.getLogger(__name__)

_PROBE_SECONDS = 2.0
_FAREWELL_SECONDS = 0.5


class Listener:
    def __init__(self, sockets: Sockets, handler: Handler) -> None:
        self._sockets, self._reactor, self._handler = sockets, sockets.reactor, handler
        self._readers: list[Reader] = []
        self._accepted: dict[bytes, _Accepted] = {}
        self._probe_until = 0.0
        self._listening_fd: int | None = None
        self._monitor: Reader | None = None
        self._callers = 0
        """How many TCP connections are open."""

    def listen(self, address: Address) -> int:
        """Takes a resolved address, and returns the port."""
        socket = self._sockets.for_peers(zmq.ROUTER, address)
        router: Reader = Reader(self._reactor, socket, lambda: self._read(router))
        self._readers.append(router)
        socket.router_mandatory = True
        if key := self._sockets.key:
            self._authenticate_with(key)
            key.secure_listener(socket)
        events = zmq.EVENT_LISTENING | zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED
        self._monitor = monitor = self._sockets.monitor(socket, events, self._on_event)
        self._readers.append(monitor)
        self._reactor.on_tick.append(self._probe)
        try:
            socket.bind(str(address))
        except zmq.ZMQError as error:
            raise AddressUnavailable(
                f"Cannot listen on {address}: {zmq.strerror(error.errno or 0)}. "
                "Use an address of this host and a free port, or port 0 for any."
            ) from None
        monitor.read()  # The caller may fork at once, and `disown` needs the descriptor by then.
        return int(socket.get_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def disown(self) -> None:
        """A forked child would keep the port taken after its parent had closed the role or died."""
        if self._listening_fd is not None:
            os.close(self._listening_fd)

    def close(self) -> None:
        self._wait_for_callers()
        self._listening_fd = self._monitor = None
        while self._readers:
            self._readers.pop(0).close(LINGER_MS)
        del self._handler

    def _wait_for_callers(self) -> None:
        """When this side hangs up, a dialler's libzmq throws away the frames that it has not read,
        such as a last Done. So each gets a moment to read its Goodbye, and to hang up first."""
        deadline = time.monotonic() + _FAREWELL_SECONDS
        while self._monitor and self._callers > 0 and (left := deadline - time.monotonic()) > 0:
            self._monitor.socket.poll(math.ceil(left * 1000))
            self._monitor.read()

    def _authenticate_with(self, key: SharedKey) -> None:
        """Answers libzmq's questions (ZAP, RFC 27) about each client."""
        socket = self._sockets.plain(zmq.REP)
        socket.bind("inproc://zeromq.zap.01")

        def answer() -> None:
            version, request, _, host, _, mechanism, *credentials = socket.recv_multipart()
            admitted = mechanism == b"CURVE" and key.admits(credentials[0])
            if not admitted:
                log.warning("Refused %r, which does not have the key.", host)
            socket.send_multipart([version, request, b"200" if admitted else b"400", b"", b"", b""])

        self._readers.append(Reader(self._reactor, socket, answer))

    def _read(self, router: Reader) -> None:
        if received := router.native.receive(True):
            routing_id, frame, peer_host = received
            connection = self._accepted.get(routing_id) or _Accepted(self, router, routing_id)
            connection.peer_host = peer_host
            self._handler.on_frame(connection, frame)

    def _on_event(self, event: int, fd: int) -> None:
        if event == zmq.EVENT_LISTENING:
            self._listening_fd = fd
            return
        if event == zmq.EVENT_ACCEPTED:
            self._callers += 1
            return
        self._callers -= 1
        # After this first probe they wait for the tick, or a stranger who keeps hanging up could
        # flood the peers.
        if not self._probe_until:
            self._reactor.soon(self._probe)
        self._probe_until = time.monotonic() + _PROBE_SECONDS

    def _probe(self) -> None:
        """A listener is not told who left, but sending an empty frame to that one fails."""
        if self._probe_until:
            for connection in list(self._accepted.values()):
                connection.send(b"")
            if time.monotonic() > self._probe_until:
                self._probe_until = 0


class _Accepted(ControlConnection):
    def __init__(self, listener: Listener, router: Reader, routing_id: bytes) -> None:
        super().__init__(listener._reactor, listener._handler, router)
        self._router, self._routing_id, self._accepted = router, routing_id, listener._accepted
        self._accepted[routing_id] = self

    def send(self, frame: bytes) -> None:
        if not self.is_open:
            return
        failure = self._router.native.send(self._routing_id, frame)
        if failure == errno.EAGAIN:
            self._lose(Overloaded, NOT_READING)
        elif failure:
            self._lose(PeerLost, GONE)
        self._router.look_again()

    def close(self) -> None:
        super().close()
        self._accepted.pop(self._routing_id, None)
