"""Prefill and decode in two real processes, on every lane."""

import asyncio
import dataclasses
import random

import pytest
import reference
from children import child

import pdxfer

SPEC = pdxfer.KVSpec("test", layers=4, kv_heads=2, head_dim=64, block_size=16, scales=True)
BLOCKS = 64


def shuffled(seed, count, blocks=BLOCKS):
    return random.Random(seed).sample(range(blocks), count)


def empty_pool(spec=SPEC, blocks=BLOCKS):
    return reference.paint(pdxfer.KVPool(spec, blocks))


async def send_one(pipe, spec, address, tokens, options, blocks=BLOCKS):
    async with pdxfer.Prefill(pdxfer.KVPool(spec, blocks), **options) as prefill:
        ids = shuffled(1, spec.blocks_for(tokens), blocks)
        return (await reference.send(prefill, "r", ids, tokens, to=[address])).stats


CACHES = {
    **{
        dtype: dataclasses.replace(SPEC, dtype=dtype)
        for dtype in (
            "bfloat16",
            "float16",
            "float32",
            "float8_e4m3fn",
            "float8_e5m2",
            "uint8",
            "int8",
        )
    },
    "mla": pdxfer.KVSpec.mla("test", layers=3, latent_dim=576, block_size=16),
}


@pytest.mark.parametrize("cache", CACHES)
async def test_every_kind_of_cache_lands_and_nothing_else_changes(lane, cache):
    spec, pool = CACHES[cache], empty_pool(CACHES[cache])
    async with pdxfer.Decode(pool) as decode:
        incoming = decode.expect("r", shuffled(2, 7), tokens=100)
        with child(send_one, spec, decode.address, 100, lane) as prefill:
            await incoming.done()
            sent = await prefill.hear()
    reference.assert_holds(pool, (incoming.block_ids, 100))
    size = sum((t.heads or 1) * t.row_bytes for _, t in reference.tensors_of(pool)) * 100
    assert sent.lanes == incoming.stats.lanes == {lane["lane"]: size}


async def test_a_request_far_larger_than_the_ring_and_the_window(lane):
    spec = dataclasses.replace(SPEC, layers=6, kv_heads=8, head_dim=128)
    pool = empty_pool(spec, 200)
    async with pdxfer.Decode(pool, checksums=True) as decode:
        with child(send_one, spec, decode.address, 3000, lane, 200) as prefill:
            incoming = await decode.accept()
            await incoming.done()
            await prefill.hear()
    reference.assert_holds(pool, (incoming.block_ids, 3000))


async def send_with_a_blocked_loop(pipe, address, options):
    """Never yields to its loop between the offer and the last layer, as a forward pass does not."""
    async with pdxfer.Prefill(pdxfer.KVPool(SPEC, BLOCKS), **options) as prefill:
        async with prefill.send("r", [3, 1], 20, to=[address], metadata={"user": [1, "a"]}) as out:
            for layer in prefill.pool.layers:
                reference.write(prefill.pool, [3, 1], 20, layers=[layer])
                out.layer(layer)
                pipe.hear_blocking()
            out.set_result({"token": 42})


async def test_each_layer_lands_before_the_next_is_computed(lane):
    pool = empty_pool()
    async with pdxfer.Decode(pool) as decode:
        with child(send_with_a_blocked_loop, decode.address, lane) as prefill:
            offer = await decode.offer()
            assert (offer.request_id, offer.tokens, offer.metadata) == ("r", 20, {"user": [1, "a"]})
            incoming = await offer.grant([9, 4])
            for layer in pool.layers:
                await incoming.layer(layer)
                reference.assert_holds(pool, ([9, 4], 20), layers=range(layer + 1))
                assert not incoming.finished
                prefill.say()
            await incoming.done()
            assert incoming.result == {"token": 42}
            await prefill.hear()


async def test_a_request_completes_while_decodes_loop_is_blocked(lane):
    pool = empty_pool()
    async with pdxfer.Decode(pool) as decode:
        incoming = decode.expect("r", [5, 6, 0], tokens=40)
        with child(send_one, SPEC, decode.address, 40, lane) as prefill:
            prefill.hear_blocking()
        assert incoming.finished and not incoming.error
        reference.assert_holds(pool, ([5, 6, 0], 40))


async def send_many(pipe, number, addresses, options):
    async with pdxfer.Prefill(pdxfer.KVPool(SPEC, 200), **options) as prefill:

        async def one(index):
            seed, ids = number * 100 + index, prefill.pool.alloc(3)
            to = addresses[index % len(addresses)]
            await reference.send(prefill, f"{seed}", ids, 33 + index % 15, to, seed)

        await asyncio.gather(*map(one, range(40)))


async def test_many_requests_between_many_peers_at_once(lane):
    pools = [empty_pool(blocks=200), empty_pool(blocks=200)]

    async def receive(decode):
        requests = [await decode.accept() for _ in range(60)]
        await asyncio.gather(*(incoming.done() for incoming in requests))
        held = [(each.block_ids, each.tokens, int(each.request_id)) for each in requests]
        reference.assert_holds(decode.pool, *held)
        assert decode.pool.free_blocks == 20
        for incoming in requests:
            await incoming.release()
        assert decode.pool.free_blocks == 200

    async with pdxfer.Decode(pools[0]) as first, pdxfer.Decode(pools[1]) as second:
        addresses = [first.address, second.address]
        with (
            child(send_many, 0, addresses, lane) as a,
            child(send_many, 1, addresses, lane) as b,
            child(send_many, 2, addresses, lane) as c,
        ):
            await asyncio.gather(receive(first), receive(second), a.hear(), b.hear(), c.hear())


async def send_before_decode_is_up(pipe, address):
    async with pdxfer.Prefill(pdxfer.KVPool(SPEC, BLOCKS)) as prefill:
        reference.write(prefill.pool, [0], 16)
        async with prefill.send("r", [0], 16, to=[address]) as out:
            for layer in prefill.pool.layers:
                out.layer(layer)
            pipe.say(prefill.is_connected(address))
        return prefill.is_connected(address)


async def test_decode_may_start_after_prefill():
    pool = empty_pool()
    async with pdxfer.Decode(pool) as decode:
        address = decode.address
    with child(send_before_decode_is_up, address) as prefill:
        assert await prefill.hear() is False
        async with pdxfer.Decode(pool, address) as decode:
            await decode.expect("r", [7], tokens=16).done()
            assert await prefill.hear() is True
    reference.assert_holds(pool, ([7], 16))


async def listen_and_send(pipe, options):
    async with pdxfer.Prefill(pdxfer.KVPool(SPEC, BLOCKS), "127.0.0.1:0", **options) as prefill:
        early = asyncio.create_task(reference.send(prefill, "early", [0, 1], 20, seed=1))
        await asyncio.sleep(0)
        pipe.say(prefill.address)
        await early
        await pipe.hear()
        await reference.send(prefill, "late", [2], 9, seed=2)


async def test_decode_may_be_the_side_that_dials(lane):
    pool = empty_pool()
    with child(listen_and_send, lane) as prefill:
        address = await prefill.hear()
        async with pdxfer.Decode(pool, None) as decode:
            await decode.expect("early", [8, 3], tokens=20, source=[address]).done()
            late = decode.expect("late", [5], tokens=9, source=address)
            prefill.say()
            await late.done()
            await prefill.hear()
    reference.assert_holds(pool, ([8, 3], 20, 1), ([5], 9, 2))
