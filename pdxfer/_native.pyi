"""Plans, the CPU executor and the claims on blocks."""

import numpy as np
import torch
from numpy.typing import NDArray

_Ids = NDArray[np.int64] | NDArray[np.int32] | torch.Tensor
_IndexedPlan = tuple[NDArray[np.int64], NDArray[np.int64]]

class CopyPlan:
    """Made by `planner.Pairing.plan`, which checks the block ids."""

    def __init__(
        self,
        rows: NDArray[np.int64],
        src_ids: _Ids,
        src_block_size: int,
        dst_ids: _Ids,
        dst_block_size: int,
        start: int,
        end: int,
        memory: object,
        /,
    ) -> None: ...
    @property
    def bytes(self) -> int: ...
    def indexed(self) -> _IndexedPlan:
        """The pairing's rows, and each token's block and position in source and destination."""

    def count_runs(self) -> int: ...

class Executor:
    """See executor.h."""

    def submit(self, plans: list[CopyPlan], /) -> int: ...
    def finished(self) -> int: ...
    def has_fired(self, event: int, /) -> bool: ...
    def adopt_thread(self) -> None: ...

class RelayExecutor(Executor):
    """See relay_executor.h."""

    def __init__(
        self, set_context: int, query_event: int, exchange_capture_mode: int, context: int, /
    ) -> None: ...
    def take(self) -> list[_IndexedPlan] | None: ...
    def finish(self, failure: str, /) -> None: ...
    def close(self) -> None: ...

class CpuExecutor(Executor):
    def __init__(self, threads: int, simd: str = "") -> None: ...
    def run(self, plan: CopyPlan, streaming: bool = True) -> None:
        """Copies without the GIL. Streaming stores bypass the processor's cache."""

    def checksum(self, plan: CopyPlan, head_major: bool, block_rows: int, copies: bool) -> int:
        """The sum that a transfer makes of the source rows, in the copy's pass if it `copies`."""

def simd_levels() -> list[str]:
    """Those that this processor has, best first."""

def map_memory(fd: int, size: int, fresh: bool, /) -> NDArray[np.uint8]:
    """A shared file, or private zeroes for -1, in place and on huge pages where the kernel can.

    `fresh` says that nobody has used the memory yet. Raises OSError.
    """

def create_memory_file(name: str, /) -> int:
    """The descriptor of an empty memfd that can grow and never shrink. Raises OSError."""

def can_shrink(fd: int, /) -> bool:
    """Whether a memfd lacks the seal against shrinking. Raises OSError."""

def first_outside(ids: NDArray[np.int64], blocks: int, /) -> int | None:
    """The first id that a pool of `blocks` does not have."""

class BlockClaims:
    """The claims on each block, a bit for each. Every call is atomic."""

    def __init__(self, blocks: int, /) -> None: ...
    @property
    def free(self) -> int: ...
    def free_bits(self) -> bytes:
        """A bit for each block, lowest first, that says whether it is free."""

    def take(self, count: int, claim: int, /) -> NDArray[np.int64] | None:
        """Claims the lowest free blocks, or returns None if there are too few."""

    def add(self, ids: NDArray[np.int64], claim: int, /) -> int:
        """Returns -1, or a block that has the claim already, and then changes nothing."""

    def remove(self, ids: NDArray[np.int64], claim: int, /) -> int:
        """Returns -1, or a block that lacks the claim, and then changes nothing."""

    def add_reader(self, ids: NDArray[np.int64], /) -> None:
        """Counts one more reader of each block. A block that has a reader is not free."""

    def remove_reader(self, ids: NDArray[np.int64], /) -> None: ...

class Poller:
    """See csrc/control/poller.h. A failed system call is a RuntimeError."""

    @property
    def fd(self) -> int: ...
    @property
    def interrupts(self) -> int: ...
    def watch(self, fd: int, /) -> None: ...
    def unwatch(self, fd: int, /) -> None: ...
    def wake(self) -> None: ...
    def take_readable(self) -> list[int]: ...
    def has_work(self) -> bool: ...
    def wait_keeping_gil(self, seconds: float, /) -> None: ...
    @property
    def loop_waiters(self) -> int: ...
    def add_loop_waiters(self, count: int, /) -> None: ...
    def wait_as_control_thread(self, seconds: float, /) -> None: ...
    def wait_as_caller(self, interrupts_seen: int, seconds: float, /) -> bool:
        """Returns False at once if it is closed or was interrupted, or another caller waits."""

    def interrupt_caller(self) -> None: ...
    def close(self) -> None: ...

class ZmqSocket:
    """See csrc/control/zmq_socket.h."""

    def __init__(self, library: str, socket: int, /) -> None: ...
    def events(self) -> int: ...
    def send(self, routing_id: bytes, frame: bytes, /) -> int: ...
    def receive(self, is_router: bool, /) -> tuple[bytes, bytes, str] | None:
        """The routing id, the frame and the sender's host."""
