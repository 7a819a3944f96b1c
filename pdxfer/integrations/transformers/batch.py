"""The requests behind the rows of a cache: reads a layer from their blocks, and writes one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch.nn.functional import pad

from pdxfer.cache.layout.spec import KVSpec, TensorSpec
from pdxfer.errors import InvalidArgument, InvalidState, Unsupported
from pdxfer.integrations.transformers import positions
from pdxfer.integrations.transformers.blocks import RequestBlocks
from pdxfer.integrations.transformers.layers import BY_TOKEN, Named
from pdxfer.integrations.transformers.rows import Rows

if TYPE_CHECKING:  # The roles load UCX, which a program that only caches does not need.
    from pdxfer.prefill.api import Outgoing

OFFSET = "position_offset"
"""The name under which a transfer carries its request's offset. positions.py explains offsets."""


@dataclass
class Request:
    """One row of a batch."""

    blocks: RequestBlocks
    written: int
    """The tokens that are in the blocks. They may be being read, so they are not written again."""
    outgoing: Outgoing | None = None


class Batch:
    """Its methods take the columns of the cache, and turn them into each request's tokens."""

    def __init__(self, title: str, spec: KVSpec, requests: Sequence[Request], rows: Rows) -> None:
        self._title, self._spec, self.requests, self._rows = title, spec, requests, rows

    def tensors(self, layer: int) -> dict[str, TensorSpec]:
        tensors = self._spec.layer(layer).tensors if layer < self._spec.layers else ()
        return {tensor.name: tensor for tensor in tensors}

    def has_keys(self, layer: int) -> bool:
        return any(name in BY_TOKEN for name in self.tensors(layer))

    def refusal(self, why: str) -> Unsupported:
        return Unsupported(f"{self._title} cannot be resumed exactly: {why}.")

    def has_column(self, layer: int, column: int) -> bool:
        """Whether no request has a placeholder for its keys and values there."""
        tensor = next(tensor for name, tensor in self.tensors(layer).items() if name in BY_TOKEN)
        return all(
            column < padding or request.blocks.has_block(layer, tensor, column - padding)
            for request, padding in zip(self.requests, self._rows.padding, strict=True)
        )

    def read(self, layer: int, first: int, columns: int, device: torch.device) -> Named:
        """A copy of the layer for a cache of `columns`. Keys and values start at `first`."""
        named = {}
        for name, tensor in self.tensors(layer).items():
            parts = []
            for request, padding in zip(self.requests, self._rows.padding, strict=True):
                start = max(first - padding, 0) if name in BY_TOKEN else 0
                with request.blocks.in_use():
                    part = request.blocks.read(layer, tensor, start, columns - padding).to(device)
                # Keys and values go by column, and compressed rows by the request's own tokens.
                if name in BY_TOKEN and (missing := columns - first - len(part)):
                    part = pad(part, (0, 0, 0, 0, missing, 0))
                elif name not in BY_TOKEN and not tensor.rows:
                    room = -(-columns // request.blocks.table(layer, tensor).ratio)
                    part = pad(part, (0, 0, 0, 0, 0, room - len(part)))
                parts.append(part)
            named[name] = torch.stack(parts) if len(parts) > 1 else parts[0][None]
        return named

    def check_rows(self, rows: int) -> None:
        if rows != (count := len(self.requests)):
            have = "A request is one sequence" if count == 1 else f"The cache has {count} requests"
            raise InvalidArgument(
                f"{have}, and the model ran on {rows}. For a batch, make the cache from lists "
                "with an entry for each row."
            )

    def check_room(self, start: int, end: int) -> None:
        """Raises if the columns [start, end) go beyond a request, or if all have failed."""
        errors = [request.outgoing and request.outgoing.error for request in self.requests]
        if errors[0] and all(errors):  # nobody waits for the rest of this forward pass
            raise errors[0]
        for _, request, first, last in self._spans(start, end):
            if request.outgoing and last > request.outgoing.tokens:
                raise InvalidArgument(
                    f"The model ran on tokens {first} to {last}, and the request has "
                    f"{request.outgoing.tokens}."
                )

    def begin(self, start: int, end: int) -> None:
        """Called before a forward pass over the columns [start, end)."""
        self.check_room(start, end)
        for _, request, _, last in self._spans(start, end):
            with request.blocks.in_use():
                request.blocks.unrecord_state(last)

    def write(self, layer: int, named: Named, start: int, end: int, *, by_token: bool) -> None:
        """Writes either the keys and values of the columns [start, end), or all the rest."""
        tensors = self.tensors(layer)
        self._check_shapes(layer, named, by_token=by_token)
        for row, request, first, last in self._spans(start, end) if named else ():
            with request.blocks.in_use():
                for name, part in named.items():
                    tensor, values = tensors[name], part[row]
                    if by_token:
                        values = values[first - last :]
                    elif not tensor.rows:
                        ratio = request.blocks.table(layer, tensor).ratio
                        values = values[first // ratio : last // ratio]
                    request.blocks.write(layer, tensor, first, last, values)

    def send(self, layer: int, start: int, end: int) -> None:
        """Says that all of a layer's tensors have been written for these columns."""
        for _, request, first, last in self._spans(start, end) if layer < self._spec.layers else ():
            if request.outgoing:
                request.outgoing.layer(layer, first, last)

    def end(self, start: int, end: int) -> None:
        """Called after every layer has been written for these columns."""
        for _, request, first, last in self._spans(start, end):
            with request.blocks.in_use():
                request.blocks.record_state(last)
                request.blocks.record_windows(first, last)
                request.blocks.wait_for_device()
            request.written = last

    def go_back(self, columns: int) -> None:
        """Lets the tokens from this column on be written again, with other values."""
        for request, padding in zip(self.requests, self._rows.padding, strict=True):
            if (tokens := max(columns - padding, 0)) >= request.written:
                continue
            if request.outgoing:
                raise InvalidState(
                    f"The cache cannot go back to token {tokens}, as {request.written} are sent."
                )
            with request.blocks.in_use():
                request.blocks.forget_states(after=tokens)
                request.blocks.forget_windows(tokens)
            request.written = tokens

    def remember_offsets(self, position_ids: torch.Tensor | None, start: int, end: int) -> None:
        """Remembers the offsets at the end of the pass, and wherever a cache hit could end."""
        size = self._spec.block_size
        for row, request, first, last in self._spans(start, end) if self._rows.has_offsets else ():
            for tokens in {*range(first - first % size + size, last, size), last}:
                offset = positions.offset_after(position_ids, row, tokens - last - 1, tokens - 1)
                if offset is not None and (key := self._last_key(request, tokens)) is not None:
                    positions.remember(key, tokens, offset)

    def recall_offsets(self) -> None:
        for row, request in enumerate(self.requests):
            if self._rows.offsets[row] is None:
                key = self._last_key(request, request.written)
                self._rows.offsets[row] = (
                    None if key is None else positions.recall(key, request.written)
                )

    def send_offsets(self) -> None:
        for request, offset in zip(self.requests, self._rows.offsets, strict=True):
            if request.outgoing and self._rows.has_offsets:
                request.outgoing._attach(OFFSET, offset)

    def _last_key(self, request: Request, tokens: int) -> torch.Tensor | None:
        """The last token's key in the last layer that keeps all tokens, if the model has one."""
        for layer in reversed(range(self._spec.layers)):
            tensors = self.tensors(layer)
            key = tensors.get("k") or tensors.get("latent")
            if key and not self._spec.layer(layer).window:
                return request.blocks.read(layer, key, tokens - 1, tokens)
        return None

    def _spans(self, start: int, end: int) -> Iterator[tuple[int, Request, int, int]]:
        """Each row and request, with its tokens in these columns that have yet to be written.

        A request that has failed is left out, and the others go on.
        """
        for row, (request, padding) in enumerate(
            zip(self.requests, self._rows.padding, strict=True)
        ):
            first, last = max(start - padding, request.written), end - padding
            if first < last and not (request.outgoing and request.outgoing.error):
                yield row, request, first, last

    def _check_shapes(self, layer: int, named: Named, *, by_token: bool) -> None:
        """A model's code may cache something other than its configuration suggests."""
        tensors = self.tensors(layer)
        states = {name for name, tensor in tensors.items() if tensor.rows}
        wanted = {
            name: (tensor.heads or 1, tensor.width or 1, tensor.torch_dtype, tensor.rows)
            for name, tensor in tensors.items()
            if (name in BY_TOKEN) == by_token
        }
        found = {
            name: (*part.shape[2:], part.dtype, part.shape[1] if name in states else None)
            for name, part in named.items()
        }
        if found != wanted:
            raise self.refusal(
                f"layer {layer} caches the heads, widths, dtypes and rows {found}, and the spec "
                f"says {wanted}"
            )
