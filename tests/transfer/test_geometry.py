"""Any prefill geometry to any decode geometry, against a dense reference cache."""

import asyncio
import contextlib
import dataclasses
import itertools
import random

import pytest
import reference
import torch
from children import child
from lanes import LANES

import pdxfer
from pdxfer import KVPool, KVSpec, LayerSpec, Shard, TensorSpec
from pdxfer.transport.wire.routes import Rank, Route


def random_model(rng):
    layers, dtype = rng.randint(1, 5), rng.choice(["bfloat16", "float32", "uint8"])
    heads = rng.choice([None, 1, 2, 4, 8, 12])
    fields = {"latent_dim": rng.choice([9, 72])}
    if heads:
        fields = {
            "kv_heads": heads,
            "head_dim": rng.choice([3, 32]),
            "v_head_dim": rng.choice([None, 8]),
        }
    own = [TensorSpec("state", 5, "float16", heads), TensorSpec("gate", None, "float32")]
    unusual = [LayerSpec(window=7), LayerSpec(window=40, table="wide"), LayerSpec(own)]
    return KVSpec(
        *("test", layers),
        dtype=dtype,
        scales=rng.random() < 0.5,
        side_tensors=[TensorSpec("indexer", 17, "uint8")] * rng.randint(0, 1),
        layer_specs={layer: rng.choice(unusual) for layer in range(layers) if rng.random() < 0.3},
        **fields,
    )


