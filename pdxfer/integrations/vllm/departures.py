"""Sends the prompts of one rank, layer by layer and chunk by chunk."""

import logging

from pdxfer.errors import PdxferError
from pdxfer.integrations.vllm.metrics import Meter
from pdxfer.integrations.vllm.orders import PREEMPTED, Chunk, Stop
from pdxfer.integrations.vllm.tasks import Tasks
from pdxfer.integrations.vllm.tensors import Tensors
from pdxfer.prefill.api import Outgoing, Prefill
from pdxfer.waiting import blocking

log = logging.getLogger(__name__)


class Departures:
    """For the model's thread."""

    def __init__(
        self, prefill: Prefill, tensors: Tensors, lease: float, tasks: Tasks, meter: Meter
    ) -> None:
        self._prefill, self._tensors, self._lease = prefill, tensors, lease
        self._tasks, self._meter = tasks, meter
        self._open: dict[str, Outgoing] = {}
        self._step: list[tuple[str, Outgoing, Chunk]] = []
        # By layer, the caches that this step has yet to write.
        self._unwritten: dict[int, set[str]] = {}

    def add(self, request_id: str, chunk: Chunk) -> None:
        block_ids = self._tensors.block_ids(chunk.block_ids)
        if chunk.start:
            self._open[request_id].extend(block_ids)
        else:
            self._open[request_id] = self._prefill.send(chunk.transfer, block_ids, chunk.tokens)
        if not self._step:
            self._unwritten = {layer: set(names) for layer, names in self._tensors.names.items()}
        self._step.append((request_id, self._open[request_id], chunk))

    def on_written(self, name: str) -> None:
        layer = self._tensors.layer_of.get(name, -1)
        if names := self._unwritten.get(layer):
            names.discard(name)
            if not names:
                self._give(layer)

    def end_step(self) -> None:
        for layer in list(self._unwritten):  # those with a cache that has no hook of its own
            self._give(layer)
        for request_id, out, chunk in self._step:
            if chunk.end == chunk.tokens:
                self._tasks.start(self._finish(request_id, out), reader=request_id)
        self._step.clear()

    def stop(self, request_id: str, order: Stop) -> None:
        # One that never began is offered all the same, since decode may be waiting for it.
        out = self._open.pop(request_id, None) or self._prefill.send(
            order.transfer, [], order.tokens
        )
        if order.preempted:
            blocking(out.abort(PREEMPTED))
        else:
            self._tasks.start(out.abort("vLLM ended the request"), reader=request_id)

    def forget(self, request_id: str) -> None:
        self._open.pop(request_id, None)

    def _give(self, layer: int) -> None:
        del self._unwritten[layer]
        for _, out, chunk in self._step:
            out.layer(layer, chunk.start, chunk.end)

    async def _finish(self, request_id: str, out: Outgoing) -> None:
        try:
            await out.finish(self._lease)
            self._meter.observe("prefill", out.stats)
        except PdxferError as error:
            log.warning("Request %r was not delivered: %r", request_id, error)
