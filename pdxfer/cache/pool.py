"""The blocks that a model computes on: one rank's part of the cache."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass

import numpy as np
import torch

from pdxfer.cache.blocks import Blocks
from pdxfer.cache.layout.planner import BlockTables, Ids, View, as_ids
from pdxfer.cache.layout.shard import Shard
from pdxfer.cache.layout.spec import MAX_TOKENS, KVSpec, TensorSpec
from pdxfer.cache.layout.tables import PLACEHOLDER, Table, ids_by_table, tables_of
from pdxfer.cache.memory.host_memory import ALIGNMENT, HostMemory, aligned
from pdxfer.checks import as_integer, seconds, torch_device, whole_number
from pdxfer.errors import (
    InvalidArgument,
    InvalidLayer,
    OutOfBlocks,
    OutOfMemory,
    Unsupported,
)

MAX_BLOCKS = 1 << 28
_CACHE_LINE = 64
_AXIS_NAMES = {"B": "blocks", "H": "heads", "N": "tokens", "D": "dim"}

Layer = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class PoolMemory:
    """All that the roles, the cache and the adapters need of a pool, and that users do not."""

    views: dict[int, dict[str, View]]
    """Where each tensor is, by layer and name."""
    tables: dict[str, Table]
    """The block tables that this rank's tensors are in."""
    table_blocks: dict[str, int]
    """How many blocks each block table has."""
    blocks: Blocks
    """The record of which blocks are allocated or held."""
    shared: HostMemory | None
    """The one buffer behind all the tensors, if the pool allocated it on the CPU."""
    overlaid: bool
    """Whether some tables lie over the same memory, so that no id is good in all of them."""
    allocates_by_table: bool
    """Whether a request gets blocks from each table apart, and not one list for all."""

    def ids_by_table(self, block_ids: BlockTables) -> dict[str, Ids]:
        """A private copy of a caller's ids, for each of this rank's tables."""
        return ids_by_table(block_ids, self.tables, self.overlaid)

    def blocks_needed(self, tokens: int) -> dict[str | None, int]:
        """The blocks of one request: by table, or under None for one list that serves all."""
        if not self.allocates_by_table:
            return {None: max((one.blocks_for(tokens) for one in self.tables.values()), default=0)}
        return {
            name: one.blocks_for(tokens) - one.positions(tokens).start
            for name, one in self.tables.items()
        }

    def try_alloc_for(self, tokens: int) -> Ids | dict[str, Ids] | None:
        """Allocates one request's blocks. None while too few are free."""
        needed = self.blocks_needed(tokens)
        if not self.allocates_by_table:
            return self.blocks.try_alloc(needed[None])
        taken = self.blocks.try_alloc_by_table({name: needed[name] for name in self.tables})
        return taken and {
            name: np.concatenate((np.full(table.positions(tokens).start, PLACEHOLDER), taken[name]))
            for name, table in self.tables.items()
        }

    def free(self, ids: Ids | Mapping[str, Ids]) -> None:
        if isinstance(ids, Mapping):
            self.blocks.free({table: some[some != PLACEHOLDER] for table, some in ids.items()})
        else:
            self.blocks.free(ids[ids != PLACEHOLDER])

    def describe_need(self, tokens: int) -> str:
        """Says how many blocks a request needs, and how many there are."""
        return "; ".join(
            f"{count} blocks{'' if table is None else f' of {table!r}'}, and "
            f"{self.blocks.free_in(table)} of {self.blocks.total_in(table)} are free"
            for table, count in self.blocks_needed(tokens).items()
        )


