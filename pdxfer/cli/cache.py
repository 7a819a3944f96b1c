"""`pdxfer cache` and `pdxfer bench cache`."""

import json
from typing import Annotated

import typer
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

cache_app = typer.Typer(no_args_is_help=True, help="Inspect the cache's storage.")

_Url = Annotated[str, typer.Argument(help="Such as file:///mnt/kv or mooncake://host:50051.")]
_Json = Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")]


@cache_app.command()
def stats(url: _Url, as_json: _Json = False) -> None:
    """Show what a store holds, for each model and geometry."""
    from pdxfer.cache.storage import open_storage

    with open_storage(url) as storage:
        usage = storage.usage()
    if as_json:
        return print(json.dumps([row._asdict() for row in usage], indent=2))
    total = f"{sum(r.objects for r in usage):,} objects, {decimal(sum(r.nbytes for r in usage))}"
    table = Table("model", "fingerprint", "objects", "size", caption=total)
    for row in usage:
        model = Text(row.model if row.model.isprintable() else repr(row.model))
        table.add_row(model, row.fingerprint, f"{row.objects:,}", decimal(row.nbytes))
    return Console().print(table)


@cache_app.command()
def verify(
    url: _Url,
    remove: Annotated[bool, typer.Option("--remove", help="Remove what is damaged.")] = False,
) -> None:
    """Check every page against its checksum. Exits with 1 if one is damaged."""
    from pdxfer.cache.storage import open_storage

    checked = damaged = 0
    with open_storage(url) as storage:
        for name, wrong in storage.verify(remove):
            checked += 1
            if wrong:
                damaged += 1
                print(f"{name!r}: {wrong}")
    print(
        f"{checked:,} checked, {damaged:,} damaged{' and removed' if remove and damaged else ''}."
    )
    raise typer.Exit(1 if damaged else 0)


@cache_app.command()
def clear(url: _Url) -> None:
    """Remove every page of pdxfer's from a store, and nothing else."""
    from pdxfer.cache.storage import open_storage

    with open_storage(url) as storage:
        print(f"Removed {storage.clear():,} objects.")


def bench_cache(
    storage: Annotated[str | None, typer.Option(help="Also time this store.")] = None,
    operations: Annotated[int, typer.Option(min=1, max=4096, help="Prompts.")] = 16,
    tokens: Annotated[int, typer.Option(min=64, max=1 << 20, help="In each prompt.")] = 1024,
    layers: Annotated[int, typer.Option(min=1, max=1024)] = 64,
    runs: Annotated[int, typer.Option(min=1, help="Timed runs of each step.")] = 3,
    device: Annotated[str, typer.Option(help="Where the device pool is.")] = "cpu",
    device_layout: Annotated[str, typer.Option(help="HND or NHD.")] = "HND",
    as_json: _Json = False,
) -> None:
    """Time the cache's copies, storage and lookups beside their limits. The default is 4 GiB."""
    from pdxfer.cli.measure.cache import Workload, measure_cache

    with Console(stderr=True).status("", refresh_per_second=1) as status:
        workload = Workload(operations, tokens, layers, runs, device, device_layout)
        speeds, lookups = measure_cache(workload, storage, status.update)
    if as_json:
        rows = [speed._asdict() | {"ratios": speed.ratios} for speed in speeds]
        return print(
            json.dumps({"speeds": rows, "lookups": [row._asdict() for row in lookups]}, indent=2)
        )
    caption = f"{workload.nbytes / 2**30:.2f} GiB, medians of {runs} runs. Every byte was checked."
    table = Table("step", "host layout", "GB/s", "beside (GB/s)", caption=caption)
    for speed in speeds:
        beside = [
            f"{x:.2f}x {name} ({speed.baselines[name]:.2f})" for name, x in speed.ratios.items()
        ]
        table.add_row(speed.step, speed.layout, f"{speed.gb_per_s:.2f}", "\n".join(beside))
    times = Table("tokens", "page size", "cached pages", "lookup ms")
    for lookup in lookups:
        counts = (lookup.tokens, lookup.page_size, lookup.cached_pages)
        times.add_row(*(f"{count:,}" for count in counts), f"{lookup.milliseconds:.2f}")
    return Console().print(table, times)
