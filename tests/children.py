"""Runs a test's coroutine in another real process, with a pipe to talk over."""

import asyncio
import contextlib
import multiprocessing
import traceback

# Forked from a server that has imported torch once, a child starts in milliseconds.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch", "pytest", "pdxfer.prefill.role", "pdxfer.decode.role"])
_PATIENCE = 120


class Pipe:
    def __init__(self, connection):
        self.connection = connection

    def say(self, value=None):
        self.connection.send(("said", value))

    def hear_blocking(self):
        assert self.connection.poll(_PATIENCE), "the other process said nothing"
        kind, value = self.connection.recv()
        assert kind != "failed", f"the other process failed:\n{value}"
        return value

    async def hear(self):
        await asyncio.to_thread(self.connection.poll, _PATIENCE)
        return self.hear_blocking()


def _main(connection, function, arguments):
    try:
        connection.send(("returned", asyncio.run(function(Pipe(connection), *arguments))))
    except BaseException:
        connection.send(("failed", traceback.format_exc()))


@contextlib.contextmanager
def child(function, *arguments):
    """Runs `function(pipe, *arguments)`. The last thing heard from it is what it returns."""
    ours, theirs = _CONTEXT.Pipe()
    process = _CONTEXT.Process(target=_main, args=(theirs, function, arguments))
    process.start()
    theirs.close()
    try:
        yield Pipe(ours)
    finally:
        process.kill()
        process.join()
        ours.close()
