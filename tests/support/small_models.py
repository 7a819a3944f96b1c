"""Small models of real families, with seeded random weights."""

import contextlib

import torch
from transformers import AutoConfig, AutoModelForCausalLM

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
