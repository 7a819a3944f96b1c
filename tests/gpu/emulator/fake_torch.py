"""A FAKE of as much of torch.cuda as pdxfer and its GPU tests use, on the fake runtime."""

import contextlib
import ctypes
import importlib.util
import os
import sys
import threading
import weakref
from ctypes import byref, c_int64, c_size_t, c_void_p
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

GPU = torch.device("cuda", 0)
_DEVICE_TAG = 1 << 56
_NO_DATA = {"__get__", "__len__", "dim", "stride", "numel", "view", "narrow", "transpose"}
_NO_DATA |= {"as_strided", "unsqueeze", "permute", "unbind", "is_contiguous", "contiguous"}
_CARD = SimpleNamespace(name="FAKE", major=0, minor=0, total_memory=0, multi_processor_count=64)
_MIXES_DEVICES = {"copy_", "__getitem__"}

library = ctypes.CDLL(os.environ["PDXFER_FAKE_CUDA"])
library.fake_get.restype = c_int64
_thread = threading.local()


def get(name: str) -> int:
    return library.fake_get(name.encode())


@contextlib.contextmanager
def setting(name: str):
    """Turns on one of fake_cuda.cpp's `values`."""
    library.fake_set(name.encode(), c_int64(1))
    try:
        yield
    finally:
        library.fake_set(name.encode(), c_int64(0))


def _call(name: str, *arguments) -> None:
    """Leaves the thread with no context, so that pdxfer cannot lean on torch's."""
    library.cudaSetDevice(0)
    status = getattr(library, name)(*arguments)
    library.cuCtxSetCurrent(None)
    assert status in (0, 600), f"{name} gave {status}"
    return status


class Stream:
    device = GPU

    def __init__(self, device=None, default=False):
        self.handle = c_void_p()
        if not default:
            _call("cudaStreamCreateWithPriority", byref(self.handle), 1, 0)
        self.cuda_stream = self.handle.value or 0

    def synchronize(self):
        _call("cudaStreamSynchronize", self.handle)


class Event:
    def __init__(self, **_flags):
        self.handle = c_void_p()
        self.cuda_event, self.device = 0, None  # torch creates it when it is first recorded

    def record(self, stream=None):
        if not self.cuda_event:
            _call("cudaEventCreateWithFlags", byref(self.handle), 0)
            self.cuda_event, self.device = self.handle.value, GPU
            weakref.finalize(self, _call, "cudaEventDestroy", self.handle).atexit = False
        _call("cudaEventRecord", self.handle, (stream or current_stream()).handle)

    def elapsed_time(self, _later):
        return 1.0  # the fake has no speed

    def query(self):
        return not _call("cudaEventQuery", self.handle)

    def synchronize(self):
        _use_current_device()
        _call("cudaEventSynchronize", self.handle)


def current_stream(_device=None):
    return getattr(_thread, "stream", None) or Stream(default=True)


def _use_current_device():
    """In a thread that chose none, that is GPU 0, where real torch would make a context."""
    if threading.current_thread() is not threading.main_thread() and not hasattr(_thread, "device"):
        library.fake_set(b"stray_contexts", c_int64(get("stray_contexts") + 1))


@contextlib.contextmanager
def device(chosen):
    is_outermost = not hasattr(_thread, "device")
    _thread.device = chosen
    try:
        yield
    finally:
        if is_outermost:
            del _thread.device


@contextlib.contextmanager
def stream(chosen):
    _use_current_device()
    before, _thread.stream = current_stream(), chosen
    try:
        yield
    finally:
        _thread.stream = before


def _bytes_at(address: int, size: int) -> torch.Tensor:
    return torch.frombuffer((ctypes.c_uint8 * size).from_address(address), dtype=torch.uint8)


