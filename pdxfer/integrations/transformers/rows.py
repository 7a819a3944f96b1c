"""Fits a cache and the inputs of a model's call to each other.

The rows of a batch are padded on the left, so a row's token t is in the column `padding` + t. All
rows of a cache end in one column, and transformers computes from that column on.
"""

import logging
from typing import Any

import torch
from transformers import DynamicCache, PreTrainedModel

from pdxfer.errors import InvalidArgument, Unsupported
from pdxfer.integrations.transformers import layers, positions
from pdxfer.integrations.transformers.hooks import Arguments, parameter_names
from pdxfer.integrations.transformers.specs import title_of

log = logging.getLogger(__name__)

_MEDIA_TOKENS = ("image_token_id", "video_token_id")
_COUNT_PADDING = ("kosmos-2.5", "paligemma")
_PER_TOKEN = ("position_ids", "token_type_ids", "mm_token_type_ids")


class Rows:
    """All that a cache knows of its rows beside their values. It refers to no pool or model."""

    def __init__(self, model: PreTrainedModel, tokens: list[int], *, padded: bool) -> None:
        self.padded = padded
        """Whether the mask's leading zeros are padding. If not, every column is a token."""
        self.padding = [max(tokens) - own for own in tokens]
        self.has_offsets = positions.has_offsets(model)
        self.offsets: list[int | None] = [None if own and self.has_offsets else 0 for own in tokens]
        """What each row adds to a token's number to get its position. None where it is unknown."""
        self.before_window: dict[int, layers.Pair] = {}
        """For each full window, the token before it, as the cache was loaded."""
        self._loaded_columns = max(tokens)
        self._whole_prompt = 0
        """The columns of the prompt that `generate` was given, until its first forward pass."""
        self._title, self._config = title_of(model), model.config
        self._takes_positions = "position_ids" in parameter_names(model)

    def take(self, rows: list[int]) -> None:
        """Follows the cache, when its rows are chosen, repeated or reordered."""
        self.padding = [self.padding[row] for row in rows]
        self.offsets = [self.offsets[row] for row in rows]
        self.before_window = {}

    def empty(self, cache: DynamicCache) -> None:
        cache.layers = DynamicCache(config=self._config).layers
        self.offsets, self.before_window = [0] * len(self.offsets), {}

    def before_generate(
        self,
        cache: DynamicCache,
        model: PreTrainedModel,
        prompt: torch.Tensor,
        arguments: Arguments,
    ) -> None:
        """Leaves every row at least one token to compute, since its logits give the next."""
        columns, mask = int(cache.get_seq_length()), arguments.get("attention_mask")
        self._whole_prompt = 0
        positions.forget_offsets(model.base_model)
        if not columns:
            return
        if mask is None and self.padded and len(prompt) == len(self.padding):
            mask = arguments["attention_mask"] = self._mask(prompt.shape[1], prompt.device)
        is_whole = mask is None or mask.shape[-1] == prompt.shape[1]
        if is_whole:
            self._whole_prompt = prompt.shape[1]
            columns = self._fit_prompt(cache, columns, prompt.shape[1], mask)
        has_cached_media = self._has_media(prompt[:, :columns]) if is_whole else None
        if has_cached_media and not self._has_media(prompt[:, columns:]):
            for name in [name for name in arguments if name.startswith("pixel_values")]:
                del arguments[name]  # the model would find no tokens to put these images in
        if not self.has_offsets or arguments.get("position_ids") is not None:
            return
        if is_whole and (_has_grids(arguments) or has_cached_media is False):
            return  # transformers sees all the images, and works out the positions
        mask = torch.ones(prompt.shape[:2], device=prompt.device) if mask is None else mask
        numbers = (mask.long().cumsum(-1) - 1).clamp_min(0)
        arguments["position_ids"] = self._with_offsets(numbers, arguments, columns)

    def before_module(
        self, cache: DynamicCache, module: torch.nn.Module, name: str, arguments: Arguments
    ) -> tuple[int, int]:
        """Returns the columns [start, end) that the pass computes. May be called again for it.

        `name` is that of the argument with the tokens or their embeddings.
        """
        start, inputs = int(cache.get_seq_length()), arguments[name]
        whole_prompt, self._whole_prompt = self._whole_prompt, 0
        if start and 0 < whole_prompt <= inputs.shape[1]:
            # Assisted generation begins with the whole prompt, whatever the cache holds.
            arguments[name] = inputs = inputs[:, start:]
            for other in _PER_TOKEN:
                if arguments.get(other) is not None:
                    arguments[other] = arguments[other][..., -inputs.shape[1] :]
        if not (count := inputs.shape[1]):
            raise InvalidArgument(
                f"The model got no token to compute after the cache's {start}. Give generate() "
                "the whole prompt, or load the cache for prompt[:-1], which always leaves one."
            )
        if self.padded:
            start = self._fit_mask(cache, start, inputs, arguments)
        if arguments.get("position_ids") is None:
            self._give_positions(module, start, inputs, arguments)
        return start, start + count

    def note_positions(self, position_ids: torch.Tensor | None, end: int) -> None:
        """Updates the rows' offsets, after a forward pass that ended at the column `end`."""
        for row, padding in enumerate(self.padding) if self.has_offsets else ():
            if end > padding:
                self.offsets[row] = positions.offset_after(position_ids, row, -1, end - 1 - padding)

    def _fit_prompt(self, cache: DynamicCache, columns: int, length: int, mask: Any) -> int:
        padding = self._padding_in(mask) if self.padded else self.padding
        ends = [new + held for new, held in zip(padding, self._tokens(columns), strict=True)]
        if max(ends) > length:
            raise InvalidArgument(
                f"The cache holds {self._tokens(columns)} tokens, and generate() was given only "
                f"{[length - new for new in padding]}. It needs the whole prompt."
            )
        wanted = min(*ends, length - 1)
        if self._realign(cache, columns, wanted, padding):
            return wanted
        log.warning(
            "%s computes the prompt anew. Its states or windows are those after %s tokens, and "
            "cannot go back to column %d. Load prompt[:-1], and in a batch leave each row the "
            "same number of tokens to compute.",
            self._title,
            self._tokens(columns),
            wanted,
        )
        self.empty(cache)
        self.padding = padding
        return 0

    def _fit_mask(
        self, cache: DynamicCache, columns: int, inputs: torch.Tensor, arguments: Arguments
    ) -> int:
        mask, count = arguments.get("attention_mask"), inputs.shape[1]
        if mask is None and any(self.padding):
            arguments["attention_mask"] = self._mask(columns + count, inputs.device)
        elif isinstance(mask, torch.Tensor) and mask.dim() == 2:
            wanted, padding = mask.shape[1] - count, self._padding_in(mask)
            masked = [max(wanted - new, 0) for new in padding]
            if masked != self._tokens(columns) or not self._realign(
                cache, columns, wanted, padding
            ):
                raise InvalidArgument(
                    f"The cache holds {self._tokens(columns)} tokens, and the attention mask has "
                    f"{masked} before the new ones."
                )
            columns = wanted
        # These would count the padding in a token's position, or in their choice of blocks.
        by_column = self._config.model_type in _COUNT_PADDING or hasattr(
            self._config.get_text_config(), "index_block_size"
        )
        has_keys = not all(cache.is_linear)
        if any(self.padding) and (by_column or (has_keys and not self._takes_positions)):
            raise Unsupported(
                f"{self._title} computes other values for a padded row than for the same tokens "
                "alone. Batch only prompts of one length."
            )
        return columns

    def _give_positions(
        self, module: torch.nn.Module, start: int, inputs: torch.Tensor, arguments: Arguments
    ) -> None:
        """Without them, a model counts padding as tokens, and adds another prompt's offset."""
        positions.forget_offsets(module)
        if not self._takes_positions or (_has_grids(arguments) and not start):
            return
        if any(self.padding) or _has_grids(arguments) or set(self.offsets) != {0}:
            columns = torch.arange(start, start + inputs.shape[1], device=inputs.device)
            numbers = (columns - columns.new_tensor(self.padding)[:, None]).clamp_min(0)
            arguments["position_ids"] = self._with_offsets(numbers, arguments, start)

    def _with_offsets(
        self, numbers: torch.Tensor, arguments: Arguments, start: int
    ) -> torch.Tensor:
        if start and (None in self.offsets or (self.has_offsets and _has_grids(arguments))):
            raise positions.unknown_positions()
        return numbers + numbers.new_tensor(self.offsets)[:, None]

    def _realign(self, cache: DynamicCache, columns: int, wanted: int, padding: list[int]) -> bool:
        """Gives the cache this padding, and ends it at the column `wanted`, if its layers can."""
        before = self.before_window if columns == self._loaded_columns else {}
        held, kept = self._tokens(columns), [max(wanted - new, 0) for new in padding]
        if (wanted, kept) != (columns, held):
            numbered = list(enumerate(cache.layers))
            if not all(layers.can_keep(one, held, kept, at in before) for at, one in numbered):
                return False
            for number, layer in numbered:
                layers.realign(layer, held, kept, wanted, before.get(number))
            self.before_window = {}
        self.padding = padding
        return True

    def _tokens(self, columns: int) -> list[int]:
        return [max(columns - padding, 0) for padding in self.padding]

    def _mask(self, columns: int, device: torch.device) -> torch.Tensor:
        numbers = torch.arange(columns, device=device)
        return (numbers >= numbers.new_tensor(self.padding)[:, None]).long()

    def _padding_in(self, mask: torch.Tensor | None) -> list[int]:
        if mask is None or len(mask) != len(self.padding):
            raise InvalidArgument(
                f"The cache has {len(self.padding)} requests, and the model needs a row for each."
            )
        if bool((mask[:, 1:].long() < mask[:, :-1].long()).any()):
            raise InvalidArgument(
                "The attention mask hides tokens after a row's first. Pad on the left: "
                "tokenizer(..., padding_side='left')."
            )
        padding: list[int] = (mask == 0).sum(-1).tolist()
        return padding

    def _has_media(self, inputs: torch.Tensor) -> bool | None:
        """None if the inputs are embeddings, which do not tell."""
        if inputs.dim() != 2:
            return None
        tokens = (getattr(self._config, name, None) for name in _MEDIA_TOKENS)
        return any(bool((inputs == token).any()) for token in tokens if token is not None)


def _has_grids(arguments: Arguments) -> bool:
    """Whether the call has the sizes of images or videos, from which their positions follow."""
    return any(name.endswith("grid_thw") and value is not None for name, value in arguments.items())
