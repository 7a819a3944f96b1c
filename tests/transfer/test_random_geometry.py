"""Any prefill geometry to any decode geometry, against a dense reference cache.

Each seed draws a model with tables of any kinds, and a replica for each side. Set
PDXFER_GEOMETRY_SEEDS to run more of them.
"""

import asyncio
import contextlib
import dataclasses
import itertools
import os
import random
from collections import Counter

import pytest
import reference
import torch
from lanes import LANES

import pdxfer
from pdxfer import KVPool, KVSpec, LayerSpec, Shard, TableSpec, TensorSpec

pytestmark = pytest.mark.slow

SEEDS = range(int(os.getenv("PDXFER_GEOMETRY_SEEDS", 100)))
TABLES = {
    "chunks": TableSpec("window", window=24, chunked=True),
    "near": TableSpec("window", window=11),
    "by4": TableSpec("compressed", ratio=4),
    "state": TableSpec("state"),
    "short": TableSpec("state"),
}


def random_model(rng):
    layers, dtype = rng.randint(1, 6), rng.choice(["bfloat16", "float32", "uint8"])
    heads = rng.choice([None, 1, 2, 4, 8, 12])
    fields = {"latent_dim": rng.choice([9, 72])}
    if heads:
        fields = {
            "kv_heads": heads,
            "head_dim": rng.choice([3, 32]),
            "v_head_dim": rng.choice([None, 8]),
        }
    groups = heads or 1
    mamba = [
        TensorSpec("ssm", 5, "float32", heads, rows=rng.choice([1, 6])),
        TensorSpec("conv_x", None, "bf16", groups * 6, rows=3, groups=groups),
        TensorSpec("conv_b", None, "bf16", 4, rows=3, groups=1),
    ]
    several_tables = [
        TensorSpec("recent", 6, "bf16", heads, table="near"),
        TensorSpec("summary", 7, "uint8", table="by4"),
        TensorSpec("pending", 3, "float32", rows=4, table="short"),
    ]
    unusual = [
        LayerSpec(window=7),
        LayerSpec(window=40, table="wide"),
        LayerSpec(table="chunks"),
        LayerSpec([TensorSpec("own", 5, "float16", heads), TensorSpec("gate", None, "float32")]),
        LayerSpec(mamba, table="state"),
        LayerSpec(mamba, table="state"),
        LayerSpec(several_tables),
        LayerSpec(cached=False),
    ]
    share = rng.choice([0, 0.4, 0.8])
    layer_specs = {layer: rng.choice(unusual) for layer in range(layers) if rng.random() < share}
    if layers > 1 and layer_specs.get(layers - 2, LayerSpec()).cached and rng.random() < 0.2:
        layer_specs[layers - 1] = LayerSpec(shares=layers - 2)
    used = {tensor.table for layer in layer_specs.values() for tensor in layer.tensors}
    used |= {layer.table for layer in layer_specs.values()}
    return KVSpec(
        "test",
        layers,
        dtype=dtype,
        scales=rng.random() < 0.5,
        side_tensors=[TensorSpec("indexer", 17, "uint8")] * rng.randint(0, 1),
        layer_specs=layer_specs,
        table_specs={name: table for name, table in TABLES.items() if name in used},
        **fields,
    )


def random_spec(rng, model, unit):
    """The model as one side lays it out, in blocks that hold a multiple of `unit` rows."""
    spec = dataclasses.replace(
        model,
        block_size=unit * rng.choice([1, 5, 16, 64, 256]),
        layout=rng.choice(["HND", "NHD"]),
        draft_layers=rng.choice([0, 0, 1, 2]),
    )
    if not model.table_specs:
        return spec
    memory = rng.choice([None, "all"])
    tables = {
        name: dataclasses.replace(
            spec.table(name),
            block_size=(spec.table(name).ratio or 1) * unit * rng.choice([1, 3, 16, 160]),
            memory=memory,
        )
        for name in spec.tables
    }
    return dataclasses.replace(spec, table_specs=tables)


