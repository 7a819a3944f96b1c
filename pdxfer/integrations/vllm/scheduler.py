"""The connector's half in vLLM's scheduler. It decides, and the workers move the bytes."""

import itertools
import logging
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request, RequestStatus

from pdxfer.errors import InvalidArgument, PdxferError, Unsupported
from pdxfer.integrations.vllm import orders
from pdxfer.integrations.vllm.metrics import Stats
from pdxfer.integrations.vllm.orders import Greeting, Order, Orders, Ticket
from pdxfer.integrations.vllm.settings import Settings
from pdxfer.integrations.vllm.tickets import hand_over, name_transfer, prompt_of, read_ticket

log = logging.getLogger(__name__)

_CUT_SHORT = (RequestStatus.FINISHED_ABORTED, RequestStatus.FINISHED_ERROR)


@dataclass
class _State:
    request: Request
    # As prefill
    transfer: str | None = None
    sent_tokens: int = 0
    sent_blocks: int = 0
    # As decode
    ticket: Ticket | None = None
    wants_remote: bool = False
    follows: "_State | None" = None
    """Another sample of the same prompt, which takes the transfer."""
    # With the cache
    lookup: int | None = None
    hits: list[int] = field(default_factory=list)
    may_load: bool = True
    may_save: bool = True
    has_run: bool = False
    """Until then, vLLM's count of computed tokens includes those that are only promised."""
    fell_short: bool = False
    # With either
    local_tokens: int = 0
    filling: bool = False

    @property
    def has_bad_params(self) -> bool:
        """Its fill then fails, so that vLLM's policy decides what becomes of it."""
        return self.wants_remote and not self.ticket


