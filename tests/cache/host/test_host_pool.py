import ctypes
import mmap
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from cache_support import (
    LAYOUTS,
    SPEC,
    SPECS,
    assert_holds,
    blank_pool,
    computed_pool,
    flags_at,
    prompt,
    scattered,
    token_views,
)

import pdxfer
from pdxfer import HostPool, KVPool, Shard
from pdxfer.cache.memory.private_memory import private_memory

PAGE_BYTES = 3 * 2 * 4 * 32 * 2 * 16


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_pages_come_back_exactly_through_flat_pages(spec, layout):
    tokens, shard = prompt(96), Shard(tp_rank=1, tp_size=2)
    source, source_ids = computed_pool(tokens, spec, shard)
    target = blank_pool(spec, shard=shard)
    ids = scattered(target, 96)
    options = {"layout": layout, "page_size": 32}
    with HostPool(source, **options) as first, HostPool(target, ratio=3, **options) as second:
        first.backup(source_ids, [7, 0, 31])
        for old, new in zip([7, 0, 31], [47, 2, 3], strict=True):
            second.set_page(new, first.get_page(old))
        for layer in target.layers:
            second.load([47, 2, 3], ids, layer)
    assert_holds(target, tokens, ids)


@pytest.mark.parametrize(
    ("layout", "order"),
    # From (K or V, layer, page, token, head, byte) to SGLang's shapes.
    [
        ("layer_first", (0, 1, 2, 3, 4, 5)),
        ("page_first", (0, 2, 3, 1, 4, 5)),
        ("page_first_direct", (0, 2, 1, 3, 4, 5)),
        ("page_head", (0, 2, 4, 3, 1, 5)),
    ],
)
def test_layouts_are_sglangs(layout, order):
    pool, ids = computed_pool(prompt(64))
    dense = torch.stack([view[ids] for *_, view in token_views(pool)]).unflatten(0, (3, 2))
    with HostPool(pool, 4 * PAGE_BYTES, layout=layout) as host:
        host.backup(ids, range(4))
        assert torch.equal(host.memory, dense.transpose(0, 1).permute(order).flatten())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_buffers_are_the_flat_page(layout):
    pool, ids = computed_pool(prompt(32), SPECS["scales"])
    with HostPool(pool, layout=layout) as host:
        host.backup(ids, [9, 5])
        buffers = host.buffers([9, 5])
        assert list(buffers) == ["k", "v", "k_scale", "v_scale"]
        pieces = [(at, nbytes) for where, nbytes in buffers.values() for at in where[1].tolist()]
        assert b"".join(ctypes.string_at(*piece) for piece in pieces) == bytes(host.get_page(5))
        if layout != "layer_first":
            assert len(pieces) == 4
            assert all(address % 4096 == 0 for address, _ in pieces)


def test_loading_one_layer_leaves_the_others():
    pool, ids = computed_pool(prompt(16))
    spare = next(block for block in range(32) if block not in ids)
    with HostPool(pool) as host:
        host.backup(ids, [0])
        host.load([0], [spare], layer=1)
    for layer, _, view in token_views(pool):
        assert torch.equal(view[spare], view[ids[0]]) == (layer == 1)


def test_sizes(caplog):
    pool = KVPool(SPEC, 10)
    assert HostPool(pool).pages == 20
    assert HostPool(pool, ratio=1.25).pages == 13
    assert not caplog.records
    assert HostPool(pool, 4 * PAGE_BYTES - 1).pages == 3
    assert "48 tokens, fewer than the device pool's 160" in caplog.text
    assert HostPool(pool, "1MiB").pages == (1 << 20) // PAGE_BYTES


def test_a_rank_stores_only_its_own_part():
    assert HostPool(KVPool(SPEC, 4, Shard(pp_rank=2, pp_size=3))).page_bytes == PAGE_BYTES // 3
    assert HostPool(KVPool(SPEC, 4, Shard(1, 2))).page_bytes == PAGE_BYTES // 2
    host = HostPool(KVPool(SPEC, 4, Shard(dcp_rank=1, dcp_size=4)))
    assert (host.page_tokens, host.page_bytes) == (64, PAGE_BYTES)


def test_too_many_pages_and_a_double_free_raise():
    host = HostPool(KVPool(SPEC, 2))
    pages = host.alloc(3)
    with pytest.raises(pdxfer.OutOfBlocks, match=r"2 pages .* 1 of 4"):
        host.alloc(2)
    host.free(pages[:1])
    for twice in (pages[:1], [pages[1], pages[1]]):
        with pytest.raises(pdxfer.InvalidBlocks, match="not allocated"):
            host.free(twice)
    assert host.free_pages == 2
    host.clear()
    assert host.free_pages == 4


