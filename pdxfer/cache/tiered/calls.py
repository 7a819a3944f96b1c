"""The calls in flight on one cache: the threads that serve them, and how they end at its close."""

import math
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from pdxfer.cache.tiered.back_end import MOST_WAITING_CALLS
from pdxfer.cache.tiered.request import Request, set_unless_cancelled
from pdxfer.cache.workers import Workers
from pdxfer.errors import Aborted, InvalidState
from pdxfer.waiting import Pending

T = TypeVar("T")

# Threads start only as they are needed. The last few are never taken by a wait for storage.
_MOST_THREADS = MOST_WAITING_CALLS + 64


class Calls:
    """Thread-safe. `loads_in_order` is for a group, whose ranks meet in each lookup and load."""

    def __init__(self, *, loads_in_order: bool) -> None:
        self.saves = Workers("save", 1)
        """One thread, so that saves keep their order among themselves and with `invalidate`."""
        self.loads = Workers("load", 1 if loads_in_order else _MOST_THREADS)
        self.waits = Workers("wait", _MOST_THREADS)
        """For the calls that may run in any order, even in a group: prefetch, flush, invalidate."""
        self._requests: set[Request] = set()
        self._saving: set[Request] = set()
        self._is_closing = False
        self._lock = threading.Lock()
        self._pid = os.getpid()

    @property
    def in_own_process(self) -> bool:
        """A forked child has no threads, and must not lift its parent's locks on a shared pool."""
        return os.getpid() == self._pid

    def check_process(self) -> None:
        if not self.in_own_process:
            raise InvalidState("The cache belongs to the process that made it. Make one here.")

    def check_open(self) -> None:
        self.check_process()
        if self._is_closing:
            raise InvalidState("The cache is closed.")

    def start(self, workers: Workers, request: Request, work: Callable[[], T]) -> Pending[T]:
        """Runs `work` on one of `workers`. The request's holds end before the caller is told."""
        result: Future[T] = request.promise()

        def serve() -> None:
            try:
                value = work()
                request.lift_holds()
                set_unless_cancelled(result, value)
            except Aborted:
                request.cancel()  # The error itself has a traceback that would keep the pools.
            except Exception as error:
                request.fail(error)
            finally:
                with self._lock:
                    self._requests.discard(request)
                    self._saving.discard(request)

        try:
            with self._lock:
                self.check_open()
                workers.submit(serve)
                self._requests.add(request)
        except BaseException:
            request.lift_holds()
            raise
        return Pending(result, request.cancel)

    def hurry_earlier_saves(self, save: Request) -> None:
        """A new save waits behind the others, so they may not wait for storage past its time."""
        with self._lock:
            save.deadline = time.monotonic() + save.timeout
            for earlier in self._saving:
                earlier.deadline = min(earlier.deadline, save.deadline)
            self._saving.add(save)

    def pause_saves(self, job: Future[Any], timeout: float) -> None:
        """Waits for a job on the thread of `saves`, but not past the time of a save behind."""
        pause = Request(timeout)
        with self._lock:
            pause.deadline = min((save.deadline for save in self._saving), default=math.inf)
            self._saving.add(pause)
        pause.wait(job)
        with self._lock:
            self._saving.discard(pause)

    def begin_closing(self) -> bool:
        """Refuses calls from now on. Only the first caller gets True, and must then `close`."""
        with self._lock:
            was_closing, self._is_closing = self._is_closing, True
        return not was_closing

    def close(self, timeout: float) -> bool:
        """Cancels every call, and says whether all the threads ended in time."""
        with self._lock:
            requests = list(self._requests)
        for request in requests:
            request.cancel()
        idle = [workers.close(timeout) for workers in (self.saves, self.loads, self.waits)]
        return all(idle)
