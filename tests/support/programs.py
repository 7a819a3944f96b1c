"""Runs the `pdxfer` command and the examples as a user does."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

from typer.testing import CliRunner

from pdxfer.cli import app

PDXFER = Path(sys.executable).with_name("pdxfer")
EXAMPLES = Path(__file__).parents[2] / "examples"


def invoke(*words, **environment):
    """Runs `pdxfer` in this process, which is quicker, and lets its errors through."""
    return CliRunner().invoke(app, list(map(str, words)), env=environment, catch_exceptions=False)


@contextlib.contextmanager
def started(*command, **environment):
    """The process leads a group of its own, as it does under a shell, and is killed at the end."""
    with subprocess.Popen(
        list(map(str, command)),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | {"OMP_NUM_THREADS": "1"} | environment,
        process_group=0,
        # A background job of a script ignores Ctrl-C, and would pass that on.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def finish(process):
    """Its exit status, and the rest of its output."""
    output = process.stdout.read()
    return process.wait(), output


def run(*command, **environment):
    with started(*command, **environment) as process:
        return finish(process)


def read_until(process, text):
    """Its output, up to the end of the first line that has `text`."""
    output = ""
    while text not in output:
        line = process.stdout.readline()
        assert line, f"It ended without saying {text!r}:\n{output}"
        output += line
    return output
