"""Runs plans on whichever processor reaches a pool's memory."""

import weakref

import torch

from pdxfer._native import CopyPlan, CpuExecutor, Executor
from pdxfer.cache.layout.planner import cpu_executor
from pdxfer.cache.memory.gpu import driver, pinning
from pdxfer.cache.memory.gpu.fallback import TorchCopies
from pdxfer.cache.memory.gpu.native import cuda
from pdxfer.cache.memory.gpu.self_test import kernel_fault
from pdxfer.cache.memory.gpu.tuning import Tuning
from pdxfer.errors import InvalidState

DeviceEvent = torch.cuda.Event | None


class Pin:
    """Host memory that a GPU can reach. Close it before the memory is unmapped."""

    def __init__(self, device: torch.device | None, address: int, nbytes: int) -> None:
        self._unpin = None
        if device and nbytes and pinning.pin(device, address, nbytes):
            # Also at exit, which memory that is left pinned can stall for a long time.
            self._unpin = weakref.finalize(self, pinning.unpin, address, nbytes)

    @property
    def is_pinned(self) -> bool:
        return bool(self._unpin and self._unpin.alive)

    def close(self) -> None:
        """May be called twice."""
        if self._unpin:
            self._unpin()


class Copier:
    """Copies between the memory of one device and the host's. Thread-safe."""

    def __init__(self, device: torch.device) -> None:
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        self.device, self.on_gpu = device, device.type == "cuda"
        self.has_kernels = self.on_gpu and not kernel_fault(device)
        self.takes_remote_writes = not self.on_gpu
        """Whether the device can be sure to see what a network card has written to its memory."""
        self._copies: CpuExecutor | cuda.CudaExecutor | TorchCopies | None
        if self.has_kernels:
            tuning = Tuning.from_environment()
            self._copies = executor = cuda.CudaExecutor(
                device.index, block_quota=tuning.block_quota, block_threads=tuning.block_threads
            )
            self.takes_remote_writes = executor.takes_remote_writes
        else:
            self._copies = TorchCopies(device) if self.on_gpu else cpu_executor()

    @property
    def executor(self) -> Executor:
        """For the transfer engine, which must stop before this copier closes."""
        copies = self._open()
        return copies.executor if isinstance(copies, TorchCopies) else copies

    def record_event(self) -> DeviceEvent:
        """Stands for the work that this thread has given the device so far."""
        if not self.on_gpu:
            return None
        event = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
        event.record(torch.cuda.current_stream(self.device))
        return event

    def has_passed(self, event: torch.cuda.Event) -> bool:
        with driver.on_device(self.device):
            return bool(event.query())  # type: ignore[no-untyped-call]

    def wait_for(self, event: torch.cuda.Event) -> None:
        with driver.on_device(self.device):
            event.synchronize()

    def run(self, plan: CopyPlan, after: DeviceEvent = None) -> None:
        """Waits for an event, copies, and returns with the bytes in place. Releases the GIL."""
        self._run(plan, after, "auto")

    def write_back(self, plan: CopyPlan, after: DeviceEvent = None) -> None:
        """As `run`, for a plan into host pages. Give it all layers, so that pages move whole."""
        self._run(plan, after, "staged")

    def launch(self, plan: CopyPlan, backend: str, unroll: int, block_quota: int) -> None:
        """Starts a copy on this thread's current stream. On a CPU it returns when it is done."""
        copies = self._open()
        if isinstance(copies, CpuExecutor):
            copies.run(plan)
        else:
            stream = torch.cuda.current_stream(self.device).cuda_stream
            copies.launch(plan, stream, backend, unroll, block_quota)

    def pin(self, address: int, nbytes: int) -> Pin:
        """Makes host memory fast to copy to and from the device. Pin a buffer whole."""
        return Pin(self.device if self.has_kernels else None, address, nbytes)

    def close(self) -> None:
        """Frees streams and buffers once the copies in progress end. May be called twice."""
        self._copies = None

    def _run(self, plan: CopyPlan, after: DeviceEvent, backend: str) -> None:
        copies = self._open()
        if after:
            self.wait_for(after)
        if isinstance(copies, CpuExecutor):
            copies.run(plan)
        else:
            copies.run(plan, backend)

    def _open(self) -> "CpuExecutor | cuda.CudaExecutor | TorchCopies":
        if (copies := self._copies) is None:
            raise InvalidState(f"The copier of {self.device} is closed.")
        return copies
