"""What a link can carry at most: one contiguous buffer, with no blocks and no negotiation.

`memcpy` and `sockets` each move and check BYTES, and return the seconds that the moving took.
NumPy's copies and the sockets' calls release the GIL, so their threads run side by side.
"""

import contextlib
import functools
import multiprocessing
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import Pool
from unittest import mock

import numpy as np

# This is far more than a processor's caches hold, as the pools are.
BYTES = 256 << 20
# On loopback, a small buffer keeps the bytes in flight within the caches, and a congestion control
# that paces its packets, as BBR does, only costs time. Together these nearly double the speed.
SEND_BUFFER_BYTES, CONGESTION_CONTROL = 200_000, b"reno"
# glibc's memcpy uses the faster streaming stores only above a size that it derives from the
# cache's, and in a virtual machine that can be more than BYTES.
STREAMING_MEMCPY = {"GLIBC_TUNABLES": f"glibc.cpu.x86_non_temporal_threshold={1 << 20}"}


def start_process() -> Pool:
    """The process to call the two in. glibc reads its settings only when a process starts."""
    with mock.patch.dict(os.environ, STREAMING_MEMCPY):
        return multiprocessing.get_context("spawn").Pool(1)


def memcpy(threads: int) -> float:
    return _time([(np.copyto, to, part) for part, to in _parts(threads)])


def sockets(connections: int) -> float:
    """Blocking sockets on loopback, with a thread at each end of each connection."""
    with socket.create_server(("127.0.0.1", 0)) as server, contextlib.ExitStack() as stack:
        calls = []
        for part, to in _parts(connections):
            sender = stack.enter_context(socket.create_connection(server.getsockname()))
            sender.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER_BYTES)
            sender.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, CONGESTION_CONTROL)
            receiver = stack.enter_context(server.accept()[0])
            calls += [(sender.sendall, part), (receiver.recv_into, to, 0, socket.MSG_WAITALL)]
        return _time(calls)


@functools.cache
def _buffers() -> tuple[np.ndarray, np.ndarray]:
    source = np.arange(1, BYTES // 8 + 1)
    return source, np.full_like(source, 0)


def _parts(count: int) -> zip:
    return zip(*(np.array_split(buffer, count) for buffer in _buffers()), strict=True)


def _time(calls: list[tuple]) -> float:
    with ThreadPoolExecutor(len(calls)) as threads:
        start = time.perf_counter()
        for future in [threads.submit(*call) for call in calls]:
            future.result()
        seconds = time.perf_counter() - start
    source, target = _buffers()
    if not np.array_equal(source, target):
        raise RuntimeError("A plain copy delivered wrong bytes.")
    target.fill(0)
    return seconds
