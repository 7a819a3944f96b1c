"""The ways to wait for what other threads do: on any event loop, or on a plain thread."""

import asyncio
import contextlib
import math
import threading
import time
from collections.abc import Callable, Coroutine, Generator, Iterator
from concurrent.futures import Future
from contextvars import ContextVar
from functools import cached_property
from typing import Any, NoReturn, TypeVar, cast

from pdxfer.errors import InvalidArgument, InvalidState

T = TypeVar("T")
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


class Pending(Coroutine[Any, Any, T]):
    """The result of a call that is already running: `await` it, block on `result()`, or poll.

    Cancelling the task that awaits it, or interrupting `result()`, cancels the work.
    """

    def __init__(self, future: Future[T], cancel: Callable[[], None] = lambda: None) -> None:
        self._future, self._cancel = future, cancel

    @property
    def finished(self) -> bool:
        """Whether `result()` would return or raise at once."""
        return self._future.done()

    def result(self) -> T:
        with self._cancelling():
            return self._future.result()

    def cancel(self) -> None:
        """Returns once nothing touches the call's blocks. Waiting then raises Aborted."""
        self._cancel()

    def __bool__(self) -> NoReturn:
        """Always raises: a truthy Pending would make `if load.done():` pass too early."""
        raise InvalidState("A Pending is neither true nor false. Await it, or ask for `finished`.")

    def __await__(self) -> Generator[Any, Any, T]:
        with self._cancelling():
            if self._future.done():
                return self._future.result()
            return (yield from asyncio.wrap_future(self._future).__await__())

    # These three make it a coroutine, which create_task and asyncio.run insist on.
    def send(self, value: Any, /) -> Any:
        return self._steps.send(value)

    def throw(self, *error: Any) -> Any:
        self._cancel()
        return self._steps.throw(*error)

    def close(self) -> None:
        self._steps.close()

    @cached_property
    def _steps(self) -> Generator[Any, Any, T]:
        return self.__await__()

    @contextlib.contextmanager
    def _cancelling(self) -> Iterator[None]:
        try:
            yield
        except (asyncio.CancelledError, KeyboardInterrupt):
            self._cancel()
            raise


def blocking(call: Coroutine[Any, Any, T]) -> T:
    """Waits on this thread for a call of a role, a request or a cache: `blocking(out.finish())`.

    KeyboardInterrupt does to it what cancellation does to a task.
    """
    if isinstance(call, Pending):
        return cast(T, call.result())
    if not isinstance(call, Coroutine):
        raise InvalidArgument(f"blocking() takes a call that one would await, not {call!r:.80}.")
    token = waits_block.set(True)
    try:
        call.send(None)
    except StopIteration as stop:
        return cast(T, stop.value)
    finally:
        waits_block.reset(token)
    call.close()
    raise InvalidArgument(f"blocking() runs only pdxfer's calls, and {call!r} awaits another.")
