"""What the benchmark moves, and how its bytes are checked."""

import dataclasses
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import AfterValidator, BaseModel, Field

from pdxfer.cache.layout.planner import Ids
from pdxfer.cache.layout.shard import Shard
from pdxfer.cache.layout.spec import KVSpec, LayerSpec, TableSpec, TensorSpec
from pdxfer.cache.layout.tables import PLACEHOLDER
from pdxfer.cache.pool import KVPool
from pdxfer.transport.options import RoleOptions
from pdxfer.transport.wire.messages import LaneChoice, Transport


@dataclass(frozen=True)
class Workload:
    """One request. Block ids are random on both sides, unless they are `consecutive`."""

    fragment: str
    spec: KVSpec
    tokens: int
    pool_tokens: int
    consecutive: bool = False
    prefill_tp: int = 1
    decode_tp: int = 1
    prefill_layout: str = "HND"
    decode_block_size: int | None = None

    def block_ids(self, spec: KVSpec, run: int, side: int) -> Ids:
        """Different in each run, so that the bytes of the run before cannot pass the check."""
        needed = spec.blocks_for(self.tokens)
        if self.consecutive:
            # Prefill changes to the other half of its pool in each run, and decode in every second.
            return np.arange(needed) + needed * (run >> side & 1)
        blocks = spec.blocks_for(self.pool_tokens)
        return np.random.default_rng([run, side]).permutation(blocks)[:needed]

    def block_tables(self, spec: KVSpec, run: int, side: int) -> dict[str, Ids]:
        tables = dict.fromkeys(spec.tables, self.block_ids(spec, run, side))
        if "state" in tables:
            # Only the state after the last token moves, from one of the pool's two blocks.
            tables["state"] = np.full(spec.blocks_for(self.tokens, "state"), PLACEHOLDER)
            tables["state"][-1] = run >> side & 1
        return tables

    def block_counts(self, spec: KVSpec) -> dict[str, int]:
        blocks = spec.blocks_for(self.pool_tokens)
        return {table: 2 if table == "state" else blocks for table in spec.tables}


def _like_qwen3_5(block_size: int) -> KVSpec:
    """Three layers in four have a gated delta net's state of 2 MiB, and its convolution's."""
    state = (
        TensorSpec("conv_q", None, "bfloat16", heads=2048, rows=3, groups=16),
        TensorSpec("conv_k", None, "bfloat16", heads=2048, rows=3, groups=16),
        TensorSpec("conv_v", None, "bfloat16", heads=4096, rows=3, groups=32),
        TensorSpec("recurrent", 128, "float32", heads=32, rows=128),
    )
    layers = {layer: LayerSpec(state, table="state") for layer in range(32) if layer % 4 < 3}
    tables = {"state": TableSpec("state")}
    return KVSpec("bench", 32, 4, 256, block_size, layer_specs=layers, table_specs=tables)


def _like_vllm(layers: int, heads: int) -> KVSpec:
    """vLLM keeps K and V, of 128 values each, in one row, and 64 tokens in a block."""
    layer = LayerSpec([TensorSpec("kv", 2 * 128, "bfloat16", heads)])
    return KVSpec("bench", layers, block_size=64, layer_specs=dict.fromkeys(range(layers), layer))


_GQA = KVSpec("bench", 32, 8, 128, 16)
# Every release's `pdxfer bench --listen` knows these, so they stay the default.
DEFAULT_WORKLOADS = {
    "bulk": Workload("8 MiB", _GQA, 4096, 8192, consecutive=True),
    "gqa": Workload("32 KiB", _GQA, 4096, 8192),
    "scales": Workload("32 KiB + 512 B", KVSpec("bench", 32, 2, 128, 64, scales=True), 8192, 16384),
    "shard": Workload("4 KiB", KVSpec("bench", 80, 1, 128, 16), 4096, 8192),
    "mla": Workload("1,152 B", KVSpec.mla("bench", 61, 576, block_size=1), 2048, 4096),
    "token": Workload("256 B", KVSpec("bench", 32, 1, 128, 1), 2048, 16384),
}
# vLLM gives such a model blocks just large enough that one can hold a state.
_HYBRID = _like_qwen3_5(block_size=528)
WORKLOADS = DEFAULT_WORKLOADS | {
    # The bytes of "gqa", "shard" and "mla", as vLLM keeps them.
    "vllm-gqa": Workload("256 KiB", _like_vllm(32, heads=8), 4096, 8192),
    "vllm-shard": Workload("32 KiB", _like_vllm(80, heads=1), 4096, 8192),
    "vllm-mla": Workload("72 KiB", KVSpec.mla("bench", 61, 576, block_size=64), 2048, 4096),
    # The bytes of "gqa", between different geometries.
    "tp4-to-1": Workload("8 KiB", _GQA, 4096, 8192, prefill_tp=4),
    "nhd-to-hnd": Workload("256 B", _GQA, 4096, 8192, prefill_layout="NHD"),
    "16-to-64": Workload("4 KiB", _GQA, 4096, 8192, decode_block_size=64),
    "hybrid": Workload("2 MiB + 1 MiB", _HYBRID, 4096, 8192),
    "hybrid-tp4-to-2": Workload("512 + 264 KiB", _HYBRID, 4096, 8192, prefill_tp=4, decode_tp=2),
    "hybrid-16": Workload("2 MiB + 32 KiB", _like_qwen3_5(block_size=16), 4096, 8192),
}


