"""The storage back end, made by SGLang's real factory, on its real host pools."""

import hashlib
import shutil
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from folder_support import damage_page
from sglang.srt.mem_cache.device_pool_info import (
    KVBufferLayout,
    KVBuffers,
    MambaStateBufferInfo,
    MHABufferInfo,
    MLABufferInfo,
)
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorageConfig,
    HiCacheStorageExtraInfo,
    PoolHitPolicy,
    PoolName,
    PoolTransfer,
)
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController
from sglang.srt.mem_cache.memory_pool_host import DeepSeekV4PagedHostPool, LogicalHostPool
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost
from sglang.srt.mem_cache.storage.backend_factory import StorageBackendFactory
from sglang_support import model_folder, mooncake_master, server_args

import pdxfer
from pdxfer.cache.storage import BuffersInUse
from pdxfer.cache.storage.file import FileStorage

LAYERS, PAGE, TOKENS = 3, 16, 64
KEYS = [hashlib.sha256(bytes([page])).hexdigest() for page in range(3)]
CPU = torch.device("cpu")


def host_pool(kind, layout="page_first", dtype=torch.bfloat16):
    def layers(*row):
        return tuple(torch.zeros(TOKENS, *row, dtype=dtype) for _ in range(LAYERS))

    def pointers(tensors):
        return torch.tensor([tensor.data_ptr() for tensor in tensors], dtype=torch.uint64)

    shared = {"page_size": PAGE, "dtype": dtype, "device": CPU}
    place = {"device_capacity_tokens": TOKENS, "start_layer": 0, "end_layer": LAYERS}
    if kind == "mha":
        k, v = layers(2, 64), layers(2, 64)
        buffers = KVBuffers(
            k=k, v=v, k_data_ptrs=pointers(k), v_data_ptrs=pointers(v), layout=KVBufferLayout.NHD
        )
        info = MHABufferInfo(buffers=buffers, head_num=2, head_dim=64, v_head_dim=64, **shared)
        pool = MHATokenToKVPoolHost(info, 2, 0, PAGE, layout, pin_memory=False, **place)
    else:
        latents = layers(1, 576)
        info = MLABufferInfo(
            buffers=latents,
            data_ptrs=pointers(latents),
            layer_indices=tuple(range(LAYERS)),
            device_layer_num=LAYERS,
            kv_lora_rank=512,
            qk_rope_head_dim=64,
            kv_cache_dim=576,
            **shared,
        )
        pool = MLATokenToKVPoolHost(
            info, 2, 0, PAGE, layout, pin_memory=False, target_layer_num=LAYERS, **place
        )
    pool.kv_buffer.normal_()
    return pool


@pytest.fixture(autouse=True)
def no_reserve(monkeypatch):
    """SGLang makes no host pool, however small, unless 10 GiB are free."""
    monkeypatch.setattr("sglang.srt.mem_cache.pool_host.base.HICACHE_HOST_MEMORY_RESERVE_BYTES", 0)


@pytest.fixture
def backend(tmp_path):
    made = []

    def make(pool, extra=None, **fields):
        loading = {"module_path": "pdxfer.integrations.sglang", "class_name": "PdxferStorage"}
        defaults = {
            **{"tp_rank": 0, "tp_size": 2, "pp_rank": 0, "pp_size": 1, "model_name": "org/model"},
            **{"attn_cp_rank": 0, "attn_cp_size": 1, "enable_storage_metrics": False},
            "is_mla_model": isinstance(pool, MLATokenToKVPoolHost),
            "is_page_first_layout": pool.layout == "page_first",
            "extra_config": {"backend_name": "pdxfer", **loading, "storage": f"file://{tmp_path}"}
            | (extra or {}),
        }
        config = HiCacheStorageConfig(**defaults | fields)
        made.append(StorageBackendFactory.create_backend("dynamic", config, pool))
        made[-1].register_mem_pool_host(pool)
        assert config.extra_config["interface_v1"]
        return made[-1]

    yield make
    for one in made:
        one.close()


@pytest.fixture(params=["file", "mooncake"])
def store(request, tmp_path):
    """The extra config for an empty store of each kind."""
    if request.param == "file":
        yield {"storage": f"file://{tmp_path}"}
    else:
        with mooncake_master() as address:
            yield {"storage": f"mooncake://{address}?segment=32MiB"}


def slots(*pages):
    return torch.cat([torch.arange(page * PAGE, (page + 1) * PAGE) for page in pages])


