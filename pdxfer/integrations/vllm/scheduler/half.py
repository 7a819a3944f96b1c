"""The connector's half in vLLM's scheduler: hands each event to prefill, decode or the cache."""

import logging
import time
from collections.abc import Iterable
from typing import Any

from vllm.config import VllmConfig
from vllm.distributed.kv_events import KVCacheEvent
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from pdxfer.errors import InvalidArgument
from pdxfer.integrations._readings import Change
from pdxfer.integrations.vllm import commands, outcomes, params
from pdxfer.integrations.vllm.commands import Commands, Handshake, Report
from pdxfer.integrations.vllm.internals import watch_resets
from pdxfer.integrations.vllm.metrics import ALL_RANKS, Stats
from pdxfer.integrations.vllm.scheduler.bootstrap import Bootstrap
from pdxfer.integrations.vllm.scheduler.cache import CachedRequests
from pdxfer.integrations.vllm.scheduler.context import Context
from pdxfer.integrations.vllm.scheduler.decode import DecodeRequests
from pdxfer.integrations.vllm.scheduler.prefill import PrefillRequests
from pdxfer.integrations.vllm.settings import Settings
from pdxfer.transport.control.addresses import Address

log = logging.getLogger(__name__)

# A page's backup ends after its save, so each KV event keeps the engine stepping for this long.
_EVENT_SECONDS = 1.0


