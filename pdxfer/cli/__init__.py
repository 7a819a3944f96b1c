"""The `pdxfer` command."""

import logging
import sys

import typer
from rich.console import Console

from pdxfer import __version__
from pdxfer.cli import demo, doctor, keygen, proxy
from pdxfer.cli.bench import bench_app
from pdxfer.cli.cache import cache_app
from pdxfer.cli.children import collect_less, set_up_logging
from pdxfer.errors import PdxferError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(demo.demo)
app.command()(doctor.doctor)
app.command()(keygen.keygen)
app.command()(proxy.proxy)
app.add_typer(bench_app, name="bench")
app.add_typer(cache_app, name="cache")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"pdxfer {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    verbose: bool = typer.Option(False, "--verbose", "-v", help="Log what pdxfer does."),
    version: bool = typer.Option(
        False, "--version", callback=_print_version, is_eager=True, help="Print the version."
    ),
) -> None:
    """Move LLM KV caches from prefill to decode."""
    set_up_logging(logging.INFO if verbose else logging.WARNING)


def main() -> None:
    collect_less()
    try:
        app()
    except PdxferError as error:
        message = f"{type(error).__name__}: {error}"
        Console(stderr=True).print(message, style="red", markup=False, soft_wrap=True)
        sys.exit(1)