def contents(pool):
    return [pool.get_data_page(page * PAGE).clone() for page in range(pool.page_num)]


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        *((kind, layout) for kind in ("mha", "mla") for layout in ("layer_first", "page_first")),
        *((kind, "page_first_direct") for kind in ("mha", "mla")),
        ("mha", "page_head"),
    ],
)
def test_pages_come_back_in_another_pool_and_nothing_else_changes(backend, kind, layout):
    source, target = host_pool(kind, layout), host_pool(kind, layout)
    writer, reader = backend(source), backend(target)
    assert reader.batch_exists(KEYS) == 0
    assert writer.batch_set_v1(KEYS, slots(4, 0, 2)) == [True] * 3
    assert (reader.batch_exists([*KEYS, "absent", KEYS[0]]), reader.exists(KEYS[1])) == (3, True)
    wanted, stored = contents(target), contents(source)
    wanted[1], wanted[5], wanted[3] = stored[4], stored[0], stored[2]
    assert reader.batch_get_v1(KEYS, slots(1, 5, 3)) == [True] * 3
    assert all(map(torch.equal, contents(target), wanted))


@pytest.mark.parametrize(
    ("pool", "config"),
    [
        ({"layout": "page_head"}, {}),
        ({"dtype": torch.float16}, {}),
        ({}, {"model_name": "org/other"}),
        ({}, {"tp_rank": 1}),
        ({}, {"tp_size": 4}),
        ({}, {"pp_rank": 1, "pp_size": 2}),
        ({}, {"extra": {"weights": "step-2"}}),
    ],
    ids=str,
)
def test_pages_of_equal_size_and_another_meaning_are_misses(backend, pool, config):
    assert all(backend(host_pool("mha")).batch_set_v1(KEYS, slots(0, 1, 2)))
    other = backend(host_pool("mha", **pool), **config)
    assert (other.batch_exists(KEYS), any(other.batch_get_v1(KEYS, slots(0, 1, 2)))) == (0, False)


def test_all_ranks_share_mla_pages(backend):
    backend(host_pool("mla")).batch_set_v1(KEYS, slots(0, 1, 2))
    assert backend(host_pool("mla"), tp_rank=3, tp_size=4).batch_exists(KEYS) == 3


def test_a_damaged_page_is_a_miss(backend, tmp_path):
    store = backend(host_pool("mha"))
    store.batch_set_v1(KEYS[1:2], slots(1))
    (file,) = tmp_path.rglob("*.page")
    store.batch_set_v1(KEYS, slots(0, 1, 2))
    damage_page(file)
    assert store.batch_get_v1(KEYS, slots(3, 4, 5)) == [True, False, True]
    assert store.batch_get_v1(KEYS, slots(3)) == [False] * 3
    store.clear()
    assert not list(tmp_path.rglob("*.page"))


@pytest.mark.parametrize(
    ("policy", "usable"), [(PoolHitPolicy.ALL_PAGES, [1]), (PoolHitPolicy.TRAILING_PAGES, [1, 3])]
)
def test_a_hit_needs_its_side_pools_pages(backend, policy, usable):
    store, side = backend(host_pool("mha")), host_pool("mha", "layer_first")
    store.register_mem_host_pool_v2(side, PoolName.SWA)
    store.batch_set_v1(KEYS, slots(0, 1, 2))
    store.batch_set_v2([PoolTransfer(PoolName.SWA, slots(0, 2), keys=KEYS[::2])])
    last = PoolTransfer(PoolName.SWA, slots(5), keys=KEYS[2:], hit_policy=policy)
    found = store.batch_exists_v2(KEYS, [last])
    assert (found.kv_hit_pages, found.restorable_prefix_pages) == (usable[-1], usable)
    assert store.batch_get_v2([last]) == {PoolName.SWA: [True]}
    assert torch.equal(contents(side)[5], contents(side)[2])


@pytest.mark.parametrize(
    ("config", "error"),
    [
        ({"extra": {"storage": None}}, pdxfer.InvalidArgument),
        ({"extra": {"storage": "nowhere://x"}}, pdxfer.InvalidArgument),
        ({"unified_suffixes": ["a"]}, pdxfer.Unsupported),
    ],
    ids=str,
)
def test_what_cannot_work_is_refused_at_the_start(backend, config, error):
    with pytest.raises(error):
        backend(host_pool("mha"), **config)


# The model's identity.

LINEAR_ROPE = '{"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 10000.0}}'


