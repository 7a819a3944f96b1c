"""A host pool and its prefix index in one file, which the processes of a host map together.

The kernel drops a process's locks however it ends, so locks on single bytes of the file say who is
alive, with no heartbeat and no leader.
"""

import contextlib
import errno
import fcntl
import json
import mmap
import os
import re
import stat
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from pdxfer._index import MOST_MEMBERS, PrefixIndex
from pdxfer.cache.host.budget import HostBudget
from pdxfer.cache.host.layout import HostLayout
from pdxfer.cache.host.pages import HostPages
from pdxfer.cache.layout.shard import Shard
from pdxfer.cache.lock_file import LockFile
from pdxfer.cache.memory.host_memory import ALIGNMENT, aligned
from pdxfer.cache.pool import KVPool
from pdxfer.cache.tiered.stored_format import fingerprint, geometry
from pdxfer.checks import user_path
from pdxfer.errors import InvalidArgument, OutOfMemory, Overloaded, SpecMismatch, Timeout

# Raise this with any change to the layout of the file or of the index.
_VERSION = 4
_HUGE_PAGE = 2 << 20
_HEADER_BYTES = 64 * ALIGNMENT
# A lock on byte n says that member n is alive. A process locks the next byte while it joins or
# leaves, and every member shares a lock on the one after that.
_JOINING, _IN_USE = MOST_MEMBERS, MOST_MEMBERS + 1
_NAME = re.compile(r"[\w.-]{1,100}", re.ASCII)


def shared_path(shared: str, shard: Shard) -> Path:
    """Each rank has a pool of its own under a name."""
    folder, name = os.path.split(shared if isinstance(shared, str | Path) else "")
    if not _NAME.fullmatch(name) or "\0" in folder:
        raise InvalidArgument(
            f"shared is {shared!r}, and must be a name of letters, digits, '.', '_' and '-', or a "
            "path that ends in one."
        )
    rank = f"tp{shard.tp_rank}.pp{shard.pp_rank}.dcp{shard.dcp_rank}"
    return (user_path("shared", folder or "/dev/shm") / f"pdxfer-{name}.{rank}").absolute()


def remove_shared(shared: str, shard: Shard) -> None:
    """Removes the files that killed processes left under a name, one for each kind of page."""
    path = shared_path(shared, shard)
    for file in (path, *path.parent.glob(f"{path.name}+*")):
        file.unlink(missing_ok=True)


