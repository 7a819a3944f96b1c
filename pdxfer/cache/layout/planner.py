"""The one planner: two views, their block ids, and a range of tokens and heads give a CopyPlan."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pdxfer._native import CopyPlan, CpuExecutor, first_outside
from pdxfer.errors import InvalidArgument, InvalidBlocks, Unsupported

Ids = NDArray[np.int64]
BlockIds = Sequence[int] | NDArray[np.integer[Any]] | torch.Tensor
BlockTables = BlockIds | Mapping[str, BlockIds]
"""One list of ids for all layers, or one for each block table."""

# A few cores fill the memory bus, and the model wants the rest.
_MOST_COPY_THREADS = 4


@dataclass(frozen=True, slots=True)
class View:
    """A tensor as strides, in bytes, over block, token and head. Each row is contiguous.

    `address` is that of the first of `heads`, which are numbered as in the whole model. In a state
    or a compressed table the token axis counts rows, and `block_size` is the rows in a block.
    """

    address: int
    blocks: int
    block_size: int
    heads: range
    row_bytes: int
    block_stride: int
    token_stride: int
    head_stride: int

    @classmethod
    def of(cls, tensor: torch.Tensor, axes: str, first_head: int = 0, name: str = "") -> "View":
        """Describes a tensor whose `axes` are letters: Block, tokeN, and any of Head and Dim."""
        sizes = dict(zip(axes, tensor.shape, strict=True))
        strides = {
            axis: stride * tensor.itemsize
            for axis, stride in zip(axes, tensor.stride(), strict=True)
        }
        if sizes.get("D", 1) > 1 and strides["D"] != tensor.itemsize:
            raise Unsupported(
                f"{name or 'The tensor'} has the strides {tensor.stride()}: the values of one "
                "token and head must be adjacent, with a stride of 1."
            )
        row_bytes = sizes.get("D", 1) * tensor.itemsize
        # torch reports any stride for an axis of one, so give those the stride of a dense tensor.
        token_stride = strides["N"] if sizes["N"] > 1 else row_bytes
        head_stride = strides["H"] if sizes.get("H", 1) > 1 else row_bytes
        heads = range(first_head, first_head + sizes.get("H", 1))
        return cls(
            address=tensor.data_ptr(),
            blocks=sizes["B"],
            block_size=sizes["N"],
            heads=heads,
            row_bytes=row_bytes,
            block_stride=strides["B"],
            token_stride=token_stride,
            head_stride=head_stride,
        )

    @property
    def axes(self) -> list[tuple[int, int]]:
        """The stride and the size of each axis."""
        return [
            (self.block_stride, self.blocks),
            (self.token_stride, self.block_size),
            (self.head_stride, len(self.heads)),
        ]

    @property
    def end(self) -> int:
        """The address after the last byte."""
        return (
            self.address + sum(stride * (size - 1) for stride, size in self.axes) + self.row_bytes
        )

    def overlaps_itself(self) -> bool:
        """Whether two rows may share bytes, so that a copy into one would damage another."""
        reach = self.row_bytes
        for stride, size in sorted(self.axes):
            if size > 1 and stride < reach:
                return True
            reach += stride * (size - 1)
        return False

    def native(self, first_head: int) -> tuple[int, int, int, int]:
        """The view as native code takes it: the address of `first_head`, and the three strides."""
        address = self.address + (first_head - self.heads.start) * self.head_stride
        return address, self.block_stride, self.token_stride, self.head_stride


def overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def copy_row(src: View, dst: View, heads: range) -> tuple[int, ...]:
    """One row of a plan, for some heads that both views hold: a TensorCopy of csrc/plan.h."""
    return (*src.native(heads.start), *dst.native(heads.start), len(heads), src.row_bytes)


class Pairing:
    """Source and destination views, matched once, to plan any number of copies between them.

    All sources share one block table and all destinations another. Each pair copies the heads that
    both hold. Plans keep `memory`, the views' owners, alive.
    """

    def __init__(
        self,
        sources: Sequence[View],
        destinations: Sequence[View],
        memory: object = (),
    ) -> None:
        self._src_block_size, self._src_blocks = _table_shape(sources)
        self._dst_block_size, self._dst_blocks = _table_shape(destinations)
        if len(sources) != len(destinations):
            raise InvalidArgument(f"{len(sources)} sources face {len(destinations)} destinations.")
        rows = []
        for src, dst in zip(sources, destinations, strict=True):
            if src.row_bytes != dst.row_bytes:
                raise InvalidArgument(
                    f"A source has rows of {src.row_bytes} bytes, and its destination of "
                    f"{dst.row_bytes}."
                )
            if both := overlap(src.heads, dst.heads):
                rows.append(copy_row(src, dst, both))
        self.rows = np.array(rows, np.int64).reshape(-1, 10)
        self._memory = memory

    def plan(self, src_ids: BlockIds, dst_ids: BlockIds, start: int, end: int) -> CopyPlan:
        """Plans tokens [start, end). Both lists of ids begin at token 0."""
        src, dst = as_ids(src_ids), as_ids(dst_ids)
        if not 0 <= start <= end:
            raise InvalidArgument(f"The tokens run from {start} to {end}.")
        used_ids(src, self._src_block_size, self._src_blocks, start, end)
        check_distinct(used_ids(dst, self._dst_block_size, self._dst_blocks, start, end))
        return self.plan_unchecked(src, dst, start, end)

    def plan_unchecked(
        self, src_ids: Ids | torch.Tensor, dst_ids: Ids | torch.Tensor, start: int, end: int
    ) -> CopyPlan:
        """For ids that the caller has checked. They are borrowed, and may be int32 or on a GPU."""
        return CopyPlan(
            self.rows,
            src_ids,
            self._src_block_size,
            dst_ids,
            self._dst_block_size,
            start,
            end,
            self._memory,
        )


def _table_shape(views: Sequence[View]) -> tuple[int, int]:
    block_sizes = sorted({view.block_size for view in views})
    if len(block_sizes) != 1:
        raise InvalidArgument(f"One side has the block sizes {block_sizes}, and needs exactly one.")
    return block_sizes[0], min(view.blocks for view in views)


def as_ids(block_ids: BlockIds) -> Ids:
    """A private int64 copy, so that the caller's later changes cannot reach a copy in flight."""
    try:
        ids = np.array(block_ids.cpu().numpy() if torch.is_tensor(block_ids) else block_ids)
    except (TypeError, ValueError, RuntimeError):
        ids = np.array(None)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise InvalidBlocks(f"Block ids must be a flat list of integers, not {block_ids!r:.80}.")
    return ids.astype(np.int64, copy=False)


