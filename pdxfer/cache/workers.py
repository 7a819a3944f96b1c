"""Threads for the cache's background work."""

import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from pdxfer.errors import InvalidState

T = TypeVar("T")


class Workers:
    """Runs jobs in order, on up to `most` threads that start as they are needed.

    Unlike ThreadPoolExecutor's, these are daemons: storage that hangs cannot stop an exit.
    """

    def __init__(self, name: str, most: int) -> None:
        self._name, self._most = f"pdxfer-{name}", most
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
        self._jobs = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._unfinished: set[Future[Any]] = set()
        self._lock = threading.Lock()
        self._closed = False

    def submit(self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            if self._closed:
                raise InvalidState("The cache is closed.")
            if len(self._threads) < min(len(self._unfinished) + 1, self._most):
                thread = threading.Thread(target=self._work, name=self._name, daemon=True)
                thread.start()
                self._threads.append(thread)
            self._unfinished.add(future)
            self._jobs.put((future, job))
        return future

    def unfinished(self) -> list[Future[Any]]:
        with self._lock:
            return [future for future in self._unfinished if not future.done()]

    def close(self, timeout: float) -> bool:
        """Takes no more jobs, and says whether those that it had ended in time."""
        deadline = time.monotonic() + timeout
        with self._lock:
            self._closed = True
        for _ in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))
        return not any(thread.is_alive() for thread in self._threads)

    def _work(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        """A call of its own, so that an idle thread keeps no job's memory alive."""
        if (item := self._jobs.get()) is None:
            return False
        future, job = item
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(job())
            except BaseException as error:
                future.set_exception(error)
        with self._lock:
            self._unfinished.discard(future)
        return True
