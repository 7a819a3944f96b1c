"""A deadline for the steps that open a store, which no file system or client library offers."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from pdxfer.errors import StorageError

T = TypeVar("T")


def within(seconds: float, store: str, step: Callable[[], T]) -> T:
    """Runs `step` on a thread of its own, which is left behind if it takes too long."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(step())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, name="pdxfer-open", daemon=True).start()
    return result_within(seconds, store, result)


def result_within(seconds: float, store: str, result: Future[T]) -> T:
    if wait([result], seconds).done:
        return result.result()
    raise StorageError(
        f"{store} has not answered for {seconds:g} s. If it is only slow, raise the option timeout."
    )
