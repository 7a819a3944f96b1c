"""Follows the requests that this server computes for a decode, and says what to send when.

From its last chunk on, a send holds its blocks itself. It then goes on whatever becomes of vLLM's
request, so no preemption can hand on blocks that are about to be reported as delivered.
"""

import logging
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request, RequestStatus

from pdxfer.errors import InvalidArgument
from pdxfer.integrations.vllm import commands, outcomes, params
from pdxfer.integrations.vllm.commands import Sent, Transfer, Unmatched
from pdxfer.integrations.vllm.internals import cut_prompt
from pdxfer.integrations.vllm.scheduler.context import Context

log = logging.getLogger(__name__)

_CUT_SHORT = (RequestStatus.FINISHED_ABORTED, RequestStatus.FINISHED_ERROR)


@dataclass
class _Send:
    request: Request
    number: int
    transfer: Transfer
    sent_tokens: int = 0
    sent_blocks: Counter[int] = field(default_factory=Counter)
    """How many ids the workers have, by group."""

    @property
    def had_last_chunk(self) -> bool:
        return self.sent_tokens == self.transfer.tokens


class PrefillRequests:
    """Turns each step that computes part of such a prompt into a Chunk for the workers."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._sends: dict[str, _Send] = {}
        # Requests that send nothing, and what their replies say of a transfer.
        self._replies: dict[str, dict[str, Any]] = {}
        # The reports of the ranks that have ended a send, by its number.
        self._ends: dict[int, list[Sent]] = {}

    def admit(self, request: Request) -> None:
        context = self._context
        if request.kv_transfer_params.get("probe"):  # A router asks only where the ranks listen.
            self._replies[request.request_id] = {}
            return None
        try:
            if request.resumable:
                raise InvalidArgument("A prompt that is streamed in cannot be transferred.")
            tokens, push = context.tokens_to_move(request), context.settings.push
            transfer = params.outgoing_transfer(request, tokens, push=push)
        except InvalidArgument as error:
            log.warning("Request %r has bad kv_transfer_params: %s", request.request_id, error)
            return context.count("prefill", outcomes.BAD_PARAMETERS)
        if params.is_later_sample(request):  # The first sample sends for all of them.
            self._replies[request.request_id] = params.reply_for(transfer)
        elif not tokens:
            self._replies[request.request_id] = params.reply_for(transfer)
            context.count("prefill", outcomes.SKIPPED)
        else:
            if tokens < request.num_prompt_tokens:
                cut_prompt(request, tokens)
            send = self._sends[request.request_id] = _Send(request, next(context.numbers), transfer)
            if push:
                context.command(request, commands.Queued(send.number, transfer.name))

    def on_step(self, step: SchedulerOutput) -> None:
        for request_id in step.preempted_req_ids or ():
            if send := self._sends.get(request_id):
                self._restart(send)
        for request_id, scheduled in step.num_scheduled_tokens.items():
            if send := self._sends.get(request_id):
                self._send_chunk(send, scheduled)

    def finish(self, request: Request) -> dict[str, Any] | None:
        """The parameters for the request's reply."""
        context, request_id = self._context, request.request_id
        if request_id in self._replies:
            return self._replies.pop(request_id) | self._address_fields()
        if not (send := self._sends.pop(request_id, None)):
            return None
        if send.had_last_chunk and request.status not in _CUT_SHORT:
            return params.reply_for(send.transfer) | self._address_fields()
        if not request.num_computed_tokens:  # It may have been preempted since the last step.
            self._restart(send)
        if not send.had_last_chunk:
            read = context.block_ids(request, send.sent_tokens) if send.sent_tokens else {}
            context.hold(send.number, read)
        context.command(request, commands.Stop(send.number, send.transfer, send.had_last_chunk))
        return None

    def on_sent(self, sent: Sent) -> None:
        ends = self._ends.setdefault(sent.number, [])
        ends.append(sent)
        if len(ends) == self._context.ranks:
            end = outcomes.root_cause(self._ends.pop(sent.number))
            self._context.release(sent.number)
            self._context.count("prefill", end.outcome, end.lane)

    def on_unmatched(self, request_id: str, unmatched: Unmatched) -> None:
        """Refuses the decode, unless it wants another prompt of a list that is still queued."""
        if all(send.transfer.name != unmatched.name for send in self._sends.values()):
            self._context.commands.append((request_id, commands.Refuse(*unmatched)))

    def _address_fields(self) -> dict[str, Any]:
        """The fields of a reply that say where this replica's ranks listen."""
        addresses = self._context.addresses
        fields: dict[str, Any] = {"remote_addresses": list(addresses)}
        if self._context.settings.push and addresses:
            fields |= params.push_identity(addresses)
        return fields

    def _restart(self, send: _Send) -> None:
        if send.sent_tokens and not send.had_last_chunk:
            self._context.command(send.request, commands.Restart(send.number))
            send.sent_tokens = 0
            send.sent_blocks.clear()

    def _send_chunk(self, send: _Send, scheduled: int) -> None:
        context, request = self._context, send.request
        start, tokens = send.sent_tokens, send.transfer.tokens
        if (end := min(request.num_computed_tokens + scheduled, tokens)) <= start:
            return
        block_ids, added = context.block_ids(request, end), {}
        for group in context.groups:
            # Each chunk overwrites a state, and may move it to another block.
            if end == tokens or not group.is_state:
                added[group.number] = block_ids[group.number][send.sent_blocks[group.number] :]
                send.sent_blocks[group.number] += len(added[group.number])
        context.command(request, commands.Chunk(send.number, send.transfer, start, end, added))
        send.sent_tokens = end
        if send.had_last_chunk:
            context.hold(send.number, block_ids)
