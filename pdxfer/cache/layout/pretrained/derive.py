"""Works out a model's cache from its configuration, without the model's code."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from pdxfer.cache.layout.pretrained.config_file import plain_subfolder, read_config
from pdxfer.cache.layout.pretrained.refusals import DEFAULTS, IRREGULAR, SPELLINGS, UNSUPPORTED
from pdxfer.cache.layout.pretrained.settings import settings_of
from pdxfer.cache.layout.spec import MAX_LAYERS, KVSpec, LayerSpec, TensorSpec
from pdxfer.checks import whole_number
from pdxfer.errors import InvalidArgument, Unsupported

_NESTS = ("text_config", "llm_config", "language_config")
# The field that holds the window, for each kind of layer whose state is one row a token.
_WINDOW_FIELDS = {
    "full_attention": None,
    "attention": None,
    "indexed_attention": None,
    "deepseek_sparse_attention": None,
    "sliding_attention": "sliding_window",
    "chunked_attention": "attention_chunk_size",
}


def read_spec(source: str | os.PathLike[str], subfolder: str, fields: Mapping[str, Any]) -> KVSpec:
    """The work of `KVSpec.from_pretrained`."""
    subfolder = plain_subfolder(subfolder)
    name, config = read_config(source, fields.get("revision"), subfolder)
    settings = settings_of(config) | ({"subfolder": subfolder} if subfolder else {})
    return spec_from_config(name, config, {"settings": settings, **fields})


def spec_from_config(name: str, config: Mapping[str, Any], overrides: Mapping[str, Any]) -> KVSpec:
    """`overrides` are KVSpec's fields, and win over the configuration."""
    known = [field.name for field in dataclasses.fields(KVSpec)]
    if unknown := sorted(set(overrides) - set(known)):
        raise InvalidArgument(f"A spec has no field {unknown[0]}. It has {', '.join(known)}.")
    model = _Config.of_decoder(name, config)
    fields: dict[str, Any] = {"model": name, "dtype": model.get("dtype") or "float32"}
    fields |= {field: value for field, value in overrides.items() if value is not None}
    layers = [model.of_layer(layer) for layer in range(_cached_layers(model))]
    shapes = [_shape(layer, number, fields["dtype"]) for number, layer in enumerate(layers)]
    windows = [_window(layer, number) for number, layer in enumerate(layers)]
    several_windows = len(set(windows) - {None}) > 1

    def tensors(shape: dict[str, Any]) -> tuple[TensorSpec, ...]:
        alone: dict[str, Any] = {"layers": 1, "layer_specs": {}, "tensor_scales": {}}
        return tuple(KVSpec(**(shape | fields | alone)).layer(0).tensors)

    layer_specs = {
        layer: LayerSpec(
            () if shape == shapes[0] else tensors(shape),
            window,
            f"window{window}" if window and several_windows else "",
        )
        for layer, (shape, window) in enumerate(zip(shapes, windows, strict=True))
        if window or shape != shapes[0]
    }
    found: dict[str, Any] = {"layers": len(layers), "layer_specs": layer_specs}
    return KVSpec(**(found | shapes[0] | fields))


class _Config:
    """A configuration's fields under their usual names, with the family's defaults."""

    def __init__(self, title: str, fields: Mapping[str, Any]) -> None:
        self.title, self._fields = title, fields

    @classmethod
    def of_decoder(cls, name: str, outer: Mapping[str, Any]) -> "_Config":
        inner = next((outer[nest] for nest in _NESTS if isinstance(outer.get(nest), dict)), outer)
        family = str(inner.get("model_type") or outer.get("model_type") or "no model_type")
        title = f"{name} ({family})"
        present = [field for field, value in (*outer.items(), *inner.items()) if value]
        if what := _marked(UNSUPPORTED, present):
            raise _unsupported(title, what)
        if what := _marked(IRREGULAR, [family, *present]):
            raise Unsupported(f"{title} has {what}. Describe its cache with KVSpec(...).")
        fields = dict(inner)
        for usual, others in SPELLINGS.items():
            given = [fields[field] for field in (usual, *others) if fields.get(field) is not None]
            fields |= {usual: given[0]} if given else {}
        if isinstance(attention := fields.get("attn_config"), dict):  # MPT and DBRX
            fields.setdefault("num_key_value_heads", attention.get("kv_n_heads"))
        fields["dtype"] = fields.get("dtype") or outer.get("dtype") or outer.get("torch_dtype")
        return cls(title, DEFAULTS.get(family, {}) | fields)

    def of_layer(self, layer: int) -> "_Config":
        by_layer = self.get("per_layer_config") or {}
        if not isinstance(by_layer, dict) or not all(type(v) is dict for v in by_layer.values()):
            raise InvalidArgument(f"per_layer_config of {self.title} must map layers to objects.")
        own = (fields for key, fields in by_layer.items() if _as_number(key) == layer)
        return _Config(self.title, {**self._fields, **next(own, {})})

    def get(self, field: str) -> Any:
        return self._fields.get(field)

    def number(self, field: str, least: int = 1, most: int | None = None) -> int | None:
        if (value := self.get(field)) is None:
            return None
        return whole_number(f"{field} of {self.title}", _as_number(value), least, most)

    def need(self, field: str, most: int | None = None) -> int:
        if (number := self.number(field, most=most)) is None:
            raise Unsupported(
                f"The configuration of {self.title} has no {field}, so its cache cannot be worked "
                "out. Describe it with KVSpec(...)."
            )
        return number

    def flag(self, field: str) -> bool | None:
        if (value := self.get(field)) not in (None, True, False):
            raise InvalidArgument(f"{field} of {self.title} is {value!r}, not true or false.")
        return None if value is None else bool(value)

    def entry(self, field: str, layer: int) -> Any:
        """A layer's entry in a list that has one for each, or None without the list."""
        if (entries := self.get(field)) is None:
            return None
        if not isinstance(entries, list | tuple) or len(entries) < self.need("num_hidden_layers"):
            raise InvalidArgument(
                f"{field} of {self.title} is {entries!r:.200}, and must have an entry for each of "
                f"its {self.need('num_hidden_layers')} layers."
            )
        return entries[layer]


