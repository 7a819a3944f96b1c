"""Sends the prompts of one prefill rank, layer by layer and chunk by chunk."""

import logging
import time
from collections import defaultdict
from dataclasses import dataclass, field

import torch

from pdxfer.errors import Preempted, Timeout
from pdxfer.integrations.vllm import commands, outcomes
from pdxfer.integrations.vllm.commands import Chunk, ReportList, Transfer
from pdxfer.integrations.vllm.metrics import Meter
from pdxfer.integrations.vllm.params import OTHER_PROMPT_MEDIA, id_of, receipt_of
from pdxfer.integrations.vllm.tensors import Tensors
from pdxfer.prefill.api import Outgoing, Prefill
from pdxfer.waiting import blocking

log = logging.getLogger(__name__)

# A decode of pdxfer 0.1.0 knows a preemption by this very text.
_PREEMPTED = "vLLM preempted the request"
# The prompts of a list reach a server one by one, so for a moment one may lack its counterpart.
_UNMATCHED_SECONDS = 0.5


@dataclass
class _Send:
    request_id: str
    transfer: Transfer
    out: Outgoing
    block_ids: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    given_tokens: int = 0
    """How far every layer has been given."""
    is_closed: bool = False
    """Whether the scheduler will send no more chunks, and waits for the report."""
    outcome: str | None = None
    """Set if this side ended it."""
    unmatched_since: dict[str, float] = field(default_factory=dict)
    """When each name was first seen that a decode wants under this send's id."""


