"""Who owes what to whom. Both sides work it out alike, from nothing but specs and shards."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from pdxfer.cache.layout.planner import Ids, overlap
from pdxfer.cache.layout.shard import Shard
from pdxfer.cache.layout.spec import KVSpec, TensorSpec
from pdxfer.cache.layout.tables import Table, tables_of

_MOST_REMEMBERED = 1024
# One row of a piece must fit a slot of decode's ring, so a wider tensor is cut between its heads.
# Both sides number the pieces by this, which makes it part of the protocol.
_MOST_ROW_BYTES = 512 << 10


@dataclass(frozen=True)
class RankPosition:
    """A rank's place in its replica."""

    tp_rank: int
    tp_size: int
    layers: range
    total_layers: int
    dcp_rank: int = 0
    dcp_size: int = 1

    def can_share_replica(self, others: Iterable["RankPosition"]) -> bool:
        """Whether they can all be different ranks of one replica."""
        return all(
            (self.tp_size, self.dcp_size) == (other.tp_size, other.dcp_size)
            and (
                (self.tp_rank, self.dcp_rank) != (other.tp_rank, other.dcp_rank)
                or not overlap(self.layers, other.layers)
            )
            for other in others
        )


@dataclass(frozen=True)
class MissingRanks:
    """The ranks of the other side that a request has yet to meet. False if there are none."""

    role: str
    tp_ranks: dict[int, list[Shard]]
    """For each layer that lacks any, the missing ranks. Their stages cannot be known."""

    def __bool__(self) -> bool:
        return bool(self.tp_ranks)

    def __str__(self) -> str:
        layers: dict[Shard, list[int]] = {}
        for layer, shards in self.tp_ranks.items():
            for shard in shards:
                layers.setdefault(shard, []).append(layer)
        return ", ".join(
            f"{self.role} {shard} (layers {held[0]} to {held[-1]})"
            for shard, held in sorted(layers.items(), key=lambda item: item[0].tp_rank)
        )


@dataclass(frozen=True, eq=False)
class Rank:
    """One process of a replica, as its hello describes it."""

    role: str
    spec: KVSpec
    shard: Shard
    layers: range
    _missing: dict[frozenset[RankPosition], MissingRanks] = field(default_factory=dict, repr=False)

    @functools.cached_property
    def position(self) -> RankPosition:
        shard = self.shard
        return RankPosition(
            tp_rank=shard.tp_rank,
            tp_size=shard.tp_size,
            layers=self.layers,
            total_layers=self.spec.total_layers,
            dcp_rank=shard.dcp_rank,
            dcp_size=shard.dcp_size,
        )

    @functools.cached_property
    def tables(self) -> dict[str, Table]:
        return tables_of(self.spec, self.shard)

    def table_of(self, layer: int, tensor_name: str) -> Table:
        (tensor,) = (one for one in self.spec.layer(layer).tensors if one.name == tensor_name)
        return self.tables[self.spec.table_of(layer, tensor)]

    def missing_ranks(self, present: frozenset[RankPosition]) -> MissingRanks:
        """The other side's ranks that this one needs beyond `present`, which must not be empty."""
        if present not in self._missing:
            if len(self._missing) >= _MOST_REMEMBERED:
                self._missing.clear()
            self._missing[present] = _find_missing(self, present)
        return self._missing[present]


@dataclass(frozen=True, slots=True)
class RouteTable:
    """One of prefill's block tables and one of decode's, for the tensors that are in both.

    The two sides may group their tensors differently. States of different heights count apart.
    """

    src: Table
    dst: Table
    state_rows: int | None

    @property
    def dst_block_rows(self) -> int:
        return self.state_rows or self.dst.block_rows

    def span(self, dst_ids: Ids, tokens: int, cached: int) -> tuple[Ids, int, int]:
        """A Span of csrc/transfer/route.h: decode's ids, and the first and end row that move."""
        rows = self.dst.rows(tokens, cached)
        if self.state_rows:
            return dst_ids[rows.start : rows.stop], 0, self.state_rows * len(rows)
        return dst_ids, rows.start, rows.stop


