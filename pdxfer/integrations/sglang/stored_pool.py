"""One of SGLang's host pools, as pages in a store."""

import concurrent.futures
import hashlib
import itertools
import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from sglang.srt.mem_cache.hicache_storage import (
    STORAGE_BATCH_SIZE,
    HiCacheStorageConfig,
    PoolName,
    l3_page_span,
)
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost

from pdxfer.cache.storage import Buffers, BuffersInUse, PageFormat, Part, Storage
from pdxfer.cache.tiered.stored_format import fingerprint
from pdxfer.errors import InvalidArgument, Unsupported
from pdxfer.integrations.sglang.identity import ModelIdentity

log = logging.getLogger(__name__)

# What, besides the sizes of its buffers, decides the meaning of a page's bytes.
_POOL_FACTS = ("layout", "dtype", "page_size", "start_layer", "end_layer", "head_num", "head_dim")
# Each of a server's first misses costs a second lookup, to see whether it could adopt pages.
_MISSES_TO_LOOK_AT = 1000
_REMINDER_SECONDS = 60

_Move = Callable[[PageFormat, Sequence[bytes], Sequence[Buffers]], list[bool]]


class StoredPool:
    """Looks up, reads and writes the pages of one host pool.

    Any failure of the store is a miss here, because an exception would end SGLang's thread.

    pdxfer 0.1.0 stored pages without the model's identity. With `adopt` those are read as well,
    but nothing is added to them.
    """

    def __init__(
        self,
        storage: Storage,
        config: HiCacheStorageConfig,
        name: str,
        pool: Any,
        *,
        identity: ModelIdentity | None,
        adopt: bool,
    ) -> None:
        self._storage, self._pool, self._span = storage, pool, l3_page_span(pool)
        _, sizes = pool.get_page_buffer_meta(torch.arange(self._span)) or ([], [])
        if not sizes:
            raise Unsupported(f"SGLang's {name} pool, a {type(pool).__name__}, has no buffers.")
        # Each part is a run of buffers of one size: that size, and how many they are.
        self._runs = [(int(size), len(list(run))) for size, run in itertools.groupby(sizes)]
        self._format, self._unlabelled = self._formats(config, name, identity)
        self._readable = [self._format]
        if self._unlabelled != self._format and (adopt or identity is None):
            self._readable.append(self._unlabelled)
        self._misses_to_look_at = 0 if self._unlabelled in self._readable else _MISSES_TO_LOOK_AT
        self._last_touched: str | None = None
        storage.accept(self._format)
        for memory in getattr(pool, "get_hybrid_pool_buffer", lambda: [pool.kv_buffer])():
            if memory is not None and memory.numel():
                storage.register(memory)

    def count(self, keys: Sequence[str]) -> int:
        """How many of the leading pages are stored."""
        if len(self._readable) > 1:
            return [*self.exists(keys), False].index(False)
        try:
            found = self._storage.count(self._format, _raw(keys)) if keys else 0
            if found < len(keys):
                self._suggest_adoption(keys[found])
        except Exception as error:
            log.warning("Storage cannot be searched: %r", error)
            return 0
        return found

    def exists(self, keys: Sequence[str]) -> list[bool]:
        if not keys:
            return []
        try:
            by_format = [self._storage.exists(form, _raw(keys)) for form in self._readable]
        except Exception as error:
            log.warning("Storage cannot be searched: %r", error)
            return [False] * len(keys)
        return [any(there) for there in zip(*by_format, strict=True)]

    def get(self, keys: Sequence[str], slots: torch.Tensor | None) -> list[bool]:
        read = np.zeros(len(keys), bool)
        for form in self._readable:
            due = np.flatnonzero(~read)
            read[due] = self._move(self._storage.get, form, keys, slots, due)
        return list(map(bool, read))

    def put(self, keys: Sequence[str], slots: torch.Tensor | None) -> list[bool]:
        return self._move(self._storage.put, self._format, keys, slots, np.arange(len(keys)))

    def touch(self, earlier: Sequence[str], keys: Sequence[str]) -> None:
        """Marks pages as used, with the `earlier` ones of their prompt, which they depend on."""
        if not keys:
            return
        # A long prompt comes in many batches. To touch its start again for each of them would
        # take quadratic time, so that is left to the last, which is the one that is not full.
        if earlier and earlier[-1] == self._last_touched and len(keys) == STORAGE_BATCH_SIZE:
            earlier = ()
        self._last_touched = keys[-1]
        try:
            for form in self._readable:
                self._storage.touch(form, _raw([*earlier, *keys]))
        except Exception as error:
            log.warning("Pages cannot be marked as used: %r", error)

    def clear(self) -> None:
        for form in self._readable:
            self._storage.clear(form)

    def _formats(
        self, config: HiCacheStorageConfig, name: str, identity: ModelIdentity | None
    ) -> tuple[PageFormat, PageFormat]:
        """This pool's format, and the one that pdxfer 0.1.0 gave it. A change orphans pages."""
        pool = self._pool
        # Under MLA, SGLang lets one rank store for all, except for the pools that it splits.
        is_split = name == PoolName.MAMBA or isinstance(pool, MHATokenToKVPoolHost)
        is_shared = config.is_rank_replicated and not is_split
        facts: dict[str, object] = {
            "sglang pool": [str(name), *(str(getattr(pool, fact, None)) for fact in _POOL_FACTS)],
            "model": [config.model_name, str(config.extra_config.get("weights"))],
            "buffers": self._runs,
            "tp": None if is_shared else [config.tp_rank, config.tp_size],
            "pp": [config.pp_rank, config.pp_size],
            "cp": [config.attn_cp_rank, config.attn_cp_size, config.dcp_rank, config.dcp_size],
        }
        unlabelled = dict(facts)
        if is_shared and name not in (PoolName.KV, PoolName.INDEXER):
            unlabelled["tp"] = [config.dcp_rank, config.tp_size]  # the rank that stored them
        if identity:
            # The draft counts for every pool, since SGLang may pack its layers into any of them.
            facts["identity"] = asdict(identity)
        parts = tuple(Part(f"run{at}", size * count) for at, (size, count) in enumerate(self._runs))
        dtype = str(getattr(pool, "dtype", "uint8")).removeprefix("torch.")
        layers = range(getattr(pool, "layer_num", 1))
        form = PageFormat(config.model_name or "", dtype, fingerprint(facts), layers, parts)
        return form, replace(form, fingerprint=fingerprint(unlabelled))

    def _suggest_adoption(self, missed: str) -> None:
        if self._misses_to_look_at > 0:
            self._misses_to_look_at -= 1
            if self._storage.count(self._unlabelled, _raw([missed])):
                self._misses_to_look_at = 0
                log.warning(
                    "The store has pages for %s that do not say which settings, such as RoPE "
                    "scaling, they were computed with, so they are misses. If those were this "
                    'server\'s, add "adopt": true to --hicache-storage-backend-extra-config.',
                    self._format.model,
                )

    def _move(
        self,
        call: _Move,
        form: PageFormat,
        keys: Sequence[str],
        slots: torch.Tensor | None,
        due: np.ndarray,
    ) -> list[bool]:
        """Moves the pages at the places `due` in `keys`, and says for each whether it moved."""
        if not len(due):
            return []
        try:
            buffers = self._buffers(len(keys), slots, due)
            return call(form, _raw([keys[at] for at in due]), buffers)
        except Exception as error:
            log.warning("%d pages were not moved: %r", len(due), error)
            if isinstance(error, BuffersInUse):
                _wait_until_released(error, len(due))
            return [False] * len(due)

    def _buffers(self, pages: int, slots: torch.Tensor | None, due: np.ndarray) -> list[Buffers]:
        if slots is None or len(slots) != pages * self._span:
            given = None if slots is None else len(slots)
            raise InvalidArgument(f"{pages} pages need {pages * self._span} slots, not {given}.")
        pointers, _ = self._pool.get_page_buffer_meta(slots)
        rows = np.array(pointers, np.int64).reshape(pages, -1)[due]
        cuts = np.cumsum([count for _, count in self._runs])[:-1]
        return [
            Buffers(np.ascontiguousarray(addresses), size)
            for addresses, (size, _) in zip(np.hsplit(rows, cuts), self._runs, strict=True)
        ]


def _wait_until_released(error: BuffersInUse, pages: int) -> None:
    """SGLang reuses host pages as soon as a call returns, so the only hold is not to return.

    This is one of SGLang's storage threads. Requests go on without it after the prefetch time-out.
    """
    released = threading.Event()

    def on_end(future: concurrent.futures.Future[None]) -> None:
        # Any other end means that the store could not stop its I/O.
        if not future.cancelled() and not future.exception():
            released.set()

    error.released.add_done_callback(on_end)
    while not released.wait(_REMINDER_SECONDS):
        log.error("The store may still touch %d host pages, so its thread waits: %s", pages, error)


def _raw(keys: Sequence[str]) -> list[bytes]:
    """SGLang's keys are mostly hex digests, but some pools add to them."""
    return [hashlib.sha256(key.encode()).digest() for key in keys]
