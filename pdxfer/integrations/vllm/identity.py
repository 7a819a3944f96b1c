"""What decides KV values under vLLM, beyond the model's name and the shape of its cache."""

import contextlib
import functools
import hashlib
import logging
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from vllm.config import ModelConfig, VllmConfig
from vllm.lora.request import LoRARequest

from pdxfer.cache.layout.pretrained.settings import settings_of
from pdxfer.errors import SpecMismatch
from pdxfer.integrations.vllm.settings import Settings

log = logging.getLogger(__name__)

# A server's defaults for media are not part of the hash that vLLM gives each item.
_MEDIA_OPTIONS = (
    "mm_processor_kwargs",
    "media_io_kwargs",
    "video_pruning_rate",
    "mm_encoder_attn_dtype",
)


def model_settings(config: VllmConfig, settings: Settings) -> dict[str, Any]:
    """The entries of `KVSpec.settings`, which peers compare and stored pages are keyed by.

    The model's config is read as vLLM resolved it, so `--hf-overrides` and `--hf-config-path`
    count by what they change, and not by where a file lies.
    """
    model = config.model_config
    found = _settings_of_model(model)
    found |= {name: getattr(model.multimodal_config, name, None) for name in _MEDIA_OPTIONS}
    found["dummy_weights"] = config.load_config.load_format == "dummy"
    if not settings.model:
        found["model_weights"] = model.model_weights
    if drafting := draft_of(config):
        draft, found["draft.method"] = drafting
        # An MTP draft is part of the target's checkpoint, whose name is compared already.
        name = "the target's own" if draft.model == model.model else draft.model
        found["draft"] = settings.draft_model or name
        found["draft.revision"] = draft.revision
        found |= {f"draft.{name}": value for name, value in _settings_of_model(draft).items()}
    return {name: value for name, value in found.items() if value}


def draft_of(config: VllmConfig) -> tuple[ModelConfig, str] | None:
    """The draft model and its method, if it has a KV cache. An n-gram drafter has none."""
    speculative = config.speculative_config
    if speculative and (speculative.use_eagle() or speculative.uses_draft_model()):
        return speculative.draft_model_config, speculative.method
    return None


def scales_of(config: VllmConfig, layer: object) -> dict[str, float]:
    """An attention layer's FP8 scales that are not 1. A 0 stands for one that differs by head."""
    is_split, scales = config.parallel_config.tensor_parallel_size > 1, {}
    for part in "kv":
        if is_split and _scales_by_head(layer, part):
            scales[part] = 0.0
        elif (scale := getattr(layer, f"_{part}_scale_float", 1.0)) != 1.0:
            scales[part] = scale
    return scales


def adapter_digest(lora: LoRARequest | None) -> str | None:
    """A hash of a LoRA adapter's files, or None if there are none that can be read.

    A name or a path can be given to other weights later, and differs between hosts.
    """
    if not lora:
        return None
    try:
        files = _adapter_files(lora.lora_int_id, lora.lora_path)
        # vLLM reads the files again only for a new id, or for an adapter that is loaded in place.
        changed = tuple(file.stat().st_mtime_ns for file in files) if lora.load_inplace else ()
        return _digest_files(lora.lora_int_id, files, changed) if files else None
    except OSError:
        return None


def check_adapter(ours: str | None, theirs: object) -> None:
    """A prefill of pdxfer 0.1.0 gives no digest, so only the adapter's name is compared."""
    if ours and theirs and ours != theirs:
        raise SpecMismatch(
            f"Prefill's LoRA adapter has the digest {theirs}, and this decode's adapter of the "
            f"same name has {ours}. Load the same files on both."
        )


def _scales_by_head(layer: object, part: str) -> bool:
    """vLLM's single number is then the largest of this rank's, which other ranks do not share."""
    quantization = getattr(getattr(layer, "quant_method", None), "quant_config", None)
    scheme = getattr(quantization, "kv_cache_scheme", None) or {}
    # A rank with one head has one scale either way, so only the checkpoint's scheme tells.
    scales = getattr(layer, f"_{part}_scale", None)
    return scheme.get("strategy") == "attn_head" or (torch.is_tensor(scales) and scales.numel() > 1)


def _settings_of_model(model: ModelConfig) -> dict[str, Any]:
    rope = getattr(model.hf_text_config, "rope_parameters", None) or {}
    short_context = rope.get("original_max_position_embeddings") or getattr(
        model.hf_text_config, "original_max_position_embeddings", model.max_model_len
    )
    return settings_of(model.hf_config.to_dict()) | {
        "architecture": model.architecture,
        "compute_dtype": str(model.dtype),
        "quantization": model.quantization,
        "online_quantization": model.quantization_config and repr(model.quantization_config),
        "code_revision": model.code_revision,
        "disable_sliding_window": model.disable_sliding_window,
        # vLLM picks LongRoPE's factors by the server's context length, for every position.
        "long_rope": rope.get("rope_type") == "longrope" and model.max_model_len > short_context,
    }


@functools.lru_cache(maxsize=4096)
def _adapter_files(lora_id: int, path: str) -> tuple[Path, ...]:
    folder = Path(path).expanduser()
    if not folder.is_dir():
        with contextlib.suppress(OSError, ValueError):  # It is not a hub name either.
            folder = Path(huggingface_hub.snapshot_download(path, local_files_only=True))
    files = sorted(folder.glob("adapter_*"))
    if not files:
        log.warning("The adapter at %r has no files to know it by, so it is not cached.", path)
    return tuple(files)


@functools.lru_cache(maxsize=4096)
def _digest_files(lora_id: int, files: tuple[Path, ...], changed: tuple[int, ...]) -> str:
    digest = hashlib.sha256()
    for file in files:
        with file.open("rb") as opened:
            digest.update(hashlib.file_digest(opened, "sha256").digest())
    return digest.hexdigest()[:32]
