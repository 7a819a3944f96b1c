"""The spec of a loaded model, and the check that a pool fits the model."""

import weakref
from collections import Counter
from typing import Any

import torch
from transformers import DynamicCache, PreTrainedModel

from pdxfer.cache.layout.pretrained.config_file import model_name, plain_subfolder
from pdxfer.cache.layout.pretrained.derive import spec_from_config
from pdxfer.cache.layout.pretrained.settings import settings_of
from pdxfer.cache.layout.spec import MAX_TOKENS, KVSpec
from pdxfer.cache.pool import KVPool
from pdxfer.errors import InvalidArgument, SpecMismatch, Unsupported
from pdxfer.integrations.transformers import identity
from pdxfer.integrations.transformers.hooks import parameter_names
from pdxfer.integrations.transformers.layers import why_unusable

# A cache is made for each request, so each model remembers what it was when a pool last fitted.
_fitted: weakref.WeakKeyDictionary[KVPool, weakref.WeakKeyDictionary[PreTrainedModel, object]]
_fitted = weakref.WeakKeyDictionary()


def spec_of(model: torch.nn.Module, /, *, subfolder: str = "", **fields: Any) -> KVSpec:
    """The spec of a loaded model, in its dtype. Refuses one that cannot be resumed exactly.

    Pass the `subfolder` and `revision` that the model was loaded from, which transformers does not
    record. Without them the spec is still safe, but equals no spec from `KVSpec.from_pretrained`.
    """
    model = unwrapped(model)
    if "settings" not in fields:
        fields["settings"] = identity.model_settings(
            model,
            revision=fields.get("revision"),
            subfolder=plain_subfolder(subfolder),
            renamed=bool(fields.get("model")),
        )
    return _spec(model, fields)


def unwrapped(model: Any) -> PreTrainedModel:
    """The model inside the wrappers of `torch.compile` and PEFT."""
    while not isinstance(model, PreTrainedModel):
        if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
            raise Unsupported("A model with learned prompts caches tokens that no request has.")
        if hasattr(model, "_orig_mod"):
            model = model._orig_mod
        elif hasattr(model, "get_base_model"):
            model = model.get_base_model()
        else:
            raise InvalidArgument(
                f"The model is a {type(model).__name__}, not one of transformers."
            )
    return model


def title_of(model: PreTrainedModel) -> str:
    return f"{type(model).__name__} ({model.config.model_type})"


def cache_keyword(model: PreTrainedModel) -> str:
    """What this version of transformers calls the cache. Empty if the model takes none."""
    parameters = parameter_names(model)
    names = ("cache", "past_key_values", "cache_params")
    return next((name for name in names if name in parameters), "")


def latent_rank(model: PreTrainedModel, layer: int) -> int:
    """How much of a layer's latent transformers keeps as keys. Zero if it does not split it."""
    config: Any = model.config.get_text_config(decoder=True)
    if getattr(config, "is_heterogeneous", False):
        config = config.per_layer_config[layer]
    return getattr(config, "kv_lora_rank", 0)


def check_fits(model: PreTrainedModel, pool: KVPool) -> None:
    """Refuses a pool whose blocks would not hold this model's cache, or hold another model's."""
    config = model.config.to_dict()
    seen = _fitted.setdefault(pool, weakref.WeakKeyDictionary())
    if seen.get(model) == (config, model.dtype):
        return
    spec, own = pool.spec, _spec(model, {})
    if spec.opaque or pool.shard.tp_size * pool.shard.dcp_size > 1:
        raise Unsupported(
            "transformers needs whole layers in HND or NHD, and the pool has the layout "
            f"{spec.layout} and {pool.shard!r}."
        )

    def differ(what: str, pools: object, models: object) -> SpecMismatch:
        return SpecMismatch(
            f"The pool has {what} {pools}, and {title_of(model)} needs {models}. "
            "Make the pool from spec_of(model)."
        )

    if pool.layers != range(own.layers):
        raise differ("the layers", pool.layers, range(own.layers))
    if spec.dtype != own.dtype:
        raise differ("dtype", spec.dtype, own.dtype)
    for layer in pool.layers:
        held, needed = _tensors(spec, layer), _tensors(own, layer)
        if held != needed:
            raise differ(f"in layer {layer}", held, needed)
        for tensor in spec.layer(layer).tensors:
            table, window = spec.table(spec.table_of(layer, tensor)), own.layer(layer).window
            if (table.window or MAX_TOKENS) < (window or MAX_TOKENS) or table.chunked:
                raise differ(f"in layer {layer} the window", table.window, window or "all tokens")
    if difference := _differing_setting(model, spec):
        raise differ(*difference)
    seen[model] = config, model.dtype


def _spec(model: PreTrainedModel, fields: dict[str, Any]) -> KVSpec:
    name = model_name(model.name_or_path or "") or model.config.model_type
    dtype = {"dtype": _compute_dtype(model)}
    spec = spec_from_config(name, model.config.to_dict() | dtype, dtype | fields)
    if not cache_keyword(model) or not model.can_generate():
        why: str | None = "it does not generate from a cache"
    else:
        why = why_unusable(DynamicCache(config=model.config).layers, spec)
    if why:
        raise Unsupported(f"{title_of(model)} cannot be resumed exactly: {why}.")
    return spec


def _compute_dtype(model: PreTrainedModel) -> torch.dtype:
    """That of most weights. `model.dtype` is the first weight's, which some keep in float32."""
    counts: Counter[torch.dtype] = Counter()
    for weight in model.parameters():
        if weight.is_floating_point() and weight.element_size() > 1:
            counts[weight.dtype] += weight.numel()
    return max(counts, key=counts.__getitem__, default=model.dtype)


def _tensors(spec: KVSpec, layer: int) -> dict[str, str]:
    """What matters of each tensor, whatever its table is called."""
    described = {}
    for tensor in spec.layer(layer).tensors:
        ratio = spec.table(spec.table_of(layer, tensor)).ratio
        sizes = {"heads": tensor.heads, "rows": tensor.rows, "width": tensor.width, "ratio": ratio}
        words = [f"{name} {size}" for name, size in sizes.items() if size]
        described[tensor.name] = ", ".join([*words, str(tensor.dtype)])
    return described


def _differing_setting(model: PreTrainedModel, spec: KVSpec) -> tuple[str, object, object] | None:
    """Weights and adapters are left out: a caller may change them, and tell `TieredCache` so.

    So are settings that the caller added to the spec, of which the model knows nothing.
    """
    if spec.settings is None or "model_type" not in spec.settings:
        return None
    loaded = settings_of(model.config.to_dict())
    folder = identity.model_folder(model, spec.revision, spec.settings.get("subfolder", ""))
    written = identity.config_settings(model, folder)
    for name, value in loaded.items():
        pools = spec.settings.get(name)
        if pools is not None and pools not in (value, written.get(name)):
            return f"the setting {name}", repr(pools), repr(value)
    return None
