"""Copies with torch indexing, for a GPU on which the kernels are missing or wrong. It is slow."""

import ctypes
import functools
import threading
import weakref
from types import SimpleNamespace

import numpy as np
import torch
from numpy.typing import NDArray

from pdxfer._native import CopyPlan, RelayExecutor
from pdxfer.cache.memory.gpu import driver
from pdxfer.errors import TransportError

_MEMORY_TYPE, _DEVICE_MEMORY = 2, 2  # CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_MEMORYTYPE_DEVICE
# Indexing makes a temporary on the GPU, where an engine leaves little room.
_MOST_BYTES_AT_ONCE = 16 << 20


class TorchCopies:
    """Has the calls of CudaExecutor. Back ends and tuning mean nothing to it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def launch(
        self, plan: CopyPlan, stream: int, backend: str, unroll: int, block_quota: int
    ) -> None:
        """`stream` must be torch's current one."""
        _copy(*plan.indexed(), self._device)

    def run(self, plan: CopyPlan, _backend: str = "auto") -> None:
        _copy_and_wait([plan.indexed()], self._stream)

    @functools.cached_property
    def executor(self) -> RelayExecutor:
        """Served by a thread that ends when this object is dropped."""
        ordinal, context = ctypes.c_int(), ctypes.c_void_p()
        driver.library().cuDeviceGet(ctypes.byref(ordinal), self._device.index)
        if status := driver.library().cuDevicePrimaryCtxRetain(ctypes.byref(context), ordinal):
            raise TransportError(f"CUDA has no context for {self._device}: error {status}.")
        set_context, query_event, exchange_capture_mode = (
            ctypes.cast(getattr(driver.library(), name), ctypes.c_void_p).value or 0
            for name in ("cuCtxSetCurrent", "cuEventQuery", "cuThreadExchangeStreamCaptureMode")
        )
        relay = RelayExecutor(set_context, query_event, exchange_capture_mode, context.value or 0)
        thread = threading.Thread(
            target=_serve, args=(relay, self._stream), name="pdxfer-torch-copies", daemon=True
        )
        thread.start()
        weakref.finalize(self, _stop, relay, thread)
        return relay


def _serve(relay: RelayExecutor, stream: torch.cuda.Stream) -> None:
    while (plans := relay.take()) is not None:
        try:
            _copy_and_wait(plans, stream)
        except TransportError as error:
            relay.finish(str(error))
        else:
            relay.finish("")


def _stop(relay: RelayExecutor, thread: threading.Thread) -> None:
    relay.close()
    if thread is not threading.current_thread():
        thread.join()


def _copy_and_wait(
    plans: list[tuple[NDArray[np.int64], NDArray[np.int64]]], stream: torch.cuda.Stream
) -> None:
    try:
        with driver.on_device(stream.device), torch.cuda.stream(stream):
            try:
                for rows, indices in plans:
                    _copy(rows, indices, stream.device)
            finally:
                stream.synchronize()
    except Exception as error:
        raise TransportError(f"A copy with torch failed on {stream.device}: {error}") from error


def _copy(rows: NDArray[np.int64], indices: NDArray[np.int64], device: torch.device) -> None:
    if not len(indices):
        return
    src_shape, dst_shape = (indices.max(axis=0) + 1).reshape(2, 2).tolist()
    on_host = torch.from_numpy(indices)
    index = {"cpu": on_host, "cuda": on_host.to(device)}
    for *views, heads, row_bytes in rows.tolist():
        src = _tensor_at(views[0], (*src_shape, heads, row_bytes), (*views[1:4], 1), device)
        dst = _tensor_at(views[4], (*dst_shape, heads, row_bytes), (*views[5:8], 1), device)
        step = max(_MOST_BYTES_AT_ONCE // (heads * row_bytes), 1)
        for first in range(0, len(indices), step):
            read, write = (index[side.device.type][first : first + step] for side in (src, dst))
            dst[write[:, 2], write[:, 3]] = src[read[:, 0], read[:, 1]].to(dst.device)


def _tensor_at(
    address: int, shape: tuple[int, ...], strides: tuple[int, ...], device: torch.device
) -> torch.Tensor:
    size = 1 + sum((count - 1) * stride for count, stride in zip(shape, strides, strict=True))
    kind = ctypes.c_uint()
    # Fails for pageable memory, and leaves `kind` zero.
    driver.library().cuPointerGetAttribute(
        ctypes.byref(kind), _MEMORY_TYPE, ctypes.c_uint64(address)
    )
    if kind.value == _DEVICE_MEMORY:
        described = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
        flat = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=described), device=device)
    else:
        flat = torch.frombuffer((ctypes.c_uint8 * size).from_address(address), dtype=torch.uint8)
    return flat.as_strided(shape, strides)
