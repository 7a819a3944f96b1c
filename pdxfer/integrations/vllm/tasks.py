"""An event loop beside the model's thread, where a worker's requests do their waiting."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class Tasks:
    """For the model's thread."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(
            target=self._loop.run_forever, name="pdxfer-vllm", daemon=True
        )
        self._thread.start()
        self._readers: dict[str, list[Future[Any]]] = {}

    def start(self, work: Coroutine[Any, Any, T], reader: str | None = None) -> Future[T]:
        """`reader` names a request whose blocks may be read until the work ends."""
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        if reader is not None:
            self._readers.setdefault(reader, []).append(future)
        return future

    def reading(self) -> set[str]:
        self._readers = {
            request_id: futures
            for request_id, futures in self._readers.items()
            if not all(future.done() for future in futures)
        }
        return set(self._readers)

    def close(self) -> None:
        self.start(_cancel_others()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


async def _cancel_others() -> None:
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)
