"""What keeps a hit right: the model's settings, and holds on the caller's blocks."""

import json
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
from cache_support import (
    SPEC,
    A,
    assert_holds,
    blank_pool,
    compute,
    gated_storage,
    open_cache,
    restore,
    store,
)

import pdxfer

gated = pytest.fixture(gated_storage)
SCALED, UNSCALED = (replace(SPEC, settings={"rope.factor": factor}) for factor in (2.0, 1.0))


def test_pages_of_other_settings_are_misses(tmp_path):
    store(tmp_path, A, SCALED)
    assert [restore(tmp_path, A, spec) for spec in (SCALED, UNSCALED, SPEC)] == [64, 0, 0]
    assert restore(tmp_path, A, UNSCALED, adopt=True) == 0


def test_a_shared_pool_of_other_settings_names_the_setting(tmp_path):
    name = str(tmp_path / "kv")
    with (
        open_cache(blank_pool(SCALED), shared=name),
        pytest.raises(pdxfer.SpecMismatch, match=r"rope\.factor"),
    ):
        open_cache(blank_pool(UNSCALED), shared=name)


def test_pages_without_settings_are_named_in_the_log_and_can_be_adopted(tmp_path, caplog):
    store(tmp_path, A, SPEC)
    assert restore(tmp_path, A, SCALED) == 0
    assert "adopt=True" in caplog.text
    store(tmp_path, A[:16], SCALED)
    assert restore(tmp_path, A, SCALED, adopt=True) == 64
    with open_cache(blank_pool(SCALED), tmp_path, adopt=True) as cache:
        cache.invalidate().result()
    assert restore(tmp_path, A, SCALED, adopt=True) == 0


def test_pages_of_llama_4_without_its_windows_can_be_adopted(tmp_path):
    config = {"model_type": "llama4_text", "num_hidden_layers": 4, "dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(json.dumps(config | {"attention_chunk_size": 32}))
    spec = pdxfer.KVSpec.from_pretrained(tmp_path, layer_specs={})
    store(tmp_path / "kv", A, pdxfer.KVSpec(spec.model, 4, 8, 128, revision=spec.revision))
    assert restore(tmp_path / "kv", A, spec, adopt=True) == 64


def test_pages_from_before_an_invalidation_cannot_be_adopted_later(tmp_path):
    store(tmp_path, A, SPEC)
    with open_cache(blank_pool(SCALED), tmp_path) as cache:
        cache.invalidate().result()
    assert restore(tmp_path, A, SCALED, adopt=True) == 0


def test_blocks_that_are_freed_under_a_queued_save_are_not_given_away():
    pool, go_on = blank_pool(blocks=4), threading.Event()
    with open_cache(pool) as cache:
        cache._calls.saves.submit(go_on.wait)
        saves = [cache.save(A, ids := pool.alloc(4)), cache.save(A, ids)]
        pool.free(ids)
        saves[1].cancel()
        assert pool.free_blocks == 0
        go_on.set()
        assert (saves[0].result(), pool.free_blocks) == (64, 4)


def test_blocks_that_are_freed_while_a_load_waits_are_not_given_away(gated, tmp_path):
    store(tmp_path, A)
    pool = blank_pool(blocks=4)
    with open_cache(pool, gated) as cache:
        gated.pause("count")
        loading = cache.load(A, ids := pool.alloc(4))
        pool.free(ids)
        assert pool.free_blocks == 0
        gated.resume()
        assert (loading.result(), pool.free_blocks) == (64, 4)


@pytest.mark.parametrize("padding", [-1, 0, 9999])
def test_padded_rows_and_numbers_of_other_types_are_taken(padding):
    pool, row = blank_pool(), torch.tensor([0, 1, 2, 3, padding, padding], dtype=torch.int32)
    compute(pool, A, [0, 1, 2, 3])
    options = {"ratio": np.float32(2), "page_size": np.int64(16), "layout": "PAGE_FIRST"}
    with open_cache(pool, timeout=torch.tensor(30), **options) as cache:
        assert cache.save(np.array(A), row).result() == 64
        assert cache.load(torch.tensor(A), row, cached_tokens=torch.tensor(16)).result() == 64
    with pdxfer.HostPool(pool, 8e6) as host:
        host.backup(row, pages := host.alloc(4))
        host.load(pages, row)
    assert_holds(pool, A, [0, 1, 2, 3])


@pytest.mark.parametrize("padding", [-1, 0, 9999])
@pytest.mark.parametrize("window", [None, 48])
def test_padding_is_never_saved_as_the_end_of_a_prompt(window, padding):
    spec = replace(SPEC, layer_specs=dict.fromkeys(range(3), pdxfer.LayerSpec(window=window)))
    with open_cache(blank_pool(spec)) as cache:
        with pytest.raises(pdxfer.InvalidBlocks, match=f"Block id {padding} is"):
            cache.save(A, torch.tensor([1, 2, padding, padding]))
        assert cache.lookup(A).result() == 0


def test_a_shared_pool_may_be_named_under_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with open_cache(blank_pool(), shared="~/kv"):
        assert list(tmp_path.glob("pdxfer-kv.*"))
