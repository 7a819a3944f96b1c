"""`pdxfer keygen`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from pdxfer.checks import user_path
from pdxfer.errors import InvalidArgument


def keygen(
    file: Annotated[
        Path | None, typer.Argument(help="A new file for it. Without one, it is printed.")
    ] = None,
) -> None:
    """Make a key for prefill and decode to share."""
    # This loads UCX, which other commands do without.
    from pdxfer.transport.control.auth import generate_key

    if file is None:
        return print(generate_key())
    if os.path.isdir(file):  # noqa: PTH112 (Path's own raises where it may not look)
        raise InvalidArgument(
            f"{file} is a folder. Name a new file, such as {file / 'pdxfer.key'}."
        )
    try:
        descriptor = os.open(user_path("file", file), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        with os.fdopen(descriptor, "w") as opened:
            print(generate_key(), file=opened)
    except FileExistsError:
        raise InvalidArgument(
            f"{file} exists, and peers may depend on it. Remove it first, or name another file."
        ) from None
    except OSError as error:
        raise InvalidArgument(f"The key cannot be written to {file}: {error.strerror}.") from None
    print(f"Wrote {file}. Copy it to each host, and pass it as key_file= or PDXFER_KEY_FILE.")
