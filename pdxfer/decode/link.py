"""Decode's end of the data path from one prefill rank."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from pdxfer.cache.layout.planner import copy_row
from pdxfer.cache.pool import memory_of
from pdxfer.decode.destination import Destination
from pdxfer.errors import ProtocolError
from pdxfer.transport.data import _ucx, gpu
from pdxfer.transport.data.contexts import RING_SLOTS, SLOT_BYTES, Region, UcxContexts, ucx_errors
from pdxfer.transport.data.local_socket import LocalSocket
from pdxfer.transport.data.paths import UcxPath
from pdxfer.transport.data.pieces import Staging, link_parts
from pdxfer.transport.links import Links
from pdxfer.transport.peer import Negotiated, Peer
from pdxfer.transport.wire.messages import Hello, Keys, Ready, RemoteRegion, seal


class ReceiveLink:
    """Opens the pool and a ring to one prefill rank. `keys` tells that rank how to reach them."""

    def __init__(
        self,
        contexts: UcxContexts,
        negotiated: Negotiated,
        local_host: str,
        lock: "threading.RLock",
    ) -> None:
        """It may be slow: the first link on a path registers the pool."""
        self._contexts, self._route = contexts, negotiated.route
        self._lock = lock
        self._receiver: _ucx.Receiver | None = None
        self.one_sided = True
        self.writer_on_gpu = False
        self.local_socket: LocalSocket | None = None
        with contextlib.ExitStack() as held:
            self._ring = Staging(contexts, RING_SLOTS * SLOT_BYTES, shared=True)
            held.callback(self._ring.close)
            scratch = Staging(contexts, SLOT_BYTES) if negotiated.checksums else None
            if scratch:
                held.callback(scratch.close)
            regions = [*contexts.regions, Region.of(self._ring.memory)]
            token = None
            if negotiated.rendezvous and negotiated.transport == "auto":
                fds = [region.fd for region in regions if region.fd is not None]
                if reached := LocalSocket.reach(negotiated.rendezvous, fds):
                    self.local_socket, token = reached
                    held.callback(self.local_socket.close)
            self._ring.memory.close_fd()

            path = UcxPath.to_peer(negotiated, local_host, self.local_socket)
            context, self._connection = contexts.open(path)
            held.callback(self._connection.close)
            registrations = [*context.registrations, context.register(regions[-1])]
            held.callback(registrations.clear)
            if context.unregistered and context.medium != "host" and negotiated.lane == "auto":
                gpu.warn_of_staging(context.unregistered)
            keys: list[bytes | None] = (
                [None] * len(contexts.regions) if context.unregistered else []
            )
            keys += [seal(registration.key()) for registration in registrations]
            *remote_pool, remote_ring = (
                RemoteRegion(
                    address=region.address,
                    size=region.size,
                    key=key,
                    on_gpu=region.on_gpu,
                    shared=bool(token) and region.fd is not None,
                    ipc=gpu.share(contexts.copier, region.address, region.size)
                    if token and region.on_gpu
                    else None,
                )
                for region, key in zip(regions, keys, strict=True)
            )
            pieces, views = self._describe_pieces()
            self._parts = link_parts(
                self._connection,
                self._route,
                pieces,
                ring_slots=RING_SLOTS,
                slot_bytes=SLOT_BYTES,
                scratch=scratch,
            )
            self.keys = Keys(
                worker=seal(self._connection.address()),
                regions=remote_pool,
                ring=remote_ring,
                ring_slots=RING_SLOTS,
                slot_bytes=SLOT_BYTES,
                blocks=memory_of(contexts.pool).table_blocks,
                views=np.array(views, "<i8").tobytes(),
                token=token,
                sees_process=bool(self.local_socket and self.local_socket.process),
            )
            self._held = held.pop_all()

    def run(self, engine: _ucx.Engine, ready: Ready) -> _ucx.Receiver:
        """Hands the connection to the engine."""
        if self._receiver:
            raise ProtocolError("Prefill said twice that it is ready.")
        self.one_sided, self.writer_on_gpu = ready.one_sided, ready.on_gpu
        self._connection.connect(ready.worker)
        executor = self._contexts.copier.executor
        self._receiver = _ucx.Receiver(engine, executor, self._parts, self._ring.memory.address)
        return self._receiver

    def start(self, leg: int, destination: Destination) -> _ucx.Grant:
        """Lets the engine take a leg's bytes. Call it before the grant is sent.

        Raises Unsupported if prefill moves only whole blocks, and the cached prefix ends in one.
        """
        assert self._receiver, "grants wait until the peer is connected"
        tokens, cached = destination.tokens, destination.cached_tokens
        spans = [
            table.span(destination.ids[table.dst.name], tokens, cached)
            for table in self._route.tables
        ]
        return self._receiver.start(leg, spans)

    def stop(self, leg: int) -> None:
        """Asks the engine to stop writing for a leg. An event says when it has."""
        assert self._receiver, "only a leg that started is stopped"
        self._receiver.stop(leg)

    @property
    def on_this_host(self) -> bool:
        return self.local_socket is not None

    def when_writer_stops(self, callback: Callable[[], None]) -> None:
        """Calls back, under the role's lock, once a prefill on this host has closed or died."""

        def wait() -> None:
            # This thread keeps the tensors alive, also once the role and the pool are dropped.
            assert self.local_socket
            self.local_socket.wait_for_end(self.writer_on_gpu)
            with self._lock:
                callback()

        threading.Thread(target=wait, name="pdxfer-quarantine", daemon=True).start()

    def close(self) -> None:
        self._held.close()

    def _describe_pieces(self) -> tuple[list[_ucx.Piece], list[tuple[int, ...]]]:
        """The route's destinations, for this engine and for prefill."""
        views = memory_of(self._contexts.pool).views
        pieces, described = [], list[tuple[int, ...]]()
        for piece in self._route.pieces:
            view = views[piece.layer][piece.tensor.name]
            # This end copies only out of the ring, so it never looks at a piece's source.
            copy = copy_row(src=view, dst=view, heads=piece.heads)
            pieces.append(_ucx.Piece(copy=copy, layer=piece.layer, table=piece.table))
            region = self._contexts.region_of[piece.layer, piece.tensor.name]
            described.append((region, *view.native(piece.heads.start)))
        return pieces, described


def set_up_link(links: Links, peer: Peer[ReceiveLink, Any], message: Hello | Keys | Ready) -> None:
    """Decode makes its end after the Hello and sends its Keys. Prefill's Ready starts the link."""
    if isinstance(message, Hello) and (negotiated := peer.negotiated):
        links.build(
            peer,
            make=lambda local_host: ReceiveLink(links.contexts, negotiated, local_host, links.lock),
            then=lambda link: peer.send(link.keys),
        )
    elif isinstance(message, Ready) and peer.link:
        with ucx_errors():
            links.add_running(peer, peer.link.run(links.engine, message))
    else:
        raise ProtocolError(f"{peer} sent {type(message).__name__}, which is not its to send.")
