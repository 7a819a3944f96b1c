"""How many pages of each layout a host pool gets."""

import logging
import math
from collections.abc import Sequence

import torch

from pdxfer.cache.host.budget import HostBudget, local_ranks
from pdxfer.cache.host.layout import HostLayout
from pdxfer.cache.pool import MAX_BLOCKS, KVPool, memory_of
from pdxfer.checks import parse_size, positive_number
from pdxfer.errors import InvalidArgument

log = logging.getLogger(__name__)

_USUAL_RATIO = 2
# Unless told otherwise, the bytes are divided as a prompt of this length needs them, within bounds
# that leave room for much longer prompts and for many short ones.
_USUAL_PROMPT_TOKENS = 4096
_LEAST_FULL_SHARE, _MOST_FULL_SHARE = 0.55, 0.75


def check_pool_and_budget(pool: KVPool, budget: HostBudget | None) -> None:
    if not isinstance(pool, KVPool):
        raise InvalidArgument(f"pool is {pool!r:.80}, and must be a KVPool.")
    if not isinstance(budget, HostBudget | None):
        raise InvalidArgument(f"budget is {budget!r:.80}, and must be a HostBudget.")


def count_pages(
    pool: KVPool,
    layouts: Sequence[HostLayout],
    host_bytes: int | str | None,
    ratio: float | None,
    full_share: float | None = None,
) -> list[int]:
    """The pages of each layout. `full_share` is the part of the bytes for those of every token."""
    if host_bytes is not None and ratio is not None:
        raise InvalidArgument(f"host_bytes is {host_bytes} and ratio is {ratio}. Give only one.")
    if full_share is not None and (full_share := positive_number("full_share", full_share)) >= 1:
        raise InvalidArgument(f"full_share is {full_share}, and must be between 0 and 1.")
    if host_bytes is not None:
        nbytes = min(parse_size(host_bytes, "host_bytes"), 1 << 62)
        if nbytes < (least := sum(layout.nbytes(1) for layout in layouts)):
            raise InvalidArgument(
                f"host_bytes is {host_bytes}, and one page takes {least:,} bytes."
            )
    else:
        ratio = _USUAL_RATIO if ratio is None else positive_number("ratio", ratio)
        counts = [math.ceil(min(_device_pages(pool, one) * ratio, MAX_BLOCKS)) for one in layouts]
        overlaid = memory_of(pool).overlaid
        if full_share is None and not overlaid:
            return counts
        nbytes = sum(layout.nbytes(count) for layout, count in zip(layouts, counts, strict=True))
        if overlaid:  # Each table's count stands for the same memory.
            nbytes = int(min(nbytes, ratio * _largest_table_bytes(pool)))
    shares = _divide(nbytes, layouts, full_share)
    return [
        min(max(layout.pages_in(share), 1), MAX_BLOCKS)
        for layout, share in zip(layouts, shares, strict=True)
    ]


def warn_if_small(pool: KVPool, layout: HostLayout, pages: int) -> None:
    if pages < (device_pages := _device_pages(pool, layout)) and not memory_of(pool).overlaid:
        log.warning(
            "The host pool holds %d tokens, fewer than the device pool's %d: expect few hits.",
            pages * layout.page_tokens,
            device_pages * layout.page_tokens,
        )


def usual_budget(pool: KVPool) -> HostBudget:
    ranks = pool.shard.tp_size * pool.shard.pp_size
    if pool.device.type == "cuda":
        ranks = min(ranks, torch.cuda.device_count())
    return HostBudget(ranks=local_ranks(ranks))


def _device_pages(pool: KVPool, layout: HostLayout) -> float:
    """How many pages of this layout the device pool could fill."""
    blocks = memory_of(pool).table_blocks
    return min(
        blocks[name] * (1 if table.kind == "state" else table.block_tokens / layout.page_tokens)
        for name, table in layout.tables.items()
    )


def _largest_table_bytes(pool: KVPool) -> int:
    nbytes = dict.fromkeys(memory_of(pool).tables, 0)
    for layer in pool.layers:
        for tensor in pool.spec.layer(layer).tensors:
            nbytes[pool.spec.table_of(layer, tensor)] += pool.layer(layer)[tensor.name].nbytes
    return max(nbytes.values())


def _divide(nbytes: int, layouts: Sequence[HostLayout], full_share: float | None) -> list[int]:
    """The bytes of each layout. Windows and states get what they need for equally many prompts."""
    if len(layouts) == 1:
        return [nbytes]
    needs = [layout.nbytes(_pages_of_one_prompt(layout)) for layout in layouts]
    full = next((at for at, layout in enumerate(layouts) if _has_every_token(layout)), None)
    # The others are the ends of prompts: their windows and states.
    end_bytes = sum(need for at, need in enumerate(needs) if at != full)
    for_ends = nbytes
    if full is not None and full_share is not None:
        for_ends = int(nbytes * (1 - full_share))
    elif full is not None:
        share = min(max(needs[full] / sum(needs), _LEAST_FULL_SHARE), _MOST_FULL_SHARE)
        # Full pages are of no use without a window and a state, so a small pool has one of each.
        for_ends = max(int(nbytes * (1 - share)), min(end_bytes, nbytes * 5 // 6))
    shares = [
        0 if at == full else max(for_ends * needs[at] // end_bytes, layout.nbytes(1))
        for at, layout in enumerate(layouts)
    ]
    if full is not None:
        shares[full] = max(nbytes - sum(shares), 0)
    return shares


def _has_every_token(layout: HostLayout) -> bool:
    return any(table.has_every_token for table in layout.tables.values())


def _pages_of_one_prompt(layout: HostLayout) -> int:
    table = next(iter(layout.tables.values()))
    if table.kind == "state":
        return 1
    tokens = min(table.window or _USUAL_PROMPT_TOKENS, _USUAL_PROMPT_TOKENS)
    return -(-tokens // layout.page_tokens) + 1  # Neither end need be on a page's boundary.
