"""Fields that transformers renames, or works out from other fields, when it loads a config.json.

A published file and the same file saved again by transformers must read the same. So whatever
transformers would do to the one is done here to both.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any

from pdxfer.cache.layout.pretrained.config import Config, as_number
from pdxfer.cache.layout.pretrained.layer_types import (
    COMPRESSED_SPARSE,
    FULL,
    HEAVILY_COMPRESSED,
    INDEXED,
    SLIDING,
    layer_types,
    layers_with_rope,
    nas_attentions,
)
from pdxfer.errors import InvalidArgument, PdxferError

# Older names, which win over the newer ones. A dotted name is a field of a nested object.
_RENAMED = {
    "nemotron_h": {
        "mamba_n_groups": "n_groups",
        "mamba_d_conv": "conv_kernel",
        "mamba_expand": "expand",
        "mamba_chunk_size": "chunk_size",
        "mamba_conv_bias": "use_conv_bias",
    },
    "lfm2": {"block_ff_dim": "intermediate_size"},
    "dbrx": {"attn_config.kv_n_heads": "num_key_value_heads"},
    "mpt": {"attn_config.kv_n_heads": "num_key_value_heads"},
    "bailing_hybrid": {"short_conv_kernel_size": "linear_conv_kernel_dim"},
    "bloom": {"n_embed": "hidden_size"},
    "falcon": {"n_embed": "hidden_size", "n_head_kv": "num_kv_heads"},
    "minimax_m3_vl_text": {
        "sparse_attention_config.sparse_num_index_heads": "index_n_heads",
        "sparse_attention_config.sparse_index_dim": "index_head_dim",
        "sparse_attention_config.sparse_block_size": "index_block_size",
        "sparse_attention_config.sparse_topk_blocks": "index_topk_blocks",
        "sparse_attention_config.sparse_local_block": "index_local_blocks",
    },
} | {
    family: {
        "linear_attn_config.head_dim": "linear_head_dim",
        "linear_attn_config.num_heads": "linear_num_heads",
        "linear_attn_config.short_conv_kernel_size": "linear_conv_kernel_dim",
    }
    for family in ("kimi_linear", "glm5_next_text")
}


def with_one_spelling(config: Config) -> Config:
    """The configuration of a language model, with older fields put into their present form."""
    changes: dict[str, Any] = {}
    for older, newer in _RENAMED.get(config.family.name, {}).items():
        section, _, field = older.rpartition(".")
        if (
            value := (config.section(section) if section else config.fields).get(field)
        ) is not None:
            changes |= {newer: value} if section else {newer: value, older: None}
    config = config.replace(**changes)
    complete = _COMPLETIONS.get(config.family.name)
    return complete(config) if complete else config


def layer_overrides(config: Config) -> dict[int, dict[str, Any]]:
    """The fields in which single layers differ from the rest, by layer."""
    by_layer = config.section("per_layer_config")
    if not all(isinstance(fields, dict) for fields in by_layer.values()):
        raise InvalidArgument(f"per_layer_config of {config.title} must map layers to objects.")
    differing = {
        as_number(layer): {name: one for name, one in fields.items() if one != config.get(name)}
        for layer, fields in by_layer.items()
    }
    return {layer: fields for layer, fields in differing.items() if fields}


def implied_fields(config: Config) -> dict[str, Any]:
    """Changes to the fields, after which it does not matter whether a file spelled these out.

    A field that only repeats what follows from the others becomes None.
    """
    changes: dict[str, Any] = {}
    if not config.family.known:
        return changes
    for field, rule in _IMPLIED.items():
        with contextlib.suppress(PdxferError, TypeError):
            if config.get(field) is not None and config.get(field) in (rule(config), "auto"):
                changes[config.saved_name(field)] = None
    with contextlib.suppress(PdxferError):
        changes["per_layer_config"] = layer_overrides(config)
        if "no_rope_layers" in config.family.defaults:
            changes["no_rope_layers"] = [int(rope) for rope in layers_with_rope(config)]
    return changes


def indexer_types(config: Config) -> list[str]:
    """For each layer, "full" if it has an indexer, or "shared" if it uses an earlier layer's."""
    if (listed := config.by_layer("indexer_types")) is not None:
        return listed
    if isinstance(pattern := config.get("index_topk_pattern"), str):
        listed = ["shared" if letter == "S" else "full" for letter in pattern]
        return config.replace(indexer_types=listed).by_layer("indexer_types") or []
    if (listed := config.by_layer("index_topk_pattern")) is not None:
        return listed
    period = config.number("index_topk_freq", 0) or (4 if "hy_v4" in config.family.name else 1)
    offset = config.number("index_skip_topk_offset", 0)
    first = 1 if offset is None else offset - 1
    return ["shared" if max(at - first, 0) % period else "full" for at in range(config.layers)]