def test_threads_never_get_the_same_page():
    host, owners = HostPool(KVPool(SPEC, 16)), {}

    def churn(me):
        for _ in range(500):
            pages = host.alloc(8)
            assert all(owners.setdefault(page, me) == me for page in pages)
            for page in pages:
                del owners[page]
            host.free(pages)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(churn, range(4)))
    assert host.free_pages == 32


def test_memory_is_advised_huge_and_goes_at_close():
    host = HostPool(KVPool(SPEC, 4), "8MiB")
    address = host.memory.data_ptr()
    assert address % (2 << 20) == 0
    assert "dc" in flags_at(address)
    assert ("hg" in flags_at(address)) == Path("/sys/kernel/mm/transparent_hugepage").exists()
    host.close()
    host.close()
    assert "dc" not in flags_at(address)
    with pytest.raises(pdxfer.InvalidState):
        host.get_page(0)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_that_drops_the_memory_keeps_its_own():
    inherited = [private_memory(8 << 20)]
    address = inherited[0].data_ptr()
    if not (child := os.fork()):
        try:
            fixed = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x10
            ctypes.CDLL(None).mmap(ctypes.c_void_p(address), 4096, mmap.PROT_READ, fixed, -1, 0)
            inherited.clear()
            os._exit(0 if "rd" in flags_at(address) else 1)
        finally:
            os._exit(2)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0


FORKING_PROGRAM = """
import os, signal, sys
import pdxfer, pytest

pool = pdxfer.KVPool(pdxfer.KVSpec("m", 2, 8, 128), 128)
host = pdxfer.HostPool(pool)
host.backup(range(128), pages := host.alloc(128))  # enough to start the copy threads
if not (child := os.fork()):
    signal.alarm(60)
    for call in (lambda: host.get_page(0), lambda: host.load(pages, range(128))):
        with pytest.raises(pdxfer.InvalidState, match="process that made it"):
            call()
    host.close()
    del host  # and with it the copy threads, which this process does not have
    sys.exit(0)
assert os.waitpid(child, 0)[1] == 0
host.load(pages, range(128))
"""


def test_a_forked_child_is_refused_the_pool_and_can_exit():
    subprocess.run([sys.executable, "-c", FORKING_PROGRAM], check=True)


@pytest.mark.parametrize("kind", [HostPool, pdxfer.TieredCache])
@pytest.mark.parametrize("host_bytes", [None, "1MiB"])
def test_a_stage_without_a_cache_is_refused(kind, host_bytes):
    spec = pdxfer.KVSpec("m", 2, 2, 8, layer_specs={1: pdxfer.LayerSpec(cached=False)})
    with pytest.raises(pdxfer.Unsupported, match="no layer with a cache"):
        kind(KVPool(spec, 4, Shard(pp_rank=1, pp_size=2)), host_bytes)


@pytest.mark.parametrize("option", ["allocator", "budget", "pin"])
def test_an_option_of_the_wrong_type_is_named(option):
    with pytest.raises(pdxfer.InvalidArgument, match=f"{option} is 'other'"):
        HostPool(KVPool(SPEC, 4), **{option: "other"})


@pytest.mark.parametrize("pin", [True, False])
def test_pins_unless_told_not_to(pin, monkeypatch):
    """The copier's pinning is replaced, since there is nothing to pin for without a GPU."""
    events = []

    def fake_pin(self, address, nbytes):
        events.append(nbytes)
        return SimpleNamespace(close=lambda: events.append("unpinned"))

    monkeypatch.setattr(pdxfer.cache.memory.copier.Copier, "pin", fake_pin)
    HostPool(KVPool(SPEC, 1), pin=pin).close()
    assert events == ([2 * PAGE_BYTES, "unpinned"] if pin else [])


@pytest.mark.parametrize(
    "call",
    [
        lambda pool: HostPool(pool, 100),
        lambda pool: HostPool(pool, "lots"),
        lambda pool: HostPool(pool, "1MiB", ratio=2),
        lambda pool: HostPool(pool, ratio=float("nan")),
        lambda pool: HostPool(pool, layout="sideways"),
        lambda pool: HostPool(pool, page_size=24),
        lambda pool: HostPool(pool, group="world"),
        lambda pool: HostPool(pool, allocator=lambda nbytes: torch.zeros(8, dtype=torch.uint8)),
        lambda pool: HostPool(pool).backup([0], [8]),
        lambda pool: HostPool(pool).backup([4], [0]),
        lambda pool: HostPool(pool).backup([0], [0, 1]),
        lambda pool: HostPool(pool).backup({"window": [0]}, [0]),
        lambda pool: HostPool(pool).load([0, 1], [2, 2]),
        lambda pool: HostPool(pool).load([0], [0], layer=3),
        lambda pool: HostPool(pool).set_page(0, torch.zeros(3)),
        lambda pool: HostPool(pool).get_page(-1),
    ],
)
def test_bad_calls_are_refused(call):
    with pytest.raises(pdxfer.InvalidArgument):
        call(KVPool(SPEC, 4))