class SchedulerHalf:
    def __init__(self, config: VllmConfig, settings: Settings) -> None:
        self._settings, self._roles = settings, config.kv_transfer_config
        self._block_size: int = config.cache_config.block_size
        self._states: dict[str, _State] = {}
        self._takers: dict[Ticket, _State] = {}
        self._orders: list[tuple[str, Order]] = []
        self._lookups = itertools.count()
        self._ranks, self._page_tokens = 0, 0
        self._addresses: list[str] = []
        self._free_blocks = -1

    @property
    def has_orders(self) -> bool:
        return bool(self._orders)

    def bind(self, manager: KVCacheManager) -> None:
        kinds = [type(one).__name__ for one in manager.coordinator.single_type_managers]
        if kinds != ["FullAttentionManager"]:
            raise Unsupported(
                f"vLLM keeps this model's cache with {', '.join(kinds)}, and PdxferConnector needs "
                "one FullAttentionManager. For a sliding window, try --disable-sliding-window."
            )
        self._manager, reset = manager, manager.reset_prefix_cache

        def reset_both() -> Any:
            self.invalidate()
            return reset()

        # vLLM tells a connector of a reset only if the caller asks for that as well. Whoever
        # forgot to, after a weight update, would be served KV of the old weights.
        manager.reset_prefix_cache = reset_both

    def meet(self, workers: Collection[Greeting]) -> None:
        self._ranks = len(workers)
        self._addresses = [worker.address for worker in workers if worker.address]
        self._page_tokens = max(worker.page_tokens or 0 for worker in workers)

    def admit(self, request: Request) -> None:
        state = self._states[request.request_id] = _State(request)
        params = request.kv_transfer_params
        try:
            if not isinstance(params, dict | None):
                request.kv_transfer_params = None  # vLLM's own scheduler would raise on it
                raise InvalidArgument(f"It is {params!r:.80}, and must be a JSON object.")
            if params and request.resumable:
                raise InvalidArgument("A prompt that is streamed in cannot be transferred.")
            if params and params.get("do_remote_prefill") and self._roles.is_kv_consumer:
                state.wants_remote = True
                self._expect(state, read_ticket(request, self._settings))
            elif params and params.get("do_remote_decode") and self._roles.is_kv_producer:
                state.transfer = name_transfer(request)
        except PdxferError as error:
            log.warning("Request %r has bad kv_transfer_params: %s", request.request_id, error)

    def count_external(self, request: Request, local_tokens: int) -> int | None:
        """The tokens that the workers will fill, or None while that is not known."""
        state = self._states[request.request_id]
        state.local_tokens, state.has_run = local_tokens, False
        if state.wants_remote:
            return max(int(request.num_prompt_tokens) - local_tokens, 0)
        if (taker := state.follows) and (taker.wants_remote or taker.filling):
            return None  # its blocks will soon be a local hit
        reusable, page = int(request.num_tokens) - 1, self._page_tokens
        if not page or not state.may_load or reusable - reusable % page <= local_tokens:
            return 0
        if state.lookup is None:
            state.lookup, state.hits = next(self._lookups), []
            self._order(state, orders.Lookup(state.lookup, prompt_of(request, reusable)))
        return max(min(state.hits) - local_tokens, 0) if len(state.hits) == self._ranks else None

    def on_blocks(self, request: Request, block_ids: list[int], external_tokens: int) -> None:
        state = self._states[request.request_id]
        if external_tokens:
            start, end = state.local_tokens, state.local_tokens + external_tokens
            cached = self._page_tokens and state.may_load and not state.has_bad_params
            prompt = prompt_of(request, end) if cached else None
            self._order(state, orders.Fill(block_ids, start, end, prompt))
            state.filling = True
        elif state.wants_remote:
            self._order(state, orders.Cancel())
        state.wants_remote, state.lookup = False, None

    def take_orders(self, step: SchedulerOutput) -> Orders:
        for request_id in step.preempted_req_ids or ():
            if (state := self._states.get(request_id)) and state.sent_tokens:
                self._stop(state, preempted=True)
        for request_id, scheduled in step.num_scheduled_tokens.items():
            state = self._states[request_id]
            state.has_run = True
            self._send_chunk(state, scheduled)
        taken, self._orders = self._orders, []
        return Orders(taken)

    def on_reports(self, output: KVConnectorOutput) -> None:
        if reports := output.kv_connector_worker_meta:
            for request_id, lookup, tokens in reports.hits:
                if (state := self._states.get(request_id)) and state.lookup == lookup:
                    state.hits.append(tokens)
            for request_id in reports.short:
                if state := self._states.get(request_id):
                    state.fell_short = True
        for request_id in output.finished_recving or ():
            if state := self._states.get(request_id):
                state.filling = False
                if state.fell_short:
                    # A miss, which no policy should make a failure. vLLM recomputes in this way.
                    self._manager.free(state.request)
                    state.request.num_computed_tokens = 0
                    state.fell_short = state.may_load = False

    def finish(self, request: Request, block_ids: list[int]) -> tuple[bool, dict[str, Any] | None]:
        """Whether vLLM must keep the blocks, and the parameters for the reply."""
        if not (state := self._states.pop(request.request_id, None)):
            return False, None
        if state.ticket:
            del self._takers[state.ticket]
        if state.sent_tokens and not request.num_computed_tokens:  # since the last step
            self._stop(state, preempted=True)
        was_filling, is_read, params = state.filling, state.sent_tokens > 0, None
        if state.wants_remote or was_filling:
            self._order(state, orders.Cancel())
            state.wants_remote = state.filling = False
        if state.transfer:
            if state.sent_tokens == request.num_prompt_tokens and request.status not in _CUT_SHORT:
                params = hand_over(state.transfer, self._addresses)
            else:
                self._stop(state, preempted=False)
        if was_filling:
            return False, None  # vLLM keeps the blocks anyway, until the fill is reported
        if is_read := self._save(state, block_ids) or is_read:
            self._order(state, orders.Release())
        return is_read, params

    def take_stats(self) -> Stats | None:
        if (free := self._manager.block_pool.get_num_free_blocks()) == self._free_blocks:
            return None
        self._free_blocks = free
        roles = {"prefill": self._roles.is_kv_producer, "decode": self._roles.is_kv_consumer}
        labels = [(role, "all") for role, is_played in roles.items() if is_played]
        return Stats({"changes": [("free_blocks", one, free) for one in labels]})

    def invalidate(self) -> None:
        if self._page_tokens:
            self._orders.append(("", orders.Invalidate()))
            for state in self._states.values():
                state.lookup = None
                state.may_save &= not state.request.num_computed_tokens

    def _order(self, state: _State, order: Order) -> None:
        self._orders.append((state.request.request_id, order))

    def _expect(self, state: _State, ticket: Ticket | None) -> None:
        if not ticket:
            state.wants_remote = False
            log.warning(
                "Request %r is computed here, as its prefill had another prompt.",
                state.request.request_id,
            )
        elif ticket in self._takers:
            state.wants_remote, state.follows = False, self._takers[ticket]
        else:
            state.ticket, self._takers[ticket] = ticket, state
            self._order(state, orders.Expect(ticket))

    def _send_chunk(self, state: _State, scheduled: int) -> None:
        request, start = state.request, state.sent_tokens
        tokens = request.num_prompt_tokens
        if state.transfer and (end := min(request.num_computed_tokens + scheduled, tokens)) > start:
            (block_ids,) = self._manager.get_block_ids(request.request_id)
            added = block_ids[state.sent_blocks : -(-end // self._block_size)]
            self._order(state, orders.Chunk(state.transfer, tokens, start, end, added))
            state.sent_tokens, state.sent_blocks = end, state.sent_blocks + len(added)

    def _stop(self, state: _State, preempted: bool) -> None:
        assert state.transfer
        self._order(state, orders.Stop(state.transfer, state.request.num_prompt_tokens, preempted))
        state.sent_tokens = state.sent_blocks = 0

    def _save(self, state: _State, block_ids: list[int]) -> bool:
        request = state.request
        # Tokens of a step that is still running, and drafts, count as computed too early.
        computed = request.num_computed_tokens - request.num_in_flight_tokens
        tokens = min(computed, request.num_tokens - bool(request.num_output_tokens))
        is_sound = state.has_run and state.may_save
        if is_due := is_sound and 0 < self._page_tokens <= tokens:
            self._order(state, orders.Save(prompt_of(request, tokens), block_ids))
        return is_due
