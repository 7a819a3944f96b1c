"""TieredCache's calls: what they copy, evict and refuse."""

import asyncio
import gc
import os
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from cache_support import (
    LAYOUTS,
    SPEC,
    SPECS,
    A,
    B,
    C,
    assert_holds,
    blank_pool,
    compute,
    computed_pool,
    eventually,
    flags_at,
    load,
    open_cache,
    prompt,
    restore,
    save,
    small_cache,
    store,
    token_views,
)

import pdxfer
from pdxfer import KVPool, Shard, TieredCache
from pdxfer.cache.memory.copier import Copier
from pdxfer.cache.tiered.hashing import page_keys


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


def test_each_table_may_have_its_own_blocks():
    pool = blank_pool(SPECS["uneven"])
    compute(pool, A, [0, 1, 2, 3])
    with open_cache(pool) as cache:
        cache.save(A, [0, 1, 2, 3]).result()
        assert cache.load(A, {"full": [4, 5, 6, 7], "other": [8, 9, 10, 11]}).result() == 64
    for layer, _, view in token_views(pool):
        assert torch.equal(view[8:12] if layer == 1 else view[4:8], view[:4])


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
        assert (type(loading), type(loading.hit())) == (pdxfer.Load, pdxfer.Pending)
        assert await loading.hit() == 64
        layer_gate.release()
        assert await loading.layer(0) == 64
        first, wanted = (p.layer(0)["v"][28:].view(torch.uint8) for p in (pool, expected))
        assert torch.equal(first, wanted)
        assert not loading.layer(1).finished
        with pytest.raises(pdxfer.InvalidState, match="neither true nor false"):
            bool(loading.done())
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


@pytest.mark.parametrize("shared", [False, True])
def test_closing_frees_both_pools_without_the_garbage_collector(shared, tmp_path, request):
    store(tmp_path, B)
    gc.disable()
    request.addfinalizer(gc.enable)
    name = str(tmp_path / "kv") if shared else None
    with small_cache(6, tmp_path, shared=name) as cache:
        pool, address = weakref.ref(cache._pool), cache._host.memory.data_ptr()
        assert (save(cache, A), load(cache, B)) == (64, 64)
        cache.start_load(A, range(4)).cancel()
        unfinished = cache.prefetch(C)
    assert unfinished.finished
    assert pool() is None
    assert "dc" not in flags_at(address)
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


def test_a_call_that_a_close_overtakes_says_so():
    class Closing(dict):
        def items(self):
            cache.close().result()
            return ()

    for call in ("lookup", "prefetch"):
        cache = small_cache(8)
        with pytest.raises(pdxfer.InvalidState, match="closed"):
            getattr(cache, call)(A, content=Closing({0: b"image"}))


def test_a_short_time_out_does_not_apply_to_the_caches_own_threads():
    tokens = np.arange(1 << 14)
    pool = KVPool(pdxfer.KVSpec("m", 1, 1, 1, block_size=1), len(tokens))
    with open_cache(pool, timeout=0) as cache:
        assert cache.save(tokens, tokens).result() == len(tokens)
        keys, index = b"".join(page_keys(tokens, 1)), cache._controller.sections[0].index
        with ThreadPoolExecutor(4) as threads:
            assert set(threads.map(lambda _: len(index.match(keys)), range(400))) == {len(tokens)}


def test_a_forked_child_can_neither_use_nor_close_the_cache(monkeypatch):
    with small_cache(8) as cache, monkeypatch.context() as forked:
        forked.setattr(os, "getpid", os.getppid)
        for call in (lambda: cache.lookup(A), cache.flush, cache.invalidate, cache.close):
            with pytest.raises(pdxfer.InvalidState, match="process that made it"):
                call()


def test_what_cannot_be_served_exactly_is_refused_by_name():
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
        lambda cache: cache.load(A, [0], prefetch_policy="later"),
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
