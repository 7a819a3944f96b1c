"""Caches for Hugging Face transformers: one sends each layer, and one resumes from blocks."""

import inspect
from typing import Any, Self

import torch

from pdxfer.cache.layout.planner import BlockTables, check_distinct, check_in_pool
from pdxfer.cache.layout.pretrained.config_file import model_name
from pdxfer.cache.layout.pretrained.derive import spec_from_config
from pdxfer.cache.layout.spec import MAX_TOKENS, KVSpec
from pdxfer.cache.layout.tables import ids_by_table
from pdxfer.cache.pool import KVPool, memory_of
from pdxfer.checks import whole_number
from pdxfer.decode.api import Incoming
from pdxfer.errors import InvalidArgument, InvalidBlocks, SpecMismatch, Unsupported
from pdxfer.prefill.api import Outgoing

try:
    from transformers import DynamicCache, PreTrainedModel
    from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
except ImportError as error:
    raise Unsupported(
        f"This needs transformers 5.19 or newer ({error}). Install pdxfer with its demo extra."
    ) from error

__all__ = ["ResumedCache", "SendingCache", "spec_of"]

_Pair = tuple[torch.Tensor, torch.Tensor]


def spec_of(model: PreTrainedModel, /, **fields: Any) -> KVSpec:
    """The spec of a loaded model, in its dtype. Refuses one that cannot be resumed exactly."""
    name = model_name(model.name_or_path or "") or model.config.model_type
    spec = spec_from_config(name, model.config.to_dict(), {"dtype": model.dtype} | fields)
    _check_resumable(model, spec)
    return spec


class _BlockCache(DynamicCache):
    """What the two caches share: a start from blocks, and the writing of new tokens to them."""

    def __init__(
        self,
        model: PreTrainedModel,
        pool: KVPool,
        block_ids: BlockTables,
        tokens: int,
        *,
        store: bool = False,
    ) -> None:
        _check_fits(model, pool)
        super().__init__(config=model.config)
        self._title, self._device, self._store = _title(model), model.device, store
        self._keyword = _cache_keyword(model)
        self._blocks = _Blocks(model, pool, block_ids)
        tokens = whole_number("tokens", tokens, 0, MAX_TOKENS)
        for layer in pool.layers if tokens else ():
            self._load(layer, tokens)
        if tokens:
            _finish_reads(pool)

    @property
    def kwargs(self) -> dict[str, Any]:
        """For `model(...)` and `generate(...)`, which may silently ignore the wrong keyword."""
        return {self._keyword: self, "use_cache": True}

    def update(
        self,
        key_states: torch.Tensor,
        value_states: torch.Tensor,
        layer_idx: int,
        *a: Any,
        **k: Any,
    ) -> _Pair:
        states = key_states, value_states
        self._blocks.check_states(self._title, layer_idx, states)
        if self._store:
            self._write(layer_idx, self.get_seq_length(layer_idx), states)
        return super().update(key_states, value_states, layer_idx, *a, **k)

    def _write(self, layer: int, start: int, states: _Pair) -> None:
        self._blocks.write(layer, start, states)

    def _load(self, layer: int, tokens: int) -> None:
        held: Any = self.layers[layer]
        # A window includes the token being computed.
        start = max(tokens - held.sliding_window + 1, 0) if held.is_sliding else 0
        held.update(*(part.to(self._device) for part in self._blocks.read(layer, start, tokens)))
        if held.is_sliding:  # it would otherwise count positions from the start of its window
            held.cumulative_length = tokens


class ResumedCache(_BlockCache):
    """A cache that starts with the first `tokens` tokens in a pool's blocks.

    It copies them, so the blocks may be released at once. With `store` it also writes each new
    token into the blocks, which must then be the caller's and have room.
    """

    @classmethod
    async def receive(
        cls, model: PreTrainedModel, pool: KVPool, incoming: Incoming, *, store: bool = False
    ) -> Self:
        """Takes each layer as it lands, and returns when the request is done."""
        cache = cls(model, pool, incoming.block_ids, 0, store=store)
        for layer in pool.layers if incoming.tokens else ():
            await incoming.layer(layer)
            cache._load(layer, incoming.tokens)
        await incoming.done()
        _finish_reads(pool)
        return cache


