"""The ways in which people call a model: full hits, batches, beams, drafts, compiled, images."""

import contextlib
import copy
import gc
import pickle
import weakref

import pytest
import torch
from small_models import model_of, shrunk_config, small_model
from transformers_support import (
    KINDS,
    assert_same_answer,
    check_compiled,
    generate,
    left_padded,
    model_with,
    pool_for,
    prompt_of,
    roles,
    stored,
)

import pdxfer
from pdxfer.integrations.transformers import ResumedCache, SendingCache

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_torch_thread")]


def resumed(model, prompt, tokens, **options):
    pool = pool_for(model)
    return ResumedCache(model, pool, stored(model, pool, prompt[:, :tokens]), tokens, **options)


@pytest.mark.parametrize("kind", KINDS)
def test_a_full_hit_gives_the_same_text(kind, caplog):
    model, prompt = model_with(kind), prompt_of(24)
    cache = resumed(model, prompt, 24)
    assert_same_answer(generate(model, prompt, 4, cache), generate(model, prompt, 4))
    # Keys and values can drop their last token, and a state cannot.
    assert ("computes the prompt anew" in caplog.text) == (
        kind not in ("full", "window", "indexer")
    )


def test_a_prompt_that_is_shorter_than_the_cache_is_refused():
    model, prompt = model_with("full"), prompt_of(24)
    with pytest.raises(pdxfer.InvalidArgument, match=r"holds \[24\] tokens, .* only \[20\]"):
        generate(model, prompt[:, :20], 4, resumed(model, prompt, 24))
    with pytest.raises(pdxfer.InvalidArgument, match="no token to compute after the cache's 24"):
        model(prompt[:, 24:], **resumed(model, prompt, 24).kwargs)


@pytest.mark.parametrize("kind", KINDS)
async def test_a_left_padded_batch_is_sent_and_resumed_row_by_row(kind):
    model, prompts = model_with(kind), [prompt_of(9), prompt_of(26), prompt_of(17)]
    ids, mask = left_padded(prompts)
    async with roles(model) as (prefill, decode), contextlib.AsyncExitStack() as stack:
        blocks, outgoing, incoming = [], [], []
        for row, tokens in enumerate(mask.sum(1).tolist()):
            blocks.append(prefill.pool.alloc(2))
            incoming.append(decode.expect(f"r{row}", decode.pool.alloc(6), tokens))
            outgoing.append(prefill.send(f"r{row}", blocks[row], tokens, to=decode.address))
        async with contextlib.AsyncExitStack() as sending:
            for one in outgoing:
                await sending.enter_async_context(one)
            cache = SendingCache(model, prefill.pool, blocks, outgoing)
            started, _ = generate(model, ids, 1, cache, attention_mask=mask)
        for one in incoming:
            await stack.enter_async_context(one)
        cache = await ResumedCache.receive(model, decode.pool, incoming)
    mask = torch.nn.functional.pad(mask, (0, 1), value=1)
    answers, logits = generate(model, started, 3, cache, attention_mask=mask)
    for row, prompt in enumerate(prompts):
        alone, alone_logits = generate(model, prompt, 4)
        found = answers[row, -4:], logits[row :: len(prompts)]
        assert_same_answer(found, (alone[0, -4:], alone_logits[1:]))


@pytest.mark.parametrize("kind", ["full", "window", "indexer", "delta net"])
@pytest.mark.parametrize("hits", [(8, 20), (0, 12), (11, 25), (12, 26)])
def test_the_rows_of_a_batch_may_have_any_hits(kind, hits):
    model, prompts = model_with(kind), [prompt_of(12), prompt_of(26)]
    pool, (ids, mask) = pool_for(model), left_padded(prompts)
    blocks = [
        stored(model, pool, prompt[:, :hit]) if hit else pool.alloc(8)
        for prompt, hit in zip(prompts, hits, strict=True)
    ]
    cache = ResumedCache(model, pool, blocks, hits)
    answers, logits = generate(model, ids, 3, cache, attention_mask=mask)
    for row, prompt in enumerate(prompts):
        alone, alone_logits = generate(model, prompt, 3)
        assert_same_answer((answers[row, -3:], logits[row::2]), (alone[0, -3:], alone_logits))


def test_a_batch_that_is_padded_on_the_right_is_refused():
    model, (ids, mask) = model_with("full"), left_padded([prompt_of(3), prompt_of(5)])
    cache = ResumedCache(model, pool_for(model), [[0, 1], [2, 3]], [0, 0], store=True)
    with pytest.raises(pdxfer.InvalidArgument, match="Pad on the left"):
        model(ids.flip(1), attention_mask=mask.flip(1), **cache.kwargs)


@pytest.mark.parametrize("kind", ["full", "window", "delta net"])
@pytest.mark.parametrize("options", [{"num_beams": 2}, {"prompt_lookup_num_tokens": 3}])
def test_beams_and_drafts_give_the_same_tokens(kind, options):
    model, prompt = model_with(kind), prompt_of(10).repeat(1, 2)
    answer, _ = generate(model, prompt, 6, resumed(model, prompt, 16), **options)
    assert answer.tolist() == generate(model, prompt, 6, **options)[0].tolist()


