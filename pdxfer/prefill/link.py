"""Prefill's end of the data path to one decode rank."""

import contextlib
import dataclasses
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from io import FileIO
from typing import Any

import numpy as np

from pdxfer.cache.layout.planner import Ids, Pairing, View, used_ids
from pdxfer.cache.layout.tables import token_span
from pdxfer.cache.memory.host_memory import HostMemory
from pdxfer.cache.pool import memory_of
from pdxfer.errors import InvalidBlocks, ProtocolError
from pdxfer.prefill.lanes import LaneRule
from pdxfer.prefill.source import Source
from pdxfer.transport.data import _ucx, gpu
from pdxfer.transport.data.contexts import Medium, Region, UcxContexts
from pdxfer.transport.data.local_socket import LocalSocket
from pdxfer.transport.data.paths import UcxPath
from pdxfer.transport.data.pieces import Staging, link_parts, piece_row
from pdxfer.transport.links import Links
from pdxfer.transport.peer import Negotiated, Peer
from pdxfer.transport.wire.messages import Grant, Hello, Keys, Ready, seal
from pdxfer.transport.wire.routes import Part
from pdxfer.unavailable import Unavailable

log = logging.getLogger(__name__)

_SAMPLED_TOKENS = 4096


@dataclass(frozen=True)
class _Kind:
    """Parts that differ only in their addresses, and one of them to measure runs on."""

    rule: LaneRule
    sample: Pairing
    src_table: str
    dst_table: int


