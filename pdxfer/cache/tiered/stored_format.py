"""What a rank's pages are called in storage, and the parts that they are stored in."""

import hashlib
import json
from dataclasses import replace

from pdxfer.cache.host.layout import HostLayout, Stack
from pdxfer.cache.host.pages import Buffers
from pdxfer.cache.layout.shard import MAX_RANKS, Shard
from pdxfer.cache.storage import PageFormat, Part
from pdxfer.checks import whole_number
from pdxfer.errors import InvalidArgument, Unsupported


class StoredFormat:
    """How one section's pages are divided into parts, and named, in storage.

    With `tp_lcm_size`, heads are stored as that many ranks would hold them, so that deployments of
    different TP sizes find each other's parts.
    """

    def __init__(self, layout: HostLayout, tp_lcm_size: int | None, prefix: str = "") -> None:
        """`prefix` starts the name of each part, since kinds of page have keys in common."""
        spec, shard = layout.spec, layout.shard
        ranks = shard.tp_size if tp_lcm_size is None else tp_lcm_size
        ranks = whole_number("tp_lcm_size", ranks, 1, MAX_RANKS)
        if ranks % shard.tp_size:
            raise InvalidArgument(
                f"tp_lcm_size is {ranks}, and must be a multiple of tp_size, {shard.tp_size}."
            )
        if tp_lcm_size is not None and layout.name != "page_head":
            raise Unsupported(
                f"tp_lcm_size needs the layout page_head, which keeps each head together, not "
                f"{layout.name}."
            )
        # Of those ranks, the ones whose heads this rank holds.
        each = ranks // shard.tp_size
        our_ranks = range(shard.tp_rank * each, (shard.tp_rank + 1) * each)
        # Each part, with its stack and where it starts in each of the stack's pieces.
        self._places: dict[Part, tuple[str, int, int]] = {}
        for stack in layout.stacks:
            first_ranks: dict[range, int] = {}
            for rank in our_ranks:
                first_ranks.setdefault(Shard(rank, ranks).heads_of(stack.tensor), rank)
            nbytes = stack.piece_bytes // len(first_ranks)
            for at, (heads, rank) in enumerate(first_ranks.items()):
                part = Part(prefix + stack.name, nbytes * stack.pieces)
                if stack.tensor.heads:
                    part = replace(part, heads=heads, model_heads=stack.tensor.heads, rank=rank)
                self._places[part] = stack.name, at * nbytes, nbytes
        parts = tuple(self._places)
        stored = geometry(layout) | {"parts": sorted({(p.name, len(p.heads)) for p in parts})}
        self.format = PageFormat(
            spec.model, str(spec.dtype), fingerprint(stored), layout.layers, parts, shard
        )
        self.format_without_settings = None
        """Where pdxfer 0.1, which knew no settings, stored the same pages, if elsewhere."""
        if stored.pop("settings", None) and "tables" not in stored:
            self.format_without_settings = replace(self.format, fingerprint=fingerprint(stored))

    def split(self, stacks: dict[str, Buffers]) -> list[Buffers]:
        """From the buffers of each tensor to those of each part."""
        return [
            Buffers(stacks[name].addresses + offset, nbytes)
            for name, offset, nbytes in self._places.values()
        ]


def geometry(layout: HostLayout) -> dict[str, object]:
    """All that a page's bytes depend on, but for its tokens and which heads it has.

    Stored pages are found by a hash of this, so any change here orphans them.
    """
    spec, shard = layout.spec, layout.shard
    facts: dict[str, object] = {
        "model": spec.model,
        "revision": spec.revision,
        "page size": layout.page_size,
        "axes": layout.page_axes,
        "opaque layout": [spec.layout, spec.block_size] if spec.opaque else None,
        "context shard": [shard.dcp_rank, shard.dcp_size],
        "tensors": [
            [stack.name, stack.tensor.dtype, stack.tensor.width, stack.tensor.heads, *stack.layers]
            for stack in layout.stacks
        ],
        "tensor scales": {
            str(layer): dict(scales)
            for layer, scales in spec.tensor_scales.items()
            if layer in layout.layers and scales
        },
    }
    # These are left out where they say nothing, so that pdxfer 0.1's pages keep their names.
    if spec.settings:
        facts["settings"] = dict(spec.settings)
    if shard.dcp_size > 1 and shard.dcp_interleave > 1:
        facts["context interleave"] = shard.dcp_interleave
    if spec.table_specs or any(spec.tables.values()):
        facts["tables"] = [_table_facts(layout, stack) for stack in layout.stacks]
    return facts


def _table_facts(layout: HostLayout, stack: Stack) -> list[object]:
    """Which rows a stack has. Blocks matter only where they are opaque."""
    tables = (layout.tables.get(layout.spec.table_of(at, stack.tensor)) for at in stack.layers)
    return [stack.rows] + [
        [t.kind, t.window, t.chunked, t.ratio, t.dcp_size, t.block_tokens if t.opaque else None]
        for t in tables
        if t
    ]


def fingerprint(facts: dict[str, object]) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]
