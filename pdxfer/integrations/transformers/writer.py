"""Follows a model's forward passes, and writes each layer to the blocks as soon as it is final.

Keys and values are final when the cache gets them. A state or a compressed row is not: models
change those in place, and do not say when they are done. Such a layer is written once the model
has gone on to a later one, or at the end of the pass.
"""

from collections.abc import Sequence
from typing import Any

import torch

from pdxfer.errors import InvalidState
from pdxfer.integrations.transformers import layers
from pdxfer.integrations.transformers.batch import Batch


class Writer:
    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self._columns: tuple[int, int] | None = None
        """The columns [start, end) that the running forward pass computes."""
        self._next_layer = 0
        """The first layer that this pass has yet to finish."""
        for request in batch.requests:
            with request.blocks.in_use():
                request.blocks.forget_states(after=request.written)
                request.blocks.forget_windows(request.written)
        batch.send_offsets()

    def begin(self, start: int, end: int) -> None:
        self.batch.begin(start, end)
        self._columns, self._next_layer = (start, end), 0

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def write_keys_and_values(
        self, held: Sequence[Any], number: int, keys: torch.Tensor, values: torch.Tensor
    ) -> None:
        """Called before the cache's own layer takes them. `held` is the cache's list of layers."""
        self.finish_layers(held, before=number)
        start = int(held[number].get_seq_length())
        end = start + keys.shape[2]
        self.batch.check_rows(len(keys))
        self.batch.check_room(start, end)
        named = layers.name_keys_and_values(self.batch.tensors(number), keys, values)
        self.batch.write(number, named, start, end, by_token=True)
        if layers.has_only_keys_and_values(held[number]):
            self.batch.write(number, {}, start, end, by_token=False)  # checks that the spec agrees
            self.batch.send(number, start, end)
            self._next_layer = number + 1

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def finish_layers(self, held: Sequence[Any], before: int) -> None:
        if self._columns is None:
            if not all(map(layers.has_only_keys_and_values, held)):
                raise InvalidState(
                    "The cache saw no forward pass begin, and so cannot tell when its states are "
                    "final. Call the model that it was made for, as model(...) or generate(...)."
                )
            return
        start, end = self._columns
        for number in range(self._next_layer, before):
            if self.batch.has_keys(number) and held[number].get_seq_length() != end:
                raise self.batch.refusal(f"the model passed over the cache of layer {number}")
            self._write_the_rest(held, number, start, end)
            self.batch.send(number, start, end)
            self._next_layer = number + 1

    def end(self, held: Sequence[Any], position_ids: torch.Tensor | None) -> None:
        assert self._columns, "a pass ends only after it has begun"
        self.finish_layers(held, before=len(held))
        (start, end), self._columns = self._columns, None
        self.batch.remember_offsets(position_ids, start, end)
        self.batch.send_offsets()
        self.batch.end(start, end)

    def go_back(self, held: Sequence[Any], columns: int) -> None:
        """Called after the cache has dropped its last tokens, as when a draft was wrong.

        The blocks have the states of the dropped tokens, so the last column is written again.
        """
        start = max(columns - 1, 0)
        self.batch.go_back(start)
        self.batch.begin(start, columns)
        for number in range(len(held)) if columns else ():
            self._write_the_rest(held, number, start, columns)
        self.batch.end(start, columns)

    def _write_the_rest(self, held: Sequence[Any], number: int, start: int, end: int) -> None:
        named = layers.name_the_rest(self.batch.tensors(number), held[number])
        self.batch.write(number, named, start, end, by_token=False)
