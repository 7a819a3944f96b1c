"""The flags that several commands have."""

from typing import Annotated

import typer

Device = Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")]
Lane = Annotated[str, typer.Option(help="auto, mapped, put or packed.")]
Transport = Annotated[str, typer.Option(help="auto, tcp or rdma.")]
