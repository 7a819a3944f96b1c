"""Reads vLLM's KV cache groups, which 0.32 and 0.35 describe differently, into one form.

A group is a set of layers that share one list of block ids. All groups lie over the same memory,
and a request has a list of ids for each.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from vllm.config import VllmConfig
from vllm.v1 import kv_cache_interface
from vllm.v1.kv_cache_interface import KVCacheConfig

from pdxfer.cache.layout.tables import PLACEHOLDER
from pdxfer.errors import Unsupported

GroupKind = Literal["full", "window", "chunked", "state", "ring"]
GroupIds = dict[int, list[int]]
"""A request's block ids, by group number. PLACEHOLDER stands where a request has no block."""

_KINDS: dict[str, GroupKind] = {
    "FullAttentionManager": "full",
    "SlidingWindowManager": "window",
    "DFlashSlidingWindowManager": "window",
    "ChunkedLocalAttentionManager": "chunked",
    "MambaManager": "state",
    "CircularBufferManager": "ring",
}


@dataclass(frozen=True)
class Group:
    number: int
    kind: GroupKind
    """A ring holds the last few tokens in one block, and so moves as a state does."""
    block_size: int
    context_ranks: int
    """How many ranks share each block's tokens, under decode context parallelism."""
    window: int | None
    """How many of the last tokens vLLM keeps, or the length of a chunk."""
    specs: Mapping[str, Any]
    """vLLM's description of each cache that this worker has, by name."""

    @property
    def is_state(self) -> bool:
        return self.kind in ("state", "ring")

    @property
    def is_cached(self) -> bool:
        """Whether it is saved. A ring is not: hits end only where its tokens are not read again."""
        return self.kind != "ring"

    def positions(self, tokens: int) -> range:
        """The places in a request's ids of the blocks that it needs to go on after `tokens`."""
        if self.kind == "ring":
            return range(1)
        size = self.block_size * self.context_ranks
        end = -(-tokens // size)
        if self.kind == "state":
            return range(end - 1, end)
        if not self.window:
            return range(end)
        kept = tokens % self.window if self.kind == "chunked" else min(self.window, tokens)
        return range((tokens - kept) // size, end)

    def ids_for(self, block_ids: Sequence[int], tokens: int) -> list[int]:
        """The ids that a worker is given: those that cover `tokens`, or a state's one id."""
        needed = self.positions(tokens)
        ids = block_ids[needed.start if self.is_state else 0 : needed.stop]
        return [block or PLACEHOLDER for block in ids]  # vLLM's block 0 never holds anything.


def read_groups(config: VllmConfig, cache_config: KVCacheConfig) -> list[Group]:
    """The groups that a request's KV is in. Raises Unsupported for a kind that it does not know."""
    groups = []
    for number in cache_config.transfer_group_ids:
        group = cache_config.kv_cache_groups[number]
        manager, rule, sizes, specs = _parts_of(group)
        name = manager.__name__
        if getattr(rule, "bounded_replay", False) or getattr(rule, "rebuilt_by_replay", False):
            raise Unsupported(
                "vLLM rebuilds this model's windows by replay, which PdxferConnector does not "
                "follow. Pass --no-swa-bounded-replay."
            )
        if name not in _KINDS:
            raise Unsupported(
                f"vLLM keeps part of this model's cache with {name}, and PdxferConnector knows "
                f"{', '.join(_KINDS)}. --disable-hybrid-kv-cache-manager may avoid it."
            )
        kind, window = _KINDS[name], None
        if kind == "window":
            window = max(rule.sliding_window - 1 + rule.extra_retained_tokens, 1)
        elif kind == "chunked":
            window = rule.attention_chunk_size
        ranks = config.parallel_config.decode_context_parallel_size if sizes.dcp_sharded else 1
        groups.append(Group(number, kind, sizes.block_size, ranks, window, specs))
    return groups


def tokens_left_to_decode(config: VllmConfig, groups: Sequence[Group]) -> int:
    """How many of a prompt's last tokens prefill leaves out of a transfer.

    Decode computes the last token for its logits. A state would then take that token in twice,
    and a window would lack its first row. A draft with several MTP modules reads further ahead,
    so its last rows are not final either.
    """
    keeps_only_the_end = any(group.kind != "full" for group in groups)
    return max(int(keeps_only_the_end), int(config.num_prefill_lookahead_tokens) - 1)


def _parts_of(group: Any) -> tuple[type, Any, Any, Mapping[str, Any]]:
    """The manager's class, what has the window, what has the block size, and each cache's spec."""
    if hasattr(group, "manager_config"):
        return group.manager_cls, group.manager_config.params, group, group.kv_cache_specs
    from vllm.v1.kv_cache_spec_registry import KVCacheSpecRegistry  # Only 0.32 has it.

    shared = group.kv_cache_spec
    by_name = getattr(shared, "kv_cache_specs", None) or dict.fromkeys(group.layer_names, shared)
    first = next(iter(kv_cache_interface.iter_layer_specs(shared)))
    return KVCacheSpecRegistry.get_manager_class(first, group.role), first, shared, by_name
