import fcntl
import json
import logging
import os
import shutil
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from cache_support import (
    SPEC,
    SPECS,
    A,
    B,
    C,
    blank_pool,
    child,
    compute,
    computed_pool,
    open_cache,
    page_files,
    prompt,
    restore,
    say,
    store,
)

import pdxfer
from pdxfer import HostPool, Shard
from pdxfer.cache.storage import Buffers, PageFormat, Part, open_storage
from pdxfer.cache.tiered.hashing import page_keys

FILE_BYTES = 4096 + 3 * 2 * 4 * 32 * 2 * 16
# Written by pdxfer 0.1.0. Every later release must read it: never write it anew.
SAMPLE = Path(__file__).parent / "stored-v1"


def file_of(root, tokens, page):
    (path,) = root.rglob(f"{page_keys(tokens, 16)[page].hex()}.*")
    return path


def faults(url):
    with open_storage(url) as storage:
        return [wrong for _, wrong in storage.verify() if wrong]


def test_the_stored_sample_opens(tmp_path):
    root = shutil.copytree(SAMPLE, tmp_path / "sample")
    scope = {"adapter": "lora", "salt": "tenant", "content": {20: b"image"}}
    assert restore(root, A, SPECS["scales"], Shard(1, 2), scope, weights="step 1") == 32
    assert restore(root, A, SPECS["mla"], layout="layer_first") == 16
    assert not faults(root)


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 2
    path.write_bytes(data)


DAMAGE = {
    "payload": (lambda path, other: flip(path, -1), "checksum is wrong"),
    "magic": (lambda path, other: flip(path, 0), "no header"),
    "version": (lambda path, other: flip(path, 8), "format version 3"),
    "header padding": (lambda path, other: flip(path, 4000), "not this page's"),
    "truncated": (lambda path, other: os.truncate(path, 8192), "8192 bytes"),
    "empty": (lambda path, other: os.truncate(path, 0), "0 bytes"),
    "longer": (lambda path, other: os.truncate(path, 1 << 20), "1048576 bytes"),
    "another page": (lambda path, other: shutil.copy(other, path), "not this page's"),
    "a pipe": (lambda path, other: (path.unlink(), os.mkfifo(path)), "0 bytes"),
}


