"""The cache on windows, states and compressed rows."""

import random
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import reference
import torch.distributed as dist
from cache_support import LAYOUTS, child, eventually, prompt, say
from folder_support import data_bytes
from hybrid_cache import (
    EVERY_KIND,
    RECURRENT,
    STATE,
    TOKENS,
    WINDOWED,
    check_round_trip,
    hybrid_cache,
    load_from,
    save_at,
    shuffled_ids,
)
from test_cache_group import join

import pdxfer
from pdxfer import KVPool, KVSpec, LayerSpec, Shard, TableSpec, TieredCache
from pdxfer.cache.pool import memory_of

pytestmark = pytest.mark.slow


def random_spec(draw):
    block = draw.choice([2, 4, 8])
    tables = {
        "plain": TableSpec("full", draw.choice([2, 4, 8])),
        "compressed": TableSpec("compressed", 8, ratio=draw.choice([2, 4])),
        "short": TableSpec("window", draw.choice([2, 8]), window=draw.randint(1, 9)),
        "long": TableSpec("window", window=draw.randint(10, 40), chunked=draw.random() < 0.4),
        "state": TableSpec("state", draw.choice([4, 24, 4096])),
    }
    used = [draw.choice(["short", "long", "state"]), *draw.choices(list(tables), k=3)]
    draw.shuffle(used)
    return KVSpec(
        *("m", 4, 4, 8, block, "float16", draw.choice(["HND", "NHD"])),
        layer_specs={
            layer: LayerSpec(STATE if table == "state" else (), table=table)
            for layer, table in enumerate(used)
        },
        table_specs={table: tables[table] for table in used},
    )


@pytest.mark.parametrize("seed", range(40))
def test_any_geometry_hits_where_a_save_ended_with_the_right_bytes(seed, tmp_path):
    draw = random.Random(seed)
    spec, tp, dcp = random_spec(draw), draw.choice([1, 2, 8]), draw.choice([1, 1, 2])
    shard = Shard(
        *(draw.randrange(tp), tp, draw.randrange(2), 2), dcp_rank=draw.randrange(dcp), dcp_size=dcp
    )
    options = {"layout": draw.choice(LAYOUTS), "page_size": draw.choice([None, 16]), "ratio": 4}
    options |= {"batch_pages": draw.choice([2, 128]), "shard": shard}
    ends = draw.sample(range(1, 120), 3)

    def check(cache):
        for length in (*ends, *draw.sample(range(140), 3)):
            other = draw.choice([[], prompt(9, seed=5)])
            cached = draw.choice([0, 0, draw.randrange(length + 1)])
            hit = load_from(cache, TOKENS[:length] + other, cached_tokens=cached)
            assert max((end for end in ends if end <= length), default=0) <= hit
            assert cache.lookup(TOKENS[:length] + other).result() == hit
        assert cache.flush().result()
        eventually(lambda: cache.stats()["held_pages"] == 0)

    with hybrid_cache(spec, f"file://{tmp_path}?direct=0", **options) as cache:
        assert [save_at(cache, end) for end in ends] == ends
        check(cache)
    with hybrid_cache(spec, tmp_path, **options) as cache:
        check(cache)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_kind_comes_back_from_files(layout, tmp_path):
    check_round_trip(tmp_path, layout=layout)


def test_a_hit_is_the_longest_prefix_that_every_table_serves(tmp_path):
    with hybrid_cache(RECURRENT, tmp_path) as cache:
        for end in (18, 19, 50):
            save_at(cache, end)
        assert [load_from(cache, TOKENS[:n]) for n in (17, 18, 49, 51)] == [0, 18, 19, 50]
        assert load_from(cache, [*TOKENS[:49], 7, 7]) == 19
        assert cache.lookup(TOKENS, salt="other").result() == 0
        assert cache.lookup(TOKENS, content={49: "image"}).result() == 19
        assert cache.lookup(TOKENS, content={50: "image"}).result() == 50


def test_a_window_that_has_not_moved_yet_serves_every_page():
    with hybrid_cache(WINDOWED) as cache:
        save_at(cache, 10)
        assert [load_from(cache, TOKENS[:n]) for n in (3, 5, 9, 11)] == [0, 4, 8, 10]


def test_blocks_before_the_window_count_only_if_their_writer_says_so():
    with hybrid_cache(WINDOWED) as cache:
        pool, ids = cache._pool, list(range(8))
        reference.write(pool, ids, 28)
        reference.write(pool, ids, 30)
        cache.save(TOKENS[:30], ids).result()
        assert cache.lookup(TOKENS[:29]).result() == 0
        record = memory_of(pool).blocks.state_tokens["window"]
        record.update({block: 4 * block + 4 for block in ids[:-1]})
        cache.save(TOKENS[:30], ids).result()
        assert cache.lookup(TOKENS[:29]).result() == 0
        record[7] = 30
        cache.save(TOKENS[:30], ids).result()
        assert load_from(cache, TOKENS[:29]) == 28


