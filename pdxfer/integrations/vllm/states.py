"""Cuts a state layer's cache, which vLLM gives as raw bytes, into tensors with a head axis.

Tensor parallelism splits each part of a state separately. With a tensor for each part, the sides
may differ in TP size and in the order of the convolution state.
"""

import math
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from vllm.config import VllmConfig

_GROUP_FIELDS = ("mamba_n_groups", "n_groups", "mamba_ngroups")
_KERNEL_FIELDS = ("conv_kernel_size", "conv_size", "L_cache")


class StatePart(NamedTuple):
    name: str
    tensor: torch.Tensor
    """[blocks, heads, rows, width], or [blocks, channels, rows] for a convolution state."""
    groups: int | None = None
    """Where TP splits it into fewer parts than there may be ranks, the number of parts."""


def state_parts(
    config: VllmConfig, spec: Any, cache: torch.Tensor, module: object
) -> list[StatePart]:
    states = list(_states_in(spec, cache))
    match spec.mamba_type.name, [state.dim() - 1 for state in states]:
        case "LINEAR", [3]:
            return [StatePart("ssm", states[0])]
        case "SHORT_CONV", [2]:
            return [StatePart("conv", _history(config, states[0], module))]
        case "MAMBA1", [2, 2]:
            conv = _history(config, states[0], module)
            return [StatePart("conv", conv), StatePart("ssm", states[1])]
        case "MAMBA2" | "GDN_ATTN" as kind, [2, 3]:
            conv, ssm = _history(config, states[0], module), states[1]
            values = ssm.size(1) * ssm.size(2)
            keys = (conv.size(1) - values) // 2
            if kind == "GDN_ATTN":
                parts = torch.split(conv, [keys, keys, values], dim=1)
                groups = None
            else:
                x, b, c = torch.split(conv, [values, keys, keys], dim=1)
                parts, groups = (b, c, x), _groups(config, keys // ssm.size(3))
            return [
                StatePart("conv_q", parts[0], groups),
                StatePart("conv_k", parts[1], groups),
                StatePart("conv_v", parts[2]),
                StatePart("ssm", ssm),
            ]
    # How TP splits these is unknown, so each rank's are one head, and other TP sizes are refused.
    return [
        StatePart(f"state{at}", state.view(len(state), 1, -1, state.size(-1)))
        for at, state in enumerate(states)
    ]


def _states_in(spec: Any, cache: torch.Tensor) -> Iterator[torch.Tensor]:
    """The states lie one after another in each block."""
    pages, offset = cache[:, 0, 0], 0
    for shape, dtype in zip(spec.shapes, spec.dtypes, strict=True):
        size = math.prod(shape) * dtype.itemsize
        yield pages[:, offset : offset + size].view(dtype).view(-1, *shape)
        offset += size + -size % getattr(spec, "state_alignment", 1)


def _history(config: VllmConfig, conv: torch.Tensor, module: object) -> torch.Tensor:
    """[blocks, channels, rows], less the rows in which speculation keeps its unverified tokens."""
    if os.environ.get("VLLM_SSM_CONV_STATE_LAYOUT") != "DS":
        conv = conv.transpose(1, 2)
    rows = conv.size(2) - config.num_speculative_tokens
    is_sure = any(getattr(module, field, None) == rows + 1 for field in _KERNEL_FIELDS)
    return conv[:, :, :rows] if is_sure else conv


def _groups(config: VllmConfig, on_this_rank: int) -> int | None:
    """Mamba 2's B and C groups. vLLM repeats them on several ranks if there are too few."""
    model, ranks = config.model_config.hf_text_config, config.parallel_config.tensor_parallel_size
    for field in _GROUP_FIELDS:
        if (groups := getattr(model, field, None)) and max(groups // ranks, 1) == on_this_rank:
            return int(groups)
    return None
