"""pdxfer's block copies alone, for engines that want nothing else.

A copy is between tensors on one GPU and in host memory, in any combination. If a GPU takes part
it is queued on the current stream, like a torch operation. Otherwise it is done when it returns.
"""

import functools
import threading
from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch

from pdxfer._native import CopyPlan
from pdxfer.cache.layout.planner import (
    BlockIds,
    Ids,
    Pairing,
    View,
    as_ids,
    check_distinct,
    used_ids,
)
from pdxfer.cache.memory.copier import Copier
from pdxfer.checks import whole_number
from pdxfer.errors import InvalidArgument, InvalidBlocks, Unsupported

__all__ = ["BlockCopy"]

Backend = Literal["auto", "kernel", "direct"]
_Layers = Sequence[Sequence[torch.Tensor]]

_copier_lock = threading.Lock()
_copier_of = functools.cache(Copier)


class BlockCopy:
    """Copies blocks from one set of cache tensors to another. Make it once, and call it often.

    `src` and `dst` hold, for each layer, that layer's tensors: K and V, with or without scales,
    or one MLA latent. They may have any strides, so long as each row is contiguous.

    `src_axes` and `dst_axes` name the tensors' axes: Block, tokeN, Head and Dim, as in "BHND" or
    "BNHD". A cache of one token a slot is "BHD", and a latent is "BND". A tensor with one axis
    fewer, such as a scale, lacks D.
    """

    def __init__(self, src: _Layers, dst: _Layers, src_axes: str, dst_axes: str) -> None:
        src_views, dst_views = _views("src", src, src_axes), _views("dst", dst, dst_axes)
        _check_pairs(src, dst, src_views, dst_views)
        tensors = [tensor for layer in (*src, *dst) for tensor in layer]
        gpus = {tensor.device for tensor in tensors} - {torch.device("cpu")}
        if len(gpus) > 1 or any(device.type != "cuda" for device in gpus):
            raise Unsupported(f"A copy uses at most one NVIDIA GPU, not {sorted(map(str, gpus))}.")
        with _copier_lock:
            self._copier = _copier_of(gpus.pop() if gpus else torch.device("cpu"))
        self._pageable = self._copier.has_kernels and any(
            tensor.device.type == "cpu" and not tensor.is_pinned() for tensor in tensors
        )
        self._layers = [
            Pairing(*pair, memory=tensors) for pair in zip(src_views, dst_views, strict=True)
        ]
        self._src = [view for layer in src_views for view in layer]
        self._dst = [view for layer in dst_views for view in layer]
        self._all = Pairing(self._src, self._dst, memory=tensors)
        self._blocks = [min(view.blocks for view in side) for side in (self._src, self._dst)]

    @property
    def fast_path(self) -> bool:
        """Whether a kernel can do this copy, and every tensor with 128-bit accesses but scales.

        That takes a GPU on which the kernels work, pinned host memory, and rows aligned to 16
        bytes. Everything else is copied too, more slowly.
        """
        rows = [view for view in (*self._src, *self._dst) if view.row_bytes > 4]
        numbers = [n for view in rows for n in (view.address, view.row_bytes)]
        numbers += [stride for view in rows for stride, size in view.axes if size > 1]
        aligned = all(number % 16 == 0 for number in numbers)
        return self._copier.has_kernels and not self._pageable and aligned

    def one_layer(
        self,
        layer: int,
        src_ids: BlockIds,
        dst_ids: BlockIds,
        tokens: int | None = None,
        *,
        backend: Backend = "auto",
        unroll: int | None = None,
        block_quota: int | None = None,
    ) -> None:
        """Copies one layer's tensors, in one launch. The rest is as for `all_layers`."""
        pairing = self._layers[whole_number("layer", layer, 0, len(self._layers) - 1)]
        self._launch(pairing, src_ids, dst_ids, tokens, _checked(backend), unroll, block_quota)

    def all_layers(
        self,
        src_ids: BlockIds,
        dst_ids: BlockIds,
        tokens: int | None = None,
        *,
        backend: Backend = "auto",
        unroll: int | None = None,
        block_quota: int | None = None,
    ) -> None:
        """Copies the first `tokens` tokens, or else all, of the blocks `src_ids` to `dst_ids`.

        Ids in an int32 or int64 tensor on the GPU are used where they are, and so are not checked.
        Provisional: `backend`, `unroll` (1, 2, 4 or 8 loads in flight for each thread) and
        `block_quota` (the most thread blocks, and so SMs, to use).
        """
        self._launch(self._all, src_ids, dst_ids, tokens, _checked(backend), unroll, block_quota)

    def staged(
        self,
        src_ids: BlockIds,
        dst_ids: BlockIds,
        tokens: int | None = None,
        *,
        unroll: int | None = None,
        block_quota: int | None = None,
    ) -> None:
        """As `all_layers`, from a GPU to page-first host memory, through the copy engine.

        Give the ids on the host: fetching them from the GPU waits for the current stream.
        """
        self._launch(self._all, src_ids, dst_ids, tokens, "staged", unroll, block_quota)

    def _launch(
        self,
        pairing: Pairing,
        src_ids: BlockIds,
        dst_ids: BlockIds,
        tokens: int | None,
        backend: str,
        unroll: int | None,
        block_quota: int | None,
    ) -> None:
        if unroll not in (None, 1, 2, 4, 8):
            raise InvalidArgument(f"unroll is {unroll!r}, and must be 1, 2, 4 or 8.")
        quota = 0 if block_quota is None else whole_number("block_quota", block_quota, 1, 1 << 16)
        if backend == "kernel" and self._pageable:
            raise InvalidArgument('The back end "kernel" needs pinned host tensors, not pageable.')
        by_kernel = backend in ("auto", "kernel") and self._copier.has_kernels
        plan = self._plan(pairing, src_ids, dst_ids, tokens, by_kernel and not self._pageable)
        self._copier.launch(plan, backend, int(unroll or 0), quota)

    def _plan(
        self,
        pairing: Pairing,
        src_ids: BlockIds,
        dst_ids: BlockIds,
        tokens: int | None,
        by_kernel: bool,
    ) -> CopyPlan:
        src, dst = self._ids(src_ids, by_kernel), self._ids(dst_ids, by_kernel)
        sizes = self._src[0].block_size, self._dst[0].block_size
        held = len(src) * sizes[0], len(dst) * sizes[1]
        end = held[0] if tokens is None else whole_number("tokens", tokens, 0)
        if end > min(held):
            raise InvalidBlocks(
                f"{end} tokens are to be copied: src_ids hold {held[0]}, and dst_ids {held[1]}."
            )
        if isinstance(src, np.ndarray):
            used_ids(src, sizes[0], self._blocks[0], 0, end)
        if isinstance(dst, np.ndarray):
            check_distinct(used_ids(dst, sizes[1], self._blocks[1], 0, end))
        return pairing.plan_unchecked(src, dst, 0, end)

    def _ids(self, ids: BlockIds, by_kernel: bool) -> Ids | torch.Tensor:
        if (
            by_kernel
            and isinstance(ids, torch.Tensor)
            and ids.device == self._copier.device
            and ids.dim() == 1
            and ids.dtype in (torch.int32, torch.int64)
        ):
            return ids.contiguous()
        return as_ids(ids)


