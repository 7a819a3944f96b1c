"""A deadline for the steps that open a store, which no file system or client library offers."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from pdxfer.errors import StorageError

T = TypeVar("T")


def start_step(step: Callable[[], T]) -> Future[T]:
    """Runs `step` on a thread of its own, which is left behind if it hangs."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(step())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, name="pdxfer-open", daemon=True).start()
    return result


def within(seconds: float, store: str, step: Callable[[], T]) -> T:
    """What `step` gives, or a StorageError that names the `store` if it takes too long."""
    return result_within(seconds, store, start_step(step))


def result_within(seconds: float, store: str, result: Future[T]) -> T:
    if wait([result], seconds).done:
        return result.result()
    raise StorageError(
        f"{store} has not answered for {seconds:g} s. If it is only slow, raise the option timeout."
    )
