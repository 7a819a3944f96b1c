"""Where a page's bytes are in host memory. A layout is only an order of axes."""

import math
from collections import defaultdict
from dataclasses import dataclass

from pdxfer.cache.layout.planner import View
from pdxfer.cache.layout.shard import Shard
from pdxfer.cache.layout.spec import MAX_BLOCK_SIZE, KVSpec, TensorSpec
from pdxfer.checks import choice, whole_number
from pdxfer.errors import InvalidArgument

ALIGNMENT = 4096
# Page, Layer, tokeN and Head, outermost first. A row of one token and head is always innermost.
LAYOUTS = {
    "layer_first": "LPNH",
    "page_first": "PNLH",
    "page_first_direct": "PLNH",
    "page_head": "PHNL",
}


def aligned(nbytes: int, alignment: int = ALIGNMENT) -> int:
    return nbytes + -nbytes % alignment


@dataclass(frozen=True)
class Stack:
    """One tensor, such as K, of all the rank's layers that have it in the same form."""

    name: str
    tensor: TensorSpec
    layers: tuple[int, ...]
    heads: range
    pieces: int
    """How many separate pieces a page of it has: one for each layer in `layer_first`, else one."""
    piece_bytes: int
    page_stride: int


class HostLayout:
    """The geometry of one rank's pages. Stacks follow each other, and each starts aligned."""

    def __init__(self, spec: KVSpec, shard: Shard, name: str, page_size: int | None) -> None:
        self.spec, self.shard = spec, shard
        self.name = choice("layout", name, LAYOUTS)
        self._axes = LAYOUTS[self.name]
        # The order of a flat or stored page.
        self.page_axes = self._axes.replace("P", "")
        self.page_size = whole_number(
            "page_size", spec.block_size if page_size is None else page_size, 1, MAX_BLOCK_SIZE
        )
        if self.page_size % spec.block_size:
            raise InvalidArgument(
                f"page_size is {page_size}, and must be a multiple of the block size, "
                f"{spec.block_size}."
            )
        # Under decode context parallelism a rank has one slot in every dcp_size.
        self.page_tokens = self.page_size * shard.dcp_size
        self.layers = shard.layers_of(spec)
        self.stacks = self._stack_layers()
        self.page_bytes = sum(stack.pieces * stack.piece_bytes for stack in self.stacks)

    def nbytes(self, pages: int) -> int:
        return sum(self._stack_bytes(stack, pages) for stack in self.stacks)

    def pages_in(self, nbytes: int) -> int:
        pages = nbytes // sum(stack.pieces * stack.page_stride for stack in self.stacks)
        while pages and self.nbytes(pages) > nbytes:
            pages -= 1
        return pages

    def offsets(self, pages: int) -> list[int]:
        """Where each stack starts."""
        sizes = [self._stack_bytes(stack, pages) for stack in self.stacks]
        return [sum(sizes[:at]) for at in range(len(sizes))]

    def views(self, address: int, pages: int) -> dict[int, dict[str, View]]:
        """By layer and tensor name, for the planner."""
        views: dict[int, dict[str, View]] = defaultdict(dict)
        for stack, offset in zip(self.stacks, self.offsets(pages), strict=True):
            sizes = self._sizes(stack.layers, stack.heads) | {"P": pages}
            strides, stride = {}, stack.tensor.row_bytes
            for axis in reversed(self._axes):
                strides[axis] = stack.page_stride if axis == "P" else stride
                stride = strides[axis] * sizes[axis]
            for at, layer in enumerate(stack.layers):
                views[layer][stack.tensor.name] = View(
                    *(address + offset + at * strides["L"], pages, self.page_size, stack.heads),
                    *(stack.tensor.row_bytes, strides["P"], strides["N"], strides["H"]),
                )
        return views

    def _stack_bytes(self, stack: Stack, pages: int) -> int:
        return aligned(stack.pieces * pages * stack.page_stride)

    def _sizes(self, layers: tuple[int, ...], heads: range) -> dict[str, int]:
        return {"L": len(layers), "N": self.page_size, "H": len(heads)}

    def _stack_layers(self) -> list[Stack]:
        alike: dict[tuple[TensorSpec, bool], list[int]] = defaultdict(list)
        for layer in self.layers:
            for tensor in self.spec.layer(layer).tensors:
                alike[tensor, layer >= self.spec.layers].append(layer)
        stacks: dict[str, Stack] = {}
        outer, _, inner = self._axes.partition("P")
        for (tensor, draft), layers in alike.items():
            name = f"draft_{tensor.name}" if draft else tensor.name
            while name in stacks:
                name += f"-{layers[0]}"
            heads = self.shard.heads_of(tensor)
            sizes = self._sizes(tuple(layers), heads)
            pieces = math.prod(sizes[axis] for axis in outer)
            piece_bytes = math.prod(sizes[axis] for axis in inner) * tensor.row_bytes
            # Only a page in one piece goes straight to a file, so only that is worth padding.
            stride = piece_bytes if outer else aligned(piece_bytes)
            stacks[name] = Stack(name, tensor, tuple(layers), heads, pieces, piece_bytes, stride)
        return list(stacks.values())
