"""`pdxfer cache`."""

import json
from typing import Annotated

import typer
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from pdxfer.cache.storage import open_storage
from pdxfer.cli import flags

cache_app = typer.Typer(no_args_is_help=True, help="Inspect the cache's storage.")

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
    print(
        f"{checked:,} checked, {damaged:,} damaged{' and removed' if remove and damaged else ''}."
    )
    raise typer.Exit(1 if damaged else 0)


@cache_app.command()
def clear(url: _Url) -> None:
    """Remove every page of pdxfer's from a store, and nothing else."""
    with open_storage(url) as storage:
        print(f"Removed {storage.clear():,} objects.")
