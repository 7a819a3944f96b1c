"""The calls that Prefill and Decode have in common."""

import atexit
import os
import threading
from typing import TYPE_CHECKING, Any, Self

from pdxfer.cache.pool import KVPool
from pdxfer.errors import InvalidArgument, PeerUnreachable, Timeout, Unsupported, copy_of
from pdxfer.transport.arguments import Addresses, address_list
from pdxfer.transport.control.addresses import Address
from pdxfer.transport.stats import RoleStats
from pdxfer.transport.wire.routes import Rank
from pdxfer.waiting import Signal, blocking

# These load UCX, and the metrics of a cache alone import this module.
if TYPE_CHECKING:
    from pdxfer.transport.peer import Peer
    from pdxfer.transport.peers import Peers


class Role:
    """A role runs from its constructor until it is closed. Any thread or event loop may call it."""

    pool: KVPool

    def __init__(self, pool: KVPool, peers: "Peers[Any, Any]", listen: str | None) -> None:
        self.pool, self._peers, self._tally = pool, peers, peers.protocol.tally
        self._reactor, self._options = peers.reactor, peers.options
        self._pid = os.getpid()
        self._closing = threading.Lock()
        self._is_shut, self._shut = False, Signal()
        peers.start(listen)
        atexit.register(self._shut_down_once)

    @property
    def address(self) -> str | None:
        """Where it listens, with the port that it got, or None if it only dials."""
        return str(self._peers.address) if self._peers.address else None

    async def connect(self, address: Addresses, timeout: float | None = None) -> None:
        """Shakes hands with one peer or several, ahead of the first request."""
        timeout = self._options.timeout_or_default(timeout)
        changed = Signal()
        with self._reactor.lock:
            peers = self._dial("address", address)
            for peer in peers:
                peer.waiters += 1
                peer.changed.add(changed.notify)

        def is_decided() -> bool:
            return any(peer.error for peer in peers) or all(peer.connected for peer in peers)

        try:
            await self._reactor.wait(changed, is_decided, timeout)
        finally:
            with self._reactor.lock:
                error = next((peer.error for peer in peers if peer.error), None)
                late = [peer for peer in peers if not peer.connected]
                for peer in peers:
                    peer.waiters -= 1
                    peer.changed.discard(changed.notify)
                    self._peers.give_up_on(peer)
        if error:
            raise copy_of(error)
        if late:
            names = ", ".join(map(str, late))
            raise PeerUnreachable(f"No handshake with {names} in {timeout:g} s. Is it up?")

    def is_connected(self, address: str) -> bool:
        """Whether this role dialled the address, and a request could start moving at once."""
        self._reactor.poll()
        peer = self._peers.dialled(Address.parse(address))
        return bool(peer and peer.connected)

    def stats(self) -> RoleStats:
        """Totals of the requests that have ended, and the pool's blocks and the peers now."""
        with self._reactor.lock:
            return self._tally.report(
                self.pool, self._peers.protocol.in_flight, self._peers.paths()
            )

    async def drain(self, timeout: float | None = None) -> None:
        """Waits until no request is in flight, so that closing aborts none."""
        timeout, protocol = self._options.timeout_or_default(timeout), self._peers.protocol
        if not await self._reactor.wait(protocol.drained, lambda: not protocol.in_flight, timeout):
            raise Timeout(f"{protocol.in_flight} requests are still in flight after {timeout:g} s.")

    async def close(self) -> None:
        """Aborts what is in flight, and ends the role's threads. May be called twice."""
        if os.getpid() != self._pid:  # It is the parent's to close.
            return
        closer = threading.Thread(target=self._shut_down_once, name="pdxfer-close")
        closer.start()
        try:
            await self._reactor.wait(self._shut, lambda: self._is_shut, None)
        finally:
            closer.join()

    async def __aenter__(self) -> Self:
        self._peers.check_open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __enter__(self) -> Self:
        return blocking(self.__aenter__())

    def __exit__(self, *_: object) -> None:
        blocking(self.close())

    def _dial(self, name: str, addresses: Addresses) -> list["Peer[Any, Any]"]:
        """The peers at the addresses in the argument `name`. The caller holds the lock."""
        parsed = [Address.parse(address) for address in address_list(name, addresses)]
        if len(set(parsed)) < len(parsed):
            raise InvalidArgument(f"{name} has an address twice: {', '.join(map(str, parsed))}.")
        return [self._peers.dial(address) for address in parsed]

    def _shut_down(self) -> None:
        self._peers.shut_down()
        self._tally.close()

    def _shut_down_once(self) -> None:
        if os.getpid() != self._pid:  # A forked child has none of the threads.
            return
        with self._closing:
            try:
                if not self._is_shut:
                    atexit.unregister(self._shut_down_once)
                    self._shut_down()
            finally:
                self._is_shut = True
                self._shut.notify()


def name_of(role: Role) -> str:
    """Either `prefill` or `decode`."""
    return role._peers.protocol.rank.role


def rank_of(role: str, pool: KVPool) -> Rank:
    if not isinstance(pool, KVPool):
        raise InvalidArgument(f"pool is a {type(pool).__name__}, and must be a KVPool.")
    if role == "prefill" and pool.shard.dcp_size > 1:
        raise Unsupported(
            f"This pool has dcp_size={pool.shard.dcp_size}. Decode context parallelism is for a "
            "Decode: a Prefill needs every token of its heads, and so dcp_size=1."
        )
    return Rank(role, pool.spec, pool.shard, pool.layers)
