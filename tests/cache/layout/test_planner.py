"""The planner and the CPU executor, against plain torch indexing."""

import random

import numpy as np
import pytest
import torch

import pdxfer
from pdxfer import _native
from pdxfer.cache.layout.planner import Pairing, View


def random_side(rng, heads, width, tokens):
    """A padded, permuted and unaligned tensor, as [block, token, head, byte], with its buffer."""
    block_size = rng.choice([1, 2, 3, 16, 64])
    needed = -(-tokens // block_size)
    sizes = [needed + rng.randint(0, 3), block_size, heads]
    strides, reach = [0, 0, 0], width
    for axis in rng.sample(range(3), 3):
        strides[axis] = reach + rng.choice([0, 0, 0, 1, 64])
        reach = strides[axis] * sizes[axis]
    offset = rng.choice([0, 0, 1, 24, 64])
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    buffer = torch.randint(256, (offset + reach + 64,), dtype=torch.uint8, generator=generator)
    ids = rng.sample(range(sizes[0]), needed)
    shape = ((*sizes, width), (*strides, 1), offset)
    return buffer, shape, torch.tensor(sorted(ids) if rng.random() < 0.3 else ids)


def rows(tensor, ids, start, end):
    tokens = torch.arange(start, end)
    return ids[tokens // tensor.shape[1]], tokens % tensor.shape[1]


def random_case(seed, most_tokens):
    rng = random.Random(seed)
    width, tokens = rng.choice([1, 4, 20, 64, 100, 256, 1152]), rng.randint(1, most_tokens)
    src_heads = range(first := rng.randint(0, 2), first + rng.randint(1, 5))
    dst_heads = range(first := rng.randint(0, 2), first + rng.randint(1, 5))
    start = rng.choice([0, rng.randint(0, tokens)])
    src_buffer, src_shape, src_ids = random_side(rng, len(src_heads), width, tokens)
    dst_buffer, dst_shape, dst_ids = random_side(rng, len(dst_heads), width, tokens)
    src, dst = src_buffer.as_strided(*src_shape), dst_buffer.as_strided(*dst_shape)

    expected = dst_buffer.clone()
    for head in set(src_heads) & set(dst_heads):
        target = expected.as_strided(*dst_shape)[:, :, head - dst_heads.start]
        source = src[:, :, head - src_heads.start]
        target[rows(dst, dst_ids, start, tokens)] = source[rows(src, src_ids, start, tokens)]

    views = [View.of(src, "BNHD", src_heads.start)], [View.of(dst, "BNHD", dst_heads.start)]
    pairing = Pairing(*views, memory=(src, dst))
    if seed % 2:
        plan = pairing.plan(src_ids, dst_ids.tolist(), start, tokens)
    else:
        plan = pairing.plan_unchecked(src_ids.int(), dst_ids.int(), start, tokens)
    return plan, dst_buffer, expected


@pytest.mark.parametrize("streaming", [True, False])
@pytest.mark.parametrize("simd", _native.simd_levels())
def test_executor_equals_torch_indexing_and_touches_nothing_else(simd, streaming):
    executor = _native.CpuExecutor(3, simd)
    for seed in range(200):
        plan, buffer, expected = random_case(seed, 4000 if seed % 10 == 0 else 150)
        executor.run(plan, streaming)
        assert torch.equal(buffer, expected), f"seed {seed}"


@pytest.fixture
def pairing():
    src, dst = torch.zeros(2, 8, 2, 16, 64, dtype=torch.uint8)
    return Pairing([View.of(src, "BHND")], [View.of(dst, "BHND")], memory=(src, dst))


def test_neighbouring_blocks_merge_into_one_run(pairing):
    assert pairing.plan([1, 2, 3], [4, 5, 6], 0, 48).count_runs() == 1
    assert pairing.plan([1, 2, 3], [4, 5, 7], 0, 48).count_runs() == 2


@pytest.mark.parametrize(
    ("src", "dst", "says"),
    [
        ([0, 8], [0, 1], "Block id 8 is outside"),
        ([0, 1], [0, -1], "Block id -1 is outside"),
        ([0, 1], [3, 3], "Block id 3 is given more than once"),
        ([0], [0, 1], "32 tokens need 2 blocks of 16, and 1 were given"),
        ([0.0, 1.0], [0, 1], "integers"),
        (np.zeros((2, 1), int), [0, 1], "flat list"),
        ([0, 2**70], [0, 1], "integers"),
    ],
)
def test_bad_ids_are_refused(pairing, src, dst, says):
    with pytest.raises(pdxfer.InvalidBlocks, match=says):
        pairing.plan(src, dst, 0, 32)
