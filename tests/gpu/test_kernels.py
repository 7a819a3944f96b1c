"""pdxfer.kernels, as an engine would call it. The routes with no GPU run everywhere."""

import re
from pathlib import Path

import pytest
import torch

import pdxfer
from gpu.cases import ROUTES, noise, placed, write_slowly
from pdxfer.kernels import BlockCopy

SRC_IDS, DST_IDS = [5, 0, 3, 2], [1, 3]
ON_CPU = pytest.mark.without_gpu
ALL_ROUTES = [pytest.param(("cpu", "cpu"), marks=ON_CPU), ("gpu", "cpu"), *ROUTES]


def make_cache(route, layers=3):
    """K, V and a float32 scale: head-major blocks of 16 into page-first pages of 32."""
    kv, scale = noise(layers, 2, 6, 2, 16, 256), noise(layers, 6, 2, 64).view(torch.float32)
    pages, page_scales = torch.zeros(2, 4, 32, layers, 2, 256).byte(), torch.zeros(4, 32, layers, 2)
    src = placed(kv, route[0]), placed(scale, route[0])
    dst = placed(pages, route[1]), placed(page_scales, route[1])
    copy = BlockCopy(
        [[*src[0][layer], src[1][layer]] for layer in range(layers)],
        [[*dst[0][:, :, :, layer], dst[1][:, :, layer]] for layer in range(layers)],
        "BHND",
        "BNHD",
    )

    def holds(copied_layers, tokens=64):
        if route != ("cpu", "cpu"):
            torch.cuda.current_stream().synchronize()
        for layer in copied_layers:
            for token in range(tokens):
                block, page = SRC_IDS[token // 16], DST_IDS[token // 32]
                pages[:, page, token % 32, layer] = kv[layer, :, block, :, token % 16]
                page_scales[page, token % 32, layer] = scale[layer, block, :, token % 16]
        scales_equal = torch.equal(*(t.view(torch.int32) for t in (dst[1].cpu(), page_scales)))
        return torch.equal(dst[0].cpu(), pages) and scales_equal

    return copy, holds


@pytest.mark.parametrize("route", ALL_ROUTES, ids="-".join)
def test_one_layer_all_layers_and_staged(route):
    copy, holds = make_cache(route)
    copy.one_layer(1, SRC_IDS, DST_IDS, backend="direct")
    assert holds([1])
    copy.all_layers(SRC_IDS, DST_IDS, tokens=41, unroll=2, block_quota=1)
    assert holds([0, 2], tokens=41)
    copy.staged(SRC_IDS, DST_IDS)
    assert holds([0, 2])


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("backend", ["auto", "kernel", "direct"])
def test_ids_on_the_gpu(dtype, backend):
    copy, holds = make_cache(("gpu", "pinned"))
    ids = [placed(torch.tensor(side, dtype=dtype), "gpu") for side in (SRC_IDS, DST_IDS)]
    copy.all_layers(*ids, backend=backend)
    assert holds(range(3))


def test_a_copy_queues_behind_the_current_stream():
    values = noise(8, 1152)
    src, dst = placed(torch.zeros_like(values), "gpu"), placed(torch.zeros_like(values), "pinned")
    produced, copy = placed(values, "gpu"), BlockCopy([[src]], [[dst]], "BD", "BD")
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        write_slowly(src, produced)
        copy.all_layers([7, 1], [0, 1])
    stream.synchronize()
    assert torch.equal(dst[:2], values[[7, 1]])


@pytest.mark.parametrize(
    ("width", "where", "fast"),
    [(1152, "pinned", True), (1160, "pinned", False), (64, "cpu", False)],
)
def test_fast_path(width, where, fast):
    src, dst = placed(noise(4, 2, width), "gpu"), placed(noise(4, 2, width), where)
    assert BlockCopy([[src]], [[dst]], "BND", "BND").fast_path == fast


def test_the_kernel_back_end_refuses_pageable_memory():
    with pytest.raises(pdxfer.InvalidArgument, match="pinned"):
        make_cache(("gpu", "cpu"))[0].all_layers(SRC_IDS, DST_IDS, backend="kernel")


@ON_CPU
def test_the_example_in_the_docs():
    page = (Path(__file__).parents[2] / "docs/gpu.md").read_text()
    names = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    assert torch.equal(names["host"][1, 9, :, 3], names["cache"][3, 1, 4].transpose(0, 1).cpu())


@ON_CPU
@pytest.mark.parametrize(
    ("call", "says"),
    [
        (lambda copy: copy.all_layers([6, 0, 1, 2], DST_IDS), "Block id 6 is outside"),
        (lambda copy: copy.all_layers(SRC_IDS, [1, 1]), "Block id 1 is given more than once"),
        (lambda copy: copy.all_layers(SRC_IDS, [1]), "src_ids hold 64, and dst_ids 32"),
        (lambda copy: copy.one_layer(3, SRC_IDS, DST_IDS), "layer is 3"),
        (lambda copy: copy.staged(SRC_IDS, DST_IDS, unroll=3), "unroll is 3"),
        (lambda copy: copy.staged(SRC_IDS, DST_IDS, block_quota=0), "block_quota is 0"),
        (lambda copy: copy.all_layers(SRC_IDS, DST_IDS, backend="tma"), "backend is 'tma'"),
    ],
)
def test_bad_calls_are_refused_and_copy_nothing(call, says):
    copy, holds = make_cache(("cpu", "cpu"))
    with pytest.raises(pdxfer.InvalidArgument, match=says):
        call(copy)
    assert holds([])


BLOCKS = torch.zeros(4, 2, 16, 8)


@ON_CPU
@pytest.mark.parametrize(
    ("dst", "axes", "says"),
    [
        ([[BLOCKS]], "BHNX", "dst_axes is 'BHNX'"),
        ([BLOCKS], "BHND", "a list of layers"),
        ([[BLOCKS, BLOCKS]], "BHND", r"\[1\] tensors, and dst's \[2\]"),
        ([[BLOCKS]], "BNHD", "2 heads of 32 bytes .* 16 heads of 32 bytes"),
        ([[BLOCKS.int()]], "BHND", "torch.float32, and dst has .* torch.int32"),
        ([[BLOCKS[0, 0]]], "BHND", r"the shape \(16, 8\)"),
        ([[BLOCKS[:1].expand(4, -1, -1, -1)]], "BHND", "overlap"),
        ([[torch.empty(4, 2, 16, 8, device="meta")]], "BHND", "at most one NVIDIA GPU"),
    ],
)
def test_tensors_that_do_not_pair_up_are_refused(dst, axes, says):
    with pytest.raises(pdxfer.PdxferError, match=says):
        BlockCopy([[BLOCKS]], dst, "BHND", axes)
