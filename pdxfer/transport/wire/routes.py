"""Who owes what to whom. Both sides work it out alike, from nothing but specs and shards."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from pdxfer.cache.layout.planner import overlap
from pdxfer.cache.layout.shard import Shard
from pdxfer.cache.layout.spec import KVSpec, TensorSpec
from pdxfer.errors import SpecMismatch, Unsupported

# Only for naming a difference: what counts is each layer's tensors.
_TENSOR_FIELDS = ("dtype", "kv_heads", "head_dim", "v_head_dim", "latent_dim", "scales")


@dataclass(frozen=True, eq=False)
class Rank:
    role: str
    spec: KVSpec
    shard: Shard
    layers: range
    _gaps: dict[frozenset["RankPosition"], "MissingRanks"] = field(default_factory=dict, repr=False)

    @functools.cached_property
    def seat(self) -> "RankPosition":
        shard = self.shard
        return RankPosition(shard.tp_rank, shard.tp_size, self.layers, self.spec.total_layers)

    def gaps(self, seats: frozenset["RankPosition"]) -> "MissingRanks":
        """The other side's ranks that this one needs beyond `seats`, which must not be empty."""
        if seats not in self._gaps:
            if len(self._gaps) >= 1024:
                self._gaps.clear()
            self._gaps[seats] = _find_gaps(self, seats)
        return self._gaps[seats]


@dataclass(frozen=True)
class RankPosition:
    """A rank's place in its replica."""

    tp_rank: int
    tp_size: int
    layers: range
    total_layers: int

    def can_share_replica(self, others: Iterable["RankPosition"]) -> bool:
        """Whether they can all be different ranks of one replica."""
        return all(
            self.tp_size == other.tp_size
            and (self.tp_rank != other.tp_rank or not overlap(self.layers, other.layers))
            for other in others
        )


@dataclass(frozen=True)
class MissingRanks:
    """Ranks that are missing: `tp_ranks` by layer."""

    role: str
    tp_size: int
    tp_ranks: dict[int, list[int]]

    def __bool__(self) -> bool:
        return bool(self.tp_ranks)

    def __str__(self) -> str:
        layers: dict[int, list[int]] = {}
        for layer, ranks in self.tp_ranks.items():
            for rank in ranks:
                layers.setdefault(rank, []).append(layer)
        return ", ".join(
            f"{self.role} tp_rank {rank} of {self.tp_size} (layers {held[0]} to {held[-1]})"
            for rank, held in sorted(layers.items())
        )


@dataclass(frozen=True)
class Part:
    """Some heads of one tensor of one layer."""

    layer: int
    tensor: TensorSpec
    heads: range


class Route:
    """What one prefill rank owes one decode rank, which may be nothing."""

    def __init__(self, prefill: Rank, decode: Rank) -> None:
        self.prefill, self.decode = prefill, decode
        self.parts = [
            part
            for layer in overlap(prefill.layers, decode.layers)
            for part in _parts(prefill.spec, layer, prefill.shard, decode.shard)
        ]
        # Decode's block tables that the parts use.
        self.tables = sorted({decode.spec.layer(part.layer).table for part in self.parts})

    def __bool__(self) -> bool:
        return bool(self.parts)


def _parts(spec: KVSpec, layer: int, src: Shard, dst: Shard) -> Iterator[Part]:
    for tensor in sorted(spec.layer(layer).tensors, key=lambda tensor: tensor.name):
        heads = overlap(src.heads_of(tensor), dst.heads_of(tensor))
        # A head may be on several ranks of each side. Those that need it are spread over those
        # that have it, and where one has several to choose from, they take turns by layer.
        holders, needers = (max(side.tp_size // (tensor.heads or 1), 1) for side in (src, dst))
        sender = (dst.tp_rank % needers * holders + layer % holders) // needers
        if heads and src.tp_rank % holders == sender:
            yield Part(layer, tensor, heads)


def _find_gaps(own: Rank, seats: frozenset[RankPosition]) -> MissingRanks:
    size, total_layers = next(iter(seats)).tp_size, max(seat.total_layers for seat in seats)
    missing: dict[int, list[int]] = {}
    for rank in range(size):
        other = Shard(rank, size)
        sides = (own.shard, other) if own.role == "prefill" else (other, own.shard)
        present = [seat.layers for seat in seats if seat.tp_rank == rank]
        for layer in overlap(own.layers, range(total_layers)):
            if not any(layer in layers for layers in present) and any(
                _parts(own.spec, layer, *sides)
            ):
                missing.setdefault(layer, []).append(rank)
    return MissingRanks(
        "decode" if own.role == "prefill" else "prefill", size, dict(sorted(missing.items()))
    )


def check_compatible(own: Rank, other: Rank, other_name: str) -> None:
    """Refuses a difference that would corrupt data."""

    def same(what: str, ours: object, theirs: object, advice: str = "") -> None:
        if ours != theirs:
            raise SpecMismatch(
                f"{other_name} has {what} {theirs!r}, this {own.role} has {ours!r}. "
                + (advice or f"Start both with the same {what}.")
            )

    ours, theirs = own.spec, other.spec
    if ours.table_specs or any(not ours.layer(layer).tensors for layer in own.layers):
        raise Unsupported("Transfers do not take table_specs, nor layers without a cache.")
    rename = "If they are one model, give both specs one name: KVSpec.from_pretrained(..., model=)."
    same("model", ours.model, theirs.model, rename)
    same("revision", ours.revision, theirs.revision)
    # A spec that was written by hand, or by the first release, says nothing about its settings.
    if ours.settings is not None and theirs.settings is not None:
        for name in sorted({*ours.settings, *theirs.settings}):
            same(f"setting {name}", ours.settings.get(name), theirs.settings.get(name))
    same("layers", ours.layers, theirs.layers)
    if ours.opaque or theirs.opaque:
        whole = "An opaque layout moves whole blocks, so both sides need the same."
        same("layout", ours.layout, theirs.layout, whole)
        same("block_size", ours.block_size, theirs.block_size, whole)
    for layer in overlap(own.layers, other.layers):
        mine, its = ours.layer(layer), theirs.layer(layer)
        if set(mine.tensors) != set(its.tensors):
            for name in _TENSOR_FIELDS:
                same(name, getattr(ours, name), getattr(theirs, name))
            same(f"tensors in layer {layer}", mine.tensors, its.tensors)
        same(f"window in layer {layer}", mine.window, its.window)
        scales = [spec.tensor_scales.get(layer, {}) for spec in (ours, theirs)]
        same(f"per-tensor scales in layer {layer}", scales[0], scales[1])
