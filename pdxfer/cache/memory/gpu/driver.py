"""The CUDA driver, for the few calls that torch lacks and that must work without pdxfer._cuda."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator

import torch

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


@functools.cache
def library() -> ctypes.CDLL:
    """Its calls keep the GIL. They are short, and getting it back from a busy thread is not."""
    return ctypes.PyDLL("libcuda.so.1")


@contextlib.contextmanager
def on_device(device: torch.device) -> Iterator[None]:
    """Lets any thread use torch on a GPU without harming the engine.

    A new thread is on GPU 0, where torch would make a context of some hundred MB. And by default,
    a thread that asks about an event ruins a CUDA graph that another thread is capturing.
    """
    mode = ctypes.c_int(_RELAXED)
    with torch.cuda.device(device):
        library().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
        try:
            yield
        finally:
            library().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
