"""States, compressed rows and context parallelism, in the cases that random draws would miss."""

import asyncio
import contextlib
import dataclasses

import pytest
import reference
from children import eventually

import pdxfer
from pdxfer import KVPool, KVSpec, LayerSpec, Shard, TableSpec, TensorSpec
from pdxfer.cache.pool import memory_of
from pdxfer.transport import peers


def hybrid(*state, **tables):
    """A state layer, an attention layer, one that shares its cache, and one with none."""
    layers = {
        0: LayerSpec(state, table="state"),
        2: LayerSpec(shares=1),
        3: LayerSpec(cached=False),
    }
    tables = {"state": TableSpec("state")} | tables
    return KVSpec("test", 4, 4, 8, layer_specs=layers, table_specs=tables)


SMALL = hybrid(TensorSpec("ssm", 8, "float32", heads=4, rows=6))
IDS = {"full": [3, 0, 2], "state": [-1, -1, 1]}
TOKENS = 40


@contextlib.asynccontextmanager
async def pair(src_spec=SMALL, dst_spec=SMALL, **options):
    async with (
        pdxfer.Prefill(KVPool(src_spec, 4), **options) as prefill,
        pdxfer.Decode(reference.paint(KVPool(dst_spec, 4))) as decode,
    ):
        yield prefill, decode


@pytest.mark.parametrize(
    "state",
    [
        TensorSpec("ssm", 128, "float32", heads=72, rows=128),
        TensorSpec("ssm", 128 * 128, "float32", heads=24, rows=1),
    ],
    ids=["more than a batch", "a row larger than a slot"],
)
async def test_a_state_of_several_mib_is_resharded_with_checksums(lane, state):
    spec = hybrid(state, TensorSpec("conv", None, "bf16", heads=36 << 10, rows=3))
    blocks = {"full": 4, "state": 2}
    pools = [reference.paint(KVPool(spec, blocks, Shard(rank, 2))) for rank in range(2)]
    async with (
        pdxfer.Prefill(KVPool(spec, blocks), checksums=True, **lane) as prefill,
        pdxfer.Decode(pools[0]) as first,
        pdxfer.Decode(pools[1]) as second,
    ):
        incoming = [decode.expect("r", IDS, TOKENS) for decode in (first, second)]
        out = await reference.send(prefill, "r", IDS, TOKENS, [first.address, second.address])
        await asyncio.gather(*(each.done() for each in incoming))
    assert list(out.stats.lanes) == [lane["lane"]]
    for pool in pools:
        reference.assert_holds(pool, (IDS, TOKENS))


async def test_a_state_is_read_only_after_its_last_token(lane):
    ids = IDS | {"state": [1, 1, 1]}
    async with pair(**lane) as (prefill, decode):
        incoming = decode.expect("r", ids, TOKENS)
        async with prefill.send("r", ids, TOKENS, decode.address) as out:
            reference.write(prefill.pool, ids, TOKENS, end=39)
            out.layer(0, end=39)
            reference.write(prefill.pool, ids, TOKENS, layers=[1])
            out.layer(1)
            await incoming.layer(2)  # It shares layer 1, which the engine takes after layer 0.
            assert incoming.has_layer(3)
            assert not incoming.has_layer(0)
            reference.write(prefill.pool, ids, TOKENS, layers=[0])
            out.layer(0, start=39)
        await incoming.done()
    reference.assert_holds(decode.pool, (ids, TOKENS))


