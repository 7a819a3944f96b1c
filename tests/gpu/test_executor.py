"""The kernels and the executor, against torch indexing."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from gpu.cases import ROUTES, noise, placed, random_case, rows, write_slowly
from pdxfer.cache.layout.planner import Pairing, View


def pair(src, dst, axes="BND"):
    return Pairing([View.of(src, axes)], [View.of(dst, axes)], memory=(src, dst))


def finish(executor, ticket):
    while executor.finished() < ticket:
        pass


@pytest.mark.parametrize("route", ROUTES, ids="-".join)
def test_kernel_equals_torch_indexing_and_touches_nothing_else(executor, route):
    stream = torch.cuda.current_stream()
    for seed in range(100):
        rng = random.Random(seed)
        case = random_case(seed + 1000 * ROUTES.index(route), route, ids_on_gpu=seed % 3 == 0)
        tuning = rng.choice([1, 2, 4, 8]), rng.choice([0, 1, 3, 200]), rng.choice([0, 32, 256])
        executor.launch(case.plan, stream.cuda_stream, "kernel", *tuning)
        stream.synchronize()
        assert case.is_right(), f"seed {seed}"


def test_the_random_cases_reach_every_access_width(executor, fake):
    before = {width: fake.get(f"width_{width}") for width in (1, 2, 4, 8, 16)}
    for seed in range(40):
        executor.run(random_case(seed, ROUTES[0], most_tokens=4).plan, "kernel")
    assert all(fake.get(f"width_{width}") > count for width, count in before.items())


@pytest.mark.parametrize("backend", ["auto", "direct", "staged"])
@pytest.mark.parametrize("route", [*ROUTES, ("cpu", "gpu"), ("gpu", "cpu")], ids="-".join)
def test_other_back_ends_equal_torch_indexing(executor, route, backend):
    for seed in range(10):
        case = random_case(seed, route, most_tokens=40)
        executor.run(case.plan, backend)
        assert case.is_right(), f"seed {seed}"


def test_kernel_refuses_pageable_memory_and_stays_usable(executor):
    with pytest.raises(ValueError, match="not pinned"):
        executor.run(random_case(1, ("cpu", "gpu")).plan, "kernel")
    case = random_case(1, ROUTES[0])
    executor.run(case.plan, "kernel")
    assert case.is_right()


def test_a_batch_with_more_shapes_than_one_launch_holds(executor):
    cases = [random_case(seed, ROUTES[seed % 3], most_tokens=10) for seed in range(50)]
    finish(executor, executor.submit([case.plan for case in cases]))
    assert all(case.is_right() for case in cases)


def many_layers(layers):
    values = noise(layers, 4, 2, 32)
    src, dst = placed(values, "gpu"), placed(torch.zeros_like(values), "pinned")
    ids = np.array([3, 1]), np.array([0, 2])
    plans = [pair(*layer).plan_unchecked(*ids, 0, 4) for layer in zip(src, dst, strict=True)]
    return plans, lambda: torch.equal(dst[:, [0, 2]], values[:, [3, 1]])


def test_a_batch_with_more_tensors_than_one_launch_holds(executor):
    plans, is_right = many_layers(400)
    finish(executor, executor.submit(plans))
    assert is_right()


def test_many_plans_take_one_upload_and_one_launch_of_small_blocks(executor, fake):
    plans, is_right = many_layers(256)
    launches, copies, syncs = fake.get("launches"), fake.get("copies"), fake.get("device_syncs")
    finish(executor, executor.submit(plans))
    assert (fake.get("launches") - launches, fake.get("copies") - copies) == (1, 1)
    assert (fake.get("blocks"), fake.get("block_threads")) == (8, 256)
    assert fake.get("device_syncs") == syncs
    assert is_right()


def test_more_ids_than_one_upload_holds(executor):
    count = 10_000
    values, generator = noise(count, 1, 16), torch.Generator().manual_seed(0)
    src_ids, dst_ids = (torch.randperm(count, generator=generator) for _ in range(2))
    dst = placed(torch.zeros_like(values), "gpu")
    executor.run(pair(placed(values, "pinned"), dst).plan(src_ids, dst_ids, 7, count), "kernel")
    assert torch.equal(dst.cpu()[dst_ids[7:]], values[src_ids[7:]])
    assert not dst.cpu()[dst_ids[:7]].any()


def test_ids_outlive_the_call_while_launches_queue_behind_a_slow_kernel(executor):
    """300 launches go round the ring of ids twice, and the caller overwrites its array."""
    values = noise(300, 1, 16)
    src, dst = (placed(torch.zeros_like(values), "gpu") for _ in range(2))
    produced, pairing, ids = placed(values, "gpu"), pair(src, dst), np.zeros(1, np.int64)
    write_slowly(src, produced)
    for block in range(300):
        ids[0] = block
        plan = pairing.plan_unchecked(ids, ids, 0, 1)
        executor.launch(plan, torch.cuda.current_stream().cuda_stream)
    assert torch.equal(dst.cpu(), values)


def test_offsets_past_4_gib(executor, device):
    stride = (1 << 31) + 4096
    far = torch.zeros(2 * stride + 512, dtype=torch.uint8, device=device)
    blocks = far.as_strided((3, 2, 256), (stride, 256, 1))
    values = noise(1, 2, 256)
    back = placed(torch.zeros_like(values), "pinned")
    torch.cuda.current_stream().synchronize()
    ids = np.array([0], np.int32), np.array([2], np.int32)
    executor.run(pair(placed(values, "pinned"), blocks).plan_unchecked(*ids, 0, 2), "kernel")
    assert torch.equal(blocks[2].cpu(), values[0])
    executor.run(pair(blocks, back).plan_unchecked(*ids[::-1], 0, 2), "kernel")
    assert torch.equal(back, values)


@pytest.mark.parametrize(("ids", "kernel"), [(range(32), False), (range(31, -1, -1), True)])
def test_auto_chooses_by_run_length(executor, fake, ids, kernel):
    values = noise(32, 16, 2048)
    dst = placed(torch.zeros_like(values), "gpu")
    launches = fake.get("launches")
    executor.run(pair(placed(values, "pinned"), dst).plan(list(ids), list(range(32)), 0, 512))
    assert (fake.get("launches") > launches) == kernel
    assert torch.equal(dst.cpu(), values[list(ids)])


def test_tickets_finish_in_order_and_only_with_their_bytes(executor):
    cases = [random_case(seed, ("gpu", "pinned"), most_tokens=20) for seed in range(20)]
    assert [executor.submit([case.plan]) for case in cases] == list(range(1, 21))
    for ticket, case in enumerate(cases, 1):
        finish(executor, ticket)
        assert case.is_right()


def test_an_event_has_fired_only_after_the_slow_kernel_before_it(executor):
    values = noise(4, 2, 64)
    src, dst = placed(torch.zeros_like(values), "gpu"), placed(torch.zeros_like(values), "pinned")
    produced, event = placed(values, "gpu"), torch.cuda.Event()
    write_slowly(src, produced)
    event.record()
    while not executor.has_fired(event.cuda_event):
        pass
    finish(executor, executor.submit([pair(src, dst).plan(range(4), range(4), 0, 8)]))
    assert torch.equal(dst, values)


def test_threads_that_never_used_the_gpu_share_an_executor(executor):
    cases = [random_case(seed, ROUTES[seed % 3], most_tokens=20) for seed in range(24)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda case: executor.run(case.plan), cases))
    assert all(case.is_right() for case in cases)


# The host's layout, as an order of: K or V, Page, Layer, tokeN, Head, Dim.
HOST_LAYOUTS = ["KPNLHD", "KPLNHD", "KPHNLD", "PKLNHD", "KLPNHD"]


def write_back_case(layout, heads=2, kinds=2, layers=range(4), tokens=range(7, 330)):
    """Blocks of 8 tokens into pages of 32, which are 64 KiB for each of K and V."""
    sizes = {"K": kinds, "L": 4, "P": 12, "N": 32, "H": heads, "D": 512 // heads}
    values = noise(kinds, 4, 48, heads, 8, sizes["D"])
    before = noise(*(sizes[axis] for axis in layout), seed=1)
    src_ids, dst_ids = random.Random(0).sample(range(48), 48), [0, 1, 2, 3, 9, 5, 6, 11, 10, 7, 8]

    def tensors(device, host):
        host = host.permute([layout.index(axis) for axis in "KLPNHD"])
        chosen = [(kind, layer) for layer in layers for kind in range(kinds)]
        return [device[at].transpose(1, 2) for at in chosen], [host[at] for at in chosen]

    expected, span = before.clone(), (tokens.start, tokens.stop)
    for src, dst in zip(*tensors(values, expected), strict=True):
        dst[rows(dst, dst_ids, *span)] = src[rows(src, src_ids, *span)]
    memory = placed(values, "gpu"), placed(before, "pinned")
    views = ([View.of(tensor, "BNHD") for tensor in side] for side in tensors(*memory))
    plan = Pairing(*views, memory=memory).plan(src_ids, dst_ids, *span)
    return plan, lambda: torch.equal(memory[1], expected)


@pytest.fixture
def small_stages(device):
    from pdxfer import _cuda

    return _cuda.CudaExecutor(device.index, staging_bytes=128 << 10)


@pytest.mark.parametrize("layout", HOST_LAYOUTS)
@pytest.mark.parametrize(
    "options",
    [{}, {"heads": 1, "kinds": 1}, {"layers": [0, 1, 3]}, {"tokens": range(33, 40)}],
    ids=["kv", "mla", "some-layers", "inside-a-page"],
)
def test_staged_write_back(small_stages, layout, options):
    plan, is_right = write_back_case(layout, **options)
    small_stages.run(plan, "staged")
    assert is_right()


def test_staged_write_back_moves_each_run_of_pages_in_one_copy(executor, fake):
    plan, is_right = write_back_case("PKLNHD", tokens=range(352))
    launches, copies = fake.get("launches"), fake.get("copies")
    executor.run(plan, "staged")
    # The ids, then pages 0-3, 9, 5-6, 11, 10 and 7-8.
    assert (fake.get("launches") - launches, fake.get("copies") - copies) == (1, 1 + 6)
    assert is_right()


def test_staged_write_back_on_a_full_gpu_uses_the_kernel(executor, fake):
    plan, is_right = write_back_case("KPNLHD")
    with fake.setting("full"):
        executor.run(plan, "staged")
    assert is_right()
