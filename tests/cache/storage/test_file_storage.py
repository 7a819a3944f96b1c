import json
import logging
import os
import shutil
import subprocess
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import xxhash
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
from folder_support import damage_page, data_bytes, flip, place_of

import pdxfer
from pdxfer import HostPool, Shard
from pdxfer.cache.memory.private_memory import private_memory
from pdxfer.cache.storage import Buffers, PageFormat, Part, open_storage
from pdxfer.cache.tiered.hashing import page_keys

pytestmark = pytest.mark.slow

PAGE_BYTES = 3 * 2 * 4 * 32 * 2 * 16
FILE_BYTES = 4096 + PAGE_BYTES
# Each was written by the first pdxfer with its format. All later ones must read them: never write
# them anew.
SAMPLES = [Path(__file__).parent / f"stored-v{version}" for version in (1, 2)]


def file_of(root, tokens, page):
    (path,) = root.rglob(f"{page_keys(tokens, 16)[page].hex()}.*")
    return path


def faults(url):
    with open_storage(url) as storage:
        return [wrong for _, wrong in storage.verify() if wrong]


@pytest.mark.parametrize("options", ["", "?max_bytes=1GiB"])
@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.name)
def test_a_stored_sample_opens_and_takes_new_pages(sample, options, tmp_path):
    url = f"{shutil.copytree(sample, tmp_path / 'sample')}{options}"
    scope = {"adapter": "lora", "salt": "tenant", "content": {20: b"image"}}
    assert restore(url, A, SPECS["scales"], Shard(1, 2), scope, weights="step 1") == 32
    assert restore(url, A, SPECS["mla"], layout="layer_first") == 16
    assert store(url, A, SPECS["mla"], layout="layer_first")
    assert restore(url, A, SPECS["mla"], layout="layer_first") == 64
    assert (len(page_files(tmp_path)), faults(url)) == (6, [])


def test_the_bytes_are_as_the_docs_say(tmp_path):
    store(tmp_path, A)
    places = [place_of(file_of(tmp_path, A, page)) for page in range(4)]
    assert [place[1:3] for place in places] == [(n * PAGE_BYTES, PAGE_BYTES) for n in range(4)]
    for data, offset, nbytes, checksum in places:
        assert xxhash.xxh3_128_digest(data.read_bytes()[offset:][:nbytes]) == checksum


def replace_name(name, make):
    """A page's name shares its file with its neighbours' names, and this gives it another."""
    table = name.read_bytes()
    name.unlink()
    make(name, table)


def altered(at):
    return lambda name: replace_name(name, lambda *new: (Path.write_bytes(*new), flip(name, at)))


def cut_to(nbytes):
    return lambda name: replace_name(name, lambda _, table: name.write_bytes(table[:nbytes]))


def from_another_prompt(name):
    root = name.parents[3]
    store(root, B)
    replace_name(name, lambda *_: shutil.copy(file_of(root, B, 0), name))


DAMAGE = {
    "payload": (damage_page, "its checksum is wrong"),
    "truncated data": (lambda name: os.truncate(*place_of(name)[:2]), "truncated"),
    "magic": (altered(0), "no header"),
    "version": (altered(8), "format version 0"),
    "table": (altered(-1), "table's checksum is wrong"),
    "truncated table": (cut_to(20), "cut short"),
    "empty table": (cut_to(0), "no header"),
    "another page": (from_another_prompt, "not this page's"),
    "a pipe": (lambda name: replace_name(name, lambda *_: os.mkfifo(name)), "no regular file"),
}