class KVPool:
    """A rank's cache tensors, and the record of which blocks are taken. Thread-safe."""

    spec: KVSpec
    shard: Shard
    device: torch.device
    layers: range
    """The model's layer numbers that this rank holds."""
    blocks: int
    """How many block ids are good in every table."""

    def __init__(
        self,
        spec: KVSpec,
        blocks: int | Mapping[str, int],
        shard: Shard | None = None,
        device: str | torch.device = "cpu",
    ) -> None:
        """Allocates zeroed tensors, in one buffer that a peer on this host can map.

        `blocks` is the count for every table, or a dict of counts by table.
        """
        self._set_rank(spec, shard)
        places, size = self._lay_out(self._block_counts(blocks))
        device = usable_device(device)
        shared = HostMemory.allocate(size, "pool") if device.type == "cpu" else None
        buffer = shared.bytes if shared else _allocate_on_gpu(size, device)
        tensors: dict[int, dict[str, torch.Tensor]] = {layer: {} for layer in self.layers}
        for place in places:
            tensors[place.layer][place.tensor.name] = place.view_of(buffer)
        self._use_tensors(list(tensors.values()), shared, device, isinstance(blocks, Mapping))

    @classmethod
    def wrap(cls, spec: KVSpec, layers: Sequence[Layer], shard: Shard | None = None) -> "KVPool":
        """Uses an engine's tensors where they are: one dict for each layer that the rank holds."""
        if not isinstance(layers, Sized):
            raise InvalidArgument(f"layers is a {type(layers).__name__}, and must be a list.")
        pool = cls.__new__(cls)
        pool._set_rank(spec, shard)
        pool._use_tensors(layers, None, torch.device("cpu"), counted_by_table=False)
        return pool

    def layer(self, layer: int) -> dict[str, torch.Tensor]:
        """The tensors of one of `layers`, by name. A layer that shares has its owner's."""
        return dict(self._tensors[self.spec._owner(check_layer(layer, self.layers))])

    @property
    def free_blocks(self) -> int:
        return self._memory.blocks.free_in(None)

    @property
    def quarantined_blocks(self) -> int:
        """Blocks of failed requests that a writer may still touch."""
        return self._memory.blocks.quarantined

    def blocks_in(self, table: str) -> int:
        """How many blocks one table has."""
        return self._memory.blocks.total_in(table)

    def free_blocks_in(self, table: str) -> int:
        """How many blocks of one table are neither allocated nor held."""
        return self._memory.blocks.free_in(table)

    def alloc(self, count: int, table: str | None = None) -> list[int]:
        """Takes `count` free blocks, in one table or else in all. Raises OutOfBlocks."""
        ids: list[int] = self._memory.blocks.alloc(whole_number("count", count, 0), table).tolist()
        return ids

    async def alloc_when_free(
        self, count: int, timeout: float = 30, table: str | None = None
    ) -> list[int]:
        """As `alloc`, but waits its turn for up to `timeout` seconds before it raises."""
        count, timeout = whole_number("count", count, 0), seconds("timeout", timeout)
        ids: list[int] = (await self._memory.blocks.alloc_when_free(count, table, timeout)).tolist()
        return ids

    def alloc_for(self, tokens: int) -> list[int] | dict[str, list[int]]:
        """Takes the blocks of a request of `tokens`, or raises OutOfBlocks.

        They come by table if the tables have counts of their own or lie over the same memory.
        Windows and states then get only the blocks that they need, after placeholders.
        """
        ids = self._memory.try_alloc_for(tokens := whole_number("tokens", tokens, 0, MAX_TOKENS))
        if ids is None:
            raise OutOfBlocks(f"{tokens} tokens need {self._memory.describe_need(tokens)}.")
        if isinstance(ids, dict):
            return {table: some.tolist() for table, some in ids.items()}
        plain: list[int] = ids.tolist()
        return plain

    def free(self, block_ids: BlockTables) -> None:
        """Gives blocks back. One that a request still holds becomes free when that lets go."""
        if isinstance(block_ids, Mapping):
            self._memory.free({table: as_ids(ids) for table, ids in block_ids.items()})
        else:
            self._memory.free(as_ids(block_ids))

    def _set_rank(self, spec: KVSpec, shard: Shard | None) -> None:
        if not isinstance(spec, KVSpec) or not isinstance(shard, Shard | None):
            raise InvalidArgument(f"A pool needs a KVSpec and a Shard, not {spec!r} and {shard!r}.")
        self.spec, self.shard = spec, shard or Shard()
        self.layers = self.shard.layers_of(spec)
        for layer in self.layers:
            if spec._owner(layer) not in self.layers:
                raise Unsupported(
                    f"Layer {layer} shares the cache of layer {spec._owner(layer)}, and this rank "
                    f"holds layers {self.layers[0]} to {self.layers[-1]}. Put both in one stage."
                )
        self._tables = tables_of(spec, self.shard)

    def _axes(self, tensor: TensorSpec) -> str:
        axes = "BNH" if self.spec.layout == "NHD" and not tensor.rows else "BHN"
        return (axes if tensor.heads else "BN") + ("D" if tensor.width else "")

    def _shape(self, layer: int, tensor: TensorSpec, blocks: int) -> tuple[int, ...]:
        rows = tensor.rows or self._tables[self.spec.table_of(layer, tensor)].block_rows
        heads = len(self.shard.heads_of(tensor))
        sizes = {"B": blocks, "H": heads, "N": rows, "D": tensor.width or 1}
        return tuple(sizes[axis] for axis in self._axes(tensor))

    def _block_counts(self, blocks: int | Mapping[str, int]) -> dict[str, int]:
        if not isinstance(blocks, Mapping):
            return dict.fromkeys(self._tables, whole_number("blocks", blocks, 1, MAX_BLOCKS))
        if not set(self._tables) <= set(blocks) <= set(self.spec.tables):
            raise InvalidArgument(
                f"blocks has the tables {list(blocks)}, and this rank has {list(self._tables)}."
            )
        return {
            table: whole_number(f"blocks[{table!r}]", blocks[table], 1, MAX_BLOCKS)
            for table in self._tables
        }

    def _lay_out(self, counts: Mapping[str, int]) -> tuple[list["_Place"], int]:
        """Where each tensor goes in a new buffer, and the size of that buffer.

        A tensor is dense, unless its table lies over a memory that has a label. Then each block
        of that memory has the tensors of one table side by side, whichever table is using it.
        """
        places, size = list[_Place](), 0
        overlaid: dict[str, dict[str, list[_Place]]] = defaultdict(lambda: defaultdict(list))
        for layer in self.layers:
            for tensor in self.spec.layer(layer).tensors:
                table = self.spec.table_of(layer, tensor)
                places.append(
                    place := _Place(layer, tensor, self._shape(layer, tensor, counts[table]))
                )
                if memory := self.spec.table(table).memory:
                    overlaid[memory][table].append(place)
                else:
                    place.offset, place.block_stride = size, place.block_bytes
                    size += aligned(counts[table] * place.block_bytes)
        for tables in overlaid.values():
            if len(sizes := {counts[table] for table in tables}) > 1:
                raise InvalidArgument(
                    f"The tables {list(tables)} lie over the same memory, and have the block "
                    f"counts {sorted(sizes)}. Give them the same."
                )
            stride = max(sum(place.padded_bytes for place in held) for held in tables.values())
            for held in tables.values():
                offset = size
                for place in held:
                    place.offset, place.block_stride = offset, stride
                    offset += place.padded_bytes
            size += aligned(sizes.pop() * stride)
        return places, max(size, ALIGNMENT)

    def _use_tensors(
        self,
        layers: Sequence[Layer],
        shared: HostMemory | None,
        device_if_empty: torch.device,
        counted_by_table: bool,
    ) -> None:
        if len(layers) != len(self.layers):
            raise InvalidArgument(
                f"This rank holds {len(self.layers)} layers, and {len(layers)} were given."
            )
        self._tensors: dict[int, dict[str, torch.Tensor]] = {}
        views: dict[int, dict[str, View]] = {layer: {} for layer in self.layers}
        table_blocks: dict[str, int] = {}
        for layer, given in zip(self.layers, layers, strict=True):
            self._tensors[layer] = self._own_tensors(layer, given)
            for tensor in self.spec.layer(layer).tensors:
                view = views[layer][tensor.name] = self._view(layer, tensor, given[tensor.name])
                table = self.spec.table_of(layer, tensor)
                if view.blocks != (blocks := table_blocks.setdefault(table, view.blocks)):
                    raise InvalidArgument(
                        f"Layer {layer}'s {tensor.name} has {view.blocks} blocks, and the tensors "
                        f"before it in the same block table have {blocks}."
                    )
        devices = {tensor.device for held in self._tensors.values() for tensor in held.values()}
        if len(devices) > 1:
            raise Unsupported(f"A pool is on one device, not on {sorted(map(str, devices))}.")
        self.device = usable_device(devices.pop() if devices else device_if_empty)
        if self.device.type == "cuda":
            # Peers write on other streams, and must not race with the zeroing of new tensors.
            torch.cuda.current_stream(self.device).synchronize()
        labels = self._memory_labels(views)
        # A pipeline stage may have no layer with a cache, and then has no block to give.
        record = Blocks(table_blocks or {"full": 0}, labels)
        self.blocks = record.total
        overlaid = len(set(labels.values())) < len(labels)
        uneven = bool(self.spec.table_specs) and len(set(table_blocks.values())) > 1
        self._memory = PoolMemory(
            views=views,
            tables=self._tables,
            table_blocks=table_blocks,
            blocks=record,
            shared=shared,
            overlaid=overlaid,
            allocates_by_table=counted_by_table or overlaid or uneven,
        )

    def _memory_labels(self, views: Mapping[int, Mapping[str, View]]) -> dict[str, object]:
        """A label for each table, which is the same for tables that lie over the same memory.

        They do if the spec says so, or if two of their tensors have the same address and blocks.
        """
        labels = {name: self.spec.table(name).memory or object() for name in self._tables}
        first_at: dict[tuple[int, int], str] = {}
        for layer in self.layers:
            for tensor in self.spec.layer(layer).tensors:
                table, view = self.spec.table_of(layer, tensor), views[layer][tensor.name]
                first = first_at.setdefault((view.address, view.blocks), table)
                if (dropped := labels[table]) != (kept := labels[first]):
                    labels = {name: kept if one == dropped else one for name, one in labels.items()}
        return labels

    def _own_tensors(self, layer: int, given: Layer) -> dict[str, torch.Tensor]:
        names = [tensor.name for tensor in self.spec.layer(layer).tensors]
        owner = self.spec._owner(layer)
        if isinstance(given, Mapping):
            if set(given) == set(names):
                return {name: given[name] for name in names}
            if owner != layer and _are_the_same(given, self._tensors[owner]):
                return {}
        found = list(given) if isinstance(given, Mapping) else type(given).__name__
        needs = f"a dict of {names}" if owner == layer else f"the tensors of layer {owner} or none"
        raise InvalidArgument(f"Layer {layer} needs {needs}, and has {found}.")

    def _view(self, layer: int, wanted: TensorSpec, tensor: torch.Tensor) -> View:
        name, axes = f"Layer {layer}'s {wanted.name}", self._axes(wanted)
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
            raise InvalidArgument(f"{name} is a {type(tensor).__name__}, not a dense torch tensor.")
        if tensor.dtype != wanted.torch_dtype:
            raise InvalidArgument(f"{name} is {tensor.dtype}, and the spec says {wanted.dtype}.")
        shape = self._shape(layer, wanted, max(len(tensor), 1) if tensor.dim() else 1)
        if tensor.shape != shape:
            raise InvalidArgument(
                f"{name} has the shape {tuple(tensor.shape)}, and the spec and shard say {shape}: "
                f"{', '.join(_AXIS_NAMES[axis] for axis in axes)}."
            )
        view = View.of(tensor, axes, self.shard.heads_of(wanted).start, name)
        if view.overlaps_itself():
            raise Unsupported(
                f"{name} has the shape {shape} and the strides {tensor.stride()}, so its rows "
                "overlap, as those of an expanded tensor do."
            )
        return view


