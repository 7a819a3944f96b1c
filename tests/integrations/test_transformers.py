import asyncio
import concurrent.futures
import dataclasses

import pytest
import torch
from small_models import MODELS, WINDOW, small_model
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers_support import (
    BLOCKS,
    KINDS,
    check_resumes,
    generate,
    model_with,
    prompt_of,
    request,
    roles,
    scattered,
)

import pdxfer
from pdxfer.integrations.transformers import ResumedCache, SendingCache, spec_of

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_torch_thread")]


@pytest.mark.parametrize("name", MODELS)
async def test_a_family_resumes_exactly_across_block_size_and_layout(name):
    await check_resumes(small_model(name), prompt_of(37))


@pytest.mark.parametrize("kind", KINDS)
async def test_each_kind_of_layer_resumes_exactly(kind):
    await check_resumes(model_with(kind), prompt_of(37))


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
async def test_a_trained_model_resumes_exactly_across_block_size_and_layout(name):
    model = AutoModelForCausalLM.from_pretrained(name)
    assert spec_of(model) == pdxfer.KVSpec.from_pretrained(name)
    text = "The river rises in the hills, runs through three towns and a forest, and then it"
    await check_resumes(model, torch.tensor([AutoTokenizer.from_pretrained(name).encode(text)]))


@pytest.mark.parametrize("options", [{"lane": "put"}, {"lane": "packed"}, {"transport": "tcp"}])
async def test_on_the_other_lanes_in_bfloat16(options):
    await check_resumes(small_model("gemma2").bfloat16(), prompt_of(37), **options)


@pytest.mark.parametrize("tokens", [1, WINDOW - 1, WINDOW, WINDOW + 1, 100])
async def test_sliding_layers_send_only_their_window(tokens):
    incoming = await check_resumes(small_model("mistral"), prompt_of(tokens))
    token_bytes = 3 * 2 * 2 * 8 * 4  # layers, K and V, heads, width, float32
    assert incoming.stats.bytes == min(tokens, WINDOW) * token_bytes


async def test_a_layer_lands_before_the_next_is_computed():
    model, seen = small_model("llama"), []

    def before_the_last_layer(*_):
        # This blocks the event loop, as any forward pass does.
        with concurrent.futures.ThreadPoolExecutor() as thread:
            thread.submit(asyncio.run, asyncio.wait_for(incoming.layer(1), 20)).result()
        for layer in (1, 2):
            seen.append(bool(decode.pool.layer(layer)["k"][incoming.block_ids].isfinite().all()))

    model.model.layers[2].register_forward_pre_hook(before_the_last_layer)
    async with (
        roles(model) as (prefill, decode),
        request(model, prefill, decode, 20) as (cache, incoming),
    ):
        model(prompt_of(20), **cache.kwargs)
    assert seen == [True, False]