@pytest.mark.parametrize(
    ("flags", "hits"),
    [
        ({}, 3),
        ({"context_length": 128}, 3),
        ({"json_model_override_args": LINEAR_ROPE}, 0),
        ({"json_model_override_args": '{"rms_norm_eps": 0.1}'}, 0),
        ({"revision": "v2"}, 0),
        ({"dtype": "float16"}, 0),
        ({"load_format": "dummy"}, 0),
        ({"mm_process_config": {"image": {"max_pixels": 4096}}}, 0),
        ({"kv_cache_dtype": "fp8_e5m2"}, 0),
        ({"speculative_algorithm": "EAGLE"}, 0),
    ],
    ids=str,
)
def test_a_hit_needs_all_that_decides_the_values(backend, tmp_path, flags, hits):
    model = model_folder(tmp_path / "model")
    with server_args(model):
        assert all(backend(host_pool("mha")).batch_set_v1(KEYS, slots(0, 1, 2)))
    with server_args(model, **flags):
        assert backend(host_pool("mha")).batch_exists(KEYS) == hits


def test_two_models_that_are_served_under_one_name_share_pages_only_if_told(backend, tmp_path):
    first, second = model_folder(tmp_path / "first"), model_folder(tmp_path / "second")
    for extra, hits in (({}, 0), ({"model": "the same"}, 3)):
        with server_args(first):
            backend(host_pool("mha"), extra).batch_set_v1(KEYS, slots(0, 1, 2))
        with server_args(second):
            assert backend(host_pool("mha"), extra).batch_exists(KEYS) == hits


def test_released_pages_are_named_in_the_log_and_one_line_adopts_them(backend, tmp_path, caplog):
    """pdxfer 0.1.0 stored stored-v1: KEYS[0], with the values 0 to 255 over and over."""
    shutil.copytree(Path(__file__).with_name("stored-v1"), tmp_path, dirs_exist_ok=True)
    assert backend(host_pool("mha")).batch_exists(KEYS) == 1  # Outside a server nothing changed.
    model, pool = model_folder(tmp_path / "model"), host_pool("mha")
    with server_args(model):
        strict, adopting = backend(host_pool("mha")), backend(pool, {"adopt": True})
    assert [strict.batch_exists(KEYS), strict.batch_exists(KEYS)] == [0, 0]
    assert caplog.text.count('"adopt": true') == 1

    assert adopting.batch_set_v1(KEYS[1:2], slots(1)) == [True]
    assert adopting.batch_exists(KEYS) == 2
    assert adopting.batch_get_v1(KEYS, slots(3, 4, 5)) == [True, True, False]
    pages = contents(pool)
    assert torch.equal(pages[3].float(), torch.arange(len(pages[3])) % 256)
    assert torch.equal(pages[4], pages[1])
    # What it stored has its identity, so another model cannot adopt that.
    with server_args(model, json_model_override_args=LINEAR_ROPE):
        assert backend(host_pool("mha"), {"adopt": True}).batch_exists(KEYS[1:]) == 0


@pytest.mark.parametrize("call", ["get", "put"])
def test_a_call_returns_only_once_the_store_has_let_go_of_the_pages(backend, monkeypatch, call):
    """The file store stands in for Mooncake's client, which gives up only after a minute."""
    gave_up, released = threading.Event(), Future()

    def give_up(*_):
        gave_up.set()
        raise BuffersInUse("The transfer timed out.", released)

    monkeypatch.setattr(FileStorage, call, give_up)
    one = backend(host_pool("mha"))
    with ThreadPoolExecutor() as threads:
        move = one.batch_get_v1 if call == "get" else one.batch_set_v1
        moved = threads.submit(move, KEYS, slots(0, 1, 2))
        assert gave_up.wait(30)
        time.sleep(0.1)
        returned_early = moved.done()
        released.set_result(None)
        assert (returned_early, moved.result(30)) == (False, [False] * 3)


# Side pools.


def side_pool(kind):
    if kind == "mamba":
        states = MambaStateBufferInfo(
            temporal=torch.zeros(2, 4, 2, 8, 8), conv=(torch.zeros(2, 4, 16, 3),)
        )
        pool = MambaPoolHost(states, 2, 0, device_capacity=4, pin_memory=False, layout="page_first")
    elif kind == "v4":
        layers = [torch.zeros(4, 584, dtype=torch.uint8) for _ in range(LAYERS)]
        pool = DeepSeekV4PagedHostPool("c4", layers, 584, 8, PAGE, "page_first", pin_memory=False)
    else:
        return host_pool(kind)
    for memory in pool.get_hybrid_pool_buffer():
        if memory.numel():
            memory.view(torch.uint8).random_()
    return pool


def page_of(pool, page):
    return pool.get_data_page(page * pool.page_size).view(torch.uint8)


def back_up(one, config, transfer, pool):
    """Stores what SGLang's controller would store from this rank."""
    controller = SimpleNamespace(
        backup_skip=not config.is_storage_writer,
        storage_backend_type="dynamic",
        storage_backend=one,
        mem_pool_host=SimpleNamespace(entry_map={transfer.name: SimpleNamespace(host_pool=pool)}),
    )
    if HybridCacheController.should_backup(controller, transfer):
        assert one.batch_set_v2([transfer]) == {transfer.name: [True] * 3}
    if config.is_storage_writer:
        assert all(one.batch_set_v1(KEYS, slots(0, 1, 2)))


