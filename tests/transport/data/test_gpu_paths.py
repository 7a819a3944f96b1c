"""The parts of the GPU path that need no GPU: cards, UCX's keys, and proof of a writer's end."""

import os
import socket
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest
import torch

import pdxfer
from pdxfer.cache.memory.gpu import cards
from pdxfer.cache.memory.host_memory import HostMemory
from pdxfer.transport.data import _ucx, gpu, loader, paths, rdma
from pdxfer.transport.data.local_socket import LocalListener, LocalSocket, _listening_here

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
    for port in PORTS:
        add_port(tmp_path, port)
    return tmp_path


def add_port(sysfs, port, rate="400 Gb/sec (4X NDR)", link_layer="InfiniBand", driver=None):
    card = sysfs / "class/infiniband" / port.partition(":")[0]
    (folder := card / "ports/1").mkdir(parents=True, exist_ok=True)
    for name, text in {"rate": rate, "link_layer": link_layer, "state": "4: ACTIVE"}.items():
        (folder / name).write_text(text + "\n")
    if driver:
        (card / "device").mkdir()
        (card / "device/driver").symlink_to(sysfs / "bus/pci/drivers" / driver)


@pytest.fixture
def with_verbs(monkeypatch, tmp_path):
    monkeypatch.setattr(loader.Library, "has_verbs", True)
    monkeypatch.setattr(cards, "SYSFS", tmp_path)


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


@pytest.mark.parametrize("other", [{"rate": "100 Gb/sec (4X EDR)"}, {"link_layer": "Ethernet"}])
def test_a_storage_card_on_the_gpus_switch_is_passed_over(sysfs, other):
    add_port(sysfs, "mlx5_0:1", **other)
    compute = cards.on_compute_network(PORTS, sysfs)
    assert cards.share_of("0000:1B:00.0", compute, sysfs) == ["mlx5_1:1"]
    assert cards.cards_of_cpu(PORTS, sysfs) == ["mlx5_1:1"]


@pytest.mark.parametrize(
    ("count", "shares"),
    [(4, ["0", "1", "2", "3"]), (2, ["0", "0", "1", "1"]), (8, ["01", "23", "45", "67"])],
)
def test_gpus_in_a_flat_tree_divide_the_cards(tmp_path, count, shares):
    gpus, ports = [f"0000:0{n}:00.0" for n in range(4)], [f"mlx5_{n}:1" for n in range(count)]
    for bus_id in gpus:
        (device := tmp_path / "bus/pci/devices" / bus_id).mkdir(parents=True)
        (device / "vendor").write_text("0x10de\n")
        (device / "class").write_text("0x030200\n")
    wanted = [[f"mlx5_{n}:1" for n in share] for share in shares]
    assert [cards.share_of(bus_id, ports, tmp_path) for bus_id in gpus] == wanted


@pytest.mark.parametrize(
    ("named", "devices"), [(None, "mlx5_0:1,mlx5_1:1"), (["mlx5_3:1"], "mlx5_3:1")]
)
def test_ucx_gets_the_nearest_cards_or_the_named_ones(
    sysfs, with_verbs, monkeypatch, named, devices
):
    monkeypatch.setattr(cards, "cuda", SimpleNamespace(pci_bus_id=lambda _: "0000:1B:00.0"))
    device = torch.device("cuda", 0)
    ports = rdma.choose_ports(named, device)
    settings = paths.UcxSettings.of(paths.RDMA_ONLY, ports, device).variables
    assert (settings["NET_DEVICES"], settings["MAX_RMA_RAILS"]) == (devices, "2")
    assert settings["PROTO_EMULATION_ENABLE"] == "n"
    excluded = settings["TLS"].split(",")
    assert {"dc_mlx5", "srd", "tcp"} <= set(excluded)
    assert "cuda" not in excluded


def test_efa_is_refused_by_name(tmp_path, with_verbs):
    add_port(tmp_path, "rdmap16s27:1", driver="efa")
    pool = pdxfer.KVPool(pdxfer.KVSpec("m", layers=1, kv_heads=1, head_dim=64), 1)
    with pytest.raises(pdxfer.Unsupported, match="does not support EFA, which rdmap16s27:1 has"):
        pdxfer.Prefill(pool, transport="rdma")


def test_a_key_shows_which_cards_reach_the_memory():
    """A real listing and key, with two transports renamed: only `self` registers memory."""
    context = _ucx.Context({"TLS": "self,posix"}, {}, False)
    memory = HostMemory.allocate(4096, "test")
    key = _ucx.Registration(context, memory.address, memory.size, False).key()
    listing = context.describe().replace("self/memory", "rc_mlx5/near:1")
    assert gpu.cards_without(listing.replace("posix/memory", "rc_verbs/far:1"), key) == ["far:1"]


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


def test_decode_does_not_wait_for_itself_if_the_kernel_gives_its_own_pid_as_the_peers():
    """Older gVisor does. Here, the listener is this process's, and decode is not told so."""
    listener = LocalListener()
    here = LocalSocket.reach(listener.name)
    assert here.process.pid == os.getpid()
    _listening_here.remove(listener.name)
    elsewhere = LocalSocket.reach(listener.name)
    assert elsewhere.process is None
    for one in (here, elsewhere, listener):
        one.close()


@pytest.mark.parametrize(
    ("transport", "lane", "medium", "carrier"),
    [
        ("auto", "auto", "host", "socket/unix"),
        ("tcp", "auto", "tcp", "socket/tcp"),
        ("auto", "put", "host", "sysv/memory"),
        ("tcp", "put", "tcp", "tcp/lo"),
    ],
)
async def test_stats_and_the_log_show_the_path(caplog, transport, lane, medium, carrier):
    caplog.set_level("INFO", "pdxfer")
    spec = pdxfer.KVSpec("m", layers=1, kv_heads=1, head_dim=64)
    async with (
        pdxfer.Decode(pdxfer.KVPool(spec, 1)) as decode,
        pdxfer.Prefill(pdxfer.KVPool(spec, 1), transport=transport, lane=lane) as prefill,
    ):
        assert prefill.stats()["paths"] == {}
        await prefill.connect(decode.address)
        path = prefill.stats()["paths"][f"decode at {decode.address}"]
    assert path["medium"] == medium
    assert carrier in path["transports"]
    assert f"is {medium} ({', '.join(path['transports'])})" in caplog.text