@pytest.mark.parametrize("kind", ["full", "window", "delta net"])
def test_tokens_of_a_wrong_draft_are_not_left_in_the_blocks(kind):
    model, prompt = model_with(kind), prompt_of(3).repeat(1, 6)
    pool, ids = pool_for(model), list(range(16))
    storing = ResumedCache(model, pool, ids, 0, store=True)
    turn, _ = generate(model, prompt, 8, storing, prompt_lookup_num_tokens=3)
    cache = ResumedCache(model, pool, ids, turn.shape[1] - 1)
    assert_same_answer(generate(model, turn, 3, cache), generate(model, turn, 3))


@pytest.mark.parametrize("tokens", [12, 20])
def test_blocks_are_written_when_phi3_starts_again_with_its_long_rope(tokens):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    config = shrunk_config("phi3", rope_parameters=rope, original_max_position_embeddings=16)
    model, prompt = model_of(config), prompt_of(tokens)
    expected, logits = generate(model, prompt, 12)
    pool, ids = pool_for(model), range(8)
    turn, _ = generate(model, prompt, 8, ResumedCache(model, pool, ids, 0, store=True))
    found = generate(model, turn, 4, ResumedCache(model, pool, ids, tokens + 7))
    assert_same_answer(found, (expected, logits[8:]))


def test_a_compiled_model_stores_and_resumes():
    check_compiled("llama", "the model")


@pytest.mark.parametrize("kind", ["window", "linear"])
def test_a_copy_has_the_values_and_neither_the_pool_nor_the_blocks(kind):
    model, prompt = model_with(kind), prompt_of(21)
    pool = pool_for(model)
    cache = ResumedCache(model, pool, stored(model, pool, prompt[:, :20]), 20, store=True)
    twin, before = copy.deepcopy(cache), copy.deepcopy(dict(pool.layer(0)))
    assert_same_answer(generate(model, prompt, 4, twin), generate(model, prompt, 4))
    torch.testing.assert_close(dict(pool.layer(0)), before, equal_nan=True)
    assert cache.get_seq_length() == 20
    gone = weakref.ref(pool)
    del pool, cache
    gc.collect()
    assert gone() is None


def test_a_cache_can_be_pickled_without_its_pool():
    model, prompt = small_model("llama"), prompt_of(9)
    written = pickle.dumps(resumed(model, prompt, 8, store=True))
    assert len(written) < 20_000  # the pool has 196,608 bytes
    assert_same_answer(
        generate(model, prompt, 3, pickle.loads(written)), generate(model, prompt, 3)
    )


@pytest.fixture(params=["qwen2_5_vl", "qwen3_vl"])
def with_image(request):
    """A model, a prompt with an image of 4 by 6 tokens, and the image's inputs."""
    config = shrunk_config(request.param, num_hidden_layers=2)
    config.image_token_id, config.video_token_id, config.vision_start_token_id = 1, 0, 2
    vision, text = config.vision_config, prompt_of(10)
    prompt = torch.cat([text[:, :3], torch.tensor([[2] + [1] * 24]), text[:, 3:]], dim=1)
    model = model_of(config)
    pixels = torch.randn(96, 3 * vision.temporal_patch_size * vision.patch_size**2)
    return model, prompt, {"pixel_values": pixels, "image_grid_thw": torch.tensor([[1, 8, 12]])}


def with_types(image, prompt):
    return image | {"mm_token_type_ids": (prompt == 1).int()}


async def test_a_transfer_carries_the_positions_that_follow_an_image(with_image):
    model, prompt, image = with_image
    expected, expected_logits = generate(model, prompt, 5, **with_types(image, prompt))
    assert model.base_model.rope_deltas.item() == 6 - 24
    async with roles(model) as (prefill, decode), decode.expect("r", range(7), 35) as incoming:
        async with prefill.send("r", range(3), 35, to=decode.address) as out:
            cache = SendingCache(model, prefill.pool, range(3), out)
            started, _ = generate(model, prompt, 1, cache, **with_types(image, prompt))
        generate(model, prompt_of(5), 1)  # The model now has another prompt's positions.
        cache = await ResumedCache.receive(model, decode.pool, incoming)
    assert_same_answer(generate(model, started, 4, cache), (expected, expected_logits[1:]))


@pytest.mark.parametrize("hit", [3, 32, 35])
def test_a_hit_may_end_before_or_after_an_image(with_image, hit):
    model, prompt, image = with_image
    inputs, pool, ids = with_types(image, prompt), pool_for(model), range(10)
    generate(model, prompt, 1, ResumedCache(model, pool, ids, 0, store=True), **inputs)
    found = generate(model, prompt, 4, ResumedCache(model, pool, ids, hit), **inputs)
    assert_same_answer(found, generate(model, prompt, 4, **inputs))
