"""vLLM's real scheduler, output aggregator and connector loading, around a fake model.

The model is the only fake: it writes each token's KV as a function of the tokens so far, and checks
at every step that all earlier KV of the request is right. The hooks are called in the order of
vLLM's model runners, which `make vllm-check` runs for real.
"""

import copy
import json
import pickle
import time
import zlib
from collections import Counter
from unittest import mock

import torch
from vllm.config import (
    CacheConfig,
    DeviceConfig,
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
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

LAYERS, HEADS, WIDTH, BLOCK = 3, 4, 64, 16
NAMES = [f"model.layers.{layer}.self_attn.attn" for layer in range(LAYERS)]
PATIENCE = 60


class Outline(torch.nn.Module):
    """What vLLM looks for in a generative model. A real one would import all its kernels."""

    def __init__(self, vllm_config, prefix=""): ...
    def embed_input_ids(self, input_ids): ...
    def forward(self, input_ids, positions): ...
    def compute_logits(self, hidden_states): ...


def write_model(folder):
    ModelRegistry.register_model("OutlineForCausalLM", Outline)
    config = {
        "architectures": ["OutlineForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 8,
        "num_key_value_heads": HEADS,
        "hidden_size": 8 * WIDTH // 2,
        "vocab_size": 1000,
        "max_position_embeddings": 512,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return ModelConfig(str(folder), skip_tokenizer_init=True, dtype="float32")


def _states(tokens):
    """A number for each prefix, small enough to be exact in float32."""
    states = [0]
    for token in tokens:
        states.append(zlib.crc32(str(token).encode(), states[-1]))
    return torch.tensor(states[1:]) % 100_003


def _next_token(tokens):
    return int(_states(tokens)[-1]) % 1000


def _cache_config(blocks, heads):
    shape = {"block_size": BLOCK, "num_kv_heads": heads, "head_size": WIDTH // 2}
    if hasattr(kv, "FullAttentionSpec"):  # 0.32
        group = kv.KVCacheGroupSpec(NAMES, kv.FullAttentionSpec(**shape, dtype=torch.float32))
    else:
        layer = FullAttentionManager.layer_config(kv.AttentionSpec(**shape, dtype=torch.float32))
        group = kv.KVCacheGroup.from_layers(dict.fromkeys(NAMES, layer))
    return kv.KVCacheConfig(blocks, [], [group], kv_cache_layout="LBHNC")


class Rank:
    def __init__(self, config, cache_config, rank, tp, pp, kernel_block):
        config = copy.copy(config)
        parallel = config.parallel_config = copy.copy(config.parallel_config)
        parallel.tensor_parallel_size, parallel.pipeline_parallel_size = tp, pp
        parallel.rank, parallel.world_size = rank, tp * pp
        first = rank % tp * HEADS // tp
        self.heads = torch.arange(first, first + max(HEADS // tp, 1))
        self.layers = range(rank // tp * LAYERS // pp, (rank // tp + 1) * LAYERS // pp)
        self._size = kernel_block
        shape = cache_config.num_blocks * BLOCK // self._size, len(self.heads), self._size, WIDTH
        self.caches = {NAMES[layer]: torch.full(shape, -1.0) for layer in self.layers}
        self.connector = KVConnectorFactory.create_connector(
            config, KVConnectorRole.WORKER, cache_config
        )
        self.connector.register_kv_caches(self.caches)

    def run(self, step, batch, after_layer):
        connector, orders = self.connector, pickle.loads(pickle.dumps(step.kv_connector_metadata))
        connector.handle_preemptions(orders)
        connector.bind_connector_metadata(orders)
        for layer in self.layers if batch else ():
            connector.wait_for_layer_load(NAMES[layer])
            for states, slots, start in batch:
                self._attend(layer, states, slots, start)
            connector.save_kv_layer(NAMES[layer], self.caches[NAMES[layer]], None)
            after_layer(layer)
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
        return output

    def _attend(self, layer, states, slots, start):
        cache, blocks, rows = self.caches[NAMES[layer]], slots // self._size, slots % self._size
        right = (states[:, None] * 64 + layer * 16 + self.heads)[..., None] + torch.arange(WIDTH)
        cache[blocks[start:], :, rows[start:]] = right[start:].float()
        assert torch.equal(cache[blocks, :, rows], right.float()), f"wrong KV in layer {layer}"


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
        kernel_block=BLOCK,
        overlap=False,
        **extra,
    ):
        config = VllmConfig(
            model_config=model,
            device_config=DeviceConfig("cpu"),
            cache_config=CacheConfig(block_size=BLOCK, enable_prefix_caching=True),
            scheduler_config=SchedulerConfig(
                max_num_seqs=16,
                max_num_batched_tokens=chunk,
                max_model_len=512,
                enable_chunked_prefill=True,
                is_encoder_decoder=False,
                async_scheduling=overlap,
                scheduler_reserve_full_isl=False,  # so that prompts can be preempted
            ),
            kv_transfer_config=KVTransferConfig(
                kv_connector="PdxferConnector",
                kv_connector_module_path="pdxfer.integrations.vllm",
                kv_role=role,
                kv_load_failure_policy=policy,
                kv_connector_extra_config=extra,
            ),
        )
        config.cache_config.num_gpu_blocks = blocks
        cache_config = _cache_config(blocks, max(HEADS // tp, 1))
        kind = AsyncScheduler if overlap else Scheduler
        self._depth, self._running = int(overlap), []
        self.scheduler = kind(config, cache_config, StructuredOutputManager(config), BLOCK)
        self.ranks = [Rank(config, cache_config, at, tp, pp, kernel_block) for at in range(tp * pp)]
        greetings = [rank.connector.get_handshake_metadata() for rank in self.ranks]
        self.addresses = [greeting.address for greeting in greetings]
        self.scheduler.connector.set_xfer_handshake_metadata_pp_aware(
            {divmod(at, tp): greeting for at, greeting in enumerate(greetings)}
        )
        init_none_hash(sha256)
        self._aggregator = KVOutputAggregator(tp * pp)
        self.requests, self.replies, self.computed = {}, {}, Counter()
        self.metrics = Counter()
        self.after_layer = lambda layer: None

    def add(self, name, tokens, params=None, max_tokens=1, **fields):
        sampling = SamplingParams(max_tokens=max_tokens, extra_args={"kv_transfer_params": params})
        hasher = get_request_block_hasher(BLOCK, sha256)
        self.requests[name] = Request(name, tokens, sampling, None, block_hasher=hasher, **fields)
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
            ids = torch.tensor(self.scheduler.kv_cache_manager.get_block_ids(name)[0])
            slots = (ids[:, None] * BLOCK + torch.arange(BLOCK)).flatten()[:end]
            tokens = request.all_token_ids[:end]
            states = _states(tokens if len(tokens) == end else [*tokens, _next_token(tokens)])
            batch.append((states, slots, end - count))
            sampled.append([int(states[-1]) % 1000] if end >= request.num_tokens else [])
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
        if stats := output.kv_connector_output.kv_connector_stats:
            self.metrics.update(stats.reduce())
        for replies in self.scheduler.update_from_output(step, output).values():
            for reply in replies.outputs:
                if reply.finish_reason is not None:
                    self.replies[reply.request_id] = reply.kv_transfer_params

    def close(self):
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
