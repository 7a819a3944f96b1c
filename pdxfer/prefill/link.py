"""Prefill's end of the data path to one decode rank."""

import contextlib
import dataclasses
import logging
import socket
from collections.abc import Sequence
from io import FileIO
from typing import Any

import numpy as np

from pdxfer.cache.layout.planner import View, copy_row
from pdxfer.cache.memory.host_memory import HostMemory
from pdxfer.cache.pool import memory_of
from pdxfer.errors import InvalidBlocks, ProtocolError
from pdxfer.prefill.lanes import LaneRule
from pdxfer.prefill.source import Source
from pdxfer.transport.data import _ucx, gpu
from pdxfer.transport.data.chosen_path import ChosenPath
from pdxfer.transport.data.ends import End, SocketEnd, Targets, open_end
from pdxfer.transport.data.local_socket import LINK_SOCKETS, LocalSocket
from pdxfer.transport.data.pieces import link_parts
from pdxfer.transport.data.rings import RingShape
from pdxfer.transport.links import Links
from pdxfer.transport.peer import Negotiated, Peer
from pdxfer.transport.wire.messages import (
    Grant,
    Hello,
    Keys,
    LinkMessage,
    Probe,
    Ready,
    RemoteRegion,
)
from pdxfer.transport.wire.routes import Piece
from pdxfer.unavailable import Unavailable

log = logging.getLogger(__name__)

# Decode describes each piece by its region, its address and three strides.
_NUMBERS_IN_VIEW = 5