class GpuTensor(torch.Tensor):
    """Its operations wait for the current stream and then run on the CPU, but for dense `copy_`."""

    device = GPU
    is_cuda = True

    def data_ptr(self):
        return _plain(self).data_ptr() | _DEVICE_TAG

    def __dlpack__(self, **options):
        return _bytes_at(self.data_ptr(), self.nbytes).view(self.dtype).__dlpack__(**options)

    def cpu(self):
        current_stream().synchronize()
        return _plain(self).clone()

    def copy_(self, source, non_blocking=False):
        if not (source.is_cuda and self.is_contiguous() and source.is_contiguous()):
            return super().copy_(source)
        assert (self.shape, self.dtype) == (source.shape, source.dtype)
        addresses = c_void_p(self.data_ptr()), c_void_p(source.data_ptr())
        _call("cudaMemcpyAsync", *addresses, c_size_t(self.nbytes), 0, current_stream().handle)
        return self

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        name = function.__name__
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if name not in _MIXES_DEVICES and any(not t.is_cuda and t.dim() for t in tensors):
            raise RuntimeError(f"{name} was given tensors on the CPU and on the GPU")
        if name not in _NO_DATA and (name != "__getitem__" or len(tensors) > 1):
            current_stream().synchronize()
        args, kwargs = tree_map_only(cls, _plain, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, _on_gpu, function(*args, **kwargs))


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.as_subclass(torch.Tensor)


def _on_gpu(tensor: torch.Tensor) -> GpuTensor:
    return tensor.as_subclass(GpuTensor)


def _is_gpu(device) -> bool:
    return isinstance(device, str | torch.device) and torch.device(device).type == "cuda"


def _to(tensor, target, _real=torch.Tensor.to, **options):
    """Memory from here has ASan's guards, and like an expandable segment has no IPC handle."""
    if _is_gpu(target):
        return tensor if tensor.is_cuda else _on_gpu(tensor.clone())
    if isinstance(target, str | torch.device):
        return tensor.cpu()
    return _real(tensor, target, **options)


def _zeros(*shape, device=None, _real=torch.zeros, **options):
    """Like torch's allocator, it hands out memory from inside a larger cudaMalloc."""
    if not _is_gpu(device):
        return _real(*shape, device=device, **options)
    like, base = _real(*shape, device="meta", **options), c_void_p()
    _call("cudaMalloc", byref(base), c_size_t(like.nbytes + 512))
    flat = _bytes_at(base.value - _DEVICE_TAG + 512, like.nbytes)
    return _on_gpu(flat.view(like.dtype).view(like.shape))


def _as_tensor(data, _real=torch.as_tensor, **options):
    if not isinstance(data, SimpleNamespace):
        return _real(data, **options)
    described = data.__cuda_array_interface__
    return _on_gpu(_bytes_at(described["data"][0] - _DEVICE_TAG, *described["shape"]))


def _pin_memory(tensor):
    pinned = tensor.clone()
    address = c_void_p(pinned.data_ptr())
    _call("cudaHostRegister", address, c_size_t(pinned.nbytes), 0)
    weakref.finalize(pinned.untyped_storage(), _call, "cudaHostUnregister", address).atexit = False
    return pinned


def _is_pinned(tensor):
    attributes = (ctypes.c_int * 64)()
    _call("cudaPointerGetAttributes", attributes, c_void_p(tensor.untyped_storage().data_ptr()))
    return attributes[0] == 1


def install() -> None:
    from pdxfer.cache.memory.gpu import driver

    spec = importlib.util.spec_from_file_location("pdxfer._cuda", os.environ["PDXFER_FAKE_CUDA"])
    sys.modules["pdxfer._cuda"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["pdxfer._cuda"])
    driver.library = lambda: library

    torch.zeros, torch.as_tensor = _zeros, _as_tensor
    torch.Tensor.to, torch.Tensor.pin_memory, torch.Tensor.is_pinned = _to, _pin_memory, _is_pinned
    vars(torch.cuda).update(
        Stream=Stream,
        Event=Event,
        device=device,
        stream=stream,
        current_stream=current_stream,
        current_device=lambda: 0,
        device_count=lambda: 1,
        is_available=lambda: True,
        get_device_properties=lambda _device: _CARD,
        _sleep=lambda _cycles: _call("fake_delay", current_stream().handle, 100),
        synchronize=None,  # nothing may wait for the whole device
    )
