"""The copier on a GPU: marks, pinning, the self-test, and the fall back to torch."""

import logging
import mmap
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import pdxfer
from gpu.cases import ROUTES, noise, placed, random_case, write_slowly
from pdxfer.cache.layout.planner import Pairing, View
from pdxfer.cache.memory.copier import Copier
from pdxfer.cache.memory.gpu import self_test


@pytest.fixture
def untried():
    self_test._try_kernels.cache_clear()
    yield
    self_test._try_kernels.cache_clear()


@pytest.fixture(params=["kernels", "torch"])
def copier(request, device, monkeypatch, untried):
    if request.param == "torch":
        monkeypatch.setitem(sys.modules, "pdxfer._cuda", None)
    copier = Copier(device)
    assert copier.has_kernels == (request.param == "kernels")
    yield copier
    copier.close()


def whole(src, dst):
    pairing = Pairing([View.of(src, "BND")], [View.of(dst, "BND")], memory=(src, dst))
    return pairing.plan(range(len(src)), range(len(src)), 0, src.shape[0] * src.shape[1])


@pytest.mark.parametrize("route", [*ROUTES, ("gpu", "cpu")], ids="-".join)
def test_run_and_the_engines_executor_equal_torch_indexing(copier, route):
    for seed in range(6):
        case = random_case(seed, route, most_tokens=30)
        if seed % 2:
            copier.run(case.plan)
        else:
            ticket = copier.executor.submit([case.plan])
            while copier.executor.finished() < ticket:
                pass
        assert case.is_right(), f"seed {seed}"


@pytest.mark.parametrize("call", ["run", "write_back"])
def test_nothing_is_read_before_the_mark(copier, call):
    values = noise(4, 16, 4096)
    src, dst = placed(torch.zeros_like(values), "gpu"), placed(torch.zeros_like(values), "pinned")
    produced = placed(values, "gpu")
    with torch.cuda.stream(torch.cuda.Stream()):
        write_slowly(src, produced)
        mark = copier.record_event()
    getattr(copier, call)(whole(src, dst), after=mark)
    assert torch.equal(dst, values)


def test_a_new_thread_makes_no_context_on_another_gpu(copier, fake):
    case, before = random_case(0, ROUTES[1]), fake.get("stray_contexts")
    with ThreadPoolExecutor(1) as thread:
        thread.submit(copier.run, case.plan, copier.record_event()).result()
    assert case.is_right()
    assert fake.get("stray_contexts") == before


def test_the_engines_executor_sees_an_event_fire(copier, fake):
    with fake.setting("paused"):
        mark = copier.record_event()
        assert not any(copier.executor.has_fired(mark.cuda_event) for _ in range(50))
    mark.synchronize()
    assert copier.executor.has_fired(mark.cuda_event)


def test_no_thread_of_a_copier_ruins_a_graph_capture(copier, fake):
    cases, event = [random_case(seed, ROUTES[1]) for seed in range(2)], copier.record_event()

    def ask_wait_and_copy():
        copier.has_passed(event)
        copier.executor.has_fired(event.cuda_event)
        copier.run(cases[0].plan, after=event)
        ticket = copier.executor.submit([cases[1].plan])
        while copier.executor.finished() < ticket:
            pass

    with ThreadPoolExecutor(1) as thread, fake.setting("capturing"):
        before = fake.get("ruined_captures")
        thread.submit(ask_wait_and_copy).result()
        assert fake.get("ruined_captures") == before
        thread.submit(event.query).result()  # Plain torch does ruin it.
        assert fake.get("ruined_captures") == before + 1
    assert all(case.is_right() for case in cases)


