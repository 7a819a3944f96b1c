"""Opens a cache's storage with a deadline, since a dead mount or server can hang any call."""

import contextlib
import os
from collections.abc import Sequence
from concurrent.futures import Future, wait

import torch

from pdxfer.cache.storage import PageFormat, Storage, open_storage
from pdxfer.cache.storage.deadline import start_step
from pdxfer.errors import Timeout

# A healthy client needs some time to start, however short the cache's waits are to be.
_LEAST_SECONDS = 5.0
_REGISTERED_BYTES_IN_SECOND = 1 << 30


def open_in_time(
    storage: str | os.PathLike[str] | Storage, forms: Sequence[PageFormat], timeout: float
) -> Storage:
    """The back end, once it has accepted the formats. After a failure it is closed."""

    def start() -> Storage:
        with contextlib.ExitStack() as failure:
            opened = storage if isinstance(storage, Storage) else open_storage(storage)
            failure.enter_context(opened)
            for form in forms:
                opened.accept(form)
            failure.pop_all()
        return opened

    def close_late(job: Future[Storage]) -> None:
        if not job.exception():
            job.result().close()

    seconds, job = max(timeout, _LEAST_SECONDS), start_step(start)
    if not wait([job], seconds).done:
        job.add_done_callback(close_late)
        raise Timeout(f"The storage has not opened in {seconds:g} s.")
    return job.result()


def register_in_time(
    storage: Storage, memory: torch.Tensor, resources: contextlib.ExitStack, timeout: float
) -> None:
    """If the back end hangs it may yet use the memory, so `resources` are closed only after it."""
    seconds = max(timeout, _LEAST_SECONDS) + memory.nbytes // _REGISTERED_BYTES_IN_SECOND
    job = start_step(lambda: storage.register(memory))
    if not wait([job], seconds).done:
        kept = resources.pop_all()
        job.add_done_callback(lambda _: kept.close())
        raise Timeout(f"The storage has not taken the host pool in {seconds:g} s.")
    job.result()
