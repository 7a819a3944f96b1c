"""Child processes that talk to their parent in JSON, and never outlive it."""

import atexit
import contextlib
import gc
import logging
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, Self, TypeVar

from pydantic import BaseModel
from pydantic_core import from_json, to_json

from pdxfer import errors

_EXIT_SECONDS = 30
# Collecting garbage while torch and transformers load, and again at exit, is a third of a demo.
_COLLECT_AFTER = 100_000
_RUN_MODULE = (
    f"import gc, runpy, sys; gc.set_threshold({_COLLECT_AFTER}); "
    "runpy.run_module(sys.argv.pop(1), run_name='__main__')"
)

M = TypeVar("M", bound=BaseModel)


class MessagePipe:
    """One end of the connection between a parent and a child."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    def send(self, message: BaseModel) -> None:
        self._send(type(message).__name__, message)

    def receive(self, *kinds: type[M]) -> M:
        """The next message. A PdxferError that ended the other side is raised here."""
        name, content = from_json(self.connection.recv_bytes())
        if error := getattr(errors, name, None):
            raise error(content)
        return {kind.__name__: kind for kind in kinds}[name].model_validate(content)

    def _send(self, name: str, content: Any) -> None:
        self.connection.send_bytes(to_json([name, content]))


class Child(MessagePipe):
    """Runs a module that calls `serve`. Leaving `with` ends it: at once, after an exception."""

    def __init__(self, name: str, module: str) -> None:
        self.name = name
        ours, theirs = Pipe()
        super().__init__(ours)
        log_level = logging.getLogger("pdxfer").getEffectiveLevel()
        arguments = module, str(theirs.fileno()), str(log_level)
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _RUN_MODULE, *arguments],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                process_group=0,  # Ctrl-C is for the parent alone
            )

    def send(self, message: BaseModel) -> None:
        with contextlib.suppress(ConnectionError):  # the next `receive` says why it has ended
            super().send(message)

    def receive(self, *kinds: type[M]) -> M:
        try:
            return super().receive(*kinds)
        except (EOFError, ConnectionError):
            raise errors.PeerLost(
                f"The {self.name} process ended with the status {self.process.wait()}."
            ) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        with self.process:
            try:
                self.connection.close()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self.process.wait(0 if error else _EXIT_SECONDS)
            finally:
                self.process.kill()


def next_to_speak(*children: Child) -> Child:
    """Waits until one has sent something, or has ended."""
    ready = wait([child.connection for child in children])
    return next(child for child in children if child.connection in ready)


def collect_less() -> None:
    """Makes a command start and end sooner, by sparing it most garbage collections."""
    gc.set_threshold(_COLLECT_AFTER)
    atexit.register(gc.freeze)


def set_up_logging(level: int) -> None:
    logging.basicConfig(format="%(levelname)s %(name)s: %(message)s")
    logging.getLogger("pdxfer").setLevel(level)


def serve(work: Callable[[MessagePipe], None]) -> None:
    """A child's main program. `work` is ended by an EOFError from `receive`."""

    def end_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)  # nothing is ever written
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    descriptor, log_level = map(int, sys.argv[1:])
    set_up_logging(log_level)
    atexit.register(gc.freeze)
    parent = MessagePipe(Connection(descriptor))
    with contextlib.suppress(EOFError, ConnectionError):
        try:
            work(parent)
        except errors.PdxferError as error:
            parent._send(type(error).__name__, str(error))
