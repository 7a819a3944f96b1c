"""A cache touches its blocks only while they are the caller's, and reads only what they hold."""

import asyncio

import pytest
import torch
from transformers_support import (
    assert_same_answer,
    generate,
    model_with,
    pool_for,
    prompt_of,
    roles,
    stored,
)

import pdxfer
from pdxfer.integrations.transformers import ResumedCache, SendingCache

pytestmark = pytest.mark.usefixtures("one_torch_thread")


def contents(pool):
    return [tensor.clone() for layer in pool.layers for tensor in pool.layer(layer).values()]


def assert_writes_nothing(model, pool, cache, prompt):
    before = contents(pool)
    with pytest.raises(pdxfer.InvalidState, match="has been freed or given to another request"):
        generate(model, prompt, 2, cache)
    torch.testing.assert_close(contents(pool), before, equal_nan=True, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["full", "mamba"])
@pytest.mark.parametrize("given_out_again", [False, True])
def test_a_storing_cache_stops_once_its_blocks_are_freed(kind, given_out_again):
    model, prompt = model_with(kind), prompt_of(9)
    pool = pool_for(model)
    ids = stored(model, pool, prompt[:, :8])
    cache = ResumedCache(model, pool, ids, 8, store=True)
    pool.free(ids)
    if given_out_again:
        assert pool.alloc(len(ids)) == ids
    assert_writes_nothing(model, pool, cache, prompt)


@pytest.mark.parametrize("kind", ["full", "mamba"])
async def test_a_storing_cache_stops_once_its_request_is_released(kind):
    model, prompt = model_with(kind), prompt_of(9)
    async with roles(model) as (prefill, decode):

        async def send():
            async with prefill.send("r", [0], 8, to=decode.address) as out:
                model(prompt[:, :8], **SendingCache(model, prefill.pool, [0], out).kwargs)

        sending = asyncio.create_task(send())
        async with await decode.accept() as incoming:
            cache = await ResumedCache.receive(model, decode.pool, incoming, store=True)
        await sending
        assert_writes_nothing(model, decode.pool, cache, prompt)
        with pytest.raises(pdxfer.InvalidState, match="'r' has been released"):
            await ResumedCache.receive(model, decode.pool, incoming)


def test_a_state_serves_only_the_length_at_which_it_was_stored():
    model = model_with("delta net")
    pool = pool_for(model)
    ids = stored(model, pool, prompt_of(11))
    with pytest.raises(pdxfer.InvalidBlocks, match=r"after 10 tokens, .* the state after 11"):
        ResumedCache(model, pool, ids, 10)
    with pytest.raises(pdxfer.InvalidBlocks, match=r"after 8 tokens, and its block has no state"):
        ResumedCache(model, pool, ids, 8)


@pytest.mark.parametrize("kind", ["window", "compressed", "delta net"])
@pytest.mark.parametrize("tokens", [32, 39])
async def test_windows_and_states_need_only_their_last_blocks(kind, tokens):
    model, prompt = model_with(kind), prompt_of(tokens)
    expected, expected_logits = generate(model, prompt, 4)
    source, target = pool_for(model, by_table=True), pool_for(model, 8, by_table=True)
    ids = source.alloc_for(tokens)
    assert any(-1 in some for some in ids.values())
    async with pdxfer.Prefill(source) as prefill, pdxfer.Decode(target) as decode:
        accepting = asyncio.create_task(decode.accept())
        async with prefill.send("r", ids, tokens, to=decode.address) as out:
            cache = SendingCache(model, source, ids, out)
            for chunk in prompt.split(11, dim=1):
                model(chunk, **cache.kwargs)
        async with await accepting as incoming:
            cache = await ResumedCache.receive(model, target, incoming)
    found = generate(model, expected[:, : tokens + 1], 3, cache)
    assert_same_answer(found, (expected, expected_logits[1:]))
