"""Keeps a request quick beside a thread that is busy in Python and never polls.

Beside such a thread, each sleep ends with a wait of 5 ms for the GIL, and a request needs several
answers from its peer. So a caller that has begun to wait keeps the GIL for a moment, and handles
the answers as they come. It then queues for the GIL again at once, and not only when the next
answer is there, since the peer may be waiting for its own GIL just as long.
"""

import asyncio
import math
import time
from collections.abc import Callable

from pdxfer._native import Poller
from pdxfer.waiting import waits_block

# How long the GIL is kept in each round. The busy thread has its 5 ms between two rounds.
_ROUNDS_SECONDS = (0.001, 0.002, 0.002)
_CONTENDED_SECONDS = 0.002
_BETWEEN_PROBES_SECONDS = 0.05
# A thread that wants the GIL needs about this long to wake up and take it.
_HAND_OVER_SECONDS = 100e-6
# Waits that take long would only rob the busy thread, so each one doubles a pause, up to this.
_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.001, 1.0
# More tasks than this are better off sleeping together, and sharing each hand-over.
_FEW_WAITERS = 8


class GilWatch:
    """An event loop's other tasks wait for up to `keeps_loop` seconds before they have a turn."""

    def __init__(self, poller: Poller, keeps_loop: float) -> None:
        self._poller, self._keeps_loop = poller, keeps_loop
        self._loop_kept_since = math.inf
        self._is_contended = False
        self._next_probe = self._paused_until = 0.0
        self._pause = _SHORTEST_PAUSE_SECONDS

    def is_worthwhile(self) -> bool:
        if self._poller.loop_waiters > _FEW_WAITERS:
            return False
        now = time.monotonic()
        if now >= self._next_probe:
            self._hand_over()
        return self._is_contended and now >= self._paused_until

    async def wait_briefly(self, take_turn_and_test: Callable[[], bool]) -> bool:
        """Whether the test came true within the rounds."""
        if take_turn_and_test():
            return True
        if not waits_block.get() and not await self._may_keep_loop():
            return False
        for number, seconds in enumerate(_ROUNDS_SECONDS):
            if number and not self._hand_over():
                break
            until = time.monotonic() + seconds
            while (left := until - time.monotonic()) > 0:
                if take_turn_and_test():
                    self._pause = _SHORTEST_PAUSE_SECONDS
                    return True
                self._poller.wait_keeping_gil(left)
        self._paused_until = time.monotonic() + self._pause
        self._pause = min(self._pause * 2, _LONGEST_PAUSE_SECONDS)
        return False

    async def _may_keep_loop(self) -> bool:
        """Gives the loop a turn if one is due, which shows how many other tasks are waiting."""
        if self._loop_kept_since == math.inf:
            self._loop_kept_since = time.monotonic()
            asyncio.get_running_loop().call_soon(self._note_turn_of_loop)
        if time.monotonic() < self._loop_kept_since + self._keeps_loop:
            return True
        self._poller.add_loop_waiters(1)
        try:
            await asyncio.sleep(0)
            return self._poller.loop_waiters <= _FEW_WAITERS
        finally:
            self._poller.add_loop_waiters(-1)

    def _note_turn_of_loop(self) -> None:
        self._loop_kept_since = math.inf

    def _hand_over(self) -> bool:
        """Lets go of the GIL, and says whether another thread kept it for long."""
        before = time.monotonic()
        time.sleep(_HAND_OVER_SECONDS)
        after = time.monotonic()
        self._is_contended = after - before > _CONTENDED_SECONDS
        self._next_probe = after + _BETWEEN_PROBES_SECONDS
        return self._is_contended
