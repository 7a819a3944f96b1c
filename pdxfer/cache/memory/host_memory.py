"""Host memory that another process on this host can map."""

import logging
import os
import weakref

import torch

from pdxfer._native import can_shrink, create_memory_file, map_memory
from pdxfer.cache.memory.limits import memory_limits
from pdxfer.errors import OutOfMemory

log = logging.getLogger(__name__)

ALIGNMENT = 4096
"""Memory that a disk or a network card reaches starts at a multiple of this."""


def aligned(nbytes: int, alignment: int = ALIGNMENT) -> int:
    return nbytes + -nbytes % alignment


class HostMemory:
    """A mapping that lasts as long as this object, or any tensor made from it.

    It is a memfd, which needs no /dev/shm and which the kernel frees with its last user, however
    that ends. `fd` is None where the system forbids memfds, for a peer's memory, and for memory
    that is not to be shared.
    """

    def __init__(self, fd: int, size: int, fresh: bool) -> None:
        self.bytes = torch.from_numpy(map_memory(fd, size, fresh))
        self.address, self.size = self.bytes.data_ptr(), size
        self.fd = fd if fresh and fd >= 0 else None
        self._close_fd = None if self.fd is None else weakref.finalize(self, os.close, fd)

    def close_fd(self) -> None:
        """Frees the descriptor once no more peers need it. The memory stays mapped everywhere."""
        self.fd = None
        if self._close_fd:
            self._close_fd()

    @classmethod
    def allocate(cls, size: int, name: str, shared: bool = True) -> "HostMemory":
        """Zeroed memory, with its pages in place so that no transfer waits for a page fault."""
        # The kernel grants a memfd of any size, and kills the process that fills it.
        if size > (available := memory_limits()[1]):
            raise OutOfMemory(f"The {name} needs {size:,} bytes, and {available:,} are available.")
        fd = -1
        try:
            fd = create_memory_file(f"pdxfer-{name}") if shared else -1
        except OSError as error:
            log.warning("No shared memory (%s), so peers cannot map the %s.", error, name)
        try:
            if fd >= 0:
                os.ftruncate(fd, size)
            return cls(fd, size, fresh=True)
        except OSError as error:
            if fd >= 0:
                os.close(fd)
            raise OutOfMemory(f"The {name} cannot have {size:,} bytes: {error}.") from error

    @classmethod
    def attach(cls, fd: int) -> "HostMemory":
        """Maps all of a peer's memfd, which the caller may then close. Raises OSError."""
        if can_shrink(fd):
            raise OSError("the memory could shrink under a copy")
        return cls(fd, os.fstat(fd).st_size, fresh=False)
