import asyncio
import hashlib
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from cache_support import (
    LAYOUTS,
    SPEC,
    SPECS,
    GatedStorage,
    assert_holds,
    blank_pool,
    compute,
    computed_pool,
    eventually,
    open_cache,
    page_files,
    prompt,
    restore,
    scattered,
    store,
    token_views,
)

import pdxfer
from pdxfer import KVPool, LayerSpec, Shard, TieredCache
from pdxfer.cache.copier import Copier
from pdxfer.cache.tiered.hashing import page_keys

A, B, C = (prompt(64, seed) for seed in range(3))


@pytest.fixture
def gated(tmp_path):
    storage = GatedStorage(tmp_path)
    yield storage
    storage.resume()


def save(cache, tokens, **scope):
    ids = scattered(cache._pool, len(tokens), seed=1)
    compute(cache._pool, tokens, ids)
    return cache.save(tokens, ids, **scope).result()


def load(cache, tokens, **options):
    """Into a wiped pool, with every byte checked."""
    for *_, view in token_views(cache._pool):
        view.fill_(0xEE)
    ids = scattered(cache._pool, len(tokens))
    hit = cache.load(tokens, ids, **options).result()
    assert_holds(cache._pool, tokens, ids, options.get("cached_tokens", 0), hit)
    return hit


def small_cache(pages, storage=None, **options):
    return open_cache(blank_pool(), storage, ratio=pages / 32, **options)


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


async def test_save_flush_lookup_load(tmp_path):
    tokens, threads = prompt(300), set(threading.enumerate())
    pool, ids = computed_pool(tokens)
    async with TieredCache(pool, host_bytes="8MiB", storage=f"file://{tmp_path}") as cache:
        assert await cache.save(tokens, ids, adapter=None, salt=None) == 288
        assert await cache.flush()
    pool = blank_pool()
    async with TieredCache(pool, host_bytes="8MiB", storage=f"file://{tmp_path}") as cache:
        assert await asyncio.create_task(cache.lookup(tokens)) == 288
        assert await cache.load(tokens, ids) == 288
        assert_holds(pool, tokens, ids, end=288)
        assert await cache.load(tokens[:100] + prompt(60, seed=9), ids) == 96
        stats = cache.stats()
    assert [stats[f"{n}_tokens"] for n in ("storage_hit", "host_hit", "missed")] == [288, 96, 64]
    eventually(lambda: set(threading.enumerate()) <= threads)
    with pytest.raises(pdxfer.InvalidState):
        cache.lookup(tokens)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_every_kind_of_cache_survives_storage(spec, layout, tmp_path):
    options = {"shard": Shard(1, 2, 1, 2), "layout": layout, "page_size": 32, "batch_pages": 2}
    assert store(tmp_path, prompt(170), spec, **options)
    assert restore(tmp_path, prompt(200), spec, **options) == 160


def test_block_size_and_device_layout_do_not_matter(tmp_path):
    store(tmp_path, A)
    assert restore(tmp_path, A, replace(SPEC, block_size=4, layout="NHD"), page_size=16) == 64


def test_each_table_may_have_its_own_blocks():
    pool = blank_pool(SPECS["uneven"])
    compute(pool, A, [0, 1, 2, 3])
    with open_cache(pool) as cache:
        cache.save(A, [0, 1, 2, 3]).result()
        assert cache.load(A, {"full": [4, 5, 6, 7], "other": [8, 9, 10, 11]}).result() == 64
    for layer, _, view in token_views(pool):
        assert torch.equal(view[8:12] if layer == 1 else view[4:8], view[:4])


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


def test_eviction_takes_the_leaves_of_the_least_recently_used():
    with small_cache(8) as cache:
        save(cache, A)
        save(cache, B)
        load(cache, A)
        save(cache, C[:48])
        assert [load(cache, tokens) for tokens in (A, B, C)] == [64, 16, 48]
        assert save(cache, prompt(400, seed=5)) == 128
        assert cache.stats()["held_pages"] == 0


@pytest.mark.parametrize("cached", [0, 21, 32, 64, 90])
def test_cached_tokens_are_not_written(cached):
    with small_cache(8) as cache:
        save(cache, A)
        assert load(cache, A, cached_tokens=cached) == 64


def test_a_load_stops_at_the_blocks_that_it_has():
    with small_cache(8) as cache:
        save(cache, A)
        assert cache.load(A, [4, 2]).result() == 32


