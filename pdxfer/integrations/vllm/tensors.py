"""Wraps vLLM's cache tensors as KVPools, with a block table for each of vLLM's groups."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

from pdxfer.cache.layout.shard import Shard
from pdxfer.cache.layout.spec import MAX_TOKENS, OPAQUE, KVSpec, LayerSpec, TableSpec, TensorSpec
from pdxfer.cache.layout.tables import PLACEHOLDER
from pdxfer.cache.pool import KVPool
from pdxfer.errors import Unsupported
from pdxfer.integrations.vllm.groups import Group, GroupIds, read_groups
from pdxfer.integrations.vllm.heads import count_heads, has_model_heads
from pdxfer.integrations.vllm.identity import model_settings, scales_of
from pdxfer.integrations.vllm.settings import Settings
from pdxfer.integrations.vllm.states import state_parts

_LAYER_NUMBER = re.compile(r"(?:^|\.)(\d+)(?:\.|$)")
_DRAFT_NAME = re.compile(r"(?:^|\.)(?:draft_model|drafter|mtp)\.")
# These keep each token's K and V together in one row. Others reorder the bytes within a block.
_BACK_ENDS_WITH_ROWS = {
    *("FLASH_ATTN", "FLASHINFER", "TRITON_ATTN"),
    *("CUTLASS_MLA", "FLASHINFER_MLA", "FLASHMLA", "FLASH_ATTN_MLA", "TRITON_MLA"),
}


@dataclass(frozen=True)
class _Table:
    group: Group
    spec: TableSpec
    split: int = 1
    """Into how many of the kernel's blocks each of the scheduler's is cut."""


@dataclass(frozen=True)
class _Tensor:
    cache: str
    """vLLM's name of the cache that it is, or is a part of."""
    spec: TensorSpec
    values: torch.Tensor
    """It has a head axis, even where the spec has none."""


