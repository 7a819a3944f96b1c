"""Memory that only this process maps, for devices and disks to write into."""

import ctypes
import mmap

import torch

from pdxfer._native import map_memory
from pdxfer.errors import OutOfMemory

_NO_FILE = -1


def private_memory(nbytes: int) -> torch.Tensor:
    """Zeroed and aligned bytes, in place, and on huge pages where the kernel has them."""
    try:
        memory = torch.from_numpy(map_memory(_NO_FILE, nbytes, True))
    except OSError as error:
        raise OutOfMemory(f"The cache cannot have {nbytes:,} bytes: {error}.") from error
    # After a fork, copy-on-write would part the memory from the devices that write into it.
    address = ctypes.c_void_p(memory.data_ptr())
    ctypes.CDLL(None).madvise(address, ctypes.c_size_t(nbytes), mmap.MADV_DONTFORK)
    return memory
