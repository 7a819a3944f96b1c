"""The control thread, which answers peers while the caller's own loop is busy."""

import logging
import os
import select
import threading
import time
from collections.abc import Callable

log = logging.getLogger(__name__)

TICK_SECONDS = 0.2
Callback = Callable[[], object]


class Reactor:
    """Runs callbacks under `lock`: when a descriptor is readable, soon, or at each tick."""

    def __init__(self, lock: "threading.RLock", name: str) -> None:
        self.on_tick: list[Callback] = []
        self._lock = lock
        self._epoll = select.epoll()
        self._wake_fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._readers: dict[int, Callback] = {}
        self._soon: dict[Callback, None] = {}
        self._running = True
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self.watch(self._wake_fd, lambda: os.eventfd_read(self._wake_fd))

    def start(self) -> None:
        self._thread.start()

    def watch(self, fd: int, callback: Callback) -> None:
        self._readers[fd] = callback
        self._epoll.register(fd, select.EPOLLIN)

    def unwatch(self, fd: int) -> None:
        del self._readers[fd]
        self._epoll.unregister(fd)

    def soon(self, callback: Callback) -> None:
        """The caller holds the lock. A callback that is due already runs only once."""
        if self._running and not self._soon:
            os.eventfd_write(self._wake_fd, 1)
        self._soon[callback] = None

    def stop(self) -> None:
        """The caller does not hold the lock."""
        with self._lock:
            self._running = False
            os.eventfd_write(self._wake_fd, 1)
        if self._thread.ident:
            self._thread.join()

    def close(self) -> None:
        self._epoll.close()
        os.close(self._wake_fd)
        for callbacks in (self._readers, self._soon, self.on_tick):
            callbacks.clear()

    def _run(self) -> None:
        next_tick = time.monotonic()
        while self._running:
            events = self._epoll.poll(max(next_tick - time.monotonic(), 0))
            for fd, _ in events:
                with self._lock:
                    if fd in self._readers:
                        _call(self._readers[fd])
            with self._lock:
                due, self._soon = list(self._soon), {}
                if time.monotonic() >= next_tick:
                    next_tick = time.monotonic() + TICK_SECONDS
                    due += self.on_tick
                for callback in due:
                    _call(callback)


def _call(callback: Callback) -> None:
    try:
        callback()
    except Exception:
        log.exception("A bug in pdxfer's control thread. Please report it.")
