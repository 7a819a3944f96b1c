"""What a request or a role holds, and whom it wakes. These tests count, and time nothing."""

import asyncio
import gc
import traceback

import psutil
import pytest
import reference
import torch

import pdxfer
from pdxfer import Decode, KVPool, KVSpec, Prefill
from pdxfer.decode.protocol import DecodeProtocol

SPEC = KVSpec("test", layers=2, kv_heads=2, head_dim=16)


async def test_blocks_freed_during_a_send_are_not_reused_until_it_finishes():
    async with Prefill(KVPool(SPEC, 3)) as prefill, Decode(KVPool(SPEC, 3)) as decode:
        pool = prefill.pool
        first, second = pool.alloc(1), pool.alloc(1)
        async with decode.expect("r", [0, 1], 32):
            async with prefill.send("r", first, 32, decode.address) as out:
                out.extend(second)
                pool.free(first + second)
                assert pool.alloc(1) == [2]
                with pytest.raises(pdxfer.OutOfBlocks):
                    pool.alloc(1)
                for layer in pool.layers:
                    out.layer(layer)
        assert pool.alloc(2) == [0, 1]


async def test_each_request_of_a_lost_peer_has_an_error_of_its_own():
    async with Prefill(KVPool(SPEC, 1)) as prefill:
        async with Decode(KVPool(SPEC, 1)) as decode:
            await prefill.connect(decode.address)
            requests = [prefill.send(str(n), [0], 16, decode.address) for n in range(20)]
        depths = set()
        for out in requests * 2:
            with pytest.raises((pdxfer.PeerLost, pdxfer.Aborted)) as caught:
                while not out.error:
                    await asyncio.sleep(0.01)
                await out.finish()
            depths.add(len(traceback.extract_tb(caught.value.__traceback__)))
    assert len({id(out.error) for out in requests}) == len(requests)
    assert len(depths) == 1


async def test_closed_roles_keep_no_descriptors():
    source, target, closed = KVPool(SPEC, 1), KVPool(SPEC, 1), []

    async def descriptors_after_a_request():
        async with Prefill(source) as prefill, Decode(target) as decode:
            async with decode.expect("r", [0], 16) as incoming:
                out = await reference.send(prefill, "r", [0], 16, decode.address)
        closed.append((prefill, decode, incoming, out))
        await asyncio.sleep(0)  # The event loop lets go of the roles at its next turn.
        return psutil.Process().num_fds()

    gc.collect()
    gc.disable()
    try:
        counts = [await descriptors_after_a_request() for _ in range(4)]
    finally:
        gc.enable()
    assert counts[-1] <= counts[0]


async def test_an_offer_wakes_one_of_those_who_wait(monkeypatch):
    looks, claim_next = [], DecodeProtocol.claim_next
    monkeypatch.setattr(
        DecodeProtocol, "claim_next", lambda self: looks.append(1) or claim_next(self)
    )
    async with Prefill(KVPool(SPEC, 1)) as prefill, Decode(KVPool(SPEC, 1)) as decode:
        waiters = [asyncio.create_task(decode.offer()) for _ in range(50)]
        await asyncio.sleep(0)
        waiters[0].cancel()
        for n in range(49):
            prefill.send(str(n), [0], 16, decode.address)
        offers = await asyncio.gather(*waiters[1:])
    assert sorted(int(offer.request_id) for offer in offers) == list(range(49))
    assert len(looks) <= 2 * len(waiters)


async def test_metadata_takes_a_long_prompt_and_tensors():
    prompt = list(range(70_000, 1_070_000))
    metadata = {"prompt": prompt, "first": torch.tensor(3)}
    async with Prefill(KVPool(SPEC, 1)) as prefill, Decode(KVPool(SPEC, 1)) as decode:
        prefill.send("r", [0], 16, decode.address, metadata)
        assert (await decode.offer(30)).metadata == {"prompt": prompt, "first": 3}
