"""The hierarchical cache under a pool on a GPU."""

import pytest
import torch

import pdxfer
from gpu import ranks
from gpu.cases import placed, write_slowly
from gpu.ranks import BLOCKS, DST_IDS, SPEC, SRC_IDS, TOKENS


@pytest.mark.parametrize(
    ("layout", "pin"), [("page_first", True), ("layer_first", True), ("page_first_direct", False)]
)
async def test_blocks_of_a_slow_producer_come_back_from_the_host(device, layout, pin):
    pool, tokens = pdxfer.KVPool(SPEC, BLOCKS, device=device), list(range(TOKENS))
    computed = [
        (pool.layer(layer)[name], placed(values, "gpu"))
        for layer in pool.layers
        for name, values in ranks.values(pool, layer).items()
    ]
    async with pdxfer.TieredCache(pool, layout=layout, page_size=160, pin=pin) as cache:
        with torch.cuda.stream(torch.cuda.Stream()):
            for pair in computed:
                write_slowly(*pair)
            saving = cache.save(tokens, SRC_IDS)
        assert await saving == TOKENS
        for tensor, _ in computed:
            tensor.zero_()
        assert await cache.load(tokens, DST_IDS) == TOKENS
    assert all(ranks.holds(pool, layer) for layer in pool.layers)
