"""`pdxfer bench`."""

import asyncio
import contextlib
import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from pydantic import ValidationError
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from pdxfer.errors import InvalidArgument

if TYPE_CHECKING:
    from pdxfer.cli.measure.driver import Result
    from pdxfer.transport.options import RoleOptions

bench_app = typer.Typer()

_WORKLOADS_HELP = (
    "One of bulk, gqa, scales, shard, mla and token (the default is all six), or of tp4-to-1, "
    "nhd-to-hnd and 16-to-64. May be repeated."
)


@bench_app.callback(invoke_without_command=True)
def transfer(
    context: typer.Context,
    workload: Annotated[list[str] | None, typer.Option(help=_WORKLOADS_HELP)] = None,
    runs: Annotated[int, typer.Option(min=1, help="Timed runs of each workload.")] = 5,
    layers: Annotated[int | None, typer.Option(min=1, help="At most this many layers.")] = None,
    transport: Annotated[str, typer.Option(help="auto, tcp or rdma.")] = "auto",
    lane: Annotated[str, typer.Option(help="auto, mapped, put or packed.")] = "auto",
    device: Annotated[str, typer.Option(help="Where this host's pools are.")] = "cpu",
    wrapped: Annotated[bool, typer.Option("--wrapped", help="Wrap plain torch tensors.")] = False,
    checksums: Annotated[bool, typer.Option("--checksums", help="Turn on checksums.")] = False,
    listen: Annotated[str | None, typer.Option(help="Be decode for another host, here.")] = None,
    connect: Annotated[str | None, typer.Option(help="Be prefill for the decode there.")] = None,
    key_file: Annotated[Path | None, typer.Option(help="A key from `pdxfer keygen`.")] = None,
    insecure: Annotated[bool, typer.Option("--insecure", help="Listen without a key.")] = False,
    trace: Annotated[Path | None, typer.Option(help="Write a timeline for Perfetto.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """Time one request between two processes, or two hosts, and check every byte."""
    if context.invoked_subcommand:
        return None
    # These load UCX, which the other commands may not need.
    from pdxfer.cli.measure.driver import measure
    from pdxfer.cli.measure.sink import local_sink, serve
    from pdxfer.cli.measure.workloads import PEER_WORKLOADS, Case
    from pdxfer.transport.trace import start_afresh

    options: RoleOptions = {"key_file": key_file, "insecure": insecure, "trace": trace}
    if trace:
        start_afresh(trace)
    if listen and connect:
        raise InvalidArgument(f"--listen is {listen} and --connect is {connect}. Give one of them.")
    if listen:
        return asyncio.run(serve(listen, device, options, _announce))
    settings = {"transport": transport, "lane": lane, "wrapped": wrapped, "checksums": checksums}
    try:
        cases = [
            Case.model_validate({"workload": name, "layers": layers, **settings})
            for name in workload or PEER_WORKLOADS
        ]
    except ValidationError as error:
        first = error.errors()[0]
        raise InvalidArgument(
            f"--{first['loc'][0]} is {first['input']!r}. {first['msg']}."
        ) from None

    results = []
    with (
        contextlib.nullcontext(connect) if connect else local_sink(device, options) as sink,
        # It redraws between runs only, so that it takes no time from them.
        Progress(console=Console(stderr=True), transient=True, auto_refresh=False) as progress,
    ):
        task = progress.add_task("", total=len(cases) * (runs + 1))

        def advance() -> None:
            progress.update(task, advance=1, refresh=True)

        for case in cases:
            progress.update(task, description=case.workload, refresh=True)
            results.append(asyncio.run(measure(sink, case, runs, device, options, advance)))
    if as_json:
        print(json.dumps([dataclasses.asdict(result) for result in results], indent=2))
    else:
        Console().print(_table(results, runs))


def _announce(address: str) -> None:
    print(f"Listening on {address}. Run `pdxfer bench --connect` elsewhere.", flush=True)


def _table(results: "list[Result]", runs: int) -> Table:
    caption = f"Medians of {runs} runs, negotiation included. Every byte was checked."
    table = Table("workload", "fragment", "lane", caption=caption)
    for heading in ("MiB", "ms", "GB/s", "CPU s/GB\nprefill, decode"):
        table.add_column(heading, justify="right")
    for result in results:
        table.add_row(
            *(result.workload, result.fragment, ", ".join(result.lanes)),
            *(f"{result.bytes / 2**20:.0f}", f"{result.seconds * 1000:.1f}"),
            f"{result.gb_per_s:.2f}",
            f"{result.prefill_cpu_s_per_gb:.3f}, {result.decode_cpu_s_per_gb:.3f}",
        )
    return table
