"""Works out which kind each layer is, from the many ways in which families say so.

The kinds have transformers' names. A rule here repeats what the family's configuration class
does when a file has no `layer_types`.
"""

from collections.abc import Callable, Sequence
from typing import Any

from pdxfer.cache.layout.pretrained.config import Config, as_number

FULL = "full_attention"
SLIDING = "sliding_attention"
CHUNKED = "chunked_attention"
INDEXED = "indexed_attention"
COMPRESSED_SPARSE = "compressed_sparse_attention"
HEAVILY_COMPRESSED = "heavily_compressed_attention"
LINEAR = "linear_attention"
"""Any layer with a recurrent state, Mamba's included."""
CONV = "conv"
HYBRID = "hybrid"
"""A recurrent state beside full attention."""
HYBRID_SLIDING = "hybrid_sliding"
NO_ATTENTION = "mlp"

_OLDER_NAMES = {
    "attention": FULL,
    "mamba": LINEAR,
    "deepseek_sparse_attention": INDEXED,
    "qwen_sparse_attention": INDEXED,
    "minimax_m3_sparse": INDEXED,
}

# The fields that the rules read, and that change nothing once the kinds are known.
PATTERN_FIELDS = frozenset(
    {
        "attn_layer_indices",
        "attn_type_list",
        "compress_ratios",
        "full_attention_interval",
        "full_attn_idxs",
        "hybrid_override_pattern",
        "layers_block_type",
        "max_window_layers",
        "sliding_window_pattern",
        "use_sliding_window",
    }
)

Rule = Callable[[Config], Sequence[str]]


def layer_types(config: Config) -> list[str] | None:
    """The kind of each layer, or None if neither the configuration nor a rule here says."""
    rule = _RULES.get(config.family.name)
    if config.family.name == "nemotron_h":
        kinds: Sequence[Any] = _nemotron_h(config)  # its list also gives the number of layers
    elif (listed := config.by_layer("layer_types")) is not None:
        kinds = listed
    elif rule:
        kinds = rule(config)
    elif config.family.known and config.saved_name("layer_types") not in config.family.defaults:
        kinds = _all(FULL)(config)
    else:
        return None
    kinds = [_OLDER_NAMES.get(str(kind), str(kind)) for kind in kinds]
    if config.family.name in _FULL_MEANS_INDEXED:
        kinds = [INDEXED if kind == FULL else kind for kind in kinds]
    if config.family.name.startswith("gemma4"):
        kinds = [*kinds[:-1], FULL]
    return list(kinds)


def _each(kind_of: Callable[[Config, int], str]) -> Rule:
    return lambda config: [kind_of(config, layer) for layer in range(config.layers)]


def _all(kind: str) -> Rule:
    return lambda config: [kind] * config.layers


def _repeated(*kinds: str) -> Rule:
    return _each(lambda _, layer: kinds[layer % len(kinds)])


def _every(period: int, field: str = "", rest: str = SLIDING, last: str = FULL) -> Rule:
    """Groups of `period` layers, or of as many as `field` says, that each end with `last`."""

    def kind_of(config: Config, layer: int) -> str:
        return rest if (layer + 1) % (config.number(field, 0) or period) else last

    return _each(kind_of)


def _all_slide(config: Config) -> list[str]:
    slides = config.get("sliding_window") and config.flag("use_sliding_window") is not False
    return [SLIDING if slides else FULL] * config.layers


def _later_layers_slide(config: Config) -> list[str]:
    first = config.number("max_window_layers", 0) or 0
    return [FULL if layer < first else kind for layer, kind in enumerate(_all_slide(config))]


def _qwen2_moe(config: Config) -> list[str]:
    end = config.number("max_window_layers", 0) or 0
    kinds = enumerate(_all_slide(config))
    return [FULL if layer % 2 or layer >= end else kind for layer, kind in kinds]


def layers_with_rope(config: Config) -> list[bool]:
    """Despite its name, `no_rope_layers` has a 1 for each layer that does have RoPE."""
    if config.get("no_rope_layers"):
        return [bool(entry) for entry in config.by_layer("no_rope_layers") or ()]
    period = config.number("no_rope_layer_interval") or 4
    return [bool((layer + 1) % period) for layer in range(config.layers)]