@dataclass(frozen=True)
class Piece:
    """Some heads of one tensor of one layer. `table` is a place in the route's `tables`."""

    layer: int
    tensor: TensorSpec
    heads: range
    table: int


class Route:
    """What one prefill rank owes one decode rank, which may be nothing.

    The order of `pieces` is part of the protocol, since notices name a piece by its number.
    """

    def __init__(self, prefill: Rank, decode: Rank) -> None:
        self.prefill, self.decode = prefill, decode
        self.pieces: list[Piece] = []
        numbers: dict[RouteTable, int] = {}
        for layer in overlap(prefill.layers, decode.layers):
            for tensor, heads in _owed(prefill.spec, layer, prefill.shard, decode.shard):
                src, dst = (rank.table_of(layer, tensor.name) for rank in (prefill, decode))
                table = RouteTable(src, replace(dst, opaque=src.opaque or dst.opaque), tensor.rows)
                number = numbers.setdefault(table, len(numbers))
                most = _MOST_ROW_BYTES // tensor.row_bytes
                for at in range(0, len(heads), most):
                    self.pieces.append(Piece(layer, tensor, heads[at : at + most], number))
        self.tables = list(numbers)

    def __bool__(self) -> bool:
        return bool(self.pieces)


def _owed(spec: KVSpec, layer: int, src: Shard, dst: Shard) -> Iterator[tuple[TensorSpec, range]]:
    """The heads of each of a layer's tensors that `src` sends to `dst`."""
    for tensor in sorted(spec.layer(layer).tensors, key=lambda tensor: tensor.name):
        heads = overlap(src.heads_of(tensor), dst.heads_of(tensor))
        # A head may be on several ranks of each side. Those that need it are spread over those
        # that have it, and where one has several to choose from, they take turns by layer.
        holders, needers = (max(side.tp_size // tensor._head_groups, 1) for side in (src, dst))
        sender = (dst.tp_rank % needers * holders + layer % holders) // needers
        if heads and src.tp_rank % holders == sender:
            yield tensor, heads


def _find_missing(own: Rank, present: frozenset[RankPosition]) -> MissingRanks:
    first = next(iter(present))
    tp_size, dcp_size = first.tp_size, first.dcp_size
    total_layers = max(position.total_layers for position in present)
    within_tp = _context_ranks_are_tp_ranks(own.spec, present)
    missing: dict[int, list[Shard]] = {}
    for tp_rank in range(tp_size):
        dcp_ranks = [tp_rank % dcp_size] if within_tp else range(dcp_size)
        other = Shard(tp_rank, tp_size)
        sides = (own.shard, other) if own.role == "prefill" else (other, own.shard)
        alike = [position for position in present if position.tp_rank == tp_rank]
        for layer in overlap(own.layers, range(total_layers)):
            here = {position.dcp_rank for position in alike if layer in position.layers}
            absent = next((dcp_rank for dcp_rank in dcp_ranks if dcp_rank not in here), None)
            if absent is not None and any(_owed(own.spec, layer, *sides)):
                shard = (
                    other if dcp_size == 1 else replace(other, dcp_rank=absent, dcp_size=dcp_size)
                )
                missing.setdefault(layer, []).append(shard)
    role = "decode" if own.role == "prefill" else "prefill"
    return MissingRanks(role, dict(sorted(missing.items())))


def _context_ranks_are_tp_ranks(spec: KVSpec, present: frozenset[RankPosition]) -> bool:
    """Whether the tokens are shared out among tensor-parallel ranks that hold the same heads.

    That is how vLLM and SGLang do it. Otherwise each tensor-parallel rank is `dcp_size` ranks.
    """
    first = next(iter(present))
    return first.dcp_size == 1 or (
        all(position.dcp_rank == position.tp_rank % first.dcp_size for position in present)
        and all(
            first.tp_size % (tensor._head_groups * first.dcp_size) == 0
            for layer in range(spec.total_layers)
            for tensor in spec.layer(layer).tensors
            if spec.table(spec.table_of(layer, tensor)).interleaved
        )
    )
