"""One call on the cache: its deadline, its cancellation, and the results that it owes."""

import contextlib
import threading
import time
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, wait
from typing import Any, TypeVar

from pdxfer.cache.pool import check_layer
from pdxfer.errors import Aborted
from pdxfer.waiting import Pending

T = TypeVar("T")

# How soon a wait notices that another thread has brought its deadline forward.
_RECHECK_SECONDS = 0.1


class Request:
    """Shared by the thread that serves a call and the caller, who may cancel it at any time."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.deadline = float("inf")
        """When all waiting ends. Each wait is also bound by `timeout` since the last progress."""
        self._progressed_at = time.monotonic()
        self.holds = contextlib.ExitStack()
        """What must be let go of before the caller hears of the end. Add to it in `copying`."""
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
        while True:
            left = min(self._progressed_at + self.timeout, self.deadline) - time.monotonic()
            pause = min(max(left, 0), _RECHECK_SECONDS)
            ended = wait([*futures, self._cancelled], pause, FIRST_COMPLETED).done
            if self.cancelled or (not ended and left <= 0):
                return False
            if ended:
                self.note_progress()
                return True

    def note_progress(self) -> None:
        """Gives the next wait a whole `timeout`."""
        self._progressed_at = time.monotonic()

    @property
    def timed_out(self) -> bool:
        """Whether a whole `timeout` has passed with no progress."""
        return not self.cancelled and time.monotonic() >= self._progressed_at + self.timeout

    def lift_holds(self) -> None:
        with self._copying:
            self.holds.close()

    @contextlib.contextmanager
    def copying(self) -> Iterator[None]:
        """Surrounds every use of the caller's blocks, so that `cancel` can wait for its end."""
        with self._copying:
            if self.cancelled:
                raise Aborted("The call was cancelled.")
            yield

    def cancel(self) -> None:
        set_unless_cancelled(self._cancelled, None)
        self.fail(Aborted("The call was cancelled."))

    def fail(self, error: BaseException) -> None:
        self.lift_holds()
        for future in self._results:
            with contextlib.suppress(InvalidStateError):
                future.set_exception(error)


class Load:
    """A load in flight. Each of its results is the number of leading tokens that were found."""

    _done: Pending[int]

    def __init__(self, request: Request, layers: range) -> None:
        self._request, self._layers = request, layers
        self._steps = {step: request.promise() for step in (None, *layers)}

    def hit(self) -> Pending[int]:
        """Ends when the length of the hit is settled, before any layer is copied."""
        return Pending(self._steps[None], self.cancel)

    def layer(self, layer: int) -> Pending[int]:
        """Ends when this layer is in the blocks."""
        return Pending(self._steps[check_layer(layer, self._layers)], self.cancel)

    def done(self) -> Pending[int]:
        """Ends when every layer is in the blocks."""
        return self._done

    def cancel(self) -> None:
        """Returns once nothing writes the blocks, which is after one layer's copy at most."""
        self._request.cancel()

    def _report(self, layer: int | None, tokens: int) -> None:
        """Tells the caller that a layer has landed, or with None that the hit is settled."""
        set_unless_cancelled(self._steps[layer], tokens)


def set_unless_cancelled(future: Future[T], value: T) -> None:
    with contextlib.suppress(InvalidStateError):
        future.set_result(value)
