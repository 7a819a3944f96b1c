"""`pdxfer bench`."""

import asyncio
import contextlib
import dataclasses
import json
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from pdxfer.cache.pool import usable_device
from pdxfer.cli import flags
from pdxfer.errors import InvalidArgument

if TYPE_CHECKING:
    from pdxfer.cli.measure.cache import Lookup, Speed
    from pdxfer.cli.measure.cache_folder import FolderSpeed
    from pdxfer.cli.measure.driver import Result
    from pdxfer.transport.options import RoleOptions

bench_app = typer.Typer()

_WORKLOADS_HELP = (
    "One of bulk, gqa, scales, shard, mla and token (the default is all six), or of vllm-gqa, "
    "vllm-shard, vllm-mla, tp4-to-1, nhd-to-hnd, 16-to-64, hybrid, hybrid-16 and hybrid-tp4-to-2. "
    "May be repeated."
)
# Between two hosts, the side that connects chooses these for both.
_PREFILLS_FLAGS = [
    "workload",
    "runs",
    "layers",
    "transport",
    "lane",
    "wrapped",
    "checksums",
    "as_json",
]


@bench_app.callback(invoke_without_command=True)
def transfer(
    context: typer.Context,
    workload: Annotated[list[str] | None, typer.Option(help=_WORKLOADS_HELP)] = None,
    runs: Annotated[int, typer.Option(min=1, help="Timed runs of each workload.")] = 5,
    layers: Annotated[int | None, typer.Option(min=1, help="At most this many layers.")] = None,
    transport: flags.Transport = "auto",
    lane: flags.Lane = "auto",
    device: flags.Device = "cpu",
    wrapped: Annotated[bool, typer.Option("--wrapped", help="Wrap plain torch tensors.")] = False,
    checksums: Annotated[bool, typer.Option("--checksums", help="Turn on checksums.")] = False,
    listen: Annotated[str | None, typer.Option(help="Be decode for another host, here.")] = None,
    connect: Annotated[str | None, typer.Option(help="Be prefill for the decode there.")] = None,
    key_file: Annotated[Path | None, typer.Option(help="A key from `pdxfer keygen`.")] = None,
    insecure: Annotated[bool, typer.Option("--insecure", help="Listen without a key.")] = False,
    data_ports: Annotated[str | None, typer.Option(help="Decode's data ports over TCP.")] = None,
    trace: Annotated[Path | None, typer.Option(help="Write a timeline for Perfetto.")] = None,
    as_json: flags.Json = False,
) -> None:
    """Time one request between two processes, or two hosts, and check every byte."""
    if context.invoked_subcommand:
        return _refuse_given(context, context.params, f"before `{context.invoked_subcommand}`.")
    # These load UCX, which the other commands may not need.
    from pdxfer.cli.measure.driver import measure
    from pdxfer.cli.measure.sink import local_sink, serve
    from pdxfer.cli.measure.workloads import DEFAULT_WORKLOADS, WORKLOADS, Case
    from pdxfer.transport.options import Options
    from pdxfer.transport.trace import start_afresh

    options: RoleOptions = {
        "key_file": key_file,
        "insecure": insecure,
        "data_ports": data_ports,
        "trace": trace,
    }
    chosen = Options(transport=transport, lane=lane, **options)  # type: ignore[arg-type,misc]
    usable_device(device)
    if listen and connect:
        raise InvalidArgument(f"--listen is {listen} and --connect is {connect}. Give one of them.")
    if listen:
        _refuse_given(context, _PREFILLS_FLAGS, "with --listen. Give it to the side that connects.")
    else:
        _refuse_given(context, ["data_ports"], "without --listen.")
    for name in workload or ():
        if name not in WORKLOADS:
            raise InvalidArgument(f"--workload is {name!r}, not one of {', '.join(WORKLOADS)}.")
    if trace:
        start_afresh(trace)
    if listen:
        return asyncio.run(serve(listen, device, options, _announce))

    cases = [
        Case(
            workload=name,
            layers=layers,
            transport=chosen.transport,
            lane=chosen.lane,
            wrapped=wrapped,
            checksums=checksums,
        )
        for name in workload or DEFAULT_WORKLOADS
    ]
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
        Console().print(_transfers_table(results, runs))


