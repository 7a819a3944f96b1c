"""The connector's half in each of vLLM's workers: one rank's roles and cache."""

import contextlib
import logging
from collections.abc import Mapping
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.utils.network_utils import get_ip
from vllm.v1.kv_cache_interface import KVCacheConfig

from pdxfer.cache.tiered import TieredCache
from pdxfer.decode.api import Decode
from pdxfer.integrations.vllm import commands, outcomes
from pdxfer.integrations.vllm.commands import Command, Commands, Handshake, ReportList, Reports
from pdxfer.integrations.vllm.metrics import Meter
from pdxfer.integrations.vllm.settings import Settings
from pdxfer.integrations.vllm.tensors import Tensors
from pdxfer.integrations.vllm.worker.arrival import Arrival, Blocks, RemotePrompt
from pdxfer.integrations.vllm.worker.cache import CacheCalls, name_of_weights
from pdxfer.integrations.vllm.worker.departures import Departures
from pdxfer.integrations.vllm.worker.events import BlockEvents
from pdxfer.prefill.api import Prefill
from pdxfer.transport.control.addresses import Address

log = logging.getLogger(__name__)

# A fill with any other outcome is a failed load, to which vLLM's kv_load_failure_policy applies.
_NO_FAILED_LOAD = (outcomes.DONE, outcomes.CANCELLED, *outcomes.ALWAYS_COMPUTED_HERE)


class WorkerHalf:
    """Runs the scheduler's commands and collects the reports, all on the model's thread."""

    def __init__(
        self,
        config: VllmConfig,
        cache_config: KVCacheConfig,
        caches: Mapping[str, torch.Tensor],
        settings: Settings,
    ) -> None:
        self._config, self._settings = config, settings
        self._tensors = Tensors(config, cache_config, caches, settings)
        self._pool = pool = self._tensors.pool_for_transfers()
        self._rank = pool.shard.pp_rank * pool.shard.tp_size + pool.shard.tp_rank
        self.meter = Meter(self._rank)
        self.handshake = Handshake(self._rank, address=None, page_tokens=None)
        self.departures: Departures | None = None
        self._decode: Decode | None = None
        self._cache: CacheCalls | None = None
        self._arrivals: dict[str, Arrival] = {}
        self._reports: ReportList = []
        with contextlib.ExitStack() as opened:
            if settings.is_prefill:
                self._open_prefill(opened)
            if settings.is_decode:
                decode = opened.enter_context(Decode(pool, None, **settings.role))
                self._decode = self.meter.watch(decode)
            if settings.cache is not None:
                self._open_cache(settings.cache, opened)
            self._opened = opened.pop_all()

    def before_forward(self, step: Commands) -> None:
        for request_id, command in step.commands:
            self._run_command(request_id, command)

    def start_fills(self, step: Commands) -> None:
        """Fills start after the other commands, so that vLLM's writes to new blocks come first."""
        for request_id, command in step.commands:
            if isinstance(command, commands.Fill):
                self._fill(request_id, command)

    def after_forward(self) -> None:
        if self.departures:
            self.departures.end_step()
        if self._cache:
            self._cache.start_saves()

    def poll(self) -> KVConnectorTransferResults:
        """Moves every request on, and gives the fills that have ended."""
        results = KVConnectorTransferResults()
        for request_id, arrival in list(self._arrivals.items()):
            end = arrival.poll()
            if not arrival.blocks:
                # One that has failed stays until it is cancelled, as a Fill may be on its way.
                if news := arrival.take_news(self._rank):
                    self._reports.append((request_id, news))
            elif end:
                del self._arrivals[request_id]
                self._reports.append((request_id, end))
                results.finished_recving.add(request_id)
                if end.outcome not in _NO_FAILED_LOAD:
                    results.failed_recving.add(request_id)
                if end.why:
                    log.warning("Request %r got no KV (%s). %s", request_id, end.outcome, end.why)
        if self.departures:
            self.departures.poll()
            self.departures.give_receipts()
            if not self._rank:
                self.departures.look_for_unmatched()
        if self._cache:
            self._cache.poll()
        self.meter.is_due |= bool(self._reports)
        return results

    def take_reports(self) -> Reports | None:
        taken = self._reports.copy()
        self._reports.clear()
        return Reports(taken) if taken else None

    def close(self) -> None:
        self._opened.close()

    def _open_prefill(self, opened: contextlib.ExitStack) -> None:
        settings, parallel = self._settings, self._config.parallel_config
        offset = parallel.data_parallel_index * parallel.world_size + self._rank
        host, port = settings.listen.host, settings.listen.port
        listen = str(Address(host, port and port + offset))
        prefill = opened.enter_context(Prefill(self._pool, listen, **settings.role))
        self.departures = Departures(
            self.meter.watch(prefill), self._tensors, settings.lease, self.meter, self._reports
        )
        advertised = get_ip() if host in ("0.0.0.0", "::") else host
        self.handshake.address = str(Address(advertised, Address.parse(prefill.address).port))

    def _open_cache(self, given: Mapping[str, Any], opened: contextlib.ExitStack) -> None:
        # Every rank's cache gets the same calls, so the first one's events speak for all.
        publishes, pool = self._settings.events and not self._rank, self._tensors.pool_for_cache()
        options = {**given, "weights": name_of_weights(self._config, given), "events": publishes}
        cache = self.meter.watch(opened.enter_context(TieredCache(pool, **options)))
        full = {name for name in pool.spec.tables if pool.spec.table(name).kind == "full"}
        events = BlockEvents(cache.page_tokens, full) if publishes else None
        self._cache = CacheCalls(cache, self._tensors, events, self.meter, self._reports)
        self.handshake.page_tokens = cache.page_tokens

    def _run_command(self, request_id: str, command: Command) -> None:
        match command:
            case commands.Queued() if self.departures:
                self.departures.queue(command)
            case commands.Chunk() if self.departures:
                self.departures.add(request_id, command)
            case commands.Restart(number) if self.departures:
                self.departures.restart(number)
            case commands.Stop() if self.departures:
                self.departures.stop(request_id, command)
            case commands.Refuse() if self.departures:
                self.departures.refuse(command)
            case commands.Ask(kv) if self._decode:
                log.info("Request %r is the transfer %r.", request_id, kv.transfer.name)
                remote = RemotePrompt(self._decode, kv, self._settings, self.meter)
                self._arrivals[request_id] = arrival = Arrival(remote)
                arrival.poll()  # It asks now, so that the answer comes during the forward pass.
            case commands.Cancel() if request_id in self._arrivals:
                self._arrivals[request_id].cancel()
                if not self._arrivals[request_id].blocks:
                    del self._arrivals[request_id]
                    # No report follows, and this may be the last step of an idle engine.
                    self.meter.is_due = True
            case commands.Lookup() if self._cache:
                self._cache.look_up(request_id, command)
            case commands.Save() if self._cache:
                self._cache.add_save(request_id, command)
            case commands.Reset(name) if self._cache:
                self._cache.reset(name)
            case commands.AskForHandshakes():
                self._reports.append(("", self.handshake))

    def _fill(self, request_id: str, fill: commands.Fill) -> None:
        arrival = self._arrivals.setdefault(request_id, Arrival(remote=None))
        block_ids = self._tensors.block_ids(fill.block_ids) if fill.block_ids else {}
        load, device = None, self._pool.device
        if self._cache and fill.prompt and not arrival.has_ended:
            load = self._cache.load(request_id, fill.prompt, block_ids, fill.start)
        after = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None
        arrival.blocks = Blocks(block_ids, fill.start, fill.end, load, after)
