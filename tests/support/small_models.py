"""Small models of real families, with seeded random weights."""

import contextlib
import copy
import dataclasses

import torch
import transformers
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM

WINDOW = 12
_GQA = {"intermediate_size": 32, "num_key_value_heads": 2}
_SLIDING = _GQA | {"head_dim": 8, "sliding_window": WINDOW}
_MLA = {
    **{"intermediate_size": 32, "num_key_value_heads": 4, "first_k_dense_replace": 3},
    **{"kv_lora_rank": 24, "q_lora_rank": 16, "v_head_dim": 12},
    **{"qk_rope_head_dim": 8, "qk_nope_head_dim": 16},
}
MODELS = {
    "llama": ("llama", _GQA),
    "qwen3": ("qwen3", _GQA | {"head_dim": 24}),
    "falcon multi-query": ("falcon", {}),
    "mistral": ("mistral", _SLIDING),
    "gemma2": ("gemma2", _SLIDING),
    "deepseek_v2": ("deepseek_v2", _MLA),
    "deepseek_v3": ("deepseek_v3", _MLA),
}

# For each size, the names that families give it. The sizes differ wherever models allow that, so
# that a reader which takes one field for another gets a wrong shape.
_SIZES = {
    1: "n_group topk_group first_k_dense_replace num_dense_layers bos_token_id",
    2: """num_key_value_heads num_kv_heads num_experts_per_tok num_experts_per_token moe_topk moe_k
        linear_num_key_heads o_groups n_groups mamba_n_groups
        mamba_ngroups top_k_experts zero_expert_num swa_num_key_value_heads""",
    4: """num_attention_heads n_head n_heads num_heads decoder_attention_heads num_experts
        num_local_experts n_routed_experts moe_num_experts linear_num_value_heads attention_heads
        swa_num_attention_heads""",
    6: "num_hidden_layers n_layer n_layers num_layers decoder_layers layers linear_num_heads",
    8: """hidden_size_per_layer_input laurel_rank index_topk indexer_budget hc_lowrank rotary_dim
        mamba_n_heads mamba_num_heads n_mamba_heads qk_rope_head_dim""",
    10: "mamba_d_state ssm_state_size state_size",
    WINDOW: "sliding_window attention_chunk_size linear_key_head_dim linear_head_dim",
    16: """q_lora_rank o_lora_rank mamba_chunk_size chunk_size block_size mamba_head_dim
        qk_nope_head_dim swa_head_dim index_n_heads indexer_n_heads""",
    20: "linear_value_head_dim v_head_dim",
    24: "kv_lora_rank",
    32: """head_dim index_head_dim indexer_head_dim intermediate_size moe_intermediate_size n_inner
        shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp ffn_dim
        dense_intermediate_size moe_shared_expert_intermediate_size share_expert_dim dff
        ffn_hidden_size expert_ffn_hidden_size decoder_ffn_dim""",
    64: "hidden_size n_embd d_model embed_dim embedding_size word_embed_proj_dim",
    128: "mamba_d_ssm",
    256: "vocab_size vocab_size_per_layer_input max_position_embeddings n_positions",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()} | {
    "pad_token_id": 0,
    "eos_token_id": None,
    "initializer_range": 0.1,
    "tie_word_embeddings": False,
    "use_mamba_kernels": False,
    "is_decoder": True,
}
_SMALL_ENCODER = {
    **dict.fromkeys(("depth", "num_hidden_layers"), 1),
    **dict.fromkeys(("num_heads", "num_attention_heads", "num_key_value_heads"), 2),
    **dict.fromkeys(("hidden_size", "embed_dim", "intermediate_size"), 32),
    **dict.fromkeys(("deepstack_visual_indexes", "fullatt_block_indexes"), (0,)),
    "out_hidden_size": 64,
    "num_blocks": 1,
    "head_dim": 16,
}


def _multimodal_rope(*sections, **more):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}
    return {"rope_parameters": rope | more}


