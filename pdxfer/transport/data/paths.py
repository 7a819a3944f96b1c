"""Decides what UCX may use to reach one peer, and writes that as UCX's settings."""

import logging
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from pdxfer.transport.control.addresses import ip_of
from pdxfer.transport.data import rdma
from pdxfer.transport.data.local_socket import LocalSocket
from pdxfer.transport.peer import Negotiated
from pdxfer.transport.wire.messages import Transport
from pdxfer.unavailable import Unavailable

log = logging.getLogger(__name__)

_LOOPBACK = (("lo", "127.0.0.1"),)
_SETTINGS = {
    # With peer error handling, UCX otherwise emulates puts with active messages.
    "RNDV_THRESH": "inf",
    # And it otherwise drops its shared-memory transports.
    "MM_ERROR_HANDLING": "y",
    # Memory is registered once, by hand, so UCX has no need to hook mmap and malloc.
    "RCACHE_ENABLE": "n",
}
_TCP_SETTINGS = {
    # One thread serves every link, so it must not wait for a connection.
    "TCP_CONN_NB": "y",
    # A host that runs virtual machines often has its own address on a bridge.
    "TCP_BRIDGE_ENABLE": "y",
}


@dataclass(frozen=True)
class UcxPath:
    """What UCX may use to reach a peer. Peers with equal paths share a UCX context."""

    transport: Transport
    tcp_addresses: tuple[tuple[str, str], ...]
    """The interfaces on which UCX's TCP transport listens, each with the address that it uses."""
    same_host: bool
    cross_process_copy: bool = True
    shared_segments: bool = True
    """Whether UCX may carry its own messages through System V shared memory."""
    tries_rdma: bool = False
    """Whether to use the cards, if there are any."""

    @classmethod
    def to_peer(
        cls,
        terms: Negotiated,
        local_host: str,
        local_socket: LocalSocket | None,
        cross_process_copy: bool = True,
        rdma_on_this_host: bool = False,
    ) -> "UcxPath":
        """`local_host` is this end's IP address on the control connection to the peer."""
        if terms.transport == "rdma":
            return RDMA_ONLY
        other_user = local_socket.other_user if local_socket else None
        if other_user:
            # UCX opens its segments to their owner's user and group only.
            log.warning(
                "The peer on this host runs as %s, so UCX cannot share its memory with it and "
                "uses TCP, which is slower. Give both processes one user or one group.",
                other_user,
            )
        return cls(
            transport=terms.transport,
            tcp_addresses=_tcp_addresses(local_host),
            same_host=local_socket is not None,
            cross_process_copy=cross_process_copy,
            shared_segments=not other_user,
            tries_rdma=wants_cards(terms, local_host, local_socket, rdma_on_this_host),
        )


def wants_cards(
    terms: Negotiated, local_host: str, local_socket: LocalSocket | None, rdma_on_this_host: bool
) -> bool:
    """Whether a link whose transport was left open would use RDMA, if both ends could."""
    leaves_the_host = not local_socket and not ip_of(local_host).is_loopback
    return terms.transport == "auto" and (leaves_the_host or rdma_on_this_host)


RDMA_ONLY = UcxPath("rdma", tcp_addresses=(), same_host=False, tries_rdma=True)


@dataclass(frozen=True)
class UcxSettings:
    """The arguments of a native context. csrc/ucx/tcp_addresses.h explains the last two."""

    variables: dict[str, str]
    tcp_addresses: dict[str, str]
    any_route: bool

    @classmethod
    def of(
        cls,
        path: UcxPath,
        ports: Sequence[str] | Unavailable,
        device: torch.device,
        also_excluded: Sequence[str] = (),
    ) -> "UcxSettings":
        """UCX_ variables that the user has set win, except for the list of transports."""
        ports = () if isinstance(ports, Unavailable) or not path.tries_rdma else ports
        addresses = dict(path.tcp_addresses)
        may_use_rdma = bool(ports) or rdma.user_names_devices()
        variables = {"NET_DEVICES": ",".join([*ports, *addresses]), **_SETTINGS}
        if path.transport != "rdma":
            variables |= _TCP_SETTINGS
        if ports:
            variables |= rdma.settings(ports, device)
        if not may_use_rdma:
            # The control path notices a lost peer, and UCX's timer would take a descriptor.
            variables["KEEPALIVE_INTERVAL"] = "inf"
        variables = {
            _as_ucx_takes_it(name): value
            for name, value in variables.items()
            if f"UCX_{name}" not in os.environ
        }
        excluded = [*_excluded_transports(path, may_use_rdma), *also_excluded]
        variables["TLS"] = "^" + ",".join(excluded)
        # Over RDMA, UCX also chooses ways on a thread of its own, where it would check the route
        # as usual. Both threads must come to one choice.
        return cls(
            variables, {} if rdma.user_names_devices() else addresses, any_route=not may_use_rdma
        )


def _as_ucx_takes_it(name: str) -> str:
    """UCX 1.16 knows the settings at the top of a transport's table only without their prefix."""
    is_at_top = name in (*_TCP_SETTINGS, "IB_PCI_RELAXED_ORDERING")
    return name.partition("_")[2] if is_at_top and rdma.ucx_version() < (1, 17) else name


def _tcp_addresses(local_host: str) -> tuple[tuple[str, str], ...]:
    """The data path takes the control connection's address, which the peer is known to reach."""
    ip = ip_of(local_host)
    if ip.is_loopback:
        return _LOOPBACK  # UCX takes no other loopback address for one
    interface = "lo"  # any interface will do for an address that none has
    for label, entries in psutil.net_if_addrs().items():
        families = (socket.AF_INET, socket.AF_INET6)
        ips = [ip_of(entry.address) for entry in entries if entry.family in families]
        name = label.partition(":")[0]
        if ip in ips and Path("/sys/class/net", name).exists():  # where UCX looks for it
            interface = name
    return ((interface, str(ip) if ip.version == 4 else local_host),)


def _excluded_transports(path: UcxPath, may_use_rdma: bool) -> list[str]:
    if path.same_host:
        # System V segments serve as well as POSIX ones, and a container's /dev/shm is tiny.
        excluded = ["ib", "posix"]
        excluded += [] if path.cross_process_copy else ["cma", "knem"]
        excluded += [] if path.shared_segments else ["mm"]
    else:
        # Only the writer can stop a write through shared memory, so that is for a peer whose end
        # a local socket would show.
        excluded = ["sm", *rdma.UNUSED_TRANSPORTS]
        excluded += {"rdma": ["tcp"], "tcp": ["ib"], "auto": []}[path.transport]
    # UCX's CUDA transports serve RDMA only, since pdxfer does its own CUDA IPC.
    return [*excluded, "cuda_ipc" if may_use_rdma and "ib" not in excluded else "cuda"]