def test_under_mla_every_rank_hits_and_gets_its_own_side_pages(store, backend):
    pools = [
        (PoolName.DRAFT, "mha", "by rank"),
        (PoolName.MAMBA, "mamba", "by rank"),
        (PoolName.DRAFT_SWA, "mla", "shared"),
        (PoolName.DRAFT_INDEXER, "v4", "shared"),
        (PoolName.INDEXER_SCALE, "v4", "shared"),
        (PoolName.SWA, "mla", "shared"),
    ]
    ranks = [backend(host_pool("mla"), store, tp_rank=rank) for rank in (0, 1)]
    for name, kind, stored in pools:
        sides = [side_pool(kind) for _ in ranks]
        first_three, next_three = torch.arange(6 * sides[0].page_size).chunk(2)
        for one, side in zip(ranks, sides, strict=True):
            one.register_mem_host_pool_v2(side, name)
            back_up(one, one._config, PoolTransfer(name, first_three, keys=KEYS), side)
        for one, side in zip(ranks, sides, strict=True):
            assert one.batch_exists_v2(KEYS, [PoolTransfer(name)]).kv_hit_pages == 3, name
            assert all(one.batch_get_v2([PoolTransfer(name, next_three, keys=KEYS)])[name])
            writer = side if stored == "by rank" else sides[0]
            assert torch.equal(page_of(side, 5), page_of(writer, 2)), name


def test_deepseek_v4_hits_by_its_side_pools_alone(store, backend):
    name, sides = PoolName.DEEPSEEK_V4_C4, [side_pool("v4"), side_pool("v4")]
    writer, reader = ranks = [
        backend(
            LogicalHostPool(TOKENS, PAGE, "page_first"), store, tp_rank=at, rank_replicated=True
        )
        for at in (0, 1)
    ]
    for one, side in zip(ranks, sides, strict=True):
        one.register_mem_host_pool_v2(side, name)
    assert writer.batch_set_v1(KEYS, slots(0, 1, 2)) == [True] * 3
    assert reader.batch_exists(KEYS) == 0
    assert reader.batch_exists_v2(KEYS, [PoolTransfer(name)]).kv_hit_pages == 0
    writer.batch_set_v2([PoolTransfer(name, slots(0, 1), keys=KEYS[:2])])
    assert reader.batch_exists_v2(KEYS, [PoolTransfer(name)]).kv_hit_pages == 2
    assert reader.batch_get_v1(KEYS[:2], slots(2, 3)) == [True] * 2
    assert reader.batch_get_v2([PoolTransfer(name, slots(2, 3), keys=KEYS[:2])])[name] == [True] * 2
    assert torch.equal(page_of(sides[1], 3), page_of(sides[0], 1))


# Eviction.


@pytest.mark.parametrize("use", ["read", "extended"])
def test_a_capped_store_keeps_the_prefix_that_is_in_use(backend, tmp_path, use):
    one = backend(host_pool("mha"), {"storage": f"file://{tmp_path}?max_bytes=512KiB"})
    one.batch_set_v1(KEYS, slots(0, 1, 2))
    after_prefix = HiCacheStorageExtraInfo(prefix_keys=KEYS if use == "extended" else None)
    for other in range(40):
        assert one.batch_set_v1([f"other{other}"], slots(3), after_prefix) == [True]
        if use == "read":
            assert all(one.batch_get_v1(KEYS, slots(0, 1, 2)))
    assert (one.batch_exists(KEYS), one.exists("other0"), one.exists("other39")) == (3, False, True)


def test_a_full_mooncake_keeps_the_prefix_that_is_in_use(backend):
    with mooncake_master("--default_kv_lease_ttl=500") as address:
        one = backend(host_pool("mha"), {"storage": f"mooncake://{address}?segment=16MiB"})
        one.batch_set_v1(KEYS, slots(0, 1, 2))
        stored, deadline = [], time.monotonic() + 120
        # The segment has room for under 700 pages, and Mooncake evicts in the background.
        while len(stored) < 1200 and time.monotonic() < deadline:
            keys = [f"other{len(stored) + at}" for at in range(4)]
            if all(one.batch_set_v1(keys, slots(3, 4, 5, 6))):
                stored += keys
            assert all(one.batch_get_v1(KEYS, slots(0, 1, 2)))
        assert (len(stored), one.batch_exists(KEYS), one.exists("other0")) == (1200, 3, False)
        one.close()
