"""The two public caches, and what they share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self, cast

import torch
from transformers import DynamicCache, PreTrainedModel

from pdxfer.cache.layout.planner import BlockTables
from pdxfer.cache.layout.spec import MAX_TOKENS
from pdxfer.cache.pool import KVPool
from pdxfer.checks import flag, whole_number
from pdxfer.errors import InvalidArgument, InvalidState, SpecMismatch
from pdxfer.integrations.transformers import hooks, layers, specs
from pdxfer.integrations.transformers.batch import OFFSET, Batch, Request
from pdxfer.integrations.transformers.blocks import RequestBlocks
from pdxfer.integrations.transformers.rows import Rows
from pdxfer.integrations.transformers.weights import adapter_digest
from pdxfer.integrations.transformers.writer import Writer

if TYPE_CHECKING:  # The roles load UCX, which a program that only caches does not need.
    from pdxfer.decode.api import Incoming
    from pdxfer.prefill.api import Outgoing

_ADAPTER = "adapter"


class _BlockCache(DynamicCache, hooks.Observer):
    """What the two caches share: a start from blocks, and the writing of new tokens to them."""

    def _open(
        self,
        model: PreTrainedModel,
        pool: KVPool,
        block_ids: Sequence[BlockTables],
        tokens: list[int],
        *,
        padded: bool,
    ) -> Batch:
        """Makes the layers, still empty, of a cache whose rows will start with `tokens`."""
        specs.check_fits(model, pool)
        DynamicCache.__init__(self, config=model.config)
        if model.config.model_type == "minimax":
            from pdxfer.integrations.transformers.minimax import for_minimax  # it loads that model

            self.__class__ = for_minimax(cast(type, type(self)))
        self._keyword, self._columns = specs.cache_keyword(model), max(tokens)
        self._rows = Rows(model, tokens, padded=padded)
        self._writer: Writer | None = None
        self._pass: tuple[torch.Tensor | None, int] | None = None
        """The positions of the forward pass that is running, and the column at which it ends."""
        hooks.install(model)
        pairs = zip(block_ids, tokens, strict=True)
        requests = [Request(RequestBlocks(pool, ids), count) for ids, count in pairs]
        return Batch(specs.title_of(model), pool.spec, requests, self._rows)

    def _load(self, model: PreTrainedModel, batch: Batch, number: int) -> None:
        if not self._columns or not (tensors := batch.tensors(number)):
            return
        layer: Any = self.layers[number]
        first = 0
        if (window := getattr(layer, "sliding_window", None)) and window <= self._columns:
            # A window includes the token being computed, so the first of these is a spare.
            first = self._columns - window
            first += not batch.has_column(number, first)
        named = batch.read(number, first, self._columns, model.device)
        rank = specs.latent_rank(model, number) if "latent" in tensors else 0
        if before := layers.fill(layer, tensors, named, self._columns, rank):
            self._rows.before_window[number] = before

    def _finish_loading(self, batch: Batch, *, store: bool) -> None:
        batch.recall_offsets()
        for request in batch.requests:
            with request.blocks.in_use():
                request.blocks.record_state(request.written)
                request.blocks.wait_for_device()
        if store:
            self._writer = Writer(batch)

    @property
    def kwargs(self) -> dict[str, Any]:
        """For `model(...)` and `generate(...)`, which may silently ignore the wrong keyword."""
        return {self._keyword: self, "use_cache": True}

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the values, and no blocks: two caches cannot both write to the same ones."""
        return vars(self) | {"_writer": None}

    def update(
        self,
        key_states: torch.Tensor,
        value_states: torch.Tensor,
        layer_idx: int,
        *args: Any,
        **kwargs: Any,
    ) -> layers.Pair:
        if self._writer:
            self._writer.write_keys_and_values(self.layers, layer_idx, key_states, value_states)
        return super().update(key_states, value_states, layer_idx, *args, **kwargs)

    def update_recurrent_state(
        self, recurrent_states: torch.Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        if self._writer:
            self._writer.finish_layers(self.layers, before=layer_idx)
        return super().update_recurrent_state(recurrent_states, layer_idx, *args, **kwargs)

    def crop(self, *args: Any, **kwargs: Any) -> None:
        columns = int(self.get_seq_length())
        super().crop(*args, **kwargs)
        if self._writer and (kept := int(self.get_seq_length())) < columns:
            self._writer.go_back(self.layers, kept)

    def reset(self) -> None:
        if self._writer:
            self._writer.go_back(self.layers, 0)
        self._rows.empty(self)
        self._rows.padding = [0] * len(self._rows.padding)

    def reorder_cache(self, beam_idx: Any) -> None:
        if self._writer and beam_idx.tolist() != list(range(len(self._rows.padding))):
            raise InvalidState(
                "A cache that stores or sends keeps each request in its row. For beams or a "
                "choice of rows, use copy.deepcopy(cache), which does neither."
            )
        super().reorder_cache(beam_idx)
        self._rows.take(beam_idx.tolist())

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.reorder_cache(torch.arange(len(self._rows.padding)).repeat_interleave(repeats))

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        self.reorder_cache(torch.arange(len(self._rows.padding))[torch.as_tensor(indices).cpu()])

    @property
    def _needs_hooks(self) -> bool:
        return bool(self._writer or self._rows.padded or self._rows.has_offsets)

    def _before_generate(
        self, model: PreTrainedModel, prompt: torch.Tensor, arguments: hooks.Arguments
    ) -> None:
        self._match_rows(len(prompt))
        self._rows.before_generate(self, model, prompt, arguments)

    def _before_module(self, module: torch.nn.Module, arguments: hooks.Arguments) -> None:
        name = "input_ids" if arguments.get("input_ids") is not None else "inputs_embeds"
        if (inputs := arguments.get(name)) is None or inputs.dim() < 2:
            return  # the model has its own words for that
        self._match_rows(len(inputs))
        start, end = self._rows.before_module(self, module, name, arguments)
        self._pass = arguments.get("position_ids"), end
        if self._writer:
            self._writer.begin(start, end)

    def _after_module(self) -> None:
        if self._pass is None:  # a module further in has ended it
            return
        (position_ids, end), self._pass = self._pass, None
        self._rows.note_positions(position_ids, end)
        if self._writer:
            self._writer.end(self.layers, position_ids)

    def _match_rows(self, rows: int) -> None:
        """For beams and samples, `generate` repeats each row of its inputs, and not the cache."""
        if self._writer:
            self._writer.batch.check_rows(rows)
        elif rows > (held := len(self._rows.padding)) and rows % held == 0:
            self.batch_repeat_interleave(rows // held)


class ResumedCache(_BlockCache):
    """A cache that starts with the first `tokens` tokens in a pool's blocks.

    It copies them, so the blocks may be released at once. With `store` it also writes each new
    token into the blocks, which must then stay the caller's and have room. For a batch that is
    padded on the left, `block_ids` and `tokens` are lists with an entry for each row.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        pool: KVPool,
        block_ids: BlockTables | Sequence[BlockTables],
        tokens: int | Sequence[int],
        *,
        store: bool = False,
    ) -> None:
        model, padded = specs.unwrapped(model), _is_list(tokens)
        counts = [whole_number("tokens", one, 0, MAX_TOKENS) for one in _listed(tokens)]
        batch = self._open(
            model, pool, _ids_by_row(block_ids, counts, padded), counts, padded=padded
        )
        for layer in pool.layers:
            self._load(model, batch, layer)
        self._finish_loading(batch, store=flag("store", store))

    @classmethod
    async def receive(
        cls,
        model: torch.nn.Module,
        pool: KVPool,
        incoming: Incoming | Sequence[Incoming],
        *,
        store: bool = False,
    ) -> Self:
        """Takes each layer as it lands, and returns when the request, or all in a list, is done."""
        model, requests, cache = specs.unwrapped(model), _listed(incoming), cls.__new__(cls)
        if gone := [one.request_id for one in requests if one._gave_blocks_back]:
            raise InvalidState(
                f"Request {gone[0]!r} has been released, and its blocks may be another's. Call "
                "receive() inside its `async with`."
            )
        block_ids, tokens = [one.block_ids for one in requests], [one.tokens for one in requests]
        batch = cache._open(model, pool, block_ids, tokens, padded=_is_list(incoming))
        for layer in pool.layers:
            for one in requests:
                await one.layer(layer)
            cache._load(model, batch, layer)
        for row, one in enumerate(requests):
            await one.done()
            _check_adapter(model, one)
            if type(offset := one._attached.get(OFFSET)) is int:
                cache._rows.offsets[row] = offset
        cache._finish_loading(batch, store=flag("store", store))
        return cache


class SendingCache(_BlockCache):
    """Writes each layer into `block_ids`, and sends it, from inside the forward pass.

    The blocks hold the first `cached_tokens` already. Run the model on the rest, in any chunks.
    For a batch that is padded on the left, give lists with an entry for each row.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        pool: KVPool,
        block_ids: BlockTables | Sequence[BlockTables],
        outgoing: Outgoing | Sequence[Outgoing],
        cached_tokens: int | Sequence[int] = 0,
    ) -> None:
        model, padded, requests = specs.unwrapped(model), _is_list(outgoing), _listed(outgoing)
        given = (
            _listed(cached_tokens) if _is_list(cached_tokens) else [cached_tokens] * len(requests)
        )
        _check_one_each("cached_tokens", given, requests)
        counts = [
            whole_number("cached_tokens", count, 0, one.tokens)
            for count, one in zip(given, requests, strict=True)
        ]
        batch = self._open(
            model, pool, _ids_by_row(block_ids, counts, padded), counts, padded=padded
        )
        for layer in pool.layers:
            self._load(model, batch, layer)
        adapter = _active_adapter(model)
        for request, one in zip(batch.requests, requests, strict=True):
            request.outgoing = one
            if adapter is not None:
                one._attach(_ADAPTER, adapter)
            for layer in pool.layers if request.written else ():
                one.layer(layer, 0, request.written)
        self._finish_loading(batch, store=True)


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def _listed(value: Any) -> list[Any]:
    if _is_list(value) and not len(value):
        raise InvalidArgument("A batch needs at least one request, and the list is empty.")
    return list(value) if _is_list(value) else [value]


def _ids_by_row(block_ids: Any, tokens: list[int], padded: bool) -> list[BlockTables]:
    rows = _listed(block_ids) if padded else [block_ids]
    _check_one_each("block_ids", rows, tokens)
    return rows


def _check_one_each(name: str, given: Sequence[object], requests: Sequence[object]) -> None:
    if len(given) != len(requests):
        raise InvalidArgument(
            f"The batch has {len(requests)} requests, and {name} has {len(given)} entries."
        )


def _active_adapter(model: PreTrainedModel) -> str | None:
    """A PEFT model may switch adapters between requests, long after its spec was made."""
    return (adapter_digest(model) or "none") if hasattr(model, "peft_config") else None


def _check_adapter(model: PreTrainedModel, incoming: Incoming) -> None:
    theirs = incoming._attached.get(_ADAPTER)
    if theirs is not None and theirs != (ours := _active_adapter(model) or "none"):
        raise SpecMismatch(
            f"Request {incoming.request_id!r} was computed with the adapter {theirs!r:.80}, and "
            f"this model has {ours!r}. Make the same adapters active on both sides."
        )
