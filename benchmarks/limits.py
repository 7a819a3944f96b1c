"""What a link can carry at most: one contiguous buffer, with no blocks and no negotiation."""

import contextlib
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

# This is far more than a processor's caches hold, as the pools are.
BYTES = 256 << 20
# On loopback, a small buffer keeps the bytes in flight within the caches, and a congestion control
# that paces its packets, as BBR does, only costs time. Together these nearly double the speed.
SEND_BUFFER_BYTES, CONGESTION_CONTROL = 200_000, b"reno"


class Limits:
    """Each method moves and checks BYTES, and returns the seconds that the moving took.

    NumPy's copies and the sockets' calls release the GIL, so the threads run side by side.
    """

    def __init__(self) -> None:
        self._source = np.random.default_rng(0).integers(1, 2**63, BYTES // 8)
        self._target = np.full_like(self._source, 0)

    def memcpy(self, threads: int) -> float:
        return self._time([(np.copyto, to, part) for part, to in self._parts(threads)])

    def sockets(self, connections: int) -> float:
        """Blocking sockets on loopback, with a thread at each end of each connection."""
        with socket.create_server(("127.0.0.1", 0)) as server, contextlib.ExitStack() as stack:
            calls = []
            for part, to in self._parts(connections):
                sender = stack.enter_context(socket.create_connection(server.getsockname()))
                sender.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER_BYTES)
                sender.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, CONGESTION_CONTROL)
                receiver = stack.enter_context(server.accept()[0])
                calls += [(sender.sendall, part), (receiver.recv_into, to, 0, socket.MSG_WAITALL)]
            return self._time(calls)

    def _parts(self, count: int) -> zip:
        return zip(*(np.array_split(a, count) for a in (self._source, self._target)), strict=True)

    def _time(self, calls: list[tuple]) -> float:
        with ThreadPoolExecutor(len(calls)) as threads:
            start = time.perf_counter()
            for future in [threads.submit(*call) for call in calls]:
                future.result()
            seconds = time.perf_counter() - start
        if not np.array_equal(self._source, self._target):
            raise RuntimeError("A plain copy delivered wrong bytes.")
        self._target.fill(0)
        return seconds
