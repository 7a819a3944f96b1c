"""Block tables of every kind: their specs, their rows, and their blocks in a pool."""

import dataclasses
import itertools

import numpy as np
import pytest
import torch

import pdxfer
from pdxfer import KVPool, KVSpec, LayerSpec, Shard, TableSpec, TensorSpec
from pdxfer.cache.layout.tables import tables_of
from pdxfer.cache.pool import memory_of

STATE = [
    TensorSpec("ssm", 8, "float32", heads=4, rows=6),
    TensorSpec("conv_x", None, "bf16", heads=32, rows=3),
    TensorSpec("conv_b", None, "bf16", heads=12, rows=3, groups=2),
]
COMPRESSED = TensorSpec("summary", 5, "bf16", table="by6")
HYBRID = KVSpec(
    "test",
    layers=5,
    kv_heads=4,
    head_dim=8,
    block_size=4,
    layout="NHD",
    layer_specs={
        1: LayerSpec(STATE, table="state"),
        2: LayerSpec([TensorSpec("kv", 8, "bf16"), COMPRESSED], window=5),
        3: LayerSpec(cached=False),
        4: LayerSpec(shares=0),
    },
    table_specs={"state": TableSpec("state"), "by6": TableSpec("compressed", ratio=6)},
)
OVERLAID = dataclasses.replace(
    HYBRID,
    table_specs=HYBRID.table_specs
    | {"full": TableSpec(memory="all"), "state": TableSpec("state", memory="all")},
)


def test_each_kind_of_tensor_has_its_shape():
    pool = KVPool(HYBRID, {"full": 9, "state": 2, "window": 3, "by6": 7}, Shard(3, 4))
    assert [{name: t.shape for name, t in pool.layer(i).items()} for i in range(4)] == [
        {"k": (9, 4, 1, 8), "v": (9, 4, 1, 8)},
        {"ssm": (2, 1, 6, 8), "conv_x": (2, 8, 3), "conv_b": (2, 6, 3)},
        {"kv": (3, 4, 8), "summary": (7, 1, 5)},
        {},
    ]
    assert pool.layer(4)["k"] is pool.layer(0)["k"]
    assert [Shard(rank, 4).heads_of(STATE[2]).start for rank in range(4)] == [0, 0, 6, 6]
    assert HYBRID.tables == {"full": None, "state": None, "window": 5, "by6": None}
    assert (HYBRID.blocks_for(13), HYBRID.blocks_for(13, "by6")) == (4, 3)


def test_the_rows_of_a_request():
    tables = tables_of(HYBRID, Shard())
    found = {name: (one.rows(21, 7), one.positions(21, 7)) for name, one in tables.items()}
    assert found == {
        "full": (range(7, 21), range(1, 6)),
        "window": (range(16, 21), range(4, 6)),
        "by6": (range(1, 3), range(1, 3)),
        "state": (range(5, 6), range(5, 6)),
    }
    assert [name for name, table in tables.items() if table.positions(21, 21)] == ["state"]
    assert not any(table.positions(0) for table in tables.values())


def test_a_chunked_window_starts_afresh():
    chunks = HYBRID.table_specs | {"window": TableSpec("window", window=5, chunked=True)}
    table = tables_of(dataclasses.replace(HYBRID, table_specs=chunks), Shard())["window"]
    assert [list(table.rows(tokens)) for tokens in (2, 10, 12)] == [[0, 1], [], [10, 11]]


def test_what_is_known_of_a_block_ends_when_it_changes_hands():
    pool = KVPool(OVERLAID, 4)
    blocks = memory_of(pool).blocks
    pool.alloc(3, "state")
    blocks.state_tokens["state"].update({0: 8, 1: 8, 2: 8, 3: 8})
    watches = [blocks.watch({"state": np.array([block])}) for block in range(4)]
    blocks.hold_for_reading({"state": np.array([0])}).lift()
    pool.alloc(1, "full")
    blocks.hold({"full": np.array([1]), "window": np.array([0])})
    pool.free({"state": [2]})
    assert [watch.lost for watch in watches] == [None, 1, 2, 3]
    assert blocks.state_tokens["state"] == {0: 8}


