"""A role's UCX contexts, with its pool registered in each."""

import contextlib
import logging
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import torch

from pdxfer.cache.memory.copier import Copier
from pdxfer.cache.memory.gpu.cards import cards_of_gpu
from pdxfer.cache.memory.host_memory import HostMemory
from pdxfer.cache.pool import KVPool, memory_of
from pdxfer.errors import TransportError, Unsupported
from pdxfer.transport.data import _ucx, gpu, loader
from pdxfer.transport.wire.messages import Transport

log = logging.getLogger(__name__)

RING_SLOTS = 8
SLOT_BYTES = 512 << 10
_MOST_RAILS = 4

Medium = Literal["host", "rdma", "tcp"]

_SETTINGS = {
    # With peer error handling, UCX otherwise emulates puts with active messages.
    "RNDV_THRESH": "inf",
    # And it otherwise drops its shared-memory transports.
    "MM_ERROR_HANDLING": "y",
    # Memory is registered once, by hand, so UCX has no need to hook mmap and malloc.
    "RCACHE_ENABLE": "n",
    "TCP_CONN_NB": "y",
}


@dataclass(frozen=True)
class Region:
    """Registered memory."""

    address: int
    size: int
    on_gpu: bool = False
    fd: int | None = None

    @classmethod
    def of(cls, memory: HostMemory) -> "Region":
        return cls(memory.address, memory.size, fd=memory.fd)


@dataclass(frozen=True)
class UcxPath:
    """What UCX may use to reach a peer."""

    transport: Transport
    interface: str
    same_host: bool
    cross_process_copy: bool = True
    shared_segments: bool = True


class Context:
    def __init__(
        self, path: UcxPath, devices: Sequence[str] | None, regions: list[Region], copier: Copier
    ) -> None:
        self.native = _ucx.Context(_settings(path, devices, copier.device))
        self.transports = transports_of(self.native)
        has_rdma = any(name.startswith(("rc", "dc", "srd")) for name, _ in self.transports)
        self.medium: Medium = "host" if path.same_host else "rdma" if has_rdma else "tcp"
        registered = self._register_pool(regions, copier)
        self.registrations = [] if isinstance(registered, str) else registered
        self.unregistered = registered if isinstance(registered, str) else None
        """Why the pool, which is then on a GPU, is not registered and so takes part in no put."""

    def register(self, region: Region) -> _ucx.Registration:
        return _ucx.Registration(self.native, region.address, region.size, region.on_gpu)

    def _register_pool(
        self, regions: list[Region], copier: Copier
    ) -> list[_ucx.Registration] | str:
        def register_all() -> list[_ucx.Registration]:
            return [self.register(region) for region in regions]

        if copier.device.type == "cpu":
            return register_all()
        if self.medium != "rdma":
            return "a put reaches GPU memory only over RDMA"
        return gpu.register_for_rdma(copier, self.native, register_all)


class UcxContexts:
    """Used by one thread at a time. Peers on the same path share a context."""

    def __init__(self, pool: KVPool, devices: Sequence[str] | None) -> None:
        self.pool = pool
        self.copier = Copier(pool.device)
        self.regions, self.region_of = _regions(pool)
        self._devices = devices
        self._contexts: dict[UcxPath, Context] = {}

    def open(self, path: UcxPath) -> tuple[Context, _ucx.Connection]:
        """A new connection, not yet connected, and the context that it is in."""
        if path not in self._contexts:
            self._contexts[path] = Context(path, self._devices, self.regions, self.copier)
        try:
            return self._contexts[path], _ucx.Connection(self._contexts[path].native)
        except RuntimeError as error:
            if not (path.same_host and path.shared_segments):
                raise
            log.warning("No shared memory for UCX (%s), so it uses TCP on this host.", error)
            return self.open(replace(path, shared_segments=False))

    def close(self) -> None:
        self._contexts.clear()
        self.copier.close()