async def test_decode_allocates_one_block_for_a_state_and_a_full_hit_still_moves_it():
    pool = reference.paint(KVPool(SMALL, {"full": 4, "state": 1}))
    async with pdxfer.Prefill(KVPool(SMALL, 4)) as prefill, pdxfer.Decode(pool) as decode:
        sending = asyncio.create_task(reference.send(prefill, "r", IDS, TOKENS, decode.address))
        async with await (await decode.offer()).grant(cached_tokens=TOKENS) as incoming:
            await incoming.done()
            assert incoming.block_ids == {"full": [0, 1, 2], "state": [-1, -1, 0]}
            assert pool.free_blocks_in("state") == 0
            assert memory_of(pool).blocks.arrived_states == {"state": {0: TOKENS}}
        assert (await sending).stats.bytes == 4 * 6 * 8 * 4
    assert (pool.free_blocks_in("full"), pool.free_blocks_in("state")) == (4, 1)
    reference.assert_holds(pool, (incoming.block_ids, TOKENS, 0, TOKENS))


async def test_a_state_without_its_block_is_refused_with_advice():
    async with pair() as (prefill, decode):
        with pytest.raises(pdxfer.InvalidBlocks, match="A state is in the last of them"):
            decode.expect("r", IDS | {"state": [1]}, TOKENS)
        out = prefill.send("r", IDS | {"state": [1]}, TOKENS, decode.address)
        out.layer(0, end=39)
        with pytest.raises(pdxfer.InvalidBlocks, match="40 tokens need 3 blocks of 16, and 1 were"):
            out.layer(0, start=39)
        await out.abort()


async def test_the_blocks_of_a_cached_prefix_need_no_ids():
    async with pair(SMALL, SMALL) as (_, decode):
        with pytest.raises(pdxfer.InvalidBlocks, match="-1"):
            decode.expect("r", [-1, -1, 2], TOKENS, cached_tokens=20)
        assert decode.expect("r", [-1, -1, 2], TOKENS, cached_tokens=32).block_ids == [-1, -1, 2]


async def test_a_block_of_an_overlaid_memory_serves_one_table_at_a_time():
    spec = hybrid(
        *SMALL.layer(0).tensors, full=TableSpec(memory="m"), state=TableSpec("state", memory="m")
    )
    async with pair(spec, spec) as (_, decode):
        for cached in (0, 16):
            with pytest.raises(pdxfer.InvalidBlocks, match="lies over the same memory"):
                decode.expect("r", IDS | {"state": [-1, -1, 3]}, TOKENS, cached)
        decode.expect("r", {"full": [0], "state": [1]}, 16)
        with pytest.raises(pdxfer.BlocksInUse, match="Block 1"):
            decode.expect("other", {"full": [1], "state": [2]}, 16)


async def test_under_an_opaque_layout_a_table_of_plain_rows_may_differ_in_block_size(lane):
    src = dataclasses.replace(
        hybrid(*SMALL.layer(0).tensors, full=TableSpec(opaque=False)), layout="opaque:engine"
    )
    dst, ids = dataclasses.replace(src, block_size=32), {"full": [2, 1], "state": [-1, 3]}
    async with pair(src, dst, **lane) as (prefill, decode):
        incoming = decode.expect("r", ids, TOKENS, cached_tokens=5)
        await reference.send(prefill, "r", IDS, TOKENS, decode.address)
        await incoming.done()
    reference.assert_holds(decode.pool, (ids, TOKENS, 0, 5))


async def test_a_prefix_that_an_opaque_prefill_cannot_skip_fails_only_its_request():
    src = dataclasses.replace(SMALL, layout="opaque:engine")
    dst = dataclasses.replace(src, table_specs=src.table_specs | {"full": TableSpec(opaque=False)})
    async with pair(src, dst) as (prefill, decode):
        await prefill.connect(decode.address)
        async with decode.expect("r", IDS, TOKENS, cached_tokens=5):
            with pytest.raises(pdxfer.Unsupported, match="only whole blocks of 16"):
                await reference.send(prefill, "r", IDS, TOKENS, decode.address)
        assert prefill.is_connected(decode.address)
        assert decode.pool.free_blocks == 4