class SharedHostPages(HostPages):
    """The first process to come sets the size, and the last to go removes the file."""

    index: PrefixIndex

    def __init__(
        self,
        path: Path,
        pool: KVPool,
        layout: HostLayout,
        pages: int,
        *,
        pin: bool,
        budget: HostBudget,
        timeout: float,
    ) -> None:
        self._path, self._timeout = path, timeout
        self._dismissing = threading.Lock()
        super().__init__(pool, layout, pages, pin=pin, budget=budget, allocator=None)

    def dismiss_dead(self) -> None:
        """Takes back the pages that killed processes held."""
        with self._dismissing:
            others = self.index.members() & ~(1 << self._member)
            for member in range(others.bit_length()):
                # Holding its lock keeps a newcomer from taking the number meanwhile.
                if others >> member & 1 and self._lock(member, fcntl.F_WRLCK):
                    try:
                        self.index.dismiss(member)
                    finally:
                        self._lock(member, fcntl.F_UNLCK)

    def _allocate(
        self, budget: HostBudget, allocator: Callable[[int], torch.Tensor]
    ) -> torch.Tensor:
        try:
            self._wait_to_join()
            self._cleanup.callback(self._locks.close)
            self._cleanup.callback(self._leave)
            # After a failure that lock is kept until `_leave`, so nobody joins half a pool.
            start = self._join(budget)
            self._lock(_JOINING, fcntl.F_UNLCK)
            # This takes long for a large pool, and need not keep anybody out.
            return torch.from_numpy(self._map(start, self.layout.nbytes(self.pages)))
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.ENOMEM):
                raise OutOfMemory(
                    f"{self._path.parent} has no room for a shared host pool of "
                    f"{self.layout.nbytes(self.pages):,} bytes. In Docker, raise --shm-size."
                ) from error
            if isinstance(error, Timeout):
                raise
            raise InvalidArgument(f"{self._path} cannot be shared: {error}.") from error

    def _wait_to_join(self) -> None:
        """Making a large pool may take longer than the time-out, so its growth restarts that."""
        seen = 0
        while not _poll(self._enter, self._timeout):
            before, seen = seen, self._filled
            if seen == before:
                raise Timeout(f"Another process has kept {self._path} locked for too long.")

    def _enter(self) -> bool:
        """Opens the file and takes the lock for joining."""
        self._locks = LockFile(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        self._fd = self._locks.fd
        with contextlib.ExitStack() as failure:
            failure.callback(self._locks.close)
            found = os.fstat(self._fd)
            if found.st_uid != os.geteuid() or not stat.S_ISREG(found.st_mode):
                raise PermissionError("it is not a file of this user's")
            self._filled = found.st_blocks
            # The last to go may have removed the file since it was opened.
            if not self._lock(_JOINING, fcntl.F_WRLCK) or not os.fstat(self._fd).st_nlink:
                return False
            failure.pop_all()
        return True

    def _join(self, budget: HostBudget) -> int:
        """Makes or checks the file, and opens its index. Returns where the pages start."""
        facts = geometry(self.layout)
        ours = {
            "shared pool version": _VERSION,
            **{name: facts[name] for name in ("model", "revision", "page size")},
            "dtype": self.layout.spec.dtype,
            "layout": self.layout.name,
            "tp_size": self.layout.shard.tp_size,
            **{f"setting {name}": text for name, text in (self.layout.spec.settings or {}).items()},
            "fingerprint of layers, tensors and scales": fingerprint(facts),
        }
        first = self._lock(_IN_USE, fcntl.F_WRLCK)
        self._lock(_IN_USE, fcntl.F_RDLCK)
        left_behind = 0
        if first:
            # The budget counted as used what killed processes left here, and that is freed now.
            left_behind = os.fstat(self._fd).st_blocks * 512
            os.ftruncate(self._fd, 0)
        else:
            self.pages = self._agreed_pages(ours)
        start = aligned(_HEADER_BYTES + PrefixIndex.bytes_for(self.pages), _HUGE_PAGE)
        nbytes = self.layout.nbytes(self.pages)
        if first:
            self._cleanup.callback(budget._book(max(nbytes - left_behind, 0)).close)
            # A sparse file would kill whoever touched a page that the file system cannot give.
            os.posix_fallocate(self._fd, 0, start + nbytes)
            os.pwrite(self._fd, json.dumps(ours | {"pages": self.pages}).encode(), 0)
        free = (member for member in range(MOST_MEMBERS) if self._lock(member, fcntl.F_WRLCK))
        if (member := next(free, None)) is None:
            raise Overloaded(f"{self._path} has {MOST_MEMBERS} processes, and takes no more.")
        self._member = member
        self._cleanup.callback(self._lock, member, fcntl.F_UNLCK)
        memory = self._map(0, start)[_HEADER_BYTES:]
        # The index keeps its memory alive, and so its file too, however late its last call comes.
        index_lock = LockFile(self._reopening_path())
        weakref.finalize(memory, index_lock.close).atexit = False
        self.index = PrefixIndex(memory, self.pages, member, first, self._timeout, index_lock.fd)
        # Its mapping would keep the whole file in memory.
        self._cleanup.callback(delattr, self, "index")
        return start

    def _map(self, offset: int, nbytes: int) -> NDArray[np.uint8]:
        # A mapping keeps its open file, also in a forked child, so that file must have no locks.
        with self._reopening_path().open("r+b") as file:
            flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
            mapping = mmap.mmap(file.fileno(), nbytes, flags, offset=offset)
        with contextlib.suppress(OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
        return np.frombuffer(mapping, np.uint8)

    def _reopening_path(self) -> Path:
        """Opens the very file that this pool has, even if its name has been given to another."""
        return Path(f"/proc/self/fd/{self._fd}")

    def _agreed_pages(self, ours: dict[str, object]) -> int:
        try:
            theirs = json.loads(os.pread(self._fd, _HEADER_BYTES, 0).partition(b"\0")[0])
        except ValueError:
            theirs = {}
        for name, value in ours.items():
            if theirs.get(name) != value:
                raise SpecMismatch(
                    f"The shared host pool {self._path} has the {name} {theirs.get(name)!r}, and "
                    f"this cache has {value!r}. Make them equal, or use another name."
                )
        return int(theirs["pages"])

    def _leave(self) -> None:
        inside = _poll(lambda: self._lock(_JOINING, fcntl.F_WRLCK), self._timeout)
        self._lock(_IN_USE, fcntl.F_UNLCK)
        if inside and self._lock(_IN_USE, fcntl.F_WRLCK) and os.fstat(self._fd).st_nlink:
            self._path.unlink(missing_ok=True)
        self._lock(_IN_USE, fcntl.F_UNLCK)
        self._lock(_JOINING, fcntl.F_UNLCK)

    def _lock(self, byte: int, kind: int) -> bool:
        """Locks of an open file, not of a process, so that one process may join twice."""
        return self._locks.try_lock_byte(byte, kind)


def _poll(attempt: Callable[[], bool], timeout: float) -> bool:
    """Repeats an attempt until it succeeds, since locks between processes have no timed wait."""
    deadline = time.monotonic() + timeout
    while not attempt():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.002)
    return True
