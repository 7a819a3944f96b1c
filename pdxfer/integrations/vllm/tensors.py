"""Wraps vLLM's cache tensors, `[blocks, heads, tokens, content]` each, as a KVPool."""

import re
from collections import defaultdict
from collections.abc import Mapping

import torch
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

from pdxfer.cache.layout.shard import Shard
from pdxfer.cache.layout.spec import OPAQUE, KVSpec, LayerSpec, TensorSpec
from pdxfer.cache.pool import KVPool
from pdxfer.errors import Unsupported

_LAYER_NUMBER = re.compile(r"(?:^|\.)(\d+)(?:\.|$)")


class Tensors:
    """The layout is opaque, since back ends reorder the bytes within a head's block as they like.

    `model` overrides the name that the two sides compare.
    """

    def __init__(
        self,
        config: VllmConfig,
        cache_config: KVCacheConfig,
        caches: Mapping[str, torch.Tensor],
        model: str | None,
    ) -> None:
        self._config, self._caches = config, caches
        self.layer_of = {name: _layer_number(name) for name in sorted(caches)}
        self.names: dict[int, list[str]] = defaultdict(list)
        """A layer's caches: attention, and perhaps an indexer or a draft model's."""
        for name, layer in self.layer_of.items():
            self.names[layer].append(name)
        self._block_size = self._check_shapes(cache_config.num_blocks)
        self._split: int = config.cache_config.block_size // self._block_size

        held = range(min(self.names), max(self.names) + 1)
        if len(held) != len(self.names):
            raise Unsupported(f"Only the layers {sorted(self.names)} have a KV cache, not all.")
        layers = config.model_config.get_total_num_hidden_layers()
        own = {layer: LayerSpec(self._describe(layer)) for layer in held}
        total = max(held.stop, layers)
        spec = KVSpec(
            model or config.model_config.model,
            layers,
            block_size=self._block_size,
            layout=self._layout(cache_config),
            revision=config.model_config.revision,
            draft_layers=total - layers,
            # Nothing reads the other stages' entries, which a spec must have all the same.
            layer_specs={layer: own.get(layer, own[held.start]) for layer in range(total)},
            tensor_scales={layer: self._scales(layer) for layer in held},
        )
        tensors = [
            {
                tensor.name: caches[name] if tensor.heads else caches[name][:, 0]
                for tensor, name in zip(own[layer].tensors, self.names[layer], strict=True)
            }
            for layer in held
        ]
        self.pool = KVPool.wrap(spec, tensors, _shard(config, held))

    def block_ids(self, ids: list[int]) -> list[int]:
        """A kernel may cut each of the scheduler's blocks into several."""
        return [block * self._split + part for block in ids for part in range(self._split)]

    def _check_shapes(self, blocks: int) -> int:
        size, first = self._config.cache_config.block_size, next(iter(self._caches.values()))
        for name, cache in self._caches.items():
            shape = tuple(cache.shape) if torch.is_tensor(cache) else ()
            if len(shape) != 4 or shape[0] * shape[2] != blocks * size or shape[2] != first.size(2):
                raise Unsupported(
                    f"The cache of {name} has the shape {shape}, which is not [blocks, heads, "
                    f"tokens, content] for {blocks} blocks of {size} tokens."
                )
        return first.size(2)

    def _has_model_heads(self, cache: torch.Tensor) -> bool:
        heads: int = self._config.model_config.get_num_kv_heads(self._config.parallel_config)
        return cache.size(1) == heads

    def _describe(self, layer: int) -> list[TensorSpec]:
        model, tensors = self._config.model_config, list[TensorSpec]()
        for name in self.names[layer]:
            cache = self._caches[name]
            if not self._has_model_heads(cache):
                heads = cache.size(1) * self._config.parallel_config.tensor_parallel_size
            else:
                heads = None if model.use_mla else model.get_total_num_kv_heads()
            tensors.append(TensorSpec(f"kv{len(tensors)}", cache.size(3), cache.dtype, heads))
        return tensors

    def _layout(self, cache_config: KVCacheConfig) -> str:
        """Names whatever decides the order of the bytes."""
        config = self._config
        modules = config.compilation_config.static_forward_context
        layers = [modules[name] for name in self._caches if name in modules]
        facts = {layer.get_attn_backend().get_name() for layer in layers}
        facts |= {layer.isa for layer in layers if getattr(layer, "isa", None)}  # on a CPU
        if not all(map(self._has_model_heads, self._caches.values())):
            # Its head axis is packed in a way that only an equal split is sure to keep.
            facts.add(f"tp{config.parallel_config.tensor_parallel_size}")
        order, dtype = cache_config.kv_cache_layout, config.cache_config.cache_dtype
        return f"{OPAQUE}vllm/{'+'.join(sorted(facts))}/{order}/{dtype}"

    def _scales(self, layer: int) -> dict[str, float]:
        modules = self._config.compilation_config.static_forward_context
        return {
            f"kv{at}.{part}": scale
            for at, name in enumerate(self.names[layer])
            for part in "kv"
            if (scale := getattr(modules.get(name), f"_{part}_scale_float", 1.0)) != 1.0
        }


def _layer_number(name: str) -> int:
    if not (match := _LAYER_NUMBER.search(name)):
        raise Unsupported(f"The cache {name!r} has no layer number in its name.")
    return int(match[1])


def _shard(config: VllmConfig, layers: range) -> Shard:
    parallel = config.parallel_config
    split = parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size
    if max(split) > 1:
        raise Unsupported(
            f"Context parallelism (decode {split[0]}, prefill {split[1]}) is not supported."
        )
    tp_size, pp_size = parallel.tensor_parallel_size, parallel.pipeline_parallel_size
    pp_rank, tp_rank = divmod(parallel.rank % (tp_size * pp_size), tp_size)
    return Shard(tp_rank, tp_size, pp_rank, pp_size, layers=layers)
