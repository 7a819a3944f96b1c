"""vLLM's real scheduler, output aggregator and connector loading, around a fake model.

The model is the only fake: its layers check at every step that all that they read is right. The
hooks are called in the order of vLLM's model runners, which `make vllm-check` runs for real.
"""

import copy
import json
import os
import pickle
import time
import zlib
from collections import Counter
from unittest import mock

import torch
from fake_layers import HEADS, IS_032, STATE_GROUPS, WIDTH, Attention, Mamba2
from vllm.config import (
    CacheConfig,
    DeviceConfig,
    KVEventsConfig,
    KVTransferConfig,
    ModelConfig,
    SchedulerConfig,
    VllmConfig,
)
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.model_executor.models import ModelRegistry
from vllm.platforms import current_platform
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

LAYERS, BLOCK = 3, 16
DENSE = ("full",) * LAYERS
PATIENCE = 60


class Outline(torch.nn.Module):
    """What vLLM looks for in a generative model. A real one would import all its kernels."""

    def __init__(self, vllm_config, prefix=""): ...
    def embed_input_ids(self, input_ids): ...
    def forward(self, input_ids, positions): ...
    def compute_logits(self, hidden_states): ...


def write_model(folder, **options):
    ModelRegistry.register_model("OutlineForCausalLM", Outline)
    config = {
        "architectures": ["OutlineForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 8,
        "num_key_value_heads": HEADS,
        "hidden_size": 8 * WIDTH // 2,
        "n_groups": STATE_GROUPS,
        "vocab_size": 1000,
        "max_position_embeddings": 512,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return ModelConfig(str(folder), skip_tokenizer_init=True, dtype="float32", **options)


def _prefixes(tokens):
    """A number for each prefix, small enough to be exact in float32."""
    numbers = [0]
    for token in tokens:
        numbers.append(zlib.crc32(str(token).encode(), numbers[-1]))
    return torch.tensor(numbers[1:]) % 100_003


def _next_token(tokens):
    return int(_prefixes(tokens)[-1]) % 1000


def _layers(kinds, rank, tp, block, conv_order):
    """The kind "shared" stands for a layer that reads the first one's cache."""
    return [
        Mamba2(number, rank, tp, block, conv_order)
        if kind == "state"
        else Attention(number, rank, tp, block, kind)
        for number, kind in enumerate(kinds)
    ]


def _cache_config(blocks, kinds, layers):
    """One group for a dense model. Otherwise one for each layer, all over the same memory."""
    names = [layer.name for layer in layers]
    groups = [layer.group([layer.name]) for layer in layers]
    groups = [layers[0].group(names)] if _is_dense(kinds) else groups
    return kv.KVCacheConfig(blocks, [], groups, kv_cache_layout="LBHNC")


def _is_dense(kinds):
    return set(kinds) <= {"full", "shared"}


class Rank:
    def __init__(self, config, cache_config, rank, tp, pp, kinds, layers, kernel_block, module):
        config = copy.copy(config)
        parallel = config.parallel_config = copy.copy(config.parallel_config)
        parallel.tensor_parallel_size, parallel.pipeline_parallel_size = tp, pp
        parallel.rank, parallel.world_size = rank, tp * pp
        held = range(rank // tp * LAYERS // pp, (rank // tp + 1) * LAYERS // pp)
        self._layers = {at: layers[at] for at in held if kinds[at] != "shared"}
        self._group_of = {at: 0 if _is_dense(kinds) else at for at in held}
        self._memory = {}
        for at, layer in self._layers.items():
            memory = torch.full((cache_config.num_blocks, layer.page_bytes // 4), -1.0)
            layer.attach(self._memory.setdefault(at * _is_dense(kinds), memory), kernel_block)
        self.caches = {layers[at].name: self._layers.get(at, layers[0]).cache for at in held}
        self._micro_batches = max(parallel.ubatch_size, 1)
        self._modules = {
            layer.name: module(layer.heads)
            for layer in self._layers.values()
            if module and isinstance(layer, Attention)
        }
        config.compilation_config = copy.copy(config.compilation_config)
        config.compilation_config.static_forward_context = {
            name: parent.attn for name, parent in self._modules.items()
        }
        self.connector = KVConnectorFactory.create_connector(
            config, KVConnectorRole.WORKER, cache_config
        )
        self.connector.register_kv_caches(self.caches)

    def run(self, step, batch, after_layer):
        connector, orders = self.connector, pickle.loads(pickle.dumps(step.kv_connector_metadata))
        connector.handle_preemptions(orders)
        connector.bind_connector_metadata(orders)
        for memory in self._memory.values():
            memory[step.new_block_ids_to_zero or []] = 0
        for at, layer in self._layers.items() if batch else ():
            for part in range(self._micro_batches):
                for prefixes, ids, start in batch:
                    new = len(prefixes) - start
                    first, end = (start + new * n // self._micro_batches for n in (part, part + 1))
                    layer.run(prefixes[:end], torch.tensor(ids[self._group_of[at]]), first)
                if isinstance(layer, Attention):  # State layers call no hook.
                    connector.save_kv_layer(layer.name, layer.cache, None)
                after_layer(at)
        connector.start_load_kv(None)
        connector.wait_for_save()
        results = connector.get_transfer_results(step.finished_req_ids)
        output = KVConnectorOutput(
            finished_sending=results.finished_sending,
            finished_recving=results.finished_recving,
            failed_recving=results.failed_recving,
            kv_connector_stats=connector.get_kv_connector_stats(),
            kv_connector_worker_meta=connector.build_connector_worker_meta(),
        )
        connector.clear_connector_metadata()
        return pickle.loads(pickle.dumps(output))


def _transfer_config(role, policy, extra, beside):
    connector = {
        "kv_connector": "PdxferConnector",
        "kv_connector_module_path": "pdxfer.integrations.vllm",
        "kv_connector_extra_config": extra,
    }
    if beside is not None:
        children = [child | {"kv_role": role} for child in (*beside, connector)]
        connector = {
            "kv_connector": "MultiConnector",
            "kv_connector_extra_config": {"connectors": children},
        }
    return KVTransferConfig(**connector, kv_role=role, kv_load_failure_policy=policy)


class Engine:
    # The platform's check insists on kernels, of which the rig runs none.
    @mock.patch.object(type(current_platform), "check_and_update_config", mock.Mock())
    def __init__(
        self,
        model,
        role,
        *,
        tp=1,
        pp=1,
        blocks=64,
        chunk=256,
        policy="fail",
        kinds=DENSE,
        block=BLOCK,
        kernel_block=None,
        conv_order="SD",
        scheduling="fcfs",
        publishes=False,
        overlap=False,
        micro_batches=0,
        module=None,
        beside=None,
        **extra,
    ):
        """`module` makes a rank's attention module from its heads. `beside` lists the connectors
        that come before pdxfer's in a MultiConnector."""
        config = VllmConfig(
            model_config=model,
            device_config=DeviceConfig("cpu"),
            cache_config=CacheConfig(block_size=block, enable_prefix_caching=True),
            scheduler_config=SchedulerConfig(
                max_num_seqs=16,
                max_num_batched_tokens=chunk,
                max_model_len=512,
                enable_chunked_prefill=True,
                is_encoder_decoder=False,
                async_scheduling=overlap,
                policy=scheduling,
                scheduler_reserve_full_isl=False,  # so that prompts can be preempted
            ),
            kv_transfer_config=_transfer_config(role, policy, extra, beside),
        )
        config.parallel_config.ubatch_size = micro_batches
        config.cache_config.num_gpu_blocks = blocks
        if "state" in kinds:
            config.cache_config.mamba_cache_mode = "align"
            config.cache_config.mamba_block_size = block
        if publishes:
            config.kv_events_config = KVEventsConfig(enable_kv_cache_events=True, publisher="null")
        layers = [_layers(kinds, at % tp, tp, block, conv_order) for at in range(tp * pp)]
        cache_config = _cache_config(blocks, kinds, layers[0])
        kind = AsyncScheduler if overlap else Scheduler
        self._depth, self._running = int(overlap), []
        counting = {"log_stats" if IS_032 else "collect_stats": True}
        grammars = StructuredOutputManager(config)
        self.scheduler = kind(config, cache_config, grammars, block, **counting)
        self.events, self._hasher = [], get_request_block_hasher(block, sha256)
        self.scheduler.kv_event_publisher.publish = lambda batch: self.events.extend(batch.events)
        with mock.patch.dict(os.environ, VLLM_SSM_CONV_STATE_LAYOUT=conv_order):
            self.ranks = [
                Rank(config, cache_config, at, tp, pp, kinds, own, kernel_block or block, module)
                for at, own in enumerate(layers)
            ]
        greetings = [rank.connector.get_handshake_metadata() for rank in self.ranks]
        self.addresses = [getattr(greeting, "address", None) for greeting in greetings]
        self.scheduler.connector.set_xfer_handshake_metadata_pp_aware(
            {divmod(at, tp): greeting for at, greeting in enumerate(greetings)}
        )
        init_none_hash(sha256)
        self._aggregator = KVOutputAggregator(tp * pp)
        self.requests, self.replies, self.computed = {}, {}, Counter()
        self.stats, self.metrics, self.hit_sources = [], Counter(), Counter()
        self.after_layer = lambda layer: None

    def add(self, name, tokens, params=None, max_tokens=1, **fields):
        sampling = SamplingParams(max_tokens=max_tokens, extra_args={"kv_transfer_params": params})
        request = Request(name, tokens, sampling, None, block_hasher=self._hasher, **fields)
        self.requests[name] = request
        self.scheduler.add_request(self.requests[name])
        return self.requests[name]

    def abort(self, name):
        self.scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)

    @property
    def held_blocks(self):
        pool = self.scheduler.kv_cache_manager.block_pool
        return pool.num_gpu_blocks - 1 - pool.get_num_free_blocks()

    @property
    def is_idle(self):
        return not self.scheduler.has_requests() and not self._running

    def step(self):
        """With `overlap`, a step is scheduled before the last one's output is in, as on a GPU."""
        step, batch, sampled = self.scheduler.schedule(), [], []
        for name, count in step.num_scheduled_tokens.items():
            request = self.requests[name]
            end = request.num_computed_tokens
            ids = self.scheduler.kv_cache_manager.get_block_ids(name)
            tokens = request.all_token_ids[:end]
            prefixes = _prefixes(tokens if len(tokens) == end else [*tokens, _next_token(tokens)])
            batch.append((prefixes, ids, end - count))
            sampled.append([int(prefixes[-1]) % 1000] if end >= request.num_tokens else [])
            self.computed[name] += count
        names = list(step.num_scheduled_tokens)
        outputs = [
            ModelRunnerOutput(
                req_ids=names,
                sampled_token_ids=sampled,
                kv_connector_output=rank.run(step, batch, self.after_layer),
                **_row_numbers(names),
            )
            for rank in self.ranks
        ]
        self._running.append((step, self._aggregator.aggregate(outputs)))
        while len(self._running) > (self._depth if names else 0):
            self._take_output(*self._running.pop(0))

    def _take_output(self, step, output):
        for replies in self.scheduler.update_from_output(step, output).values():
            if (stats := replies.scheduler_stats) and (sent := stats.kv_connector_stats):
                self.stats.append(sent)
                totals = type(self.scheduler.connector).build_kv_connector_stats(sent).reduce()
                self.metrics.update(totals.get("PdxferConnector", totals))
            if stats and (hits := stats.connector_prefix_cache_stats):
                self.hit_sources.update(hits.hits_by_source)
            for reply in replies.outputs:
                if reply.finish_reason is not None:
                    self.replies[reply.request_id] = reply.kv_transfer_params

    def close(self):
        self.scheduler.connector.shutdown()
        for rank in self.ranks:
            rank.connector.shutdown()


def _row_numbers(names):
    if "req_id_to_index" not in ModelRunnerOutput.__dataclass_fields__:
        return {}
    return {"req_id_to_index": {name: at for at, name in enumerate(names)}}  # 0.32


def run(*engines, until=None):
    """Steps those that have work, as vLLM does, by default until none has."""
    deadline = time.monotonic() + PATIENCE
    while not (until() if until else all(engine.is_idle for engine in engines)):
        assert time.monotonic() < deadline, "the engines hang"
        for engine in engines:
            if not engine.is_idle:
                engine.step()
        time.sleep(0.001)
