"""The memory that the packed lane's frames pass through: its size, and whether it is on a GPU."""

import threading
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Generic, TypeVar

from pdxfer.cache.memory.copier import Copier
from pdxfer.cache.memory.gpu.native import cuda
from pdxfer.cache.memory.gpu.tuning import Tuning
from pdxfer.cache.memory.host_memory import HostMemory
from pdxfer.errors import OutOfMemory
from pdxfer.transport.data import _ucx, gpu
from pdxfer.transport.data.contexts import Context, Region
from pdxfer.unavailable import Unavailable


@dataclass(frozen=True)
class RingShape:
    slots: int
    slot_bytes: int

    @property
    def size(self) -> int:
        return self.slots * self.slot_bytes


# Between two CPUs, a frame should still be in a cache when it is read.
SMALL_RING = RingShape(slots=8, slot_bytes=512 << 10)
# Over TCP, a frame should outlast the waking of the thread that sends or receives it.
TCP_RING = RingShape(slots=4, slot_bytes=2 << 20)
# A GPU pays for each launch, and this slot lasts 170 microseconds at 400 Gb/s. Of the four, one is
# gathered, one travels, one is scattered, and the credit for one is on its way back.
LARGE_RING = RingShape(slots=4, slot_bytes=8 << 20)
# What one role spends on the two larger kinds, on its GPU and its host together. Later peers get
# small rings.
LARGE_RINGS_BYTES = 256 << 20


class HostBuffer:
    """Host memory that this rank's executor can reach."""

    def __init__(self, copier: Copier, size: int, held: ExitStack, shared: bool = False) -> None:
        self.memory = HostMemory.allocate(size, "ring", shared)
        self.region = Region.of(self.memory)
        self._registration: _ucx.Registration | None = None
        self._pin = copier.pin(self.memory.address, size)
        held.callback(self._close)

    def register(self, context: Context) -> _ucx.Registration:
        self._registration = context.register(self.region)
        return self._registration

    def close_fd(self) -> None:
        self.memory.close_fd()

    def _close(self) -> None:
        self._registration = None
        self._pin.close()
        self.close_fd()


class GpuBuffer:
    """GPU memory that every card of one context reaches."""

    def __init__(self, region: Region, registrations: list[_ucx.Registration]) -> None:
        self.region, self._registrations = region, registrations

    @classmethod
    def make(
        cls, copier: Copier, context: Context, size: int, held: ExitStack
    ) -> "GpuBuffer | None":
        """None if the GPU has no room, or the cards can reach no more of it."""
        try:
            memory = cuda.DeviceMemory(copier.device.index, size)
        except OutOfMemory:
            return None
        region = Region(memory.address, size, on_gpu=True)
        registered = gpu.register_for_rdma(
            copier, context.native, lambda: [context.register(region)]
        )
        if isinstance(registered, Unavailable):
            memory.close()
            return None
        held.callback(memory.close)
        held.callback(registered.clear)
        return cls(region, registered)

    def register(self, _context: Context) -> _ucx.Registration:
        return self._registrations[0]


BufferT = TypeVar("BufferT", HostBuffer, GpuBuffer)


@dataclass(frozen=True)
class Ring(Generic[BufferT]):
    shape: RingShape
    buffer: BufferT


class Rings:
    """Allocates for all of a role's links. What a link gets is given back when its `held` closes.

    `gpudirect` is the link's context, if its cards reach this rank's pool.
    """

    def __init__(self, copier: Copier) -> None:
        self._copier = copier
        slot_bytes = Tuning.from_environment().slot_bytes or LARGE_RING.slot_bytes
        self._large = RingShape(LARGE_RING.slots, slot_bytes)
        self._spare_bytes = LARGE_RINGS_BYTES
        self._lock = threading.Lock()

    def scratch(self, held: ExitStack) -> HostBuffer:
        """Where a link gathers rows that it cannot sum where they lie."""
        return HostBuffer(self._copier, SMALL_RING.slot_bytes, held)

    def for_receiving(
        self, held: ExitStack, may_be_large: bool, over_tcp: bool, gpudirect: Context | None
    ) -> tuple[Ring[HostBuffer], Ring[GpuBuffer] | None]:
        """There is always a ring on the host, since the link may yet turn out not to be RDMA."""
        shape, gpu_ring = SMALL_RING, None
        if may_be_large and self._reserve(self._large.size, held):
            if on_gpu := self._on_gpu(gpudirect, self._large.size, held):
                gpu_ring = Ring(self._large, on_gpu)
            else:
                shape = self._large
        elif over_tcp and not may_be_large and self._reserve(TCP_RING.size, held):
            shape = TCP_RING
        return Ring(shape, HostBuffer(self._copier, shape.size, held, shared=True)), gpu_ring

    def for_sending(
        self,
        ring: RingShape,
        held: ExitStack,
        is_mapped: bool,
        over_tcp: bool,
        gpudirect: Context | None,
    ) -> tuple[HostBuffer | GpuBuffer, int]:
        """Where frames are gathered for decode's ring, and the most bytes that one may have."""
        if is_mapped:  # They are gathered in the ring itself, so this is never written.
            return HostBuffer(self._copier, 4096, held), ring.slot_bytes
        frames = ring
        if ring.slot_bytes > SMALL_RING.slot_bytes and not self._reserve(ring.size, held):
            frames = RingShape(ring.slots, SMALL_RING.slot_bytes)
        on_gpu = self._on_gpu(gpudirect, frames.size, held)
        # A socket can send from a memfd without copying it.
        staging = on_gpu or HostBuffer(self._copier, frames.size, held, shared=over_tcp)
        return staging, frames.slot_bytes

    def _on_gpu(self, gpudirect: Context | None, size: int, held: ExitStack) -> GpuBuffer | None:
        if gpudirect and self._copier.on_gpu:
            return GpuBuffer.make(self._copier, gpudirect, size, held)
        return None

    def _reserve(self, size: int, held: ExitStack) -> bool:
        with self._lock:
            if size > self._spare_bytes:
                return False
            self._spare_bytes -= size
        held.callback(self._give_back, size)
        return True

    def _give_back(self, size: int) -> None:
        with self._lock:
            self._spare_bytes += size
