"""Works out how many KV heads each attention cache has over all ranks.

With more ranks than heads, vLLM repeats each head on several ranks. A cache's shape does not show
that, and a layer may have more heads than the model's config says: window layers and draft models
often do. Ranks that are wrongly taken for replicas would load each other's stored pages.
"""

import gc
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from vllm.config import VllmConfig


class HeadCount(NamedTuple):
    """A cache's heads over all ranks. None stands for a latent, which every rank has whole."""

    for_transfers: int | None
    for_storage: int | None
    """In doubt, this one counts a head for each rank, so that no two ranks share stored pages."""


def count_heads(
    config: VllmConfig, caches: Mapping[str, torch.Tensor], specs: Mapping[str, Any]
) -> dict[str, HeadCount]:
    """`specs` has vLLM's description of each cache, or None where it has none."""
    model, ranks = config.model_config, config.parallel_config.tensor_parallel_size
    by_config = None if model.use_mla else model.get_total_num_kv_heads()
    counts, doubtful = {}, []
    for name, cache in caches.items():
        heads = by_config if has_model_heads(config, cache) else cache.size(1) * ranks
        counts[name] = HeadCount(heads, heads)
        if (heads or 1) >= ranks:
            continue
        if getattr(specs[name], "max_tp_shards", None) == 1:
            single = None if heads is None else 1
            counts[name] = HeadCount(single, single)
        else:
            counts[name] = HeadCount(heads, ranks)
            doubtful.append(name)
    modules = config.compilation_config.static_forward_context
    known = _own_head_counts({name: modules[name] for name in doubtful if name in modules})
    return counts | {name: HeadCount(heads, heads) for name, heads in known.items()}


def has_model_heads(config: VllmConfig, cache: torch.Tensor) -> bool:
    """Whether this rank has as many heads of the cache as the model's config gives it."""
    return bool(cache.size(1) == config.model_config.get_num_kv_heads(config.parallel_config))


def _own_head_counts(layers: Mapping[str, torch.nn.Module]) -> dict[str, int]:
    """The KV heads, over all ranks, of those attention layers whose projection says so.

    vLLM gives a connector the attention layers and not the model. Each layer's projection is its
    sibling, so it is found in the dict in which their parent keeps its children.
    """
    names = {id(layer): name for name, layer in layers.items()}
    counts = {}
    for holder in gc.get_referrers(*layers.values()) if layers else ():
        children = list(holder.values()) if isinstance(holder, dict) else []
        modules = [child for child in children if isinstance(child, torch.nn.Module)]
        totals = {getattr(module, "total_num_kv_heads", None) for module in modules} - {None}
        found = [names[id(module)] for module in modules if id(module) in names]
        if len(found) == 1 and len(totals) == 1 and isinstance(total := totals.pop(), int):
            counts[found[0]] = total
    return counts