class SendingCache(_BlockCache):
    """Writes each layer into `block_ids`, and sends it, from inside the forward pass.

    The blocks hold the first `cached_tokens` already. Run the model on the rest, in any chunks.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        pool: KVPool,
        block_ids: BlockTables,
        outgoing: Outgoing,
        cached_tokens: int = 0,
    ) -> None:
        cached_tokens = whole_number("cached_tokens", cached_tokens, 0, outgoing.tokens)
        super().__init__(model, pool, block_ids, cached_tokens, store=True)
        self._outgoing = outgoing
        for layer in pool.layers if cached_tokens else ():
            outgoing.layer(layer, 0, cached_tokens)

    def _write(self, layer: int, start: int, states: _Pair) -> None:
        outgoing, end = self._outgoing, start + states[0].shape[2]
        if outgoing.error:  # nobody waits for the rest of this forward pass
            raise outgoing.error
        if end > outgoing.tokens:
            raise InvalidArgument(
                f"The model ran on tokens {start} to {end}, and the request has {outgoing.tokens}."
            )
        super()._write(layer, start, states)
        outgoing.layer(layer, start, end)


class _Blocks:
    """One request's blocks, read and written as transformers' [batch, heads, tokens, dim]."""

    def __init__(self, model: PreTrainedModel, pool: KVPool, block_ids: BlockTables) -> None:
        self._spec = pool.spec
        self._views = [_token_major(model, pool, layer) for layer in pool.layers]
        self._ids = {}
        for table, ids in ids_by_table(block_ids, pool.spec.tables).items():
            check_in_pool(ids, memory_of(pool).table_blocks[table])
            check_distinct(ids)
            self._ids[table] = torch.tensor(ids, device=pool.device)

    def check_states(self, title: str, layer: int, states: _Pair) -> None:
        """A model's code may cache something other than its configuration suggests."""
        views = self._views[layer] if layer < len(self._views) else ()
        wanted = [(*view.shape[2:], view.dtype) for view in views]
        found = [(*part.transpose(1, 2).shape[2:], part.dtype) for part in states]
        if found != wanted:
            raise Unsupported(
                f"{title} cannot be resumed exactly: layer {layer} caches the heads, widths and "
                f"dtypes {found}, and the spec says {wanted}."
            )

    def read(self, layer: int, start: int, end: int) -> list[torch.Tensor]:
        slots = self._slots(layer, start, end)
        return [view[slots].transpose(0, 1)[None] for view in self._views[layer]]

    def write(self, layer: int, start: int, states: _Pair) -> None:
        if (batch := len(states[0])) != 1:
            raise InvalidArgument(f"A request is one sequence, and the model ran on {batch}.")
        slots = self._slots(layer, start, start + states[0].shape[2])
        for view, part in zip(self._views[layer], states, strict=True):
            view[slots] = part.detach()[0].transpose(0, 1).to(view.device)

    def _slots(self, layer: int, start: int, end: int) -> _Pair:
        """The block, and the place in it, of each token."""
        ids, size = self._ids[self._spec.layer(layer).table], self._spec.block_size
        if end > len(ids) * size:
            raise InvalidBlocks(
                f"{end} tokens need {self._spec.blocks_for(end)} blocks of {size}, and the cache "
                f"was given {len(ids)}."
            )
        tokens = torch.arange(start, end, device=ids.device)
        return ids[tokens // size], tokens % size


def _token_major(model: PreTrainedModel, pool: KVPool, layer: int) -> _Pair:
    """What transformers calls keys and values, as [blocks, tokens, heads, dim] views."""
    tensors = pool.layer(layer)
    if "latent" in tensors:
        rank = model.config.get_text_config(decoder=True).kv_lora_rank
        latent = tensors["latent"][:, :, None]
        return latent[..., :rank], latent[..., rank:]
    if pool.spec.layout == "NHD":
        return tensors["k"], tensors["v"]
    return tensors["k"].transpose(1, 2), tensors["v"].transpose(1, 2)


def _finish_reads(pool: KVPool) -> None:
    """The next writer of the blocks does not wait for this process's streams."""
    if pool.device.type == "cuda":
        torch.cuda.current_stream(pool.device).synchronize()


def _title(model: PreTrainedModel) -> str:
    return f"{type(model).__name__} ({model.config.model_type})"


def _cache_keyword(model: PreTrainedModel) -> str:
    parameters = inspect.signature(model.forward).parameters
    return next((name for name in ("cache", "past_key_values") if name in parameters), "")


def _check_resumable(model: PreTrainedModel, spec: KVSpec) -> None:
    def refuse(why: str) -> Unsupported:
        return Unsupported(f"{_title(model)} cannot be resumed exactly: {why}.")

    if not _cache_keyword(model) or not model.can_generate():
        raise refuse("it does not generate from a cache of keys and values")
    if hasattr(model.base_model, "rope_deltas"):
        raise refuse("it keeps its tokens' positions outside the cache")
    for layer in DynamicCache(config=model.config).layers[: spec.layers]:
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
            raise refuse(f"its {type(layer).__name__} holds more than keys and values")


def _check_fits(model: PreTrainedModel, pool: KVPool) -> None:
    spec, own = pool.spec, spec_of(model)
    if spec.opaque or pool.shard.tp_size * pool.shard.dcp_size > 1:
        raise Unsupported(
            "transformers needs whole layers in HND or NHD, and the pool has the layout "
            f"{spec.layout} and {pool.shard!r}."
        )

    def differ(what: str, pools: object, models: object) -> SpecMismatch:
        return SpecMismatch(
            f"The pool has {what} {pools}, and {_title(model)} needs {models}. "
            "Make the pool from spec_of(model)."
        )

    if pool.layers != range(own.layers):
        raise differ("the layers", pool.layers, range(own.layers))
    if spec.dtype != own.dtype:
        raise differ("dtype", spec.dtype, own.dtype)
    for layer in pool.layers:
        held, needed = spec.layer(layer), own.layer(layer)
        if set(held.tensors) != set(needed.tensors):
            raise differ(f"in layer {layer}", held.tensors, needed.tensors)
        if (held.window or MAX_TOKENS) < (needed.window or MAX_TOKENS):
            raise differ(f"in layer {layer} the window", held.window, needed.window or "all tokens")
