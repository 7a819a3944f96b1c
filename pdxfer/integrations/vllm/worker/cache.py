"""One rank's tiered cache, behind calls that never wait. A cache that fails only misses."""

import logging
from collections.abc import Mapping

from vllm.config import VllmConfig

from pdxfer.cache.tiered import Hit, Load, TieredCache
from pdxfer.errors import PdxferError
from pdxfer.integrations.vllm import commands
from pdxfer.integrations.vllm.commands import Prompt, ReportList
from pdxfer.integrations.vllm.metrics import Meter
from pdxfer.integrations.vllm.tensors import Tensors
from pdxfer.integrations.vllm.worker.events import BlockEvents
from pdxfer.waiting import Pending

log = logging.getLogger(__name__)


class CacheCalls:
    """Starts the cache's calls, and reports those that have ended.

    It is for the model's thread, because the cache's copies wait for that thread's CUDA stream.
    """

    def __init__(
        self,
        cache: TieredCache,
        tensors: Tensors,
        events: BlockEvents | None,
        meter: Meter,
        reports: ReportList,
    ) -> None:
        self._meter = meter
        self._cache, self._tensors, self._events, self._reports = cache, tensors, events, reports
        self._lookups: list[tuple[str, commands.Lookup, Pending[Hit]]] = []
        self._due: list[tuple[str, commands.Save]] = []
        self._saves: dict[tuple[str, int], Pending[int]] = {}

    def look_up(self, request_id: str, lookup: commands.Lookup) -> None:
        """It fetches from storage, so that a damaged page is a miss before blocks are promised."""
        prompt = lookup.prompt
        try:
            call = self._cache.find(
                prompt.token_ids,
                prompt.adapter,
                prompt.salt,
                content=prompt.content,
                fetch=True,
                label=prompt.blocks,
            )
            self._lookups.append((request_id, lookup, call))
        except PdxferError as error:
            _skip(request_id, error)
            self._answer(request_id, lookup, Hit(0, 0))

    def load(
        self, request_id: str, prompt: Prompt, block_ids: dict[str, list[int]], start: int
    ) -> Load | None:
        try:
            return self._cache.start_load(
                prompt.token_ids,
                block_ids,
                prompt.adapter,
                prompt.salt,
                content=prompt.content,
                cached_tokens=start,
                label=prompt.blocks,
            )
        except PdxferError as error:
            _skip(request_id, error)
            return None

    def add_save(self, request_id: str, save: commands.Save) -> None:
        self._due.append((request_id, save))

    def start_saves(self) -> None:
        """Called after the forward pass, which may have written the last of their blocks."""
        for request_id, save in self._due:
            self._save(request_id, save)
        self._due.clear()

    def reset(self, name: str) -> None:
        _ = self._cache.reset(name)  # It takes effect at once, and only tidies up afterwards.

    def poll(self) -> None:
        lookups, self._lookups = self._lookups, []
        for request_id, lookup, call in lookups:
            if not call.finished:
                self._lookups.append((request_id, lookup, call))
                continue
            hit = Hit(0, 0)
            try:
                hit = call.result()
            except Exception as error:
                _skip(request_id, error)
            self._answer(request_id, lookup, hit)
        for request_id, number in [key for key, call in self._saves.items() if call.finished]:
            try:
                self._saves.pop((request_id, number)).result()
            except Exception as error:
                _skip(request_id, error)
            self._reports.append((request_id, commands.Saved(number)))
        if self._events:
            published = self._events.translate(self._cache.take_events())
            self._reports.extend(("", event) for event in published)

    def _answer(self, request_id: str, lookup: commands.Lookup, hit: Hit) -> None:
        tokens = len(lookup.prompt.token_ids)
        in_whole_pages = tokens - tokens % self._cache.page_tokens
        self._meter.count_miss(max(in_whole_pages - max(hit.tokens, lookup.local_tokens), 0))
        found = commands.Found(lookup.number, hit.tokens, hit.storage_tokens)
        self._reports.append((request_id, found))

    def _save(self, request_id: str, save: commands.Save) -> None:
        prompt = save.prompt
        try:
            self._saves[request_id, save.number] = self._cache.save(
                prompt.token_ids,
                self._tensors.block_ids(save.block_ids),
                prompt.adapter,
                prompt.salt,
                content=prompt.content,
                label=prompt.blocks,
            )
        except PdxferError as error:
            _skip(request_id, error)
            self._reports.append((request_id, commands.Saved(save.number)))


def name_of_weights(config: VllmConfig, options: Mapping[str, object]) -> str:
    """Stored pages are keyed by this, so it must stay as pdxfer 0.1.0 had it."""
    model = config.model_config
    rope = getattr(model.hf_text_config, "rope_parameters", None)
    return repr((options.get("weights"), model.quantization, rope))


def _skip(request_id: str, error: Exception) -> None:
    log.warning("Request %r skips the cache: %r", request_id, error)