@pytest.mark.parametrize("layout", ["page_first", "layer_first"])
@pytest.mark.parametrize(("damage", "logged"), DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_page_is_a_miss_and_is_written_anew(damage, logged, layout, tmp_path, caplog):
    store(tmp_path, A, layout=layout)
    damage(file_of(tmp_path, A, 2), file_of(tmp_path, A, 0))
    assert len(faults(tmp_path)) == 1
    assert restore(tmp_path, A, layout=layout) == 32
    assert logged in caplog.text
    store(tmp_path, A, layout=layout)
    assert restore(tmp_path, A, layout=layout) == 64


@pytest.mark.parametrize("length", [0, 8192, 8200])
def test_a_page_truncated_after_its_lookup_is_a_miss(length, tmp_path, caplog):
    store(tmp_path, A)
    storage = open_storage(tmp_path)
    storage.count = lambda form, keys: len(keys)
    os.truncate(file_of(tmp_path, A, 1), length)
    assert restore(storage, A) == 16
    assert "truncated" in caplog.text


def test_a_page_needs_all_of_its_files(tmp_path):
    spec = replace(SPEC, side_tensors=SPECS["mla"].side_tensors)
    store(tmp_path, A, spec)
    next(tmp_path.rglob(f"{page_keys(A, 16)[3].hex()}.l0-3.all.page")).unlink()
    assert restore(tmp_path, A, spec) == 48


def test_writes_go_on_after_the_folder_of_drafts_is_removed(tmp_path):
    pool, ids = computed_pool(A)
    with open_cache(pool, tmp_path) as cache:
        for tokens in (A[:32], A):
            cache.save(tokens, ids).result()
            assert cache.flush().result()
            (tmp_path / "unfinished").rmdir()
    assert restore(tmp_path, A) == 64


def test_a_newer_format_is_refused_by_name(tmp_path):
    (tmp_path / "pdxfer.json").write_text(json.dumps({"format": "pdxfer-pages", "version": 2}))
    with pytest.raises(pdxfer.Unsupported, match=r"version 2, .* reads version 1"):
        open_cache(blank_pool(), tmp_path)


@pytest.mark.parametrize("make", [os.mkfifo, Path.touch, lambda path: path.write_text("[" * 9999)])
def test_a_marker_that_cannot_be_read_is_named(make, tmp_path):
    make(tmp_path / "pdxfer.json")
    with pytest.raises(pdxfer.StorageError, match=r"pdxfer\.json cannot be read"):
        open_storage(tmp_path)


def test_a_folder_that_cannot_be_made_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(pdxfer.StorageError, match="Not a directory"):
        open_cache(blank_pool(), tmp_path / "file/kv")


def test_page_first_pages_move_from_the_pool_itself_with_o_direct(tmp_path, monkeypatch):
    seen = []

    def watched(call):
        def watch(fd, views, offset):
            direct = bool(fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT)
            seen.append((direct, [np.frombuffer(view, np.uint8).ctypes.data for view in views]))
            return call(fd, views, offset)

        return watch

    monkeypatch.setattr(os, "pwritev", watched(os.pwritev))
    monkeypatch.setattr(os, "preadv", watched(os.preadv))
    try:
        os.close(os.open(tmp_path / "probe", os.O_CREAT | os.O_DIRECT))
    except OSError:
        pytest.skip("the temporary folder's file system has no O_DIRECT")
    pool, ids = computed_pool(A)
    for step in ("save", "load"):
        with open_cache(pool, tmp_path) as cache:
            k, v = (int(where[0, 0]) for where, _ in cache._host.buffers([0]).values())
            assert getattr(cache, step)(A[:16], ids).result() == 16
        direct, (_header, *payload) = seen.pop()
        assert (direct, payload) == (True, [k, v])


def on_own_mount(root, kind, options):
    """A command prefix that mounts a file system which only the child sees."""
    mount = f'mount -t {kind} -o {options} none "$0" && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, str(root)]
    if os.spawnvp(os.P_WAIT, "unshare", [*prefix, "true"]):
        pytest.skip("this machine does not allow a mount namespace")
    return prefix


def store_and_restore(root, tokens):
    lines = []
    logging.getLogger("pdxfer").addHandler(handler := logging.Handler())
    handler.emit = lambda record: lines.append(record.getMessage())
    stored = store(f"file://{root}?depth=1", prompt(tokens))
    say([stored, restore(root, prompt(tokens)), len(list(Path(root).rglob("*.tmp"))), lines])


def test_a_full_disk_gives_misses(tmp_path):
    prefix = on_own_mount(tmp_path, "tmpfs", f"size={FILE_BYTES * 4}")
    with child(store_and_restore, str(tmp_path), 160, prefix=prefix) as process:
        stored, hit, drafts, lines = process.hear()
    assert (stored, hit, drafts) == (False, 48, 0)
    assert "No space left" in lines[-1]


def test_a_file_system_without_o_direct_is_buffered(tmp_path):
    prefix = on_own_mount(tmp_path, "ramfs", "rw")
    with child(store_and_restore, str(tmp_path), 64, prefix=prefix) as process:
        stored, hit, _, lines = process.hear()
    assert (stored, hit) == (True, 64)
    assert "refuses O_DIRECT" in lines[0]


def die_in_the_third_write(root):
    write, calls = os.pwritev, []

    def half_then_die(fd, views, offset):
        calls.append(fd)
        if len(calls) == 3:
            write(fd, views[:2], offset)
            os.kill(os.getpid(), signal.SIGKILL)
        return write(fd, views, offset)

    os.pwritev = half_then_die
    store(f"file://{root}?depth=1", A)


def test_a_kill_in_mid_write_leaves_only_whole_pages(tmp_path):
    with child(die_in_the_third_write, str(tmp_path)) as process:
        assert process.wait(120) == -signal.SIGKILL
    assert (restore(tmp_path, A), faults(tmp_path)) == (32, [])
    (draft,) = (tmp_path / "unfinished").iterdir()
    os.utime(draft, (0, time.time() - 3600))
    assert store(tmp_path, A)
    assert (restore(tmp_path, A), draft.exists()) == (64, False)


def test_the_cap_evicts_the_ends_of_the_least_recently_used(tmp_path):
    url = f"file://{tmp_path}?max_bytes={10 * FILE_BYTES}"
    store(url, A)
    store(url, B)
    assert restore(url, A) == 64
    store(url, C)
    assert len(page_files(tmp_path)) <= 10
    assert [restore(url, tokens) for tokens in (A, C)] == [64, 64]
    assert 0 < restore(url, B) == 16 * (len(page_files(tmp_path)) - 8)


def churn(url, wait_for_test):
    if wait_for_test:
        say("ready")
        sys.stdin.readline()
    hits = 0
    for turn in range(15):
        store(url, prompt(96, turn % 7))
        hits += restore(url, prompt(96, (turn - 1) % 7))
    if wait_for_test:
        say(hits)
    return hits


def test_two_processes_share_a_capped_folder(tmp_path):
    url = f"file://{tmp_path}?max_bytes={30 * FILE_BYTES}"
    with child(churn, url, True) as process:
        process.hear()
        process.stdin.write(b"\n")
        assert churn(url, False) > 0
        assert process.hear() > 0
    assert not faults(url)
    assert 0 < len(page_files(tmp_path)) <= 30


@pytest.mark.parametrize(
    "spec", [SPEC, SPECS["uneven"], SPECS["mla"]], ids=["gqa", "uneven", "mla"]
)
def test_other_tp_sizes_share_pages(spec, tmp_path):
    options = {"layout": "page_head", "tp_lcm_size": 4}
    store(tmp_path, A, spec, Shard(0, 2), **options)
    assert restore(tmp_path, A, spec, Shard(1, 4), **options) == 64
    assert restore(tmp_path, A, spec, **options) == (64 if spec.latent_dim else 0)
    for rank in (2, 3):
        store(tmp_path, A, spec, Shard(rank, 4), **options)
    assert restore(tmp_path, A, spec, **options) == 64


def test_pages_are_named_by_layers_and_heads_not_by_rank(tmp_path):
    store(tmp_path, A, shard=Shard(5, 8, 1, 2))
    assert file_of(tmp_path, A, 0).name.endswith(".l2-3.h2-3of4.page")
    assert restore(tmp_path, A, shard=Shard(2, 4, layers=(2, 3))) == 64


def test_no_text_becomes_a_path(tmp_path):
    spec, scope = replace(SPEC, model="../../x/*"), {"adapter": "../a", "salt": "/\0"}
    store(tmp_path / "kv", A, spec, scope=scope)
    assert restore(tmp_path / "kv", A, spec, scope=scope) == 64
    assert list(tmp_path.iterdir()) == [tmp_path / "kv"]
    with pytest.raises(pdxfer.InvalidArgument):
        PageFormat("m", "bfloat16", "../../../x", range(1), (Part("k", 1),))


def test_storage_serves_other_memory_than_a_caches(tmp_path):
    """As an engine's adapter uses it: keys and buffers of its own, not aligned."""
    pool = blank_pool()
    compute(pool, A, [0, 1, 2, 3])
    host = HostPool(pool)
    host.backup([0, 1], [0, 1])
    form = PageFormat("m", "bfloat16", "ab" * 8, range(3), (Part("k", 1001),))

    def shifted(pages):
        return [Buffers(host.buffers(pages)["k"].addresses + 3, 1001)]

    with open_storage(tmp_path) as storage:
        assert storage.put(form, [b"a", b"b"], shifted([0, 1])) == [True, True]
        assert storage.get(form, [b"b", b"c"], shifted([5, 6])) == [True, False]
        with pytest.raises(pdxfer.InvalidArgument, match="buffers"):
            storage.get(form, [b"b"], shifted([5, 6]))
    assert host.get_page(5)[3:1004].equal(host.get_page(1)[3:1004])
    assert not host.get_page(5)[1004:].any()


def test_a_back_end_plugs_in_by_entry_point(tmp_path, monkeypatch):
    info = tmp_path / "site/plug-1.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: plug\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[pdxfer.storage]\nplug = pdxfer.cache.storage.file:FileStorage\nbroken = nowhere:Thing\n"
    )
    monkeypatch.syspath_prepend(info.parent)
    assert store(f"plug://{tmp_path}/kv", A)
    assert restore(tmp_path / "kv", A) == 64
    with pytest.raises(pdxfer.Unsupported, match="broken://"):
        open_storage("broken://x")
