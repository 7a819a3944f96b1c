"""Describes a model's whole KV cache, whatever ranks it is spread over."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, get_args

import torch

from pdxfer.cache.layout.fields import (
    all_of,
    by_layer,
    by_table,
    optional_count,
    optional_flag,
    scales_as_floats,
    set_fields,
    settings_as_text,
    text,
)
from pdxfer.checks import choice, dtype_name, flag, whole_number
from pdxfer.errors import InvalidArgument

MAX_LAYERS = 1024
MAX_TENSORS_IN_LAYER = 16
MAX_TABLES = 128
MAX_HEADS = 1024
# The heads of a convolution state are its channels.
MAX_STATE_HEADS = 1 << 17
MAX_WIDTH = 1 << 16
MAX_BLOCK_SIZE = 1 << 20
MAX_TOKENS = 1 << 24
OPAQUE = "opaque:"

TableKind = Literal["full", "window", "compressed", "state"]


@dataclass(frozen=True)
class TensorSpec:
    """One tensor of a layer.

    `heads=None` means no head axis: every tensor-parallel rank holds the same tensor.
    `width=None` means no last axis: one value for each token and head, as a scale has.
    `table` names the tensor's block table, where that is not its layer's.
    `rows` is for a state, whose blocks have that many rows in place of tokens.
    `groups` says that tensor parallelism splits the heads into no more than that many parts.
    """

    name: str
    width: int | None
    dtype: str | torch.dtype
    heads: int | None = None
    _: KW_ONLY
    table: str = ""
    rows: int | None = None
    groups: int | None = None

    def __post_init__(self) -> None:
        most_heads = MAX_HEADS if self.rows is None else MAX_STATE_HEADS
        set_fields(
            self,
            name=text("a tensor's name", self.name),
            width=optional_count(f"the width of {self.name}", self.width, MAX_WIDTH),
            heads=optional_count(f"the head count of {self.name}", self.heads, most_heads),
            dtype=dtype_name(self.dtype),
            table="" if self.table == "" else text(f"the table of {self.name}", self.table),
            rows=optional_count(f"the row count of {self.name}", self.rows, MAX_BLOCK_SIZE),
            groups=optional_count(f"the group count of {self.name}", self.groups, most_heads),
        )
        if (self.heads or 1) % (self.groups or 1):
            raise InvalidArgument(
                f"{self.name} has {self.heads} heads, which do not make {self.groups} equal groups."
            )

    @property
    def _head_groups(self) -> int:
        """Into how many parts tensor parallelism can split it. More ranks than that hold copies."""
        return self.groups or self.heads or 1

    @property
    def torch_dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, str(self.dtype))
        return dtype

    @property
    def row_bytes(self) -> int:
        """The bytes of one token and one head."""
        return (self.width or 1) * self.torch_dtype.itemsize


@dataclass(frozen=True)
class TableSpec:
    """A block table: which rows its tensors have for a request, and how blocks divide them.

    In every kind of table, block id number i covers the tokens from i * block_size on.
    docs/geometry.md describes each field.
    """

    kind: TableKind = "full"
    block_size: int | None = None
    _: KW_ONLY
    window: int | None = None
    chunked: bool = False
    ratio: int | None = None
    opaque: bool | None = None
    memory: str | None = None
    interleaved: bool | None = None

    def __post_init__(self) -> None:
        kind = choice("a table's kind", self.kind, get_args(TableKind))
        most = MAX_TOKENS if kind == "state" else MAX_BLOCK_SIZE
        set_fields(
            self,
            kind=kind,
            block_size=optional_count("a table's block_size", self.block_size, most),
            window=optional_count("window", self.window, MAX_TOKENS),
            chunked=flag("chunked", self.chunked),
            ratio=optional_count("ratio", self.ratio, MAX_BLOCK_SIZE),
            opaque=optional_flag("opaque", self.opaque),
            memory=None if self.memory is None else text("memory", self.memory),
            interleaved=optional_flag("interleaved", self.interleaved),
        )
        for name, needed_by in (("window", "window"), ("ratio", "compressed")):
            if (getattr(self, name) is None) == (kind == needed_by):
                raise InvalidArgument(
                    f"A {kind} table has {name}={getattr(self, name)}. A {needed_by} table needs "
                    f"a {name}, and no other kind takes one."
                )
        if self.chunked and kind != "window":
            raise InvalidArgument(f"A {kind} table is chunked, which only a window table can be.")
        if self.block_size and self.block_size % (self.ratio or 1):
            raise InvalidArgument(
                f"A table has blocks of {self.block_size} tokens, which must be a multiple of its "
                f"ratio, {self.ratio}."
            )
        if kind == "state" and (self.opaque or self.interleaved):
            raise InvalidArgument("A state moves whole, so it is neither opaque nor interleaved.")


@dataclass(frozen=True)
class LayerSpec:
    """How one layer differs from the rest.

    `tensors` replaces the spec's tensors. With a `window`, only that many of the last tokens are
    sent. `table` names the layer's block table: "window" if it has one and "full" otherwise.
    A layer has no tensors of its own if it is not `cached`, or `shares` an earlier layer's.
    """

    tensors: Sequence[TensorSpec] = ()
    window: int | None = None
    table: str = ""
    _: KW_ONLY
    cached: bool = True
    shares: int | None = None

    def __post_init__(self) -> None:
        tensors = all_of(TensorSpec, "tensors", self.tensors)
        names = [tensor.name for tensor in tensors]
        if len(set(names)) != len(names) or len(names) > MAX_TENSORS_IN_LAYER:
            raise InvalidArgument(
                f"A layer has the tensors {names}. It may have up to {MAX_TENSORS_IN_LAYER}, "
                "each with a name of its own."
            )
        set_fields(
            self,
            tensors=tensors,
            window=optional_count("window", self.window, MAX_TOKENS),
            table=text("table", self.table or ("window" if self.window else "full")),
            cached=flag("cached", self.cached),
            shares=None if self.shares is None else whole_number("shares", self.shares, 0),
        )
        if tensors and not self._has_tensors:
            raise InvalidArgument(
                f"A layer with cached={self.cached} and shares={self.shares} has no tensors of "
                f"its own, and {names} were given."
            )

    @property
    def _has_tensors(self) -> bool:
        return self.cached and self.shares is None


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
    table_specs: Mapping[str, TableSpec] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        layers = whole_number("layers", self.layers, 1, MAX_LAYERS)
        drafts = whole_number("draft_layers", self.draft_layers, 0, MAX_LAYERS - layers)
        last = layers + drafts - 1
        layer_specs = by_layer("layer_specs", self.layer_specs, last)
        all_of(LayerSpec, "layer_specs", layer_specs.values())
        table_specs = by_table("table_specs", self.table_specs)
        all_of(TableSpec, "table_specs", table_specs.values())
        set_fields(
            self,
            model=text("model", self.model),
            revision=None if self.revision is None else text("revision", self.revision),
            layers=layers,
            draft_layers=drafts,
            kv_heads=optional_count("kv_heads", self.kv_heads, MAX_HEADS),
            head_dim=optional_count("head_dim", self.head_dim, MAX_WIDTH),
            v_head_dim=optional_count("v_head_dim", self.v_head_dim, MAX_WIDTH),
            latent_dim=optional_count("latent_dim", self.latent_dim, MAX_WIDTH),
            block_size=whole_number("block_size", self.block_size, 1, MAX_BLOCK_SIZE),
            dtype=dtype_name(self.dtype),
            layout=_layout_name(self.layout),
            scales=flag("scales", self.scales),
            side_tensors=all_of(TensorSpec, "side_tensors", self.side_tensors),
            layer_specs=layer_specs,
            table_specs=table_specs,
            settings=None if self.settings is None else settings_as_text(self.settings),
            tensor_scales={
                layer: scales_as_floats(scales)
                for layer, scales in by_layer("tensor_scales", self.tensor_scales, last).items()
            },
        )
        if len(self.tables) > MAX_TABLES:
            raise InvalidArgument(f"The layers use {len(self.tables)} tables, over {MAX_TABLES}.")

    @classmethod
    def mla(cls, model: str, layers: int, latent_dim: int, **fields: Any) -> "KVSpec":
        """A cache of one latent for each token, which every tensor-parallel rank holds whole."""
        return cls(model, layers, latent_dim=latent_dim, **fields)

    @staticmethod
    def from_pretrained(
        source: str | os.PathLike[str], *, subfolder: str = "", **fields: Any
    ) -> "KVSpec":
        """Reads the config.json of a hub name or a folder, or that file. `fields` win over it."""
        from pdxfer.cache.layout.pretrained.derive import read_spec  # which imports this module

        return read_spec(source, subfolder, fields)

    def __eq__(self, other: object) -> bool:
        """As between peers, settings are compared only if both specs have them."""
        if not isinstance(other, KVSpec):
            return NotImplemented
        unknown = {"settings"} if self.settings is None or other.settings is None else set()
        names = self.__dataclass_fields__.keys() - unknown
        return all(getattr(self, name) == getattr(other, name) for name in names)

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

    def _owner(self, layer: int) -> int:
        """The layer whose tensors this one uses, which is itself unless it shares another's."""
        shared = self._layers[layer].shares
        return layer if shared is None else shared

    def table(self, name: str) -> TableSpec:
        """One of `tables`, with the defaults filled in."""
        if not isinstance(name, str) or name not in self._tables:
            raise InvalidArgument(f"The spec has the tables {list(self._tables)}, not {name!r}.")
        return self._tables[name]

    def table_of(self, layer: int, tensor: TensorSpec) -> str:
        """The name of the block table of one of a layer's tensors."""
        return tensor.table or self._layers[layer].table

    @cached_property
    def tables(self) -> dict[str, int | None]:
        """The window of each block table, by name."""
        return {name: table.window for name, table in self._tables.items()}

    def blocks_for(self, tokens: int, table: str | None = None) -> int:
        """How many block ids cover this many tokens, in one table or else in every table."""
        size = self._smallest_block if table is None else self.table(table).block_size
        return -(-tokens // (size or self.block_size))

    @cached_property
    def _smallest_block(self) -> int | None:
        return min((table.block_size or 0 for table in self._tables.values()), default=None)

    @cached_property
    def _layers(self) -> tuple[LayerSpec, ...]:
        given = [self.layer_specs.get(layer, LayerSpec()) for layer in range(self.total_layers)]
        needs_usual = any(own._has_tensors and not own.tensors for own in given)
        usual = self._usual_tensors() if needs_usual else ()
        layers: list[LayerSpec] = []
        for layer, own in enumerate(given):
            if own.shares is not None:
                if own.shares >= layer or not layers[own.shares].tensors:
                    raise InvalidArgument(
                        f"Layer {layer} shares layer {own.shares}, which must be an earlier layer "
                        "with tensors of its own."
                    )
                layers.append(replace(layers[own.shares], tensors=(), shares=own.shares))
            elif own.cached:
                window = own.window or self.table_specs.get(own.table, TableSpec()).window
                layers.append(LayerSpec(own.tensors or usual, window, own.table))
            else:
                layers.append(own)
        return tuple(layers)

    @cached_property
    def _tables(self) -> dict[str, TableSpec]:
        windows = {name: table.window for name, table in self.table_specs.items()}
        for layer in self._layers:
            uses_own = any(tensor.table in ("", layer.table) for tensor in layer.tensors)
            if uses_own and windows.setdefault(layer.table, layer.window) != layer.window:
                raise InvalidArgument(
                    f"The table {layer.table!r} has layers with the windows "
                    f"{windows[layer.table]} and {layer.window}. Give each window its own table."
                )
        tables: dict[str, TableSpec] = {}
        for number, layer in enumerate(self._layers):
            for tensor in layer.tensors:
                name = self.table_of(number, tensor)
                if name not in tables:
                    tables[name] = self._filled_in(name, windows)
                if (tables[name].kind == "state") != bool(tensor.rows):
                    raise InvalidArgument(
                        f"Layer {number}'s {tensor.name} has rows={tensor.rows}, and {name!r} is "
                        f"a {tables[name].kind} table. Tensors of a state table need `rows`, and "
                        "no others take it."
                    )
        if unused := [name for name in self.table_specs if name not in tables]:
            raise InvalidArgument(f"table_specs has {unused}, and the tensors use {list(tables)}.")
        return tables

    def _filled_in(self, name: str, windows: Mapping[str, int | None]) -> TableSpec:
        if name not in windows and name != "full":
            raise InvalidArgument(f"A tensor is in the table {name!r}, which table_specs lacks.")
        window = windows.get(name)
        table = self.table_specs.get(name) or TableSpec(
            "window" if window else "full", window=window
        )
        by_token = table.kind != "state"
        return replace(
            table,
            block_size=table.block_size or self.block_size + -self.block_size % (table.ratio or 1),
            opaque=by_token and self.opaque if table.opaque is None else table.opaque,
            interleaved=by_token if table.interleaved is None else table.interleaved,
        )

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
    name = text("layout", layout).strip()
    if name.upper() in ("HND", "NHD"):
        return name.upper()
    if name.lower().startswith(OPAQUE):
        return OPAQUE + name[len(OPAQUE) :]
    raise InvalidArgument(f"layout is {layout!r}, and must be HND, NHD or {OPAQUE}NAME.")
