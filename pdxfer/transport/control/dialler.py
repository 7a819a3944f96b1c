"""A connection that a role dials: it keeps trying, and looking up the name, until somebody answers.

libzmq could retry by itself. But it looks up names on the thread that answers heartbeats, tries
only one of a name's addresses, and hands a restarted peer what was meant for the old one.
"""

import math
import threading
import time
from functools import partial

import zmq

from pdxfer.errors import (
    AuthenticationFailed,
    Overloaded,
    PdxferError,
    PeerLost,
    PeerUnreachable,
    TransportError,
)
from pdxfer.transport.control.addresses import Address
from pdxfer.transport.control.connection import GONE, NOT_READING, ControlConnection, Handler
from pdxfer.transport.control.sockets import LINGER_MS, QUEUED_FRAMES, Reader, Sockets

# An address that a peer has left often neither answers nor refuses. After this long the name is
# looked up again, and the next address is tried.
_SILENCE_SECONDS = 1.0
_EVENTS = (
    zmq.EVENT_CONNECTED | zmq.EVENT_CLOSED | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
)


class DialledConnection(ControlConnection):
    """Frames wait here until the peer has answered.

    With `refused_timeout` it is lost once it has been refused for so many seconds.
    """

    def __init__(
        self, sockets: Sockets, handler: Handler, address: Address, refused_timeout: float | None
    ) -> None:
        super().__init__(sockets.reactor, handler, None)
        self._sockets, self._address = sockets, address
        self._refused_timeout = math.inf if refused_timeout is None else refused_timeout
        self._backlog: list[bytes] | None = []
        """None once the peer has answered."""
        self._monitor: Reader | None = None
        self._trying: Address | None = None
        self._has_connected = False
        """Whether something has accepted this attempt's TCP connection."""
        self._untried: list[Address] = []
        self._look_up_at = math.inf
        self._refused_at, self._refusal = math.inf, ""
        self._reactor.on_tick.append(self._tick)
        self._look_up()

    def send(self, frame: bytes) -> None:
        if not self.is_open:
            return
        if self._backlog is not None:
            self._backlog.append(frame)
            if len(self._backlog) > QUEUED_FRAMES:
                self._lose(Overloaded, NOT_READING)
        elif self._reader:
            if self._reader.native.send(b"", frame):
                self._lose(PeerLost, GONE)
            self._reader.look_again()

    def close(self) -> None:
        self._end_attempt(LINGER_MS if self.is_open else 0)
        super().close()
        if self._backlog is not None:
            self._backlog = None
            self._reactor.on_tick.remove(self._tick)

    def _tick(self) -> None:
        now = time.monotonic()
        if now >= self._refused_at + self._refused_timeout:
            self._lose(PeerUnreachable, f"{self._refusal} for {self._refused_timeout:g} s.")
        elif self.is_open and now >= self._look_up_at:
            self._look_up()

    def _look_up(self) -> None:
        self._look_up_at = math.inf
        if self._address.is_number:
            return self._on_found([self._address])

        def look_up() -> None:
            try:
                self._reactor.soon(partial(self._on_found, self._address.all_resolved()))
            except OSError as error:
                self._reactor.soon(partial(self._on_unknown_name, error))

        try:
            threading.Thread(target=look_up, name="pdxfer-look-up", daemon=True).start()
        except RuntimeError as error:
            self._lose(Overloaded, f"cannot be looked up: {error}.")

    def _on_unknown_name(self, error: OSError) -> None:
        self._look_up_at = time.monotonic()
        if not self._has_connected:
            self._note_refusal(f"has had no address ({error.strerror})")

    def _on_found(self, found: list[Address]) -> None:
        if not self.is_open or self._backlog is None:
            return
        if self._has_connected and self._trying in found:
            self._look_up_at = time.monotonic() + _SILENCE_SECONDS
            return
        # Each address has its turn before any has a second one.
        self._untried = [one for one in self._untried if one in found] or list(found)
        self._try_next()

    def _try_next(self) -> None:
        self._end_attempt()
        address = self._trying = self._untried.pop(0)
        self._look_up_at = time.monotonic() + _SILENCE_SECONDS
        try:
            socket = self._sockets.for_peers(zmq.DEALER, address)
            self._reader = Reader(self._reactor, socket, self._read)
            # With these, the socket takes frames only while its one connection lasts.
            socket.immediate, socket.reconnect_ivl, socket.handshake_ivl = True, -1, 0
            if self._sockets.key:
                self._sockets.key.secure_dialler(socket)
            self._monitor = self._sockets.monitor(socket, _EVENTS, self._on_event)
            socket.connect(str(address))
        except PdxferError as error:
            self._lose(type(error), f"cannot be dialled. {error}")
        except zmq.ZMQError as error:
            self._lose(TransportError, f"cannot be dialled: {error}.")

    def _on_event(self, event: int, _value: int) -> None:
        if event == zmq.EVENT_CONNECTED:
            self._has_connected, self._refused_at = True, math.inf
        elif event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._on_answer()
        elif event == zmq.EVENT_DISCONNECTED:
            has = "this key" if self._sockets.key else "no key"
            self._lose(AuthenticationFailed, f"hung up. Is it pdxfer, and does it have {has}?")
            self._stop_monitor()
        elif self._untried and self.is_open:
            self._try_next()
        else:
            self._end_attempt()
            self._note_refusal("has refused connections")
            self._look_up_at = time.monotonic()

    def _on_answer(self) -> None:
        assert self._reader and self._backlog is not None, "only an attempt is monitored"
        self._stop_monitor()
        self._reactor.on_tick.remove(self._tick)
        backlog, self._backlog = self._backlog, None
        self._reader.on_blocked = partial(self._lose, PeerLost, GONE)
        self._reader.look_again()  # The socket learns of its connection only when it is asked.
        for frame in backlog:
            self.send(frame)

    def _read(self) -> None:
        if self._reader and (received := self._reader.native.receive(False)):
            _, frame, self.peer_host = received
            if self._handler:
                self._handler.on_frame(self, frame)

    def _note_refusal(self, refusal: str) -> None:
        self._refused_at, self._refusal = min(self._refused_at, time.monotonic()), refusal

    def _stop_monitor(self) -> None:
        if self._monitor and self._reader:
            self._reader.socket.disable_monitor()
            self._monitor.close()
            self._monitor = None

    def _end_attempt(self, linger_ms: int = 0) -> None:
        self._stop_monitor()
        if self._reader:
            self._reader.close(linger_ms)
        self._reader = self._trying = None
        self._has_connected = False
