"""The one-sided ways into and out of GPU memory: GPUDirect RDMA, and CUDA IPC on one host.

Where one is unavailable, the reason is logged and the packed lane goes through pinned rings.
"""

import contextlib
import functools
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass

from pdxfer.cache.memory.copier import Copier
from pdxfer.cache.memory.gpu.native import cuda
from pdxfer.errors import TransportError
from pdxfer.transport.data import _ucx
from pdxfer.transport.wire.messages import RemoteRegion, SharedGpuMemory, printable, seal, unseal
from pdxfer.unavailable import Unavailable

log = logging.getLogger(__name__)

NO_KERNELS = Unavailable("pdxfer's CUDA kernels are off")
UNWATCHED = Unavailable(
    "decode is in another PID namespace, and could not tell when prefill's GPU has stopped "
    "(give both containers one, as with --pid host)"
)


@dataclass(frozen=True)
class Mapped:
    """Where this process sees a region of its peer's."""

    address: int


def register_for_rdma(
    copier: Copier, context: _ucx.Context, register: Callable[[], list[_ucx.Registration]]
) -> list[_ucx.Registration] | Unavailable:
    """The pool's registrations, or why not every card can reach it.

    UCX accepts memory that no card can reach, and then emulates each put with a blocking copy.
    """
    if not copier.has_kernels:
        return NO_KERNELS
    if not copier.takes_remote_writes:
        return Unavailable("this GPU cannot flush what a network card has written to it")
    copier.executor.adopt_thread()
    try:
        registrations = register()
    except RuntimeError as error:
        return Unavailable(str(error))
    description = context.describe()
    for registration in registrations:
        if missing := cards_without(description, registration.key()):
            return Unavailable(
                f"{', '.join(missing)} cannot reach GPU memory (GPUDirect RDMA needs a UCX with "
                "CUDA, and the nvidia-peermem module or dma-buf)"
            )
    return registrations


def cards_without(description: str, key: bytes) -> list[str]:
    """The context's RDMA ports that a packed key has no part for."""
    # A key starts with a bit for each memory domain. That is UCX's wire format, so it is stable.
    domains = int.from_bytes(key[:8], "little")
    cards = re.findall(r"resource \d+\s*:\s+md (\d+).* rc\w*/(\S+)$", description, re.M)
    return sorted({port for domain, port in cards if not domains >> int(domain) & 1})


def share(copier: Copier, address: int, size: int) -> SharedGpuMemory:
    """Decode's side of CUDA IPC."""
    if not copier.has_kernels:
        return SharedGpuMemory(refusal=NO_KERNELS.reason)
    try:
        handle, offset = cuda.share(copier.device.index, address, size)
    except TransportError as error:
        hint = "torch's expandable_segments and cudaMallocAsync have no CUDA IPC"
        return SharedGpuMemory(refusal=printable(f"{str(error).rstrip('.')} ({hint})"))
    return SharedGpuMemory(handle=seal(handle), offset=offset)


def reach(
    copier: Copier,
    region: RemoteRegion,
    host_address: int | None,
    watched: bool,
    held: contextlib.ExitStack,
) -> Mapped | Unavailable:
    """Prefill's side, with a GPU at either end: lets its copier write a region, or says why not.

    `host_address` is where a host region is mapped, and `watched` whether decode can see this
    process end. What must be undone goes on `held`.
    """
    if copier.device.type != "cuda":
        return Unavailable("decode's pool is on a GPU, and prefill's is not")
    if not copier.has_kernels:
        return NO_KERNELS
    if not watched:
        return UNWATCHED
    if host_address is not None:
        pin = copier.pin(host_address, region.size)
        held.callback(pin.close)
        if not pin.is_pinned:
            return Unavailable("decode's pool cannot be pinned")
        return Mapped(host_address)
    if not region.ipc:
        return Unavailable("decode's pool is not shared memory")
    return map_shared(copier, region.ipc, region.size, held)


def map_shared(
    copier: Copier, shared: SharedGpuMemory, size: int, held: contextlib.ExitStack
) -> Mapped | Unavailable:
    """Prefill's side of CUDA IPC."""
    if not shared.handle:
        return Unavailable(f"decode cannot share its pool: {shared.refusal}")
    try:
        memory = cuda.PeerMemory(copier.device.index, unseal(shared.handle), shared.offset + size)
    except TransportError as error:
        return Unavailable(
            f"{str(error).rstrip('.')} (CUDA IPC needs two processes, and peer access "
            "between GPUs that prefill can both see)"
        )
    held.callback(memory.close)
    return Mapped(memory.address + shared.offset)


@functools.cache
def warn_of_staging(why: Unavailable) -> None:
    """Once in a process for each cause."""
    log.warning(
        "GPU data is staged through pinned host memory, which is slower: %s. Where there are cards "
        "with GPUDirect, transport='rdma' avoids that.",
        why,
    )
