"""Models with every kind of layer, through the tiered cache."""

import pytest
import torch
from small_models import small_model
from transformers_support import (
    KINDS,
    assert_same_answer,
    generate,
    model_with,
    pool_for,
    prompt_of,
    request,
    roles,
    stored,
)

import pdxfer
from pdxfer.integrations.transformers import ResumedCache, spec_of

pytestmark = pytest.mark.usefixtures("one_torch_thread")


async def answer_with(cache, model, pool, prompt, count, ids=None):
    """One turn as the docs give it. Returns the hit, and what `generate` does."""
    ids = ids or pool.alloc(pool.spec.blocks_for(prompt.shape[1] + count))
    hit = await cache.load(prompt[0, :-1], ids)
    found = generate(model, prompt, count, ResumedCache(model, pool, ids, hit, store=True))
    await cache.save(found[0][0, :-1], ids)
    return hit, found


@pytest.mark.parametrize("kind", KINDS)
async def test_the_next_turn_hits_where_the_last_ended_also_after_a_restart(kind, tmp_path):
    model, prompt, hits = model_with(kind), prompt_of(125 if kind == "compressed" else 21), []
    for _ in range(2):
        pool = pool_for(model)
        async with pdxfer.TieredCache(
            pool, ratio=4, storage=tmp_path, prefetch_threshold=0
        ) as cache:
            hit, found = await answer_with(cache, model, pool, prompt, 6)
            await cache.flush()
        assert_same_answer(found, generate(model, prompt, 6))
        hits.append(hit)
        prompt = torch.cat([found[0], prompt_of(5)], dim=1)
    assert hits == [0, {"full": 24, "indexer": 24, "compressed": 130}.get(kind, 26)]


async def test_one_block_serves_for_every_state_of_a_request():
    model, prompt, hits = model_with("mamba"), prompt_of(21), []
    pool = pdxfer.KVPool(spec_of(model, block_size=4), {"full": 32, "state": 2})
    async with pdxfer.TieredCache(pool) as cache:
        for _ in range(2):
            ids = {"full": pool.alloc(12, "full"), "state": pool.alloc(1, "state") * 12}
            hit, found = await answer_with(cache, model, pool, prompt, 6, ids)
            assert_same_answer(found, generate(model, prompt, 6))
            hits.append(hit)
            prompt = torch.cat([found[0], prompt_of(5)], dim=1)
    assert hits == [0, 26]


async def test_a_system_prompt_that_is_saved_alone_is_shared_by_a_model_with_states():
    model, system = model_with("delta net"), prompt_of(18)
    pool, prompt = pool_for(model), torch.cat([system, prompt_of(7)], dim=1)
    async with pdxfer.TieredCache(pool) as cache:
        await cache.save(system[0], stored(model, pool, system))
        hit, found = await answer_with(cache, model, pool, prompt, 3)
    assert hit == 18
    assert_same_answer(found, generate(model, prompt, 3))


async def test_a_loaded_state_does_not_pass_for_that_of_one_token_fewer():
    model, prompt = model_with("delta net"), prompt_of(19)
    pool = pool_for(model)
    async with pdxfer.TieredCache(pool) as cache:
        await cache.save(prompt[0], stored(model, pool, prompt))
        ids = pool.alloc(5)
        assert await cache.load(prompt[0], ids) == 19
    with pytest.raises(pdxfer.InvalidBlocks, match=r"after 18 tokens, .* the state after 19"):
        ResumedCache(model, pool, ids, 18)


async def test_a_received_state_that_an_engine_advanced_is_saved_at_its_new_length():
    model, prompt = model_with("delta net"), prompt_of(19)
    async with roles(model) as (prefill, decode), pdxfer.TieredCache(decode.pool) as cache:
        async with request(model, prefill, decode, 17) as (sending, incoming):
            model(prompt[:, :17], **sending.kwargs)
        async with incoming:
            await incoming.done()
            # An engine's kernels would now run two more tokens, in place, and tell pdxfer nothing.
            await cache.save(prompt[0], incoming.block_ids)
        assert [await cache.lookup(prompt[0, :tokens]) for tokens in (17, 19)] == [0, 19]


async def test_a_prompt_with_windows_hits_when_it_is_asked_again():
    model, prompt = model_with("window"), prompt_of(39)
    pool = pool_for(model)
    async with pdxfer.TieredCache(pool) as cache:
        await answer_with(cache, model, pool, prompt, 1)
        hit, found = await answer_with(cache, model, pool, prompt, 4)
    assert hit == 36
    assert_same_answer(found, generate(model, prompt, 4))


async def test_an_earlier_prompts_window_is_not_saved_from_blocks_that_are_used_again():
    model, prompt = model_with("window"), prompt_of(63)
    pool = pool_for(model)
    async with pdxfer.TieredCache(pool, page_size=32) as cache:
        own = stored(model, pool, prompt[:, :62])
        await cache.save(prompt[0, :62], own)
        ids = stored(model, pool, prompt_of(64))
        assert await cache.load(prompt[0], ids) == 62
        await cache.invalidate()
        await cache.save(prompt[0, :62], ids)
        assert await cache.lookup(prompt[0, :40]) == 0


async def test_pages_of_another_rope_scaling_are_misses(tmp_path):
    prompt, hits = prompt_of(33), []
    for factor in (1.0, 2.0, 1.0):
        rope = {"rope_type": "linear", "factor": factor, "rope_theta": 1e4}
        model = small_model("llama", rope_parameters=rope)
        pool = pool_for(model)
        async with pdxfer.TieredCache(pool, storage=tmp_path, prefetch_threshold=0) as cache:
            hits.append((await answer_with(cache, model, pool, prompt, 1))[0])
            await cache.flush()
    assert hits == [0, 0, 32]
