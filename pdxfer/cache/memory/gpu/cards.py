"""Chooses the RDMA cards of a pool, from what sysfs says of their ports and of the PCI tree.

A port is named as UCX names it, such as "mlx5_0:1".
"""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from pdxfer.cache.memory.gpu.native import cuda
from pdxfer.errors import TransportError

SYSFS = Path("/sys")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"


def cards_of_cpu(ports: Sequence[str], sysfs: Path = SYSFS) -> list[str]:
    """Those of `ports` that a pool in host memory should use. Hosts that are alike agree.

    It takes only one, since only within a card is a notice sure to follow the bytes it announces.
    """
    return on_compute_network(ports, sysfs)[:1]


def cards_of_gpu(index: int, ports: Sequence[str], sysfs: Path = SYSFS) -> list[str]:
    """Those of `ports` that a GPU should use: the nearest that are on the compute network."""
    ports = on_compute_network(ports, sysfs)
    try:
        bus_id = cuda.pci_bus_id(index)
    except (ImportError, TransportError):
        return ports
    return share_of(bus_id, ports, sysfs)


def is_efa(port: str, sysfs: Path = SYSFS) -> bool:
    return (_card(port, sysfs) / "device/driver").resolve().name == "efa"


def on_compute_network(ports: Sequence[str], sysfs: Path = SYSFS) -> list[str]:
    """Of the groups of ports with one link layer and rate, the one with the most bandwidth.

    Other ports are taken to serve storage or the front end.
    """
    groups: dict[tuple[float, str], list[str]] = defaultdict(list)
    for port in ports:
        folder = _card(port, sysfs) / "ports" / port.partition(":")[2]
        gigabits = _read(folder / "rate").partition(" ")[0]  # as in "400 Gb/sec (4X NDR)"
        groups[float(gigabits or 0), _read(folder / "link_layer")].append(port)
    best = max(groups, key=lambda kind: (kind[0] * len(groups[kind]), kind), default=None)
    return groups[best] if best else []


def share_of(bus_id: str, ports: Sequence[str], sysfs: Path = SYSFS) -> list[str]:
    """A GPU's part of its nearest ports, which it divides with the GPUs that have the same ones.

    In a virtual machine's flat PCI tree, every port is equally near to every GPU.
    """
    tied = nearest(bus_id, ports, sysfs)
    rivals = [gpu for gpu in _gpus(sysfs) if nearest(gpu, ports, sysfs) == tied]
    if bus_id.lower() not in rivals:
        return tied
    at = rivals.index(bus_id.lower())
    first, last = (number * len(tied) // len(rivals) for number in (at, at + 1))
    return tied[first : max(last, first + 1)]


def nearest(bus_id: str, ports: Sequence[str], sysfs: Path = SYSFS) -> list[str]:
    """The ports that share the most PCI bridges with a device, and all of them if they tie.

    Among those that share none, the ones on its NUMA node are nearer.
    """
    gpu = (sysfs / "bus/pci/devices" / bus_id.lower()).resolve()
    node = _numa_node(gpu)

    def nearness(port: str) -> tuple[int, bool]:
        card = (_card(port, sysfs) / "device").resolve()
        shared = Path(os.path.commonpath([gpu, card])).parts
        bridges = sum(":" in part for part in shared)  # as in pci0000:16 and 0000:16:01.0
        return bridges, node is not None and _numa_node(card) == node

    scores = {port: nearness(port) for port in ports}
    return [port for port, score in scores.items() if score == max(scores.values())]


def _gpus(sysfs: Path) -> list[str]:
    """The bus ids of all of the host's GPUs, whichever of them CUDA shows to this process."""
    return [
        device.name
        for device in sorted(sysfs.glob("bus/pci/devices/*"))
        if _read(device / "vendor") == _NVIDIA
        and _read(device / "class").startswith(_DISPLAY_CLASS)
    ]


def _card(port: str, sysfs: Path) -> Path:
    return sysfs / "class/infiniband" / port.partition(":")[0]


def _numa_node(device: Path) -> int | None:
    node = _read(device / "numa_node")
    return int(node) if node.isdecimal() else None  # It is -1 where there is none.


def _read(file: Path) -> str:
    try:
        return file.read_text().strip()
    except OSError:
        return ""
