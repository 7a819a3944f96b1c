"""`pdxfer doctor`."""

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from pdxfer.cli import flags
from pdxfer.cli.doctor.report import LaneTrial, Report

_PATHS = {"auto": "on one host", "tcp": "over TCP", "rdma": "over RDMA"}


def doctor(as_json: flags.Json = False) -> None:
    """Show what this machine has, try each lane, and say how to get what is missing."""
    from pdxfer.cli.doctor.survey import survey  # not earlier: its probe also runs as a script

    report = survey()
    if as_json:
        print(report.model_dump_json(indent=2))
    else:
        Console(markup=False, highlight=False, emoji=False).print(_table(report))
    if report.ucx_fault or report.probe_fault or not report.can_transfer:
        raise typer.Exit(1)


def _table(report: Report) -> Table:
    ucx, table = report.ucx, Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    table.add_column(overflow="fold")

    def rows(heading: str, *lines: str | Text) -> None:
        for number, line in enumerate(lines or ["none"]):
            table.add_row("" if number else heading, line)

    rows("pdxfer", f"{report.pdxfer}, Python {report.python}, torch {report.torch}")
    rows("SIMD", report.simd)
    if ucx:
        verbs = "with" if ucx.verbs else "without"
        rows("UCX", f"{ucx.version} ({ucx.origin}), {verbs} verbs", ucx.folder)
        rows("Transports", *(f"{name}: {', '.join(on)}" for name, on in ucx.transports.items()))
    if report.ucx_fault:
        rows("UCX failed", Text(report.ucx_fault, "red"))
    if report.probe_fault:
        rows("Probe failed", Text(report.probe_fault, "red"))
    ports = (
        f"{port.name}: {'active' if port.active else 'down'}, {port.link_layer}, {port.rate}"
        for port in report.rdma_ports
    )
    rows("RDMA ports", *ports)
    gpus = (
        f"{gpu.device}: {gpu.name}, compute {gpu.compute_capability}, "
        f"{gpu.memory_bytes / 2**30:.0f} GiB, kernels "
        + (f"off: {gpu.kernel_fault}" if gpu.kernel_fault else "checked")
        + (f", RDMA by {', '.join(gpu.rdma_ports)}" if gpu.rdma_ports else "")
        for gpu in report.gpus
    )
    rows("GPUs", *gpus)
    rows("CUDA kernels", "built" if report.cuda_kernels_built else "not built")
    rows("Lanes", *map(_verdict, report.lanes))
    rows("Advice", *(f"- {advice}" for advice in report.advice))
    return table


def _verdict(trial: LaneTrial) -> Text:
    return Text.assemble(
        ("works " if trial.works else "FAILS ", "green" if trial.works else "red"),
        f"{trial.lane} {_PATHS[trial.transport]} ({trial.device})",
        ", with UCX's unchecked port" if trial.lane == "put" and trial.transport != "rdma" else "",
        *((f"\n  {note}", "yellow") for note in trial.notes),
    )