class SchedulerHalf:
    """A request that waits for a prefill belongs to decode's part, and any other to the cache's."""

    def __init__(self, config: VllmConfig, cache_config: KVCacheConfig, settings: Settings) -> None:
        publishes = config.kv_events_config and config.kv_events_config.enable_kv_cache_events
        if settings.events and not (publishes and config.cache_config.enable_prefix_caching):
            raise InvalidArgument(
                "The cache has events on, and vLLM publishes none. Leave prefix caching on, and "
                "set enable_kv_cache_events in --kv-events-config."
            )
        self._context = context = Context(config, cache_config, settings)
        self._prefill, self._decode = PrefillRequests(context), DecodeRequests(context)
        self._cache = CachedRequests(context)
        self._bootstrap: Bootstrap | None = None
        self._events: list[KVCacheEvent] = []
        self._events_due_by = 0.0
        self._free_blocks: int | None = None  # as last reported
        # Whether vLLM's own cache was reset, if that has been tried since the last step.
        self._was_reset: bool | None = None

    @property
    def needs_steps(self) -> bool:
        """Commands, reports and counts travel only with steps, which an idle engine stops."""
        context = self._context
        awaits_events = time.monotonic() < self._events_due_by
        return bool(context.commands or context.holds or context.counts or awaits_events)

    def bind(self, manager: KVCacheManager) -> None:
        self._context.manager = manager
        watch_resets(manager, self._on_reset)

    def set_workers(self, handshakes: Iterable[Handshake]) -> None:
        context, settings = self._context, self._context.settings
        context.set_workers(handshakes)
        if not context.ranks:
            context.commands.append(("", commands.AskForHandshakes()))
        is_first_replica = not context.config.parallel_config.data_parallel_index
        if settings.bootstrap_port and context.addresses and is_first_replica:
            self.close()
            listen = Address(settings.listen.host, settings.bootstrap_port)
            self._bootstrap = Bootstrap(listen, context.addresses)

    def admit(self, request: Request) -> None:
        settings, given = self._context.settings, request.kv_transfer_params
        self._cache.admit(request)
        if not isinstance(given, dict | None):
            request.kv_transfer_params = None  # vLLM's own scheduler would raise on it.
            why = f"It is {given!r:.80}, and must be a JSON object."
            log.warning("Request %r has bad kv_transfer_params: %s", request.request_id, why)
            role = "decode" if settings.is_decode else "prefill"
            self._context.count(role, outcomes.BAD_PARAMETERS)
        elif given and given.get("do_remote_prefill") and settings.is_decode:
            if not params.is_later_turn(request):
                self._decode.admit(request)
        elif given and given.get("do_remote_decode") and settings.is_prefill:
            self._prefill.admit(request)

    def may_fill(self, request: Request) -> bool:
        return self._decode.is_remote(request) or self._cache.may_load(request)

    def count_external(self, request: Request, local_tokens: int) -> int | None:
        """The tokens that the workers will fill, or None while that is not known."""
        if not self._context.ranks:
            return None
        part = self._decode if self._decode.is_remote(request) else self._cache
        return part.count_external(request, local_tokens)

    def on_blocks(self, request: Request, external_tokens: int) -> None:
        if not self._decode.is_remote(request):
            return self._cache.on_blocks(request, external_tokens)
        cached = self._cache.before_transfer(request, self._context.tokens_to_move(request))
        self._decode.on_blocks(request, external_tokens, cached)

    def hit_sources(self, request: Request, tokens: int) -> dict[CacheHitSource, int]:
        if self._decode.is_remote(request):
            return {CacheHitSource.P2P: tokens}
        stored = min(self._cache.storage_tokens(request), tokens)
        sources = {CacheHitSource.HOST: tokens - stored, CacheHitSource.DISK: stored}
        return {source: count for source, count in sources.items() if count}

    def take_commands(self, step: SchedulerOutput) -> Commands:
        self._was_reset = None
        self._prefill.on_step(step)
        self._cache.on_step(step)
        for request_id in step.num_scheduled_tokens:
            self._decode.on_computing(request_id)
        taken, self._context.commands = self._context.commands, []
        return Commands(taken)

    def on_output(self, output: KVConnectorOutput) -> None:
        reports = output.kv_connector_worker_meta.reports if output.kv_connector_worker_meta else []
        if handshakes := [report for _, report in reports if isinstance(report, Handshake)]:
            self.set_workers(handshakes)
        for request_id, report in reports:
            self._on_report(request_id, report)
        for request_id in output.finished_recving or ():
            self._decode.on_filled(request_id)
            self._cache.on_filled(request_id)

    def finish(self, request: Request) -> dict[str, Any] | None:
        """The parameters for the request's reply."""
        self._decode.finish(request)
        self._cache.finish(request)
        return self._prefill.finish(request)

    def take_events(self) -> list[KVCacheEvent]:
        taken, self._events = self._events, []
        return taken

    def take_stats(self) -> Stats | None:
        context = self._context
        changes: list[Change] = [
            (family, (*labels, ALL_RANKS), rise)
            for (family, labels), rise in context.counts.items()
        ]
        context.counts.clear()
        if (free := context.manager.block_pool.get_num_free_blocks()) != self._free_blocks:
            self._free_blocks = free
            roles = {"prefill": context.settings.is_prefill, "decode": context.settings.is_decode}
            played = [role for role, is_played in roles.items() if is_played]
            changes += [("free_blocks", (role, ALL_RANKS), free) for role in played]
        return Stats({"changes": changes}) if changes else None

    def reset(self) -> bool:
        """vLLM calls this after its own reset, if asked to, and even if it refused its own."""
        if self._was_reset is None:
            self._cache.reset()
        return self._was_reset is not False

    def close(self) -> None:
        bootstrap, self._bootstrap = self._bootstrap, None
        if bootstrap:
            bootstrap.close()

    def _on_reset(self, is_done: bool) -> None:
        self._was_reset = is_done
        if is_done:
            self._cache.reset()

    def _on_report(self, request_id: str, report: Report) -> None:
        match report:
            case commands.Sent():
                self._prefill.on_sent(report)
            case commands.Unmatched():
                self._prefill.on_unmatched(request_id, report)
            case commands.Offered():
                self._decode.on_offered(request_id, report)
            case commands.Received():
                self._decode.on_received(request_id, report)
                self._cache.on_received(request_id, report)
            case commands.Found():
                self._cache.on_found(request_id, report)
            case commands.Saved():
                self._cache.on_saved(report)
            case KVCacheEvent():
                self._events.append(report)
                self._events_due_by = time.monotonic() + _EVENT_SECONDS
