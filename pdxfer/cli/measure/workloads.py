"""What the benchmark moves, and how its bytes are checked."""

import dataclasses
import zlib
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch
from pydantic import AfterValidator, BaseModel, Field

from pdxfer.cache.layout.planner import Ids
from pdxfer.cache.layout.shard import Shard
from pdxfer.cache.layout.spec import KVSpec
from pdxfer.cache.pool import KVPool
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
    prefill_layout: str = "HND"
    decode_block_size: int | None = None

    def block_ids(self, spec: KVSpec, run: int, side: int) -> Ids:
        """Different in each run, so that the bytes of the run before cannot pass the check."""
        needed = spec.blocks_for(self.tokens)
        if self.consecutive:
            return np.arange(needed) + needed * (run >> side & 1)
        blocks = spec.blocks_for(self.pool_tokens)
        return np.random.default_rng([run, side]).permutation(blocks)[:needed]


_GQA = KVSpec("bench", 32, 8, 128, 16)
PEER_WORKLOADS = {
    "bulk": Workload("8 MiB", _GQA, 4096, 8192, consecutive=True),
    "gqa": Workload("32 KiB", _GQA, 4096, 8192),
    "scales": Workload("32 KiB + 512 B", KVSpec("bench", 32, 2, 128, 64, scales=True), 8192, 16384),
    "shard": Workload("4 KiB", KVSpec("bench", 80, 1, 128, 16), 4096, 8192),
    "mla": Workload("1,152 B", KVSpec.mla("bench", 61, 576, block_size=1), 2048, 4096),
    "token": Workload("256 B", KVSpec("bench", 32, 1, 128, 1), 2048, 16384),
}
# The bytes of "gqa", between different geometries.
WORKLOADS = PEER_WORKLOADS | {
    "tp4-to-1": Workload("8 KiB", _GQA, 4096, 8192, prefill_tp=4),
    "nhd-to-hnd": Workload("256 B", _GQA, 4096, 8192, prefill_layout="NHD"),
    "16-to-64": Workload("4 KiB", _GQA, 4096, 8192, decode_block_size=64),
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

    def prefill_pools(self, device: str) -> list[KVPool]:
        spec, size = self._spec(layout=self.work.prefill_layout), self.work.prefill_tp
        pools = [self._pool(spec, Shard(rank, size), device) for rank in range(size)]
        rng = np.random.default_rng(7)
        for pool in pools:
            for layer in pool.layers:
                for tensor in pool.layer(layer).values():
                    noise = torch.from_numpy(rng.integers(0, 2**63, tensor.nbytes // 8))
                    tensor.copy_(noise.view(tensor.dtype).view(tensor.shape))
        return pools

    def decode_pool(self, device: str) -> KVPool:
        block_size = self.work.decode_block_size or self.work.spec.block_size
        return self._pool(self._spec(block_size=block_size), Shard(), device)

    def _spec(self, **changes: object) -> KVSpec:
        layers = min(self.layers or self.work.spec.layers, self.work.spec.layers)
        return dataclasses.replace(self.work.spec, layers=layers, **changes)  # type: ignore[arg-type]

    def _pool(self, spec: KVSpec, shard: Shard, device: str) -> KVPool:
        blocks = spec.blocks_for(self.work.pool_tokens)
        if not self.wrapped:
            return KVPool(spec, blocks, shard, device)
        small = KVPool(spec, 1, shard, device)
        layers = [
            {
                name: like.new_zeros(blocks, *like.shape[1:])
                for name, like in small.layer(layer).items()
            }
            for layer in small.layers
        ]
        return KVPool.wrap(spec, layers, shard)


def digest(pools: list[KVPool], ids: Ids) -> int:
    """Of the blocks' bytes, by plain torch indexing, in an order that no geometry changes."""
    torch.set_num_threads(1)  # or its idle threads would still be spinning in the next timed run
    crc, first = 0, pools[0]
    for layer in first.layers:
        for tensor in first.spec.layer(layer).tensors:
            for pool in pools:
                blocks = pool.layer(layer)[tensor.name][torch.from_numpy(ids)]
                if tensor.heads:
                    blocks = blocks.movedim(2 if pool.spec.layout == "NHD" else 1, 0)
                crc = zlib.crc32(blocks.contiguous().view(torch.uint8).cpu().numpy().data, crc)
    return crc
