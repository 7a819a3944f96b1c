"""One end of a link's channel, until the engine has it: over UCX, or over sockets.

UCX's TCP transport lets whoever reaches its port write anywhere in the process. So two ranks use
UCX only for RDMA, and sockets otherwise, unless they need UCX's puts or one of them has no sockets.
"""

import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass

from pdxfer.errors import ProtocolError
from pdxfer.transport.data import _ucx
from pdxfer.transport.data.chosen_path import ChosenPath, Medium
from pdxfer.transport.data.contexts import ONLY_OVER_RDMA, Context, UcxContexts
from pdxfer.transport.data.local_socket import LocalSocket
from pdxfer.transport.data.paths import UcxPath, wants_cards
from pdxfer.transport.data.rings import GpuBuffer, HostBuffer
from pdxfer.transport.peer import Negotiated
from pdxfer.transport.wire.messages import RemoteRegion, seal
from pdxfer.unavailable import Unavailable

# From these mean run lengths the kernel copies between the pool and the socket. It does not fetch
# the next run ahead, as the executor does, so shorter runs are better off passing through the ring.
# That saves prefill the kernel's copy, whereas for decode it is one copy more.
_SENT_DIRECTLY_FROM_BYTES = 16 << 10
_RECEIVED_DIRECTLY_FROM_BYTES = 2 << 10
_MOST_SOCKET_THREADS = 4


def socket_threads() -> _ucx.SocketThreads:
    """They start when a link first has several frames to move."""
    return _ucx.SocketThreads(min(len(os.sched_getaffinity(0)), _MOST_SOCKET_THREADS))


@dataclass(frozen=True)
class Targets:
    """Where prefill gathers its frames, and decode's memory, which its puts go to."""

    staging: HostBuffer | GpuBuffer
    regions: Sequence[RemoteRegion]
    ring: RemoteRegion
    slot_bytes: int
    ring_is_mapped: bool


class SocketEnd:
    """The peer can write nothing through it, so no memory is registered."""

    context = None
    worker = None

    def __init__(self, contexts: UcxContexts, medium: Medium, why_not_rdma: str | None) -> None:
        self._contexts, self.medium = contexts, medium
        transport = "socket/unix" if medium == "host" else "socket/tcp"
        self.path = ChosenPath(medium, (transport,), why_not_rdma)
        self.sockets: list[socket.socket] = []
        """The one for messages, and then those for frames. They are set before `channel()`."""
        self.no_puts: Unavailable | None = ONLY_OVER_RDMA
        self.is_tcp_socket = medium == "tcp"

    def reach(self, worker: bytes | None) -> "SocketEnd":
        return self

    def carry_no_frames(self) -> None:
        """Prefill has mapped decode's ring."""
        while len(self.sockets) > 1:
            self.sockets.pop().close()

    def pool_key(self, number: int) -> bytes | None:
        return None

    def ring_key(self, buffer: HostBuffer | GpuBuffer) -> bytes | None:
        return None

    def can_put_into(self, region: RemoteRegion) -> bool:
        return False

    def channel(self, threads: _ucx.SocketThreads, targets: Targets | None = None) -> _ucx.Channel:
        fds = [connection.detach() for connection in self.sockets]
        run_bytes = _SENT_DIRECTLY_FROM_BYTES if targets else _RECEIVED_DIRECTLY_FROM_BYTES
        direct_from = None if self._contexts.copier.on_gpu else run_bytes
        slots = targets.staging.region if targets else None
        slot_file = (slots.fd, slots.address) if slots and slots.fd is not None else None
        return _ucx.socket_channel(fds, threads, direct_from, slot_file)

    def close(self) -> None:
        for connection in self.sockets:
            connection.close()


class UcxEnd:
    """`fallback` is the end to use instead if the two ranks' cards cannot reach each other."""

    path: ChosenPath
    is_tcp_socket = False

    def __init__(
        self, context: Context, connection: _ucx.Connection, fallback: SocketEnd | None = None
    ) -> None:
        self.context, self._connection, self._fallback = context, connection, fallback
        self.medium = context.medium
        """The best that it can get, and after `reach()` what it has got."""
        self.no_puts = context.unregistered
        """Why this rank's pool takes part in no put."""

    @property
    def worker(self) -> bytes:
        return seal(self._connection.address())

    def reach(self, worker: bytes | None) -> "End":
        """Takes the peer's UCX address if it has one, and returns the end to go on with."""
        if worker is not None:
            try:
                self._connection.connect(worker)
            except RuntimeError:
                if not self._fallback:
                    raise
            else:
                self.path = self.context.inspect(self._connection)
                if self.context.copier.on_gpu and self.medium == "rdma" != self.path.medium:
                    self.no_puts = Unavailable(f"{ONLY_OVER_RDMA}, and UCX chose TCP")
                self.medium = self.path.medium
                return self
        if not self._fallback:
            raise ProtocolError("The peer gave no UCX address, and this link cannot use sockets.")
        self.close()
        return self._fallback

    def pool_key(self, number: int) -> bytes | None:
        return None if self.no_puts else seal(self.context.registrations[number].key())

    def ring_key(self, buffer: HostBuffer | GpuBuffer) -> bytes | None:
        return seal(buffer.register(self.context).key())

    def can_put_into(self, region: RemoteRegion) -> bool:
        """Off RDMA, UCX would emulate a put into GPU memory with blocking copies."""
        return region.key is not None and (self.medium == "rdma" or not region.on_gpu)

    def channel(self, threads: _ucx.SocketThreads, targets: Targets | None = None) -> _ucx.Channel:
        """Decode has no `targets`."""
        if not targets:
            return _ucx.ucx_channel(self._connection)
        if not self.can_put_into(targets.ring):
            raise ProtocolError("Decode's ring has no key.")
        return _ucx.ucx_channel(
            self._connection,
            local_regions=[*self.context.registrations, targets.staging.register(self.context)],
            remote_keys=[
                region.key if region.key and self.can_put_into(region) else b""
                for region in (*targets.regions, targets.ring)
            ],
            ring_address=None if targets.ring_is_mapped else targets.ring.address,
            slot_bytes=targets.slot_bytes,
        )

    def close(self) -> None:
        self._connection.close()


End = SocketEnd | UcxEnd


def open_end(
    contexts: UcxContexts,
    negotiated: Negotiated,
    local_host: str,
    local_socket: LocalSocket | None,
    cross_process_copy: bool = True,
    rdma_on_this_host: bool = False,
) -> End:
    """It may be slow: the first end over UCX registers the pool. See `UcxPath.to_peer`."""
    if not negotiated.may_use_sockets:
        path = UcxPath.to_peer(
            negotiated, local_host, local_socket, cross_process_copy, rdma_on_this_host
        )
        return UcxEnd(*contexts.open(path))
    if not wants_cards(negotiated, local_host, local_socket, rdma_on_this_host):
        return SocketEnd(contexts, "host" if local_socket else "tcp", why_not_rdma=None)
    opened = contexts.open_cards() if negotiated.peer_has_card else None
    sockets = SocketEnd(contexts, "tcp", contexts.why_not_rdma())
    return UcxEnd(*opened, fallback=sockets) if opened else sockets
