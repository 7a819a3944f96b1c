"""Fills one request's blocks on one rank: from the cache, and the rest from prefill."""

import logging
import time
from dataclasses import dataclass

from pdxfer.cache.memory.copier import DeviceEvent
from pdxfer.cache.tiered import Load
from pdxfer.decode.api import Decode, Incoming, Offer
from pdxfer.errors import (
    InvalidState,
    PdxferError,
    PeerUnreachable,
    Preempted,
    SpecMismatch,
    Timeout,
)
from pdxfer.integrations.vllm import outcomes
from pdxfer.integrations.vllm.commands import Offered, Received, RemoteKV
from pdxfer.integrations.vllm.identity import check_adapter
from pdxfer.integrations.vllm.metrics import Meter
from pdxfer.integrations.vllm.params import OTHER_PROMPT_MEDIA, receipt_of
from pdxfer.integrations.vllm.settings import Settings

log = logging.getLogger(__name__)

_RENEWALS_IN_A_LEASE = 4
# Blocks that wait for a preempted prefill may be the very ones that keep it from going on: its own
# pool can be full of prompts that wait for them.
_RESUME_SECONDS = 2.0
# In push mode, decode asks prefill for a receipt: proof that the request is in its queue. It first
# waits for this part of `timeout`, within which most prompts begin and so need none.
_BEFORE_RECEIPT = 0.1


@dataclass
class Blocks:
    """Where a request's KV goes."""

    ids: dict[str, list[int]]
    filled: int
    """How many leading tokens are there already."""
    end: int
    load: Load | None
    after: DeviceEvent
    """What vLLM has queued on the GPU, which may still be zeroing the blocks."""

    @property
    def is_writable(self) -> bool:
        if self.after and self.after.query():  # type: ignore[no-untyped-call]
            self.after = None
        return not self.load and not self.after


class Arrival:
    """One request, from its Ask or Fill on. The model's thread calls `poll` until it has ended."""

    def __init__(self, remote: "RemotePrompt | None") -> None:
        self.remote = remote
        self.blocks: Blocks | None = None
        self._end: Received | None = None
        self._reported: Received | bool = False
        """The end, or else whether it is offered, as the scheduler last heard."""

    @property
    def has_ended(self) -> bool:
        return self._end is not None

    def take_news(self, rank: int) -> Offered | Received | None:
        """What the scheduler has yet to hear of a request that has no blocks."""
        state = self._end or bool(self.remote and self.remote.is_offered)
        if state == self._reported:
            return None
        self._reported = state
        return Offered(rank, state) if isinstance(state, bool) else state

    def cancel(self) -> None:
        self._stop(Received(outcomes.CANCELLED))

    def poll(self) -> Received | None:
        """How it ended, once nothing can write the blocks."""
        if not self._end and (end := self._advance()):
            self._stop(end)
        return self._end if not self.remote or self.remote.has_stopped_writing else None

    def _advance(self) -> Received | None:
        blocks = self.blocks
        if blocks and blocks.load and blocks.load.done().finished:
            try:
                blocks.filled = max(blocks.filled, blocks.load.done().result())
            except Exception as error:  # A cache that fails is a cache that misses.
                log.warning("A load from the cache failed: %r", error)
            blocks.load = None
        is_ready = blocks and blocks.is_writable
        if self.remote:
            try:
                return self.remote.advance(blocks if is_ready else None)
            except PdxferError as error:
                return Received(outcomes.of_error(error), why=str(error))
        if not blocks or not is_ready:
            return None
        if not blocks.ids:  # The scheduler wants vLLM's policy for failed loads applied.
            return Received(outcomes.ABORTED)
        return Received(outcomes.DONE if blocks.filled >= blocks.end else outcomes.CACHE_MISS)

    def _stop(self, end: Received) -> None:
        self._end = self._end or end
        if self.blocks and self.blocks.load:
            self.blocks.load.cancel()
        if self.remote:
            self.remote.leave()


