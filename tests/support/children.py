"""Real processes for tests. `child` runs a coroutine in one, and `Remote` keeps an object there."""

import asyncio
import contextlib
import inspect
import itertools
import multiprocessing
import os
import signal
import time
import traceback
from functools import partial

import psutil
from lanes import OVER_RDMA

DEADLINE = 600 if OVER_RDMA else 60
"""For what must happen at once. Only a test that is failing waits this long."""

# Each process is a fork of one that has imported torch, which makes it a matter of milliseconds.
# Under QEMU the import takes a minute, and pytest itself, which has no threads there, can serve.
_context = multiprocessing.get_context("fork" if OVER_RDMA else "forkserver")
_context.set_forkserver_preload(["pytest", "pdxfer.prefill.api", "pdxfer.decode.api"])


def eventually(condition, what):
    deadline = time.monotonic() + DEADLINE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"never happened: {what}"
        time.sleep(0.01)
    return value


def _start(processes, main, *arguments):
    """Runs `main(its end of a pipe, *arguments)`. Returns the process, and the other end."""
    ours, theirs = processes.Pipe()
    process = processes.Process(target=main, args=(theirs, *arguments), daemon=True)
    process.start()
    theirs.close()
    return process, ours


@contextlib.contextmanager
def child(function, *arguments):
    """Runs `function(pipe, *arguments)`. The last thing heard from it is what it returns."""
    process, connection = _start(_context, _run, function, arguments)
    try:
        yield Pipe(connection)
    finally:
        process.kill()
        process.join()
        connection.close()


class Pipe:
    def __init__(self, connection):
        self._connection = connection

    def say(self, value=None):
        self._connection.send((value, None))

    def hear_blocking(self, deadline=DEADLINE):
        assert self._connection.poll(deadline), "the other process said nothing"
        value, trace = self._connection.recv()
        assert not trace, f"the other process failed:\n{trace}"
        return value

    async def hear(self):
        await asyncio.to_thread(self._connection.poll, DEADLINE)
        return self.hear_blocking(0)


def _run(connection, function, arguments):
    pipe = Pipe(connection)
    try:
        pipe.say(asyncio.run(function(pipe, *arguments)))
    except BaseException:
        connection.send((None, traceback.format_exc()))


class Remote:
    """An object in a process of its own, which a test can call, pause and kill.

    `remote.method(...)` waits for the answer. `remote.begin("method", ...)` returns a function
    that does.
    """

    _processes = _context

    def __init__(self, kind, **arguments):
        self._process, self._pipe = _start(self._processes, _serve, kind, arguments)
        self.pid = self._process.pid
        self._numbers, self._answers = itertools.count(), {}

    def __getattr__(self, method):
        if method.startswith("_"):
            raise AttributeError(method)
        return lambda *args, **kwargs: self.begin(method, *args, **kwargs)()

    def begin(self, method, *args, **kwargs):
        number = next(self._numbers)
        self._pipe.send((number, method, args, kwargs))
        return partial(self._answer, number, method)

    @property
    def is_alive(self):
        return self._process.is_alive()

    @property
    def exit_code(self):
        self._process.join(DEADLINE)
        return self._process.exitcode

    def pause(self):
        os.kill(self.pid, signal.SIGSTOP)
        self.wait_until_paused()

    def wait_until_paused(self):
        def all_stopped():
            with contextlib.suppress(psutil.NoSuchProcess):  # a thread has just ended
                threads = (psutil.Process(one.id) for one in psutil.Process(self.pid).threads())
                return all(thread.status() == psutil.STATUS_STOPPED for thread in threads)

        eventually(all_stopped, "the process stops")

    def resume(self):
        os.kill(self.pid, signal.SIGCONT)

    def kill(self):
        self._process.kill()
        self._process.join()
        self._pipe.close()

    def _answer(self, number, method, deadline=DEADLINE):
        while number not in self._answers:
            assert self._pipe.poll(deadline), f"{method}() hangs"
            answered, *answer = self._pipe.recv()
            self._answers[answered] = answer
        value, trace = self._answers.pop(number)
        if trace:
            value.add_note(trace)
            raise value
        return value


def _serve(pipe, kind, arguments):
    async def answer(target, number, method, args, kwargs):
        try:
            value = getattr(target, method)(*args, **kwargs)
            pipe.send((number, await value if inspect.isawaitable(value) else value, None))
        except (Exception, asyncio.CancelledError) as error:
            pipe.send((number, error, traceback.format_exc()))

    async def main():
        target, calls = kind(**arguments), set()

        def read():
            try:
                call = asyncio.create_task(answer(target, *pipe.recv()))
            except (EOFError, ConnectionError):
                os._exit(1)  # the test has gone
            calls.add(call)
            call.add_done_callback(calls.discard)

        asyncio.get_running_loop().add_reader(pipe, read)
        await asyncio.Event().wait()

    asyncio.run(main())
