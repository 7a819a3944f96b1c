"""Specs, shards and pools."""

import asyncio
import dataclasses
import gc
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import pdxfer
from pdxfer import KVPool, KVSpec, LayerSpec, Shard
from pdxfer.waiting import Monitor

SPEC = KVSpec("test", layers=2, kv_heads=4, head_dim=8, block_size=16, dtype="float16")


def shapes(pool, layer=0):
    return {name: (*tensor.shape, tensor.dtype) for name, tensor in pool.layer(layer).items()}


def test_shapes_follow_the_layout_and_the_shard():
    spec = dataclasses.replace(SPEC, scales=True, v_head_dim=6)
    assert shapes(KVPool(spec, 3, Shard(1, 2))) == {
        "k": (3, 2, 16, 8, torch.float16),
        "v": (3, 2, 16, 6, torch.float16),
        "k_scale": (3, 2, 16, torch.float32),
        "v_scale": (3, 2, 16, torch.float32),
    }
    assert shapes(KVPool(dataclasses.replace(SPEC, layout="nhd"), 3))["k"][:4] == (3, 16, 4, 8)
    mla = KVSpec.mla(model="test", layers=1, latent_dim=576, block_size=64)
    assert shapes(KVPool(mla, 3, Shard(5, 8))) == {"latent": (3, 64, 576, torch.bfloat16)}


def test_heads_are_replicated_and_stages_are_uneven():
    two_heads = dataclasses.replace(SPEC, kv_heads=2).layer(0).tensors[0]
    assert [list(Shard(rank, 4).heads_of(two_heads)) for rank in range(4)] == [[0], [0], [1], [1]]
    spec = dataclasses.replace(SPEC, layers=7, draft_layers=1)
    stages = [KVPool(spec, 1, Shard(pp_rank=rank, pp_size=3)).layers for rank in range(3)]
    assert stages == [range(3), range(3, 5), range(5, 8)]
    assert KVPool(spec, 1, Shard(pp_size=2, layers=(2, 4))).layers == range(2, 4)


def test_alloc_and_free_agree_with_a_set():
    rng, pool, taken = random.Random(0), KVPool(SPEC, 200), set()
    for _ in range(500):
        if rng.random() < 0.5:
            count = rng.randint(0, pool.free_blocks)
            ids = pool.alloc(count)
            assert ids == sorted(set(range(200)) - taken)[:count]
            taken |= set(ids)
        else:
            ids = rng.sample(sorted(taken), rng.randint(0, len(taken)))
            pool.free(rng.choice([list, np.array, torch.tensor])(ids))
            taken -= set(ids)
        assert pool.free_blocks == 200 - len(taken)


@pytest.mark.parametrize(
    ("ids", "says"), [([0, 3], "not allocated"), ([1, 1], "more than once"), ([0, 4], "outside")]
)
def test_a_bad_free_changes_nothing(ids, says):
    pool = KVPool(SPEC, 4)
    pool.alloc(2)
    with pytest.raises(pdxfer.InvalidBlocks, match=says):
        pool.free(ids)
    with pytest.raises(pdxfer.OutOfBlocks, match="3 blocks were asked for, and 2 of 4"):
        pool.alloc(3)
    pool.free([0, 1])
    assert pool.free_blocks == 4


def test_a_tensor_outlives_its_pool():
    keys = KVPool(SPEC, 4).layer(0)["k"]
    gc.collect()
    assert keys.fill_(2).sum() == 2 * keys.numel()


def test_a_pool_larger_than_the_machine_is_refused():
    with pytest.raises(pdxfer.OutOfMemory, match=r"needs [\d,]+ bytes, and [\d,]+ are available"):
        KVPool(dataclasses.replace(SPEC, layers=1000, head_dim=4096), 1 << 20)


def test_wrap_uses_the_tensors_where_they_are():
    both = torch.zeros(2, 2, 5, 4, 16, 8, dtype=torch.float16)
    pool = KVPool.wrap(SPEC, [{"k": layer[0], "v": layer[1]} for layer in both])
    assert (pool.blocks, pool.layer(1)["v"].data_ptr()) == (5, both[1, 1].data_ptr())


def test_block_tables_may_differ_in_size():
    spec = dataclasses.replace(SPEC, layer_specs={1: LayerSpec(window=16)})
    pool = KVPool.wrap(spec, [KVPool(SPEC, blocks).layer(0) for blocks in (9, 3)])
    assert pool.alloc(pool.free_blocks) == [0, 1, 2]


GOOD = torch.zeros(5, 4, 16, 8, dtype=torch.float16)