def _multi_query(config: Config) -> Config:
    heads = config.number("num_kv_heads") or config.need("num_attention_heads")
    one_head = config.flag("multi_query") and not config.flag("new_decoder_architecture")
    return config.replace(num_key_value_heads=1 if one_head else heads, num_kv_heads=None)


def _gemma(config: Config) -> Config:
    is_misnamed = config.get("hidden_act") == "gelu"
    return config.replace(hidden_act="gelu_pytorch_tanh") if is_misnamed else config


def _minimax_m2(config: Config) -> Config:
    if config.get("partial_rotary_factor") or not (rotated := config.number("rotary_dim")):
        return config
    return config.replace(partial_rotary_factor=rotated / config.need("head_dim"))


def _mimo_v2(config: Config) -> Config:
    before = config.number("sliding_window_size")  # it leaves out the token that is computed
    return config.replace(sliding_window=before + 1) if before else config


def _longcat(config: Config) -> Config:
    """Each of its layers has two attentions."""
    halves = config.number("num_hidden_layers") or 2 * config.need("num_layers")
    return config.replace(num_hidden_layers=halves, num_layers=None)


def _bailing(config: Config) -> Config:
    heads = config.need("num_attention_heads")
    head_dim = config.number("linear_head_dim") or config.need("head_dim")
    return config.replace(linear_num_heads=heads, linear_head_dim=head_dim)


def _olmo_hybrid(config: Config) -> Config:
    heads = config.need("num_attention_heads")
    key_heads = config.number("linear_num_key_heads") or heads
    key_dim = config.number("linear_key_head_dim")
    key_dim = key_dim or 3 * config.need("hidden_size") // (4 * key_heads)
    return config.replace(
        linear_num_key_heads=key_heads,
        linear_num_value_heads=config.number("linear_num_value_heads") or heads,
        linear_key_head_dim=key_dim,
        linear_value_head_dim=config.number("linear_value_head_dim") or 2 * key_dim,
    )


def _zamba2(config: Config) -> Config:
    """Its attention reads the hidden state and the embedding side by side."""
    return config.replace(
        head_dim=2 * config.need("hidden_size") // config.need("num_attention_heads")
    )


def _dbrx(config: Config) -> Config:
    return config.replace(num_key_value_heads=config.number("num_key_value_heads") or 1)


