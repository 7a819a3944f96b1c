"""Decode's end of the data path from one prefill rank."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from pdxfer.cache.pool import memory_of
from pdxfer.decode.destination import Destination
from pdxfer.errors import ProtocolError
from pdxfer.transport.data import _ucx, gpu
from pdxfer.transport.data.contexts import RING_SLOTS, SLOT_BYTES, Region, UcxContexts, ucx_errors
from pdxfer.transport.data.local_socket import LocalSocket
from pdxfer.transport.data.paths import UcxPath
from pdxfer.transport.data.pieces import NOWHERE, Staging, link_parts, piece_row
from pdxfer.transport.links import Links
from pdxfer.transport.peer import Negotiated, Peer
from pdxfer.transport.wire.messages import Hello, Keys, Ready, RemoteRegion, seal


class ReceiveLink:
    def __init__(
        self, fabric: UcxContexts, terms: Negotiated, local_host: str, lock: "threading.RLock"
    ) -> None:
        """It may be slow: the first link on a path registers the pool."""
        self._fabric, self._route = fabric, terms.route
        self._lock = lock
        self._receiver: _ucx.Receiver | None = None
        self.one_sided = True
        self.writer_on_gpu = False
        self.lifeline: LocalSocket | None = None
        with contextlib.ExitStack() as held:
            self._ring = Staging(fabric, RING_SLOTS * SLOT_BYTES, shared=True)
            held.callback(self._ring.close)
            scratch = Staging(fabric, SLOT_BYTES) if terms.checksums else None
            if scratch:
                held.callback(scratch.close)
            regions = [*fabric.regions, Region.of(self._ring.memory)]
            token = None
            if terms.rendezvous and terms.transport == "auto":
                fds = [region.fd for region in regions if region.fd is not None]
                if reached := LocalSocket.reach(terms.rendezvous, fds):
                    self.lifeline, token = reached
                    held.callback(self.lifeline.close)
            self._ring.memory.close_fd()

            path = UcxPath.to_peer(terms, local_host, self.lifeline)
            context, self._connection = fabric.open(path)
            held.callback(self._connection.close)
            registrations = [*context.registrations, context.register(regions[-1])]
            held.callback(registrations.clear)
            if context.unregistered and context.medium != "host" and terms.lane == "auto":
                gpu.warn_of_staging(context.unregistered)
            keys: list[bytes | None] = [None] * len(fabric.regions) if context.unregistered else []
            keys += [seal(registration.key()) for registration in registrations]
            *remote_pool, remote_ring = (
                RemoteRegion(
                    address=region.address,
                    size=region.size,
                    key=key,
                    on_gpu=region.on_gpu,
                    shared=bool(token) and region.fd is not None,
                    ipc=gpu.share(fabric.copier, region.address, region.size)
                    if token and region.on_gpu
                    else None,
                )
                for region, key in zip(regions, keys, strict=True)
            )
            rows, views = self._describe_pieces()
            self._parts = link_parts(
                self._connection, terms, rows, (RING_SLOTS, SLOT_BYTES), scratch
            )
            self.keys = Keys(
                worker=seal(self._connection.address()),
                regions=remote_pool,
                ring=remote_ring,
                ring_slots=RING_SLOTS,
                slot_bytes=SLOT_BYTES,
                blocks=memory_of(fabric.pool).table_blocks,
                views=np.array(views, "<i8").tobytes(),
                token=token,
                sees_process=bool(self.lifeline and self.lifeline.process),
            )
            self._held = held.pop_all()

    def run(self, engine: _ucx.Engine, ready: Ready) -> _ucx.Receiver:
        """Hands the connection to the engine."""
        if self._receiver:
            raise ProtocolError("Prefill said twice that it is ready.")
        self.one_sided, self.writer_on_gpu = ready.one_sided, ready.on_gpu
        self._connection.connect(ready.worker)
        executor = self._fabric.copier.executor
        self._receiver = _ucx.Receiver(engine, executor, self._parts, self._ring.memory.address)
        return self._receiver

    def start(self, transfer: int, target: Destination) -> _ucx.Grant:
        assert self._receiver, "grants wait until the peer is connected"
        ids = [target.ids[table] for table in self._route.tables]
        starts = [target.starts[table] for table in self._route.tables]
        return self._receiver.start(_ucx.Extent(transfer, ids, starts, target.end))

    def stop(self, transfer: int) -> None:
        assert self._receiver, "only a transfer that started is stopped"
        self._receiver.stop(transfer)

    @property
    def on_this_host(self) -> bool:
        return self.lifeline is not None

    def when_writer_stops(self, callback: Callable[[], None]) -> None:
        """Calls back, under the role's lock, once a prefill on this host has closed or died."""

        def wait() -> None:
            # This thread keeps the tensors alive, also once the role and the pool are dropped.
            assert self.lifeline
            self.lifeline.wait_for_end(self.writer_on_gpu)
            with self._lock:
                callback()

        threading.Thread(target=wait, name="pdxfer-quarantine", daemon=True).start()

    def close(self) -> None:
        self._held.close()

    def _describe_pieces(self) -> tuple[list[tuple[int, ...]], list[tuple[int, ...]]]:
        """The route's destinations, for this engine and for prefill."""
        pool, rows, views = self._fabric.pool, [], list[tuple[int, ...]]()
        for part in self._route.parts:
            view = memory_of(pool).views[part.layer][part.tensor.name]
            dst, shape = view.native(part.heads.start), (len(part.heads), view.row_bytes)
            table = self._route.tables.index(pool.spec.layer(part.layer).table)
            rows.append(piece_row(NOWHERE, dst, shape, part.layer, tables=(0, table)))
            views.append((self._fabric.region_of[part.layer, part.tensor.name], *dst))
        return rows, views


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