def _llama4(config: Config) -> list[str]:
    chunked = config.get("attention_chunk_size")
    return [CHUNKED if chunked and rope else FULL for rope in layers_with_rope(config)]


def _smollm3(config: Config) -> list[str]:
    pairs = zip(layers_with_rope(config), _all_slide(config), strict=True)
    return [FULL if rope else kind for rope, kind in pairs]


def _translated(config: Config, field: str, entries: Any, kinds: dict[Any, str]) -> list[str]:
    if not isinstance(entries, list | tuple | str):
        raise config.refusal(f"{entries!r:.80} as its {field}")
    for entry in entries:
        if not isinstance(entry, int | str) or entry not in kinds:
            raise config.refusal(f"{entry!r:.80} in its {field}")
    return [kinds[entry] for entry in entries]


def _nemotron_h(config: Config) -> list[str]:
    if listed := config.listed("layer_types"):
        return listed
    field, kinds = "hybrid_override_pattern", {"M": LINEAR, "*": FULL, "E": "moe", "-": "mlp"}
    return _translated(config, field, config.get(field) or "ME*-", kinds)


def _minimax(config: Config) -> Sequence[str]:
    if (entries := config.by_layer("attn_type_list")) is None:
        return (
            _repeated(FULL, LINEAR)(config)
            if config.family.name == "minimax"
            else _all(FULL)(config)
        )
    return _translated(config, "attn_type_list", entries, {0: LINEAR, 1: FULL})


def _minimax_m3(config: Config) -> list[str]:
    sparse = config.replace(**config.section("sparse_attention_config"))
    entries = sparse.by_layer("sparse_attention_freq") or [0] * config.layers
    return [INDEXED if entry else FULL for entry in entries]


def _deepseek_v4(config: Config) -> list[str]:
    if (ratios := config.by_layer("compress_ratios")) is None:
        ratios = [4 if layer > 2 and layer % 2 else 128 for layer in range(config.layers)]
    kinds = {0: SLIDING, 4: COMPRESSED_SPARSE, 128: HEAVILY_COMPRESSED}
    return _translated(config, "compress_ratios", [as_number(ratio) for ratio in ratios], kinds)


def _kimi_linear(config: Config, layer: int) -> str:
    listed = config.replace(**config.section("linear_attn_config")).listed("full_attn_layers")
    if listed is None:
        return FULL if layer and layer % 4 == 0 else LINEAR
    return FULL if layer + 1 in listed else LINEAR  # this list counts from 1


def _lfm2(config: Config, layer: int) -> str:
    listed = config.listed("full_attn_idxs")
    return FULL if listed is None or layer in listed else CONV


def _lfm3(_: Config, layer: int) -> str:
    return FULL if layer % 4 == 2 else SLIDING if layer and layer % 4 == 0 else CONV


def _bamba(config: Config, layer: int) -> str:
    return FULL if layer in (config.listed("attn_layer_indices") or ()) else LINEAR


def _beam(config: Config, layer: int) -> str:
    return SLIDING if (layer + 1) % 6 and layer < config.layers - 1 else FULL


def _cohere2_moe(config: Config, layer: int) -> str:
    dense = config.number("first_k_dense_replace", 0) or 0
    if layer < dense:
        return SLIDING if (layer + 1) % config.need("prefix_dense_sliding_window_pattern") else FULL
    return SLIDING if (layer - dense + 1) % config.need("sliding_window_pattern") else FULL


def _flint(config: Config, layer: int) -> str:
    return FULL if layer < 2 or layer % 4 == 1 or layer == config.layers - 1 else SLIDING


def _muse(config: Config, layer: int) -> str:
    return SLIDING if (config.layers - 1 - layer) % 4 else FULL


def nas_attentions(config: Config) -> list[Config | None]:
    """Each layer's attention in a model that was pruned by a search, or None where it has none."""
    attentions: list[Config | None] = []
    for block in config.by_layer("block_configs") or [None]:
        if not isinstance(block, dict):
            raise config.refusal("no block_configs")
        own = config.replace(**config.replace(**block).section("attention"))
        attentions.append(None if own.flag("no_op") or own.flag("replace_with_linear") else own)
    return attentions


def _nemotron_nas(config: Config) -> list[str]:
    return [FULL if attention else NO_ATTENTION for attention in nas_attentions(config)]


