"""The CUDA executor, pinned memory and CUDA IPC. Built only where there is an nvcc."""

from pdxfer._native import CopyPlan, Executor
from pdxfer.errors import OutOfMemory, TransportError

class CudaError(TransportError): ...
class NoRoom(OutOfMemory): ...

class CudaExecutor(Executor):
    """A back end is "auto", "kernel", "direct" or "staged". A zero stands for the default."""

    def __init__(
        self, device: int, staging_bytes: int = ..., block_quota: int = 0, block_threads: int = 0
    ) -> None:
        """The last two tune `submit`, which serves transfers."""

    @property
    def takes_remote_writes(self) -> bool:
        """Whether kernels can be sure to see what a network card has written."""

    def launch(
        self,
        plan: CopyPlan,
        stream: int,
        backend: str = "auto",
        unroll: int = 0,
        block_quota: int = 0,
        block_threads: int = 0,
    ) -> None:
        """Starts the copy on a cudaStream_t. Ids in host memory are not read after it returns."""

    def run(self, plan: CopyPlan, backend: str = "auto") -> None:
        """Copies on a stream of its own, and waits without the GIL."""

class Pinned:
    """Host memory that stays pinned until this object is closed or dropped."""

    def __init__(self, device: int, address: int, nbytes: int, /) -> None: ...
    def close(self) -> None: ...

class KnownRange:
    """Saves copies from asking CUDA what a range is. Drop it before the memory is freed."""

    def __init__(self, device: int, address: int, nbytes: int, /) -> None: ...

class DeviceMemory:
    """One cudaMalloc. Closing it waits for the whole device."""

    def __init__(self, device: int, nbytes: int, /) -> None: ...
    @property
    def address(self) -> int: ...
    def close(self) -> None: ...

def share(device: int, address: int, nbytes: int, /) -> tuple[bytes, int]:
    """The IPC handle of the allocation that holds some device memory, and the offset in it."""

class PeerMemory:
    """Another process's allocation, which must have at least `nbytes`."""

    def __init__(self, device: int, handle: bytes, nbytes: int, /) -> None: ...
    @property
    def address(self) -> int: ...
    def close(self) -> None: ...

def pci_bus_id(device: int, /) -> str: ...
