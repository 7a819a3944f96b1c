"""Whether the bytes of one rank's cache mean the same to another. A difference is named."""

from dataclasses import replace

from pdxfer.cache.layout.planner import overlap
from pdxfer.cache.layout.spec import TensorSpec
from pdxfer.cache.layout.tables import Table
from pdxfer.errors import SpecMismatch, Unsupported
from pdxfer.transport.wire.routes import Rank

# Only for naming a difference: what counts is each layer's tensors.
_TENSOR_FIELDS = ("dtype", "kv_heads", "head_dim", "v_head_dim", "latent_dim", "scales")
_RENAME = "If they are one model, give both specs one name: KVSpec.from_pretrained(..., model=)."
_WHOLE_BLOCKS = "An opaque layout moves whole blocks, so both sides need the same."


def check_compatible(own: Rank, other: Rank, other_name: str) -> None:
    """Refuses a difference that would corrupt data. Tables may differ in name and block size."""
    _Comparison(own, other, other_name).check()


class _Comparison:
    def __init__(self, own: Rank, other: Rank, other_name: str) -> None:
        self._own, self._other, self._other_name = own, other, other_name

    def check(self) -> None:
        ours, theirs = self._own.spec, self._other.spec
        self._same("model", ours.model, theirs.model, _RENAME)
        self._same("revision", ours.revision, theirs.revision)
        # A spec that was written by hand, or by the first release, has no settings.
        if ours.settings is not None and theirs.settings is not None:
            for name in sorted({*ours.settings, *theirs.settings}):
                self._same(f"setting {name}", ours.settings.get(name), theirs.settings.get(name))
        self._same("layers", ours.layers, theirs.layers)
        # A stage that holds only states has no attention back end to name in its layout.
        if (ours.opaque or theirs.opaque) and _has_tokens(self._own) and _has_tokens(self._other):
            self._same("layout", ours.layout, theirs.layout, _WHOLE_BLOCKS)
        for rank in (self._own, self._other):
            if rank.role == "prefill" and rank.shard.dcp_size > 1:
                raise Unsupported(f"Prefill has dcp_size {rank.shard.dcp_size}, and needs 1.")
        for layer in overlap(self._own.layers, self._other.layers):
            self._check_tensors(layer)
            for tensor in ours.layer(layer).tensors:
                self._check_table(layer, tensor)
            self._check_scales(layer)

    def _check_tensors(self, layer: int) -> None:
        specs = self._own.spec, self._other.spec
        ours, theirs = (spec.layer(layer) for spec in specs)
        self._same(f"shared cache in layer {layer}", ours.shares, theirs.shares)
        if ours.tensors == theirs.tensors:
            return
        if set(map(_contents, ours.tensors)) != set(map(_contents, theirs.tensors)):
            for name in _TENSOR_FIELDS:
                self._same(name, getattr(specs[0], name), getattr(specs[1], name))
            self._same(f"tensors in layer {layer}", ours.tensors, theirs.tensors)

    def _check_table(self, layer: int, tensor: TensorSpec) -> None:
        ours, theirs = (rank.table_of(layer, tensor.name) for rank in (self._own, self._other))
        self._same(f"window in layer {layer}", ours.window, theirs.window)
        self._same(f"table for layer {layer}'s {tensor.name}", _rule(ours), _rule(theirs))
        if not ours.opaque and not theirs.opaque:
            return
        self._same("layout", self._own.spec.layout, self._other.spec.layout, _WHOLE_BLOCKS)
        sizes = [table.block_rows * table.ratio for table in (ours, theirs)]
        self._same("block_size", sizes[0], sizes[1], _WHOLE_BLOCKS)
        for table in (ours, theirs):
            if table.dcp_size > 1 and table.interleave != table.block_rows:
                raise Unsupported(
                    f"Decode's dcp_interleave is {table.interleave * table.ratio}, and an opaque "
                    f"layout moves whole blocks of {sizes[0]}. Make the two the same."
                )

    def _check_scales(self, layer: int) -> None:
        """Ranks with different heads may have different scales, and 0 means "differs by head"."""
        own, other = self._own, self._other
        ours, theirs = (rank.spec.tensor_scales.get(layer, {}) for rank in (own, other))
        differing = [name for name in {*ours, *theirs} if ours.get(name) != theirs.get(name)]
        if any(ours.get(name) != 0 and theirs.get(name) != 0 for name in differing) and any(
            overlap(own.shard.heads_of(tensor), other.shard.heads_of(tensor))
            for tensor in own.spec.layer(layer).tensors
        ):
            self._same(f"per-tensor scales in layer {layer}", ours, theirs)

    def _same(self, what: str, ours: object, theirs: object, advice: str = "") -> None:
        if ours != theirs:
            raise SpecMismatch(
                f"{self._other_name} has {what} {theirs!r}, this {self._own.role} has {ours!r}. "
                + (advice or f"Start both with the same {what}.")
            )


def _has_tokens(rank: Rank) -> bool:
    return any(table.kind != "state" for table in rank.tables.values())


def _contents(tensor: TensorSpec) -> TensorSpec:
    """Without what each side may say in its own way."""
    return replace(tensor, table="", groups=tensor._head_groups)


def _rule(table: Table) -> str:
    if table.kind == "compressed":
        return f"compressed by {table.ratio}"
    return "chunked window" if table.chunked else table.kind
