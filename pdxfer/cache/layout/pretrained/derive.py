"""Works out a model's cache from its configuration, without the model's code."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pdxfer.cache.layout.pretrained import attention, states
from pdxfer.cache.layout.pretrained import layer_types as kinds
from pdxfer.cache.layout.pretrained.config import Config, split_decoder
from pdxfer.cache.layout.pretrained.config_file import plain_subfolder, read_config, weights_dtype
from pdxfer.cache.layout.pretrained.implied import layer_overrides, with_one_spelling
from pdxfer.cache.layout.pretrained.refusals import check_readable
from pdxfer.cache.layout.pretrained.settings import settings_of
from pdxfer.cache.layout.spec import KVSpec, LayerSpec, TableSpec, TensorSpec
from pdxfer.checks import dtype_name
from pdxfer.errors import InvalidArgument, Unsupported

_WITH_STATE = (kinds.LINEAR, kinds.CONV, kinds.HYBRID, kinds.HYBRID_SLIDING)
_WITHOUT_ATTENTION = (kinds.LINEAR, kinds.CONV, kinds.NO_ATTENTION, "moe")


@dataclass(frozen=True)
class _Layer:
    """What one layer caches."""

    shape: dict[str, Any]
    """The fields of a spec whose layers all have this one's keys and values. May be empty."""
    window: int | None
    more: tuple[TensorSpec, ...]
    """The tensors that `shape` cannot describe."""


def read_spec(source: str | os.PathLike[str], subfolder: str, fields: Mapping[str, Any]) -> KVSpec:
    """The work of `KVSpec.from_pretrained`."""
    subfolder = plain_subfolder(subfolder)
    name, config = read_config(source, fields.get("revision"), subfolder)
    settings = settings_of(config) | ({"subfolder": subfolder} if subfolder else {})
    if not any(_written_dtypes(*split_decoder(name, config))):
        config["dtype"] = weights_dtype(name, subfolder)
    return spec_from_config(name, config, {"settings": settings, **fields})


def spec_from_config(name: str, config: Mapping[str, Any], overrides: Mapping[str, Any]) -> KVSpec:
    """`overrides` are KVSpec's fields, and win over the configuration."""
    known = [field.name for field in dataclasses.fields(KVSpec)]
    if unknown := sorted(set(overrides) - set(known)):
        raise InvalidArgument(f"A spec has no field {unknown[0]}. It has {', '.join(known)}.")
    model, outer = split_decoder(name, config)
    check_readable(model, outer)
    model = with_one_spelling(model)
    fields = {field: value for field, value in overrides.items() if value is not None}
    fields = {"model": name, "dtype": fields.get("dtype") or _dtype(model, outer)} | fields
    dtype = dtype_name(fields["dtype"])
    # An 8-bit cache quantises keys and values, and leaves states as the model computes them.
    state_dtype = _dtype(model, outer) if "8" in dtype else dtype
    layers = _layers(model, dtype, state_dtype)
    if not any(layer.shape or layer.more for layer in layers):
        raise model.refusal("no layer that keeps a cache")
    usual = next((layer.shape for layer in layers if layer.shape), {})
    several_windows = len({layer.window for layer in layers} - {None}) > 1

    def layer_spec(layer: _Layer) -> LayerSpec:
        if not (layer.shape or layer.more):
            return LayerSpec(cached=False)
        table = f"window{layer.window}" if layer.window and several_windows else ""
        if layer.shape == usual and not layer.more:
            return LayerSpec((), layer.window, table)
        return LayerSpec((*_tensors(layer.shape, fields), *layer.more), layer.window, table)

    layer_specs = {number: layer_spec(layer) for number, layer in enumerate(layers)}
    found: dict[str, Any] = {
        "layers": len(layers),
        "layer_specs": {number: one for number, one in layer_specs.items() if one != LayerSpec()},
        "table_specs": {
            tensor.table: _table_spec(tensor)
            for layer in layers
            for tensor in layer.more
            if tensor.table
        },
    }
    return KVSpec(**(found | usual | fields))


def _layers(model: Config, dtype: str, state_dtype: str) -> list[_Layer]:
    layer_kinds = kinds.layer_types(model)
    if layer_kinds is None and model.family.known:
        raise model.refusal("no layer_types")
    # Counting a layer as full sends more than it may need, and never less.
    layer_kinds = layer_kinds or [kinds.FULL] * model.layers
    model = model.replace(num_hidden_layers=len(layer_kinds))
    # The last layers of some models read an earlier layer's cache, and keep none.
    sharing = model.number("num_kv_shared_layers", 0, model.layers - 1) or 0
    overrides, layers = layer_overrides(model), []
    for number, kind in enumerate(layer_kinds[: model.layers - sharing]):
        config = model.replace(**overrides[number]) if number in overrides else model
        state = states.state_tensors(config, kind, state_dtype) if kind in _WITH_STATE else ()
        if kind in _WITHOUT_ATTENTION:
            layers.append(_Layer({}, None, state))
            continue
        window = attention.window(config, kind)
        shape = attention.shape(config, number, kind, dtype)
        compressed = attention.compressed_tensors(config, number, kind, dtype, state_dtype)
        layers.append(_Layer(shape, window, (*compressed, *state)))
    return layers


def _tensors(shape: dict[str, Any], fields: Mapping[str, Any]) -> tuple[TensorSpec, ...]:
    """The tensors of a shape, with the caller's `scales` and the like."""
    if not shape:
        return ()
    alone = {"layers": 1, "layer_specs": {}, "tensor_scales": {}, "table_specs": {}}
    return tuple(KVSpec(**{**shape, **fields, **alone, "settings": None}).layer(0).tensors)


def _table_spec(tensor: TensorSpec) -> TableSpec:
    if tensor.table == states.TABLE:
        return TableSpec("state")
    return TableSpec("compressed", ratio=int(tensor.table.removeprefix(attention.COMPRESSED)))


def _written_dtypes(model: Config, outer: Config | None) -> list[Any]:
    return [config.get("dtype") for config in (model, outer) if config]


def _dtype(model: Config, outer: Config | None) -> str:
    if written := next(filter(None, _written_dtypes(model, outer)), None):
        return dtype_name(written)
    if model.family.name == "gpt_oss":
        return "bfloat16"  # all its weights that are not MXFP4
    if any(config.get("quantization_config") for config in (model, outer) if config):
        raise Unsupported(
            f"{model.title} is quantised, and does not say in which dtype it computes. Pass dtype=."
        )
    return "float32"  # as transformers has it, and as files from before the field existed mean