@pytest.fixture
def layer_gate(monkeypatch):
    """Lets one copy to the device through for each release."""
    gate, run = threading.Semaphore(0), Copier.run

    def gated_run(*arguments):
        assert gate.acquire(timeout=60)
        run(*arguments)

    monkeypatch.setattr(Copier, "run", gated_run)
    return gate


async def test_layers_land_one_by_one_from_pages_that_are_held(layer_gate):
    async with small_cache(4) as cache:
        save(cache, A)
        pool, expected = cache._pool, blank_pool()
        compute(expected, A, [28, 29, 30, 31])
        loading = cache.start_load(A, [28, 29, 30, 31])
        assert await loading.hit() == 64
        layer_gate.release()
        assert await loading.layer(0) == 64
        first, wanted = (p.layer(0)["v"][28:].view(torch.uint8) for p in (pool, expected))
        assert torch.equal(first, wanted)
        assert not loading.layer(1).done()
        assert await cache.save(B, [0, 1, 2, 3]) == 0
        with pytest.raises(pdxfer.BlocksInUse):
            await cache.load(A, [31])
        layer_gate.release(2)
        assert await loading.done() == 64
        assert pool.free_blocks == 32


async def test_nothing_is_written_after_a_cancellation(layer_gate):
    async with small_cache(4) as cache:
        save(cache, A)
        loading = cache.start_load(A, [0, 1, 2, 3])
        layer_gate.release()
        await loading.layer(0)
        task = asyncio.create_task(loading.done())
        threading.Timer(0.1, layer_gate.release, [2]).start()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert cache._pool.free_blocks == 32
        for *_, view in token_views(cache._pool):
            view.fill_(0xEE)
        with pytest.raises(pdxfer.Aborted):
            await loading.layer(2)
        eventually(lambda: cache.stats()["held_pages"] == 0)
        assert_holds(cache._pool, A, [0, 1, 2, 3], end=0)


def test_write_through_goes_in_batches_and_skips_what_is_there(gated, tmp_path):
    with small_cache(8, gated, batch_pages=3) as cache:
        save(cache, A)
        assert cache.flush().result()
        assert gated.calls["put"] == [3, 1]
        inodes = {path: path.stat().st_ino for path in page_files(tmp_path)}
        save(cache, prompt(80))
        assert cache.flush().result()
    assert len(page_files(tmp_path)) == 5
    assert all(path.stat().st_ino == inode for path, inode in inodes.items())


@pytest.mark.parametrize("second_use", [save, load])
def test_selective_writes_at_the_second_use(second_use, tmp_path):
    with small_cache(8, tmp_path, write_policy="write_through_selective") as cache:
        save(cache, A)
        cache.lookup(A).result()
        cache.flush().result()
        assert not page_files(tmp_path)
        second_use(cache, A[:32] + B[:16])
    assert restore(tmp_path, A) == 32
    assert len(page_files(tmp_path)) == 2


def test_write_back_writes_at_eviction(tmp_path):
    with small_cache(6, tmp_path, write_policy="write_back") as cache:
        save(cache, A)
        cache.flush().result()
        assert not page_files(tmp_path)
        assert save(cache, B) == 64
        assert len(page_files(tmp_path)) == 2
        assert [load(cache, tokens) for tokens in (A, B, A)] == [64, 64, 64]


def test_write_back_reports_what_it_evicts_while_storage_is_out_of_use(gated):
    gated.clear = lambda form: 1 / 0
    with small_cache(6, gated, write_policy="write_back") as cache:
        with pytest.raises(pdxfer.StorageError):
            cache.invalidate().result()
        assert (save(cache, A), save(cache, B)) == (64, 64)
        assert (cache.flush().result(), cache.stats()["lost_pages"]) == (False, 2)


def test_a_cancelled_save_evicts_nothing_unwritten(gated):
    with small_cache(8, gated, write_policy="write_back") as cache:
        save(cache, A)
        save(cache, B)
        gated.pause("put")
        saving = cache.save(C, [0, 1, 2, 3])
        eventually(lambda: gated.calls["put"])
        saving.cancel()
        cache.save([], []).result()  # saves keep their order
        gated.resume()
        assert cache.flush().result()
        assert (load(cache, B), load(cache, A)) == (64, 64)


def test_a_full_host_pool_waits_for_its_backups(gated, tmp_path):
    with small_cache(4, gated) as cache:
        gated.pause("put")
        save(cache, A)
        threading.Timer(0.1, gated.resume).start()
        assert save(cache, B) == 64
    assert [restore(tmp_path, tokens) for tokens in (A, B)] == [64, 64]