class RemotePrompt:
    """Asks a prefill for one prompt, keeps its lease alive, and grants it the request's blocks."""

    def __init__(self, decode: Decode, kv: RemoteKV, settings: Settings, meter: Meter) -> None:
        self._decode, self._kv, self._settings, self._meter = decode, kv, settings, meter
        self._max_wait = settings.timeout if kv.is_computed else settings.prefill_timeout
        self._offer: Offer | None = None
        self._incoming: Incoming | None = None
        self.is_offered = False
        self._renew_at = self._asked_at = time.monotonic()
        self._has_connected = False
        # Since when it has had blocks and no offer, after a preemption.
        self._stalled_at: float | None = None
        self._was_preempted = False
        self._needs_receipt = kv.is_pushed
        self._receipt: Offer | None = None

    @property
    def has_stopped_writing(self) -> bool:
        return not self._incoming or self._incoming.released

    def advance(self, blocks: Blocks | None) -> Received | None:
        """Takes the steps that need no waiting. Gives the end, or raises, once there is one."""
        try:
            if not (self._offer and self._incoming):
                if end := self._await_offer(has_blocks=bool(blocks)):
                    return end
                if blocks and self.is_offered:
                    self._grant(blocks)
            return self._await_end()
        except Preempted:
            self.leave()
            self._offer, self.is_offered, self._was_preempted = None, False, True
            self._asked_at = time.monotonic()
            return None

    def leave(self) -> None:
        """Tells prefill, which then frees its blocks."""
        self._drop_receipt()
        if self._incoming:
            self._incoming.start_release()
        elif self._offer:
            self._offer.reject("vLLM needs it no more")

    def _await_offer(self, has_blocks: bool) -> Received | None:
        if self._incoming:
            if not self._incoming.released:
                return None  # The attempt that was preempted may still be writing.
            self._incoming = None
        transfer, now = self._kv.transfer, time.monotonic()
        if offer := self._offer or self._ask():
            is_offered = offer.offered
            if is_offered and OTHER_PROMPT_MEDIA in offer.metadata:
                return outcomes.of_another_prompt(transfer, offer.metadata[OTHER_PROMPT_MEDIA])
            if offer.error:
                raise offer.error
            if is_offered and not self.is_offered:
                self._drop_receipt()
                self._check(offer)
                self.is_offered, self._stalled_at = True, None
        if not self.is_offered:
            self._check_deadlines(now)
            if self._needs_receipt and self._offer and (end := self._await_receipt(now)):
                return end
            if has_blocks and self._was_preempted:
                self._stalled_at = self._stalled_at or now
                if now > self._stalled_at + _RESUME_SECONDS:
                    return Received(outcomes.PREEMPTED, why="Prefill has not resumed it.")
        elif now >= self._renew_at and not has_blocks:
            self._renew_at = now + self._settings.lease / _RENEWALS_IN_A_LEASE
            self._decode.renew(transfer.name, self._kv.sources)
        return None

    def _ask(self) -> Offer | None:
        try:
            self._offer = self._decode.ask(self._kv.transfer.name, self._kv.sources)
        except InvalidState:  # A router that asks again may be heard before its abort is.
            return None
        return self._offer

    def _await_receipt(self, now: float) -> Received | None:
        """Only a request that prefill has in its queue deserves the whole `prefill_timeout`."""
        waited, timeout = now - self._asked_at, self._settings.timeout
        if not self._receipt:
            if waited >= timeout * _BEFORE_RECEIPT:
                name = receipt_of(self._kv.transfer.name)
                self._receipt = self._decode.ask(name, self._kv.sources)
        elif self._receipt.offered or self._receipt.error:
            self._drop_receipt()
        elif waited >= timeout:
            why = f"Prefill has not queued it in {timeout:g} s. Has it refused the request?"
            return Received(outcomes.NOT_QUEUED, why=why)
        return None

    def _drop_receipt(self) -> None:
        if self._receipt:
            self._receipt.reject("it is only a receipt")
        self._receipt, self._needs_receipt = None, False

    def _check(self, offer: Offer) -> None:
        transfer = self._kv.transfer
        check_adapter(transfer.adapter, offer.metadata.get("adapter"))
        if offer.tokens != transfer.tokens:
            raise SpecMismatch(
                f"Prefill sends {offer.tokens} of the prompt's tokens, and this decode needs "
                f"{transfer.tokens}. Give both the same speculative config and pdxfer version."
            )

    def _check_deadlines(self, now: float) -> None:
        sources, waited = self._kv.sources, now - self._asked_at
        # A prefill that is not there at all deserves less patience than one that has a queue.
        if not self._has_connected and waited >= min(self._settings.timeout, self._max_wait):
            if silent := [one for one in sources if not self._decode.is_connected(one)]:
                raise PeerUnreachable(f"No handshake with {', '.join(silent)} in {waited:.0f} s.")
            self._has_connected = True
        if waited >= self._max_wait:
            raise Timeout(f"Prefill at {sources[0]} has not begun it in {self._max_wait:g} s.")

    def _grant(self, blocks: Blocks) -> None:
        assert self._offer
        self._incoming = self._offer.try_grant(blocks.ids, blocks.filled)
        assert self._incoming, "a grant of the caller's own blocks never waits"
        self._incoming.fail_after(self._max_wait)

    def _await_end(self) -> Received | None:
        incoming = self._incoming
        if not incoming or not self._offer or not incoming.finished:
            return None
        if incoming.error:
            raise incoming.error
        stats = incoming.stats
        self._meter.observe("decode", stats)
        return Received(outcomes.DONE, outcomes.lane_of(stats))
