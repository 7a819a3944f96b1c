"""A role's data port. It admits the connections that were invited, and hangs up on all others."""

import contextlib
import errno
import hmac
import logging
import math
import secrets
import socket
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from pdxfer.errors import AddressUnavailable
from pdxfer.transport.control.reactor import Reactor
from pdxfer.transport.data.tcp import greeting
from pdxfer.transport.data.tcp.ports import DataPorts
from pdxfer.transport.data.tcp.tuning import tune

log = logging.getLogger(__name__)

# The kernel keeps a new connection to itself for this long, unless it speaks. So a peer's greeting
# has nearly always come when its connection is accepted, and a crowd cannot push it out.
_DEFER_SECONDS = 1
_GREETING_SECONDS = 1.0
MOST_CALLERS = 16
# After this many the role's other work has its turn.
_ACCEPTS_IN_A_TURN = 32
_LOG_EVERY_SECONDS = 10.0


@dataclass(eq=False)
class Invited:
    """A peer that has been given a secret, and those of its connections that are in, by number."""

    on_complete: Callable[[list[socket.socket]], None]
    secret: bytes = field(default_factory=secrets.token_bytes)
    admitted: dict[int, socket.socket] = field(default_factory=dict)

    def names(self) -> list[bytes]:
        greetings = (greeting.greeting(self.secret, n) for n in range(greeting.CONNECTIONS))
        return list(map(greeting.name_of, greetings))


@dataclass
class _Caller:
    """A connection that has not finished its greeting."""

    host: str
    deadline: float
    said: bytes = b""


class DataListener:
    """Everything here runs under the role's lock, and nothing waits."""

    def __init__(self, reactor: Reactor, host: str, ports: DataPorts, peer_timeout: float) -> None:
        self._reactor, self._socket = reactor, _listen(host, ports)
        tune(self._socket, peer_timeout)
        self.port: int = self._socket.getsockname()[1]
        self._expected: dict[bytes, tuple[Invited, int]] = {}
        """Each connection that may still come, and its number, by the name in its greeting."""
        self._callers: dict[socket.socket, _Caller] = {}
        self._is_accepting = False
        self._refusals, self._logged_at = 0, -math.inf
        reactor.on_tick.append(self._tick)
        self._tick()

    def invite(self, on_complete: Callable[[list[socket.socket]], None]) -> Invited:
        """`on_complete` takes over the connections, once all of them are in."""
        invited = Invited(on_complete)
        self._expected |= {name: (invited, number) for number, name in enumerate(invited.names())}
        return invited

    def withdraw(self, invited: Invited) -> None:
        for name in invited.names():
            self._expected.pop(name, None)
        while invited.admitted:
            invited.admitted.popitem()[1].close()

    def close(self) -> None:
        """For when the reactor has stopped, or in a forked child, which must not keep the port."""
        for connection in (self._socket, *self._callers):
            connection.close()

    def _accept(self) -> None:
        for _ in range(_ACCEPTS_IN_A_TURN):
            try:
                connection, (host, *_) = self._socket.accept()
            except BlockingIOError:
                return
            except OSError:
                # Descriptors or memory have run out. The port would stay readable and keep the
                # role spinning, so it rests until the next tick.
                self._reactor.unwatch(self._socket.fileno())
                self._is_accepting = False
                return
            connection.setblocking(False)
            self._reactor.watch(connection.fileno(), partial(self._read, connection))
            self._callers[connection] = _Caller(host, time.monotonic() + _GREETING_SECONDS)
            self._read(connection)
            if len(self._callers) > MOST_CALLERS:
                self._make_room()

    def _make_room(self) -> None:
        """The host with the most callers loses its oldest, so that it crowds out only itself."""
        ((busiest, _),) = Counter(caller.host for caller in self._callers.values()).most_common(1)
        oldest = next(one for one, caller in self._callers.items() if caller.host == busiest)
        self._last_chance(oldest)

    def _tick(self) -> None:
        if not self._is_accepting:
            self._reactor.watch(self._socket.fileno(), self._accept)
            self._is_accepting = True
        now = time.monotonic()
        for late in [one for one, caller in self._callers.items() if caller.deadline <= now]:
            self._last_chance(late)

    def _last_chance(self, connection: socket.socket) -> None:
        """Its greeting may have come while this process was busy."""
        self._read(connection)
        if connection in self._callers:
            self._refuse(connection, "it did not finish a greeting in time")

    def _read(self, connection: socket.socket) -> None:
        caller = self._callers[connection]
        try:
            more = connection.recv(greeting.GREETING_BYTES - len(caller.said))
        except BlockingIOError:
            return
        except OSError:
            more = b""
        caller.said += more
        if not more or not greeting.may_begin_greeting(caller.said):
            self._refuse(connection, "it sent no greeting")
        elif len(caller.said) == greeting.GREETING_BYTES:
            self._judge(connection, caller.said)

    def _judge(self, connection: socket.socket, said: bytes) -> None:
        invited, number = self._expected.get(greeting.name_of(said), (None, 0))
        if not invited or not hmac.compare_digest(said, greeting.greeting(invited.secret, number)):
            return self._refuse(connection, "its greeting is wrong, or has been used")
        del self._expected[greeting.name_of(said)]
        self._forget(connection)
        invited.admitted[number] = connection
        with contextlib.suppress(OSError):  # The engine will find that it is broken.
            connection.send(greeting.answer(invited.secret, number), socket.MSG_NOSIGNAL)
        if len(invited.admitted) == greeting.CONNECTIONS:
            invited.on_complete([invited.admitted.pop(n) for n in range(greeting.CONNECTIONS)])

    def _refuse(self, connection: socket.socket, why: str) -> None:
        host = self._forget(connection).host
        connection.close()
        self._refusals += 1
        if time.monotonic() >= self._logged_at + _LOG_EVERY_SECONDS:
            self._logged_at = time.monotonic()
            message = "Refused %s at data port %d, because %s. That makes %d refusals."
            log.warning(message, host, self.port, why, self._refusals)

    def _forget(self, connection: socket.socket) -> _Caller:
        self._reactor.unwatch(connection.fileno())
        return self._callers.pop(connection)


def _listen(host: str, ports: DataPorts) -> socket.socket:
    family, *_, (address, _, *scope) = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
    for port in ports.local:
        try:
            listening = socket.create_server(
                (address, port, *scope),
                family=family,
                backlog=socket.SOMAXCONN,
                dualstack_ipv6=family == socket.AF_INET6,
            )
        except OSError as error:
            if error.errno == errno.EADDRINUSE and port != ports.local[-1]:
                continue
            raise AddressUnavailable(
                f"Cannot take data connections at {host} on {ports}: {error.strerror}. "
                "Give data_ports a free port for each rank on this host."
            ) from None
        break
    listening.setblocking(False)
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, _DEFER_SECONDS)
    return listening
