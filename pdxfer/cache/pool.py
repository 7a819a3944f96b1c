"""The blocks that a model computes on: one rank's part of the cache."""

import math
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass

import torch

from pdxfer.cache.blocks import Blocks
from pdxfer.cache.layout.planner import BlockIds, View, as_ids
from pdxfer.cache.layout.shard import Shard
from pdxfer.cache.layout.spec import KVSpec, TensorSpec
from pdxfer.cache.memory.host_memory import HostMemory
from pdxfer.checks import whole_number
from pdxfer.errors import InvalidArgument, InvalidLayer, OutOfMemory, Unsupported

MAX_BLOCKS = 1 << 28
_TENSOR_ALIGNMENT = 4096
_AXIS_NAMES = {"B": "blocks", "H": "heads", "N": "tokens", "D": "dim"}

Layer = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class PoolMemory:
    """All that the roles, the cache and the adapters need of a pool, and that users do not."""

    views: dict[int, dict[str, View]]
    """Where each tensor is, by layer and name."""
    table_blocks: dict[str, int]
    """How many blocks each block table has."""
    blocks: Blocks
    """The record of which blocks are allocated or held."""
    shared: HostMemory | None
    """The one buffer behind all the tensors, if the pool allocated it on the CPU."""


class KVPool:
    """A rank's cache tensors, and the record of which blocks are taken. Thread-safe."""

    spec: KVSpec
    shard: Shard
    device: torch.device
    layers: range
    """The model's layer numbers that this rank holds."""
    blocks: int

    def __init__(
        self,
        spec: KVSpec,
        blocks: int,
        shard: Shard | None = None,
        device: str | torch.device = "cpu",
    ) -> None:
        """Allocates zeroed tensors, in one buffer that a peer on this host can map."""
        self._place(spec, shard)
        blocks = whole_number("blocks", blocks, 1, MAX_BLOCKS)
        places, size = [], 0
        for layer in self.layers:
            for tensor in spec.layer(layer).tensors:
                shape = self._shape(tensor, blocks)
                nbytes = math.prod(shape) * tensor.torch_dtype.itemsize
                places.append((layer, tensor, shape, slice(size, size + nbytes)))
                size += nbytes + -nbytes % _TENSOR_ALIGNMENT
        device = _usable_device(device)
        shared = HostMemory.allocate(size, "pool") if device.type == "cpu" else None
        buffer = shared.bytes if shared else _allocate_on_gpu(size, device)
        tensors: dict[int, dict[str, torch.Tensor]] = {layer: {} for layer in self.layers}
        for layer, tensor, shape, where in places:
            tensors[layer][tensor.name] = buffer[where].view(tensor.torch_dtype).view(shape)
        self._adopt(list(tensors.values()), shared)

    @classmethod
    def wrap(cls, spec: KVSpec, layers: Sequence[Layer], shard: Shard | None = None) -> "KVPool":
        """Uses an engine's tensors where they are: one dict for each layer that the rank holds."""
        if not isinstance(layers, Sized):
            raise InvalidArgument(f"layers is a {type(layers).__name__}, and must be a list.")
        pool = cls.__new__(cls)
        pool._place(spec, shard)
        pool._adopt(layers, None)
        return pool

    def layer(self, layer: int) -> dict[str, torch.Tensor]:
        """The tensors of one of `layers`, by name."""
        return dict(self._tensors[check_layer(layer, self.layers)])

    @property
    def free_blocks(self) -> int:
        return self._memory.blocks.free_count

    @property
    def quarantined_blocks(self) -> int:
        """Blocks of failed requests that a writer may still touch."""
        return self._memory.blocks.quarantined

    def alloc(self, count: int) -> list[int]:
        """Takes `count` free blocks, or raises OutOfBlocks."""
        ids: list[int] = self._memory.blocks.alloc(whole_number("count", count, 0)).tolist()
        return ids

    def free(self, block_ids: BlockIds) -> None:
        """Gives blocks back. One that a request still holds becomes free when that lets go."""
        self._memory.blocks.free(as_ids(block_ids))

    def _place(self, spec: KVSpec, shard: Shard | None) -> None:
        if not isinstance(spec, KVSpec) or not isinstance(shard, Shard | None):
            raise InvalidArgument(f"A pool needs a KVSpec and a Shard, not {spec!r} and {shard!r}.")
        self.spec, self.shard = spec, shard or Shard()
        self.layers = self.shard.layers_of(spec)

    def _axes(self, tensor: TensorSpec) -> str:
        axes = "BNH" if self.spec.layout == "NHD" else "BHN"
        return (axes if tensor.heads else "BN") + ("D" if tensor.width else "")

    def _shape(self, tensor: TensorSpec, blocks: int) -> tuple[int, ...]:
        heads = len(self.shard.heads_of(tensor))
        sizes = {"B": blocks, "H": heads, "N": self.spec.block_size, "D": tensor.width or 1}
        return tuple(sizes[axis] for axis in self._axes(tensor))

    def _adopt(self, layers: Sequence[Layer], shared: HostMemory | None) -> None:
        if len(layers) != len(self.layers):
            raise InvalidArgument(
                f"This rank holds {len(self.layers)} layers, and {len(layers)} were given."
            )
        self._tensors: dict[int, dict[str, torch.Tensor]] = {}
        views: dict[int, dict[str, View]] = {}
        table_blocks: dict[str, int] = {}
        for layer, given in zip(self.layers, layers, strict=True):
            wanted = self.spec.layer(layer)
            names = [tensor.name for tensor in wanted.tensors]
            if not isinstance(given, Mapping) or set(given) != set(names):
                found = list(given) if isinstance(given, Mapping) else type(given).__name__
                raise InvalidArgument(f"Layer {layer} needs a dict of {names}, and has {found}.")
            self._tensors[layer] = {name: given[name] for name in names}
            views[layer] = {t.name: self._view(layer, t, given[t.name]) for t in wanted.tensors}
            for name, view in views[layer].items():
                if view.blocks != (blocks := table_blocks.setdefault(wanted.table, view.blocks)):
                    raise InvalidArgument(
                        f"Layer {layer}'s {name} has {view.blocks} blocks, and the tensors before "
                        f"it in the same block table have {blocks}."
                    )
        devices = {tensor.device for held in self._tensors.values() for tensor in held.values()}
        if len(devices) > 1:
            raise Unsupported(f"A pool is on one device, not on {sorted(map(str, devices))}.")
        self.device = _usable_device(devices.pop())
        if self.device.type == "cuda":
            # Peers write on other streams, and must not race with the zeroing of new tensors.
            torch.cuda.current_stream(self.device).synchronize()
        self.blocks = min(table_blocks.values())
        self._memory = PoolMemory(views, table_blocks, Blocks(table_blocks), shared)

    def _view(self, layer: int, wanted: TensorSpec, tensor: torch.Tensor) -> View:
        name, axes = f"Layer {layer}'s {wanted.name}", self._axes(wanted)
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
            raise InvalidArgument(f"{name} is a {type(tensor).__name__}, not a dense torch tensor.")
        if tensor.dtype != wanted.torch_dtype:
            raise InvalidArgument(f"{name} is {tensor.dtype}, and the spec says {wanted.dtype}.")
        shape = self._shape(wanted, max(len(tensor), 1) if tensor.dim() else 1)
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


def memory_of(pool: KVPool) -> PoolMemory:
    return pool._memory


def _allocate_on_gpu(size: int, device: torch.device) -> torch.Tensor:
    try:
        return torch.zeros(size, dtype=torch.uint8, device=device)
    except torch.OutOfMemoryError as error:
        raise OutOfMemory(f"The pool cannot have {size:,} bytes on {device}: {error}") from error


def check_layer(layer: int, layers: range) -> int:
    if layer not in layers:
        raise InvalidLayer(f"This rank holds layers {layers[0]} to {layers[-1]}, not {layer!r}.")
    return int(layer)


def _usable_device(device: str | torch.device) -> torch.device:
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError):
        raise InvalidArgument(f"device is {device!r}, and must be cpu, cuda or cuda:N.") from None
    if device.type not in ("cpu", "cuda"):
        raise Unsupported(f"Pools live on cpu or on NVIDIA GPUs (cuda), not on {device}.")
    if device.type == "cuda" and (device.index or 0) >= (gpus := torch.cuda.device_count()):
        raise Unsupported(f"device is {device}, and torch {torch.__version__} sees {gpus} GPUs.")
    return device
