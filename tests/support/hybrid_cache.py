"""Models with windows, states and compressed rows, saved and loaded with every byte checked."""

import random

import reference
from cache_support import open_cache, prompt

from pdxfer import KVPool, KVSpec, LayerSpec, TableSpec, TensorSpec

STATE = [
    TensorSpec("conv", None, "bfloat16", heads=24, rows=3, groups=4),
    TensorSpec("ssm", 8, "float32", heads=4, rows=5),
]
WINDOWED = KVSpec("m", 3, 4, 8, 4, layer_specs={0: LayerSpec(window=10), 2: LayerSpec(window=10)})
RECURRENT = KVSpec(
    *("m", 3, 4, 8, 4),
    layer_specs={layer: LayerSpec(STATE, table="state") for layer in (0, 1)},
    table_specs={"state": TableSpec("state")},
)
EVERY_KIND = KVSpec(
    *("m", 7, 4, 8, 4),
    layer_specs={
        1: LayerSpec(window=10),
        2: LayerSpec(STATE, table="state"),
        3: LayerSpec([TensorSpec("latent", 6, "float16")], table="compressed"),
        4: LayerSpec(table="chunked"),
        5: LayerSpec(cached=False),
        6: LayerSpec(shares=0),
    },
    table_specs={
        "state": TableSpec("state", 1000),
        "compressed": TableSpec("compressed", 8, ratio=4),
        "chunked": TableSpec("window", 2, window=12, chunked=True),
    },
)
TOKENS = prompt(200)


def hybrid_cache(spec, storage=None, shard=None, blocks=100, **options):
    return open_cache(KVPool(spec, blocks, shard), storage, **options)


def shuffled_ids(pool, seed):
    order = random.Random(seed)
    return {table: order.sample(range(pool.blocks), pool.blocks) for table in pool.spec.tables}


def save_at(cache, tokens, seed=0, **options):
    """Saves from blocks that have only what a transfer of so many tokens would have written."""
    pool = reference.paint(cache._pool)
    reference.write(pool, ids := shuffled_ids(pool, 1), tokens, seed)
    return cache.save(prompt(tokens, seed), ids, **options).result()


def load_from(cache, token_ids, seed=0, **options):
    pool = reference.paint(cache._pool)
    hit = cache.load(token_ids, ids := shuffled_ids(pool, 2), **options).result()
    cached = options.get("cached_tokens", 0)
    reference.assert_holds(pool, *([(ids, hit, seed, cached)] if hit > cached else []))
    return hit


def check_round_trip(url, **options):
    """Two turns go to storage, and a new cache finds each of them and nothing between."""
    with hybrid_cache(EVERY_KIND, url, **options) as cache:
        assert (save_at(cache, 37), save_at(cache, 64)) == (37, 64)
        assert cache.flush().result()
    with hybrid_cache(EVERY_KIND, url, **options) as cache:
        assert [load_from(cache, TOKENS[:n]) for n in (36, 63, 200)] == [0, 37, 64]
        cache.invalidate().result()
        assert load_from(cache, TOKENS) == 0
