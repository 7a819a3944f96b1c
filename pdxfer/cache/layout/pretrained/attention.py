"""What an attention layer caches: keys and values or a latent, an indexer, compressed rows."""

from typing import Any

from pdxfer.cache.layout.pretrained import layer_types as kinds
from pdxfer.cache.layout.pretrained import states
from pdxfer.cache.layout.pretrained.config import Config
from pdxfer.cache.layout.pretrained.implied import indexer_types
from pdxfer.cache.layout.pretrained.rope import with_one_rope
from pdxfer.cache.layout.spec import TensorSpec

COMPRESSED = "compressed"
"""How the name of a compressed table begins. Its ratio follows."""

# For each kind of layer, the field that holds its window.
_WINDOW_FIELDS = {
    kinds.FULL: None,
    kinds.INDEXED: None,
    kinds.HYBRID: None,
    kinds.SLIDING: "sliding_window",
    kinds.HYBRID_SLIDING: "sliding_window",
    kinds.COMPRESSED_SPARSE: "sliding_window",
    kinds.HEAVILY_COMPRESSED: "sliding_window",
    kinds.CHUNKED: "attention_chunk_size",
}


def window(config: Config, kind: str) -> int | None:
    is_compressed = kind in (kinds.COMPRESSED_SPARSE, kinds.HEAVILY_COMPRESSED)
    if kind not in _WINDOW_FIELDS or (is_compressed and config.family.name != "deepseek_v4"):
        raise config.refusal(f"{kind} layers (layer_types)")
    field = _WINDOW_FIELDS[kind]
    return (config.number(field, 0) or None) if field else None


def shape(config: Config, layer: int, kind: str, dtype: str) -> dict[str, Any]:
    """The fields of a spec whose layers all cache for each token what this one does."""
    if config.family.name == "deepseek_v4":  # its one head serves as both key and value
        return {"latent_dim": config.need("head_dim")}
    fields: dict[str, Any] = {}
    if _has_indexer(config, layer, kind) and not _pools_its_indexer(config):
        own = "float32" if config.family.name == "dots3_note_text" else dtype
        fields["side_tensors"] = (TensorSpec("indexer", config.need("index_head_dim"), own),)
    if latent := config.number("kv_lora_rank"):
        if (rotated := config.number("qk_rope_head_dim", 0)) is None:
            raise config.refusal("no qk_rope_head_dim")
        if config.family.name == "mistral_large4_text":  # a layer without RoPE caches no such part
            rotated *= kinds.layers_with_rope(config)[layer]
        return fields | {"latent_dim": latent + rotated}
    head_dim = _head_dim(config)
    if (v_head_dim := config.number("v_head_dim")) != head_dim:
        fields["v_head_dim"] = v_head_dim
    return fields | {"kv_heads": _kv_heads(config, kind), "head_dim": head_dim}


def compressed_tensors(
    config: Config, layer: int, kind: str, dtype: str, state_dtype: str
) -> tuple[TensorSpec, ...]:
    """The tensors with one row for several tokens.

    Each comes with a tail: a state that holds the last tokens, from which the next row is made.
    """

    def with_tail(name: str, ratio: int, width: int, tail: tuple[int, int]) -> list[TensorSpec]:
        return [
            TensorSpec(name, width, dtype, table=f"{COMPRESSED}{ratio}"),
            TensorSpec(f"{name}_tail", tail[1], state_dtype, table=states.TABLE, rows=tail[0]),
        ]

    tensors = []
    if kind in (kinds.COMPRESSED_SPARSE, kinds.HEAVILY_COMPRESSED):
        ratio = config.replace(**config.section("compress_rates")).need(kind)
        widths = {"compressor": config.need("head_dim")}
        # A sparse layer's rows overlap: each is made from two groups of tokens.
        groups = 2 if kind == kinds.COMPRESSED_SPARSE else 1
        if kind == kinds.COMPRESSED_SPARSE:
            widths["indexer"] = config.need("index_head_dim")
        for name, width in widths.items():  # the tail has a value and a gate for each group
            tensors += with_tail(name, ratio, width, (groups * ratio, 2 * groups * width))
    elif _has_indexer(config, layer, kind) and config.family.name == "glm5_next_text":
        ratio, width = config.need("index_kpool"), config.need("index_head_dim")
        tensors += with_tail("indexer", ratio, width, (ratio, 2 * width))
    elif _has_indexer(config, layer, kind) and _pools_its_indexer(config):
        ratio, width = config.need("indexer_compress_ratio"), config.need("indexer_head_dim")
        rope = with_one_rope(config)["rope_parameters"]
        rotated = int(_head_dim(config) * (rope.get("partial_rotary_factor") or 1))
        # The tail has each token's key, and the cosines and sines of its position.
        tensors += with_tail("indexer", ratio, width, (ratio, width + 2 * rotated))
    return tuple(tensors)


def _has_indexer(config: Config, layer: int, kind: str) -> bool:
    if "layer_types" in config.fields or not config.get("kv_lora_rank"):
        is_indexed = kind == kinds.INDEXED
    else:
        is_indexed = bool(config.get("index_head_dim"))
    return is_indexed and indexer_types(config)[layer] != "shared"


def _pools_its_indexer(config: Config) -> bool:
    return config.family.name.startswith(("qwen4", "glm5_next"))


def _kv_heads(config: Config, kind: str) -> int:
    heads = config.number("num_key_value_heads")
    if config.flag("multi_query") and not config.flag("new_decoder_architecture"):
        return 1
    if heads is None or config.flag("multi_query_attention") is False:
        return config.need("num_attention_heads")
    if config.family.name == "mimo_v2_flash" and kind == kinds.SLIDING:
        return config.number("swa_num_key_value_heads") or 2 * heads
    return heads


def _head_dim(config: Config) -> int:
    if head_dim := config.number("head_dim"):
        return head_dim
    hidden, heads = config.need("hidden_size"), config.need("num_attention_heads")
    if hidden % heads and not config.family.known:
        raise config.refusal(
            f"no head_dim, and its hidden_size {hidden} is no multiple of its {heads} heads"
        )
    return hidden // heads
