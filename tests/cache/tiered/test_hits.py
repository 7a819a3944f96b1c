"""What must be equal for a page to be a hit, and what may differ."""

import hashlib
from dataclasses import replace

import numpy as np
import pytest
import torch
from cache_support import (
    SPEC,
    A,
    assert_holds,
    blank_pool,
    computed_pool,
    load,
    open_cache,
    prompt,
    restore,
    save,
    small_cache,
    store,
)

from pdxfer import Shard
from pdxfer.cache.tiered.hashing import page_keys


def test_keys_are_sglangs():
    for tokens in ([*range(1, 10)], np.arange(1, 10, dtype=np.int32), torch.arange(1, 10)):
        assert [key.hex() for key in page_keys(tokens, 4)] == [
            "cf97adeedb59e05bfd73a2b4c2a8885708c4f4f70c84c64b27120e72ab733b72",
            "4ebfa8a1f3c341517621838c6e1b9aa350307e3f00b3cbd1a07ef740f54396d6",
        ]


def test_keys_equal_hashlibs_at_every_length():
    tokens = np.random.default_rng(0).integers(1 << 32, size=300, dtype="<u4")
    for size in range(1, 70):
        expected = [b""]
        for page in tokens[: len(tokens) // size * size].reshape(-1, size):
            expected.append(hashlib.sha256(expected[-1] + page.tobytes()).digest())
        assert page_keys(tokens.tolist(), size) == expected[1:]


def test_block_size_and_device_layout_do_not_matter(tmp_path):
    store(tmp_path, A)
    assert restore(tmp_path, A, replace(SPEC, block_size=4, layout="NHD"), page_size=16) == 64


@pytest.mark.parametrize(
    "other",
    [
        {"spec": replace(SPEC, model="org-model")},
        {"spec": replace(SPEC, revision="2")},
        {"spec": replace(SPEC, dtype="float16")},
        {"spec": replace(SPEC, layers=2)},
        {"spec": replace(SPEC, kv_heads=8, head_dim=16)},
        {"spec": replace(SPEC, layout="opaque:x")},
        {"spec": replace(SPEC, tensor_scales={0: {"k": 0.5}})},
        {"spec": replace(SPEC, kv_heads=8), "shard": Shard(0, 2)},
        {"spec": replace(SPEC, layers=6), "shard": Shard(pp_rank=1, pp_size=2)},
        {"page_size": 32},
        {"layout": "page_head"},
        {"weights": "step 2"},
        {"scope": {"adapter": "a", "salt": "b"}},
        {"scope": {"adapter": "ab"}},
        {"scope": {"salt": "b"}},
        {"scope": {}},
    ],
)
def test_a_hit_needs_everything_to_match(other, tmp_path):
    scope = {"adapter": "ab", "salt": ""}
    store(tmp_path, A, scope=scope)
    assert restore(tmp_path, A, scope=scope) == 64
    assert restore(tmp_path, A, **{"scope": scope} | other) == 0


def test_content_hashes_part_prompts_from_their_page_on():
    with small_cache(32) as cache:
        save(cache, A, content={40: b"cat"})
        assert load(cache, A, content={40: "cat", 70: "past the end"}) == 64
        for content in ({40: b"dog"}, {41: b"cat"}, None):
            assert load(cache, A, content=content) == 32


def test_context_parallel_ranks_keep_their_own_slots(tmp_path):
    tokens, ranks = prompt(100), [Shard(dcp_rank=rank, dcp_size=2) for rank in range(2)]
    pool, ids = computed_pool(tokens[1::2], shard=ranks[1])
    with open_cache(pool, tmp_path) as cache:
        assert cache.save(tokens, ids).result() == 96
    assert restore(tmp_path, tokens, shard=ranks[0]) == 0
    pool = blank_pool(shard=ranks[1])
    with open_cache(pool, tmp_path) as cache:
        assert cache.load(tokens, ids, cached_tokens=5).result() == 96
    assert_holds(pool, tokens[1::2], ids, start=2, end=48)
