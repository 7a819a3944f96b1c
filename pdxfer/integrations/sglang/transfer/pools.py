"""SGLang's pools as one pdxfer pool, and its page numbers as that pool's block ids.

SGLang has a list of KV buffers, and further lists that it calls states, each with a type. Each
list becomes a block table.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.disaggregation.utils import is_mla_backend
from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool
from sglang.srt.mem_cache.memory_pool import DSATokenToKVPool, MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.static_kv_storage import kv_storage_of
from sglang.srt.runtime_context import get_parallel, get_spec

from pdxfer.cache.layout.planner import Ids
from pdxfer.cache.layout.shard import Shard
from pdxfer.cache.layout.spec import MAX_TOKENS, KVSpec, LayerSpec, TableSpec
from pdxfer.cache.layout.tables import PLACEHOLDER
from pdxfer.cache.pool import KVPool, memory_of
from pdxfer.errors import InvalidBlocks, Unsupported
from pdxfer.integrations.sglang.identity import ModelIdentity
from pdxfer.integrations.sglang.transfer.buffers import Buffer, Tensors, items_at

KV = "kv"
# SGLang's state types, by what their items are.
_PAGES = ("dsa", "block_scale", "minimax_index_k", "minimax_dense_kv", "qsa_compressed")
_WINDOW_PAGES = ("swa", "block_scale_swa")
_REQUEST_STATES = ("mamba", "qsa_pending", "request_row")
# These hold the tokens that do not yet fill a compressed row, so a request may have none.
_REMAINDERS = ("dsa_tail", "c128_state")
_KNOWN = (*_PAGES, *_WINDOW_PAGES, *_REQUEST_STATES, *_REMAINDERS)

_Describe = Callable[[Buffer, int], Tensors]
"""Takes a buffer, and its place in its list."""


@dataclass(frozen=True)
class _Entries:
    """One of SGLang's lists of buffers."""

    table: str
    addresses: Sequence[int]
    sizes: Sequence[int]
    item_sizes: Sequence[int]


