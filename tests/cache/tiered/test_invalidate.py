"""After a weight update, nothing older is a hit."""

import threading
from dataclasses import replace

import pytest
from cache_support import (
    SPEC,
    A,
    B,
    C,
    eventually,
    gated_storage,
    load,
    restore,
    save,
    small_cache,
    store,
)

import pdxfer

gated = pytest.fixture(gated_storage)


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


def test_a_cancelled_invalidation_still_ends_and_storage_comes_back(gated, tmp_path):
    with small_cache(16, gated) as cache:
        gated.pause("put")
        save(cache, A)
        eventually(lambda: gated.calls["put"])
        cache.invalidate().cancel()
        gated.resume()
        save(cache, B)
        assert cache.flush().result()
    assert (restore(tmp_path, A), restore(tmp_path, B)) == (0, 64)


def test_storage_comes_back_when_a_late_removal_ends(gated, tmp_path, caplog):
    with small_cache(16, gated, timeout=0.3) as cache:
        gated.pause("put")
        save(cache, A)
        eventually(lambda: gated.calls["put"])
        with pytest.raises(pdxfer.StorageError, match="not been removed"):
            cache.invalidate().result()
        assert "not been removed" in caplog.text
        gated.resume()
        eventually(lambda: save(cache, B) and cache.flush(timeout=30).result())
    assert (restore(tmp_path, A), restore(tmp_path, B)) == (0, 64)
