"""The positions of models with multimodal RoPE, such as Qwen-VL.

An image takes fewer positions than tokens, so the text after it is at its token's number plus an
offset. transformers keeps that offset on the model, where it belongs to whichever prompt ran last.
Here each row of a cache has its own, and a transfer carries it along.

Blocks hold no offsets, so a prefix that comes from the tiered cache has none. `generate` works it
out from the whole prompt. For a bare forward pass, the process remembers the offsets of the
prefixes that it wrote to blocks, each by a digest of its last key, which depends on its position.
"""

import hashlib
import threading
from typing import Any

import torch
from transformers import PreTrainedModel

from pdxfer.errors import InvalidArgument

_MOST_REMEMBERED = 1 << 16
_remembered: dict[bytes, int] = {}
_lock = threading.Lock()


def has_offsets(model: PreTrainedModel) -> bool:
    return hasattr(model.base_model, "rope_deltas")


def forget_offsets(module: Any) -> None:
    """Drops the offsets that a module has kept, which belong to the last prompt that it ran."""
    if hasattr(module, "rope_deltas"):
        module.rope_deltas = None


def offset_after(position_ids: torch.Tensor | None, row: int, at: int, token: int) -> int | None:
    """The offset after a row's token number `token`, which is at index `at` of a forward pass.

    None inside an image, whose tokens differ in their positions of time, height and width.
    """
    if position_ids is None:
        return 0
    of_token = position_ids[..., row % position_ids.shape[-2], at]
    position, *others = set(of_token.flatten()[-3:].tolist())
    return None if others else int(position) - token


def remember(last_key: torch.Tensor, tokens: int, offset: int) -> None:
    digest = _digest(last_key, tokens)
    with _lock:
        _remembered.pop(digest, None)
        _remembered[digest] = offset
        if len(_remembered) > _MOST_REMEMBERED:
            del _remembered[next(iter(_remembered))]


def recall(last_key: torch.Tensor, tokens: int) -> int | None:
    return _remembered.get(_digest(last_key, tokens))


def unknown_positions() -> InvalidArgument:
    return InvalidArgument(
        "This model's positions depend on all the images in the prompt, and this call does not "
        "show them. Call generate(**inputs, **cache.kwargs) with the whole prompt and its image "
        "inputs, or give the model position_ids."
    )


def _digest(last_key: torch.Tensor, tokens: int) -> bytes:
    raw = last_key.detach().cpu().contiguous().view(torch.uint8).numpy().tobytes()
    return hashlib.sha256(raw + tokens.to_bytes(4)).digest()[:16]
