"""`pdxfer cache`."""

import json
from pathlib import Path
from typing import Annotated

import typer
from rich.bar import Bar
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from pdxfer.cache.storage import open_storage
from pdxfer.cache.tiered.replay import index_hits, most_hits, read_trace
from pdxfer.cli import flags

cache_app = typer.Typer(no_args_is_help=True, help="Inspect the cache's storage, or size a cache.")

_POLICY_COLORS = {"adaptive": "green", "lru": "blue", "optimum": "bright_black"}
_Url = Annotated[str, typer.Argument(help="Such as file:///mnt/kv or mooncake://host:50051.")]


@cache_app.command()
def stats(url: _Url, as_json: flags.Json = False) -> None:
    """Show what a store holds, for each model and geometry."""
    with open_storage(url) as storage:
        usage = storage.usage()
    if as_json:
        return print(json.dumps([row._asdict() for row in usage], indent=2))
    total = f"{sum(r.objects for r in usage):,} objects, {decimal(sum(r.nbytes for r in usage))}"
    table = Table("model", "fingerprint", "objects", "size", caption=total)
    for row in usage:
        model = Text(row.model if row.model.isprintable() else repr(row.model))
        table.add_row(model, row.fingerprint, f"{row.objects:,}", decimal(row.nbytes))
    Console().print(table)


@cache_app.command()
def verify(
    url: _Url,
    remove: Annotated[bool, typer.Option("--remove", help="Remove what is damaged.")] = False,
) -> None:
    """Check every page against its checksum. Exits with 1 if one is damaged."""
    checked = damaged = 0
    with open_storage(url) as storage:
        for name, wrong in storage.verify(remove):
            checked += 1
            if wrong:
                damaged += 1
                print(f"{name!r}: {wrong}")
    removed = " and removed" if remove and damaged else ""
    print(f"{checked:,} checked, {damaged:,} damaged{removed}.")
    raise typer.Exit(1 if damaged else 0)


@cache_app.command()
def clear(url: _Url) -> None:
    """Remove every page of pdxfer's from a store, and nothing else."""
    with open_storage(url) as storage:
        print(f"Removed {storage.clear():,} objects.")


@cache_app.command()
def replay(
    trace: Annotated[Path, typer.Argument(help="JSON lines with hash_ids, as Mooncake's are.")],
    pages: Annotated[
        list[int] | None,
        typer.Option(min=1, help="A size of cache. Repeat it. Default: six, up to the trace's."),
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """Show the hit rate that a trace would get, by the cache's size."""
    requests = read_trace(trace.expanduser())
    asked, distinct = sum(map(len, requests)), len(set().union(*requests))
    rows = []
    for size in sorted(set(pages or (max(distinct // 3**step, 1) for step in range(6)))):
        used = min(size, distinct)  # More would only take memory.
        hits = {
            "adaptive": index_hits(requests, used, learns=True),
            "lru": index_hits(requests, used, learns=False),
            "optimum": most_hits(requests, used),
        }
        rates = {policy: count / asked for policy, count in hits.items()}
        rows.append({"pages": size, **rates})
    if as_json:
        return print(json.dumps(rows, indent=2))
    caption = f"{len(requests):,} requests, {asked:,} pages, {distinct:,} distinct"
    table = Table("pages", *_POLICY_COLORS, caption=caption)
    chart, top = Table.grid(padding=(0, 1)), rows[-1]["optimum"] or 1
    for row in rows:
        size_text = f"{row['pages']:,}"
        table.add_row(size_text, *(f"{row[p]:.3f}" for p in _POLICY_COLORS))
        for policy, color in _POLICY_COLORS.items():
            bar = Bar(top, 0, row[policy], width=48, color=color)
            chart.add_row(size_text, policy, bar, f"{row[policy]:.1%}")
            size_text = ""
    Console().print(table, chart)