def test_short_stored_prefixes_are_not_worth_a_prefetch(tmp_path):
    store(tmp_path, prompt(256))
    with TieredCache(blank_pool(), storage=tmp_path) as cache:
        short = prompt(240) + B
        assert (cache.lookup(short).result(), load(cache, short)) == (0, 0)
        assert (cache.lookup(prompt(300)).result(), load(cache, prompt(300))) == (256, 256)


def test_prefetch_policies(gated, tmp_path):
    store(tmp_path, A)
    with small_cache(8, gated, prefetch_timeout=(0.05, 0.0)) as cache:
        save(cache, A[:16])
        gated.pause("get")
        prefetch = cache.prefetch(A)
        eventually(lambda: gated.calls["get"])
        assert load(cache, A, policy="best_effort") == 16
        assert load(cache, A, policy="timeout") == 16
        threading.Timer(0.1, gated.resume).start()
        assert load(cache, A, policy="wait_complete") == 64
        assert prefetch.result() == 64
        assert gated.calls["get"] == [3]
        assert cache.stats()["storage_hit_tokens"] == 48


def test_a_cancelled_prefetch_keeps_its_pages_until_the_read_ends(gated, tmp_path):
    store(tmp_path, A)
    with small_cache(4, gated, batch_pages=2) as cache:
        gated.pause("get")
        prefetch = cache.prefetch(A)
        eventually(lambda: gated.calls["get"])
        prefetch.cancel()
        with pytest.raises(pdxfer.Aborted):
            prefetch.result()
        assert save(cache, B) == 32
        gated.resume()
        eventually(lambda: cache.stats()["held_pages"] == 0)
        assert gated.calls["get"] == [2]
        assert load(cache, B) == 32


def test_stuck_storage_holds_up_no_request(gated, tmp_path, caplog):
    store(tmp_path, C)
    cache = small_cache(16, gated, timeout=0.3)
    gated.pause("count", "put", "get")
    for seed in range(10, 20):
        assert save(cache, prompt(64, seed)) == 64
    assert (cache.lookup(C).result(), load(cache, C), load(cache, prompt(64, 19))) == (0, 0, 64)
    with pytest.raises(pdxfer.Timeout):
        cache.flush().result()
    gated.resume()
    assert not cache.flush(timeout=30).result()
    eventually(lambda: load(cache, C) == 64)
    gated.pause("put")
    save(cache, A)
    cache.close().result()
    assert "Storage is stuck" in caplog.text
    gated.resume()
    eventually(lambda: restore(tmp_path, A) == 64)
    gated.close()


def test_a_back_end_that_raises_gives_misses(gated, tmp_path, caplog):
    store(tmp_path, A)
    gated.get = lambda *_: 1 / 0
    with small_cache(8, gated) as cache:
        assert load(cache, A) == 0
        assert "division by zero" in caplog.text
        assert cache.stats()["storage_errors"] == 1
        del gated.get
        eventually(lambda: load(cache, A) == 64)


def test_invalidate_removes_what_was_saved_or_still_being_written(gated, tmp_path):
    other = replace(SPEC, model="other")
    store(tmp_path, A, other)
    with small_cache(16, gated) as cache:
        save(cache, A)
        cache.flush().result()
        gated.pause("put")
        save(cache, B)
        eventually(lambda: len(gated.calls["put"]) == 2)
        threading.Timer(0.1, gated.resume).start()
        cache.invalidate().result()
        assert (load(cache, A), load(cache, B)) == (0, 0)
        save(cache, C)
    assert [restore(tmp_path, tokens) for tokens in (A, B, C)] == [0, 0, 64]
    assert restore(tmp_path, A, other) == 64


def test_a_read_in_flight_does_not_outlive_an_invalidation(gated, tmp_path):
    store(tmp_path, A)
    read, done, get = threading.Event(), threading.Event(), gated.get

    def slow_get(*arguments):
        whole = get(*arguments)
        read.set()
        return done.wait(60) and whole

    gated.get = slow_get
    with small_cache(8, gated) as cache:
        prefetch = cache.prefetch(A)
        assert read.wait(60)
        cache.invalidate().result()
        done.set()
        assert (prefetch.result(), load(cache, A)) == (0, 0)


def test_storage_stays_out_of_use_after_a_failed_invalidation(gated, tmp_path):
    store(tmp_path, A)
    gated.clear = lambda form: 1 / 0
    with small_cache(8, gated) as cache:
        with pytest.raises(pdxfer.StorageError):
            cache.invalidate().result()
        assert load(cache, A) == 0
        del gated.clear
        cache.invalidate("step 2").result()
        save(cache, B)
    assert (restore(tmp_path, A), restore(tmp_path, B, weights="step 2")) == (0, 64)