def _cached_layers(model: _Config) -> int:
    """The last layers of some models read an earlier layer's cache, and keep none."""
    layers = model.need("num_hidden_layers", MAX_LAYERS)
    sources = [_as_number(model.entry("kv_source_layers", layer)) for layer in range(layers)]
    if any(source not in (None, layer) for layer, source in enumerate(sources)):
        raise _unsupported(model.title, "layers without a cache among the rest (kv_source_layers)")
    return layers - (model.number("num_kv_shared_layers", 0, layers - 1) or 0)


def _shape(layer: _Config, number: int, dtype: Any) -> dict[str, Any]:
    """The fields of a spec whose layers are all like this one."""
    shape: dict[str, Any] = {}
    if (width := layer.number("index_head_dim")) and _has_indexer(layer, number):
        shape["side_tensors"] = (TensorSpec("indexer", width, dtype),)
    if latent := layer.number("kv_lora_rank"):
        return shape | {"latent_dim": latent + layer.need("qk_rope_head_dim")}
    heads = layer.need("num_attention_heads")
    if layer.flag("multi_query") and not layer.flag("new_decoder_architecture"):
        shape["kv_heads"] = 1
    else:
        shape["kv_heads"] = layer.number("num_key_value_heads") or heads
    if not (head_dim := layer.number("head_dim")):
        head_dim, rest = divmod(hidden := layer.need("hidden_size"), heads)
        if rest:
            raise Unsupported(
                f"{layer.title} has no head_dim, and its hidden_size {hidden} is no multiple of "
                f"its {heads} heads. Describe its cache with KVSpec(...)."
            )
    if _layer_type(layer, number) == "full_attention" and layer.get("global_head_dim"):  # Gemma 4
        head_dim = layer.need("global_head_dim")
        if layer.flag("attention_k_eq_v"):
            shape["kv_heads"] = layer.number("num_global_key_value_heads") or shape["kv_heads"]
    if (v_head_dim := layer.number("v_head_dim")) != head_dim:
        shape["v_head_dim"] = v_head_dim
    return shape | {"head_dim": head_dim}


def _has_indexer(layer: _Config, number: int) -> bool:
    if layer.get("kv_lora_rank"):
        return bool(layer.entry("indexer_types", number) != "shared")
    return bool(layer.entry("layer_types", number) != "full_attention")


def _window(layer: _Config, number: int) -> int | None:
    kind = _layer_type(layer, number)
    if kind not in _WINDOW_FIELDS:
        raise _unsupported(layer.title, f"{kind} layers (layer_types)")
    field = _WINDOW_FIELDS[kind]
    return (layer.number(field, 0) or None) if field else None


def _layer_type(layer: _Config, number: int) -> str:
    """Where a family's pattern is unknown, a layer counts as full: that sends more, never less."""
    if listed := layer.entry("layer_types", number):
        return str(listed)
    pattern = _as_number(layer.get("sliding_window_pattern"))
    slides = (
        isinstance(pattern, int)
        and (not pattern or (number + 1) % pattern)
        and layer.flag("use_sliding_window") is not False
        and number >= (layer.number("max_window_layers", 0) or 0)
    )
    return "sliding_attention" if slides else "full_attention"


def _as_number(value: Any) -> Any:
    """32 for "32" and 32.0, which tools that rewrite JSON leave behind."""
    if isinstance(value, str) and value.strip().isdecimal() and len(value) < 20:
        return int(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _marked(table: Mapping[str, tuple[str, ...]], names: list[str]) -> str | None:
    """The first of a table's entries that one of the names gives away."""
    found = (f"{what} ({name})" for what in table for name in names if name.startswith(table[what]))
    return next(found, None)


def _unsupported(title: str, what: str) -> Unsupported:
    return Unsupported(f"{title} has {what}, whose state a KVSpec cannot describe.")
