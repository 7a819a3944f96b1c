"""Which RDMA ports a role uses, and how UCX is set up for them."""

import os
from collections.abc import Sequence

import torch

from pdxfer.cache.memory.gpu import cards
from pdxfer.errors import Unsupported
from pdxfer.transport.data import _ucx, loader
from pdxfer.unavailable import Unavailable

# No late write is promised only for a reliable connection, which decode can cut. DC has none, and
# it also fills its receive queue in every worker, used or not. SRD, which is EFA's, has none
# either, and gives no events to wake the engine.
UNUSED_TRANSPORTS = ("dc_mlx5", "gga_mlx5", "rc_gda", "srd")
# Where the mlx5 transports serve every card, these would only double the queues.
GENERIC_TRANSPORTS = ("rc_verbs", "ud_verbs", "ud_verbs:aux")

_MOST_RAILS = 4
_SETTINGS = {
    # Each peer has a worker, and UCX sizes a worker's pinned buffers for thousands of peers. A link
    # has at most 64 notices in flight.
    "IB_RX_QUEUE_LEN": "128",
    "IB_RX_MAX_CHUNK_SIZE": "512k",
    "IB_TX_MAX_CHUNK_SIZE": "512k",
    # UCX turns this on only for some CPUs. A notice follows its data only after a flush.
    "IB_PCI_RELAXED_ORDERING": "try",
}


def active_ports() -> list[str]:
    """This host's active RDMA ports, as UCX names them."""
    states = sorted(cards.SYSFS.glob("class/infiniband/*/ports/*/state"))
    return [f"{path.parts[-4]}:{path.parts[-2]}" for path in states if "ACTIVE" in path.read_text()]


def choose_ports(devices: Sequence[str] | None, device: torch.device) -> list[str] | Unavailable:
    """The ports that the role was given, or else the best for its pool's device."""
    library, ports = loader.load(), active_ports() if devices is None else list(devices)
    if not ports:
        return Unavailable("this host has no active RDMA port")
    if not library.has_verbs:
        return Unavailable(f"the {library.origin} UCX has no verbs")
    usable = [port for port in ports if not cards.is_efa(port, cards.SYSFS)]
    if not usable:
        return Unavailable(f"pdxfer does not support EFA, which {', '.join(ports)} has")
    if devices is not None:
        return usable
    if device.type == "cuda":
        return cards.cards_of_gpu(device.index, usable, cards.SYSFS)
    return cards.cards_of_cpu(usable, cards.SYSFS)


def check_ports(devices: Sequence[str] | None) -> None:
    if isinstance(why := choose_ports(devices, torch.device("cpu")), Unavailable):
        raise refusal(why)


def refusal(why: object) -> Unsupported:
    return Unsupported(f"transport='rdma' is not possible: {why}. See `pdxfer doctor`.")


def user_names_devices() -> bool:
    return "UCX_NET_DEVICES" in os.environ


def settings(ports: Sequence[str], device: torch.device) -> dict[str, str]:
    # A RoCE bond is one port with two paths, so even one port gets two rails.
    found = _SETTINGS | {"MAX_RMA_RAILS": str(min(max(len(ports), 2), _MOST_RAILS))}
    if device.type == "cuda" and ucx_version() >= (1, 22):
        # A put that no card can do then fails, instead of crawling through blocking copies.
        found["PROTO_EMULATION_ENABLE"] = "n"
    return found


def ucx_version() -> tuple[int, ...]:
    return tuple(map(int, _ucx.version().split(".")[:2]))


def is_reliable_connection(transport: str) -> bool:
    return transport in ("rc_mlx5", "rc_verbs")