def _known(name: str) -> str:
    if name not in WORKLOADS:
        raise ValueError(f"{name!r} is not one of {', '.join(WORKLOADS)}")
    return name


class Case(BaseModel):
    """A workload, and the settings that both sides run it with."""

    workload: Annotated[str, AfterValidator(_known)]
    transport: Transport = "auto"
    lane: LaneChoice = "auto"
    wrapped: bool = False
    checksums: bool = False
    layers: Annotated[int, Field(ge=1)] | None = None

    @property
    def work(self) -> Workload:
        return WORKLOADS[self.workload]

    @property
    def role_options(self) -> RoleOptions:
        return {"transport": self.transport, "lane": self.lane, "checksums": self.checksums}

    def prefill_pools(self, device: str) -> list[KVPool]:
        spec, size = self._spec(layout=self.work.prefill_layout), self.work.prefill_tp
        pools = [self._pool(spec, Shard(rank, size), device) for rank in range(size)]
        tensors = [t for pool in pools for layer in pool.layers for t in pool.layer(layer).values()]
        # Drawing every word would take longer than the runs. Each tensor gets the same noise
        # under a random mask of its own, so no two of them are alike anywhere.
        rng = np.random.default_rng(7)
        noise = rng.integers(0, 2**63, max(tensor.nbytes for tensor in tensors) // 8)
        for tensor in tensors:
            words = torch.from_numpy(noise[: tensor.nbytes // 8] ^ rng.integers(2**63))
            tensor.copy_(words.view(tensor.dtype).view(tensor.shape))
        return pools

    def decode_pools(self, device: str) -> list[KVPool]:
        spec = self._spec(block_size=self.work.decode_block_size or self.work.spec.block_size)
        size = self.work.decode_tp
        return [self._pool(spec, Shard(rank, size), device) for rank in range(size)]

    def _spec(self, **changes: Any) -> KVSpec:
        spec = self.work.spec
        layers = min(self.layers or spec.layers, spec.layers)
        kept = {layer: own for layer, own in spec.layer_specs.items() if layer < layers}
        return dataclasses.replace(spec, layers=layers, layer_specs=kept, **changes)

    def _pool(self, spec: KVSpec, shard: Shard, device: str) -> KVPool:
        blocks = self.work.block_counts(spec)
        if not self.wrapped:
            return KVPool(spec, blocks, shard, device)
        # A pool of one block gives the shapes, and torch allocates the tensors as an engine would.
        small = KVPool(spec, 1, shard, device)
        layers: list[dict[str, torch.Tensor]] = [{} for _ in small.layers]
        for layer, tensors in enumerate(layers):
            for tensor in spec.layer(layer).tensors:
                like, count = small.layer(layer)[tensor.name], blocks[spec.table_of(layer, tensor)]
                tensors[tensor.name] = like.new_zeros(count, *like.shape[1:])
        return KVPool.wrap(spec, layers, shard)


def digest(pools: Sequence[KVPool], tables: dict[str, Ids], tokens: int) -> int:
    """Of the blocks' bytes, by plain torch indexing, in an order that no geometry changes."""
    torch.set_num_threads(1)  # or its idle threads would still be spinning in the next timed run
    crc, first = 0, pools[0]
    for layer in first.layers:
        for tensor in first.spec.layer(layer).tensors:
            ids = tables[first.spec.table_of(layer, tensor)]
            moved = torch.from_numpy(ids[ids != PLACEHOLDER])
            for pool in pools:
                whole = pool.layer(layer)[tensor.name]
                blocks = whole.index_select(0, moved.to(whole.device))
                if not tensor.heads:
                    blocks = blocks.unsqueeze(0)
                else:
                    blocks = blocks.movedim(2 if pool.spec.layout == "NHD" else 1, 0)
                # The rest of a last block does not move.
                rows = blocks.flatten(1, 2)[:, : tensor.rows or tokens]
                crc = zlib.crc32(rows.contiguous().view(torch.uint8).cpu().numpy().data, crc)
    return crc
