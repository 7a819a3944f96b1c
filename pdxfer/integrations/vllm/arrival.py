"""Fills one request's blocks on one rank: from the cache, and the rest from prefill."""

import asyncio
import contextlib
import enum
import logging
import time
from concurrent.futures import Future
from typing import Any

import torch

from pdxfer.cache.memory.copier import DeviceEvent
from pdxfer.cache.tiered.pending import Load
from pdxfer.decode.api import Decode, Incoming
from pdxfer.errors import Aborted, InvalidState, PdxferError, Quarantined
from pdxfer.integrations.vllm.metrics import Meter
from pdxfer.integrations.vllm.orders import PREEMPTED, Fill, Ticket

log = logging.getLogger(__name__)

_RENEWALS_IN_A_LEASE = 4
_RETRY_SECONDS = 0.01
_GPU_POLL_SECONDS = 0.001


class Outcome(enum.Enum):
    FILLED = enum.auto()
    SHORT = enum.auto()  # the cache no longer had it
    FAILED = enum.auto()


class Arrival:
    """`run` is for the worker's event loop. `fill` and `cancel` are for the model's thread."""

    def __init__(self, request_id: str) -> None:
        self._request_id = request_id
        self._blocks: Future[Fill] = Future()
        self._cancelled: Future[None] = Future()
        for future in (self._blocks, self._cancelled):
            future.set_running_or_notify_cancel()  # so that a task that waits cannot cancel it
        self._load: Load | None = None
        self._after: DeviceEvent = None

    def fill(self, order: Fill, load: Load | None, after: DeviceEvent) -> None:
        """`after` stands for what vLLM has queued on the GPU, which may still touch the blocks."""
        self._load, self._after = load, after
        self._blocks.set_result(order)

    def cancel(self) -> None:
        self._cancelled.set_result(None)

    async def run(self, remote: "Remote | None") -> Outcome:
        """Returns only when nothing can write the blocks."""
        work = asyncio.create_task(self._work(remote))
        renewals = asyncio.create_task(remote.renew()) if remote else None
        either: list[asyncio.Future[Any]] = [work, asyncio.wrap_future(self._cancelled)]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        for task in filter(None, (work, renewals)):
            task.cancel()
        (outcome,) = await asyncio.gather(work, return_exceptions=True)
        if isinstance(outcome, Exception):
            bug = None if isinstance(outcome, PdxferError) else outcome
            log.warning("Request %r got no KV: %r", self._request_id, outcome, exc_info=bug)
        if self._load:
            self._load.cancel()
        if remote:
            await remote.leave()
        return outcome if isinstance(outcome, Outcome) else Outcome.FAILED

    async def _work(self, remote: "Remote | None") -> Outcome:
        order = await asyncio.wrap_future(self._blocks)
        filled = order.start
        if self._load:
            try:
                filled = max(filled, await self._load.done())
            except PdxferError as error:
                log.warning("Request %r skips the cache: %r", self._request_id, error)
        if remote:
            while self._after and not _has_fired(self._after):
                await asyncio.sleep(_GPU_POLL_SECONDS)
            await remote.receive(order.block_ids, filled)
        elif filled < order.end:
            return Outcome.SHORT if order.prompt else Outcome.FAILED
        return Outcome.FILLED


class Remote:
    """A prompt that waits, or will, on a prefill."""

    def __init__(self, decode: Decode, ticket: Ticket, lease: float, meter: Meter) -> None:
        self._decode, self._ticket, self._lease, self._meter = decode, ticket, lease, meter
        self._incoming: Incoming | None = None

    async def renew(self) -> None:
        while True:
            with contextlib.suppress(PdxferError):  # `receive` reports what is wrong with a peer
                self._decode.renew(self._ticket.transfer, self._ticket.sources)
            await asyncio.sleep(self._lease / _RENEWALS_IN_A_LEASE)

    async def receive(self, block_ids: list[int], cached_tokens: int) -> None:
        # A prefill that is not there at all deserves less patience than one that is computing.
        await self._decode.connect(self._ticket.sources)
        while True:
            incoming = await self._expect_in_turn(block_ids, cached_tokens)
            try:
                await incoming.done(self._ticket.patience)
                return self._meter.observe("decode", incoming.stats)
            except Aborted as error:
                if not str(error).endswith(PREEMPTED):
                    raise
            await self.leave()

    async def leave(self) -> None:
        """Returns when no writer is left. Prefill frees its blocks, even if never asked before."""
        try:
            incoming = self._incoming or self._expect([], self._ticket.tokens)
        except PdxferError:
            return  # prefill's lease will run out instead
        while not incoming.released:
            try:
                await incoming.release()
            except Quarantined as error:
                log.warning("%s", error)

    async def _expect_in_turn(self, block_ids: list[int], cached_tokens: int) -> Incoming:
        """A router that asks again may be heard before its first request's abort is."""
        deadline = time.monotonic() + self._ticket.patience
        while True:
            try:
                return self._expect(block_ids, cached_tokens)
            except InvalidState:
                if time.monotonic() > deadline:
                    raise
            await asyncio.sleep(_RETRY_SECONDS)

    def _expect(self, block_ids: list[int], cached_tokens: int) -> Incoming:
        ticket = self._ticket
        self._incoming = self._decode.expect(
            ticket.transfer, block_ids, ticket.tokens, cached_tokens, ticket.sources
        )
        return self._incoming


def _has_fired(event: torch.cuda.Event) -> bool:
    with torch.cuda.device(event.device):  # or this thread would make a context on GPU 0
        return bool(event.query())  # type: ignore[no-untyped-call]
