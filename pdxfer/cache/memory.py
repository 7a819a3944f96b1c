"""Host memory that another process on this host can map."""

import fcntl
import logging
import mmap
import os
import weakref
from pathlib import Path

import numpy as np
import torch

from pdxfer.errors import OutOfMemory

log = logging.getLogger(__name__)


class HostMemory:
    """A mapping that lasts as long as this object, or any tensor made from it.

    It is a memfd, which needs no /dev/shm and which the kernel frees with its last user, however
    that ends. `fd` is None where the system forbids memfds, and for a peer's memory.
    """

    def __init__(self, mapping: mmap.mmap, fd: int | None) -> None:
        self.fd = fd
        self.bytes = torch.from_numpy(np.frombuffer(mapping, np.uint8))
        self.address = self.bytes.data_ptr()
        self.size = len(mapping)
        if fd is not None:
            weakref.finalize(self, os.close, fd)

    @classmethod
    def allocate(cls, size: int, name: str) -> "HostMemory":
        """Zeroed memory, with its pages in place so that no transfer waits for a page fault."""
        # The kernel grants a memfd of any size, and kills the process that fills it.
        if size > (available := _available_bytes()):
            raise OutOfMemory(f"The {name} needs {size:,} bytes, and {available:,} are available.")
        try:
            fd = os.memfd_create(f"pdxfer-{name}", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        except OSError as error:
            log.warning("No shared memory (%s), so peers cannot map the %s.", error, name)
            return cls(mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_POPULATE), None)
        try:
            os.ftruncate(fd, size)
            fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
            return cls(mmap.mmap(fd, size, mmap.MAP_SHARED | mmap.MAP_POPULATE), fd)
        except OSError as error:
            os.close(fd)
            raise OutOfMemory(f"The {name} cannot have {size:,} bytes: {error}.") from error

    @classmethod
    def attach(cls, fd: int) -> "HostMemory":
        """Maps all of a peer's memfd, which the caller may then close. Raises OSError."""
        if not fcntl.fcntl(fd, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK or not os.fstat(fd).st_size:
            raise OSError("the memory is empty, or could shrink under a copy")
        return cls(mmap.mmap(fd, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE), None)


def _available_bytes() -> int:
    lines = Path("/proc/meminfo").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith("MemAvailable"))
