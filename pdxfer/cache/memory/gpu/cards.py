"""Which RDMA cards are nearest to a GPU, by the PCI tree in sysfs."""

import os
from collections.abc import Sequence
from pathlib import Path

from pdxfer.cache.memory.gpu.native import cuda
from pdxfer.errors import TransportError


def cards_of_gpu(index: int, ports: Sequence[str]) -> list[str]:
    """Those of `ports` that a GPU should use: all of them, if its place is not known."""
    try:
        bus_id = cuda.pci_bus_id(index)
    except (ImportError, TransportError):
        return list(ports)
    return nearest(bus_id, ports)


def nearest(bus_id: str, ports: Sequence[str], sysfs: Path = Path("/sys")) -> list[str]:
    """The ports, such as "mlx5_0:1", that share the most PCI bridges with a device, all if tied.

    Among those that share none, the ones on its NUMA node are nearer.
    """
    gpu = (sysfs / "bus/pci/devices" / bus_id.lower()).resolve()
    node = _numa_node(gpu)

    def nearness(port: str) -> tuple[int, bool]:
        card = (sysfs / "class/infiniband" / port.partition(":")[0] / "device").resolve()
        shared = Path(os.path.commonpath([gpu, card])).parts
        bridges = sum(":" in part for part in shared)  # as in pci0000:16 and 0000:16:01.0
        return bridges, node is not None and _numa_node(card) == node

    scores = {port: nearness(port) for port in ports}
    return [port for port, score in scores.items() if score == max(scores.values())]


def _numa_node(device: Path) -> int | None:
    try:
        node = int((device / "numa_node").read_text())
    except (OSError, ValueError):
        return None
    return node if node >= 0 else None
