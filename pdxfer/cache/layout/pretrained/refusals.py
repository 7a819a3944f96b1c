"""The configurations whose cache the reader cannot be sure of, and so refuses by name."""

import re
from typing import Any

from pdxfer.cache.layout.pretrained.config import Config, as_number
from pdxfer.cache.layout.pretrained.families import SPELLINGS
from pdxfer.cache.layout.pretrained.settings import is_ignored

# Families of transformers that cache something other than their usual fields suggest.
_FAMILIES = {
    "recurrent layers with a cache of their own kind": "recurrent_gemma rwkv xlstm zamba zaya",
    "convolutions inside its attention": "inkling_text inkling2_text inkling2_loop_text",
    "layers that run more than once": "dory hrm_text",
    "a memory in place of keys and values": "cpmant reformer xlm xlnet",
    "a diffusion decoder, which writes a whole canvas of tokens at once": "diffusion_gemma",
    "no cache of its own, since it drafts from another model's": (
        "gemma4_assistant gemma4_unified_assistant"
    ),
    "layers that share an indexer and its keys": "kolibri1_1",
    "several transformers, each with a cache of its own": "blt",
}
_REASONS = {name: what for what, names in _FAMILIES.items() for name in names.split()}

# Fields that give away such a cache in any family.
_FIELDS = {
    "is_encoder_decoder": "an encoder and cross-attention",
    "add_cross_attention": "an encoder and cross-attention",
    "cross_attention_layers": "cross-attention layers",
    "ple_layer_ids": "n-gram embeddings with a state of their own",
}

# The rest is for families that transformers does not have. These are the fields that the reader
# takes in their usual meaning, or that are known to leave the shape of the cache alone.
_UNDERSTOOD = re.compile(
    "|".join([*SPELLINGS, *(name for names in SPELLINGS.values() for name in names)])
    + r"""
    | layer_types | per_layer_config | attention_chunk_size | (use_)?sliding_window(_pattern)?
    | max_window_layers | multi_query(_attention)? | v_head_dim | (q|kv)_lora_rank
    | qk_(nope_|rope_)?head_dim | index_(head_dim|n_heads|topk) | indexer_types
    | num_kv_shared_layers | (n|topk)_group | norm_head | parallel_attn | use_logn_attn
    | .*(expert|moe|mlp|ffn|bias|norm|scal(e|ing|ar)|softcap|softmax|clip|rope|rotary).*
    | .*(multiplier|_gate|_eps|_act|_token|intermediate).*
    """,
    re.VERBOSE,
)
# Any other field with one of these words in its name may well change that shape.
_SUSPECT = re.compile(
    r"""
    kv | key | value | quer(y|ies) | head | group | gqa | mqa | mla | att(entio)?n | cache | window
    | swa_ | sliding | local | chunk | state | ssm | mamba | linear | conv | recur | lru | loop
    | steps | repeat | cycle | latent | _rank | compress | sparse | index | hybrid | cross | share
    | cla(_|$) | block_(config|type) | layers | layer_(pattern|map|ids|idx|indices)
    """,
    re.VERBOSE,
)


def check_readable(model: Config, outer: Config | None) -> None:
    for config in filter(None, (model, outer)):
        if what := _REASONS.get(config.family.name):
            raise config.refusal(what)
        for field, what in _FIELDS.items():
            if config.get(field):
                raise config.refusal(f"{what} ({field})")
    # Each multimodal family has a default language model of its own, which is seldom the default
    # of that language model's family.
    if outer and not model.given.keys() - {"dtype"}:
        raise outer.refusal("no text_config")
    if model.family.name == "mllama_text_model" and model.get("cross_attention_layers") is None:
        raise model.refusal("cross-attention layers")
    sources = model.by_layer("kv_source_layers") or ()
    if any(as_number(source) != layer for layer, source in enumerate(sources)):
        raise model.refusal("layers that use a part of another's cache (kv_source_layers)")
    if not model.family.known:
        _check_unknown_family(model)


def _check_unknown_family(model: Config) -> None:
    layers = model.layers
    for field, value in model.given.items():
        name = str(field).lower()
        if _is_off(value) or is_ignored(name) or _UNDERSTOOD.fullmatch(name):
            continue
        if (field, model.family.name) == ("block_configs", "nemotron-nas"):
            continue
        if _SUSPECT.search(name) or (isinstance(value, list) and len(value) == layers > 3):
            raise model.refusal(f"a field whose meaning pdxfer does not know ({field})")


def _is_off(value: Any) -> bool:
    return value is None or value is False or value in ([], {}, "")
