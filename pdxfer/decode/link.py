"""Decode's end of the data path from one prefill rank."""

import contextlib
import socket
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from pdxfer.cache.layout.planner import copy_row
from pdxfer.cache.pool import memory_of
from pdxfer.decode.destination import Destination
from pdxfer.errors import ProtocolError, TransportError
from pdxfer.transport.data import _ucx, gpu
from pdxfer.transport.data.chosen_path import ChosenPath
from pdxfer.transport.data.contexts import Region, UcxContexts, ucx_errors
from pdxfer.transport.data.ends import SocketEnd, open_end
from pdxfer.transport.data.local_socket import LINK_SOCKETS, LocalSocket
from pdxfer.transport.data.pieces import link_parts
from pdxfer.transport.data.rings import Ring
from pdxfer.transport.links import Links
from pdxfer.transport.peer import Negotiated, Peer
from pdxfer.transport.wire.messages import (
    GpuRing,
    Hello,
    Keys,
    LinkMessage,
    Probe,
    Probed,
    Ready,
    RemoteRegion,
    SharedGpuMemory,
    printable,
)
from pdxfer.unavailable import Unavailable


class ReceiveLink:
    """Opens the pool and a ring to one prefill rank. `keys` tells that rank how to reach them."""

    def __init__(
        self,
        links: Links,
        negotiated: Negotiated,
        local_host: str,
        unmappable: Unavailable | None,
    ) -> None:
        """It may be slow: the first link on a path registers the pool.

        `unmappable` is why a prefill on this host cannot write the pool with its GPU.
        """
        contexts = self._contexts = links.contexts
        self._negotiated, self._route, self._lock = negotiated, negotiated.route, links.lock
        self._receiver: _ucx.Receiver | None = None
        self._ring: Ring[Any] | None = None
        """The one that prefill has chosen."""
        self.one_sided = True
        self.writer_on_gpu = False
        self.local_socket: LocalSocket | None = None
        takes_cards = unmappable and _gains_from_cards(contexts, negotiated, local_host)
        cards_because = unmappable if takes_cards else None
        with contextlib.ExitStack() as held:
            buffers = held.enter_context(contextlib.ExitStack())  # They outlive the connection.
            if not cards_because and (reached := _reach(negotiated)):
                self.local_socket = reached
                held.callback(reached.close)
            self.end = end = open_end(
                contexts,
                negotiated,
                local_host,
                self.local_socket,
                rdma_on_this_host=bool(cards_because),
            )
            held.callback(end.close)
            is_staged = contexts.copier.on_gpu and end.medium != "host"
            if end.no_puts and is_staged and negotiated.lane == "auto":
                gpu.warn_of_staging(end.no_puts)

            self._scratch = links.rings.scratch(buffers) if negotiated.checksums else None
            self._host_ring, self._gpu_ring = links.rings.for_receiving(
                buffers,
                may_be_large=_gains_from_large_slots(
                    contexts, negotiated, self.local_socket, unmappable
                ),
                over_tcp=end.is_tcp_socket,
                gpudirect=None if end.no_puts else end.context,
            )
            token = self._hand_over(self.local_socket) if self.local_socket else None
            self._host_ring.buffer.close_fd()

            self._pieces, views = self._describe_pieces()
            self._parts(self._host_ring)  # This refuses rows that no slot holds.
            self.keys = Keys(
                worker=end.worker,
                regions=self._describe_pool(unmappable),
                ring=self._describe_ring(self._host_ring),
                ring_slots=self._host_ring.shape.slots,
                slot_bytes=self._host_ring.shape.slot_bytes,
                gpu_ring=self._describe_gpu_ring(),
                blocks=memory_of(contexts.pool).table_blocks,
                views=np.array(views, "<i8").tobytes(),
                token=token,
                sees_process=bool(self.local_socket and self.local_socket.process),
                why_cards_on_one_host=printable(cards_because.reason) if cards_because else "",
            )
            self._held = held.pop_all()

    @property
    def path(self) -> ChosenPath:
        return self.end.path

    def take_ready(self, ready: Ready) -> None:
        """Follows prefill's choice of a ring, and between UCX and sockets."""
        if self._ring:
            raise ProtocolError("Prefill said twice that it is ready.")
        self._ring = self._gpu_ring if ready.uses_gpu_ring else self._host_ring
        if not self._ring:
            raise ProtocolError("Prefill chose a ring on the GPU, and was offered none.")
        self.one_sided, self.writer_on_gpu = ready.one_sided, ready.on_gpu
        self.end = self.end.reach(ready.worker)
        if isinstance(self.end, SocketEnd):
            if ready.worker is not None or ready.uses_gpu_ring:
                raise TransportError(
                    "Prefill chose RDMA, and decode's cards cannot reach it. Give both sides "
                    "`devices` on one rail, or transport='tcp'."
                )
            if ready.maps_ring:
                self.end.carry_no_frames()

    def run(self, links: Links) -> _ucx.Receiver:
        """Hands the channel to the engine."""
        assert self._ring, "prefill has said that it is ready"
        executor, region = self._contexts.copier.executor, self._ring.buffer.region
        channel, parts = self.end.channel(links.socket_threads), self._parts(self._ring)
        self._receiver = _ucx.Receiver(
            links.engine, executor, channel, parts, region.address, region.on_gpu
        )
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

    def _hand_over(self, local_socket: LocalSocket) -> bytes:
        """Gives a prefill on this host the memory that it can map, and its ends of any sockets."""
        regions = [*self._contexts.regions, self._host_ring.buffer.region]
        fds = [region.fd for region in regions if region.fd is not None]
        with contextlib.ExitStack() as closing:
            if isinstance(self.end, SocketEnd):
                for _ in range(LINK_SOCKETS):
                    ours, theirs = socket.socketpair()
                    self.end.sockets.append(ours)
                    fds.append(closing.enter_context(theirs).fileno())
            return local_socket.hand_over(fds)

    def _parts(self, ring: Ring[Any]) -> _ucx.LinkParts:
        return link_parts(self._negotiated, self._pieces, ring=ring.shape, scratch=self._scratch)

    def _describe_pool(self, unmappable: Unavailable | None) -> list[RemoteRegion]:
        described = []
        for number, region in enumerate(self._contexts.regions):
            remote = self._describe(region, self.end.pool_key(number))
            if self.local_socket and region.on_gpu and unmappable:
                remote.ipc = SharedGpuMemory(refusal=printable(unmappable.reason))
            elif self.local_socket and region.on_gpu:
                remote.ipc = gpu.share(self._contexts.copier, region.address, region.size)
            described.append(remote)
        return described

    def _describe_ring(self, ring: Ring[Any]) -> RemoteRegion:
        return self._describe(ring.buffer.region, self.end.ring_key(ring.buffer))

    def _describe_gpu_ring(self) -> GpuRing | None:
        if not (ring := self._gpu_ring):
            return None
        region = self._describe_ring(ring)
        return GpuRing(region=region, slots=ring.shape.slots, slot_bytes=ring.shape.slot_bytes)

    def _describe(self, region: Region, key: bytes | None) -> RemoteRegion:
        return RemoteRegion(
            address=region.address,
            size=region.size,
            key=key,
            on_gpu=region.on_gpu,
            shared=self.on_this_host and region.fd is not None,
        )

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


