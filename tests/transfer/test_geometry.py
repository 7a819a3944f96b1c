"""Replicas of unequal shapes, one case at a time. test_random_geometry.py draws them at random."""

import asyncio
import contextlib
import dataclasses
import itertools
import random

import pytest
import reference
from children import child

import pdxfer
from pdxfer import KVPool, KVSpec, Shard
from pdxfer.transport.wire.routes import Rank, Route

pytestmark = pytest.mark.slow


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
                parts = [part for part in route.pieces if part.tensor == tensor]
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
    with pytest.raises(pdxfer.Unsupported, match="Decode context parallelism is for a Decode"):
        pdxfer.Prefill(KVPool(SPEC, 2, Shard(0, 2, dcp_size=2)))
    with pytest.raises(pdxfer.Unsupported, match="4 heads and tp_size is 3"):
        KVPool(SPEC, 2, Shard(0, 3))
