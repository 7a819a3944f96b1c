"""Block ids and numbers as engines have them: in padded rows, arrays and tensors."""

import numpy as np
import pytest
import reference
import torch

import pdxfer
from pdxfer import KVPool, KVSpec, LayerSpec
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
        [[5, 0], [7], [6, 6]],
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


@pytest.mark.parametrize("row", [[5, 0, 0, 0], [5, -1, -1], [5, 6, -1]])
async def test_padding_is_never_taken_for_a_block(roles, row):
    prefill, decode = roles
    with pytest.raises(pdxfer.InvalidBlocks):
        decode.expect("r", row, TOKENS)
    out = prefill.send("r", row, TOKENS, decode.address)
    with pytest.raises(pdxfer.InvalidBlocks, match="Trailing 0s and -1s count as padding"):
        out.layer(0)
    await out.abort()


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
