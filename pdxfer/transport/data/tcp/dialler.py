"""Dials a peer's data port. It waits, so it runs on a thread of its own."""

import contextlib
import hmac
import logging
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pdxfer.errors import TransportError
from pdxfer.transport.control.addresses import Address
from pdxfer.transport.data.tcp import greeting
from pdxfer.transport.data.tcp.tuning import tune

log = logging.getLogger(__name__)

# The listener is up, since it has just sent the invitation. But a firewall may drop the attempt in
# silence, and a listener that is flooded may hang up before the greeting comes.
_CONNECT_SECONDS = 2.5
_PATIENCE_SECONDS = 5.0
_PAUSE_SECONDS = 0.05
# Dialling gives up before the caller's own time-out does, which would not name the cause.
_SHARE_OF_TIMEOUT = 0.8


@dataclass(frozen=True)
class DataDialler:
    """Follows one invitation."""

    secret: bytes
    timeout: float
    """The role's. The listener gets most of it for an answer, for which it needs its GIL."""
    peer_timeout: float
    is_wanted: Callable[[], bool]

    def dial(self, addresses: Sequence[Address]) -> list[socket.socket]:
        """Returns all the connections. They go to the first address that answers rightly."""
        with contextlib.ExitStack() as held:
            first, address = self._keep_trying(addresses, 0)
            connections = [held.enter_context(first)]
            for number in range(1, greeting.CONNECTIONS):
                connections.append(held.enter_context(self._keep_trying([address], number)[0]))
            held.pop_all()
        if address != addresses[0]:
            log.warning(
                "The peer's data port is not at %s, so KV goes straight to %s, past any tunnel or "
                "balancer that the control connection takes.",
                addresses[0],
                address,
            )
        return connections

    def _keep_trying(
        self, addresses: Sequence[Address], number: int
    ) -> tuple[socket.socket, Address]:
        deadline = time.monotonic() + min(_PATIENCE_SECONDS, self.timeout * _SHARE_OF_TIMEOUT)
        while True:
            failures = []
            for address in addresses:
                try:
                    return self._greet(address, number), address
                except OSError as error:
                    failures.append(f"{address} ({error.strerror or error})")
            if time.monotonic() >= deadline or not self.is_wanted():
                raise TransportError(
                    f"The peer's data port cannot be reached at {' or '.join(failures)}. Set "
                    "data_ports on the side that listens, and open or publish those ports."
                )
            time.sleep(_PAUSE_SECONDS)

    def _greet(self, address: Address, number: int) -> socket.socket:
        family, *_, target = socket.getaddrinfo(address.host, address.port)[0]
        with contextlib.ExitStack() as held:
            connection = held.enter_context(socket.socket(family))
            tune(connection, self.peer_timeout)
            connection.settimeout(_CONNECT_SECONDS)
            connection.connect(target)
            connection.sendall(greeting.greeting(self.secret, number), socket.MSG_NOSIGNAL)
            said = self._read_answer(connection)
            if not hmac.compare_digest(said, greeting.answer(self.secret, number)):
                raise ConnectionError("what answers there is not the peer")
            held.pop_all()
        return connection

    def _read_answer(self, connection: socket.socket) -> bytes:
        said, deadline = b"", time.monotonic() + self.timeout * _SHARE_OF_TIMEOUT
        connection.settimeout(_PAUSE_SECONDS)
        while len(said) < greeting.ANSWER_BYTES:
            if time.monotonic() >= deadline or not self.is_wanted():
                raise TimeoutError("it does not answer")
            with contextlib.suppress(TimeoutError):
                # Notices may follow the answer at once, so nothing beyond it is read.
                if not (more := connection.recv(greeting.ANSWER_BYTES - len(said))):
                    raise ConnectionError("it hung up")
                said += more
        return said
