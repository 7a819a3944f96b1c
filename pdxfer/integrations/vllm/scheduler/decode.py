"""Follows the requests whose prompts come from a prefill.

A request takes blocks only while prefill is computing its prompt, or has finished it. If it took
them earlier, both servers could fill their pools with requests that wait for each other.
"""

import enum
import logging
from dataclasses import dataclass, field

from vllm.v1.request import Request

from pdxfer.errors import InvalidArgument
from pdxfer.integrations.vllm import commands, outcomes, params
from pdxfer.integrations.vllm.commands import Offered, Prompt, Received, RemoteKV
from pdxfer.integrations.vllm.internals import compute_instead, fail_request
from pdxfer.integrations.vllm.scheduler.context import Context
from pdxfer.transport.control.addresses import Address

log = logging.getLogger(__name__)


class Stage(enum.Enum):
    ASKING = enum.auto()
    """The workers wait for prefill to begin."""
    READY = enum.auto()
    """It waits for blocks."""
    FILLING = enum.auto()
    """The workers are writing its blocks."""
    FAILING = enum.auto()
    """Its transfer has failed. It waits for blocks, as vLLM fails only a load that has some."""
    FOLLOWING = enum.auto()
    """Another sample of the prompt takes the transfer, and this one will hit its blocks."""
    OVER = enum.auto()
    """The transfer has ended, and vLLM treats the request as any other."""


@dataclass
class _Receive:
    request: Request
    stage: Stage = Stage.OVER
    remote: RemoteKV | None = None
    offered: set[int] = field(default_factory=set)
    """The ranks to which prefill has offered it."""
    ends: list[Received] = field(default_factory=list)
    """The reports of the ranks that have ended their fill."""
    outcome: str | None = None
    """Set when the request is counted."""
    local_tokens: int = 0