@contextlib.contextmanager
def ucx_errors() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, OSError) as error:
        raise TransportError(f"{error}. Run `pdxfer doctor` on both hosts.") from None


def transports_of(context: _ucx.Context) -> list[tuple[str, str]]:
    """Each transport that a context uses, with its device."""
    return re.findall(r"resource \d+\s*:.* (\w+)/(\S+)$", context.describe(), re.M)


def rdma_ports() -> list[str]:
    """This host's active RDMA ports, as UCX names them."""
    states = sorted(Path("/sys/class/infiniband").glob("*/ports/*/state"))
    return [f"{path.parts[-4]}:{path.parts[-2]}" for path in states if "ACTIVE" in path.read_text()]


def check_rdma() -> None:
    if not loader.load().has_verbs or not rdma_ports():
        raise Unsupported(
            f"transport='rdma' needs a UCX with verbs and an active RDMA port. This host has the "
            f"{loader.load().origin} UCX and the ports {rdma_ports()}. See `pdxfer doctor`."
        )


def _settings(path: UcxPath, devices: Sequence[str] | None, device: torch.device) -> dict[str, str]:
    """UCX_ variables that the user set win, except for the transports.

    Nothing stops a late write through shared memory but the writer itself, so that is only for a
    peer with a lifeline. UCX's CUDA transports are only for RDMA: pdxfer does its own CUDA IPC.
    """
    cards: Sequence[str] = ()
    if path.transport == "rdma" or (path.transport == "auto" and path.interface != "lo"):
        cards = rdma_ports() if devices is None else devices
        if devices is None and device.type == "cuda":
            cards = cards_of_gpu(device.index, cards)
    if path.same_host:
        # System V segments serve as well as POSIX ones, and a container's /dev/shm is tiny.
        excluded, cards = ["ib", "posix"], ()
        excluded += [] if path.cross_process_copy else ["cma", "knem"]
        excluded += [] if path.shared_segments else ["mm"]
    else:
        excluded = ["sm", *(["tcp"] if path.transport == "rdma" else [])]
        excluded += ["ib"] if path.transport == "tcp" else []
    interfaces = [] if path.transport == "rdma" else [path.interface]
    usable_cards = cards if loader.load().has_verbs else ()
    settings = _SETTINGS | {"NET_DEVICES": ",".join([*usable_cards, *interfaces])}
    uses_rdma = bool(usable_cards) or "UCX_NET_DEVICES" in os.environ
    excluded.append("cuda_ipc" if uses_rdma and "ib" not in excluded else "cuda")
    if device.type == "cuda" and usable_cards:
        settings["MAX_RMA_RAILS"] = str(min(len(usable_cards), _MOST_RAILS))
    chosen = {name: value for name, value in settings.items() if f"UCX_{name}" not in os.environ}
    return chosen | {"TLS": "^" + ",".join(excluded)}


def _regions(pool: KVPool) -> tuple[list[Region], dict[tuple[int, str], int]]:
    """One region for each allocation behind the pool, and each tensor's, by layer and name."""
    allocations = {
        (layer, name): tensor.untyped_storage().data_ptr()
        for layer in pool.layers
        for name, tensor in pool.layer(layer).items()
    }
    spans: dict[int, tuple[int, int]] = {}
    for (layer, name), allocation in allocations.items():
        view = memory_of(pool).views[layer][name]
        start, end = spans.get(allocation, (view.address, view.end))
        spans[allocation] = min(start, view.address), max(end, view.end)
    on_gpu = pool.device.type == "cuda"
    regions = [Region(start, end - start, on_gpu) for start, end in spans.values()]
    numbers = {allocation: number for number, allocation in enumerate(spans)}
    region_of = {tensor: numbers[allocation] for tensor, allocation in allocations.items()}
    shared = memory_of(pool).shared
    return [Region.of(shared)] if shared else regions, region_of