def random_replica(rng, model, most_ranks):
    spec = dataclasses.replace(
        model,
        block_size=rng.choice([1, 5, 16, 64, 256]),
        layout=rng.choice(["HND", "NHD"]),
        draft_layers=rng.choice([0, 0, 1, 2]),
    )
    heads = spec.kv_heads or 1
    tp = rng.choice([n for n in range(1, most_ranks + 1) if heads % n == 0 or n % heads == 0])
    pp = rng.randint(1, min(spec.layers, 3, most_ranks // tp))
    stages = [None] * pp
    if rng.random() < 0.5:
        cuts = [0, *sorted(rng.sample(range(1, spec.layers), pp - 1)), spec.total_layers]
        stages = list(itertools.pairwise(cuts))
    return spec, [
        Shard(rank, tp, stage, pp, layers=layers)
        for rank in range(tp)
        for stage, layers in enumerate(stages)
    ]


def wrapped_pool(rng, spec, blocks, shard):
    """All layers in one buffer, block by block, with padding. Returns the buffer too."""
    like, places, size = KVPool(spec, 1, shard), [], 0
    for layer, tensor in reference.tensors_of(like):
        sample = like.layer(layer)[tensor.name]
        padded = (*sample.shape[1:-1], sample.shape[-1] + rng.choice([0, 0, 4]))
        places.append((layer, tensor.name, sample, padded, size))
        size += -(-torch.Size(padded).numel() * sample.itemsize // 4) * 4 + rng.choice([0, 12])
    buffer = torch.full((blocks, size), reference.CANARY, dtype=torch.uint8)
    layers = {layer: {} for layer in like.layers}
    for layer, name, sample, padded, at in places:
        values = buffer[:, at : at + torch.Size(padded).numel() * sample.itemsize].view(
            sample.dtype
        )
        layers[layer][name] = values.unflatten(1, padded)[..., : sample.shape[-1]]
    return KVPool.wrap(spec, list(layers.values()), shard), buffer


def random_rank(rng, spec, shard, tokens, may_wrap):
    """A pool, the buffer that it wraps if any, and a request's block ids in it."""
    needed = spec.blocks_for(tokens)
    blocks = needed + rng.randint(1, 4)
    if may_wrap and rng.random() < 0.5:
        pool, buffer = wrapped_pool(rng, spec, blocks, shard)
    else:
        pool, buffer = reference.paint(KVPool(spec, blocks, shard)), None
    ids = {table: rng.sample(range(blocks), needed) for table in spec.tables}
    for table, window in spec.tables.items():
        recycled = max(tokens - (window or tokens), 0) // spec.block_size
        ids[table][:recycled] = [-1] * recycled
    return pool, buffer, ids["full"] if list(ids) == ["full"] else ids


async def send_in_chunks(rng, prefill, ids, tokens, to):
    pool, blocks_for = prefill.pool, prefill.pool.spec.blocks_for

    def some(start, end):
        cut = slice(blocks_for(start), blocks_for(end))
        return (
            {name: held[cut] for name, held in ids.items()} if isinstance(ids, dict) else ids[cut]
        )

    cuts = [0, *sorted(rng.sample(range(1, tokens), min(rng.randint(0, 3), tokens - 1))), tokens]
    async with prefill.send("r", [], tokens, to=to) as out:
        for start, end in itertools.pairwise(cuts):
            out.extend(some(start, end))
            reference.write(pool, ids, tokens, start=start, end=end)
            for layer in rng.sample(pool.layers, len(pool.layers)):
                out.layer(layer, start=start, end=end)
            await asyncio.sleep(0)
    return out.stats.bytes


@pytest.mark.parametrize("seed", range(100))
async def test_random_geometries_equal_the_reference(seed):
    rng = random.Random(seed)
    options = list(LANES.values())[seed % len(LANES)] | {"checksums": rng.random() < 0.5}
    model, tokens = random_model(rng), rng.choice([1, rng.randint(2, 40), rng.randint(40, 600)])
    cached = rng.choice([0, 0, rng.randint(0, tokens), tokens])
    most = rng.choice([(4, 4), (4, 4), (6, 6), (16, 2), (2, 16)])
    (src_spec, src_shards), (dst_spec, dst_shards) = (random_replica(rng, model, n) for n in most)
    sources = [random_rank(rng, src_spec, shard, tokens, True) for shard in src_shards]
    may_wrap = options["lane"] != "mapped"
    targets = [random_rank(rng, dst_spec, shard, tokens, may_wrap) for shard in dst_shards]
    decode_dials = rng.random() < 0.3

    async with contextlib.AsyncExitStack() as stack:
        enter, here = stack.enter_async_context, "127.0.0.1:0"
        prefills = [await enter(pdxfer.Prefill(pool, here, **options)) for pool, *_ in sources]
        decodes = [await enter(pdxfer.Decode(pool, here, **options)) for pool, *_ in targets]
        source = [prefill.address for prefill in prefills] if decode_dials else None
        to = None if decode_dials else [each.address for each in rng.sample(decodes, len(decodes))]
        incoming = [
            decode.expect("r", ids, tokens, cached, source)
            for decode, (_, _, ids) in zip(decodes, targets, strict=True)
        ]
        sent = await asyncio.gather(
            *(
                send_in_chunks(random.Random(rng.random()), prefill, ids, tokens, to)
                for prefill, (_, _, ids) in zip(prefills, sources, strict=True)
            )
        )
        await asyncio.gather(*(each.done() for each in incoming))

    common, needed = range(min(src_spec.total_layers, dst_spec.total_layers)), 0
    for pool, buffer, ids in targets:
        reference.assert_holds(pool, (ids, tokens, 0, cached), layers=common)
        if buffer is not None:
            reference.paint(pool)
            assert (buffer == reference.CANARY).all(), "the padding was written"
        for layer, tensor in reference.tensors_of(pool):
            count = min(tokens - cached, dst_spec.layer(layer).window or tokens) * (layer in common)
            needed += count * len(reference.own_heads(pool.shard, tensor)) * tensor.row_bytes
    assert sum(sent) == sum(each.stats.bytes for each in incoming) == needed


@pytest.mark.parametrize("heads", [None, 1, 2, 8, 12, 48])
def test_each_head_is_sent_once_and_the_senders_share_the_work(heads):
    spec = KVSpec("test", 48, heads, 8) if heads else KVSpec.mla("test", 48, 8)
    tensor = spec.layer(0).tensors[0]
    sizes = [n for n in range(1, 17) if (heads or 1) % n == 0 or n % (heads or 1) == 0]
    for src_size, dst_size in itertools.product(sizes, sizes):
        work = [0] * src_size
        for dst in (Shard(rank, dst_size) for rank in range(dst_size)):
            received = []
            for rank in range(src_size):
                src = Shard(rank, src_size)
                route = Route(
                    Rank("prefill", spec, src, range(48)), Rank("decode", spec, dst, range(48))
                )
                parts = [part for part in route.parts if part.tensor == tensor]
                assert all(set(p.heads) <= set(reference.own_heads(src, tensor)) for p in parts)
                received += [(part.layer, head) for part in parts for head in part.heads]
                work[rank] += sum(len(part.heads) for part in parts)
            assert sorted(received) == [
                *itertools.product(range(48), reference.own_heads(dst, tensor))
            ]
        assert max(work) <= 1.5 * min(work), (src_size, dst_size)


SPEC = KVSpec("test", layers=5, kv_heads=4, head_dim=32, scales=True)
TOKENS = 150


async def prefill_rank(pipe, shard, to, options):
    async with pdxfer.Prefill(KVPool(SPEC, 12, shard), **options) as prefill:
        ids = random.Random(shard.tp_rank).sample(range(12), 10)
        await reference.send(prefill, "r", ids, TOKENS, to)


async def decode_rank(pipe, spec, shard):
    pool = reference.paint(KVPool(spec, 12, shard))
    async with pdxfer.Decode(pool) as decode:
        pipe.say(decode.address)
        async with await decode.accept() as incoming:
            await incoming.done()
            reference.assert_holds(pool, (incoming.block_ids, TOKENS))
        await pipe.hear()
    return incoming.stats.bytes


@pytest.mark.parametrize(
    ("src_tp", "src_pp", "dst_tp", "block_size"),
    [(1, 1, 4, 16), (4, 1, 2, 16), (4, 1, 1, 16), (1, 2, 1, 16), (1, 1, 1, 64)],
    ids=["tp-1-to-4", "tp-4-to-2", "tp-4-to-1", "pp-2-to-1", "blocks-16-to-64"],
)
async def test_a_process_for_each_rank(lane, src_tp, src_pp, dst_tp, block_size):
    spec = dataclasses.replace(SPEC, block_size=block_size)
    with contextlib.ExitStack() as stack:
        decodes = [
            stack.enter_context(child(decode_rank, spec, Shard(rank, dst_tp)))
            for rank in range(dst_tp)
        ]
        to = [await decode.hear() for decode in reversed(decodes)]
        prefills = [
            stack.enter_context(child(prefill_rank, Shard(rank, src_tp, stage, src_pp), to, lane))
            for rank in range(src_tp)
            for stage in range(src_pp)
        ]
        for prefill in prefills:
            await prefill.hear()
        for decode in decodes:
            decode.say()
        assert sum([await decode.hear() for decode in decodes]) == 5 * TOKENS * 4 * 2 * (64 + 4)


async def test_one_prefill_serves_replicas_of_different_shapes():
    narrow = [reference.paint(KVPool(SPEC, 12, Shard(rank, 2))) for rank in range(2)]
    wide = reference.paint(KVPool(dataclasses.replace(SPEC, block_size=64, layout="NHD"), 12))
    async with (
        pdxfer.Prefill(KVPool(SPEC, 12)) as prefill,
        pdxfer.Decode(narrow[0]) as a,
        pdxfer.Decode(narrow[1]) as b,
        pdxfer.Decode(wide) as c,
    ):
        incoming = [decode.expect("r", range(10), TOKENS) for decode in (a, b, c)]
        await asyncio.gather(
            reference.send(prefill, "r", range(10), TOKENS, [a.address, b.address]),
            reference.send(prefill, "r", range(10), TOKENS, [c.address]),
            *(each.done() for each in incoming),
        )
    for pool in (*narrow, wide):
        reference.assert_holds(pool, (range(10), TOKENS))


@pytest.mark.parametrize(
    ("shard", "missing"),
    [
        (Shard(0, 2), r"prefill tp_rank 1 of 2 \(layers 0 to 4\)"),
        (Shard(0, 1, 0, 2), r"prefill tp_rank 0 of 1 \(layers 3 to 4\)"),
    ],
)
async def test_a_rank_that_never_shows_up_is_named(shard, missing):
    async with (
        pdxfer.Prefill(KVPool(SPEC, 2, shard)) as prefill,
        pdxfer.Decode(KVPool(SPEC, 2)) as decode,
    ):
        incoming = decode.expect("r", [0], 16)
        await reference.send(prefill, "r", [0], 16, decode.address)
        with pytest.raises(pdxfer.Timeout, match=missing):
            await incoming.layer(4, timeout=0.1)


async def test_to_must_be_one_whole_replica():
    async with (
        pdxfer.Prefill(KVPool(SPEC, 2)) as prefill,
        pdxfer.Decode(KVPool(SPEC, 2, Shard(0, 2))) as half,
        pdxfer.Decode(KVPool(SPEC, 2)) as whole,
    ):
        with pytest.raises(pdxfer.InvalidArgument, match="lacks the address of decode tp_rank 1"):
            await reference.send(prefill, "a", [0], 16, [half.address])
        with pytest.raises(pdxfer.InvalidArgument, match="ranks of one replica"):
            await reference.send(prefill, "b", [0], 16, [half.address, whole.address])


async def test_a_cached_block_may_be_shared_and_chunks_may_come_in_any_order():
    pool = reference.paint(KVPool(SPEC, 8))
    async with pdxfer.Prefill(KVPool(SPEC, 8)) as prefill, pdxfer.Decode(pool) as decode:
        first, second = decode.expect("a", [0, 1], 30, 20), decode.expect("b", [0, 2], 30, 16)
        reference.write(prefill.pool, [4, 5], 30)
        for request_id in "ab":
            async with prefill.send(request_id, [4, 5], 30, to=decode.address) as out:
                for layer, (start, end) in itertools.product(range(5), [(25, 30), (0, 9), (9, 25)]):
                    out.layer(layer, start, end)
        await asyncio.gather(first.done(), second.done())
    reference.assert_holds(pool, ([0, 1], 30, 0, 20), ([0, 2], 30, 0, 16))


async def test_an_opaque_layout_moves_only_whole_blocks(lane):
    spec = dataclasses.replace(SPEC, layout="opaque:test")
    pool = reference.paint(KVPool(spec, 8))
    async with pdxfer.Prefill(KVPool(spec, 8), **lane) as prefill, pdxfer.Decode(pool) as decode:
        with pytest.raises(pdxfer.Unsupported, match="only whole blocks"):
            decode.expect("r", [3, 2, 1], 40, cached_tokens=5)
        incoming = decode.expect("r", [3, 2, 1], 40, cached_tokens=16)
        await prefill.connect(decode.address)
        async with prefill.send("r", [0, 1, 2], 40, to=decode.address) as out:
            for layer in range(5):
                out.layer(layer, end=20)
            await asyncio.sleep(0.05)  # time enough to send half a block, wrongly
            reference.write(prefill.pool, [0, 1, 2], 48)
            for layer in range(5):
                out.layer(layer, start=20)
        await incoming.done()
    reference.assert_holds(pool, ([3, 2, 1], 48, 0, 16))


def test_what_is_not_supported_is_refused_by_name():
    with pytest.raises(pdxfer.Unsupported, match="decode context parallelism"):
        pdxfer.Decode(KVPool(SPEC, 2, Shard(0, 2, dcp_size=2)))
    with pytest.raises(pdxfer.Unsupported, match="4 heads and tp_size is 3"):
        KVPool(SPEC, 2, Shard(0, 3))
