"""Locks between processes that a forked child does not inherit."""

import os
from pathlib import Path
from typing import Self

from pdxfer._index import try_lock_byte

_open_files: set["LockFile"] = set()
_forks = {"begun": 0, "ended": 0}


class LockFile:
    """A file that is open in order to be locked. Never map it: a mapping would keep its locks.

    A lock lasts while any process has the open file. A forked child, such as a tokenizer's worker,
    would thus keep the locks of a parent that was killed, so every child closes its copy at once.
    """

    fd: int

    def __init__(self, path: str | Path, flags: int = os.O_RDWR, mode: int = 0o666) -> None:
        while True:
            ended = _forks["ended"]
            self.fd = os.open(path, flags, mode)
            _open_files.add(self)
            if _forks["begun"] == ended:
                return
            # Another thread forked meanwhile, and its child may have a copy that it does not know.
            self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def try_lock_byte(self, byte: int, kind: int) -> bool:
        """Sets fcntl's F_RDLCK, F_WRLCK or F_UNLCK, unless another holder is in the way."""
        return try_lock_byte(self.fd, byte, kind)

    def close(self) -> None:
        """May be called twice. Unlock bytes first, in case a fork is under way."""
        fd, self.fd = self.fd, -1
        _open_files.discard(self)
        if fd >= 0:
            os.close(fd)


def _count_fork(step: str) -> None:
    _forks[step] += 1


def _close_in_child() -> None:
    _forks["ended"] = _forks["begun"]
    for file in list(_open_files):
        file.close()


os.register_at_fork(
    before=lambda: _count_fork("begun"),
    after_in_parent=lambda: _count_fork("ended"),
    after_in_child=_close_in_child,
)
