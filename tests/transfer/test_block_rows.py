"""Block ids and numbers as engines have them: in padded rows, arrays and tensors."""

import itertools
import random
from collections import Counter

import numpy as np
import pytest
import reference
import torch

import pdxfer
from pdxfer import KVPool, KVSpec, LayerSpec, Shard, TableSpec, TensorSpec
from pdxfer.cache.layout.tables import Table
from pdxfer.prefill import source_ids

SPEC = KVSpec(
    "test", layers=2, kv_heads=1, head_dim=8, block_size=4, layer_specs={1: LayerSpec(window=3)}
)
TOKENS = 10


@pytest.fixture
async def roles():
    async with (
        pdxfer.Prefill(KVPool(SPEC, 8)) as prefill,
        pdxfer.Decode(reference.paint(KVPool(SPEC, 8))) as decode,
    ):
        yield prefill, decode


@pytest.mark.parametrize(
    ("blocks", "row"),
    [
        ([1, 2, 3], torch.tensor([1, 2, 3, 0, 0], dtype=torch.int32)),
        ([1, 2, 3], [1, 2, 3, -1, -1]),
        ([1, 2, 3], np.array([1, 2, 3, 2**32 - 1], np.uint32)),
        ([1, 2, 3], [*torch.tensor([1, 2, 3, 3, 3])]),
        ([0, 2, 3], [0, 2, 3, 0, 0]),
        ([1, 2, 0], [1, 2, 0, 0, 0]),
        ([1, 2, 0], [1, 2, 0, -1]),
    ],
)
async def test_what_follows_a_requests_blocks_is_neither_read_written_nor_held(roles, blocks, row):
    prefill, decode = roles
    incoming = decode.expect("r", row, np.int32(TOKENS), torch.tensor(0))
    reference.write(prefill.pool, blocks, TOKENS)
    async with prefill.send("r", row, torch.tensor(TOKENS), decode.address) as out:
        assert [role.pool.free_blocks_in("full") for role in roles] == [5, 5]
        for layer in torch.arange(2):
            out.layer(layer, np.int64(0), torch.tensor(TOKENS))
    await incoming.layer(torch.tensor(1))
    await incoming.done()
    assert incoming.block_ids == blocks
    reference.assert_holds(decode.pool, (blocks, TOKENS))


@pytest.mark.parametrize(
    "rows",
    [
        [[5, -1, -1, -1], [0, -1], [-1], [7, -1, -1]],
        [[5, 0, 0, 0], [0, 7, 0, 0]],
        [[5, 0], [7]],
        [[5], [0], [7, 6]],
        [[5, 0], [7, 6]],
        [[5, 0], [7], [6, 4]],
    ],
)
async def test_each_chunk_may_be_padded(roles, rows):
    prefill, decode = roles
    incoming = decode.expect("r", [1, 2, 3], TOKENS)
    reference.write(prefill.pool, [5, 0, 7], TOKENS)
    async with prefill.send("r", rows[0], TOKENS, decode.address) as out:
        out.layer(0, end=4)
        for row in rows[1:]:
            out.extend(row)
        out.layer(0, start=4)
        out.layer(1)
    await incoming.done()
    reference.assert_holds(decode.pool, ([1, 2, 3], TOKENS))


@pytest.mark.parametrize(
    "rows",
    [
        [torch.tensor([5, 0]), torch.tensor([6, 7])],
        [[5, 0], [6, 7, 0]],
        [[5, 0], [6, 7, -1]],
        [[5, 0, 0], [6, 0], [7]],
    ],
)
async def test_a_zero_that_may_be_padding_is_refused_once_the_ids_are_too_many(roles, rows):
    prefill, decode = roles
    out = prefill.send("r", rows[0], TOKENS, decode.address)
    for row in rows[1:-1]:
        out.extend(row)
    with pytest.raises(pdxfer.InvalidBlocks, match="not clear whether those were padding"):
        out.extend(rows[-1])
    await out.abort()


def test_lists_without_padding_are_read_as_they_stand_however_many_ids_they_spare():
    for seed in range(1000):
        rng = random.Random(seed)
        table, tokens = one_table(rng), rng.randint(1, 8)
        ids = rng.sample(range(12), tokens + rng.randint(0, 4))
        recycled = rng.randint(0, table.positions(tokens).start)
        ids[:recycled] = [-1] * recycled
        source, read = source_ids.SourceIds(table, 12, tokens), {}
        cuts = sorted(rng.choices(range(len(ids) + 1), k=rng.randint(1, 3)))
        for start, end in itertools.pairwise([0, *cuts, len(ids)]):
            row = np.array(ids[start:end], np.int64)
            source.add(addition := source.check(row, source.positions, is_array=False))
            read.update(enumerate(addition.live.tolist(), addition.position))
        source.require(tokens)
        assert read == {at: ids[at] for at in source.positions}, seed


