"""The storage back end, made by SGLang's real factory, on its real host pools."""

import hashlib

import pytest
import torch
from sglang.srt.mem_cache.device_pool_info import (
    KVBufferLayout,
    KVBuffers,
    MHABufferInfo,
    MLABufferInfo,
)
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorageConfig,
    PoolHitPolicy,
    PoolName,
    PoolTransfer,
)
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost
from sglang.srt.mem_cache.storage.backend_factory import StorageBackendFactory

import pdxfer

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
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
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
