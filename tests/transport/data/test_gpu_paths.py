"""The parts of the GPU path that need no GPU: cards, UCX's keys, and proof of a writer's end."""

import socket
import subprocess
import sys
import threading

import pytest
import torch

from pdxfer.cache.memory.gpu import cards
from pdxfer.cache.memory.host_memory import HostMemory
from pdxfer.transport.data import _ucx, gpu, loader, paths
from pdxfer.transport.data.local_socket import LocalSocket

SWITCH = "pci0000:16/0000:16:01.0/0000:17:00.0"
# A made-up machine: each device's place in the PCI tree, and its NUMA node.
MACHINE = {
    "gpu_a": (f"{SWITCH}/0000:18:00.0/0000:1b:00.0", 0),
    "mlx5_0": (f"{SWITCH}/0000:18:01.0/0000:1c:00.0", 0),
    "mlx5_1": (f"{SWITCH}/0000:18:02.0/0000:1d:00.0", 0),
    "mlx5_2": ("pci0000:16/0000:16:03.0/0000:20:00.0", 0),
    "gpu_b": ("pci0000:97/0000:97:01.0/0000:9a:00.0", 1),
    "mlx5_3": ("pci0000:b7/0000:b7:01.0/0000:b8:00.0", 1),
    "gpu_c": ("pci0000:d7/0000:d7:01.0/0000:d8:00.0", -1),
}
PORTS = ["mlx5_0:1", "mlx5_1:1", "mlx5_2:1", "mlx5_3:1", "rxe0:1"]


@pytest.fixture
def sysfs(tmp_path):
    for name, (place, node) in MACHINE.items():
        device = tmp_path / "devices" / place
        device.mkdir(parents=True)
        (device / "numa_node").write_text(f"{node}\n")
        link = (
            f"class/infiniband/{name}/device" if "mlx" in name else f"bus/pci/devices/{device.name}"
        )
        (tmp_path / link).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / link).symlink_to(device)
    return tmp_path


@pytest.mark.parametrize(
    ("bus_id", "active", "wanted"),
    [
        ("0000:1B:00.0", PORTS, ["mlx5_0:1", "mlx5_1:1"]),  # both on its switch
        ("0000:1B:00.0", PORTS[2:], ["mlx5_2:1"]),  # the same root, once those are down
        ("0000:9A:00.0", PORTS, ["mlx5_3:1"]),  # the same NUMA node
        ("0000:D8:00.0", PORTS, PORTS),  # nothing tells them apart
        ("0000:FF:00.0", PORTS, PORTS),  # a GPU that sysfs does not show
        ("0000:1B:00.0", [], []),
    ],
)
def test_nearest_cards(sysfs, bus_id, active, wanted):
    assert cards.nearest(bus_id, active, sysfs) == wanted


@pytest.mark.parametrize(
    ("named", "devices", "rails"),
    [(None, "mlx5_0:1,mlx5_1:1", "2"), (["mlx5_3:1"], "mlx5_3:1", "1")],
)
def test_ucx_gets_the_nearest_cards_or_the_named_ones(sysfs, monkeypatch, named, devices, rails):
    monkeypatch.setattr(loader.Library, "has_verbs", True)
    monkeypatch.setattr(paths, "rdma_ports", lambda: PORTS)
    monkeypatch.setattr(
        paths, "cards_of_gpu", lambda _, ports: cards.nearest("0000:1B:00.0", ports, sysfs)
    )
    path = paths.UcxPath("rdma", (("eth0", "192.0.2.1"),), same_host=False)
    settings = paths.UcxSettings.of(path, named, torch.device("cuda", 0)).variables
    assert (settings["NET_DEVICES"], settings["MAX_RMA_RAILS"]) == (devices, rails)
    assert "cuda" not in settings["TLS"].split(",")


def test_a_key_shows_which_cards_reach_the_memory():
    """A real listing and key, with two transports renamed: only `self` registers memory."""
    context = _ucx.Context({"TLS": "self,posix"}, {}, False)
    memory = HostMemory.allocate(4096, "test")
    key = _ucx.Registration(context, memory.address, memory.size, False).key()
    listing = context.describe().replace("self/memory", "rc_mlx5/near:1")
    assert gpu.cards_without(listing.replace("posix/memory", "dc_mlx5/far:1"), key) == ["far:1"]


@pytest.mark.parametrize("in_order", [True, False])
def test_a_gpu_writer_has_stopped_once_it_says_so_or_is_gone(in_order):
    """The child stands for a process whose socket is closed while its GPU context lives on."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind("")
        listener.listen()
        farewell = "s.send(b'.'); " if in_order else ""
        script = (
            "import socket; s = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET); "
            f"s.connect({listener.getsockname()!r}); {farewell}"
            "s.close(); print(flush=True); input()"
        )
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-c", script], **pipes) as writer:
            local_socket = LocalSocket(listener.accept()[0])
            writer.stdout.readline()
            waiter = threading.Thread(target=local_socket.wait_for_end, args=(True,), daemon=True)
            waiter.start()
            waiter.join(30 if in_order else 0.2)
            assert waiter.is_alive() != in_order
            writer.kill()
            waiter.join()  # although nobody has reaped it
            local_socket.close()