@pytest.mark.parametrize("name", ["llama", "gemma2", "deepseek_v3"])
async def test_chunks_after_a_prefix_that_each_side_has_some_of(name):
    model, prompt = small_model(name), prompt_of(50)
    expected, expected_logits = generate(model, prompt, 8)
    async with roles(model) as (prefill, decode):
        for pool, tokens in ((prefill.pool, 21), (decode.pool, 7)):
            earlier = ResumedCache(model, pool, scattered(pool, 50), 0, store=True)
            model(prompt[:, :tokens], **earlier.kwargs)
        async with request(model, prefill, decode, 50, 21, 7) as (cache, incoming):
            for chunk in prompt[:, 21:].split(11, dim=1):
                model(chunk, **cache.kwargs)
        resumed = await ResumedCache.receive(model, decode.pool, incoming)
    answer, logits = generate(model, expected[:, :51], 7, resumed)
    assert answer.tolist() == expected.tolist()
    # Chunks add up their products in another order.
    torch.testing.assert_close(logits, expected_logits[1:], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", ["gemma2", "deepseek_v3"])
def test_stored_tokens_can_be_resumed_in_the_next_turn(name):
    model, prompt = small_model(name), prompt_of(9)
    _, expected_logits = generate(model, prompt, 30)
    pool = pdxfer.KVPool(spec_of(model, block_size=4), BLOCKS)
    ids = scattered(pool, 40)
    first_turn, _ = generate(model, prompt, 20, ResumedCache(model, pool, ids, 0, store=True))
    _, logits = generate(model, first_turn, 10, ResumedCache(model, pool, ids, 28))
    assert torch.equal(logits, expected_logits[20:])


@pytest.mark.parametrize(
    ("name", "changes", "why"),
    [
        ("rwkv", {}, r"\(rwkv\) has recurrent layers"),
        ("openai-gpt", {}, r"\(openai-gpt\) cannot be resumed exactly"),
    ],
)
def test_a_family_that_cannot_be_resumed_is_refused_by_name(name, changes, why):
    with pytest.raises(pdxfer.Unsupported, match=why):
        spec_of(small_model(name, **changes))


def test_a_model_that_caches_what_its_config_does_not_say_is_refused():
    model = small_model("llama")
    model.config.num_key_value_heads = 1
    cache = ResumedCache(model, pdxfer.KVPool(spec_of(model), 1), [0], 0, store=True)
    with pytest.raises(pdxfer.Unsupported, match=r"\(llama\) .* layer 0 caches .*\(2, 16.*\(1, 16"):
        model(prompt_of(4), **cache.kwargs)


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"dtype": "float16"}, "dtype float16, .* needs float32"),
        ({"layers": 2}, r"range\(0, 2\), .* needs range\(0, 3\)"),
        ({"scales": True}, "k_scale"),
        ({"layer_specs": {1: pdxfer.LayerSpec(window=8)}}, "window 8, .* needs all tokens"),
    ],
)
def test_a_pool_of_another_model_is_refused(changes, why):
    model = small_model("llama")
    pool = pdxfer.KVPool(dataclasses.replace(spec_of(model), **changes), 1)
    with pytest.raises(pdxfer.SpecMismatch, match=why):
        ResumedCache(model, pool, [0], 4)


@pytest.mark.parametrize(("ids", "why"), [([0], "need 2 blocks"), ([1, 1], "1"), ([0, -1], "-1")])
def test_bad_blocks_are_refused(ids, why):
    model = small_model("llama")
    with pytest.raises(pdxfer.InvalidBlocks, match=why):
        ResumedCache(model, pdxfer.KVPool(spec_of(model), 4), ids, 20)


@pytest.mark.parametrize(
    ("ids", "why"),
    [
        (prompt_of(21), "tokens 0 to 21, and the request has 20"),
        (prompt_of(20).repeat(2, 1), "one sequence, and the model ran on 2"),
        (prompt_of(19), "19 of 20 tokens"),
    ],
)
async def test_a_forward_pass_that_is_not_the_requests_fails_it_on_both_sides(ids, why):
    model = small_model("llama")
    async with roles(model) as (prefill, decode):
        await prefill.connect(decode.address)
        with pytest.raises(pdxfer.InvalidArgument, match=why):
            async with request(model, prefill, decode, 20) as (cache, incoming):
                model(ids, **cache.kwargs)
        with pytest.raises(pdxfer.Aborted, match=why):
            await ResumedCache.receive(model, decode.pool, incoming)


async def test_a_rejected_request_stops_its_forward_pass():
    model = small_model("llama")
    async with roles(model) as (prefill, decode):
        out = prefill.send("r", [0, 1], 20, to=decode.address)
        (await decode.offer(30)).reject("too busy")
        while not out.error:
            await asyncio.sleep(0.01)
        with pytest.raises(pdxfer.Rejected, match="too busy"):
            model(prompt_of(20), **SendingCache(model, prefill.pool, [0, 1], out).kwargs)
