"""Dials a peer's data port. It waits, so it runs on a thread of its own."""

import contextlib
import hmac
import socket
import time
from collections.abc import Callable, Sequence

from pdxfer.errors import TransportError
from pdxfer.transport.control.addresses import Address
from pdxfer.transport.data.tcp import greeting
from pdxfer.transport.data.tcp.tuning import tune

# The listener is up, since it has just sent the invitation. But a firewall may drop the attempt in
# silence, and a listener that is flooded may hang up before the greeting comes.
_CONNECT_SECONDS = 2.5
_PATIENCE_SECONDS = 5.0
_PAUSE_SECONDS = 0.05


def dial(
    addresses: Sequence[Address], secret: bytes, timeout: float, is_wanted: Callable[[], bool]
) -> list[socket.socket]:
    """Returns an invitation's connections. The first address that answers rightly is used.

    The listener has `timeout` seconds for each answer, since it needs its GIL to give one.
    """
    with contextlib.ExitStack() as held:
        connections = []
        for number in range(greeting.CONNECTIONS):
            connection, address = _keep_trying(addresses, secret, number, timeout, is_wanted)
            connections.append(held.enter_context(connection))
            addresses = [address]
        held.pop_all()
    return connections


def _keep_trying(
    addresses: Sequence[Address],
    secret: bytes,
    number: int,
    timeout: float,
    is_wanted: Callable[[], bool],
) -> tuple[socket.socket, Address]:
    deadline = time.monotonic() + min(_PATIENCE_SECONDS, timeout / 2)
    while True:
        failures = []
        for address in addresses:
            try:
                return _greet(address, secret, number, timeout), address
            except OSError as error:
                failures.append(f"{address} ({error.strerror or error})")
        if time.monotonic() >= deadline or not is_wanted():
            raise TransportError(
                f"The peer's data port cannot be reached at {' or '.join(failures)}. Set "
                "data_ports on the side that listens, and open or publish those ports."
            )
        time.sleep(_PAUSE_SECONDS)


def _greet(address: Address, secret: bytes, number: int, timeout: float) -> socket.socket:
    with contextlib.ExitStack() as held:
        family = socket.AF_INET6 if address.is_ipv6 else socket.AF_INET
        connection = held.enter_context(socket.socket(family))
        tune(connection)
        connection.settimeout(_CONNECT_SECONDS)
        connection.connect(socket.getaddrinfo(address.host, address.port, family)[0][4])
        connection.sendall(greeting.greeting(secret, number), socket.MSG_NOSIGNAL)
        said, deadline = b"", time.monotonic() + timeout
        while len(said) < greeting.ANSWER_BYTES:
            connection.settimeout(max(deadline - time.monotonic(), 0.001))
            # Notices may follow the answer at once, so nothing beyond it is read.
            if not (more := connection.recv(greeting.ANSWER_BYTES - len(said))):
                raise ConnectionError("it hung up")
            said += more
        if not hmac.compare_digest(said, greeting.answer(secret, number)):
            raise ConnectionError("what answers there is not the peer")
        held.pop_all()
    return connection