def test_named_weights_keep_each_others_pages(tmp_path):
    with small_cache(8, tmp_path) as cache:
        save(cache, A)
        cache.flush().result()
        cache.invalidate("step 2").result()
        assert load(cache, A) == 0
        save(cache, B)
    assert (restore(tmp_path, A), restore(tmp_path, B)) == (64, 0)
    assert restore(tmp_path, B, weights="step 2") == 64


@pytest.mark.parametrize("policy", ["write_through", "write_through_selective", "write_back"])
def test_many_threads_on_a_small_pool_get_right_bytes(policy, tmp_path):
    pool, until = blank_pool(), time.monotonic() + 1

    def converse(me):
        ids, random, hits = list(range(me * 8, me * 8 + 8)), np.random.default_rng(me), 0
        reference = blank_pool()
        while time.monotonic() < until or not hits or not cache.stats()["evicted_pages"]:
            tokens = prompt(32, random.integers(2)) + prompt(
                random.integers(96), random.integers(4)
            )
            compute(reference, tokens, ids)
            hit = cache.load(tokens, ids).result()
            for (*_, got), (*_, wanted) in zip(
                token_views(pool), token_views(reference), strict=True
            ):
                assert torch.equal(got[ids[: hit // 16]], wanted[ids[: hit // 16]])
            compute(pool, tokens, ids)
            cache.save(tokens, ids).result()
            hits += hit

    with open_cache(pool, tmp_path, ratio=0.5, write_policy=policy, batch_pages=3) as cache:
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(converse, range(4)))
        assert cache.flush().result()
        eventually(lambda: cache.stats()["held_pages"] == 0)
        stats = cache.stats()
        assert stats["free_pages"] + stats["cached_pages"] == 16


def test_a_forked_child_can_neither_use_nor_close_the_cache(monkeypatch):
    with small_cache(8) as cache, monkeypatch.context() as forked:
        forked.setattr(os, "getpid", os.getppid)
        for call in (lambda: cache.lookup(A), cache.flush, cache.invalidate, cache.close):
            with pytest.raises(pdxfer.InvalidState, match="process that made it"):
                call()


def test_what_cannot_be_served_exactly_is_refused_by_name():
    with pytest.raises(pdxfer.Unsupported, match="Layer 1 has a sliding window"):
        TieredCache(KVPool(replace(SPEC, layer_specs={1: LayerSpec(window=32)}), 4))
    with pytest.raises(pdxfer.Unsupported, match="page_head"):
        TieredCache(KVPool(SPEC, 4), tp_lcm_size=2)
    with open_cache(KVPool(SPECS["opaque"], 4)) as cache, pytest.raises(pdxfer.Unsupported):
        cache.load(A, range(4), cached_tokens=5)


@pytest.mark.parametrize(
    "call",
    [
        lambda cache: cache.save(A, [0, 1, 2]),
        lambda cache: cache.save(A, [0, 1, 2, 32]),
        lambda cache: cache.load(A, [0, 1, 1, 2]),
        lambda cache: cache.load(A, [0], policy="later"),
        lambda cache: cache.load(A, [0], cached_tokens=-1),
        lambda cache: cache.start_load(A, [0]).layer(3),
        lambda cache: cache.lookup([-1]),
        lambda cache: cache.lookup(np.array([1 << 32])),
        lambda cache: cache.lookup([1.5]),
        lambda cache: cache.lookup("text"),
        lambda cache: cache.lookup([A]),
        lambda cache: cache.lookup(A, adapter=7),
        lambda cache: cache.lookup(A, content=[b"x"]),
        lambda cache: cache.lookup(A, content={3: None}),
        lambda cache: cache.lookup(A, timeout=-1),
        lambda cache: TieredCache(cache._pool, write_policy="never"),
        lambda cache: TieredCache(cache._pool, storage="s3://bucket"),
        lambda cache: TieredCache(cache._pool, storage="file://mnt/kv"),
        lambda cache: TieredCache(cache._pool, storage="file:///kv?max_byte=1"),
        lambda cache: TieredCache(cache._pool, shared="a b"),
        lambda cache: TieredCache(SPEC),
    ],
)
def test_bad_calls_leave_the_cache_usable(call):
    with small_cache(8) as cache:
        with pytest.raises(pdxfer.InvalidArgument):
            call(cache)
        assert save(cache, A) == 64