class Pages:
    """One rank's pool. `queue` is SGLang's PrefillBootstrapQueue or DecodePreallocQueue."""

    def __init__(self, args: Any, queue: Any, identity: ModelIdentity) -> None:
        self.size: int = args.page_size
        builder = _Builder(args, queue)
        self.pool = builder.build(identity)
        self._tables = memory_of(self.pool).tables
        self._states = builder.states

    def count(self, tokens: int) -> int:
        return -(-tokens // self.size)

    def known_before_the_end(self, tokens: int) -> int:
        """How many tokens may be sent before the last chunk, which brings the windows' pages."""
        known = tokens - 1
        for table in self._tables.values():
            if table.kind == "window" and (used := table.positions(tokens)):
                known = min(known, used.start * table.block_tokens)
        return known

    def chunk_ids(self, pages: Ids) -> dict[str, Ids]:
        """Indexers and scales have the page numbers of the KV that they belong to."""
        return {n: pages if t.kind == "full" else pages[:0] for n, t in self._tables.items()}

    def request_ids(
        self, tokens: int, cached: int, pages: Ids, state_indices: Sequence[Any] | None
    ) -> dict[str, Ids]:
        """Every table's ids. SGLang lists only those that are needed, which are always the last."""
        given = {KV: pages}
        for (name, kind), indices in zip(self._states, state_indices or (), strict=True):
            listed = np.asarray(() if indices is None else indices, np.int64).reshape(-1)
            # The numbers after a tail's row say which part of it is live. All of it is sent.
            given[name] = listed[:1] if kind == "dsa_tail" else listed
        ids = {}
        for name, table in self._tables.items():
            places, needed = table.blocks_for(tokens), len(table.positions(tokens, cached))
            most = places if table.kind == "full" else needed
            if not needed <= len(given[name]) <= most:
                raise InvalidBlocks(
                    f"SGLang gave {len(given[name])} pages of {name}, and tokens {cached} to "
                    f"{tokens} need {needed}."
                )
            ids[name] = np.full(places, PLACEHOLDER, np.int64)
            ids[name][places - len(given[name]) :] = given[name]
        return ids

    def last_chunk_ids(
        self, tokens: int, chunks: Sequence[Ids], state_indices: Sequence[Any] | None
    ) -> dict[str, Ids]:
        """What prefill has to add to the `chunk_ids` of all chunks but the last."""
        ids = self.request_ids(tokens, 0, np.concatenate(chunks), state_indices)
        sent = self.count(tokens) - len(chunks[-1])
        for name, table in self._tables.items():
            if table.kind == "full":
                if sent and not np.array_equal(ids[name][:sent], np.concatenate(chunks[:-1])):
                    raise InvalidBlocks(f"SGLang's {name} is not in the pages of its KV.")
                ids[name] = ids[name][sent:]
        return ids


class _Builder:
    """Describes SGLang's buffers, list by list, and wraps them as a KVPool."""

    def __init__(self, args: Any, queue: Any) -> None:
        self._args, self._scheduler, parallel = args, queue.scheduler, get_parallel()
        self._target, self._draft = queue.token_to_kv_pool, queue.draft_token_to_kv_pool
        self._config = config = self._scheduler.model_config
        self._tp_size = parallel.attn_tp_size
        self._layers = max(config.num_hidden_layers, config.num_attention_layers)
        self._stage = range(self._layers)
        if parallel.pp_size > 1:
            stage = self._scheduler.tp_worker.model_runner.layer_info
            self._stage = range(stage.start_layer, stage.end_layer)
        is_gpu = torch.device(self._target.device).type == "cuda"
        self._device = torch.device(f"cuda:{args.gpu_id}" if is_gpu else self._target.device)
        self._tensors: dict[int, Tensors] = defaultdict(list)
        self._tables: dict[str, TableSpec] = {}
        self.states: list[tuple[str, str]] = []
        """The table and the type of each of SGLang's states."""

    def build(self, identity: ModelIdentity) -> KVPool:
        self._add_kv()
        for number in range(len(self._args.state_types)):
            self._add_state(number)
        end = max([self._stage.stop - 1, *self._tensors]) + 1
        held, parallel = range(self._stage.start, end), get_parallel()
        # Other stages' layers are unknown here. The hello compares only those that both sides hold.
        layer_specs = dict.fromkeys(range(max(end, self._layers)), LayerSpec(cached=False))
        for layer, tensors in self._tensors.items():
            layer_specs[layer] = LayerSpec([spec for spec, _ in tensors])
        # With NGRAM the draft is a lookup, which leaves nothing in the cache.
        draft = None if get_spec().speculative_algorithm == "NGRAM" else identity.draft
        settings = identity.settings | {
            "--kv-cache-dtype": str(self._target.dtype).removeprefix("torch."),
            "KV layout": self._args.kv_layout or "the usual",
            "draft": draft or "none",
        }
        spec = KVSpec(
            identity.model,
            self._layers,
            block_size=self._args.page_size,
            dtype="uint8",
            layout="NHD",
            revision=identity.revision,
            draft_layers=max(end - self._layers, 0),
            layer_specs=layer_specs,
            table_specs=self._tables,
            settings=settings,
        )
        shard = Shard(
            parallel.attn_tp_rank, self._tp_size, parallel.pp_rank, parallel.pp_size, layers=held
        )
        views = [{one.name: view for one, view in self._tensors.get(at, ())} for at in held]
        return KVPool.wrap(spec, views, shard)

    def _add_kv(self) -> None:
        args = self._args
        count = len(args.kv_data_ptrs) - args.num_draft_entries
        view, layers = _sub_pool(self._target, "full")
        placed = args.kv_layer_ids[:count] or self._place(count, layers)
        describers = [self._pages_of(view, count, self._config.get_num_kv_heads(1))] * count
        if args.num_draft_entries:
            view, layers = _sub_pool(self._draft, "full")
            placed = [*placed, *self._draft_layers(len(layers), args.num_draft_entries)]
            describe = self._pages_of(view, args.num_draft_entries, self._draft_heads())
            describers += [describe] * args.num_draft_entries
        entries = _Entries(KV, args.kv_data_ptrs, args.kv_data_lens, args.kv_item_lens)
        moves_whole = any(one in (self._own_pages, self._same_pages) for one in describers)
        table = TableSpec(opaque=moves_whole)
        self._add(entries, table, placed, lambda buffer, at: describers[at](buffer, at))

    def _add_state(self, number: int) -> None:
        args, kind = self._args, self._args.state_types[number].value
        if kind not in _KNOWN:
            raise Unsupported(
                f"This model has a state of SGLang's type {kind!r}, and pdxfer moves only "
                f"{', '.join(_KNOWN)}. Choose another --disaggregation-transfer-backend."
            )
        earlier = sum(kind == other for _, other in self.states)
        name = f"{kind} {earlier + 1}" if earlier else kind
        self.states.append((name, kind))
        lists = args.state_data_ptrs, args.state_data_lens, args.state_item_lens
        entries = _Entries(name, *(some[number] for some in lists))
        count = len(entries.addresses)
        view, layers = _sub_pool(self._target, "swa" if kind in _WINDOW_PAGES else "full")
        placed = args.state_layer_ids[number]
        if kind in ("dsa", "dsa_tail") and isinstance(self._draft, DSATokenToKVPool):
            of_draft = count * self._draft.layer_num // (len(layers) + self._draft.layer_num)
            drafts = self._draft_layers(self._draft.layer_num, of_draft)
            placed = self._place(count - of_draft, layers) + drafts
        elif kind == "mamba" and not placed:
            placed = [entry[3] for entry in self._mamba_entries()]
        table, describe = self._describe_state(number, kind, view)
        self._add(entries, table, placed or self._place(count, layers), describe)

    def _describe_state(self, number: int, kind: str, view: Any) -> tuple[TableSpec, _Describe]:
        args, heads = self._args, None if is_mla_backend(view) else self._tp_size
        whole_pages = self._own_pages if heads else self._same_pages
        if kind in _PAGES:
            return TableSpec(opaque=True), whole_pages
        if kind in _WINDOW_PAGES:
            pools = self._scheduler.req_to_token_pool, self._scheduler.token_to_kv_pool_allocator
            (window,) = kv_storage_of(*pools).retained_window_lengths().values()
            # Opaque makes the first page move whole, which decode's prefix cache relies on.
            table = TableSpec("window", window=window, opaque=True)
            if kind != "swa":
                return table, whole_pages
            count = len(args.state_data_ptrs[number])
            return table, self._pages_of(view, count, self._config.get_swa_num_kv_heads(1))
        if kind in _REMAINDERS:
            if kind == "dsa_tail":
                tokens = view.index_kpool
            else:
                pools = view.compress_state_pools
                tokens = next(one.ratio for one in pools if one and one.request_scoped)
            table = TableSpec("window", tokens, window=tokens, chunked=True, opaque=True)
            return table, lambda buffer, _: buffer.whole(tokens, heads)
        table = TableSpec("state", MAX_TOKENS)  # One block covers any request.
        if kind == "mamba":
            return table, self._mamba_states(number)
        return table, lambda buffer, _: buffer.state(1, [1], heads)

    def _pages_of(self, view: Any, count: int, heads: int) -> _Describe:
        """For one of SGLang's pools with `count` buffers, of a model with `heads` KV heads."""
        page_size, tp_size = self._args.page_size, self._tp_size
        if isinstance(view, MLATokenToKVPool) and _are_by_token(view.kv_buffer, 1):
            return lambda buffer, _: buffer.by_token(page_size, None, 1)
        if is_mla_backend(view):
            return self._same_pages
        if not _has_plain_rows(view) or count != 2 * view.layer_num:
            return self._own_pages
        # Ranks count as holding copies of a head only where the configuration explains the pool.
        if view.head_num != 1 or tp_size % heads:
            heads = view.head_num * tp_size
        return lambda buffer, _: buffer.by_token(page_size, heads, view.head_num)

    def _own_pages(self, buffer: Buffer, _: int) -> Tensors:
        """For pages of any inner order that differ from rank to rank."""
        return buffer.whole(self._args.page_size, self._tp_size)

    def _same_pages(self, buffer: Buffer, _: int) -> Tensors:
        """For pages of any inner order that are the same on every rank."""
        return buffer.whole(self._args.page_size, None)

    def _mamba_states(self, number: int) -> _Describe:
        args, ranks = self._args, self._tp_size
        fields = [entry[0] for entry in self._mamba_entries()]

        def describe(buffer: Buffer, at: int) -> Tensors:
            heads = args.state_dim_per_tensor[number][at]
            outer = args.state_slice_outer_counts[number][at]
            runs = args.state_conv_shard_groups[number][at]
            if not heads:
                return buffer.state(1, [1], None)
            if runs and sum(runs) == heads * ranks and not any(run % ranks for run in runs):
                return buffer.state(outer, [run // ranks for run in runs], ranks)
            if fields[at] == "temporal":
                return buffer.state(outer, [heads], ranks)
            # Mamba2's convolution has x, B and C side by side, and SGLang does not say where.
            return buffer.state(1, [1], ranks)

        return describe

    def _mamba_entries(self) -> list[tuple[str, torch.Tensor, int | None, int]]:
        """The field, the tensor, the axis that splits by rank, and the layer."""
        return list(self._scheduler.req_to_token_pool.mamba_pool._iter_transfer_state_entries())

    def _place(self, count: int, layers: Sequence[int]) -> list[int]:
        """The layers of buffers that come kind by kind, such as every K and then every V."""
        is_regular = not isinstance(self._target, DeepSeekV4TokenToKVPool)
        if is_regular and layers and count % len(layers) == 0:
            return list(layers) * (count // len(layers))
        if count and len(self._stage) < self._layers:
            raise Unsupported(
                f"SGLang's {type(self._target).__name__} does not say which layer each buffer "
                "belongs to, so pdxfer cannot move it under pipeline parallelism."
            )
        # Both sides hold every layer, so any order will do in which they agree.
        return [at % self._layers for at in range(count)]

    def _draft_layers(self, layers: int, count: int) -> list[int]:
        if self._stage.stop < self._layers:
            raise Unsupported("Only the last pipeline stage can have a draft's pool.")
        return [self._layers + at % layers for at in range(count)]

    def _draft_heads(self) -> int:
        flags = get_spec()
        config = ModelConfig.from_server_args(
            self._scheduler.server_args,
            model_path=flags.speculative_draft_model_path,
            model_revision=flags.speculative_draft_model_revision,
            is_draft_model=True,
        )
        return int(config.get_num_kv_heads(1))

    def _add(
        self, entries: _Entries, table: TableSpec, layers: Sequence[int], describe: _Describe
    ) -> None:
        # A layer that reuses another's index has a buffer of no bytes.
        live = [at for at, size in enumerate(entries.sizes) if size]
        if not live:
            return
        self._tables[entries.table] = table
        count = min(entries.sizes[at] // entries.item_sizes[at] for at in live)
        in_layer = Counter[int]()
        for at in live:
            is_draft = self._draft is not None and 0 <= layers[at] - self._layers < len(layers)
            # A state that belongs to no layer has a made-up number in SGLang.
            layer = layers[at] if layers[at] in self._stage or is_draft else self._stage.start
            items = items_at(entries.addresses[at], count, entries.item_sizes[at], self._device)
            buffer = Buffer(f"{entries.table}[{in_layer[layer]}]", entries.table, items)
            in_layer[layer] += 1
            self._tensors[layer] += describe(buffer, at)


def _sub_pool(pool: Any, name: str) -> tuple[Any, Sequence[int]]:
    """The part of a pool that has the "full" or the "swa" layers, and their numbers."""
    router = pool.layer_router
    if isinstance(pool, DeepSeekV4TokenToKVPool) or not (part := router.sub_pool(name)):
        return pool, range(pool.start_layer, pool.start_layer + pool.layer_num)
    return router.view(name), part.layer_ids


def _has_plain_rows(view: Any) -> bool:
    is_nhd = isinstance(view, MHATokenToKVPool) and view.kv_cache_layout == "nhd"
    return is_nhd and _are_by_token(view.k_buffer, view.head_num)


def _are_by_token(tensors: Sequence[torch.Tensor], heads: int) -> bool:
    """Whether they are [tokens, heads, dim]."""
    return all(tensor.dim() == 3 and tensor.shape[1] == heads for tensor in tensors)