# What a family needs beside the sizes, to be built at all or to have each of its kinds of layer.
_NEEDS = {
    "bamba": {"attn_layer_indices": [2]},
    "chameleon": {"vocabulary_map": {"<image>": 255}, "vq_config": {"channel_multiplier": [1]}},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": _multimodal_rope(4, 6, 6)["rope_parameters"]}
    },
    "cosmos3_edge_text": _multimodal_rope(4, 6, 6),
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 64, "hidden_size": 64},
    },
    "deepseek_ocr2_text": {"head_dim": 16, "mlp_layer_types": ["dense"] * 6},
    "deepseek_v4": {"num_key_value_heads": 1},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {f"swa_{name}": 4 for name in ("num_attention_heads", "num_key_value_heads")}
    | {"swa_q_lora_rank": 16, "swa_kv_lora_rank": 40, "swa_head_dim": 24}
    | {"swa_qk_nope_head_dim": 16, "swa_v_head_dim": 20},
    "ernie4_5_vl_moe_text": {"moe_intermediate_size": [32, 32]} | _multimodal_rope(3, 3, 2),
    "gemma3n_text": {"num_hidden_layers": 10, "num_kv_shared_layers": 5},
    "gemma4_text": {"global_head_dim": 48, "num_hidden_layers": 12, "num_kv_shared_layers": 6},
    "glm4v_moe_text": _multimodal_rope(1, 1, 2),
    "glm4v_text": _multimodal_rope(2, 3, 3),
    "glm5_next_text": {"index_kpool": 4, "qk_rope_head_dim": 0},
    "glm_ocr_text": _multimodal_rope(2, 3, 3),
    "gpt_neo": {"attention_types": [[["global", "local"], 3]], "window_size": WINDOW},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 3},
    "helium": {"head_dim": 16},
    "hunyuan_vl_text": _multimodal_rope(4, 4, 4, 4),
    "hy_v4_vl_text": _multimodal_rope(1, 1, 2),
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2": {"full_attn_idxs": [2, 5]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 3},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 4},
    "minimax_m3_vl_text": {
        "index_block_size": 4,
        "index_n_heads": 2,
        "index_topk_blocks": 2,
        "sparse_attention_config": {"sparse_attention_freq": [0, 0, 1, 1, 1, 1]},
    },
    "moshi": {"sliding_window": 64},  # its first forward pass ignores the window
    "paddleocr_vl_text": _multimodal_rope(4, 6, 6),
    "qwen2_5_omni_text": _multimodal_rope(2, 3, 3),
    "qwen2_5_vl_text": _multimodal_rope(2, 3, 3),
    "qwen2_vl_text": _multimodal_rope(2, 3, 3),
    "qwen3_vl_text": _multimodal_rope(4, 6, 6),
    "qwen4_exp_text": {"indexer_kv_heads": 1, "indexer_compress_ratio": 4},
    "xmod": {"default_language": "en_XX"},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 3},
    "zaya": {"num_experts_per_tok": 1},
}


@contextlib.contextmanager
def one_thread():
    """As in the programs that tests start. More threads spin, which crawls on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def small_model(name, **changes):
    family, fields = MODELS.get(name, (name, {}))
    sizes = {"vocab_size": 256, "hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4}
    # With small or tied weights, a random model repeats one token whatever its cache holds.
    varied = {"initializer_range": 0.3, "tie_word_embeddings": False}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, **(sizes | varied | fields | changes))
    )
    model.generation_config.eos_token_id = None
    return model.eval()


def shrunk_config(model_type, **changes):
    """The family's default configuration, with every size that it has made small."""
    kind = CONFIG_MAPPING[model_type]
    if "text_config" not in kind.sub_configs:
        return shrunk_text_config(model_type, **changes)
    return kind(text_config=shrunk_text_config(model_type, **changes), **_small_encoders(kind))


def _small_encoders(kind):
    usual = kind()
    return {
        name: type(part)(**_own_fields(type(part), _SMALL_ENCODER))
        for name in kind.sub_configs
        if name != "text_config" and (part := getattr(usual, name)) is not None
    }


def shrunk_text_config(model_type, **changes):
    """The same for the language model alone, without the encoders of a multimodal family."""
    kind = text_config_class(model_type)
    encoders = _small_encoders(kind) if "vision_config" in kind.sub_configs else {}
    return kind(**copy.deepcopy(encoders | small_fields(kind) | changes))


def text_config_class(model_type):
    kind = CONFIG_MAPPING[model_type]
    return type(kind().text_config) if "text_config" in kind.sub_configs else kind


def small_fields(kind):
    fields = _own_fields(kind, _SMALL)
    if "kv_lora_rank" in fields:  # MLA has no groups of heads, and works out its head_dim
        fields.pop("head_dim", None)
        fields["num_key_value_heads"] = 4
    elif kind.model_type != "mimo_v2_flash":
        fields.pop("v_head_dim", None)
    return fields | _NEEDS.get(kind.model_type, {})


def model_of(config, dtype=torch.float32):
    auto = AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        auto = transformers.AutoModelForImageTextToText
    torch.manual_seed(0)
    if type(config) in auto._model_mapping:
        model = auto.from_config(config, dtype=dtype)
    else:
        model_class = getattr(transformers, type(config).__name__.replace("Config", "ForCausalLM"))
        model = model_class._from_config(config, dtype=dtype)
    model.generation_config.eos_token_id = None
    return model.eval()


def _own_fields(kind, values):
    names = {field.name for field in dataclasses.fields(kind)}
    return {
        name: list(value) if isinstance(value, tuple) else value
        for name, value in values.items()
        if name in names
    }