def _jamba(config: Config, layer: int) -> str:
    is_attention = layer % config.need("attn_layer_period") == config.number("attn_layer_offset", 0)
    return FULL if is_attention else LINEAR


def _mimo_v2(config: Config) -> list[str]:
    if (entries := config.by_layer("hybrid_layer_pattern")) is None:
        entries = [int(layer > 0 and (layer + 1) % 6 > 0) for layer in range(config.layers)]
    return _translated(config, "hybrid_layer_pattern", entries, {0: FULL, 1: SLIDING})


def _modernbert(config: Config, layer: int) -> str:
    return SLIDING if layer % (config.number("global_attn_every_n_layers") or 3) else FULL


def _exaone(config: Config) -> Sequence[str]:
    if not config.get("sliding_window"):
        return _all(FULL)(config)
    if isinstance(pattern := config.get("sliding_window_pattern"), str) and not pattern.isdecimal():
        kinds = _translated(config, "sliding_window_pattern", pattern, {"L": SLIDING, "G": FULL})
        return _repeated(*kinds or [FULL])(config)
    return _every(4, "sliding_window_pattern")(config)


_FULL_MEANS_INDEXED = ("qwen4_text", "qwen4_moe_text", "qwen4_exp_text", "glm5_next_text")

_FAMILIES_BY_RULE: list[tuple[Rule, str]] = [
    (_all(FULL), "cohere_compass_text laguna mellum step3p5"),
    (_all(INDEXED), "axk2 deepseek_v32 glm_moe_dsa hy_v4 hy_v4_vl_text mistral_large4_text"),
    (_all(LINEAR), "falcon_mamba granitemoehybrid mamba mamba2"),
    (_all(HYBRID), "falcon_h1 zaya"),
    (_all_slide, "ministral mistral mixtral phi3 qwen3_moe starcoder2"),
    (_later_layers_slide, "dots1 qwen2 qwen2_5_omni_text qwen2_5_vl_text qwen2_vl_text qwen3"),
    (_every(2), "gemma2 gpt_oss vaultgemma"),
    (_every(4), "olmo3"),
    (_every(5), "gemma3n_text kolibri1"),
    (_every(6), "gemma4_text gemma4_unified_text"),
    (_every(4, "sliding_window_pattern"), "cohere2"),
    (_every(6, "sliding_window_pattern"), "gemma3_text"),
    (_every(4, "global_attn_every_n_layers"), "afmoe"),
    (_every(4, "global_attention_every_n_layers"), "ergo"),
    (_repeated(FULL, SLIDING, SLIDING, SLIDING), "cwm granite_swa granitemoe_swa"),
    (_repeated(LINEAR, SLIDING, LINEAR, FULL, SLIDING), "lara_mini"),
    (_every(4, rest=LINEAR), "glm5_next_text olmo_hybrid"),
    (_every(4, "layer_group_size", rest=LINEAR), "bailing_hybrid"),
    (_every(4, "full_attention_interval", rest=LINEAR), "qwen3_5_moe_text qwen3_5_text qwen3_next"),
    (_every(4, "full_attention_interval", rest=LINEAR), "qwen4_exp_text qwen4_moe_text qwen4_text"),
    (_deepseek_v4, "deepseek_v4"),
    (_exaone, "exaone4 exaone_moe"),
    (_llama4, "llama4_text"),
    (_mimo_v2, "mimo_v2_flash"),
    (_minimax, "minimax minimax_m2"),
    (_minimax_m3, "minimax_m3_vl_text"),
    (_qwen2_moe, "qwen2_moe"),
    (_smollm3, "smollm3"),
    (_each(_bamba), "bamba"),
    (_each(_beam), "beam"),
    (_each(_cohere2_moe), "cohere2_moe"),
    (_each(_flint), "flint"),
    (_each(_muse), "muse_glimmer_text muse_spark_text"),
    (_nemotron_nas, "nemotron-nas"),
    (_each(_jamba), "jamba"),
    (_each(_kimi_linear), "kimi_linear"),
    (_each(_lfm2), "lfm2"),
    (_each(_lfm3), "lfm3"),
    (_each(_modernbert), "modernbert-decoder"),
]
_RULES = {name: rule for rule, names in _FAMILIES_BY_RULE for name in names.split()}