class SendLink:
    """Maps or registers what it takes to write into one decode rank, and checks its grants."""

    def __init__(
        self,
        links: Links,
        negotiated: Negotiated,
        keys: Keys,
        local_host: str,
        local_socket: LocalSocket | None,
        files: Sequence[FileIO],
    ) -> None:
        """Takes over the local socket, through which `files` came. It may be slow: it maps
        decode's pool."""
        contexts = links.contexts
        self._contexts, self._negotiated, self._keys = contexts, negotiated, keys
        self._sender: _ucx.Sender | None = None
        with contextlib.ExitStack() as held:
            if local_socket:
                # It is closed last of all, as that says that no write can follow.
                held.callback(local_socket.close)
            has_sockets = bool(local_socket) and negotiated.may_use_sockets
            memfds = files[:-LINK_SOCKETS] if has_sockets else files
            self._mappings = self._map(memfds)
            held.callback(self._mappings.clear)
            self._reached = [self._reach(number, held) for number in range(len(keys.regions))]
            buffers = held.enter_context(contextlib.ExitStack())  # They outlive the connection.
            if mapped_ring := self._mappings[-1]:
                buffers.callback(contexts.copier.pin(mapped_ring.address, mapped_ring.size).close)

            end = self._open_end(local_host, local_socket)
            held.callback(end.close)
            self.end = end = end.reach(keys.worker)
            self._medium = end.medium
            if has_sockets and isinstance(end, SocketEnd):
                end.sockets = _sockets_in(files)
                if mapped_ring:
                    end.carry_no_frames()

            self._gpu_ring = keys.gpu_ring if self._medium == "rdma" else None
            self._ring, ring = self._choose_ring()
            self._slot_bytes = ring.slot_bytes
            self._staging, self._frame_bytes = links.rings.for_sending(
                ring,
                buffers,
                is_mapped=bool(mapped_ring),
                over_tcp=end.is_tcp_socket,
                gpudirect=None if end.no_puts else end.context,
            )
            scratch = links.rings.scratch(buffers) if negotiated.checksums else None
            pieces, self._rules = self._plan_pieces()
            self._parts = link_parts(negotiated, pieces, ring=ring, scratch=scratch)
            self._held = held.pop_all()

    @property
    def path(self) -> ChosenPath:
        return self.end.path

    @property
    def lanes(self) -> str:
        return " and ".join(sorted(set(map(str, self._rules))))

    def ready_message(self) -> Ready:
        maps_ring = bool(self._mappings[-1])
        # Decode cannot cut puts on one host, so it must not free a ring that they may still reach.
        puts_frames = self._medium == "host" and not maps_ring and self.end.context is not None
        one_sided = puts_frames or any(rule.one_sided for rule in self._rules)
        return Ready(
            worker=self.end.worker,
            one_sided=one_sided,
            on_gpu=self._contexts.copier.on_gpu,
            uses_gpu_ring=self._gpu_ring is not None,
            maps_ring=maps_ring,
        )

    def run(self, links: Links) -> _ucx.Sender:
        """Hands the channel to the engine."""
        ring, regions = self._mappings[-1], self._keys.regions
        addresses = [None if isinstance(at, Unavailable) else at.address for at in self._reached]
        addresses.append(ring.address if ring else None)
        remotes = [
            (region.address, at)
            for region, at in zip([*regions, self._ring], addresses, strict=True)
        ]
        targets = Targets(self._staging, regions, self._ring, self._slot_bytes, bool(ring))
        channel = self.end.channel(links.socket_threads, targets)
        executor = self._contexts.copier.executor
        rules = [(rule.lane, rule.put_from) for rule in self._rules]
        staging = self._staging.region.address
        self._sender = _ucx.Sender(
            links.engine, executor, channel, self._parts, remotes, rules, staging, self._frame_bytes
        )
        return self._sender

    def start(self, source: Source, grant: Grant) -> _ucx.Send:
        """Checks a grant against decode's pool, and sends into it whatever is or becomes ready."""
        if not self._sender:
            raise ProtocolError("A grant came before the data connections.")
        spans = []
        for table in self._negotiated.route.tables:
            name = table.dst.name
            try:
                ids = np.frombuffer(grant.block_ids[name], "<i4").astype(np.int64)
                table.dst.used_ids(ids, self._keys.blocks[name], source.tokens, grant.cached_tokens)
            except (KeyError, ValueError) as error:
                cause = error if isinstance(error, InvalidBlocks) else f"no ids for {name!r}"
                raise ProtocolError(f"A grant is not valid: {cause}") from None
            spans.append(table.span(ids, source.tokens, grant.cached_tokens))
        return self._sender.start(source.native, grant.transfer, spans)

    def stop(self, leg: int) -> None:
        """Asks the engine to stop reading for a leg. An event says when it has."""
        assert self._sender, "only a leg that started is stopped"
        self._sender.stop(leg)

    def close(self) -> None:
        self._held.close()

    def _map(self, memfds: Sequence[FileIO]) -> list[HostMemory | None]:
        """One entry for each of decode's regions, and the last for its ring."""
        keys, files = self._keys, list(memfds)
        mappings: list[HostMemory | None] = []
        for region in (*keys.regions, keys.ring):
            mapping = None
            if region.shared and files:
                try:
                    mapping = HostMemory.attach(files.pop(0).fileno())
                except OSError as error:
                    log.warning("Cannot map decode's memory (%s), so a slower lane is used.", error)
            if mapping and mapping.size < region.size:
                raise ProtocolError(f"Decode shared {mapping.size} bytes as {region.size}.")
            mappings.append(mapping)
        return mappings

    def _reach(self, number: int, held: contextlib.ExitStack) -> gpu.Mapped | Unavailable:
        """Where this rank's executor can write one of decode's regions, or why it cannot."""
        region, mapping = self._keys.regions[number], self._mappings[number]
        address, copier = mapping.address if mapping else None, self._contexts.copier
        if self._keys.token is None or self._negotiated.lane in ("put", "packed"):
            return Unavailable("the mapped lane is not in use")
        if region.on_gpu or copier.device.type == "cuda":
            return gpu.reach(copier, region, address, self._keys.sees_process, held)
        if address is None:
            return Unavailable("decode's pool is not shared memory (wrapped tensors never are)")
        return gpu.Mapped(address)

    def _open_end(self, local_host: str, local_socket: LocalSocket | None) -> End:
        refusal = None
        if local_socket and not self._negotiated.may_use_sockets:
            refusal = local_socket.refusal_to_copy(self._keys.ring.address)
        if refusal:
            needed = self._negotiated.lane == "put" or not self._mappings[-1]
            log.log(
                logging.WARNING if needed else logging.INFO,
                "No cross-process copy (%s), so any puts on this host take UCX's slower path.",
                refusal,
            )
        return open_end(
            self._contexts,
            self._negotiated,
            local_host,
            local_socket,
            cross_process_copy=not refusal,
            rdma_on_this_host=bool(self._keys.why_cards_on_one_host),
        )

    def _plan_pieces(self) -> tuple[list[_ucx.Piece], list[LaneRule]]:
        """The route's pieces, and the lane of each kind of them.

        Pieces of one kind differ only in their addresses, so the engine measures runs on one.
        """
        route, views = self._negotiated.route, memory_of(self._contexts.pool).views
        if len(self._keys.views) != len(route.pieces) * _NUMBERS_IN_VIEW * 8:
            raise ProtocolError(
                f"Decode describes {len(route.pieces)} tensors in {len(self._keys.views)} bytes."
            )
        described = np.frombuffer(self._keys.views, "<i8").reshape(-1, _NUMBERS_IN_VIEW).tolist()
        kinds: dict[tuple[LaneRule, object], int] = {}
        pieces = []
        for piece, (region, *numbers) in zip(route.pieces, described, strict=True):
            src, dst = views[piece.layer][piece.tensor.name], self._view(piece, region, numbers)
            shape = piece.table, *(dataclasses.replace(view, address=0) for view in (src, dst))
            pieces.append(
                _ucx.Piece(
                    copy=copy_row(src=src, dst=dst, heads=piece.heads),
                    layer=piece.layer,
                    table=piece.table,
                    kind=kinds.setdefault((self._rule(region), shape), len(kinds)),
                    src_region=self._contexts.region_of[piece.layer, piece.tensor.name],
                    dst_region=region,
                )
            )
        return pieces, [rule for rule, _ in kinds]

    def _view(self, piece: Piece, region: int, numbers: list[int]) -> View:
        """Decode's tensor, once it is sure to lie within the memory that decode gave keys for."""
        table, regions = self._negotiated.route.tables[piece.table], self._keys.regions
        blocks = self._keys.blocks.get(table.dst.name, 0)
        address, *strides = numbers
        view = View(
            address, blocks, table.dst_block_rows, piece.heads, piece.tensor.row_bytes, *strides
        )
        if 0 <= region < len(regions) and blocks and min(strides) >= 0:
            start = regions[region].address
            if start <= address and view.end <= start + regions[region].size:
                return view
        raise ProtocolError(f"Decode's layer {piece.layer} lies outside its registered memory.")

    def _choose_ring(self) -> tuple[RemoteRegion, RingShape]:
        keys, on_gpu = self._keys, self._gpu_ring
        region = on_gpu.region if on_gpu else keys.ring
        shape = RingShape(keys.ring_slots, keys.slot_bytes)
        if on_gpu:
            shape = RingShape(on_gpu.slots, on_gpu.slot_bytes)
        if region.size < shape.size:
            raise ProtocolError(f"Decode's ring of {region.size} bytes cannot hold its slots.")
        return region, shape

    def _rule(self, number: int) -> LaneRule:
        medium, cards_because = self._medium, self._keys.why_cards_on_one_host
        elsewhere = Unavailable(cards_because or f"decode is reached over {medium}")
        reached = self._reached[number] if medium == "host" else elsewhere
        unmapped = reached if isinstance(reached, Unavailable) else None
        region, no_puts = self._keys.regions[number], self.end.no_puts
        if not no_puts and not self.end.can_put_into(region):
            no_puts = Unavailable(f"decode's GPU memory takes no puts over {medium}")
        has_gpu = region.on_gpu or self._contexts.copier.on_gpu
        if unmapped and no_puts and has_gpu and self._negotiated.lane == "auto":
            gpu.warn_of_staging(unmapped if medium == "host" else no_puts)
        return LaneRule.choose(self._negotiated.lane, medium, unmapped, no_puts)