class Departures:
    """Offers each prompt at its first chunk, and gives it each layer that the model has written.

    All its methods are for the model's thread.
    """

    def __init__(
        self, prefill: Prefill, tensors: Tensors, lease: float, meter: Meter, reports: ReportList
    ) -> None:
        self._prefill, self._tensors, self._lease = prefill, tensors, lease
        self._meter, self._reports = meter, reports
        self._whole_at_hook = tensors.whole_at_hook
        self._sends: dict[int, _Send] = {}
        # The receipts of the sends that have yet to begin, by their numbers.
        self._queued: dict[int, str] = {}
        self._step: list[tuple[_Send, Chunk]] = []
        # By layer, the caches that this step has yet to write.
        self._unwritten: dict[int, set[str]] = {}

    def queue(self, queued: commands.Queued) -> None:
        self._queued[queued.number] = receipt_of(queued.name)

    def give_receipts(self) -> None:
        """Tells each decode that asks that its request is in the queue. See `receipt_of`."""
        if self._queued:
            for name in set(self._prefill.wanted()).intersection(self._queued.values()):
                self._prefill.send(name, [], 1).start_abort("it is only a receipt")

    def add(self, request_id: str, chunk: Chunk) -> None:
        self._queued.pop(chunk.number, None)
        if chunk.number not in self._sends:
            log.info("Request %r is the transfer %r.", request_id, chunk.transfer.name)
            self._sends[chunk.number] = _Send(
                request_id, chunk.transfer, self._offer(chunk.transfer)
            )
        send, block_ids = self._sends[chunk.number], self._tensors.block_ids(chunk.block_ids)
        send.out.extend(block_ids)
        for table, ids in block_ids.items():
            send.block_ids[table] += ids
        if not self._step:
            self._unwritten = {layer: set(names) for layer, names in self._tensors.names.items()}
        self._step.append((send, chunk))

    def on_written(self, name: str) -> None:
        layer = self._tensors.layer_of.get(name, -1)
        if name in self._whole_at_hook and (names := self._unwritten.get(layer)):
            names.discard(name)
            if not names:
                # States have no hook. Those of earlier layers are written by now, though.
                earlier = [one for one in self._unwritten if one < layer]
                self._give([*filter(self._tensors.has_only_states, earlier), layer])

    def end_step(self) -> None:
        self._give(list(self._unwritten))
        for send, chunk in self._step:
            send.given_tokens = chunk.end
            if chunk.end == send.transfer.tokens:
                send.is_closed = True
                send.out.start_finish(self._lease)
        self._step.clear()

    def restart(self, number: int) -> None:
        """This is the one call that waits, as the step is about to overwrite the blocks."""
        out = self._sends[number].out
        # A send that decode has left is kept, since a new offer would only wait out its lease.
        if not out.error or isinstance(out.error, Preempted):
            del self._sends[number]
        out.start_abort(_PREEMPTED, preempted=True)
        blocking(out.abort())

    def stop(self, request_id: str, stop: commands.Stop) -> None:
        self._queued.pop(stop.number, None)
        if stop.number not in self._sends and not stop.had_last_chunk:
            # One that never began is offered all the same, since decode may be waiting for it.
            self._sends[stop.number] = _Send(request_id, stop.transfer, self._offer(stop.transfer))
        if send := self._sends.get(stop.number):
            send.is_closed = True
            self._abort(send, outcomes.CANCELLED, "vLLM ended the request")

    def refuse(self, refusal: commands.Refuse) -> None:
        send = self._sends.get(refusal.number)
        if not send or send.out.asked:
            return
        why = "prefill and decode have different prompts"
        if refusal.name in self._prefill.wanted():
            metadata = {OTHER_PROMPT_MEDIA: send.transfer.media}
            self._prefill.send(refusal.name, [], 1, metadata=metadata).start_abort(why)
        self._abort(send, outcomes.PROMPT_MISMATCH, why)

    def poll(self) -> None:
        for number, send in list(self._sends.items()):
            if not send.out.finished or self._step:  # Drafts may still be adding to this step.
                continue
            if isinstance(send.out.error, Preempted) and not send.outcome:
                self._send_again(send)
            elif send.is_closed:
                del self._sends[number]
                self._report(number, send)

    def look_for_unmatched(self) -> None:
        """Finds the requests whose two servers made different prompts of one HTTP request."""
        unasked = [(number, send) for number, send in self._sends.items() if not send.out.asked]
        wanted, now = defaultdict(list), time.monotonic()
        for name in self._prefill.wanted() if unasked else ():
            wanted[id_of(name)].append(name)
        for number, send in unasked:
            if send.out.error:
                continue
            for name in wanted[id_of(send.transfer.name)]:
                if now > send.unmatched_since.setdefault(name, now) + _UNMATCHED_SECONDS:
                    del send.unmatched_since[name]
                    self._reports.append((send.request_id, commands.Unmatched(number, name)))

    def _offer(self, transfer: Transfer) -> Outgoing:
        metadata = {"adapter": transfer.adapter}
        return self._prefill.send(transfer.name, [], transfer.tokens, metadata=metadata)

    def _give(self, layers: list[int]) -> None:
        if not layers:
            return
        device = self._prefill.pool.device
        # One event serves all the requests and layers. Each call would otherwise record its own.
        event = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None
        for layer in layers:
            del self._unwritten[layer]
            for send, chunk in self._step:
                send.out.layer(layer, chunk.start, chunk.end, event)

    def _abort(self, send: _Send, outcome: str, why: str) -> None:
        if not send.out.error or isinstance(send.out.error, Preempted):
            send.outcome = outcome
        send.out.start_abort(why)

    def _send_again(self, send: _Send) -> None:
        """Offers a send again that another stage's late word of a preemption has ended."""
        send.out = self._offer(send.transfer)
        send.out.extend(send.block_ids)
        for layer in self._tensors.names:
            send.out.layer(layer, 0, send.given_tokens)
        if send.is_closed:
            send.out.start_finish(self._lease)

    def _report(self, number: int, send: _Send) -> None:
        error, stats, outcome = send.out.error, send.out.stats, outcomes.DONE
        if not error:
            self._meter.observe("prefill", stats)
        else:
            is_unclaimed = isinstance(error, Timeout) and not send.out.asked
            cause = outcomes.UNCLAIMED if is_unclaimed else outcomes.of_error(error)
            outcome = send.outcome or cause
            is_usual = outcome in (outcomes.CANCELLED, outcomes.ABORTED)
            level = logging.INFO if is_usual else logging.WARNING
            log.log(level, "Request %r was not delivered: %r", send.request_id, error)
        sent = commands.Sent(number, outcome, outcomes.lane_of(stats))
        self._reports.append((send.request_id, sent))
