"""Passes each of vLLM's hooks to the half of the connector that it is for."""

import logging
from collections.abc import Mapping
from typing import Any

import torch
import vllm
from vllm.config import KVTransferConfig, VllmConfig
from vllm.distributed.kv_events import KVCacheEvent
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from pdxfer.checks import flag
from pdxfer.integrations.vllm.commands import Commands, Handshake, Reports
from pdxfer.integrations.vllm.metrics import PromMetrics, Stats
from pdxfer.integrations.vllm.scheduler.half import SchedulerHalf
from pdxfer.integrations.vllm.settings import Settings
from pdxfer.integrations.vllm.worker.half import WorkerHalf

log = logging.getLogger(__name__)

_VERSIONS_TRIED = ("0.32", "0.35")


class PdxferConnector(KVConnectorBase_V1, SupportsHMA):
    """Moves KV from prefill to decode, and to and from a tiered cache. vLLM calls every method."""

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        _log_with_vllm()
        self._settings = Settings(vllm_config.kv_transfer_config)
        if role is KVConnectorRole.SCHEDULER:
            self._scheduler = SchedulerHalf(vllm_config, kv_cache_config, self._settings)
            if ".".join(vllm.__version__.split(".")[:2]) not in _VERSIONS_TRIED:
                tried = " and ".join(_VERSIONS_TRIED)
                log.warning("This is vLLM %s, and pdxfer was tried on %s.", vllm.__version__, tried)
        # vLLM runs the model before it has a cache, to measure how much memory is left for one.
        self._worker: WorkerHalf | None = None

    # What the connector needs of vLLM

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: VllmConfig) -> str | None:
        """Head-major blocks stay long runs when they are split among ranks."""
        return None if vllm_config.model_config.use_mla else "LBHNC"

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: KVTransferConfig) -> Any:
        """Only a peer on this host needs legacy IPC, which costs vLLM its extensible KV cache."""
        from vllm.config.kv_transfer import KVCacheAccess  # 0.32 lacks it, and never calls this.

        given = kv_transfer_config.kv_connector_extra_config
        if not flag("transfers", given.get("transfers", True)):
            return KVCacheAccess.IN_PROCESS
        if str(given.get("transport")).lower() in ("tcp", "rdma"):
            return KVCacheAccess.REGISTERS
        return KVCacheAccess.REGISTERS | KVCacheAccess.LEGACY_IPC

    @classmethod
    def supports_sleep_mode(cls, kv_transfer_config: object) -> bool:
        return False  # Peers keep the keys of the cache's memory.

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(
        cls,
        vllm_config: VllmConfig,
        metric_types: dict[type, Any],
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[Any]],
    ) -> PromMetrics:
        return PromMetrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    # In the scheduler

    def bind_kv_cache_manager(self, kv_cache_manager: KVCacheManager) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        self._scheduler.bind(kv_cache_manager)

    def set_xfer_handshake_metadata_pp_aware(self, metadata: Mapping[Any, object]) -> None:
        # vLLM 0.32's MultiConnector gives every child the handshakes of the first that has any.
        self._scheduler.set_workers(one for one in metadata.values() if isinstance(one, Handshake))

    def on_new_request(self, request: Request) -> None:
        self._scheduler.admit(request)

    def may_load_async(self, request: Request) -> bool:
        return self._scheduler.may_fill(request)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.count_external(request, num_computed_tokens)
        return tokens, bool(tokens)

    def get_loaded_kv_cache_group_ids(self, request: Request) -> tuple[int, ...]:
        """vLLM skips zeroing these groups' new blocks, and none may be skipped.

        A fill leaves the rest of its last block alone, where an old state's bytes can read as NaN.
        It does not race with the zeroing, because it starts after it.
        """
        return ()

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        self._scheduler.on_blocks(request, num_external_tokens)

    def get_external_cache_hit_sources(
        self, request: Request, num_external_tokens: int
    ) -> dict[CacheHitSource, int]:
        if not num_external_tokens:
            return {}
        return self._scheduler.hit_sources(request, num_external_tokens)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Commands:
        return self._scheduler.take_commands(scheduler_output)

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        self._scheduler.on_output(connector_output)

    def request_finished_all_groups(
        self, request: Request, block_ids: object
    ) -> tuple[bool, dict[str, Any] | None]:
        """vLLM need not keep the blocks, since each send and save holds those that it reads."""
        return False, self._scheduler.finish(request)

    request_finished = request_finished_all_groups

    def has_pending_push_work(self) -> bool:
        return self._scheduler.needs_steps

    def take_events(self) -> list[KVCacheEvent]:
        return self._scheduler.take_events()

    def reset_cache(self) -> bool:
        return self._scheduler.reset()

    # In a worker

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self.shutdown()
        config, cache_config = self._vllm_config, self._kv_cache_config
        self._worker = WorkerHalf(config, cache_config, kv_caches, self._settings)

    def get_handshake_metadata(self) -> Handshake | None:
        return self._worker.handshake if self._worker else None

    def handle_preemptions(self, kv_connector_metadata: Commands) -> None:
        """The first hook of every step."""
        if self._worker:
            self._worker.before_forward(kv_connector_metadata)

    def start_load_kv(self, forward_context: object, **kwargs: Any) -> None:
        if self._worker:
            self._worker.start_fills(self._get_connector_metadata())

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request joins a batch only when all its layers are there, so no batch waits."""

    def save_kv_layer(
        self, layer_name: str, kv_layer: object, attn_metadata: object, **kwargs: Any
    ) -> None:
        if self._worker and self._worker.departures:
            self._worker.departures.on_written(layer_name)

    def wait_for_save(self) -> None:
        """Also sends the layers whose hooks a full CUDA graph skipped, so graphs may stay on."""
        if self._worker:
            self._worker.after_forward()

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        return self._worker.poll() if self._worker else KVConnectorTransferResults()

    def build_connector_worker_meta(self) -> Reports | None:
        return self._worker.take_reports() if self._worker else None

    # In both

    def get_kv_connector_stats(self) -> Stats | None:
        if self.role is KVConnectorRole.SCHEDULER:
            return self._scheduler.take_stats()
        return self._worker.meter.take() if self._worker else None

    def shutdown(self) -> None:
        if self.role is KVConnectorRole.SCHEDULER:
            self._scheduler.close()
        worker, self._worker = self._worker, None
        if worker:
            worker.close()


def _log_with_vllm() -> None:
    """vLLM configures only its own logger. pdxfer's keeps its level, and borrows the handlers."""
    ours = logging.getLogger("pdxfer")
    if not ours.hasHandlers():
        theirs = logging.getLogger("vllm")
        ours.handlers = list(theirs.handlers)
        if theirs.isEnabledFor(logging.DEBUG):
            ours.setLevel(logging.DEBUG)
