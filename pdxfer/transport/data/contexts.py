"""A role's UCX contexts, with its pool registered in each."""

import contextlib
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from pdxfer.cache.memory.copier import Copier
from pdxfer.cache.memory.gpu.native import cuda
from pdxfer.cache.memory.host_memory import HostMemory
from pdxfer.cache.pool import KVPool, memory_of
from pdxfer.errors import InvalidState, TransportError, Unsupported
from pdxfer.transport.data import _ucx, gpu, rdma
from pdxfer.transport.data.chosen_path import ChosenPath, Medium
from pdxfer.transport.data.paths import RDMA_ONLY, UcxPath, UcxSettings
from pdxfer.transport.forks import disown_in_children
from pdxfer.unavailable import Unavailable

log = logging.getLogger(__name__)

ONLY_OVER_RDMA = Unavailable("a put reaches GPU memory only over RDMA")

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
        self, path: UcxPath, ports: list[str] | Unavailable, regions: list[Region], copier: Copier
    ) -> None:
        def start(also_excluded: Sequence[str] = ()) -> _ucx.Context:
            settings = UcxSettings.of(path, ports, copier.device, also_excluded)
            return _ucx.Context(settings.variables, settings.tcp_addresses, settings.any_route)

        self.copier, self._path, self._ports = copier, path, ports
        self.native = start()
        transports = transports_of(self.native)
        self.cards = sorted({on for name, on in transports if rdma.is_reliable_connection(name)})
        """The RDMA ports that UCX could open."""
        if self.cards and all(("rc_mlx5", card) in transports for card in self.cards):
            self.native = start(rdma.GENERIC_TRANSPORTS)
        self.medium = medium_of(path, transports)
        """The best that a connection in this context can get."""
        registered = self._register_pool(regions, copier)
        self.registrations = [] if isinstance(registered, Unavailable) else registered
        self.unregistered = registered if isinstance(registered, Unavailable) else None
        """Why the pool, which is then on a GPU, is not registered and so takes part in no put."""

    def register(self, region: Region) -> _ucx.Registration:
        return _ucx.Registration(self.native, region.address, region.size, region.on_gpu)

    def inspect(self, connection: _ucx.Connection) -> ChosenPath:
        """Reads what UCX chose for a connection that has been given its peer's address."""
        transports = connection.transports()
        listed = tuple(dict.fromkeys(f"{name}/{device}" for name, device in transports))
        medium = medium_of(self._path, transports)
        if medium != "tcp":
            return ChosenPath(medium, listed)
        if any(name.startswith("ud_") for name, _ in transports):
            raise Unsupported(
                f"UCX chose {', '.join(listed)}, which has no reliable connection. If that is EFA, "
                "leave it out of UCX_NET_DEVICES."
            )
        why = (
            _why_not_rdma(self._ports, self.cards) if self._path.tries_rdma or self.cards else None
        )
        return ChosenPath(medium, listed, why)

    def _register_pool(
        self, regions: list[Region], copier: Copier
    ) -> list[_ucx.Registration] | Unavailable:
        def register_all() -> list[_ucx.Registration]:
            return [self.register(region) for region in regions]

        if copier.device.type == "cpu":
            return register_all()
        if self.medium != "rdma":
            return ONLY_OVER_RDMA
        return gpu.register_for_rdma(copier, self.native, register_all)


class UcxContexts:
    """Used by one thread at a time. Peers on the same path share a context."""

    def __init__(self, pool: KVPool, devices: Sequence[str] | None) -> None:
        self.pool = pool
        self.copier = Copier(pool.device)
        self.regions, self.region_of = _regions(pool)
        self.ports = rdma.choose_ports(devices, self.copier.device)
        self.has_card = not isinstance(self.ports, Unavailable)
        self._cards_open = True
        """Whether UCX could open the cards, when it last tried."""
        self._known_ranges = [
            cuda.KnownRange(self.copier.device.index, region.address, region.size)
            for region in self.regions
            if self.copier.has_kernels
        ]
        self._contexts: dict[UcxPath, Context] = {}
        disown_in_children(self)

    def disown(self) -> None:
        global _lacks_ucx_thread
        _lacks_ucx_thread = _lacks_ucx_thread or bool(self._contexts)

    def open(self, path: UcxPath) -> tuple[Context, _ucx.Connection]:
        """A new connection, not yet connected, and the context that it is in."""
        context = self._context_of(path)
        try:
            return context, _ucx.Connection(context.native)
        except RuntimeError as error:
            if not (path.same_host and path.shared_segments):
                raise
            log.warning("No shared memory for UCX (%s), so it uses TCP on this host.", error)
            return self.open(replace(path, shared_segments=False))

    def open_cards(self) -> tuple[Context, _ucx.Connection] | None:
        """A connection that can use nothing but RDMA, or None if no card can be opened."""
        if not self.has_card:
            return None
        try:
            self._cards_open = self._context_of(RDMA_ONLY).medium == "rdma"
            return self.open(RDMA_ONLY) if self._cards_open else None
        except RuntimeError as error:  # A container often lists cards that it cannot open.
            log.info("%s, with the ports %s.", error, self.ports)
        self._cards_open = False
        return None

    def why_not_rdma(self) -> str | None:
        """For a link that wanted cards and has to use sockets. None if this host has no card."""
        opened = self.ports if self._cards_open and isinstance(self.ports, list) else []
        return _why_not_rdma(self.ports, opened)

    def require_rdma(self, with_puts: bool) -> None:
        """Raises Unsupported unless a card can be opened and can register the pool."""
        try:
            context, connection = self.open(RDMA_ONLY)
        except RuntimeError as error:
            raise rdma.refusal(f"{error}, with the ports {self.ports}") from None
        connection.close()
        if not context.cards:
            raise rdma.refusal(f"UCX cannot open any of {self.ports}")
        if with_puts and context.unregistered:
            raise rdma.refusal(f"lane is 'put', and {context.unregistered}")

    def close(self) -> None:
        self._contexts.clear()
        self._known_ranges.clear()
        self.copier.close()

    def _context_of(self, path: UcxPath) -> Context:
        if not (path.same_host and path.shared_segments):
            check_network_works()
        if path not in self._contexts:
            self._contexts[path] = Context(path, self.ports, self.regions, self.copier)
        return self._contexts[path]


def _why_not_rdma(ports: list[str] | Unavailable, opened: list[str]) -> str | None:
    if opened:
        return f"the peer has no card that UCX can reach from {', '.join(opened)}"
    if not rdma.active_ports() or rdma.user_names_devices():
        return None
    return ports.reason if isinstance(ports, Unavailable) else f"UCX cannot open {', '.join(ports)}"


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


def medium_of(path: UcxPath, transports: Sequence[tuple[str, str]]) -> Medium:
    if path.same_host:
        return "host"
    return "rdma" if any(rdma.is_reliable_connection(name) for name, _ in transports) else "tcp"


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