@pytest.mark.parametrize(("size", "interleave"), [(2, 1), (3, 2), (2, 4)])
def test_context_parallel_ranks_share_out_the_tokens(size, interleave):
    for rank, tokens in itertools.product(range(size), range(30)):
        tables = tables_of(HYBRID, Shard(dcp_rank=rank, dcp_size=size, dcp_interleave=interleave))
        own = [token for token in range(tokens) if token // interleave % size == rank]
        assert tables["full"].rows(tokens) == range(len(own))
        assert own[tables["window"].rows(tokens).start :] == [t for t in own if t >= tokens - 5]
        assert tables["state"].block_tokens == 4


def test_a_request_gets_only_the_blocks_that_each_table_needs():
    assert KVPool(HYBRID, 8).alloc_for(9) == [0, 1, 2]
    pool = KVPool(HYBRID, {"full": 9, "state": 2, "window": 4, "by6": 7})
    ids = pool.alloc_for(13)
    assert ids == {
        "full": [0, 1, 2, 3],
        "state": [-1, -1, -1, 0],
        "window": [-1, -1, 0, 1],
        "by6": [0, 1, 2],
    }
    pool.alloc(1, "state")
    with pytest.raises(pdxfer.OutOfBlocks, match="1 blocks of 'state', and 0 of 2 are free"):
        pool.alloc_for(13)
    with pytest.raises(pdxfer.InvalidBlocks, match="3 cannot be freed"):
        pool.free(ids | {"window": [3]})
    assert (pool.free_blocks_in("full"), pool.blocks_in("full")) == (5, 9)
    pool.free(ids)
    assert [pool.free_blocks_in(table) for table in ids] == [9, 1, 4, 7]


@pytest.mark.parametrize("declared", [True, False])
def test_a_block_that_is_held_in_one_table_is_held_in_all_over_its_memory(declared):
    pool = KVPool(OVERLAID, 4)
    if not declared:
        pool = KVPool.wrap(HYBRID, [pool.layer(layer) for layer in pool.layers])
    pool.layer(0)["k"][2] = 1
    assert [bool(block.any()) for block in pool.layer(1)["ssm"]] == [False, False, True, False]
    memory = memory_of(pool)
    memory.blocks.hold({"state": np.array([0])})
    memory.blocks.hold_for_reading({"state": np.array([1])})
    assert (pool.alloc(2, "full"), pool.alloc(1, "window")) == ([2, 3], [0])
    with pytest.raises(pdxfer.BlocksInUse, match="Block 0"):
        memory.blocks.hold({"full": np.array([0])})
    with pytest.raises(pdxfer.InvalidBlocks, match="also given for 'full'"):
        memory.blocks.hold({"full": np.array([3]), "state": np.array([3])})
    with pytest.raises(pdxfer.InvalidBlocks, match="Give a dict by table"):
        memory.ids_by_table([0])


def test_tables_over_one_memory_may_cut_it_into_blocks_of_different_sizes():
    spec = KVSpec(
        "test",
        layers=2,
        latent_dim=2,
        block_size=4,
        dtype="uint8",
        layer_specs={1: LayerSpec([TensorSpec("s", 8, "uint8", rows=2)], table="state")},
        table_specs={"full": TableSpec(memory="m"), "state": TableSpec("state", memory="m")},
    )
    buffer = torch.zeros(48, dtype=torch.uint8)
    pool = KVPool.wrap(spec, [{"latent": buffer.view(6, 4, 2)}, {"s": buffer.view(3, 2, 8)}])
    assert (pool.alloc(1, "full"), pool.alloc(1, "state")) == ([0], [1])
    assert pool.alloc(3, "full") == [1, 4, 5]


@pytest.mark.parametrize(
    ("make", "says"),
    [
        (lambda: TableSpec("ring"), "kind is 'ring'"),
        (lambda: TableSpec("window"), "needs a window"),
        (lambda: TableSpec("state", ratio=4), "no other kind takes one"),
        (lambda: TableSpec("compressed", 6, ratio=4), "multiple of its ratio, 4"),
        (lambda: TensorSpec("b", None, "bf16", heads=6, rows=3, groups=4), "4 equal groups"),
        (lambda: LayerSpec(STATE, cached=False), "no tensors of its own"),
        (lambda: changed(LayerSpec(STATE)), "'full' is a full table"),
        (lambda: changed(LayerSpec(table="state")), "need `rows`"),
        (lambda: changed(LayerSpec(shares=1)), "must be an earlier layer"),
        (lambda: changed(LayerSpec([dataclasses.replace(COMPRESSED, table="x")])), "lacks"),
        (lambda: dataclasses.replace(HYBRID, layer_specs={}), r"table_specs has \['state'"),
        (lambda: KVPool(HYBRID, {"full": 4}), r"blocks has the tables \['full'\]"),
        (lambda: KVPool(HYBRID, 4).alloc(1, "ssm"), "not 'ssm'"),
    ],
)
def test_a_bad_table_is_named(make, says):
    with pytest.raises(pdxfer.InvalidArgument, match=says):
        make()


def changed(first_layer):
    return dataclasses.replace(HYBRID, layer_specs=HYBRID.layer_specs | {0: first_layer})


def test_a_stage_needs_the_layers_whose_cache_it_shares():
    with pytest.raises(pdxfer.Unsupported, match="Layer 4 shares the cache of layer 0"):
        KVPool(HYBRID, 4, Shard(pp_rank=1, pp_size=2))
    assert KVPool(HYBRID, 4, Shard(pp_size=2, layers=(3, 4))).alloc_for(9) == []