def used_ids(ids: Ids, block_size: int, blocks: int, start: int, end: int) -> Ids:
    """The ids of the blocks that hold tokens [start, end), checked against a pool of `blocks`."""
    if start >= end:
        return ids[:0]
    needed = -(-end // block_size)
    if len(ids) < needed:
        raise InvalidBlocks(
            f"{end} tokens need {needed} blocks of {block_size}, and {len(ids)} were given."
        )
    used = ids[start // block_size : needed]
    check_in_pool(used, blocks)
    return used


def check_in_pool(ids: Ids, blocks: int) -> None:
    if (block := first_outside(ids, blocks)) is not None:
        raise InvalidBlocks(f"Block id {block} is outside the pool, which has 0 to {blocks - 1}.")


def check_distinct(ids: Ids) -> None:
    if len(ids) > 1:
        ordered = np.sort(ids)
        repeated = ordered[1:][ordered[1:] == ordered[:-1]]
        if len(repeated):
            raise InvalidBlocks(f"Block id {repeated[0]} is given more than once.")


def cpu_executor(threads: int | None = None) -> CpuExecutor:
    """A new executor. Its threads start at the first large copy and end when it is dropped."""
    return CpuExecutor(threads or min(len(os.sched_getaffinity(0)), _MOST_COPY_THREADS))