@dataclass
class _Place:
    """Where a tensor lies in the buffer that a pool allocates."""

    layer: int
    tensor: TensorSpec
    shape: tuple[int, ...]
    offset: int = 0
    block_stride: int = 0

    @property
    def block_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.tensor.torch_dtype.itemsize

    @property
    def padded_bytes(self) -> int:
        """What a block takes where other tensors lie beside it."""
        return aligned(self.block_bytes, _CACHE_LINE)

    def view_of(self, buffer: torch.Tensor) -> torch.Tensor:
        blocks = buffer[self.offset :].as_strided(
            (self.shape[0], self.block_bytes), (self.block_stride, 1)
        )
        return blocks.view(self.tensor.torch_dtype).view(self.shape)


def _are_the_same(given: Layer, owned: Layer) -> bool:
    return set(given) == set(owned) and all(
        torch.is_tensor(tensor) and tensor.data_ptr() == owned[name].data_ptr()
        for name, tensor in given.items()
    )


def memory_of(pool: KVPool) -> PoolMemory:
    return pool._memory


def _allocate_on_gpu(size: int, device: torch.device) -> torch.Tensor:
    try:
        return torch.zeros(size, dtype=torch.uint8, device=device)
    except torch.OutOfMemoryError as error:
        raise OutOfMemory(f"The pool cannot have {size:,} bytes on {device}: {error}") from error


def check_layer(layer: int, layers: range) -> int:
    number = as_integer(layer)
    if number is None or number not in layers:
        raise InvalidLayer(f"This rank holds layers {layers[0]} to {layers[-1]}, not {layer!r}.")
    return number


def usable_device(device: str | torch.device) -> torch.device:
    device = torch_device(device)
    if device.type not in ("cpu", "cuda"):
        raise Unsupported(f"Pools live on cpu or on NVIDIA GPUs (cuda), not on {device}.")
    if device.type == "cuda" and (device.index or 0) >= (gpus := torch.cuda.device_count()):
        raise Unsupported(f"device is {device}, and torch {torch.__version__} sees {gpus} GPUs.")
    return device
