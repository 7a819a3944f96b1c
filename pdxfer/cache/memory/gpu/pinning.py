"""Pins host memory, once however many users ask for it."""

import logging
import threading
from dataclasses import dataclass

import torch

from pdxfer.cache.memory.gpu.native import cuda
from pdxfer.errors import TransportError

log = logging.getLogger(__name__)


@dataclass
class _Range:
    pinned: "cuda.Pinned"
    users: int = 0


# Reentrant, since the garbage collector may close a pin at any point.
_lock = threading.RLock()
_ranges: dict[tuple[int, int], _Range] = {}


def pin(device: torch.device, address: int, nbytes: int) -> bool:
    """Whether it worked. If not, copies are still right, and slow."""
    with _lock:
        if (found := _ranges.get((address, nbytes))) is None:
            try:
                pinned = cuda.Pinned(device.index, address, nbytes)
            except TransportError as error:
                log.warning("%s bytes stay pageable, so copies are slow. %s", f"{nbytes:,}", error)
                return False
            found = _Range(pinned)
        found.users += 1
        _ranges[address, nbytes] = found
        return True


def unpin(address: int, nbytes: int) -> None:
    with _lock:
        _ranges[address, nbytes].users -= 1
        if not _ranges[address, nbytes].users:
            _ranges.pop((address, nbytes)).pinned.close()
