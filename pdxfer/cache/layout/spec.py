"""Describes a model's whole KV cache, whatever ranks it is spread over."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any

import torch

from pdxfer.cache.layout.pretrained.config_file import read_config
from pdxfer.checks import dtype_name, whole_number
from pdxfer.errors import InvalidArgument

MAX_LAYERS = 1024
MAX_TENSORS_IN_LAYER = 16
MAX_TABLES = 32
MAX_HEADS = 1024
MAX_WIDTH = 1 << 16
MAX_BLOCK_SIZE = 1 << 20
MAX_TOKENS = 1 << 24
OPAQUE = "opaque:"


def _normalise(instance: object, **values: object) -> None:
    for name, value in values.items():
        object.__setattr__(instance, name, value)


def _optional(name: str, value: object, most: int) -> int | None:
    return None if value is None else whole_number(name, value, 1, most)


def _text(name: str, value: object) -> str:
    if not isinstance(value, str) or not 0 < len(value) <= 1024:
        raise InvalidArgument(f"{name} is {value!r}, and must be text of 1 to 1024 characters.")
    return value


def _all_of(kind: type, name: str, values: object) -> tuple[Any, ...]:
    if not isinstance(values, Iterable):
        raise InvalidArgument(f"{name} is {values!r}, and must be a list of {kind.__name__}s.")
    listed = tuple(values)
    for value in listed:
        if not isinstance(value, kind):
            raise InvalidArgument(f"{name} holds {value!r}, and must hold {kind.__name__}s.")
    return listed


def _by_layer(name: str, values: object, last: int) -> dict[int, Any]:
    if not isinstance(values, Mapping):
        raise InvalidArgument(f"{name} is {values!r:.80}, and must be a dict by layer.")
    return {whole_number(f"a layer in {name}", at, 0, last): one for at, one in values.items()}


@dataclass(frozen=True)
class TensorSpec:
    """One tensor of a layer.

    `heads=None` means no head axis: every tensor-parallel rank holds the same tensor.
    `width=None` means no last axis: one value for each token and head, as a scale has.
    """

    name: str
    width: int | None
    dtype: str | torch.dtype
    heads: int | None = None

    def __post_init__(self) -> None:
        _normalise(
            self,
            name=_text("a tensor's name", self.name),
            width=_optional(f"the width of {self.name}", self.width, MAX_WIDTH),
            heads=_optional(f"the head count of {self.name}", self.heads, MAX_HEADS),
            dtype=dtype_name(self.dtype),
        )

    @property
    def torch_dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, str(self.dtype))
        return dtype

    @property
    def row_bytes(self) -> int:
        """The bytes of one token and one head."""
        return (self.width or 1) * self.torch_dtype.itemsize


@dataclass(frozen=True)
class LayerSpec:
    """How one layer differs from the rest.

    `tensors` replaces the spec's tensors. With a `window`, only that many of the last tokens are
    sent. `table` names the layer's block table: "window" if it has one and "full" otherwise.
    """

    tensors: Sequence[TensorSpec] = ()
    window: int | None = None
    table: str = ""

    def __post_init__(self) -> None:
        tensors = _all_of(TensorSpec, "tensors", self.tensors)
        names = [tensor.name for tensor in tensors]
        if len(set(names)) != len(names) or len(names) > MAX_TENSORS_IN_LAYER:
            raise InvalidArgument(
                f"A layer has the tensors {names}. It may have up to {MAX_TENSORS_IN_LAYER}, "
                "each with a name of its own."
            )
        _normalise(
            self,
            tensors=tensors,
            window=_optional("window", self.window, MAX_TOKENS),
            table=_text("table", self.table or ("window" if self.window else "full")),
        )


@dataclass(frozen=True)
class KVSpec:
    """The cache of a whole model. docs/interface.md describes each field."""

    model: str
    layers: int
    kv_heads: int | None = None
    head_dim: int | None = None
    block_size: int = 16
    dtype: str | torch.dtype = "bfloat16"
    layout: str = "HND"
    scales: bool = False
    revision: str | None = None
    _: KW_ONLY
    v_head_dim: int | None = None
    latent_dim: int | None = None
    side_tensors: Sequence[TensorSpec] = ()
    draft_layers: int = 0
    layer_specs: Mapping[int, LayerSpec] = field(default_factory=dict, hash=False)
    tensor_scales: Mapping[int, Mapping[str, float]] = field(default_factory=dict, hash=False)
    settings: Mapping[str, Any] | None = field(default=None, hash=False)

    def __post_init__(self) -> None:
        layers = whole_number("layers", self.layers, 1, MAX_LAYERS)
        drafts = whole_number("draft_layers", self.draft_layers, 0, MAX_LAYERS - layers)
        last = layers + drafts - 1
        layer_specs = _by_layer("layer_specs", self.layer_specs, last)
        _all_of(LayerSpec, "layer_specs", layer_specs.values())
        _normalise(
            self,
            model=_text("model", self.model),
            revision=None if self.revision is None else _text("revision", self.revision),
            layers=layers,
            draft_layers=drafts,
            kv_heads=_optional("kv_heads", self.kv_heads, MAX_HEADS),
            head_dim=_optional("head_dim", self.head_dim, MAX_WIDTH),
            v_head_dim=_optional("v_head_dim", self.v_head_dim, MAX_WIDTH),
            latent_dim=_optional("latent_dim", self.latent_dim, MAX_WIDTH),
            block_size=whole_number("block_size", self.block_size, 1, MAX_BLOCK_SIZE),
            dtype=dtype_name(self.dtype),
            layout=_layout_name(self.layout),
            side_tensors=_all_of(TensorSpec, "side_tensors", self.side_tensors),
            layer_specs=layer_specs,
            settings=None if self.settings is None else _settings_as_text(self.settings),
            tensor_scales={
                layer: _floats(scales)
                for layer, scales in _by_layer("tensor_scales", self.tensor_scales, last).items()
            },
        )
        if len(self.tables) > MAX_TABLES:
            raise InvalidArgument(f"The layers use {len(self.tables)} tables, over {MAX_TABLES}.")

    @classmethod
    def mla(cls, model: str, layers: int, latent_dim: int, **fields: Any) -> "KVSpec":
        """A cache of one latent for each token, which every tensor-parallel rank holds whole."""
        return cls(model, layers, latent_dim=latent_dim, **fields)

    @staticmethod
    def from_pretrained(source: str | os.PathLike[str], **fields: Any) -> "KVSpec":
        """Reads the config.json of a hub name or a folder, or that file. `fields` win over it."""
        from pdxfer.cache.layout.pretrained.derive import (
            spec_from_config,  # which imports this module
        )

        return spec_from_config(*read_config(source, fields.get("revision")), fields)

    @property
    def total_layers(self) -> int:
        """The model's layers, and the draft layers that follow them."""
        return self.layers + self.draft_layers

    @property
    def opaque(self) -> bool:
        """Whether the order of bytes within a head's block is known only to the engine."""
        return self.layout.startswith(OPAQUE)

    def layer(self, layer: int) -> LayerSpec:
        """A layer's tensors, window and table, with the defaults filled in."""
        return self._layers[layer]

    @cached_property
    def tables(self) -> dict[str, int | None]:
        """The window of each block table, by name."""
        windows: dict[str, int | None] = {}
        for layer in self._layers:
            if windows.setdefault(layer.table, layer.window) != layer.window:
                raise InvalidArgument(
                    f"The table {layer.table!r} has layers with the windows "
                    f"{windows[layer.table]} and {layer.window}. Give each window its own table."
                )
        return windows

    def blocks_for(self, tokens: int) -> int:
        """How many blocks hold this many tokens."""
        return -(-tokens // self.block_size)

    @cached_property
    def _layers(self) -> tuple[LayerSpec, ...]:
        given = [self.layer_specs.get(layer, LayerSpec()) for layer in range(self.total_layers)]
        usual = () if all(layer.tensors for layer in given) else self._usual_tensors()
        return tuple(LayerSpec(own.tensors or usual, own.window, own.table) for own in given)

    def _usual_tensors(self) -> tuple[TensorSpec, ...]:
        widths: dict[str, int]
        if self.latent_dim and not (self.kv_heads or self.head_dim):
            widths = {"latent": self.latent_dim}
        elif self.kv_heads and self.head_dim and not self.latent_dim:
            widths = {"k": self.head_dim, "v": self.v_head_dim or self.head_dim}
        else:
            raise InvalidArgument(
                f"The spec has kv_heads={self.kv_heads}, head_dim={self.head_dim} and "
                f"latent_dim={self.latent_dim}. Give either the first two or the last."
            )
        tensors = [
            TensorSpec(name, width, self.dtype, self.kv_heads) for name, width in widths.items()
        ]
        if self.scales:
            tensors += [
                TensorSpec(f"{name}_scale", None, "float32", self.kv_heads) for name in widths
            ]
        return (*tensors, *self.side_tensors)


def _layout_name(layout: object) -> str:
    name = _text("layout", layout).strip()
    if name.upper() in ("HND", "NHD"):
        return name.upper()
    if name.startswith(OPAQUE):
        return name
    raise InvalidArgument(f"layout is {layout!r}, and must be HND, NHD or {OPAQUE}NAME.")


def _settings_as_text(settings: Any) -> dict[str, str]:
    """Values become text, so that they are equal again after crossing the wire."""
    try:
        return {
            _text("a setting's name", name): value
            if isinstance(value, str)
            else json.dumps(value, sort_keys=True)
            for name, value in sorted(settings.items())
        }
    except (AttributeError, TypeError, ValueError):
        raise InvalidArgument(
            f"settings is {settings!r:.80}, and must map names to text or other JSON values."
        ) from None


def _floats(scales: Any) -> dict[str, float]:
    try:
        return {str(name): float(scale) for name, scale in scales.items()}
    except (AttributeError, TypeError, ValueError, RuntimeError):
        raise InvalidArgument(
            f"tensor_scales holds {scales!r}, and must map each layer to numbers by tensor name."
        ) from None