@bench_app.command()
def cache(
    storage: Annotated[str | None, typer.Option(help="Also time this store.")] = None,
    operations: Annotated[int, typer.Option(min=1, max=4096, help="Prompts to move.")] = 16,
    tokens: Annotated[int, typer.Option(min=64, max=1 << 20, help="In each prompt.")] = 1024,
    layers: Annotated[int, typer.Option(min=1, max=1024, help="Of the model.")] = 64,
    runs: Annotated[int, typer.Option(min=1, help="Timed runs of each step.")] = 3,
    device: flags.Device = "cpu",
    device_layout: Annotated[str, typer.Option(help="HND or NHD.")] = "HND",
    as_json: flags.Json = False,
) -> None:
    """Time the cache's copies, storage and lookups beside their limits. The default is 4 GiB."""
    from pdxfer.cli.measure.cache import Workload, measure_cache
    from pdxfer.cli.measure.cache_folder import measure_folder

    with Console(stderr=True).status("", refresh_per_second=1) as status:
        workload = Workload(operations, tokens, layers, runs, device, device_layout)
        speeds, lookups = measure_cache(workload, storage, status.update)
        in_folder = list(measure_folder(workload, storage, status.update)) if storage else []
    if as_json:
        rows = [speed._asdict() | {"ratios": speed.ratios} for speed in speeds]
        report = {
            "speeds": rows,
            "default_pages": [row._asdict() for row in in_folder],
            "lookups": [row._asdict() for row in lookups],
        }
        return print(json.dumps(report, indent=2))
    caption = f"{workload.nbytes / 2**30:.2f} GiB, medians of {runs} runs. Every byte was checked."
    console = Console()
    console.print(_speeds_table(speeds, caption))
    if in_folder:
        console.print(_folder_table(in_folder))
    console.print(_lookups_table(lookups))


def _refuse_given(context: typer.Context, names: Collection[str], why: str) -> None:
    """A flag that is silently ignored would make the figures those of something else."""
    for parameter in context.command.params:
        source = context.get_parameter_source(str(parameter.name))
        if parameter.name in names and source and source.name == "COMMANDLINE":
            raise InvalidArgument(f"{parameter.opts[0]} has no effect {why}")


def _announce(address: str) -> None:
    print(f"Listening on {address}. Run `pdxfer bench --connect` elsewhere.", flush=True)


def _transfers_table(results: "list[Result]", runs: int) -> Table:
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


def _speeds_table(speeds: "list[Speed]", caption: str) -> Table:
    table = Table("step", "host layout", "GB/s", "beside (GB/s)", caption=caption)
    for row in speeds:
        table.add_row(row.step, row.layout, f"{row.gb_per_s:.2f}", _beside(row))
    return table


def _folder_table(speeds: "list[FolderSpeed]") -> Table:
    caption = "16-token pages, default options, and a store that is at its cap."
    table = Table("step", "page", "GB/s", "beside (GB/s)", caption=caption)
    for row in speeds:
        page = f"{row.page_bytes >> 10:,} KiB"
        table.add_row(row.step, page, f"{row.gb_per_s:.2f}", _beside(row))
    return table


def _beside(row: "Speed | FolderSpeed") -> str:
    return "\n".join(
        f"{x:.2f}x {name} ({row.baselines[name]:.2f})" for name, x in row.ratios.items()
    )


def _lookups_table(lookups: "list[Lookup]") -> Table:
    table = Table("tokens", "page size", "cached pages", "lookup ms")
    for row in lookups:
        counts = (row.tokens, row.page_size, row.cached_pages)
        table.add_row(*(f"{count:,}" for count in counts), f"{row.milliseconds:.2f}")
    return table