def test_the_environment_tunes_the_kernel_of_transfers(device, fake, monkeypatch):
    monkeypatch.setenv("PDXFER_GPU_BLOCK_THREADS", "64")
    monkeypatch.setenv("PDXFER_GPU_BLOCK_QUOTA", "3")
    values = noise(64, 16, 256)
    src, dst = placed(values, "gpu"), placed(torch.zeros_like(values), "gpu")
    executor = Copier(device).executor
    ticket = executor.submit([whole(src, dst)])
    while executor.finished() < ticket:
        pass
    assert (fake.get("blocks"), fake.get("block_threads")) == (3, 64)
    assert torch.equal(dst.cpu(), values)
    monkeypatch.setenv("PDXFER_GPU_BLOCK_THREADS", "100")
    with pytest.raises(
        pdxfer.InvalidArgument, match="THREADS is 100, and must be a multiple of 32"
    ):
        Copier(device)


def test_a_closed_copier_says_so(copier):
    copier.close()
    with pytest.raises(pdxfer.InvalidState, match="closed"):
        copier.run(random_case(0, ROUTES[0]).plan)


@pytest.fixture
def across_pieces():
    """Host memory on both sides of an address at which pinning starts a new piece."""
    piece = 1 << 30
    memory = mmap.mmap(-1, piece + (1 << 20), mmap.MAP_PRIVATE)
    start = -(torch.frombuffer(memory, dtype=torch.uint8).data_ptr() + (160 << 10)) % piece
    flat = torch.frombuffer(memory, dtype=torch.uint8, offset=start, count=256 << 10)
    return flat.view(4, 16, 4096)


@pytest.mark.parametrize("backend", ["kernel", "direct", "staged"])
def test_a_copy_may_span_pinned_pieces(device, executor, across_pieces, backend):
    pin = Copier(device).pin(across_pieces.data_ptr(), across_pieces.nbytes)
    values = noise(*across_pieces.shape)
    executor.run(whole(placed(values, "gpu"), across_pieces), backend)
    pin.close()
    assert torch.equal(across_pieces, values)


def test_memory_stays_pinned_until_its_last_pin_closes(device, across_pieces):
    first, second = (
        Copier(device).pin(across_pieces.data_ptr(), across_pieces.nbytes) for _ in range(2)
    )
    first.close()
    first.close()
    assert across_pieces.is_pinned()
    second.close()
    assert not across_pieces.is_pinned()


def test_pieces_whose_aliases_are_apart_are_pinned_as_one(device, fake, across_pieces):
    copier = Copier(device)
    before = fake.get("pinned")
    pin = copier.pin(across_pieces.data_ptr(), across_pieces.nbytes)
    assert fake.get("pinned") == before + 2
    pin.close()
    with fake.setting("scatter_aliases"):
        pin = copier.pin(across_pieces.data_ptr(), across_pieces.nbytes)
    assert fake.get("pinned") == before + 1
    pin.close()


def test_memory_that_cannot_be_pinned_is_logged_and_left_alone(device, across_pieces, caplog):
    copier = Copier(device)
    last = copier.pin(across_pieces[3].data_ptr(), across_pieces[3].nbytes)
    copier.pin(across_pieces.data_ptr(), across_pieces.nbytes).close()
    assert "262,144 bytes stay pageable" in caplog.text
    assert not across_pieces.is_pinned()
    last.close()


@pytest.mark.parametrize(
    ("fault", "says"), [("drop_last_tile", "were wrong"), ("refuse_kernels", "failed to run")]
)
def test_faulty_kernels_are_logged_once_and_never_used(device, fake, untried, caplog, fault, says):
    with fake.setting(fault):
        copiers = Copier(device), Copier(device)
        case = random_case(3, ROUTES[1])
        copiers[1].run(case.plan)
    assert case.is_right()
    (record,) = caplog.records
    assert record.levelno == logging.ERROR
    assert says in record.message


def test_a_gpu_that_is_full_for_a_moment_keeps_its_kernels(device, fake, untried):
    with fake.setting("full"), pytest.raises(pdxfer.OutOfMemory, match="8 MiB"):
        Copier(device)
    assert Copier(device).has_kernels