def _modernbert(config: Config) -> Config:
    """Its encoder's window reaches both ways, and the decoder keeps the half that looks back."""
    return config.replace(sliding_window=config.need("local_attention") // 2)


def _dots3(config: Config) -> Config:
    """Published files give the sliding layers' sizes in fields of their own."""
    if "per_layer_config" in config.given:
        return config
    head_dim = config.number("swa_head_dim") or 256
    unrotated = config.number("swa_qk_nope_head_dim") or 192
    own = {
        "kv_lora_rank": config.number("swa_kv_lora_rank") or 1024,
        "qk_rope_head_dim": config.number("swa_qk_rope_head_dim") or head_dim - unrotated,
    }
    kinds = layer_types(config) or []
    if config.flag("use_dsa") is not False:
        kinds = [INDEXED if kind == FULL else kind for kind in kinds]
    return config.replace(
        layer_types=kinds or None,
        sliding_window=config.get("sliding_window") or config.get("sliding_window_size") or 512,
        per_layer_config={at: own for at, kind in enumerate(kinds) if kind == SLIDING},
    )


def _nemotron_nas(config: Config) -> Config:
    heads = config.need("num_attention_heads")
    by_layer = {
        layer: {"num_key_value_heads": heads // attention.need("n_heads_in_group")}
        for layer, attention in enumerate(nas_attentions(config))
        if attention
    }
    return config.replace(per_layer_config=by_layer)


def _gemma4(config: Config) -> Config:
    """Its full layers have wider heads, which older files give in fields of their own."""
    older = dict.fromkeys(("global_head_dim", "num_global_key_value_heads"))
    if "per_layer_config" in config.given:
        return config.replace(**older)
    own = {"head_dim": config.number("global_head_dim") or 512}
    if config.flag("attention_k_eq_v") and (heads := config.number("num_global_key_value_heads")):
        own["num_key_value_heads"] = heads
    by_layer = {at: own for at, kind in enumerate(layer_types(config) or ()) if kind == FULL}
    return config.replace(per_layer_config=by_layer, **older)


def _deepseek_v4(config: Config) -> Config:
    rates = {
        COMPRESSED_SPARSE: config.number("compress_rate_csa") or 4,
        HEAVILY_COMPRESSED: config.number("compress_rate_hca") or 128,
    }
    rotated = (config.number("qk_rope_head_dim") or 0) / config.need("head_dim") or 64 / 512
    hashed = config.number("num_hash_layers", 0, 1024)
    mlps = ["hash_moe"] * (3 if hashed is None else hashed) + ["moe"] * config.layers
    scaling = config.section("rope_scaling")
    if "yarn" in (scaling.get("type"), scaling.get("rope_type")):
        scaling = {"attention_factor": 1} | scaling
    quantisation = config.section("quantization_config")
    if quantisation and config.get("expert_dtype"):
        quantisation = {"expert_dtype": config.get("expert_dtype")} | quantisation
    return config.replace(
        compress_rates=rates | config.section("compress_rates"),
        partial_rotary_factor=config.get("partial_rotary_factor") or rotated,
        mlp_layer_types=config.by_layer("mlp_layer_types") or mlps[: config.layers],
        rope_scaling=scaling,
        quantization_config=quantisation,
        compress_rate_csa=None,
        compress_rate_hca=None,
        qk_rope_head_dim=None,
        num_hash_layers=None,
    )


def _head_dim(config: Config) -> Any:
    if config.get("kv_lora_rank") and config.saved_name("head_dim") == "head_dim":
        return config.get("head_dim")  # transformers overwrites it, and MLA does not read it
    return config.need("hidden_size") // config.need("num_attention_heads")


def _mlp_layer_types(config: Config) -> list[str]:
    dense = config.number("first_k_dense_replace", 0)
    dense = 1 if dense is None else dense
    return ["dense" if layer < dense else "sparse" for layer in range(config.layers)]


def _moe_layers(config: Config) -> list[int]:
    step = config.need("interleave_moe_layer_step")
    return list(range(step - 1, config.layers, step))


def _mamba_d_head(config: Config) -> int:
    width = config.number("mamba_d_ssm") or config.need("mamba_expand") * config.need("hidden_size")
    return width // config.need("mamba_n_heads")


def _default_indexer_types(config: Config) -> list[str]:
    return indexer_types(config.replace(indexer_types=None))


_COMPLETIONS: dict[str, Callable[[Config], Config]] = {
    "bailing_hybrid": _bailing,
    "dbrx": _dbrx,
    "deepseek_v4": _deepseek_v4,
    "dots3_note_text": _dots3,
    "falcon": _multi_query,
    "gemma": _gemma,
    "gemma4_text": _gemma4,
    "gemma4_unified_text": _gemma4,
    "gpt_bigcode": _multi_query,
    "longcat_flash": _longcat,
    "mimo_v2_flash": _mimo_v2,
    "minimax_m2": _minimax_m2,
    "modernbert-decoder": _modernbert,
    "nemotron-nas": _nemotron_nas,
    "olmo_hybrid": _olmo_hybrid,
    "zamba2": _zamba2,
}
_IMPLIED: dict[str, Callable[[Config], Any]] = {
    "head_dim": _head_dim,
    "num_key_value_heads": lambda config: config.need("num_attention_heads"),
    "qk_head_dim": lambda config: config.need("qk_nope_head_dim") + config.need("qk_rope_head_dim"),
    "mlp_layer_types": _mlp_layer_types,
    "moe_layers": _moe_layers,
    "indexer_types": _default_indexer_types,
    "word_embed_proj_dim": lambda config: config.need("hidden_size"),
    "ffn_hidden_size": lambda config: 4 * config.need("hidden_size"),
    "mamba_d_head": _mamba_d_head,
    "mamba_dt_rank": lambda config: math.ceil(config.need("hidden_size") / 16),
    "time_step_rank": lambda config: math.ceil(config.need("hidden_size") / 16),
}