class Tensors:
    """One rank's caches. An attention cache is `[blocks, heads, tokens, content]`."""

    def __init__(
        self,
        config: VllmConfig,
        cache_config: KVCacheConfig,
        caches: Mapping[str, torch.Tensor],
        settings: Settings,
    ) -> None:
        self._config, self._cache_config, self._settings = config, cache_config, settings
        self._modules = config.compilation_config.static_forward_context
        self._model_layers: int = config.model_config.get_total_num_hidden_layers()
        groups = read_groups(config, cache_config)
        self._group_of = _groups_by_cache(config, groups, caches)
        self._caches = {name: caches[name] for name in sorted(self._group_of)}
        self._attention = [name for name in self._caches if self._group_of[name].kind != "state"]
        self._has_one_group = len(groups) == 1
        self._heads = count_heads(
            config,
            {name: self._caches[name] for name in self._attention},
            {name: self._group_of[name].specs.get(name) for name in self._attention},
        )

        self.layer_of = {name: self._layer_number(name) for name in self._caches}
        self.names: dict[int, list[str]] = defaultdict(list)
        """A layer's caches: its attention or state, and perhaps an indexer or a draft model's."""
        for name, layer in self.layer_of.items():
            self.names[layer].append(name)
        self._tables: dict[str, _Table] = {}
        self._tensors = {layer: list(self._describe(layer)) for layer in self.names}

    @property
    def whole_at_hook(self) -> set[str]:
        """The caches that a step has fully written when it calls `save_kv_layer` for them."""
        if self._config.parallel_config.use_ubatching:
            return set()  # The hook follows each micro-batch, while the others are unwritten.
        # A draft's layers run again for each token that it proposes.
        return {name for name in self._attention if not self._is_draft(name)}

    def has_only_states(self, layer: int) -> bool:
        """Such a layer calls no hook, and is written in full when a later layer calls its own."""
        return all(self._group_of[name].kind == "state" for name in self.names[layer])

    def pool_for_transfers(self) -> KVPool:
        return self._wrap(self._tensors, lambda table: table.spec)

    def pool_for_cache(self) -> KVPool:
        """The same memory, described as stored pages need: in whole blocks, with proven heads."""
        heads = {name: count.for_storage for name, count in self._heads.items()}
        tensors = {
            layer: [
                replace(one, spec=replace(one.spec, heads=heads.get(one.cache, one.spec.heads)))
                for one in listed
                if self._group_of[one.cache].is_cached
            ]
            for layer, listed in self._tensors.items()
        }
        return self._wrap(tensors, lambda table: replace(table.spec, opaque=None))

    def block_ids(self, ids: GroupIds) -> dict[str, list[int]]:
        """The ids of each table. A kernel may cut each of the scheduler's blocks into several."""
        return {
            name: [
                block if block == PLACEHOLDER else block * table.split + part
                for block in ids.get(table.group.number, ())
                for part in range(table.split)
            ]
            for name, table in self._tables.items()
        }

    def _is_draft(self, name: str) -> bool:
        return bool(_DRAFT_NAME.search(name)) or _number_in(name) >= self._model_layers

    def _layer_number(self, name: str) -> int:
        """A draft that counts its layers from 0 is put after the model, where it runs."""
        number = _number_in(name)
        # Where pdxfer 0.1.0 could serve such a draft, its peers expect it beside the model's.
        as_released = (
            self._has_one_group and self._config.parallel_config.pipeline_parallel_size < 2
        )
        if number < self._model_layers and self._is_draft(name) and not as_released:
            return self._model_layers + number
        return number

    def _describe(self, layer: int) -> Iterator[_Tensor]:
        ranks = self._config.parallel_config.tensor_parallel_size
        for at, name in enumerate(self.names[layer]):
            cache, group = self._caches[name], self._group_of[name]
            table = self._table_of(name)
            if group.kind != "state":
                heads = self._heads[name].for_transfers
                rows = cache.size(2) if group.kind == "ring" else None
                spec = TensorSpec(f"kv{at}", cache.size(3), cache.dtype, heads, rows=rows)
                yield _Tensor(name, replace(spec, table=table), cache)
                continue
            vllm_spec = group.specs[name]
            for part in state_parts(self._config, vllm_spec, cache, self._modules.get(name)):
                local_heads, rows, *width = part.tensor.shape[1:]
                groups = 1 if vllm_spec.tp_replicated else part.groups
                spec = TensorSpec(
                    f"kv{at}.{part.name}",
                    width[0] if width else None,
                    part.tensor.dtype,
                    heads=local_heads * min(groups or ranks, ranks),
                    table=table,
                    rows=rows,
                    groups=groups,
                )
                yield _Tensor(name, spec, part.tensor)

    def _table_of(self, name: str) -> str:
        """The table's name, or "" for the first full one, which pdxfer 0.1.0 calls "full"."""
        table = self._read_table(name)
        for known, other in self._tables.items():
            if other == table:
                return "" if known == "full" else known
        if table.spec.kind == "full" and "full" not in self._tables:
            self._tables["full"] = table
            return ""
        self._tables[new := f"{table.spec.kind}{len(self._tables)}"] = table
        return new

    def _read_table(self, name: str) -> _Table:
        cache, group = self._caches[name], self._group_of[name]
        blocks = self._cache_config.num_blocks
        shape = tuple(cache.shape) if torch.is_tensor(cache) else ()
        if group.is_state and len(shape) == 4 and shape[0] == blocks:
            return _Table(group, TableSpec("state", MAX_TOKENS))
        ratio = getattr(group.specs.get(name), "tokens_per_state", 1)
        is_known = not group.is_state and ratio >= 1 and (ratio == 1 or not group.window)
        if (
            len(shape) != 4
            or shape[0] * shape[2] * ratio != blocks * group.block_size
            or not is_known
        ):
            raise Unsupported(
                f"The {group.kind} cache of {name} has the shape {shape} and {ratio} tokens in a "
                f"row. It must be [blocks, heads, rows, content] for {blocks} blocks of "
                f"{group.block_size} tokens, and only full attention may be compressed."
            )
        spec = TableSpec(
            "window" if group.window else "full" if ratio == 1 else "compressed",
            shape[2] * int(ratio),
            window=group.window,
            chunked=group.kind == "chunked",
            ratio=None if ratio == 1 else int(ratio),
            opaque=False if self._has_token_rows(name) else None,
            interleaved=None if group.context_ranks == self._shard().dcp_size else False,
        )
        return _Table(group, spec, split=shape[0] // blocks)

    def _has_token_rows(self, name: str) -> bool:
        spec, module = self._group_of[name].specs.get(name), self._modules.get(name)
        return (
            spec is not None
            and module is not None
            and module.get_attn_backend().get_name() in _BACK_ENDS_WITH_ROWS
            and spec.kv_quant_mode.name in ("NONE", "FP8_PER_TENSOR")
            and spec.num_head_slots is None
            and spec.state_content_bytes is None
        )

    def _wrap(
        self, tensors: Mapping[int, list[_Tensor]], describe: Callable[[_Table], TableSpec]
    ) -> KVPool:
        model, held = self._config.model_config, range(min(self.names), max(self.names) + 1)
        specs = {layer: [one.spec for one in tensors.get(layer, ())] for layer in held}
        own = {layer: LayerSpec(listed, cached=bool(listed)) for layer, listed in specs.items()}
        used = {one.spec.table or "full" for listed in tensors.values() for one in listed}
        tables = {name: describe(table) for name, table in self._tables.items() if name in used}
        sizes = [table.block_size for table in tables.values() if table.kind != "state"]
        block_size = (sizes and sizes[0]) or self._config.cache_config.block_size
        if tables.get("full") == TableSpec("full", block_size):
            del tables["full"]  # It says nothing, and pdxfer 0.1.0 keyed pages without it.
        total = max(held.stop, self._model_layers)
        spec = KVSpec(
            self._settings.model or model.model,
            self._model_layers,
            block_size=block_size,
            layout=self._layout(),
            revision=model.revision,
            draft_layers=total - self._model_layers,
            # Nothing reads the other stages' entries, which a spec must have all the same.
            layer_specs={layer: own.get(layer, own[held.start]) for layer in range(total)},
            table_specs=tables,
            tensor_scales={layer: self._scales(layer) for layer in held},
            settings=model_settings(self._config, self._settings),
        )
        values = [
            {
                one.spec.name: one.values if one.spec.heads else one.values[:, 0]
                for one in tensors.get(layer, ())
            }
            for layer in held
        ]
        return KVPool.wrap(spec, values, replace(self._shard(), layers=held))

    def _layout(self) -> str:
        """Names whatever decides the order of the bytes."""
        config = self._config
        layers = [self._modules[name] for name in self._attention if name in self._modules]
        facts = {layer.get_attn_backend().get_name() for layer in layers}
        facts |= {layer.isa for layer in layers if getattr(layer, "isa", None)}  # on a CPU
        if not all(has_model_heads(config, self._caches[name]) for name in self._attention):
            # Its head axis is packed in a way that only an equal split is sure to keep.
            facts.add(f"tp{config.parallel_config.tensor_parallel_size}")
        order, dtype = self._cache_config.kv_cache_layout, config.cache_config.cache_dtype
        return f"{OPAQUE}vllm/{'+'.join(sorted(facts))}/{order}/{dtype}"

    def _scales(self, layer: int) -> dict[str, float]:
        return {
            f"kv{at}.{part}": scale
            for at, name in enumerate(self.names.get(layer, ()))
            for part, scale in scales_of(self._config, self._modules.get(name)).items()
        }

    def _shard(self) -> Shard:
        parallel = self._config.parallel_config
        if (prefill_ranks := parallel.prefill_context_parallel_size) > 1:
            raise Unsupported(f"Prefill context parallelism ({prefill_ranks}) is not supported.")
        tp_size, pp_size = parallel.tensor_parallel_size, parallel.pipeline_parallel_size
        pp_rank, tp_rank = divmod(parallel.rank % (tp_size * pp_size), tp_size)
        dcp_size = parallel.decode_context_parallel_size
        return Shard(
            tp_rank,
            tp_size,
            pp_rank,
            pp_size,
            dcp_rank=tp_rank % dcp_size,
            dcp_size=dcp_size,
            dcp_interleave=parallel.cp_kv_cache_interleave_size if dcp_size > 1 else 1,
        )


def _groups_by_cache(
    config: VllmConfig, groups: list[Group], caches: Mapping[str, Any]
) -> dict[str, Group]:
    """The caches that move. A layer that shares another's KV is given that layer's very tensor."""
    listed = {name: group for group in groups for name in group.specs}
    owners: dict[int, str] = {}
    for name in sorted((name for name in caches if name in listed), key=_number_in):
        owners.setdefault(id(caches[name]), name)
    if not config.scheduler_config.disable_hybrid_kv_cache_manager:
        return {name: listed[name] for name in owners.values()}
    # Without the hybrid allocator the cache is described as by pdxfer 0.1.0, aliases too.
    return {name: listed[owners[id(one)]] for name, one in caches.items() if id(one) in owners}


def _number_in(name: str) -> int:
    if not (match := _LAYER_NUMBER.search(name)):
        raise Unsupported(f"The cache {name!r} has no layer number in its name.")
    return int(match[1])