def set_up_link(links: Links, peer: Peer[ReceiveLink, Any], message: LinkMessage) -> None:
    """Decode makes its end after the Hello and sends its Keys. Prefill's Ready starts the link.

    If prefill's GPU may map the pool, a Probe and its answer come first, since the path that the
    Keys describe depends on them.
    """
    negotiated, offset = peer.negotiated, peer.probe_offset
    assert negotiated, "other messages are taken only after the hello"
    if isinstance(message, Hello) and _may_be_mapped_by_gpu(negotiated):
        links.in_background(peer, lambda: _try_mapping(links, peer, negotiated))
    elif isinstance(message, Hello):
        _build(links, peer, negotiated, find_unmappable=lambda: None)
    elif isinstance(message, Probed) and offset is not None:
        _build(links, peer, negotiated, lambda: links.probes.check(offset, message))
    elif isinstance(message, Ready) and peer.link:
        with ucx_errors():
            peer.link.take_ready(message)
            links.run(peer, peer.link.end, peer.link.run)
    else:
        raise ProtocolError(f"{peer} sent {type(message).__name__}, which is not its to send.")


def _build(
    links: Links,
    peer: Peer[ReceiveLink, Any],
    negotiated: Negotiated,
    find_unmappable: Callable[[], Unavailable | None],
) -> None:
    links.build(
        peer,
        make=lambda local_host: ReceiveLink(links, negotiated, local_host, find_unmappable()),
        then=lambda link: peer.send(link.keys),
    )


def _reach(negotiated: Negotiated) -> LocalSocket | None:
    if negotiated.rendezvous and negotiated.transport == "auto":
        return LocalSocket.reach(negotiated.rendezvous)
    return None


def _may_be_mapped_by_gpu(negotiated: Negotiated) -> bool:
    knows_probes = "mapping probes" in negotiated.peer_knows
    return negotiated.peer_on_gpu and knows_probes and negotiated.lane in ("auto", "mapped")


def _try_mapping(links: Links, peer: Peer[ReceiveLink, Any], negotiated: Negotiated) -> None:
    """Sends a Probe, or goes on to the Keys if the answer is plain without one."""
    outcome: Probe | Unavailable | None = None
    if local_socket := _reach(negotiated):
        local_socket.close()  # The link makes one of its own, if it stays off the cards.
        if not local_socket.process:
            outcome = gpu.UNWATCHED
        elif links.contexts.copier.on_gpu:
            outcome = links.probes.offer(links.contexts.regions)
    with links.lock:
        if peer.error:
            return
        if isinstance(outcome, Probe):
            peer.probe_offset = outcome.memory.offset
            peer.send(outcome)
        else:
            _build(links, peer, negotiated, lambda: outcome)


def _gains_from_cards(contexts: UcxContexts, negotiated: Negotiated, local_host: str) -> bool:
    """For a prefill on this host. Unless cards write the pool, the shared ring is the faster."""
    if not contexts.has_card or not negotiated.peer_has_card or negotiated.lane == "mapped":
        return False
    end = open_end(contexts, negotiated, local_host, None, rdma_on_this_host=True)
    with contextlib.closing(end):
        return end.medium == "rdma" and not end.no_puts


def _gains_from_large_slots(
    contexts: UcxContexts,
    negotiated: Negotiated,
    local_socket: LocalSocket | None,
    unmappable: Unavailable | None,
) -> bool:
    """Whether frames will pass through the ring, with a GPU's launch for each at either end."""
    pool_is_shared = all(region.on_gpu or region.fd is not None for region in contexts.regions)
    is_mapped = local_socket and _may_be_mapped_by_gpu(negotiated) and pool_is_shared
    if (is_mapped and not unmappable) or negotiated.lane in ("mapped", "put"):
        return False
    has_gpu = contexts.copier.on_gpu or negotiated.peer_on_gpu
    return has_gpu and "large slots" in negotiated.peer_knows