async def test_opaque_blocks_go_whole_to_context_parallel_ranks_in_turn(lane):
    spec = KVSpec.mla("test", 2, 8, layout="opaque:engine")
    shards = [Shard(rank, 2, dcp_rank=rank, dcp_size=2, dcp_interleave=16) for rank in range(2)]
    pools = [reference.paint(KVPool(spec, 4, shard)) for shard in shards]
    async with (
        pdxfer.Prefill(KVPool(spec, 4), **lane) as prefill,
        pdxfer.Decode(pools[0]) as first,
        pdxfer.Decode(pools[1]) as second,
        pdxfer.Decode(KVPool(spec, 4, Shard(dcp_size=2))) as by_token,
    ):
        with pytest.raises(pdxfer.Unsupported, match=r"dcp_interleave is 1, .* blocks of 16"):
            await prefill.connect(by_token.address)
        with pytest.raises(pdxfer.InvalidArgument, match="tp_rank 1 of 2, dcp_rank 1 of 2"):
            await reference.send(prefill, "half", [2, 0, 1], 48, first.address)
        incoming = [decode.expect("r", [3, 1], TOKENS) for decode in (first, second)]
        await reference.send(prefill, "r", [2, 0, 1], TOKENS, [first.address, second.address])
        await asyncio.gather(*(each.done() for each in incoming))
    for pool in pools:
        reference.assert_holds(pool, ([3, 1], 48))


async def test_stages_without_a_cache_finish_however_late_they_come():
    shards = [Shard(pp_size=2, layers=(0, 3)), Shard(pp_rank=1, pp_size=2, layers=(3, 4))]
    async with (
        pdxfer.Prefill(KVPool(SMALL, 4, shards[0]), "127.0.0.1:0") as busy,
        pdxfer.Prefill(KVPool(SMALL, 4, shards[1]), "127.0.0.1:0") as idle,
        pdxfer.Decode(KVPool(SMALL, 4, shards[0])) as first,
        pdxfer.Decode(KVPool(SMALL, 4, shards[1])) as last,
    ):
        source = [busy.address, idle.address]
        incoming = first.expect("r", IDS, TOKENS, source=source)
        eventually(idle.wanted, "decode asks")
        await reference.send(busy, "r", IDS, TOKENS)
        await incoming.done()
        eventually(lambda: not idle.wanted(), "decode stops asking")
        assert (await reference.send(idle, "r", IDS, TOKENS)).stats.bytes == 0
        await last.expect("r", IDS, TOKENS, source=source).done()


def with_table(table):
    return KVSpec.mla("test", 1, 8, table_specs={"full": table})


@pytest.mark.parametrize(
    ("ours", "theirs", "says"),
    [
        (SMALL, hybrid(TensorSpec("ssm", 8, "float32", heads=4, rows=7)), "rows=7.*rows=6"),
        (
            with_table(TableSpec("compressed", ratio=4)),
            with_table(TableSpec("compressed", ratio=8)),
            "compressed by 8.*compressed by 4",
        ),
        (
            with_table(TableSpec("window", window=8)),
            with_table(TableSpec("window", window=8, chunked=True)),
            "chunked window",
        ),
        (
            SMALL,
            dataclasses.replace(SMALL, layer_specs=SMALL.layer_specs | {2: LayerSpec(shares=0)}),
            "shared cache in layer 2",
        ),
    ],
)
async def test_tables_that_differ_are_named_at_the_first_contact(ours, theirs, says):
    async with pair(ours, theirs) as (prefill, decode):
        with pytest.raises(pdxfer.SpecMismatch, match=says):
            await prefill.connect(decode.address)


async def test_a_feature_of_a_later_release_is_refused_by_name(monkeypatch):
    """`make compat-check` has the reverse, with the real first release."""
    async with pdxfer.Prefill(KVPool(SMALL, 4)) as prefill:
        monkeypatch.setattr(peers, "features_of", lambda rank: ["ring tables"])
        async with pdxfer.Decode(KVPool(SMALL, 4)) as decode:
            with pytest.raises(pdxfer.Unsupported, match="ring tables"):
                await prefill.connect(decode.address)
