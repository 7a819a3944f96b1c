"""The planner and the CPU executor, against plain torch indexing."""

import random

import numpy as np
import pytest
import torch
import xxhash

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


def padded_xxh3(data):
    return xxhash.xxh3_128_digest(data + bytes(-len(data) % 1024))


def documented_sum(sent, start, head_major, block_rows):
    """As docs/protocol.md words it, of rows as [token, head, byte] that begin with row `start`."""
    digests, in_chunk = b"", max((256 << 10) // sent[0].nbytes, 1)
    for first in range(0, len(sent), in_chunk):
        chunk = sent[first : first + in_chunk]
        blocks = np.split(chunk, range(-(start + first) % block_rows, len(chunk), block_rows))
        ordered = (block.swapaxes(0, 1) if head_major else block for block in blocks)
        digests += padded_xxh3(b"".join(block.tobytes() for block in ordered))
    return int.from_bytes(padded_xxh3(digests)[8:])


@pytest.mark.parametrize("simd", _native.simd_levels())
def test_a_checksum_is_the_documented_one_in_every_layout_with_or_without_a_copy(simd):
    executor = _native.CpuExecutor(3, simd)
    for seed in range(150):
        rng = random.Random(seed)
        width, heads = rng.choice([1, 4, 20, 64, 100, 256, 1152]), rng.randint(1, 5)
        tokens = rng.randint(1, 3000 if seed % 5 == 0 else 150)
        start = rng.choice([0, rng.randrange(tokens)])
        src_buffer, src_shape, src_ids = random_side(rng, heads, width, tokens)
        dst_buffer, dst_shape, dst_ids = random_side(rng, heads, width, tokens)
        src, dst = src_buffer.as_strided(*src_shape), dst_buffer.as_strided(*dst_shape)
        pairing = Pairing([View.of(src, "BNHD")], [View.of(dst, "BNHD")])
        plan, untouched = pairing.plan(src_ids, dst_ids, start, tokens), dst_buffer.clone()
        sent = src[rows(src, src_ids, start, tokens)]
        order = rng.random() < 0.5, rng.choice([1, 3, 16, dst.shape[1]])
        expected = documented_sum(sent.numpy(), start, *order)

        assert executor.checksum(plan, *order, copies=False) == expected, f"seed {seed}"
        assert torch.equal(dst_buffer, untouched), f"seed {seed}"
        assert executor.checksum(plan, *order, copies=True) == expected, f"seed {seed}"
        untouched.as_strided(*dst_shape)[rows(dst, dst_ids, start, tokens)] = sent
        assert torch.equal(dst_buffer, untouched), f"seed {seed}"


def test_a_checksum_shows_one_wrong_bit_and_two_blocks_in_each_others_place():
    generator = torch.Generator().manual_seed(0)
    pool = torch.randint(256, (40, 4, 16, 256), dtype=torch.uint8, generator=generator)
    pairing, executor = Pairing(*[[View.of(pool, "BHND")]] * 2), _native.CpuExecutor(1)

    def checksum(ids):
        return executor.checksum(pairing.plan(ids, ids, 0, 640), True, 16, copies=False)

    ids = list(range(40))
    sums = [checksum(ids), checksum([1, 0, *ids[2:]]), checksum(ids[16:32] + ids[:16] + ids[32:])]
    for at in [0, pool.numel() - 1, *random.Random(0).sample(range(pool.numel()), 100)]:
        pool.view(-1)[at] ^= 1 << at % 8
        sums.append(checksum(ids))
        pool.view(-1)[at] ^= 1 << at % 8
    assert len(set(sums)) == len(sums)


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