class SendLink:
    def __init__(
        self,
        fabric: UcxContexts,
        terms: Negotiated,
        keys: Keys,
        local_host: str,
        lifeline: LocalSocket | None,
        memfds: Sequence[FileIO],
    ) -> None:
        """Takes over the lifeline. It may be slow: it maps decode's pool."""
        self._fabric, self._terms, self._keys = fabric, terms, keys
        with contextlib.ExitStack() as held:
            if lifeline:
                held.callback(lifeline.close)  # last of all, as it says that no write can follow
            self._mappings = self._map(memfds)
            held.callback(self._mappings.clear)
            if ring := self._mappings[-1]:
                held.callback(fabric.copier.pin(ring.address, ring.size).close)
            self._reached = [self._reach(number, held) for number in range(len(keys.regions))]
            self._staging = Staging(fabric, keys.slot_bytes * (1 if ring else keys.ring_slots))
            held.callback(self._staging.close)
            scratch = Staging(fabric, keys.slot_bytes) if terms.checksums else None
            if scratch:
                held.callback(scratch.close)

            self._context, self._connection = fabric.open(self._path(local_host, lifeline))
            held.callback(self._connection.close)
            self._connection.connect(keys.worker)
            self._kinds: list[_Kind] = []
            rows = self._plan_pieces(self._context.medium)
            ring_shape = keys.ring_slots, keys.slot_bytes
            self._parts = link_parts(self._connection, terms, rows, ring_shape, scratch)
            self._held = held.pop_all()

    @property
    def lanes(self) -> str:
        return " and ".join(sorted({str(kind.rule) for kind in self._kinds}))

    def ready_message(self) -> Ready:
        # Decode cannot cut puts on one host, so it must not free a ring that they may still reach.
        puts_frames = self._context.medium == "host" and not self._mappings[-1]
        one_sided = puts_frames or any(kind.rule.one_sided for kind in self._kinds)
        on_gpu = self._fabric.pool.device.type == "cuda"
        return Ready(worker=seal(self._connection.address()), one_sided=one_sided, on_gpu=on_gpu)

    def run(self, engine: _ucx.Engine) -> _ucx.Sender:
        """Hands the connection to the engine."""
        ring = self._mappings[-1]
        addresses = [None if isinstance(at, Unavailable) else at.address for at in self._reached]
        addresses.append(ring.address if ring else None)
        remotes = [
            (region.key or b"", region.address, at)
            for region, at in zip([*self._keys.regions, self._keys.ring], addresses, strict=True)
        ]
        staging = self._staging.memory
        ours = [*self._context.registrations, self._context.register(Region.of(staging))]
        executor = self._fabric.copier.executor
        self._sender = _ucx.Sender(engine, executor, self._parts, ours, remotes, staging.address)
        return self._sender

    def start(self, source: Source, grant: Grant) -> _ucx.Send:
        """Checks a grant against decode's pool, and sends into it whatever is or becomes ready."""
        route = self._terms.route
        spec = route.decode.spec
        tables, starts, end = [], [], 0
        for table in route.tables:
            start, end = token_span(spec, table, source.tokens, grant.cached_tokens)
            try:
                ids = np.frombuffer(grant.block_ids[table], "<i4").astype(np.int64)
                used_ids(ids, spec.block_size, self._keys.blocks[table], start, end)
            except (KeyError, ValueError) as error:
                cause = error if isinstance(error, InvalidBlocks) else f"no ids for {table!r}"
                raise ProtocolError(f"A grant is not valid: {cause}") from None
            tables.append(ids)
            starts.append(start)
        lanes = [
            self._lane(kind, source, tables[kind.dst_table], starts[kind.dst_table], end)
            for kind in self._kinds
        ]
        extent = _ucx.Extent(grant.transfer, tables, starts, end)
        return self._sender.start(source.native, extent, lanes)

    def stop(self, transfer: int) -> None:
        self._sender.stop(transfer)

    def close(self) -> None:
        self._held.close()

    def _lane(self, kind: _Kind, source: Source, dst_ids: Ids, start: int, end: int) -> _ucx.Lane:
        if kind.rule.put_from is None or start >= end:
            return kind.rule.lane
        end = min(end, start + _SAMPLED_TOKENS)
        sample = kind.sample.plan_unchecked(
            source.ids_so_far(kind.src_table, end), dst_ids, start, end
        )
        long_runs = sample.bytes >= kind.rule.put_from * sample.count_runs()
        return _ucx.Lane.put if long_runs else kind.rule.lane

    def _map(self, memfds: Sequence[FileIO]) -> list[HostMemory | None]:
        """One entry for each of decode's regions, and the last for its ring."""
        keys, files = self._keys, list(memfds)
        if not keys.ring.key:
            raise ProtocolError("Decode's ring has no key.")
        if keys.ring.size < keys.ring_slots * keys.slot_bytes:
            raise ProtocolError(f"Decode's ring of {keys.ring.size} bytes cannot hold its slots.")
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
        address, copier = mapping.address if mapping else None, self._fabric.copier
        if self._keys.token is None or self._terms.lane in ("put", "packed"):
            return Unavailable("the mapped lane is not in use")
        if region.on_gpu or copier.device.type == "cuda":
            return gpu.reach(copier, region, address, self._keys.sees_process, held)
        if address is None:
            return Unavailable("decode's pool is not shared memory (wrapped tensors never are)")
        return gpu.Mapped(address)

    def _path(self, local_host: str, lifeline: LocalSocket | None) -> UcxPath:
        refusal = lifeline and lifeline.refusal_to_copy(self._keys.ring.address)
        if refusal:
            needed = self._terms.lane == "put" or not self._mappings[-1]
            log.log(
                logging.WARNING if needed else logging.INFO,
                "No cross-process copy (%s), so any puts on this host take UCX's slower path.",
                refusal,
            )
        return UcxPath.to_peer(self._terms, local_host, lifeline, cross_process_copy=not refusal)

    def _plan_pieces(self, medium: Medium) -> list[tuple[int, ...]]:
        route, pool = self._terms.route, self._fabric.pool
        if len(self._keys.views) != len(route.parts) * 5 * 8:
            raise ProtocolError(
                f"Decode describes {len(route.parts)} tensors in {len(self._keys.views)} bytes."
            )
        described = np.frombuffer(self._keys.views, "<i8").reshape(-1, 5).tolist()
        src_tables = list(memory_of(pool).table_blocks)
        kinds: dict[object, int] = {}
        rows = []
        for part, (region, *numbers) in zip(route.parts, described, strict=True):
            src, dst = (
                memory_of(pool).views[part.layer][part.tensor.name],
                self._view(part, region, numbers),
            )
            src_table = pool.spec.layer(part.layer).table
            dst_table = route.tables.index(route.decode.spec.layer(part.layer).table)
            rule = self._rule(region, medium)
            shapes = tuple(dataclasses.replace(view, address=0) for view in (src, dst))
            kind = kinds.setdefault((rule, shapes, src_table, dst_table), len(kinds))
            if kind == len(self._kinds):
                self._kinds.append(_Kind(rule, Pairing([src], [dst]), src_table, dst_table))
            first = part.heads.start
            rows.append(
                piece_row(
                    *(src.native(first), dst.native(first), (len(part.heads), src.row_bytes)),
                    layer=part.layer,
                    tables=(src_tables.index(src_table), dst_table),
                    kind=kind,
                    regions=(self._fabric.region_of[part.layer, part.tensor.name], region),
                )
            )
        return rows

    def _view(self, part: Part, region: int, numbers: list[int]) -> View:
        """Decode's tensor, once it is sure to lie within the memory that decode gave keys for."""
        spec, regions = self._terms.route.decode.spec, self._keys.regions
        blocks = self._keys.blocks.get(spec.layer(part.layer).table, 0)
        address, *strides = numbers
        view = View(address, blocks, spec.block_size, part.heads, part.tensor.row_bytes, *strides)
        if 0 <= region < len(regions) and blocks and min(strides) >= 0:
            start = regions[region].address
            if start <= address and view.end <= start + regions[region].size:
                return view
        raise ProtocolError(f"Decode's layer {part.layer} lies outside its registered memory.")

    def _rule(self, number: int, medium: Medium) -> LaneRule:
        elsewhere = Unavailable(f"decode is reached over {medium}")
        reached = self._reached[number] if medium == "host" else elsewhere
        unmapped = reached if isinstance(reached, Unavailable) else None
        no_puts = self._context.unregistered
        if not no_puts and not self._keys.regions[number].key:
            no_puts = Unavailable(f"decode's GPU memory takes no puts over {medium}")
        if unmapped and no_puts and self._terms.lane == "auto":
            gpu.warn_of_staging(unmapped if medium == "host" else no_puts)
        return LaneRule.choose(self._terms.lane, medium, unmapped, no_puts)


def set_up_link(links: Links, peer: Peer[SendLink, Any], message: Hello | Keys | Ready) -> None:
    """Prefill makes its end once decode has sent its Keys, and answers with Ready."""
    if isinstance(message, Hello):
        return
    negotiated = peer.negotiated
    if isinstance(message, Ready) or not negotiated or peer.has_no_data:
        raise ProtocolError(f"{peer} sent {type(message).__name__}, which is not its to send.")
    local_socket, fds = None, list[int]()
    if message.token is not None:
        if not peer.listener:
            raise ProtocolError(f"{peer} claims a rendezvous that it was not given.")
        local_socket, fds = peer.listener.accept(message.token)
    peer.close_listener()
    memfds = [FileIO(fd, "r+") for fd in fds]

    def make(local_host: str) -> SendLink:
        try:
            return SendLink(links.contexts, negotiated, message, local_host, local_socket, memfds)
        finally:
            for file in memfds:
                file.close()

    def run(link: SendLink) -> None:
        ready = link.ready_message()
        links.add_running(peer, link.run(links.engine))
        peer.send(ready)
        log.info("The lane to %s is %s.", peer, link.lanes)

    links.build(peer, make, run)
