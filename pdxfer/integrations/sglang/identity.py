"""What decides the values in the cache of the model that this SGLang process serves."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from sglang.srt import runtime_context

from pdxfer.cache.layout.pretrained.config_file import model_name
from pdxfer.cache.layout.pretrained.settings import settings_of

# SGLang writes these flags of its own into the model's configuration. They change no cached value.
_ADDED_BY_SGLANG = ("context_len", "encoder_only", "language_only", "language_model_only")
_MODEL_FLAGS = (
    "kv_cache_dtype",  # A pool holds both kinds of FP8 as uint8, so its own dtype is not enough.
    "indexer_kv_cache_dtype",
    "qsa_indexer_dtype",
    "modelopt_quant",
    "quantize_and_serve",
    "model_impl",
    "training_free_loop",
    "inkling2_loop_num_passes",
    "inkling2_loop_share_cache",
)


@dataclass(frozen=True)
class ModelIdentity:
    model: str
    revision: str | None
    settings: dict[str, str]
    draft: str | None
    """The draft model and how it is used, which decide the values of the draft's layers alone."""


def is_in_server() -> bool:
    """Whether this process has a server's arguments. A program that only uses a pool has none."""
    try:
        runtime_context.get_server_args()
    except ValueError:
        return False
    return True


def model_identity(model: str | None = None, draft_model: str | None = None) -> ModelIdentity:
    """The arguments replace the paths, for servers that load one model from different places.

    The name that the server gives to clients is not used: two models may be served under one.
    """
    config, flags = runtime_context.process_model_config(), runtime_context.get_model()
    # This configuration has `--json-model-override-args` applied.
    fields = {k: v for k, v in config.hf_config.to_dict().items() if k not in _ADDED_BY_SGLANG}
    from_flags = {
        "--dtype": str(config.dtype).removeprefix("torch."),
        "--quantization": config.quantization,
        "--quantization-param-path": _digest(flags.quantization_param_path),
        "--mm-process-config": runtime_context.get_mm().mm_process_config or None,
        "--load-format": "dummy" if flags.load_format == "dummy" else None,
        **{f"--{name.replace('_', '-')}": getattr(flags, name) for name in _MODEL_FLAGS},
    }
    settings = settings_of(fields) | {
        name: value if isinstance(value, str) else json.dumps(value, sort_keys=True)
        for name, value in from_flags.items()
        if value not in (None, "auto")
    }
    name = model or model_name(flags.model_path)
    return ModelIdentity(name, flags.revision, settings, _draft(flags.model_path, draft_model))


def _draft(model_path: str, name: str | None) -> str | None:
    flags = runtime_context.get_spec()
    if not flags.speculative_algorithm:
        return None
    path = flags.speculative_draft_model_path or model_path
    name = name or ("the model's own layers" if path == model_path else model_name(path))
    revision, dtype = flags.speculative_draft_model_revision, flags.speculative_draft_kv_cache_dtype
    return f"{flags.speculative_algorithm} with {name}, revision {revision}, KV dtype {dtype}"


def _digest(path: str | None) -> str | None:
    """A file of scales counts by its contents, since each host may keep it somewhere else."""
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()[:32] if path else None
