"""Runs plans on whichever processor reaches a pool's memory."""

from collections.abc import Callable

import torch

from pdxfer._native import CopyPlan, Executor
from pdxfer.cache.planner import cpu_executor
from pdxfer.errors import Unsupported

Mark = torch.cuda.Event | None


class Pin:
    """Host memory that a GPU can reach. Close it before the memory is unmapped."""

    def __init__(self, unpin: Callable[[], None] | None = None) -> None:
        self._unpin = unpin

    def close(self) -> None:
        """May be called twice."""
        unpin, self._unpin = self._unpin, None
        if unpin:
            unpin()


class Copier:
    """Copies between the memory of one device and the host's. Thread-safe."""

    def __init__(self, device: torch.device) -> None:
        if device.type != "cpu":
            raise Unsupported(f"There is no copy executor for {device}.")
        self.device = device
        self._executor = cpu_executor()

    @property
    def executor(self) -> Executor:
        """For the transfer engine."""
        return self._executor

    def mark(self) -> Mark:
        """Stands for the work that this thread has given the device so far."""
        return None

    def run(self, plan: CopyPlan, after: Mark = None) -> None:
        """Waits for a mark, copies, and returns with the bytes in place. Releases the GIL."""
        self._executor.run(plan)

    def write_back(self, plan: CopyPlan, after: Mark = None) -> None:
        """As `run`, for a plan into host pages. Give it all layers, so that pages move whole."""
        self._executor.run(plan)

    def pin(self, address: int, nbytes: int) -> Pin:
        """Makes host memory fast to copy to and from the device."""
        return Pin()

    def close(self) -> None:
        """May be called twice."""
