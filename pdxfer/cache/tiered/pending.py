"""Work that has started, for callers with an event loop and without."""

import contextlib
import threading
import time
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, wait
from typing import Any, TypeVar

from pdxfer.cache.pool import KVPool, check_layer
from pdxfer.errors import Aborted
from pdxfer.waiting import Pending

T = TypeVar("T")


class Request:
    """One call's results, its deadline and its cancellation, as the thread that serves it sees."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.deadline = float("inf")
        """For all waits together. `timeout` bounds each."""
        self.holds = contextlib.ExitStack()
        """What must be let go of before the caller hears of a failure. Use it in `copying`."""
        self._cancelled: Future[None] = Future()
        self._copying = threading.Lock()
        self._results: list[Future[Any]] = []

    @property
    def cancelled(self) -> bool:
        return self._cancelled.done()

    def promise(self) -> Future[Any]:
        """A result that fails with the request, unless it was given before."""
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()
        self._results.append(future)
        return future

    def wait(self, *futures: Future[Any]) -> bool:
        """Whether one of them ended, in time and before a cancellation."""
        left = min(self.timeout, self.deadline - time.monotonic(), threading.TIMEOUT_MAX)
        wait([*futures, self._cancelled], max(left, 0), FIRST_COMPLETED)
        return not self.cancelled and any(future.done() for future in futures)

    @contextlib.contextmanager
    def copying(self) -> Iterator[None]:
        """Around every use of the caller's blocks."""
        with self._copying:
            if self.cancelled:
                raise Aborted("The call was cancelled.")
            yield

    def cancel(self) -> None:
        give(self._cancelled, None)
        self.fail(Aborted("The call was cancelled."))

    def fail(self, error: BaseException) -> None:
        with self._copying:
            self.holds.close()
        for future in self._results:
            with contextlib.suppress(InvalidStateError):
                future.set_exception(error)


class Load:
    """A load in flight. Each of its results is the number of leading tokens that were found."""

    _done: Pending[int]

    def __init__(self, request: Request, pool: KVPool, page_tokens: int, by_layer: bool) -> None:
        self._request, self._pool, self._page_tokens = request, pool, page_tokens
        self._by_layer = by_layer
        self._steps = {step: request.promise() for step in (None, *pool.layers)}

    def hit(self) -> Pending[int]:
        """Ends when the length of the hit is settled, before any layer is copied."""
        return Pending(self._steps[None], self.cancel)

    def layer(self, layer: int) -> Pending[int]:
        """Ends when this layer is in the blocks."""
        return Pending(self._steps[check_layer(layer, self._pool.layers)], self.cancel)

    def done(self) -> Pending[int]:
        return self._done

    def cancel(self) -> None:
        """Returns once nothing writes the blocks, which is after one layer's copy at most."""
        self._request.cancel()

    def _report(self, layer: int | None, pages: int) -> None:
        """That a layer has landed, or with None that the hit is settled."""
        give(self._steps[layer], pages * self._page_tokens)


def give(future: Future[T], value: T) -> None:
    """Sets a result, unless a cancellation came first."""
    with contextlib.suppress(InvalidStateError):
        future.set_result(value)
