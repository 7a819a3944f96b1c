"""Describes SGLang's buffers, of which KVArgs has only addresses and sizes, as pdxfer's tensors.

A buffer is an array of items, and an item is a page or a request's state. All are taken as bytes.
Where the order within an item is not known, each rank's items count as one head of their own.
They then move whole, and the hello refuses a peer that has another TP size or page size.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from pdxfer.cache.layout.spec import MAX_WIDTH, TensorSpec
from pdxfer.errors import Unsupported

Tensors = list[tuple[TensorSpec, torch.Tensor]]


@dataclass(frozen=True)
class Buffer:
    name: str
    table: str
    items: torch.Tensor
    """[items, bytes]"""

    def by_token(self, page_size: int, heads: int | None, local_heads: int) -> Tensors:
        """For pages of [tokens, heads, bytes]. Without `heads`, every rank has the same."""
        rows = torch.unflatten(self.items, 1, (page_size, local_heads, -1))
        return [self._tensor(self.name, rows if heads else rows[:, :, 0], heads)]

    def whole(self, tokens: int, heads: int | None) -> Tensors:
        """For items of any inner order, in an opaque table whose blocks have `tokens` rows."""
        size = self.items.shape[1]
        if size < tokens:
            raise Unsupported(f"SGLang's {self.name} has {size} bytes for {tokens} tokens.")
        parts = {self.name: self.items[:, : size - size % tokens]}
        if size % tokens:
            # A padded page does not divide into rows. A second tensor, of one byte in each row,
            # covers its end. The few bytes that are in both are written twice with one value.
            parts[f"{self.name} end"] = self.items[:, -tokens:]
        shape = (tokens, 1, -1) if heads else (tokens, -1)
        return [
            self._tensor(name, torch.unflatten(part, 1, shape), heads)
            for name, part in parts.items()
        ]

    def state(self, outer: int, local_heads: Sequence[int], ranks: int | None) -> Tensors:
        """For states of [outer, heads, bytes], whose heads come in runs that each split by rank.

        Without `ranks`, every rank has the same.
        """
        tensors = []
        state = torch.unflatten(self.items, 1, (outer, sum(local_heads), -1)).transpose(1, 2)
        if outer == 1:  # A head's bytes are contiguous, so they can be cut into shorter rows.
            size = state.shape[-1]
            rows = next(n for n in range(-(-size // MAX_WIDTH), size + 1) if size % n == 0)
            state = torch.unflatten(state[:, :, 0], 2, (rows, -1))
        for number, run in enumerate(torch.split(state, list(local_heads), dim=1)):
            name, heads = f"{self.name}.{number}", ranks and ranks * run.shape[1]
            tensors.append(self._tensor(name, run if heads else run[:, 0], heads, run.shape[2]))
        return tensors

    def _tensor(
        self, name: str, view: torch.Tensor, heads: int | None, rows: int | None = None
    ) -> tuple[TensorSpec, torch.Tensor]:
        return TensorSpec(name, view.shape[-1], "uint8", heads, table=self.table, rows=rows), view


def items_at(address: int, count: int, item_bytes: int, device: torch.device) -> torch.Tensor:
    """A view of memory that SGLang owns, and keeps for as long as its process lives."""
    storage = torch._C._construct_storage_from_data_pointer(address, device, count * item_bytes)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage).view(count, item_bytes)
