"""The connector's half in each of vLLM's workers: one rank's roles and cache."""

import contextlib
import logging
from collections.abc import Mapping
from concurrent.futures import Future

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.utils.network_utils import get_ip
from vllm.v1.kv_cache_interface import KVCacheConfig

from pdxfer.cache.tiered import TieredCache
from pdxfer.decode.api import Decode
from pdxfer.errors import PdxferError
from pdxfer.integrations.vllm import orders
from pdxfer.integrations.vllm.arrival import Arrival, Outcome, Remote
from pdxfer.integrations.vllm.departures import Departures
from pdxfer.integrations.vllm.metrics import Meter
from pdxfer.integrations.vllm.orders import Greeting, Order, Orders, Prompt, Reports, Ticket
from pdxfer.integrations.vllm.settings import Settings
from pdxfer.integrations.vllm.tasks import Tasks
from pdxfer.integrations.vllm.tensors import Tensors
from pdxfer.prefill.api import Prefill
from pdxfer.transport.control.addresses import Address
from pdxfer.waiting import Pending

log = logging.getLogger(__name__)


class WorkerHalf:
    """For the model's thread, whose current stream the cache's copies are ordered after."""

    def __init__(
        self,
        config: VllmConfig,
        cache_config: KVCacheConfig,
        caches: Mapping[str, torch.Tensor],
        settings: Settings,
    ) -> None:
        self._settings = settings
        self._tensors = Tensors(config, cache_config, caches, settings.model)
        pool, parallel = self._tensors.pool, config.parallel_config
        rank = pool.shard.pp_rank * pool.shard.tp_size + pool.shard.tp_rank
        self.meter = Meter(rank)
        self.departures: Departures | None = None
        self._decode: Decode | None = None
        self._cache: TieredCache | None = None
        self._arrivals: dict[str, tuple[Arrival, Future[Outcome]]] = {}
        self._filling: set[str] = set()
        self._kept: set[str] = set()
        self._lookups: dict[tuple[str, int], Future[int]] = {}
        self._short: list[str] = []
        address = None
        with contextlib.ExitStack() as held:
            self._tasks = Tasks()
            held.callback(self._tasks.close)
            if config.kv_transfer_config.is_kv_producer:
                offset = parallel.data_parallel_index * parallel.world_size + rank
                host, port = settings.listen.host, settings.listen.port
                listen = str(Address(host, port and port + offset))
                prefill = self.meter.watch(
                    held.enter_context(Prefill(pool, listen, **settings.role))
                )
                self.departures = Departures(
                    prefill, self._tensors, settings.lease, self._tasks, self.meter
                )
                address = _advertised(prefill)
            if config.kv_transfer_config.is_kv_consumer:
                decode = held.enter_context(Decode(pool, None, **settings.role))
                self._decode = self.meter.watch(decode)
            if settings.cache is not None:
                options = {**settings.cache, "weights": _weights(config, settings.cache)}
                self._cache = self.meter.watch(held.enter_context(TieredCache(pool, **options)))
            self._held = held.pop_all()
        self.greeting = Greeting(address, self._cache.page_tokens if self._cache else None)

    def before_forward(self, step: Orders) -> None:
        for request_id, order in step.orders:
            self._obey(request_id, order)

    def start_fills(self, step: Orders) -> None:
        """Later than the other orders, so that vLLM's own writes to new blocks come first."""
        for request_id, order in step.orders:
            if isinstance(order, orders.Fill):
                self._fill(request_id, order)

    def take_results(self) -> KVConnectorTransferResults:
        results = KVConnectorTransferResults(finished_sending=self._kept - self._tasks.reading())
        self._kept -= results.finished_sending
        for request_id in [one for one in self._filling if self._arrivals[one][1].done()]:
            self._filling.remove(request_id)
            results.finished_recving.add(request_id)
            outcome = self._arrivals.pop(request_id)[1].result()
            if outcome is Outcome.FAILED:
                results.failed_recving.add(request_id)
            elif outcome is Outcome.SHORT:
                self._short.append(request_id)
        if results.finished_sending or results.finished_recving:
            self.meter.is_due = True
        return results

    def take_reports(self) -> Reports | None:
        answered = [asked for asked, hit in self._lookups.items() if hit.done()]
        hits = [(*asked, self._lookups.pop(asked).result()) for asked in answered]
        short, self._short = self._short, []
        return Reports(hits, short) if hits or short else None

    def close(self) -> None:
        self._held.close()

    def _obey(self, request_id: str, order: Order) -> None:
        match order:
            case orders.Chunk() if self.departures:
                self.departures.add(request_id, order)
            case orders.Stop() if self.departures:
                self.departures.stop(request_id, order)
            case orders.Release():
                self._kept.add(request_id)
                if self.departures:
                    self.departures.forget(request_id)
            case orders.Expect(ticket):
                self._begin_arrival(request_id, ticket)
            case orders.Cancel() if request_id in self._arrivals:
                self._arrivals[request_id][0].cancel()
                if request_id not in self._filling:
                    del self._arrivals[request_id]
            case orders.Lookup(number, prompt):
                self._lookups[request_id, number] = self._tasks.start(
                    self._find(request_id, prompt)
                )
            case orders.Save(prompt, block_ids) if self._cache:
                saving = self._cache.save(
                    *(prompt.token_ids, self._tensors.block_ids(block_ids)),
                    *(prompt.adapter, prompt.salt),
                    content=prompt.content,
                )
                self._tasks.start(_or_nothing(request_id, saving), reader=request_id)
            case orders.Invalidate():
                self._invalidate()

    def _begin_arrival(self, request_id: str, ticket: Ticket | None) -> None:
        remote = None
        if ticket and self._decode:
            log.info("Request %r is the transfer %r.", request_id, ticket.transfer)
            remote = Remote(self._decode, ticket, self._settings.lease, self.meter)
        arrival = Arrival(request_id)
        self._arrivals[request_id] = arrival, self._tasks.start(arrival.run(remote))

    def _fill(self, request_id: str, order: orders.Fill) -> None:
        if request_id not in self._arrivals:
            self._begin_arrival(request_id, None)
        order, load = order._replace(block_ids=self._tensors.block_ids(order.block_ids)), None
        if self._cache and (prompt := order.prompt):
            load = self._cache.start_load(
                *(prompt.token_ids, order.block_ids, prompt.adapter, prompt.salt),
                content=prompt.content,
                cached_tokens=order.start,
            )
        self._filling.add(request_id)
        device = self._tensors.pool.device
        after = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None
        self._arrivals[request_id][0].fill(order, load, after)

    async def _find(self, request_id: str, prompt: Prompt) -> int:
        """It fetches from storage, so that a damaged page is a miss before blocks are promised."""
        if not (cache := self._cache):
            return 0
        found = cache.prefetch(
            prompt.token_ids, prompt.adapter, prompt.salt, content=prompt.content
        )
        return await _or_nothing(request_id, found)

    def _invalidate(self) -> None:
        try:
            if self._cache:
                self._cache.invalidate().result()
        except PdxferError as error:
            self._cache = None
            log.error("The cache is off, as it could not be emptied: %r. Clear its storage.", error)


async def _or_nothing(request_id: str, tokens: Pending[int]) -> int:
    try:
        return await tokens
    except Exception as error:  # a cache that fails is a cache that misses
        log.warning("Request %r skips the cache: %r", request_id, error)
        return 0


def _advertised(prefill: Prefill) -> str:
    address = Address.parse(prefill.address)
    return str(Address(get_ip(), address.port) if address.host in ("0.0.0.0", "::") else address)


def _weights(config: VllmConfig, cache: Mapping[str, object]) -> str:
    """What changes a model's KV under one name and revision."""
    model = config.model_config
    rope = getattr(model.hf_text_config, "rope_parameters", None)
    return repr((cache.get("weights"), model.quantization, rope))
