"""What model families call things in config.json, and what they mean by leaving a field out."""

from typing import Any

SPELLINGS = {
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "num_attention_heads": ("n_head", "n_heads", "num_heads", "attention_heads"),
    "num_key_value_heads": ("num_kv_heads", "n_head_kv", "multi_query_group_num"),
    "hidden_size": ("n_embd", "n_embed", "d_model"),
    "head_dim": ("kv_channels",),
    "dtype": ("torch_dtype",),
}


def _usual(layers: int, hidden: int, heads: int, **more: Any) -> dict[str, Any]:
    return dict(num_hidden_layers=layers, hidden_size=hidden, num_attention_heads=heads, **more)


# A nested text_config leaves out whatever equals its family's default. With a
# `sliding_window_pattern` of n every n-th layer sees all tokens, and with 0 none does.
_ALL_SLIDE = {"sliding_window_pattern": 0}
_QWEN = {"use_sliding_window": False, "sliding_window": 4096, **_ALL_SLIDE}
_GEMMA = _usual(26, 2304, 8, num_key_value_heads=4, head_dim=256, sliding_window=4096)
_DEEPSEEK = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": _usual(32, 4096, 32),
    "mistral": _usual(32, 4096, 32, num_key_value_heads=8, sliding_window=4096, **_ALL_SLIDE),
    "mixtral": _usual(32, 4096, 32, num_key_value_heads=8, **_ALL_SLIDE),
    "ministral": _ALL_SLIDE,
    "phi3": _ALL_SLIDE,
    "starcoder2": _ALL_SLIDE,
    "qwen2": _usual(32, 4096, 32, max_window_layers=28, **_QWEN),
    "qwen3": _usual(32, 4096, 32, max_window_layers=28, head_dim=128, **_QWEN),
    "qwen3_moe": _usual(24, 2048, 32, num_key_value_heads=4, **_QWEN),
    "gemma": _usual(28, 3072, 16, num_key_value_heads=16, head_dim=256),
    "gemma2": _GEMMA | {"sliding_window_pattern": 2},
    "gemma3_text": _GEMMA | {"sliding_window_pattern": 6},
    "gpt2": _usual(12, 768, 12),
    "gpt_bigcode": {"multi_query": True},
    "falcon": _usual(32, 4544, 71, multi_query=True),
    "deepseek_v2": _DEEPSEEK,
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v32": _DEEPSEEK | {"index_head_dim": 128},
}

# What a spec cannot describe, by how the names of the fields that give it away begin.
UNSUPPORTED = {
    "state-space layers": ("mamba_", "ssm_", "state_size", "hybrid_override_pattern"),
    "recurrent layers": ("lru_width", "rescale_every", "qk_dim_factor"),
    "linear-attention layers": ("linear_attn_config", "linear_conv_kernel_dim", "attn_type_list"),
    "convolution layers": ("conv_L_cache", "sconv_kernel_size"),
    "an encoder and cross-attention": ("is_encoder_decoder", "add_cross_attention"),
    "cross-attention layers": ("cross_attention_layers",),
    "compressed attention": ("compress_rat",),
}

# What a spec can describe, but the usual fields would give wrongly. By how the name of the
# family, or of a field, begins.
IRREGULAR = {
    "sliding layers with heads of their own": (
        "mimo_v2",
        "swa_num_key_value_heads",
        "swa_head_dim",
    ),
    "two attentions in each layer": ("longcat_flash",),
    "an indexer in a section of its own": ("sparse_attention_config",),
}
