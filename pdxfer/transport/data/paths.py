"""Decides what UCX may use to reach one peer, and writes that as UCX's settings."""

import logging
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from pdxfer.cache.memory.gpu.cards import cards_of_gpu
from pdxfer.errors import Unsupported
from pdxfer.transport.control.addresses import ip_of
from pdxfer.transport.data import loader
from pdxfer.transport.data.local_socket import LocalSocket
from pdxfer.transport.peer import Negotiated
from pdxfer.transport.wire.messages import Transport

log = logging.getLogger(__name__)

_MOST_RAILS = 4
_LOOPBACK = (("lo", "127.0.0.1"),)
_SETTINGS = {
    # With peer error handling, UCX otherwise emulates puts with active messages.
    "RNDV_THRESH": "inf",
    # And it otherwise drops its shared-memory transports.
    "MM_ERROR_HANDLING": "y",
    # Memory is registered once, by hand, so UCX has no need to hook mmap and malloc.
    "RCACHE_ENABLE": "n",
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

    @classmethod
    def to_peer(
        cls,
        terms: Negotiated,
        local_host: str,
        local_socket: LocalSocket | None,
        cross_process_copy: bool = True,
    ) -> "UcxPath":
        """`local_host` is this end's IP address on the control connection to the peer."""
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
            tcp_addresses=_tcp_addresses(local_host, peer_does_the_same=True),
            same_host=local_socket is not None,
            cross_process_copy=cross_process_copy,
            shared_segments=not other_user,
        )


@dataclass(frozen=True)
class UcxSettings:
    """The arguments of a native context. csrc/ucx/tcp_addresses.h explains the last two."""

    variables: dict[str, str]
    tcp_addresses: dict[str, str]
    any_route: bool

    @classmethod
    def of(
        cls, path: UcxPath, devices: Sequence[str] | None, device: torch.device
    ) -> "UcxSettings":
        """UCX_ variables that the user has set win, except for the list of transports."""
        cards = _cards(path, devices, device)
        addresses = {} if path.transport == "rdma" else dict(path.tcp_addresses)
        user_names_devices = "UCX_NET_DEVICES" in os.environ
        may_use_rdma = bool(cards) or user_names_devices
        variables = _SETTINGS | {"NET_DEVICES": ",".join([*cards, *addresses])}
        if cards and device.type == "cuda":
            variables["MAX_RMA_RAILS"] = str(min(len(cards), _MOST_RAILS))
        if not may_use_rdma:
            # The control path notices a lost peer, and UCX's timer would take a descriptor.
            variables["KEEPALIVE_INTERVAL"] = "inf"
        variables = {
            name: value for name, value in variables.items() if f"UCX_{name}" not in os.environ
        }
        variables["TLS"] = "^" + ",".join(_excluded_transports(path, may_use_rdma))
        # Over RDMA, UCX also chooses ways on a thread of its own, where it would check the route
        # as usual. Both threads must come to one choice.
        return cls(variables, {} if user_names_devices else addresses, any_route=not may_use_rdma)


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


def _tcp_addresses(local_host: str, peer_does_the_same: bool) -> tuple[tuple[str, str], ...]:
    """The data path takes the control connection's address, which the peer is known to reach."""
    ip = ip_of(local_host)
    if ip.is_loopback:
        return _LOOPBACK  # UCX takes no other loopback address for one
    interface, its_ipv4 = "lo", []  # any interface will do for an address that none has
    for label, entries in psutil.net_if_addrs().items():
        families = (socket.AF_INET, socket.AF_INET6)
        ips = [ip_of(entry.address) for entry in entries if entry.family in families]
        name = label.partition(":")[0]
        if ip in ips and Path("/sys/class/net", name).exists():  # where UCX looks for it
            interface = name
            its_ipv4 = [one for one in ips if one.version == 4 and not one.is_link_local]
    if ip.version == 4:
        return ((interface, str(ip)),)
    if peer_does_the_same or not its_ipv4 or interface == "lo":
        return ((interface, local_host),)
    # A peer of release 0.1.0 takes IPv4 if its interface has it, and does not say whether it has.
    return ((interface, str(its_ipv4[0])), ("lo", local_host))


def _cards(path: UcxPath, devices: Sequence[str] | None, device: torch.device) -> Sequence[str]:
    """The RDMA ports to use: those that the role was given, or else those nearest to its GPU."""
    leaves_the_host = not path.same_host and path.tcp_addresses != _LOOPBACK
    wanted = path.transport == "rdma" or (path.transport == "auto" and leaves_the_host)
    if not wanted or not loader.load().has_verbs:
        return ()
    if devices is not None:
        return devices
    return cards_of_gpu(device.index, rdma_ports()) if device.type == "cuda" else rdma_ports()


def _excluded_transports(path: UcxPath, may_use_rdma: bool) -> list[str]:
    if path.same_host:
        # System V segments serve as well as POSIX ones, and a container's /dev/shm is tiny.
        excluded = ["ib", "posix"]
        excluded += [] if path.cross_process_copy else ["cma", "knem"]
        excluded += [] if path.shared_segments else ["mm"]
    else:
        # Only the writer can stop a write through shared memory, so that is for a peer whose end
        # a local socket would show.
        excluded = ["sm"]
        excluded += {"rdma": ["tcp"], "tcp": ["ib"], "auto": []}[path.transport]
    # UCX's CUDA transports serve RDMA only, since pdxfer does its own CUDA IPC.
    return [*excluded, "cuda_ipc" if may_use_rdma and "ib" not in excluded else "cuda"]
