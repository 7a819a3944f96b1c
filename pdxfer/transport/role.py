"""What Prefill and Decode have in common."""

import abc
import atexit
import contextlib
import os
import threading
from collections.abc import Callable
from typing import Any, Self

from pdxfer.cache.pool import KVPool
from pdxfer.errors import InvalidArgument, PeerUnreachable, Timeout, Unsupported
from pdxfer.transport.arguments import Addresses, address_list
from pdxfer.transport.control.addresses import Address
from pdxfer.transport.peer import Peer
from pdxfer.transport.peers import Peers
from pdxfer.transport.stats import RoleStats
from pdxfer.waiting import blocking


class Role(abc.ABC):
    """A role runs from its constructor until it is closed. Any thread or event loop may call it."""

    pool: KVPool

    def __init__(self, board: Peers[Any, Any], listen: str | None) -> None:
        self.pool = board.fabric.pool
        self._base = board
        self._pid = os.getpid()
        self._closing = threading.Lock()
        self._is_shut = False
        board.start(listen)
        atexit.register(self._shut_down)

    @property
    def address(self) -> str | None:
        """Where it listens, with the port that it got, or None if it only dials."""
        return str(self._base.address) if self._base.address else None

    async def connect(self, address: Addresses, timeout: float | None = None) -> None:
        """Shakes hands with one peer or several, ahead of the first request."""
        board = self._base
        timeout = board.options.timeout_or_default(timeout)
        dial = self._dialler("address", address)
        with board.lock:
            peers = dial()
            for peer in peers:
                peer.waiters += 1
        try:
            await board.changed.wait(
                lambda: any(peer.error for peer in peers) or all(peer.connected for peer in peers),
                timeout,
            )
        finally:
            with board.lock:
                error = next((peer.error for peer in peers if peer.error), None)
                late = [peer for peer in peers if not peer.connected]
                for peer in peers:
                    peer.waiters -= 1
                    board.give_up_on(peer)
        if error or late:
            names = ", ".join(map(str, late))
            raise error or PeerUnreachable(f"No handshake with {names} in {timeout:g} s. Is it up?")

    def is_connected(self, address: str) -> bool:
        """Whether this role dialled the address, and a request could start moving at once."""
        peer = self._base.dialled(Address.parse(address))
        return bool(peer and peer.connected)

    def stats(self) -> RoleStats:
        """Totals of the requests that have ended, and the pool's blocks now."""
        with self._base.lock:
            return self._base.tally.report(self.pool, self._in_flight())

    async def drain(self, timeout: float | None = None) -> None:
        """Waits until no request is in flight, so that closing aborts none."""
        timeout = self._base.options.timeout_or_default(timeout)
        if not await self._base.changed.wait(lambda: not self._in_flight(), timeout):
            raise Timeout(f"{self._in_flight()} requests are still in flight after {timeout:g} s.")

    async def close(self) -> None:
        """Aborts what is in flight, and ends the role's threads. May be called twice."""
        closer = threading.Thread(target=self._shut_down, name="pdxfer-close")
        closer.start()
        try:
            await self._base.changed.wait(lambda: self._is_shut, None)
        finally:
            closer.join()

    async def __aenter__(self) -> Self:
        self._base.check_open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __enter__(self) -> Self:
        return blocking(self.__aenter__())

    def __exit__(self, *_: object) -> None:
        blocking(self.close())

    @abc.abstractmethod
    def _in_flight(self) -> int: ...

    def _dialler(self, name: str, addresses: Addresses) -> Callable[[], list[Peer[Any, Any]]]:
        """Looks up new host names now, which may be slow. Call the result under the lock."""
        board = self._base
        parsed = [Address.parse(address) for address in address_list(name, addresses)]
        if len(set(parsed)) < len(parsed):
            raise InvalidArgument(f"{name} has an address twice: {', '.join(map(str, parsed))}.")
        numbers = {address: address for address in parsed}
        for address in parsed:
            if not board.dialled(address):
                with contextlib.suppress(OSError):  # ZeroMQ tries again, as it may appear later
                    numbers[address] = address.resolved()
        return lambda: [board.dial(*pair) for pair in numbers.items()]

    def _shut_down(self) -> None:
        if os.getpid() != self._pid:  # a forked child has none of the threads
            return
        with self._closing:
            try:
                if not self._is_shut:
                    atexit.unregister(self._shut_down)
                    self._base.shut_down()
            finally:
                self._is_shut = True
                self._base.changed.notify()


def check_pool(pool: KVPool) -> KVPool:
    if not isinstance(pool, KVPool):
        raise InvalidArgument(f"pool is a {type(pool).__name__}, and must be a KVPool.")
    if pool.shard.dcp_size > 1:
        raise Unsupported(
            f"A transfer under decode context parallelism (dcp_size={pool.shard.dcp_size}) is not "
            "supported. Use dcp_size=1."
        )
    return pool
