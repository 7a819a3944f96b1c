"""Lets callers on any event loop wait for state that other threads change."""

import asyncio
import contextlib
import math
import threading
import time
from collections.abc import Callable
from contextvars import ContextVar

Condition = Callable[[], object]
# Every await of the roles ends in Signal.wait, so this alone makes them all run without a loop.
waits_block = ContextVar("waits_block", default=False)


class Signal:
    """Says that something changed. Conditions run under `lock`; `notify` needs no lock."""

    __slots__ = ("_lock", "_wakers")

    def __init__(self, lock: "threading.RLock") -> None:
        self._lock = lock
        self._wakers: set[Callable[[], object]] = set()

    def sibling(self) -> "Signal":
        """Another signal, under the same lock."""
        return Signal(self._lock)

    def notify(self) -> None:
        # A copy, or a waiter that wakes and waits again could keep this loop going.
        for waker in tuple(self._wakers):
            self._wakers.discard(waker)
            waker()

    async def wait(self, condition: Condition, timeout: float | None) -> bool:
        """Whether the condition came true in time. It is tested once more at the deadline, since
        the loop may have been blocked meanwhile."""
        if waits_block.get():
            return self.block(condition, timeout)
        loop = asyncio.get_running_loop()
        deadline = None if timeout is None else loop.time() + timeout
        while True:
            alarm = _Alarm(loop)
            self._wakers.add(alarm)
            timer = None
            try:
                if self._holds(condition):
                    return True
                if deadline is not None:
                    if loop.time() >= deadline:
                        return False
                    timer = loop.call_at(deadline, alarm.ring)
                await alarm.future
            finally:
                self._wakers.discard(alarm)
                if timer:
                    timer.cancel()

    def block(self, condition: Condition, timeout: float | None) -> bool:
        """As `wait`, for a thread."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while True:
            event = threading.Event()
            self._wakers.add(event.set)
            try:
                if self._holds(condition):
                    return True
                if time.monotonic() >= deadline:
                    return False
                event.wait(min(deadline - time.monotonic(), threading.TIMEOUT_MAX))
            finally:
                self._wakers.discard(event.set)

    def _holds(self, condition: Condition) -> bool:
        with self._lock:
            return bool(condition())


class _Alarm:
    __slots__ = ("future", "loop")

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.future: asyncio.Future[None] = loop.create_future()

    def __call__(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self.loop.call_soon_threadsafe(self.ring)

    def ring(self) -> None:
        if not self.future.done():
            self.future.set_result(None)
