"""Models with random weights, for what SmolLM2 lacks: heads that two ranks can share, a window."""

import torch
import transformers

SIZES = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": 20480,
    "max_position_embeddings": 4096,
    # With the usual small weights, the output hardly depends on the KV.
    "initializer_range": 0.1,
}
KINDS = {
    "llama": {},
    "gemma2": {
        "sliding_window": 48,
        "query_pre_attn_scalar": 64,
        "hidden_act": "gelu_pytorch_tanh",
    },
}


def tiny_model(folder, kind):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **KINDS[kind])
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / kind)
    return folder / kind