def random_shards(rng, spec, most_ranks, interleave=None):
    """One replica. With an `interleave`, it has decode context parallelism."""
    heads = spec.kv_heads or 1
    dcp = rng.choice([2, 3]) if interleave else 1
    if interleave and heads * dcp <= most_ranks and rng.random() < 0.7:
        tp = heads * dcp  # as vLLM has it: ranks that hold the same heads share out the tokens
        places = [(rank, rank % dcp) for rank in range(tp)]
    else:
        most = max(most_ranks // dcp, 1)
        tp = rng.choice([n for n in range(1, most + 1) if heads % n == 0 or n % heads == 0])
        places = list(itertools.product(range(tp), range(dcp)))
    cuttable = [layer for layer in range(1, spec.layers) if spec.layer(layer).shares is None]
    pp = rng.randint(1, min(len(cuttable) + 1, 3, max(most_ranks // len(places), 1)))
    stages = [None] * pp
    if rng.random() < 0.5 or len(cuttable) < spec.layers - 1:
        cuts = [0, *sorted(rng.sample(cuttable, pp - 1)), spec.total_layers]
        stages = list(itertools.pairwise(cuts))
    context = {"dcp_size": dcp, "dcp_interleave": interleave or 1}
    return [
        Shard(tp_rank, tp, stage, pp, layers=layers, dcp_rank=dcp_rank, **context)
        for tp_rank, dcp_rank in places
        for stage, layers in enumerate(stages)
    ]


def wrapped_pool(seed, spec, blocks, shard):
    """All layers in one buffer, block by block, with padding. Returns the buffer too."""
    rng, like, places, sizes = random.Random(seed), KVPool(spec, 1, shard), [], Counter()
    for layer, tensor in reference.tensors_of(like):
        sample, table = like.layer(layer)[tensor.name], spec.table_of(layer, tensor)
        # The other order of a convolution state has the channels last.
        swapped = tensor.name.startswith("conv") and rng.random() < 0.5
        sample = sample.transpose(1, 2) if swapped else sample
        padded = (*sample.shape[1:-1], sample.shape[-1] + rng.choice([0, 0, 4]))
        over = table if spec.table(table).memory else None
        places.append((layer, tensor.name, sample, padded, sizes[over], swapped))
        sizes[over] += -(-torch.Size(padded).numel() * sample.itemsize // 4) * 4 + rng.choice(
            [0, 12]
        )
    buffer = torch.full(
        (blocks, max(sizes.values(), default=1)), reference.CANARY, dtype=torch.uint8
    )
    layers = {layer: {} for layer in like.layers}
    for layer, name, sample, padded, at, swapped in places:
        values = buffer[:, at : at + torch.Size(padded).numel() * sample.itemsize]
        values = values.view(sample.dtype).unflatten(1, padded)[..., : sample.shape[-1]]
        layers[layer][name] = values.transpose(1, 2) if swapped else values
    return KVPool.wrap(spec, list(layers.values()), shard), buffer


def block_tokens(spec, shard, name):
    table = spec.table(name)
    return table.block_size * (shard.dcp_size if table.interleaved else 1)


class RandomRank:
    """A pool full of canaries, and one request's block ids in it."""

    def __init__(self, rng, spec, shard, tokens, may_wrap):
        needed = {name: -(-tokens // block_tokens(spec, shard, name)) for name in spec.tables}
        overlaid = any(spec.table(name).memory for name in spec.tables)
        blocks = (sum if overlaid else max)([0, *needed.values()]) + rng.randint(1, 4)
        self.buffer = self.twin = None
        if may_wrap and rng.random() < 0.5:
            seed = rng.random()
            self.pool, self.buffer = wrapped_pool(seed, spec, blocks, shard)
            self.twin, _ = wrapped_pool(seed, spec, blocks, shard)
        else:
            self.pool = reference.paint(KVPool(spec, blocks, shard))

        shuffled, self.ids = iter(rng.sample(range(blocks), blocks)), {}
        for name, count in needed.items():
            table = spec.table(name)
            ids = (
                list(itertools.islice(shuffled, count))
                if overlaid
                else rng.sample(range(blocks), count)
            )
            recycled = max(tokens - (table.window or tokens), 0) // block_tokens(spec, shard, name)
            recycled = count - 1 if table.kind == "state" else recycled
            self.ids[name] = [-1] * recycled + ids[recycled:]
        if list(self.ids) == ["full"]:
            self.ids = self.ids["full"]

    def needed_bytes(self, tokens, cached, layers):
        pool, total = self.pool, 0
        for layer, tensor in reference.tensors_of(pool):
            table = pool.spec.table_of(layer, tensor)
            rows = tensor.rows or len(reference.own_rows(pool, table, tokens, cached)[0])
            heads = reference.own_heads(pool.shard, tensor)
            total += rows * len(heads) * tensor.row_bytes * (layer in layers)
        return total


async def send_in_chunks(rng, prefill, ids, tokens, to):
    """Each chunk overwrites the states, as a model does. Its ids may come in a padded row."""
    pool, spec = prefill.pool, prefill.pool.spec

    def row(table, held, start, end):
        some = held[spec.blocks_for(start, table) : spec.blocks_for(end, table)]
        is_live = some and some[-1] != -1
        return torch.tensor(some + [-1] * 3) if is_live and rng.random() < 0.3 else some

    cuts = [0, *sorted(rng.sample(range(1, tokens), min(rng.randint(0, 3), tokens - 1))), tokens]
    async with prefill.send("r", [], tokens, to=to) as out:
        for start, end in itertools.pairwise(cuts):
            if isinstance(ids, dict):
                out.extend({table: row(table, held, start, end) for table, held in ids.items()})
            else:
                out.extend(row("full", ids, start, end))
            reference.write(pool, ids, tokens, start=start, end=end)
            for layer in rng.sample(pool.layers, len(pool.layers)):
                out.layer(layer, start=start, end=end)
            await asyncio.sleep(0)
    return out.stats.bytes


def random_geometry(rng):
    model, interleave = random_model(rng), rng.choice([None, None, None, 1, 4])
    most = rng.choice([(4, 4), (4, 4), (6, 6), (16, 2), (2, 16)])
    src_spec, dst_spec = random_spec(rng, model, 1), random_spec(rng, model, interleave or 1)
    src_shards = random_shards(rng, src_spec, most[0])
    return src_spec, src_shards, dst_spec, random_shards(rng, dst_spec, most[1], interleave)


@pytest.mark.parametrize("seed", SEEDS)
async def test_random_geometries_equal_the_reference(seed):
    rng = random.Random(seed)
    src_spec, src_shards, dst_spec, dst_shards = random_geometry(rng)
    options = list(LANES.values())[seed % len(LANES)] | {"checksums": rng.random() < 0.5}
    tokens = rng.choice([1, rng.randint(2, 40), rng.randint(40, 600)])
    cached = rng.choice([0, 0, rng.randint(0, tokens), tokens])
    sources = [RandomRank(rng, src_spec, shard, tokens, True) for shard in src_shards]
    for source in sources:  # so that a row which should not move is seen if it does
        reference.paint(source.pool, reference.CANARY + 1)
    may_wrap = options["lane"] != "mapped"
    targets = [RandomRank(rng, dst_spec, shard, tokens, may_wrap) for shard in dst_shards]
    decode_dials = rng.random() < 0.3

    async with contextlib.AsyncExitStack() as stack:
        enter, here = stack.enter_async_context, "127.0.0.1:0"
        prefills = [await enter(pdxfer.Prefill(rank.pool, here, **options)) for rank in sources]
        decodes = [await enter(pdxfer.Decode(rank.pool, here, **options)) for rank in targets]
        source = [prefill.address for prefill in prefills] if decode_dials else None
        to = None if decode_dials else [each.address for each in rng.sample(decodes, len(decodes))]
        incoming = [
            decode.expect("r", rank.ids, tokens, cached, source)
            for decode, rank in zip(decodes, targets, strict=True)
        ]
        sent = await asyncio.gather(
            *(
                send_in_chunks(random.Random(rng.random()), prefill, rank.ids, tokens, to)
                for prefill, rank in zip(prefills, sources, strict=True)
            )
        )
        await asyncio.gather(*(each.done() for each in incoming))

    common = range(min(src_spec.total_layers, dst_spec.total_layers))
    for rank in targets:
        request = rank.ids, tokens, 0, cached
        reference.assert_holds(rank.pool, request, layers=common, twin=rank.twin)
        if rank.buffer is not None:
            reference.paint(rank.pool)
            assert (rank.buffer == reference.CANARY).all(), "the padding was written"
    needed = sum(rank.needed_bytes(tokens, cached, common) for rank in targets)
    assert sum(sent) == sum(each.stats.bytes for each in incoming) == needed


def test_the_seeds_draw_every_kind_of_table_for_every_lane():
    drawn = {lane: set() for lane in LANES}
    for seed, lane in zip(SEEDS, itertools.cycle(LANES), strict=False):
        _, _, spec, shards = random_geometry(random.Random(seed))
        drawn[lane] |= {spec.table(name).kind for name in spec.tables}
        drawn[lane] |= {"overlaid" for name in spec.tables if spec.table(name).memory}
        drawn[lane] |= {"interleaved" for shard in shards if shard.dcp_size > 1}
    kinds = {"full", "window", "compressed", "state", "overlaid", "interleaved"}
    assert drawn == dict.fromkeys(LANES, kinds)