def _sockets_in(files: Sequence[FileIO]) -> list[socket.socket]:
    if len(files) < LINK_SOCKETS:
        raise ProtocolError(f"Decode passed {len(files)} files, and no {LINK_SOCKETS} sockets.")
    return [
        socket.fromfd(file.fileno(), socket.AF_UNIX, socket.SOCK_STREAM)
        for file in files[-LINK_SOCKETS:]
    ]


def set_up_link(links: Links, peer: Peer[SendLink, Any], message: LinkMessage) -> None:
    """Prefill makes its end once decode has sent its Keys, and answers with Ready."""
    if isinstance(message, Hello):
        return None
    negotiated = peer.negotiated
    if isinstance(message, Probe) and peer.probe_offset is None and peer.listener:
        peer.probe_offset = message.memory.offset
        return links.in_background(peer, lambda: _answer(links, peer, message))
    if not isinstance(message, Keys) or not negotiated or peer.has_no_data:
        raise ProtocolError(f"{peer} sent {type(message).__name__}, which is not its to send.")
    local_socket, fds = None, list[int]()
    if message.token is not None:
        if not peer.listener:
            raise ProtocolError(f"{peer} claims a rendezvous that it was not given.")
        local_socket, fds = peer.listener.accept(message.token)
    peer.close_listener()
    files = [FileIO(fd, "r+") for fd in fds]

    def make(local_host: str) -> SendLink:
        try:
            return SendLink(links, negotiated, message, local_host, local_socket, files)
        finally:
            for file in files:
                file.close()

    def run(link: SendLink) -> None:
        peer.send(link.ready_message())
        links.run(peer, link.end, link.run)
        log.info("The lane to %s is %s.", peer, link.lanes)

    links.build(peer, make, run)


def _answer(links: Links, peer: Peer[SendLink, Any], probe: Probe) -> None:
    answer = links.probes.write(probe)
    with links.lock:
        if not peer.error:
            peer.send(answer)
