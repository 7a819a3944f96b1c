"""Converts between the layers of a cache in transformers and the tensors that a spec names.

transformers has a few kinds of cache layer, and all its families are built from them:

| A layer's attribute | Shape | The spec's tensors |
|---|---|---|
| `keys`, `values` | [batch, heads, tokens, width] | `k` and `v`, or `latent` |
| `compressed_states[name]` | [batch, rows, width] | `indexer`, `compressor` |
| `compression_tails[name]` | [batch, rows, width] | `indexer_tail`, `compressor_tail` |
| `conv_states[0]` | [batch, channels, kernel] | `conv`, or its parts `conv_*` |
| `recurrent_states[0]` | [batch, heads, ...] | `recurrent` |

Here every tensor is handed over as [batch, rows, heads, width].
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.nn.functional import pad
from transformers import cache_utils

from pdxfer.cache.layout.spec import KVSpec, TensorSpec

Named = dict[str, torch.Tensor]
Pair = tuple[torch.Tensor, torch.Tensor]

BY_TOKEN = ("k", "v", "latent")
_KEYS_AND_VALUES = ("DynamicLayer", "DynamicSlidingWindowLayer")
_COMPRESSED = ("DynamicCompressedLayer", "DynamicSlidingWindowCompressedLayer")
_WITH_STATE = (
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
)


def why_unusable(layers: Sequence[Any], spec: KVSpec) -> str | None:
    """Names a cache layer that may hold more than this module would carry over."""
    for number, layer in enumerate(layers[: spec.layers]):
        kind = type(layer).__name__
        if has_only_keys_and_values(layer) or not spec.layer(number).tensors:
            continue
        if not hasattr(cache_utils, _COMPRESSED[0]):
            return f"its {kind} needs transformers 5.27 or newer"
        if kind not in (*_COMPRESSED, *_WITH_STATE) or getattr(layer, "number_of_states", 1) > 1:
            return f"its {kind} holds more than pdxfer knows of"
    return None


def has_only_keys_and_values(layer: Any) -> bool:
    return type(layer).__name__ in _KEYS_AND_VALUES


def name_keys_and_values(
    tensors: Mapping[str, TensorSpec], keys: torch.Tensor, values: torch.Tensor
) -> Named:
    keys, values, is_one = keys.transpose(1, 2), values.transpose(1, 2), keys is values
    if "latent" not in tensors:
        return {"k": keys, "v": values}
    # MLA caches its latent as the keys, and the rotated part as the values.
    return {"latent": keys if is_one else torch.cat([keys, values], dim=-1)}


def name_the_rest(tensors: Mapping[str, TensorSpec], layer: Any) -> Named:
    """All that a layer holds beside keys and values, whether the spec knows of it or not."""
    named = {name: rows[:, :, None] for name, rows in _streams(layer, "compressed_states").items()}
    for name, tail in _streams(layer, "compression_tails").items():
        named[f"{name}_tail"] = tail[:, :, None]
    if (conv := _streams(layer, "conv_states").get(0)) is not None:
        parts = _conv_parts(tensors)
        channels = [part.heads or 0 for part in parts]
        if parts and sum(channels) == conv.shape[1]:
            # transformers keeps one input more than the convolution will read again, and while it
            # tries out tokens, it keeps them all.
            conv = pad(conv, ((parts[0].rows or 0) - conv.shape[-1], 0))
            for part, values in zip(parts, torch.split(conv, channels, dim=1), strict=True):
                named[part.name] = values.transpose(1, 2)[..., None]
        else:
            named["conv"] = conv.transpose(1, 2)[..., None]
    if (state := _streams(layer, "recurrent_states").get(0)) is not None:
        named["recurrent"] = state[:, None] if state.dim() == 3 else state.transpose(1, 2)
    return named


def fill(
    layer: Any, tensors: Mapping[str, TensorSpec], named: Named, columns: int, rank: int
) -> Pair | None:
    """Makes an empty layer what it would be after `columns`. `rank` is MLA's latent width.

    Returns the token before a full window. The layer drops it, and needs it to go one token back.
    """
    before_window = None
    if "k" in named or "latent" in named:
        if "k" in named:
            keys, values = named["k"], named["v"]
        else:
            latent = named["latent"]
            keys, values = (latent[..., :rank], latent[..., rank:]) if rank else (latent, latent)
        keys, values = keys.transpose(1, 2), values.transpose(1, 2)
        layer.update(keys, values)
        if keys.shape[2] > layer.keys.shape[2]:
            before_window = keys[:, :, :1].clone(), values[:, :, :1].clone()
    if parts := _conv_parts(tensors):
        conv = torch.cat([named[part.name][..., 0] for part in parts], dim=2).transpose(1, 2)
        layer.update_conv_state(pad(conv, (1, 0)))
    if (state := named.get("recurrent")) is not None:
        is_mamba1 = tensors["recurrent"].rows == 1 and "conv" in tensors
        layer.update_recurrent_state(
            (state[:, 0] if is_mamba1 else state.transpose(1, 2)).contiguous()
        )
        layer.has_previous_state[0] = True
    for name in ("indexer", "compressor"):
        if name in named:
            layer.compressed_states[name] = named[name][:, :, 0].contiguous()
        if f"{name}_tail" in named:
            layer.compression_tails[name] = named[f"{name}_tail"][:, :, 0].contiguous()
    _set_length(layer, columns)
    return before_window


def can_keep(layer: Any, held: list[int], kept: list[int], has_one_more: bool) -> bool:
    """Whether a layer that has `held` tokens in each row can go back to the first `kept`."""
    if any(
        _streams(layer, name) for name in ("conv_states", "recurrent_states", "compression_tails")
    ):
        return held == kept
    if not getattr(layer, "is_sliding", False) or layer.keys is None:
        return True
    has, needs = layer.keys.shape[2] + has_one_more, layer.sliding_window - 1
    pairs = zip(held, kept, strict=True)
    return all(not new or max(new - needs, 0) >= old - has for old, new in pairs)


def realign(
    layer: Any, held: list[int], kept: list[int], columns: int, before_window: Pair | None
) -> None:
    """Keeps each row's first `kept` tokens, and moves them so that they end at `columns`."""
    if getattr(layer, "keys", None) is not None:
        length = min(columns, layer.sliding_window - 1) if layer.is_sliding else columns

        def moved(part: torch.Tensor, before: torch.Tensor | None) -> torch.Tensor:
            part = part if before is None else torch.cat([before, part], dim=2)
            result = part.new_zeros((*part.shape[:2], length, part.shape[3]))
            for row, (old, new) in enumerate(zip(held, kept, strict=True)):
                if count := min(new, length):
                    end = part.shape[2] - (old - new)
                    result[row, :, -count:] = part[row, :, end - count : end]
            return result

        key, value = before_window or (None, None)
        layer.keys, layer.values = moved(layer.keys, key), moved(layer.values, value)
    # Compressed rows go by a row's own tokens, and the model makes room for more as it needs.
    for name, rows in _streams(layer, "compressed_states").items():
        layer.compressed_states[name] = rows[:, :columns]
    _set_length(layer, columns)


def _set_length(layer: Any, columns: int) -> None:
    """Windows and states count the columns that they have seen, which are more than they hold."""
    if getattr(layer, "is_sliding", False):
        layer.cumulative_length = columns
    if hasattr(layer, "cumulative_length_linear"):
        layer.cumulative_length_linear.fill_(columns)


def _streams(layer: Any, attribute: str) -> dict[Any, torch.Tensor]:
    return {name: one for name, one in getattr(layer, attribute, {}).items() if one is not None}


def _conv_parts(tensors: Mapping[str, TensorSpec]) -> list[TensorSpec]:
    """In the order of transformers' channels, which is not the alphabet's."""
    order = ("conv", "conv_q", "conv_k", "conv_v", "conv_x", "conv_b", "conv_c")
    return [tensors[name] for name in order if name in tensors]
