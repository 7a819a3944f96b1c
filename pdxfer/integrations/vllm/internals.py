"""What the connector must do to vLLM's requests and blocks, for which vLLM has no hook.

These reach into vLLM, so check each of them against a new release.
"""

import logging
from collections.abc import Callable
from types import SimpleNamespace

from vllm.distributed.kv_events import BlockStored
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.request import Request, RequestStatus

log = logging.getLogger(__name__)


def reads_external_kv(request: Request) -> bool:
    """False where vLLM computes the prompt whatever a connector has, as for prompt logprobs."""
    if hasattr(request, "skip_reading_external_kv"):  # 0.35
        return not request.skip_reading_external_kv
    return not request.skip_reading_prefix_cache


def cut_prompt(request: Request, tokens: int) -> None:
    """Makes a new request compute only its first `tokens`, and then stop."""
    cut = request.num_prompt_tokens - tokens
    for field in ("prompt_token_ids", "prompt_embeds", "prompt_is_token_ids"):
        if (whole := getattr(request, field)) is not None:
            setattr(request, field, whole[:tokens])
    del request._all_token_ids[tokens:]
    request.num_prompt_tokens, request.max_tokens = tokens, 1
    del request.block_hashes[-cut:]  # No more than these can cover a token that was cut.
    request.update_block_hashes()


def fail_request(request: Request, why: str) -> None:
    """Ends a waiting request with an error, even where the policy for failed loads is to recompute.

    The scheduler has one way to fail a request that waits: it finds that its grammar is an error.
    """
    log.warning("Request %r fails. %s", request.request_id, why)
    request.structured_output_request = SimpleNamespace(grammar=ValueError(why))
    request.status = RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR


def compute_instead(request: Request, manager: KVCacheManager) -> None:
    """Takes back a load that has just ended, even where the policy for failed loads is to fail."""
    manager.free(request)
    request.num_computed_tokens = 0


def longest_local_hit(
    request: Request, tokens: int, manager: KVCacheManager
) -> tuple[list[list[int]], int]:
    """The blocks, by group, and the length of the longest prefix that vLLM's own cache has."""
    blocks, hit, _ = manager.coordinator.find_longest_cache_hit(request.block_hashes, tokens)
    return [[block.block_id for block in group] for group in blocks], hit


def describe_blocks(
    request: Request, tokens: int, group: int, block_size: int, manager: KVCacheManager
) -> BlockStored | None:
    """The KV event that vLLM would publish for the whole blocks of the first `tokens`."""
    pool = manager.block_pool
    hashed = len(request.block_hashes) * pool.hash_block_size
    queued = len(pool.kv_event_queue)
    pool.emit_cached_block_events(request, min(tokens, hashed) // block_size, block_size, group)
    return pool.kv_event_queue.pop() if len(pool.kv_event_queue) > queued else None


def watch_resets(manager: KVCacheManager, on_reset: Callable[[bool], None]) -> None:
    """Calls `on_reset` with the outcome of each reset of vLLM's prefix cache.

    vLLM tells a connector of a reset only if the caller asks for that as well. Whoever forgot to,
    after a weight update, would be served KV of the old weights.
    """
    reset = manager.reset_prefix_cache

    def reset_and_tell() -> bool:
        on_reset(is_done := bool(reset()))
        return is_done

    manager.reset_prefix_cache = reset_and_tell
