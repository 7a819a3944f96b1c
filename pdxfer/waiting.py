"""The ways to wait for what other threads do: on any event loop, or on a plain thread."""

import asyncio
import contextlib
import itertools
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
# Every await of the roles ends in Monitor.wait, so this alone makes them all run without a loop.
waits_block = ContextVar("waits_block", default=False)
_PAUSE_SECONDS, _BETWEEN_PAUSES_SECONDS = 1e-6, 200e-6
_next_pause = 0.0


class Signal:
    """Tells those who wait that something has changed. It needs no lock."""

    __slots__ = ("_wakers",)

    def __init__(self) -> None:
        self._wakers: dict[Callable[[], object], None] = {}

    def add(self, waker: Callable[[], object]) -> None:
        self._wakers[waker] = None

    def discard(self, waker: Callable[[], object]) -> None:
        self._wakers.pop(waker, None)

    def notify(self) -> None:
        if self._wakers:
            for waker in tuple(self._wakers):
                waker()

    def notify_one(self) -> None:
        """Wakes the one that has waited longest, for something that only one can have."""
        for waker in list(itertools.islice(self._wakers, 1)):
            self.discard(waker)
            waker()


class Monitor:
    """A lock, and waits for conditions on the state that it guards."""

    def __init__(self) -> None:
        self.lock = threading.RLock()

    async def wait(self, signal: Signal, condition: Condition, timeout: float | None) -> bool:
        """Whether the condition came true in time. It is tested each time that `signal` fires.

        It is tested once more at the deadline, since the loop may have been blocked meanwhile.
        """
        if waits_block.get():
            return self.block(signal, condition, timeout)
        loop = asyncio.get_running_loop()
        deadline = loop.time() + (math.inf if timeout is None else timeout)
        while True:
            # The waker is added before the test, so that no signal is missed between the two.
            wakeup, timer = _Wakeup(loop), None
            signal.add(wakeup)
            self._count_waiter(loop, 1)
            try:
                if self._holds(condition):
                    return True
                if loop.time() >= deadline:
                    return False
                if deadline < math.inf:
                    timer = loop.call_at(deadline, wakeup.ring)
                await wakeup.future
            finally:
                self._count_waiter(loop, -1)
                signal.discard(wakeup)
                if timer:
                    timer.cancel()

    def block(self, signal: Signal, condition: Condition, timeout: float | None) -> bool:
        """As `wait`, for a thread without an event loop."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while True:
            sleeper = self._new_sleeper()
            signal.add(sleeper.wake)
            try:
                if self._holds(condition):
                    return True
                if (left := deadline - time.monotonic()) <= 0:
                    return False
                sleeper.sleep(left)
            finally:
                signal.discard(sleeper.wake)

    def _holds(self, condition: Condition) -> bool:
        with self.lock:
            return bool(condition())

    # A role's reactor overrides these two, to have those who wait handle its messages meanwhile.

    def _count_waiter(self, loop: asyncio.AbstractEventLoop, change: int) -> None:
        """Called with 1 as an await begins, and with -1 as it ends."""

    def _new_sleeper(self) -> "Sleeper":
        return Sleeper()


class Sleeper:
    """One sleep of a blocked thread. Waking it before it has begun makes it end at once."""

    def __init__(self) -> None:
        self._asleep = threading.Lock()
        self._asleep.acquire()

    def sleep(self, seconds: float) -> None:
        self._asleep.acquire(timeout=min(seconds, threading.TIMEOUT_MAX))

    def wake(self) -> None:
        with contextlib.suppress(RuntimeError):  # It has been woken already.
            self._asleep.release()


class _Wakeup:
    """Ends one await on an event loop. Any thread may call it."""

    __slots__ = ("_is_called", "_loop", "_thread", "future")

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self._thread = loop, threading.get_ident()
        self._is_called = False
        self.future: asyncio.Future[None] = loop.create_future()

    def __call__(self) -> None:
        if self._is_called:
            return
        self._is_called = True
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            if threading.get_ident() == self._thread:
                self.ring()
            else:
                self._loop.call_soon_threadsafe(self.ring)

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
        if not self._future.done():
            _let_workers_run()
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


def _let_workers_run() -> None:
    """Lets go of the GIL for a moment, though not often enough to slow a loop that polls.

    The cache's threads need the GIL between their native steps. Beside a caller that is busy in
    Python, each would otherwise wait 5 ms for it.
    """
    global _next_pause
    if time.monotonic() >= _next_pause:
        time.sleep(_PAUSE_SECONDS)
        _next_pause = time.monotonic() + _BETWEEN_PAUSES_SECONDS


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