@pytest.mark.parametrize("row", [[5, 0, 0, 0], [5, -1, -1], [5, 6, -1]])
async def test_padding_is_never_taken_for_a_block(roles, row):
    prefill, decode = roles
    with pytest.raises(pdxfer.InvalidBlocks):
        decode.expect("r", row, TOKENS)
    out = prefill.send("r", row, TOKENS, decode.address)
    with pytest.raises(pdxfer.InvalidBlocks, match="Trailing 0s and -1s count as padding"):
        out.layer(0)
    await out.abort()


def one_table(rng):
    kind = rng.choice(["full", "window", "state"])
    table = TableSpec(kind, 1, window=rng.randint(1, 6) if kind == "window" else None)
    tensor = TensorSpec("t", 1, "uint8", rows=1 if kind == "state" else None)
    layers = {0: LayerSpec([tensor], table="t")}
    return Table.of(KVSpec("test", 1, layer_specs=layers, table_specs={"t": table}), Shard(), "t")


def test_however_rows_are_padded_the_right_blocks_are_read_or_none():
    outcomes = Counter()
    for seed in range(4000):
        rng = random.Random(seed)
        table, tokens, filler = one_table(rng), rng.randint(1, 10), rng.choice([0, -1])
        # An engine that pads with 0 keeps that block for the purpose.
        ids = rng.sample(range(filler + 1, 12), tokens)
        recycled = rng.randint(0, table.positions(tokens).start)
        ids[:recycled] = [filler] * recycled
        source, read = source_ids.SourceIds(table, 12, tokens), {}
        cuts = sorted(rng.choices(range(tokens + 1), k=rng.randint(0, 3)))
        is_clear = True
        try:
            for start, end in itertools.pairwise([0, *cuts, tokens]):
                padding = rng.choice([0, 2, 3, 1 if start < end else 0])
                is_clear &= not padding or (end > max(start, recycled) and (filler or padding > 1))
                row = np.array(ids[start:end] + [filler] * padding, np.int64)
                source.add(addition := source.check(row, source.positions))
                read.update(enumerate(addition.live.tolist(), addition.position))
                if end == tokens or (rng.random() < 0.5 and end > source.tokens_covered()):
                    source.require(end)
        except pdxfer.InvalidBlocks:
            assert not is_clear or not filler, seed
            outcomes["refused"] += 1
        else:
            assert read == {at: ids[at] for at in source.positions}, seed
            outcomes["read"] += 1
    assert outcomes["read"] > 2 * outcomes["refused"] > 0


async def test_a_bad_chunk_is_refused_whole(roles):
    prefill, decode = roles
    incoming = decode.expect("r", [1, 2, 3], TOKENS)
    reference.write(prefill.pool, [5, 6, 7], TOKENS)
    async with prefill.send("r", {"full": [5], "window": [-1]}, TOKENS, decode.address) as out:
        with pytest.raises(pdxfer.InvalidBlocks, match="5 is given more than once"):
            out.extend([6, 5])
        with pytest.raises(pdxfer.InvalidBlocks, match="8 is outside the pool"):
            out.extend({"full": [3, 4], "window": [3, 8]})
        out.extend([6, 7])
        out.layer(0)
        out.layer(1)
    await incoming.done()
    reference.assert_holds(decode.pool, ([1, 2, 3], TOKENS))


async def test_extend_checks_each_id_once(monkeypatch):
    checked, check = [], source_ids.check_in_pool
    monkeypatch.setattr(
        source_ids, "check_in_pool", lambda ids, blocks: (checked.extend(ids), check(ids, blocks))
    )
    async with pdxfer.Prefill(
        KVPool(KVSpec.mla("test", 1, 1, block_size=1), 200), "127.0.0.1:0"
    ) as prefill:
        out = prefill.send("r", [], 200)
        for first in range(0, 200, 10):
            out.extend(range(first, first + 10))
        await out.abort()
    assert checked == list(range(200))


def test_a_pool_takes_back_a_padded_row():
    pool = KVPool(SPEC, np.int64(8))
    row = torch.full((6,), -1)
    row[:3] = torch.tensor(pool.alloc_for(torch.tensor(TOKENS)))
    pool.free(row)
    assert pool.free_blocks == 8
