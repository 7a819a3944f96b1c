"""A role's UCX contexts, with its pool registered in each."""

import contextlib
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from pdxfer.cache.memory.copier import Copier
from pdxfer.cache.memory.host_memory import HostMemory
from pdxfer.cache.pool import KVPool, memory_of
from pdxfer.errors import InvalidState, TransportError
from pdxfer.transport.data import _ucx, gpu
from pdxfer.transport.data.paths import UcxPath, UcxSettings
from pdxfer.transport.forks import disown_in_children
from pdxfer.unavailable import Unavailable

log = logging.getLogger(__name__)

RING_SLOTS = 8
SLOT_BYTES = 512 << 10

Medium = Literal["host", "rdma", "tcp"]
# UCX accepts connections on one thread for the whole process, and does not restart it in a child.
_lacks_ucx_thread = False


@dataclass(frozen=True)
class Region:
    """A range of memory that is registered with UCX. `fd` is its memfd, if it has one."""

    address: int
    size: int
    on_gpu: bool = False
    fd: int | None = None

    @classmethod
    def of(cls, memory: HostMemory) -> "Region":
        return cls(memory.address, memory.size, fd=memory.fd)


class Context:
    """A UCX context for one path, with the pool registered in it if that can be."""

    def __init__(
        self, path: UcxPath, devices: Sequence[str] | None, regions: list[Region], copier: Copier
    ) -> None:
        settings = UcxSettings.of(path, devices, copier.device)
        self.native = _ucx.Context(settings.variables, settings.tcp_addresses, settings.any_route)
        self.transports = transports_of(self.native)
        has_rdma = any(name.startswith(("rc", "dc", "srd")) for name, _ in self.transports)
        self.medium: Medium = "host" if path.same_host else "rdma" if has_rdma else "tcp"
        registered = self._register_pool(regions, copier)
        self.registrations = [] if isinstance(registered, Unavailable) else registered
        self.unregistered = registered if isinstance(registered, Unavailable) else None
        """Why the pool, which is then on a GPU, is not registered and so takes part in no put."""

    def register(self, region: Region) -> _ucx.Registration:
        return _ucx.Registration(self.native, region.address, region.size, region.on_gpu)

    def _register_pool(
        self, regions: list[Region], copier: Copier
    ) -> list[_ucx.Registration] | Unavailable:
        def register_all() -> list[_ucx.Registration]:
            return [self.register(region) for region in regions]

        if copier.device.type == "cpu":
            return register_all()
        if self.medium != "rdma":
            return Unavailable("a put reaches GPU memory only over RDMA")
        return gpu.register_for_rdma(copier, self.native, register_all)


class UcxContexts:
    """Used by one thread at a time. Peers on the same path share a context."""

    def __init__(self, pool: KVPool, devices: Sequence[str] | None) -> None:
        self.pool = pool
        self.copier = Copier(pool.device)
        self.regions, self.region_of = _regions(pool)
        self._devices = devices
        self._contexts: dict[UcxPath, Context] = {}
        disown_in_children(self)

    def disown(self) -> None:
        global _lacks_ucx_thread
        _lacks_ucx_thread = _lacks_ucx_thread or bool(self._contexts)

    def open(self, path: UcxPath) -> tuple[Context, _ucx.Connection]:
        """A new connection, not yet connected, and the context that it is in."""
        if not (path.same_host and path.shared_segments):
            check_network_works()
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


def check_network_works() -> None:
    if _lacks_ucx_thread:
        raise InvalidState(
            "This process was forked from one whose roles had peers, so its UCX cannot use a "
            "network. Fork before any role connects, or start processes with 'spawn'."
        )


@contextlib.contextmanager
def ucx_errors() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, OSError) as error:
        raise TransportError(f"{error}. Run `pdxfer doctor` on both hosts.") from None


def transports_of(context: _ucx.Context) -> list[tuple[str, str]]:
    """Each transport that a context uses, with its device."""
    return re.findall(r"resource \d+\s*:.* (\w+)/(\S+)$", context.describe(), re.M)


def _regions(pool: KVPool) -> tuple[list[Region], dict[tuple[int, str], int]]:
    """One region for each allocation behind the pool, and each tensor's, by layer and name."""
    allocations = {
        (layer, name): pool.layer(layer)[name].untyped_storage().data_ptr()
        for layer, views in memory_of(pool).views.items()
        for name in views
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
