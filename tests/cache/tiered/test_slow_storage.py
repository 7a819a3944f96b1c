"""Storage that is slow, hung or damaged, beside a host pool that must go on."""

import threading
import time

import pytest
from cache_support import (
    A,
    B,
    assert_holds,
    blank_pool,
    eventually,
    gated_storage,
    load,
    open_cache,
    prompt,
    restore,
    save,
    small_cache,
    store,
)
from folder_support import damage_page

import pdxfer
from pdxfer.cache.tiered import opening
from pdxfer.cache.tiered.hashing import page_keys

gated = pytest.fixture(gated_storage)
LONG = prompt(256)


def test_a_host_hit_does_not_queue_behind_lookups_that_hang(gated, caplog):
    with small_cache(8, gated) as cache:
        save(cache, A)
        gated.pause("count")
        waiting = [cache.lookup(prompt(64, seed)) for seed in range(1, 101)]
        assert load(cache, A) == 64
        assert cache.lookup(B, timeout=0.05).result() == 0
        assert not any(call.finished for call in waiting)
        assert cache.stats()["storage_timeouts"] == 1
        assert "has not answered" in caplog.text
        gated.resume()


def test_a_save_keeps_its_deadline_behind_one_that_waits_for_storage(gated):
    with small_cache(4, gated, timeout=600) as cache:
        gated.pause("put")
        save(cache, A)
        patient = cache.save(B, range(4))
        assert cache.save(A, range(4), timeout=0.1).result() == 64
        assert patient.result() == 0
        gated.resume()


def test_backups_of_one_prompt_are_merged(gated):
    with small_cache(8, gated) as cache:
        gated.pause("put")
        for _ in range(50):
            save(cache, A)
        gated.resume()
        assert cache.flush().result()
        assert len(gated.calls["put"]) <= gated.batches_in_flight + 1
        assert cache.stats()["held_pages"] == 0


def test_a_load_reads_several_batches_at_once_and_copies_meanwhile(gated, tmp_path):
    store(tmp_path, LONG)
    get, go_on, calls = gated.get, threading.Event(), []

    def only_the_first_is_quick(form, keys, buffers):
        calls.append(keys)
        assert keys[0] == first_key or go_on.wait(60)
        return get(form, keys, buffers)

    first_key = page_keys(LONG, 16)[0]
    gated.get, pool = only_the_first_is_quick, blank_pool()
    with open_cache(pool, gated, batch_pages=2) as cache:
        loading = cache.load(LONG, range(16))
        eventually(lambda: len(calls) == 1 + gated.batches_in_flight)
        last_tensor = pool.layer(2)["v"]
        eventually(lambda: not last_tensor[1, -1, -1].equal(last_tensor[31, -1, -1]))
        go_on.set()
        assert loading.result() == 256
        assert cache.stats()["storage_hit_tokens"] == 256
    assert_holds(pool, LONG, list(range(16)))


def test_one_load_and_one_save_mend_every_damaged_page(tmp_path):
    store(tmp_path, LONG)
    for file in tmp_path.rglob("*.page"):
        damage_page(file)
    with open_cache(blank_pool(), tmp_path, batch_pages=2) as cache:
        assert load(cache, LONG) == 0
        save(cache, LONG)
    assert restore(tmp_path, LONG) == 256


@pytest.mark.parametrize("step", ["accept", "register"])
def test_the_constructor_has_a_deadline(step, gated, monkeypatch):
    monkeypatch.setattr(opening, "_LEAST_SECONDS", 0.1)
    go_on, closed = threading.Event(), []
    setattr(gated, step, lambda _: go_on.wait(60))
    gated.close = lambda: closed.append(time.monotonic())
    with pytest.raises(pdxfer.Timeout, match="storage has not"):
        small_cache(4, gated, timeout=0.1)
    assert not closed
    go_on.set()
    eventually(lambda: closed)
