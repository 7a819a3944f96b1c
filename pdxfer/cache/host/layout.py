"""Where a page's bytes are in host memory. A layout is only an order of axes."""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from pdxfer.cache.layout.planner import View
from pdxfer.cache.layout.shard import Shard
from pdxfer.cache.layout.spec import MAX_BLOCK_SIZE, KVSpec, TensorSpec
from pdxfer.cache.layout.tables import Table, tables_of
from pdxfer.cache.memory.host_memory import aligned
from pdxfer.checks import choice, whole_number
from pdxfer.errors import InvalidArgument, Unsupported

# Page, Layer, tokeN and Head, outermost first. A row of one token and head is always innermost.
LAYOUTS = {
    "layer_first": "LPNH",
    "page_first": "PNLH",
    "page_first_direct": "PLNH",
    "page_head": "PHNL",
}
# A state moves whole, and fastest in the order that a pool has it in.
_STATE_AXES = "PLHN"


@dataclass(frozen=True)
class Stack:
    """One tensor, such as K, of all the rank's layers that have it in the same form."""

    name: str
    tensor: TensorSpec
    layers: tuple[int, ...]
    heads: range
    rows: int
    """The rows in a page: this rank's tokens, or fewer if compressed, or those of one state."""
    pieces: int
    """How many separate pieces a page of it has: one for each layer in `layer_first`, else one."""
    piece_bytes: int
    page_stride: int


class HostLayout:
    """The geometry of one rank's pages. Stacks follow each other, and each starts aligned.

    A page has the tensors of the block tables `tables`, or of all of them.
    """

    def __init__(
        self,
        spec: KVSpec,
        shard: Shard,
        name: str,
        page_size: int | None,
        tables: Collection[str] | None = None,
    ) -> None:
        self.spec, self.shard = spec, shard
        self.name = choice("layout", name, LAYOUTS)
        self.tables = {
            table.name: table
            for table in cached_tables(spec, shard).values()
            if tables is None or table.name in tables
        }
        has_states = any(table.kind == "state" for table in self.tables.values())
        self._axes = _STATE_AXES if has_states and self.name != "page_head" else LAYOUTS[self.name]
        # The order of a flat or stored page.
        self.page_axes = self._axes.replace("P", "")
        self.page_size = checked_page_size(spec, page_size)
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
            sizes = {"P": pages, "L": len(stack.layers), "N": stack.rows, "H": len(stack.heads)}
            strides, stride = {}, stack.tensor.row_bytes
            for axis in reversed(self._axes):
                strides[axis] = stack.page_stride if axis == "P" else stride
                stride = strides[axis] * sizes[axis]
            for at, layer in enumerate(stack.layers):
                views[layer][stack.tensor.name] = View(
                    address=address + offset + at * strides["L"],
                    blocks=pages,
                    block_size=stack.rows,
                    heads=stack.heads,
                    row_bytes=stack.tensor.row_bytes,
                    block_stride=strides["P"],
                    token_stride=strides["N"],
                    head_stride=strides["H"],
                )
        return views

    def _stack_bytes(self, stack: Stack, pages: int) -> int:
        return aligned(stack.pieces * pages * stack.page_stride)

    def _stack_layers(self) -> list[Stack]:
        alike: dict[tuple[TensorSpec, bool, int], list[int]] = defaultdict(list)
        for layer in self.layers:
            for tensor in self.spec.layer(layer).tensors:
                if table := self.tables.get(self.spec.table_of(layer, tensor)):
                    rows = tensor.rows or self.page_tokens // table.block_tokens * table.block_rows
                    alike[tensor, layer >= self.spec.layers, rows].append(layer)
        stacks: dict[str, Stack] = {}
        outer, _, inner = self._axes.partition("P")
        for (tensor, draft, rows), layers in alike.items():
            name = f"draft_{tensor.name}" if draft else tensor.name
            while name in stacks:
                name += f"-{layers[0]}"
            heads = self.shard.heads_of(tensor)
            sizes = {"L": len(layers), "N": rows, "H": len(heads)}
            pieces = math.prod(sizes[axis] for axis in outer)
            piece_bytes = math.prod(sizes[axis] for axis in inner) * tensor.row_bytes
            # Only a page in one piece goes straight to a file, so only that is worth padding.
            stride = piece_bytes if outer else aligned(piece_bytes)
            stacks[name] = Stack(
                name, tensor, tuple(layers), heads, rows, pieces, piece_bytes, stride
            )
        return list(stacks.values())


def cached_tables(spec: KVSpec, shard: Shard) -> dict[str, Table]:
    """A rank's tables. A pipeline stage may have none, and then has nothing to put in a page."""
    if not (tables := tables_of(spec, shard)):
        raise Unsupported(f"The rank ({shard}) has no layer with a cache.")
    return tables


def checked_page_size(spec: KVSpec, page_size: int | None) -> int:
    """A page is whole blocks of every table but those of states, and the same on every rank."""
    tables = [spec.table(name) for name in spec.tables]
    sizes = [table.block_size or spec.block_size for table in tables if table.kind != "state"]
    smallest = math.lcm(*sizes or [spec.block_size])
    size = whole_number(
        "page_size", smallest if page_size is None else page_size, 1, MAX_BLOCK_SIZE
    )
    if size % smallest:
        raise InvalidArgument(
            f"page_size is {page_size}, and must be a multiple of the block size, {smallest}."
        )
    return size
