"""States, compressed rows and context parallelism through the kernels."""

import asyncio
import dataclasses

import pytest
import reference

import pdxfer
from gpu.cases import placed
from pdxfer import KVPool, KVSpec, LayerSpec, Shard, TableSpec, TensorSpec

STATE = (
    TensorSpec("conv", None, "bfloat16", heads=1200, rows=3),
    TensorSpec("recurrent", 24, "float32", heads=4, rows=20),
)
SPEC = KVSpec.mla(
    "test",
    3,
    36,
    layer_specs={0: LayerSpec(STATE, table="state"), 2: LayerSpec(table="by4")},
    table_specs={"state": TableSpec("state"), "by4": TableSpec("compressed", ratio=4)},
)
BLOCKS, TOKENS = 8, 90
SRC_IDS, DST_IDS = [5, 1, 7, 2, 6, 3], [4, 6, 1]


def on_gpu(pool, channels_last=False):
    """A copy of a pool that is on the CPU."""
    layers = [
        {name: placed(tensor, "gpu") for name, tensor in pool.layer(layer).items()}
        for layer in pool.layers
    ]
    if channels_last:
        conv = pool.layer(0)["conv"].transpose(1, 2).contiguous()
        layers[0]["conv"] = placed(conv, "gpu").transpose(1, 2)
    return KVPool.wrap(pool.spec, layers, pool.shard)


def on_cpu(pool):
    layers = [
        {name: tensor.cpu() for name, tensor in pool.layer(layer).items()} for layer in pool.layers
    ]
    return KVPool.wrap(pool.spec, layers, pool.shard)


@pytest.mark.parametrize(("dst", "lane"), [("cpu", "mapped"), ("cuda", "packed")])
async def test_a_hybrid_is_resharded_to_context_parallel_ranks(dst, lane):
    reference.write(computed := KVPool(SPEC, BLOCKS), SRC_IDS, TOKENS)
    spec = dataclasses.replace(SPEC, block_size=32)
    shards = [Shard(rank, 2, dcp_rank=rank, dcp_size=2) for rank in range(2)]
    pools = [reference.paint(KVPool(spec, BLOCKS, shard)) for shard in shards]
    pools = pools if dst == "cpu" else [on_gpu(pool) for pool in pools]
    source = on_gpu(computed, channels_last=True)
    async with (
        pdxfer.Prefill(source, lane=lane, checksums=True) as prefill,
        pdxfer.Decode(pools[0]) as first,
        pdxfer.Decode(pools[1]) as second,
    ):
        incoming = [decode.expect("r", DST_IDS, TOKENS) for decode in (first, second)]
        async with prefill.send("r", SRC_IDS, TOKENS, [first.address, second.address]) as out:
            for layer in source.layers:
                out.layer(layer)
        await asyncio.gather(*(each.done() for each in incoming))
    for pool in pools:
        reference.assert_holds(on_cpu(pool), (DST_IDS, TOKENS))
