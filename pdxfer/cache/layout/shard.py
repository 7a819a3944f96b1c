"""Which part of the cache one rank holds."""

from dataclasses import KW_ONLY, dataclass

import numpy as np

from pdxfer.cache.layout.fields import set_fields
from pdxfer.cache.layout.spec import MAX_BLOCK_SIZE, MAX_LAYERS, KVSpec, TensorSpec
from pdxfer.checks import whole_number
from pdxfer.errors import InvalidArgument, Unsupported

MAX_RANKS = 256


@dataclass(frozen=True)
class Shard:
    """A rank's place under tensor, pipeline and decode context parallelism.

    `layers` is a range, or (first, end). Without it the model's layers are split evenly, earlier
    stages take those left over, and the last stage holds the draft layers.

    Under decode context parallelism, token t is on the rank (t // dcp_interleave) % dcp_size.
    """

    tp_rank: int = 0
    tp_size: int = 1
    pp_rank: int = 0
    pp_size: int = 1
    _: KW_ONLY
    layers: range | tuple[int, int] | None = None
    dcp_rank: int = 0
    dcp_size: int = 1
    dcp_interleave: int = 1

    def __post_init__(self) -> None:
        for kind in ("tp", "pp", "dcp"):
            size = whole_number(f"{kind}_size", getattr(self, f"{kind}_size"), 1, MAX_RANKS)
            rank = whole_number(f"{kind}_rank", getattr(self, f"{kind}_rank"), 0, size - 1)
            set_fields(self, **{f"{kind}_size": size, f"{kind}_rank": rank})
        interleave = whole_number("dcp_interleave", self.dcp_interleave, 1, MAX_BLOCK_SIZE)
        set_fields(self, dcp_interleave=interleave)
        if self.layers is not None:
            set_fields(self, layers=_layer_range(self.layers))

    def __str__(self) -> str:
        stage = f", pp_rank {self.pp_rank} of {self.pp_size}" if self.pp_size > 1 else ""
        context = f", dcp_rank {self.dcp_rank} of {self.dcp_size}" if self.dcp_size > 1 else ""
        return f"tp_rank {self.tp_rank} of {self.tp_size}{stage}{context}"

    def layers_of(self, spec: KVSpec) -> range:
        """The model's layer numbers that this rank holds."""
        if isinstance(self.layers, range):
            held = self.layers
        else:
            each, extra = divmod(spec.layers, self.pp_size)
            first = self.pp_rank * each + min(self.pp_rank, extra)
            last_stage = self.pp_rank == self.pp_size - 1
            end = spec.total_layers if last_stage else first + each + (self.pp_rank < extra)
            held = range(first, end)
        if not held or held.stop > spec.total_layers:
            raise InvalidArgument(
                f"The rank ({self}) would hold layers {held.start} to {held.stop - 1}, and the "
                f"spec has {spec.total_layers} layers."
            )
        return held

    def heads_of(self, tensor: TensorSpec) -> range:
        """The model's heads that this rank holds. A tensor without a head axis counts as one."""
        groups = tensor._head_groups
        if groups % self.tp_size and self.tp_size % groups:
            raise Unsupported(
                f"{tensor.name} has {groups} {'groups' if tensor.groups else 'heads'} and tp_size "
                f"is {self.tp_size}. One must divide the other."
            )
        in_group = (tensor.heads or 1) // groups
        first = self.tp_rank * groups // self.tp_size
        return range(first * in_group, (first + max(groups // self.tp_size, 1)) * in_group)


def _layer_range(layers: object) -> range:
    if isinstance(layers, range) and layers.step == 1:
        layers = (layers.start, layers.stop)
    if isinstance(layers, np.ndarray):
        layers = layers.tolist()
    if not isinstance(layers, tuple | list) or len(layers) != 2:
        raise InvalidArgument(f"layers is {layers!r}, and must be a range or (first, end).")
    first = whole_number("the first layer", layers[0], 0, MAX_LAYERS - 1)
    return range(first, whole_number("the end of the layers", layers[1], first + 1, MAX_LAYERS))
