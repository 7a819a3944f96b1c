"""MiniMax-M1 insists on a cache class of its own, which keeps its states beside the layers."""

import functools
from typing import Any

import torch
from transformers import DynamicCache
from transformers.models.minimax.modeling_minimax import MiniMaxCache


class _StatesInLayers(MiniMaxCache):
    """Passes for that class, and keeps the states where every other family does."""

    __len__ = DynamicCache.__len__
    batch_repeat_interleave = DynamicCache.batch_repeat_interleave
    batch_select_indices = DynamicCache.batch_select_indices

    def get_linear_cache(self, layer_idx: int) -> torch.Tensor | None:
        return self.get_recurrent_state(layer_idx)

    def set_linear_cache(self, layer_idx: int, linear_cache: torch.Tensor) -> None:
        layer: Any = self.layers[layer_idx]
        layer.update_recurrent_state(linear_cache)
        layer.has_previous_state[0] = True

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """Its linear layers do not count their tokens, so an attention layer answers for them."""
        if self.is_linear[layer_idx]:
            layer_idx = len(self.layers) - 1 - self.is_linear[::-1].index(False)
        return DynamicCache.get_seq_length(self, layer_idx)


@functools.cache
def for_minimax(cache_class: type) -> type:
    return type(cache_class.__name__, (cache_class, _StatesInLayers), {})
