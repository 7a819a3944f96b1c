"""Looks at this machine, tries each lane on it, and says how to get what is missing."""

import importlib.util
import platform
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import torch

from pdxfer import __version__
from pdxfer._native import simd_levels
from pdxfer.cache.memory.gpu.cards import cards_of_gpu, is_efa
from pdxfer.cache.memory.gpu.self_test import kernel_fault
from pdxfer.cli.children import Child
from pdxfer.cli.doctor import probe
from pdxfer.cli.doctor.report import Gpu, LaneTrial, RdmaPort, Report, Ucx
from pdxfer.errors import PdxferError, PeerLost, TransportError

_SAME_HOST = [("auto", "mapped"), ("auto", "put"), ("auto", "packed")]
_TCP = [("tcp", "put"), ("tcp", "packed")]
_RDMA = [("rdma", "put"), ("rdma", "packed")]


def survey() -> Report:
    ports = rdma_ports()
    gpus = _gpus([port.name for port in ports if port.active and not is_efa(port.name)])
    report = Report(
        pdxfer=__version__,
        python=platform.python_version(),
        torch=torch.__version__,
        simd=simd_levels()[0],
        ucx=None,
        ucx_fault=None,
        rdma_ports=ports,
        gpus=gpus,
        cuda_kernels_built=bool(importlib.util.find_spec("pdxfer._cuda")),
        lanes=[],
    )
    try:
        with Child("probe", probe.__name__) as one, Child("probe", probe.__name__) as other:
            _probe(report, one, other)
    except PdxferError as error:
        report.probe_fault = str(error)
    report.advice = advise(report)
    return report


def advise(report: Report) -> list[str]:
    return [*_ucx_advice(report), *_rdma_advice(report), *_tcp_advice(report), *_gpu_advice(report)]


def rdma_ports(root: Path = Path("/sys/class/infiniband")) -> list[RdmaPort]:
    def read(file: Path) -> str:
        try:
            return file.read_text().strip()
        except OSError:  # some drivers give no rate for a port that is down
            return "unknown"

    return [
        RdmaPort(
            name=f"{port.parts[-3]}:{port.name}",
            active=read(port / "state").endswith(" ACTIVE"),
            link_layer=read(port / "link_layer"),
            rate=read(port / "rate"),
        )
        for port in sorted(root.glob("*/ports/*"))
    ]


def _gpus(ports: list[str]) -> list[Gpu]:
    gpus = []
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        device = torch.device("cuda", index)
        card = torch.cuda.get_device_properties(device)
        try:
            fault = kernel_fault(device)
        except torch.OutOfMemoryError:
            fault = "the card has no free memory to try them in"
        gpus.append(
            Gpu(
                device=str(device),
                name=card.name,
                compute_capability=f"{card.major}.{card.minor}",
                memory_bytes=card.total_memory,
                kernel_fault=fault,
                rdma_ports=cards_of_gpu(index, ports),
            )
        )
    return gpus


def _probe(report: Report, one: Child, other: Child) -> None:
    """Fills in the report's UCX and lanes. A failure that is not UCX's is raised."""
    for child in (one, other):
        child.receive(probe.Started)
    try:
        report.ucx = one.receive(Ucx)
        other.receive(Ucx)
    except (TransportError, PeerLost) as error:
        report.ucx_fault = str(error)
        return
    has_rdma = report.ucx.verbs and any(
        port.active and not is_efa(port.name) for port in report.rdma_ports
    )
    for device in ["cpu", *(gpu.device for gpu in report.gpus[:1])]:
        for transport, lane in _SAME_HOST + _TCP + (_RDMA if has_rdma else []):
            if device != "cpu" and lane == "put" and transport != "rdma":
                continue  # only a card can put into GPU memory
            report.lanes.append(LaneTrial(transport=transport, lane=lane, device=device))
            report.lanes[-1] = _try(report.lanes[-1], one, other)


def _try(trial: LaneTrial, prefill: Child, decode: Child) -> LaneTrial:
    decode.send(probe.Order(trial=trial))
    match decode.receive(probe.Listening, LaneTrial):
        case LaneTrial() as failed:
            return failed
        case probe.Listening(address=address):
            prefill.send(probe.Order(trial=trial, to=address))
    sent, received = prefill.receive(LaneTrial), decode.receive(LaneTrial)
    # Where prefill failed, decode can only repeat why.
    trial.notes = sent.notes + (received.notes if sent.works else [])
    trial.works = sent.works and received.works
    return trial


def _ucx_advice(report: Report) -> Iterator[str]:
    if report.ucx_fault:
        yield "Transfers need a working UCX. For the one inside pdxfer, set PDXFER_UCX=wheel."
    if report.probe_fault:
        yield (
            "Install pdxfer again with this Python. If the probe still fails, report it with "
            "this output and any traceback above."
        )
    notes = " ".join(note for trial in report.lanes for note in trial.notes)
    if "No shared memory" in notes:
        yield "For the mapped lane, allow the memfd_create system call."
    if "No cross-process copy" in notes:
        yield (
            "For fast puts on one host, allow ptrace between the two processes: one PID namespace, "
            "and `--cap-add SYS_PTRACE` in Docker or `sysctl kernel.yama.ptrace_scope=0`."
        )


def _rdma_advice(report: Report) -> Iterator[str]:
    ucx, ports = report.ucx, report.rdma_ports
    if not ports:
        yield (
            "With no RDMA card, transfers between hosts use TCP. If this host has one, load its "
            "driver, and give a container `--device /dev/infiniband --ulimit memlock=-1`."
        )
    elif not any(port.active for port in ports):
        yield "No RDMA port is active. Check the cable, the link and, on InfiniBand, opensm."
    elif all(is_efa(port.name) for port in ports):
        yield "pdxfer does not support EFA, so transfers between hosts use TCP."
    elif ucx and ucx.verbs and not {p.name for p in ports} & {*chain(*ucx.transports.values())}:
        yield (
            "UCX cannot open the RDMA ports. Install rdma-core (ibverbs-providers on Debian), and "
            "give a container `--device /dev/infiniband --ulimit memlock=-1`."
        )
    if ucx and not ucx.verbs:
        yield (
            "RDMA needs a UCX with verbs, 1.16 or newer: conda-forge's `ucx`, DOCA-OFED's or "
            "HPC-X's. Put its ucx_info on the PATH, or set PDXFER_UCX to its prefix."
        )


def _tcp_advice(report: Report) -> Iterator[str]:
    if not any(port.active and not is_efa(port.name) for port in report.rdma_ports):
        yield (
            "Over TCP, a rank that listens also has a data port. Behind a firewall or in a "
            "container, name it with `data_ports`, and open or publish it."
        )


def _gpu_advice(report: Report) -> Iterator[str]:
    if not report.gpus:
        yield "For GPU pools, " + (
            "torch must see an NVIDIA GPU. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES."
            if torch.version.cuda
            else f"install a CUDA build in place of torch {report.torch}."
        )
    if not report.cuda_kernels_built:
        yield "For the CUDA kernels, install pdxfer from a wheel, or with nvcc 12.8 or newer."