@pytest.mark.parametrize(
    ("layer", "error", "says"),
    [
        ({"k": GOOD}, pdxfer.InvalidArgument, r"needs a dict of \['k', 'v'\], and has \['k'\]"),
        (
            {"k": GOOD, "v": GOOD.float()},
            pdxfer.InvalidArgument,
            "torch.float32, and the spec says",
        ),
        (
            {"k": GOOD, "v": GOOD[:, :2]},
            pdxfer.InvalidArgument,
            r"\(5, 2, 16, 8\).*\(5, 4, 16, 8\)",
        ),
        ({"k": GOOD, "v": GOOD[:3]}, pdxfer.InvalidArgument, "has 3 blocks"),
        ({"k": GOOD, "v": GOOD.numpy()}, pdxfer.InvalidArgument, "ndarray"),
        ({"k": GOOD, "v": GOOD.mT.contiguous().mT}, pdxfer.Unsupported, "must be adjacent"),
        ({"k": GOOD, "v": GOOD[:1].expand_as(GOOD)}, pdxfer.Unsupported, "rows overlap"),
        ({"k": GOOD, "v": GOOD.to("meta")}, pdxfer.Unsupported, "one device"),
    ],
)
def test_a_view_that_cannot_be_described_is_refused(layer, error, says):
    with pytest.raises(error, match=says):
        KVPool.wrap(SPEC, [{"k": GOOD.clone(), "v": GOOD.clone()}, layer])


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"layers": 0}, "layers is 0"),
        ({"block_size": 1.5}, "block_size is 1.5"),
        ({"dtype": "int4"}, "dtype 'int4'"),
        ({"layout": "DNH"}, "layout is 'DNH'"),
        ({"head_dim": None}, "head_dim=None"),
        ({"latent_dim": 4}, "latent_dim=4"),
        ({"side_tensors": pdxfer.TensorSpec("x", 4, "bf16")}, "must be a list of TensorSpecs"),
        ({"layer_specs": [LayerSpec()]}, "layer_specs is .* must be a dict by layer"),
        ({"tensor_scales": 0.5}, "tensor_scales is 0.5"),
        ({"layer_specs": {2: LayerSpec()}}, "a layer in layer_specs is 2"),
        ({"layer_specs": {0: LayerSpec(window=4), 1: LayerSpec(window=8)}}, "windows 4 and 8"),
    ],
)
def test_a_bad_spec_names_the_field(change, says):
    with pytest.raises(pdxfer.InvalidArgument, match=says):
        dataclasses.replace(SPEC, **change)


def test_threads_that_allocate_at_once_get_different_blocks():
    pool = KVPool(dataclasses.replace(SPEC, layer_specs={1: LayerSpec(window=16)}), 400)
    with ThreadPoolExecutor(4) as threads:
        taken = [block for ids in threads.map(pool.alloc, [2] * 200) for block in ids]
    assert sorted(taken) == list(range(400))


async def test_callers_that_wait_for_blocks_are_served_in_turn():
    pool = KVPool(SPEC, 4)
    taken = pool.alloc(4)
    large, cancelled, small = (asyncio.create_task(pool.alloc_when_free(n)) for n in (3, 4, 1))
    pool.free(taken[:2])
    await asyncio.sleep(0.01)
    assert not small.done(), "it passed those before it"
    cancelled.cancel()
    await asyncio.to_thread(pool.free, taken[2:])
    assert (await large, await small) == ([0, 1, 2], [3])


async def test_a_freed_block_wakes_only_the_first_in_line(monkeypatch):
    looks, holds = [], Monitor._holds
    monkeypatch.setattr(Monitor, "_holds", lambda *given: (looks.append(1), holds(*given))[1])
    pool = KVPool(SPEC, 1)
    taken = pool.alloc(1)
    waiters = [asyncio.create_task(pool.alloc_when_free(1)) for _ in range(100)]
    await asyncio.sleep(0)
    for waiter in waiters:
        pool.free(taken)
        taken = await waiter
    assert len(looks) < 4 * len(waiters)


def test_waiting_for_blocks_has_a_deadline():
    pool = KVPool(SPEC, 4)
    assert pdxfer.blocking(pool.alloc_when_free(3, timeout=0)) == [0, 1, 2]
    with pytest.raises(pdxfer.OutOfBlocks, match=r"1 of 4 are free after 0\.01 s"):
        pdxfer.blocking(pool.alloc_when_free(2, timeout=0.01))
    with pytest.raises(pdxfer.OutOfBlocks, match="5 blocks were asked for"):
        pdxfer.blocking(pool.alloc_when_free(5, timeout=1000))
    assert pool.alloc(1) == [3]


def test_tensors_from_a_generator_are_kept():
    tensor = pdxfer.TensorSpec("indexer", 4, "bf16")
    assert dataclasses.replace(SPEC, side_tensors=iter([tensor])).layer(0).tensors[-1] == tensor
    assert LayerSpec(iter([tensor])).tensors == (tensor,)


def test_wrap_needs_a_list_of_layers():
    with pytest.raises(pdxfer.InvalidArgument, match="layers is a generator"):
        KVPool.wrap(SPEC, ({"k": GOOD, "v": GOOD} for _ in range(2)))
