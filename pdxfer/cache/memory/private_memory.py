"""Memory that only this process maps, for devices and disks to write into."""

import torch

from pdxfer._native import map_memory
from pdxfer.errors import OutOfMemory

_NO_FILE = -1


def private_memory(nbytes: int) -> torch.Tensor:
    """Zeroed and aligned bytes, in place, and on huge pages where the kernel has them."""
    try:
        return torch.from_numpy(map_memory(_NO_FILE, nbytes, True))
    except OSError as error:
        raise OutOfMemory(f"The cache cannot have {nbytes:,} bytes: {error}.") from error