def _checked(backend: str) -> str:
    if backend not in ("auto", "kernel", "direct"):
        raise InvalidArgument(f'backend is {backend!r}, and must be "auto", "kernel" or "direct".')
    return backend


def _views(side: str, layers: _Layers, axes: str) -> list[list[View]]:
    if not isinstance(axes, str) or "B" not in axes or sorted(axes) != sorted({*axes} & {*"BNHD"}):
        raise InvalidArgument(f"{side}_axes is {axes!r}, and must be B with any of N, H and D.")
    if not _is_list(layers) or not all(map(_is_list, layers)):
        raise InvalidArgument(f"{side} must be a list of layers, each a list of its tensors.")
    return [
        [_view(f"{side}[{layer}][{at}]", tensor, axes) for at, tensor in enumerate(tensors)]
        for layer, tensors in enumerate(layers)
    ]


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple) and len(value) > 0


def _view(name: str, tensor: torch.Tensor, axes: str) -> View:
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
        raise InvalidArgument(f"{name} is a {type(tensor).__name__}, not a dense torch tensor.")
    own_axes = axes.replace("D", "") if tensor.dim() < len(axes) else axes
    if tensor.dim() != len(own_axes) or not tensor.numel():
        raise InvalidArgument(f"{name} has the shape {tuple(tensor.shape)}, and the axes {axes}.")
    if "N" not in own_axes:
        tensor, own_axes = tensor.unsqueeze(0), "N" + own_axes
    view = View.of(tensor, own_axes, name=name)
    if view.overlaps_itself():
        raise Unsupported(f"{name} has the strides {tensor.stride()}, so its rows overlap.")
    return view


def _check_pairs(
    src: _Layers, dst: _Layers, src_views: list[list[View]], dst_views: list[list[View]]
) -> None:
    counts = [len(layer) for layer in src], [len(layer) for layer in dst]
    if counts[0] != counts[1]:
        raise InvalidArgument(f"src's layers have {counts[0]} tensors, and dst's {counts[1]}.")
    for layer, count in enumerate(counts[0]):
        for at in range(count):
            ours, theirs = (
                f"{len(views[layer][at].heads)} heads of {views[layer][at].row_bytes} bytes of "
                f"{tensors[layer][at].dtype}"
                for tensors, views in ((src, src_views), (dst, dst_views))
            )
            if ours != theirs:
                raise InvalidArgument(f"src[{layer}][{at}] has {ours}, and dst has {theirs}.")
