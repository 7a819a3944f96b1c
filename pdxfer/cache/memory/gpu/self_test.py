"""Decides, once for each GPU, whether the kernels may be used on it."""

import functools
import logging
import threading

import torch

from pdxfer.cache.layout.planner import Pairing, View
from pdxfer.cache.memory.gpu import driver
from pdxfer.cache.memory.gpu.native import cuda
from pdxfer.errors import OutOfMemory

log = logging.getLogger(__name__)

_lock = threading.Lock()
_SRC_IDS, _DST_IDS = [3, 0, 2, 4], [2, 0]
_START, _END = 3, 61


def kernel_fault(device: torch.device) -> str | None:
    """Why the kernels cannot be used on a GPU, or None. The first call tries them and logs."""
    with _lock:
        return _try_kernels(device)


@functools.cache
def _try_kernels(device: torch.device) -> str | None:
    try:
        fault = _compare_with_torch(device)
    except ModuleNotFoundError:
        fault = "they were not built. Install pdxfer from a wheel, or with nvcc 12.8 or newer"
    except (torch.OutOfMemoryError, OutOfMemory):
        raise  # says nothing of the kernels, so the next call tries again
    except Exception as error:
        fault = f"they failed to run: {error}"
    if fault:
        log.error(
            "pdxfer's CUDA kernels are OFF on %s, because %s. Copies go through torch, which is "
            "right but many times slower. `make gpu-check` writes a report to attach to a bug.",
            device,
            fault.rstrip("."),
        )
    return fault


def _compare_with_torch(device: torch.device) -> str | None:
    """Takes rows of every access width from the host to the GPU, across it, and back."""
    executor = cuda.CudaExecutor(device.index)
    # A stream of its own, so that the test does not wait for the model.
    stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
    generator = torch.Generator("cpu").manual_seed(0)
    noise = torch.empty(2, 5 * 32 * 2 * 320, dtype=torch.uint8, device="cpu")
    before = noise.random_(generator=generator)[0], noise[1]
    wanted = before[1].clone()
    tokens = torch.arange(_START, _END, device="cpu")
    src_ids, dst_ids = (torch.tensor(ids, device="cpu") for ids in (_SRC_IDS, _DST_IDS))
    for src, dst in zip(_sources(before[0]), _destinations(wanted), strict=True):
        dst[dst_ids[tokens // 32], tokens % 32] = src[src_ids[tokens // 16], tokens % 16]

    trials = [
        (True, False, 4, 1024),
        (False, False, 1, 1024),
        (False, False, 2, 256),
        (False, True, 8, 256),
    ]
    with driver.on_device(device), torch.cuda.stream(stream):
        for src_on_host, dst_on_host, unroll, block_threads in trials:
            source = before[0].pin_memory() if src_on_host else before[0].to(device)
            target = before[1].pin_memory() if dst_on_host else before[1].to(device)
            pairing = Pairing(
                [View.of(tensor, "BNHD") for tensor in _sources(source)],
                [View.of(tensor, "BNHD") for tensor in _destinations(target)],
            )
            plan = pairing.plan(_SRC_IDS, _DST_IDS, _START, _END)
            executor.launch(plan, stream.cuda_stream, "kernel", unroll, block_threads=block_threads)
            stream.synchronize()
            if wrong := int((target.cpu() != wanted).sum()):
                return f"{wrong} bytes of a copy from {source.device} to {target.device} were wrong"
    return None


# Within a row of 320 bytes: where each tensor starts, and its bytes.
_COLUMNS = [(0, 256), (256, 24), (280, 20), (300, 6), (307, 13)]


def _sources(buffer: torch.Tensor) -> list[torch.Tensor]:
    """Token-major blocks of 16, as [block, token, head, byte]."""
    return [buffer.view(10, 16, 2, 320).narrow(3, *column) for column in _COLUMNS]


def _destinations(buffer: torch.Tensor) -> list[torch.Tensor]:
    """Head-major blocks of 32, as [block, token, head, byte]."""
    return [buffer.view(5, 2, 32, 320).transpose(1, 2).narrow(3, *column) for column in _COLUMNS]