def test_a_window_that_has_moved_past_a_save_counts_only_where_it_was_written():
    with hybrid_cache(WINDOWED) as cache:
        pool, ids = reference.paint(cache._pool), list(range(13))
        # A transfer brought the window of 30 tokens, and the model went on from there to 50.
        reference.write(pool, ids, 30)
        reference.write(pool, ids, 40)
        reference.write(pool, ids, 50)
        record = memory_of(pool).blocks.state_tokens["window"]
        record.update({block: min(4 * block + 4, 50) for block in ids[5:]})
        assert cache.save(TOKENS[:25], ids).result() == 0
        assert cache.save(TOKENS[:35], ids).result() == 35
        assert load_from(cache, TOKENS) == 35


def test_a_state_is_kept_for_the_tokens_that_its_writer_recorded():
    with hybrid_cache(RECURRENT) as cache:
        pool, ids = cache._pool, list(range(8))
        reference.write(pool, ids, 31)
        reference.write(pool, ids, 30)
        memory_of(pool).blocks.state_tokens["state"][7] = 30
        assert cache.save(TOKENS[:29], ids).result() == 0
        assert cache.save(TOKENS[:31], ids).result() == 30
        assert load_from(cache, TOKENS) == 30


def test_a_long_prompt_with_five_windows_in_six_takes_under_a_third(tmp_path):
    tokens, windows = 4096, {layer: LayerSpec(window=512) for layer in range(5)}
    spec = KVSpec("m", 6, 1, 64, layer_specs=windows)
    everything = tokens * 6 * 2 * 64 * 2
    options = {"blocks": tokens // 16, "host_bytes": everything // 3}
    with hybrid_cache(spec, tmp_path, page_size=128, **options) as cache:
        assert save_at(cache, tokens - 3) == tokens - 3
        assert cache.flush().result()
        assert load_from(cache, prompt(tokens)) == tokens - 3
        assert cache.stats()["cached_bytes"] < everything / 3
    assert data_bytes(tmp_path) < everything / 3


def test_states_are_evicted_apart_from_full_pages():
    pool = KVPool(RECURRENT, {"full": 100, "state": 2})
    with TieredCache(pool, ratio=1) as cache:
        for end in (10, 20, 30):
            ids = pool.alloc_for(end)
            assert cache.save(TOKENS[:end], ids).result() == end
            pool.free(ids)
        assert [cache.lookup(TOKENS[:n]).result() for n in (10, 20, 30)] == [0, 20, 30]
        assert cache.stats()["evicted_pages"] == 1


def test_a_load_passes_over_a_hit_whose_state_has_no_block(caplog):
    pool = KVPool(RECURRENT, {"full": 100, "state": 4})
    with TieredCache(pool) as cache:
        reference.write(pool, ids := pool.alloc_for(10), 10)
        cache.save(TOKENS[:10], ids).result()
        assert cache.load(TOKENS[:40], pool.alloc_for(40)).result() == 0
        assert "no blocks for the window or state" in caplog.text
        assert cache.load(TOKENS[:40], pool.alloc_for(10)).result() == 10
        with pytest.raises(pdxfer.InvalidBlocks, match="-1"):
            cache.save(TOKENS[:8], ids)


def test_tables_over_one_memory_get_a_host_pool_in_proportion():
    tables = {"full": TableSpec(memory="all"), "state": TableSpec("state", memory="all")}
    pool = KVPool(replace(RECURRENT, table_specs=tables), 64)
    with TieredCache(pool, ratio=20) as cache:
        first, second = pool.alloc_for(21), pool.alloc_for(21)
        reference.write(reference.paint(pool), first, 21)
        assert cache.save(TOKENS[:21], first).result() == 21
        assert cache.load(TOKENS, second).result() == 21
        reference.assert_holds(pool, (first, 21), (second, 21))
        assert cache.stats()["host_bytes"] <= 20 * memory_of(pool).shared.size


def test_a_damaged_state_gives_the_turn_before(tmp_path):
    with hybrid_cache(RECURRENT, tmp_path) as cache:
        save_at(cache, 18)
        save_at(cache, 50)
    with hybrid_cache(RECURRENT, tmp_path) as cache:
        storage = cache._controller.back_end.storage
        get, answers = storage.get, [[False]]

        def first_state_is_damaged(form, keys, buffers):
            is_state = form.parts[0].name.startswith("state")
            return answers.pop() if is_state and answers else get(form, keys, buffers)

        storage.get = first_state_is_damaged
        assert load_from(cache, TOKENS) == 18


@pytest.mark.parametrize("policy", ["write_through_selective", "write_back"])
def test_other_write_policies_keep_all_that_a_hit_needs(policy, tmp_path):
    pool = {"blocks": 16, "ratio": 1, "write_policy": policy}
    with hybrid_cache(RECURRENT, tmp_path, **pool) as cache:
        save_at(cache, 30)
        assert load_from(cache, TOKENS[:40]) == 30
        for seed in range(1, 20):
            save_at(cache, 30, seed)
        assert cache.find(TOKENS[:40]).result() == (30, 30)
        assert load_from(cache, TOKENS[:40]) == 30
    with hybrid_cache(RECURRENT, tmp_path) as other:
        assert load_from(other, TOKENS[:40]) == 30


def test_other_tensor_parallel_sizes_and_block_sizes_share_stored_states(tmp_path):
    options = {"layout": "page_head", "tp_lcm_size": 4, "page_size": 8}
    for rank in range(2):
        with hybrid_cache(EVERY_KIND, tmp_path, Shard(rank, 2), **options) as cache:
            save_at(cache, 37)
    other = replace(EVERY_KIND, block_size=8, layout="NHD")
    for shard in (Shard(), Shard(3, 4)):
        with hybrid_cache(other, tmp_path, shard, **options) as cache:
            assert load_from(cache, TOKENS) == 37


def save_shared(name):
    with hybrid_cache(EVERY_KIND, shared=name) as cache:
        say(save_at(cache, 37))


def test_another_process_hits_in_a_shared_pool(tmp_path):
    name = str(tmp_path / "kv")
    with hybrid_cache(EVERY_KIND, shared=name) as cache, child(save_shared, name) as other:
        assert other.hear() == 37
        assert load_from(cache, TOKENS) == 37
        other.wait(60)
    assert not list(tmp_path.iterdir())


def agree(rank, rendezvous):
    join(rank, rendezvous)
    with hybrid_cache(RECURRENT, shard=Shard(rank, 2), group=dist.group.WORLD) as cache:
        for end in ((10, 30, 50), (10, 21, 41))[rank]:
            save_at(cache, end)
        say([cache.lookup(TOKENS).result(), load_from(cache, TOKENS)])
    # The first stage has only states, whose one id covers more tokens than the second's ids do.
    spec = replace(RECURRENT, table_specs={"state": TableSpec("state", 1000)})
    stage = Shard(pp_rank=rank, pp_size=2)
    with hybrid_cache(spec, shard=stage, group=dist.group.WORLD, timeout=10) as cache:
        save_at(cache, 30)
        pool, ids = reference.paint(cache._pool), {"state": [3], "full": list(range(8))}
        say([cache.stats()["host_pages"], cache.load(TOKENS, ids).result()])
        reference.assert_holds(pool, (ids, 30))
        say("whole")
        sys.stdin.readline()


def test_ranks_and_stages_with_other_tables_settle_on_a_state_that_all_have(tmp_path):
    rendezvous = str(tmp_path / "rendezvous")
    with child(agree, 0, rendezvous) as first, child(agree, 1, rendezvous) as second:
        assert first.hear() == second.hear() == [10, 10]
        assert first.hear() == second.hear() == [200, 30]
        assert first.hear() == second.hear() == "whole"


def test_layers_land_one_by_one():
    with hybrid_cache(EVERY_KIND) as cache:
        save_at(cache, 37)
        pool = reference.paint(cache._pool)
        load = cache.start_load(TOKENS, ids := shuffled_ids(pool, 2))
        assert [load.layer(layer).result() for layer in pool.layers] == [37] * 7
        reference.assert_holds(pool, (ids, 37))


def test_a_bare_host_pool_refuses_states():
    with pytest.raises(pdxfer.Unsupported, match="Use a TieredCache"):
        pdxfer.HostPool(KVPool(RECURRENT, 4))


@pytest.mark.parametrize("policy", ["write_through", "write_back"])
def test_caches_that_crowd_one_small_pool_give_right_bytes_and_leak_no_page(policy, tmp_path):
    options = {"shared": str(tmp_path / "kv"), "ratio": 0.2, "batch_pages": 2}

    def converse(worker):
        draw, hits = random.Random(worker), 0
        with hybrid_cache(EVERY_KIND, tmp_path / "store", write_policy=policy, **options) as cache:
            for _ in range(25):
                seed = draw.randrange(4)
                save_at(cache, draw.randrange(1, 60), seed)
                cache.prefetch(prompt(60, draw.randrange(4))).cancel()
                hits += load_from(cache, prompt(draw.randrange(70), seed), seed)
            assert cache.stats()["storage_errors"] == 0
        return hits

    with hybrid_cache(EVERY_KIND, **options) as watcher, ThreadPoolExecutor(3) as threads:
        assert all(threads.map(converse, range(3)))
        stats = watcher.stats()
    assert stats["evicted_pages"] > 0
    assert stats["held_pages"] == 0