class DecodeRequests:
    """Takes each such request through the stages above, and counts its outcome once."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._receives: dict[str, _Receive] = {}
        # The request that each transfer goes to, while it is under way.
        self._takers: dict[RemoteKV, _Receive] = {}

    def admit(self, request: Request) -> None:
        context, given = self._context, request.kv_transfer_params
        receive = self._receives[request.request_id] = _Receive(request)
        outcome = outcomes.BAD_PARAMETERS
        try:
            if request.resumable:
                raise InvalidArgument("A prompt that is streamed in cannot be transferred.")
            remote = params.read_remote(request, context.tokens_to_move(request))
            outcome = outcomes.NOT_ALLOWED
            for source in remote.sources:
                context.settings.check_allowed(Address.parse(source))
        except InvalidArgument as error:
            return self._fail(receive, Received(outcome, why=f"Bad kv_transfer_params: {error}"))
        if params.had_another_prompt(given, remote.transfer):
            end = outcomes.of_another_prompt(remote.transfer, given.get("remote_media"))
            # The reply names only one prompt of a list, so prefill may have this one too, and is
            # asked. A prefill of pdxfer 0.1.0, whose reply has no count of media, would not answer.
            if end.outcome == outcomes.MEDIA_MISSING or "remote_media" not in given:
                return self._fail(receive, end)
        receive.remote = remote
        if remote in self._takers:
            receive.stage = Stage.FOLLOWING
        else:
            self._takers[remote] = receive
            receive.stage = Stage.READY if remote.is_computed else Stage.ASKING
            context.command(request, commands.Ask(remote))

    def is_remote(self, request: Request) -> bool:
        """Whether its tokens are for this class to count, and not for the cache."""
        receive = self._receives.get(request.request_id)
        if receive and receive.stage is Stage.FOLLOWING and receive.remote not in self._takers:
            receive.stage = Stage.OVER
        return bool(receive and receive.stage is not Stage.OVER)

    def count_external(self, request: Request, local_tokens: int) -> int | None:
        """The tokens that the workers will fill, or None while the request must wait."""
        receive = self._receives[request.request_id]
        receive.local_tokens = local_tokens
        if receive.stage is Stage.FAILING:
            return int(request.num_prompt_tokens) - local_tokens
        assert receive.remote
        tokens = max(receive.remote.transfer.tokens - local_tokens, 0)
        return tokens if receive.stage is Stage.READY or not tokens else None

    def on_blocks(self, request: Request, external_tokens: int, cached: Prompt | None) -> None:
        """`cached` is the prompt to try the cache with first."""
        context, receive = self._context, self._receives[request.request_id]
        if not external_tokens:
            return self._end(receive, outcomes.SKIPPED)
        start, end = receive.local_tokens, receive.local_tokens + external_tokens
        if receive.stage is Stage.FAILING:
            fill = commands.Fill({}, start, end, prompt=None)
        else:
            fill = commands.Fill(context.block_ids(request, end), start, end, cached)
        context.command(request, fill)
        receive.stage = Stage.FILLING

    def on_computing(self, request_id: str) -> None:
        """Called in each step that computes a request. The first shows how much is left of it."""
        if receive := self._receives.pop(request_id, None):
            request = receive.request
            if receive.outcome not in (None, outcomes.DONE, outcomes.SKIPPED):
                tokens = request.num_prompt_tokens - request.num_computed_tokens
                self._context.counts["recomputed_tokens", (str(receive.outcome),)] += tokens

    def on_offered(self, request_id: str, offered: Offered) -> None:
        receive = self._receives.get(request_id)
        if not receive or receive.stage not in (Stage.ASKING, Stage.READY):
            return
        if not offered.is_offered:
            receive.offered.discard(offered.rank)
            receive.stage = Stage.ASKING
        else:
            receive.offered.add(offered.rank)
            if len(receive.offered) == self._context.ranks:
                receive.stage = Stage.READY

    def on_received(self, request_id: str, end: Received) -> None:
        if not (receive := self._receives.get(request_id)):
            return
        if receive.stage is Stage.FILLING:
            receive.ends.append(end)
            if end.outcome != outcomes.DONE:  # The other ranks need wait no longer.
                self._context.command(receive.request, commands.Cancel())
        elif receive.stage in (Stage.ASKING, Stage.READY):
            self._fail(receive, end)

    def on_filled(self, request_id: str) -> None:
        """Every rank has stopped writing. vLLM applies its policy if any of them has failed."""
        receive = self._receives.get(request_id)
        if not receive or receive.stage is not Stage.FILLING:
            return
        end, request = outcomes.root_cause(receive.ends), receive.request
        self._end(receive, end.outcome, end.lane)
        if request.is_finished():
            del self._receives[request_id]
        elif end.outcome != outcomes.DONE:
            compute_instead(request, self._context.manager)

    def finish(self, request: Request) -> None:
        if not (receive := self._receives.get(request.request_id)):
            return None
        if receive.stage is Stage.FILLING:
            # It is counted when the workers have stopped. Under the policy `fail`, vLLM ends a
            # request before it passes on the reports that say why.
            return self._context.command(request, commands.Cancel())
        if receive.stage in (Stage.ASKING, Stage.READY):
            self._end(receive, outcomes.CANCELLED)
        del self._receives[request.request_id]

    def _fail(self, receive: _Receive, end: Received) -> None:
        """Ends the transfer of a request that has no blocks."""
        self._end(receive, end.outcome)
        request, transfers = receive.request, self._context.config.kv_transfer_config
        if end.outcome == outcomes.MEDIA_MISSING:
            for other in self._receives.values():
                if other.stage is Stage.FOLLOWING and other.remote == receive.remote:
                    fail_request(other.request, end.why)
            return fail_request(request, end.why)
        log.warning("Request %r got no KV (%s). %s", request.request_id, end.outcome, end.why)
        must_fail = transfers.kv_load_failure_policy == "fail"
        if must_fail and end.outcome not in outcomes.ALWAYS_COMPUTED_HERE:
            receive.stage = Stage.FAILING

    def _end(self, receive: _Receive, outcome: str, lane: str = "none") -> None:
        if receive.stage is Stage.FOLLOWING:  # Its transfer is counted with the one that takes it.
            receive.stage = Stage.OVER
            return
        if receive.stage in (Stage.ASKING, Stage.READY):
            self._context.command(receive.request, commands.Cancel())
        if receive.remote and self._takers.get(receive.remote) is receive:
            del self._takers[receive.remote]
        receive.stage = Stage.OVER
        if receive.outcome is None:
            receive.outcome = outcome
            self._context.count("decode", outcome, lane)
