"""The two ways in which all that a cache has saved becomes a miss: invalidate and reset."""

import logging
import secrets
import threading
from concurrent.futures import Future

from pdxfer.cache.tiered.calls import Calls
from pdxfer.cache.tiered.controller import Controller
from pdxfer.cache.tiered.hashing import seed_of
from pdxfer.cache.tiered.request import Request
from pdxfer.errors import InvalidArgument, StorageError
from pdxfer.waiting import Pending

log = logging.getLogger(__name__)


class Generations:
    """Each invalidation and each reset begins a new generation of pages.

    The names of the weights and of the last reset go into every key. So with a new name, older
    pages are simply never found. Without one the keys stay, and the pages must be removed.
    """

    def __init__(self, calls: Calls, weights: str | None) -> None:
        _check_names(weights=weights)
        self.current = 0
        """The number of this generation. By it, events leave out the pages of earlier calls."""
        self._calls, self._weights = calls, weights
        self._reset_name: str | None = None
        self._reset_names: set[str] = set()
        self._lock = threading.Lock()

    def seed(self, adapter: str | None, salt: str | None) -> bytes:
        """What precedes a prompt's first page in this generation's keys."""
        return seed_of(adapter, salt, self._weights, self._reset_name)

    def invalidate(
        self, controller: Controller, weights: str | None, timeout: float
    ) -> Pending[None]:
        _check_names(weights=weights)
        keeps_keys = weights in (None, self._weights)
        self._weights = self._weights if weights is None else weights
        generation = self._advance()
        # This is not the caller's request, so that cancelling the call ends only the caller's wait.
        # Half an invalidation would leave stale hits.
        waiting = Request(timeout)

        def begin() -> Future[None] | None:
            if controller.feed:
                controller.feed.forget(generation)
            removal = controller.invalidate(remove_stored=keeps_keys)
            waiting.note_progress()
            if removal:  # Later saves wait for it, or else their backups would be lost.
                self._calls.pause_saves(removal, timeout)
            return removal

        # It takes its turn among the saves, so that it follows all that were called before it.
        begun = self._calls.saves.submit(begin)
        return self._calls.start(
            self._calls.waits, Request(timeout), lambda: _wait_for_removal(begun, waiting)
        )

    def reset(self, controller: Controller, name: str | None) -> None:
        """Takes effect at once, since it only changes the keys."""
        _check_names(reset=name)
        if name in self._reset_names:
            raise InvalidArgument(f"The cache was reset as {name!r} before. Give a new name.")
        self._reset_name = secrets.token_hex(16) if name is None else name
        self._reset_names.add(self._reset_name)
        generation = self._advance()
        if controller.feed:
            controller.feed.forget(generation)

    def _advance(self) -> int:
        with self._lock:
            self.current += 1
            return self.current


def _check_names(weights: str | None = None, reset: str | None = None) -> None:
    """Raises for a name that cannot go into a key."""
    seed_of(None, None, weights, reset)


def _wait_for_removal(begun: Future[Future[None] | None], waiting: Request) -> None:
    if not (removal := begun.result()):
        return
    if not waiting.wait(removal):
        problem = (
            f"The stored pages have not been removed after {waiting.timeout} s. This cache leaves "
            "storage alone until they are."
        )
        log.warning("%s", problem)
        raise StorageError(problem)
    removal.result()
