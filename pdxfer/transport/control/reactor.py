"""Decides which thread handles a role's messages and engine events, and lets callers wait.

Handing work from one Python thread to another costs tens of microseconds, and 5 ms beside a thread
that is busy in Python. So a caller that polls or waits does the work itself. The control thread
does it when no caller does, for instance while the caller is in a forward pass.
"""

import asyncio
import contextlib
import functools
import logging
import os
import threading
import time
from collections.abc import Callable
from io import FileIO

from pdxfer._native import Poller
from pdxfer.transport.control.gil_watch import GilWatch
from pdxfer.transport.forks import RefusingLock
from pdxfer.waiting import Condition, Monitor, Signal, Sleeper

log = logging.getLogger(__name__)

TICK_SECONDS = 0.2
# Who waits for an offer has often just made a task for the last one, so it never keeps the loop.
_STEPS_KEEP_LOOP_SECONDS = 0.03
Callback = Callable[[], object]


class Reactor(Monitor):
    """Runs callbacks when a descriptor is readable, soon, or at each tick.

    They run under `lock`, which is the role's one lock. Nobody holds it while waiting for a peer.
    """

    def __init__(self, name: str) -> None:
        super().__init__()
        self.on_tick: list[Callback] = []
        self._poller = Poller()
        # Offers may be rare where the steps of a request are quick, so each has its own record.
        self._step_watch = GilWatch(self._poller, _STEPS_KEEP_LOOP_SECONDS)
        self._offer_watch = GilWatch(self._poller, 0)
        self._readers: dict[int, Callback] = {}
        self._soon: dict[Callback, None] = {}
        self._loops: dict[asyncio.AbstractEventLoop, FileIO] = {}
        self._running = True
        self._in_turn = False
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def watch(self, fd: int, callback: Callback) -> None:
        self._poller.watch(fd)
        self._readers[fd] = callback

    def unwatch(self, fd: int) -> None:
        del self._readers[fd]
        self._poller.unwatch(fd)

    def soon(self, callback: Callback) -> None:
        """Needs no lock. A callback that is due already runs only once."""
        self._soon[callback] = None
        self._poller.wake()

    def tick_soon(self) -> None:
        """For a deadline that has passed, and should not wait for the next tick."""
        for callback in list(self.on_tick):
            self.soon(callback)

    def poll(self) -> None:
        """Handles what has arrived, on this thread. It costs a microsecond if nothing has."""
        if self._poller.has_work():
            self._take_turn()

    async def wait_for_peer(
        self, signal: Signal, condition: Condition, timeout: float, for_offer: bool = False
    ) -> bool:
        """As `wait`, for what a peer may send within a moment."""
        watch = self._offer_watch if for_offer else self._step_watch
        if timeout > 0 and watch.is_worthwhile():

            def take_turn_and_test() -> bool:
                self._take_turn()
                return self._holds(condition)

            began = time.monotonic()
            if await watch.wait_briefly(take_turn_and_test):
                return True
            timeout -= time.monotonic() - began
        return await self.wait(signal, condition, timeout)

    def disown(self) -> None:
        """Makes every call in a forked child raise, since each one locks or polls."""
        refusing = RefusingLock()
        vars(self).update(lock=refusing, poll=refusing.__enter__, soon=lambda _: None)

    def stop(self) -> None:
        """No callback runs after this. The caller does not hold the lock."""
        with self.lock:
            self._running = False
            self._poller.wake()
            while self._loops:
                _detach(*self._loops.popitem())
        if self._thread.ident:
            self._thread.join()

    def close(self) -> None:
        self._poller.close()
        for callbacks in (self._readers, self._soon, self.on_tick):
            callbacks.clear()

    def _count_waiter(self, loop: asyncio.AbstractEventLoop, change: int) -> None:
        if change > 0 and loop not in self._loops:
            with self.lock:
                if self._running:
                    self._attach(loop)
        self._poller.add_loop_waiters(change)

    def _new_sleeper(self) -> Sleeper:
        return _WorkingSleeper(self._poller, self._take_turn) if self._running else Sleeper()

    def _attach(self, loop: asyncio.AbstractEventLoop) -> None:
        """Has an event loop watch the descriptors, from now until the role or the loop closes."""
        for closed in [old for old in self._loops if old.is_closed()]:
            self._loops.pop(closed).close()
        # The loop gets a descriptor of its own, since only its own thread can make it let go of
        # one. If none is to be had, the control thread does the work.
        with contextlib.suppress(OSError):
            self._loops[loop] = file = FileIO(os.dup(self._poller.fd))
            loop.add_reader(file, self._take_turn)

    def _take_turn(self) -> None:
        with self.lock:
            # A log handler or a signal handler may poll a request in the middle of a turn.
            if self._in_turn or not self._running:
                return
            self._in_turn = True
            try:
                for fd in self._poller.take_readable():
                    if callback := self._readers.get(fd):
                        _call(callback)
                for callback in list(self._soon):
                    del self._soon[callback]
                    _call(callback)
            except BaseException:
                self._poller.wake()  # A caller was interrupted, so another thread must go on.
                raise
            finally:
                self._in_turn = False

    def _run(self) -> None:
        next_tick = time.monotonic()
        while self._running:
            self._poller.wait_as_control_thread(next_tick - time.monotonic())
            if time.monotonic() >= next_tick:
                next_tick = time.monotonic() + TICK_SECONDS
                self.tick_soon()
            self._take_turn()


class _WorkingSleeper(Sleeper):
    """Also wakes when there is work, and does it, unless another blocked thread is doing so."""

    def __init__(self, poller: Poller, take_turn: Callback) -> None:
        super().__init__()
        self._poller, self._take_turn, self._interrupts = poller, take_turn, poller.interrupts

    def sleep(self, seconds: float) -> None:
        if self._poller.wait_as_caller(self._interrupts, seconds):
            self._take_turn()
        else:
            super().sleep(seconds)

    def wake(self) -> None:
        self._poller.interrupt_caller()
        super().wake()


def _detach(loop: asyncio.AbstractEventLoop, file: FileIO) -> None:
    try:
        loop.call_soon_threadsafe(functools.partial(_remove_reader, loop, file))
    except RuntimeError:  # The loop has closed, and watches nothing.
        file.close()


def _remove_reader(loop: asyncio.AbstractEventLoop, file: FileIO) -> None:
    loop.remove_reader(file)
    file.close()


def _call(callback: Callback) -> None:
    try:
        callback()
    except Exception:
        log.exception("A bug in pdxfer's handling of messages. Please report it.")
