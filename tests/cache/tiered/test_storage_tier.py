"""When pages go to storage and come back, also while it is slow or broken."""

import ctypes
import threading
from concurrent.futures import Future

import pytest
from cache_support import (
    A,
    B,
    C,
    GatedStorage,
    blank_pool,
    eventually,
    gated_storage,
    load,
    page_files,
    prompt,
    restore,
    save,
    small_cache,
    store,
)

import pdxfer
from pdxfer import TieredCache
from pdxfer.cache.storage import BuffersInUse

gated = pytest.fixture(gated_storage)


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
        assert load(cache, A, prefetch_policy="best_effort") == 16
        assert load(cache, A, prefetch_policy="timeout") == 16
        threading.Timer(0.1, gated.resume).start()
        assert load(cache, A, prefetch_policy="wait_complete") == 64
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


def test_a_back_end_that_has_a_length_is_used_while_it_is_empty(tmp_path):
    class Sized(GatedStorage):
        def __len__(self):
            return len(page_files(tmp_path))

    store(Sized(tmp_path), A)
    assert restore(tmp_path, A) == 64


def test_a_back_end_that_raises_gives_misses(gated, tmp_path, caplog):
    store(tmp_path, A)
    gated.get = lambda *_: 1 / 0
    with small_cache(8, gated) as cache:
        assert load(cache, A) == 0
        assert "division by zero" in caplog.text
        assert cache.stats()["storage_errors"] == 1
        del gated.get
        eventually(lambda: load(cache, A) == 64)


def give_up_once(storage, call):
    """Makes the next call leave its I/O running. Gives its buffers, and the future to end it."""
    given, released = [], Future()

    def give_up(form, keys, buffers):
        delattr(storage, call)
        given.extend((int(at), nbytes) for rows, nbytes in buffers for at in rows.flat)
        raise BuffersInUse("the transfer timed out", released)

    setattr(storage, call, give_up)
    return given, released


def test_a_late_read_from_storage_lands_in_no_other_prompt(gated, tmp_path):
    store(tmp_path, A)
    buffers, released = give_up_once(gated, "get")
    with small_cache(8, gated) as cache:
        assert load(cache, A) == 0
        assert (save(cache, B), save(cache, C)) == (64, 64)
        for address, nbytes in buffers:
            ctypes.memset(address, 1, nbytes)
        assert (load(cache, B), load(cache, C)) == (0, 64)
        eventually(lambda: cache.stats()["held_pages"] == 4)
        released.set_result(None)
        assert cache.stats()["held_pages"] == 0
        eventually(lambda: load(cache, A) == 64)


def test_a_late_write_to_storage_reads_no_other_prompt(gated):
    buffers, released = give_up_once(gated, "put")
    gated.close = lambda: released.done() or released.set_result(None)
    with small_cache(8, gated) as cache:
        save(cache, A)
        assert not cache.flush().result()
        before = [ctypes.string_at(*buffer) for buffer in buffers]
        assert (save(cache, B), save(cache, C)) == (64, 64)
        assert [ctypes.string_at(*buffer) for buffer in buffers] == before
    assert released.done()


def test_the_host_pool_outlives_a_back_end_that_never_lets_go(gated, caplog):
    give_up_once(gated, "put")
    with small_cache(8, gated) as cache:
        save(cache, A)
    assert "the host pool is kept" in caplog.text