@pytest.mark.parametrize("layout", ["page_first", "layer_first"])
@pytest.mark.parametrize(("damage", "logged"), DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_page_is_a_miss_and_is_written_anew(damage, logged, layout, tmp_path, caplog):
    store(tmp_path, A, layout=layout)
    damage(file_of(tmp_path, A, 3))
    assert len(faults(tmp_path)) == 1
    assert restore(tmp_path, A, layout=layout) == 48
    assert logged in caplog.text
    store(tmp_path, A, layout=layout)
    assert restore(tmp_path, A, layout=layout) == 64


@pytest.mark.parametrize("extra", [0, 8192, 8200])
def test_a_page_truncated_after_its_lookup_is_a_miss(extra, tmp_path, caplog):
    store(tmp_path, A)
    storage = open_storage(tmp_path)
    storage.count = lambda form, keys: len(keys)
    os.truncate(place_of(file_of(tmp_path, A, 1)).data, PAGE_BYTES + extra)
    assert restore(storage, A) == 16
    assert "truncated" in caplog.text


@pytest.mark.parametrize("seed", range(12))
def test_pieces_of_any_size_and_alignment_come_back(seed, tmp_path):
    """Some pages are larger than a channel's buffer, and some have more pieces than one call."""
    random = np.random.default_rng(seed)
    shapes = [
        (1, 4096),
        (1, 5000),
        (3, 100),
        (1500, 4096),
        (2, 8192),
        (700, 4100),
        (1, 2_200_001),
    ]
    parts = [shapes[at] for at in random.choice(len(shapes), 3)]
    form = PageFormat(
        *("m", "uint8", "ab" * 8, range(1)),
        tuple(Part(str(at), pieces * nbytes) for at, (pieces, nbytes) in enumerate(parts)),
    )

    def scatter():
        memories, buffers = [], []
        for pieces, nbytes in parts:
            stride, shift = -(-nbytes // 4096) * 4096 + 4096, random.choice([0, 0, 3])
            rows = private_memory(2 * pieces * stride).numpy().reshape(-1, stride)
            memories.append((rows, rows[:, shift : shift + nbytes]))
            starts = rows.ctypes.data + shift + np.arange(2 * pieces).reshape(2, -1) * stride
            buffers.append(Buffers(starts, nbytes))
        return memories, buffers

    (sources, written), (targets, read) = scatter(), scatter()
    for _, used in sources:
        used[:] = random.integers(256, size=used.shape, dtype=np.uint8)
    with open_storage(tmp_path) as storage:
        assert all(storage.put(form, [b"a", b"b"], written) + storage.get(form, [b"a", b"b"], read))
    assert not faults(tmp_path)
    for (_, wanted), (rows, got) in zip(sources, targets, strict=True):
        assert np.array_equal(got, wanted)
        assert np.count_nonzero(rows) == np.count_nonzero(wanted), "it wrote outside the pieces"


def test_a_page_needs_all_of_its_files(tmp_path):
    spec = replace(SPEC, side_tensors=SPECS["mla"].side_tensors)
    store(tmp_path, A, spec)
    next(tmp_path.rglob(f"l0-3.all/{page_keys(A, 16)[3].hex()}.page")).unlink()
    assert restore(tmp_path, A, spec) == 48


def test_writes_go_on_after_the_folder_of_drafts_is_removed(tmp_path):
    pool, ids = computed_pool(A)
    with open_cache(pool, tmp_path) as cache:
        for tokens in (A[:32], A):
            cache.save(tokens, ids).result()
            assert cache.flush().result()
            (tmp_path / "writing").rmdir()
    assert restore(tmp_path, A) == 64


def test_a_newer_format_is_refused_by_name(tmp_path):
    (tmp_path / "pdxfer.json").write_text(json.dumps({"format": "pdxfer-pages", "version": 3}))
    with pytest.raises(pdxfer.Unsupported, match=r"version 3, .* reads versions 1 and 2"):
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


def test_opening_has_a_deadline(tmp_path, monkeypatch):
    """A stand-in for a mount that hangs."""
    answers = threading.Event()
    monkeypatch.setattr("pdxfer.cache.storage.folder.Folder.exists", lambda _: not answers.wait())
    with pytest.raises(pdxfer.StorageError, match=r"has not answered for 0\.1 s"):
        open_storage(f"{tmp_path}?timeout=0.1")
    answers.set()


def test_pages_bypass_the_page_cache_unless_asked(tmp_path):
    def cached_bytes(root):
        command = ["fincore", "--bytes", "--noheadings", "--output=RES", *root.glob("data/*")]
        return int(subprocess.check_output(command))

    kind = subprocess.check_output(["stat", "--file-system", "--format=%T", tmp_path], text=True)
    if not shutil.which("fincore") or not kind.startswith(("ext", "xfs")):
        pytest.skip("this needs fincore, and a temporary folder on ext4 or XFS")
    for direct in (True, False):
        url = f"{tmp_path}/{direct}?direct={direct}"
        assert (store(url, A), restore(url, A)) == (True, 64)
        assert cached_bytes(tmp_path / str(direct)) == (0 if direct else 4 * PAGE_BYTES)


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
    stored = store(root, prompt(48)) and store(root, prompt(tokens))
    say([stored, restore(root, prompt(tokens)), data_bytes(root), lines])


def test_a_full_disk_gives_misses(tmp_path):
    prefix = on_own_mount(tmp_path, "tmpfs", f"size={FILE_BYTES * 5}")
    with child(store_and_restore, str(tmp_path), 160, prefix=prefix) as process:
        stored, hit, nbytes, lines = process.hear()
    assert (stored, hit, nbytes) == (False, 48, 3 * PAGE_BYTES)
    assert "No space left" in lines[-1]


def test_a_file_system_without_o_direct_is_buffered(tmp_path):
    prefix = on_own_mount(tmp_path, "ramfs", "rw")
    with child(store_and_restore, str(tmp_path), 64, prefix=prefix) as process:
        stored, hit, _, lines = process.hear()
    assert (stored, hit) == (True, 64)
    assert "refuses O_DIRECT" in lines[0]


def test_the_cap_evicts_the_ends_of_the_least_recently_used(tmp_path):
    url = f"file://{tmp_path}?max_bytes={10 * FILE_BYTES}"
    store(url, A)
    store(url, B)
    assert restore(url, A) == 64
    store(url, C)
    assert len(page_files(tmp_path)) <= 10
    assert [restore(url, tokens) for tokens in (A, C)] == [64, 64]
    assert 0 < restore(url, B) == 16 * (len(page_files(tmp_path)) - 8)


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
    assert file_of(tmp_path, A, 0).parent.name == "l2-3.h2-3of4"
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
