"""What the three parts of the scheduler half share."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request

from pdxfer.cache.layout.tables import PLACEHOLDER
from pdxfer.integrations.vllm import outcomes
from pdxfer.integrations.vllm.commands import Command, Handshake
from pdxfer.integrations.vllm.groups import GroupIds, read_groups, tokens_left_to_decode
from pdxfer.integrations.vllm.internals import reads_external_kv
from pdxfer.integrations.vllm.settings import Settings


class Context:
    """The commands for the next step, the blocks that workers read, and facts of this server."""

    manager: KVCacheManager
    """Set once vLLM has made it."""

    def __init__(self, config: VllmConfig, cache_config: KVCacheConfig, settings: Settings) -> None:
        self.config, self.settings = config, settings
        self.groups = read_groups(config, cache_config)
        self.keeps_all_tokens = all(group.kind == "full" for group in self.groups)
        self._left_to_decode = tokens_left_to_decode(config, self.groups)
        self.commands: list[tuple[str, Command]] = []
        self.numbers = itertools.count()
        """Numbers the sends, lookups and saves."""
        self.counts = Counter[tuple[str, tuple[str, ...]]]()
        """What the counters have risen by since vLLM last asked, by family and labels."""
        self.holds: dict[int, list[int]] = {}
        """The blocks that the workers may be reading, by the number of their send or save."""
        self.ranks = 0
        """How many workers there are, or 0 until their handshakes have come."""
        self.addresses: list[str] = []
        self.page_tokens = 0
        """The size of the cache's pages, or 0 if there is no cache."""

    def set_workers(self, handshakes: Iterable[Handshake]) -> None:
        workers = sorted(handshakes, key=lambda worker: worker.rank)
        self.ranks = len(workers)
        self.addresses = [worker.address for worker in workers if worker.address]
        self.page_tokens = max((worker.page_tokens or 0 for worker in workers), default=0)

    def command(self, request: Request, command: Command) -> None:
        self.commands.append((request.request_id, command))

    def count(self, role: str, outcome: str, lane: str = "none") -> None:
        self.counts["requests", (role, outcome, lane if outcome == outcomes.DONE else "none")] += 1

    def block_ids(self, request: Request, tokens: int) -> GroupIds:
        """The ids that the workers need for the request's first `tokens`."""
        return self.ids_for(self.manager.get_block_ids(request.request_id), tokens)

    def ids_for(self, by_group: Sequence[Sequence[int]], tokens: int) -> GroupIds:
        return {one.number: one.ids_for(by_group[one.number], tokens) for one in self.groups}

    def hold(self, number: int, block_ids: GroupIds) -> None:
        """Keeps the blocks from other requests, even if their own ends or is preempted."""
        pool = self.manager.block_pool
        # vLLM reuses blocks in the order in which they were freed, and a prompt's end should go
        # before its start.
        held = [block for ids in block_ids.values() for block in ids[::-1] if block != PLACEHOLDER]
        pool.touch([pool.blocks[block] for block in held])
        self.holds[number] = held

    def release(self, number: int) -> None:
        pool = self.manager.block_pool
        pool.free_blocks([pool.blocks[block] for block in self.holds.pop(number)])

    def tokens_to_move(self, request: Request) -> int:
        """How much of a prompt goes from prefill to decode. Both sides work it out alike."""
        tokens: int = request.num_prompt_tokens - self._left_to_decode
        if not self._left_to_decode:
            return tokens
        # Prefill's prompt is cut short, which must change neither its logprobs nor its media.
        places = (feature.mm_position for feature in request.mm_features or ())
        cuts_media = any(place.offset + place.length > tokens for place in places)
        return max(tokens, 0) if reads_external_kv(request) and not cuts_media else 0
