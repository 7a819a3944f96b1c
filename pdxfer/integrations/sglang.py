"""A storage back end for SGLang's HiCache. docs/engines.md says how to load it."""

import hashlib
import itertools
import logging
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import sglang
import torch
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorage,
    HiCacheStorageConfig,
    PoolHitPolicy,
    PoolName,
    PoolTransfer,
    PoolTransferResult,
    l3_page_span,
)

from pdxfer.cache.storage import Buffers, PageFormat, Part, Storage, StorageUrl, open_storage
from pdxfer.cache.tiered.stored_format import fingerprint
from pdxfer.errors import InvalidArgument, Unsupported

__all__ = ["PdxferStorage"]

log = logging.getLogger(__name__)

_VERSION_TRIED = "1.0"
# What, besides the sizes of its buffers, decides the meaning of a page's bytes.
_POOL_FACTS = ("layout", "dtype", "page_size", "start_layer", "end_layer", "head_num", "head_dim")

_Move = Callable[[PageFormat, Sequence[bytes], Sequence[Buffers]], list[bool]]


class PdxferStorage(HiCacheStorage):
    """Moves pages straight between SGLang's host pools and the store that `storage` names."""

    def __init__(self, config: HiCacheStorageConfig, _: object = None) -> None:
        if not sglang.__version__.startswith(f"{_VERSION_TRIED}."):
            log.warning(
                "This is SGLang %s; pdxfer was tried on %s.", sglang.__version__, _VERSION_TRIED
            )
        if config.unified_suffixes or config.unified_pool_plans or config.kv_sharded_store:
            raise Unsupported("SGLang's unified keys and KV-sharded stores are not supported.")
        if not (url := (config.extra_config or {}).get("storage")):
            raise InvalidArgument('The extra config needs a "storage", such as "file:///mnt/kv".')
        if "keys" in StorageUrl(url).options:
            raise Unsupported("To store under SGLang's own keys, use its mooncake back end.")
        config.extra_config["interface_v1"] = 1  # SGLang reads it next, and then copies no page
        self._config, self._storage = config, open_storage(url)
        self._pools: dict[str, _Pages] = {}
        if self._storage.allocator:
            self._storage.close()
            raise Unsupported(f"{url} reaches only memory of its own, and not SGLang's host pool.")

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        super().register_mem_pool_host(mem_pool_host)
        self.register_mem_host_pool_v2(mem_pool_host, PoolName.KV)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        super().register_mem_host_pool_v2(host_pool, host_pool_name)
        if host_pool_name not in self._pools:
            pages = _Pages(self._storage, self._config, host_pool_name, host_pool)
            self._pools[host_pool_name] = pages

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def batch_exists(self, keys: list[str], extra_info: object = None) -> int:
        return self._pools[PoolName.KV].count(keys)

    def batch_get_v1(
        self, keys: list[str], host_indices: torch.Tensor, extra_info: object = None
    ) -> list[bool]:
        return self._pools[PoolName.KV].move(self._storage.get, keys, host_indices)

    def batch_set_v1(
        self, keys: list[str], host_indices: torch.Tensor, extra_info: object = None
    ) -> list[bool]:
        return self._pools[PoolName.KV].move(self._storage.put, keys, host_indices)

    def batch_exists_v2(
        self,
        keys: list[str],
        pool_transfers: list[PoolTransfer] | None = None,
        extra_info: object = None,
    ) -> PoolTransferResult:
        """The prefixes, in pages, for which the side pools have what they need too."""
        keys = keys[: self.batch_exists(keys)]
        hits, usable = {PoolName.KV: len(keys)}, set(range(1, len(keys) + 1))
        for transfer in pool_transfers or ():
            pages = self._pools[transfer.name]
            if transfer.hit_policy == PoolHitPolicy.ALL_PAGES:
                ends = set(range(1, pages.count(keys) + 1))
            elif transfer.hit_policy == PoolHitPolicy.TRAILING_PAGES:
                there, tail = [pages.count([key]) for key in keys], len(transfer.keys or ()) or 1
                ends = {n for n in range(1, len(keys) + 1) if all(there[max(n - tail, 0) : n])}
            else:
                continue  # an optional second form of the pages, which counts as missing
            hits[transfer.name] = max(ends, default=0)
            usable &= ends
        found = {name: count for name, count in hits.items() if count}
        return PoolTransferResult(max(usable, default=0), found, sorted(usable))

    def batch_get_v2(
        self, transfers: list[PoolTransfer], extra_info: object = None
    ) -> dict[str, list[bool]]:
        return self._move_all(self._storage.get, transfers)

    def batch_set_v2(
        self, transfers: list[PoolTransfer], extra_info: object = None
    ) -> dict[str, list[bool]]:
        return self._move_all(self._storage.put, transfers)

    def clear(self) -> None:
        for pages in self._pools.values():
            self._storage.clear(pages.format)

    def close(self) -> None:
        self._storage.close()

    def _refuse_copies(self, *_: object, **__: object) -> NoReturn:
        raise Unsupported("PdxferStorage moves only pages of a host pool. Use batch_get_v1 or _v2.")

    # SGLang's deprecated calls, which it does not make once `interface_v1` is set.
    get = batch_get = set = batch_set = _refuse_copies

    def _move_all(self, call: _Move, transfers: list[PoolTransfer]) -> dict[str, list[bool]]:
        moved: dict[str, list[bool]] = {}
        for one in transfers:
            pages = self._pools[one.name].move(call, one.keys or [], one.host_indices)
            moved.setdefault(one.name, []).extend(pages)
        return moved


class _Pages:
    """One host pool. Any failure is a miss: an exception would end SGLang's storage thread."""

    def __init__(
        self, storage: Storage, config: HiCacheStorageConfig, name: str, pool: Any
    ) -> None:
        self._storage, self._pool, self._span = storage, pool, l3_page_span(pool)
        _, sizes = pool.get_page_buffer_meta(torch.arange(self._span)) or ([], [])
        if not sizes:
            raise Unsupported(f"SGLang's {name} pool, a {type(pool).__name__}, has no buffers.")
        # Each part is a run of buffers of one size: that size, and how many they are.
        self._runs = [(int(size), len(list(run))) for size, run in itertools.groupby(sizes)]
        is_shared = config.is_rank_replicated and name in (PoolName.KV, PoolName.INDEXER)
        facts: dict[str, object] = {
            "sglang pool": [str(name), *(str(getattr(pool, fact, None)) for fact in _POOL_FACTS)],
            "model": [config.model_name, str(config.extra_config.get("weights"))],
            "buffers": self._runs,
            "tp": None if is_shared else [config.tp_rank, config.tp_size],
            "pp": [config.pp_rank, config.pp_size],
            "cp": [config.attn_cp_rank, config.attn_cp_size, config.dcp_rank, config.dcp_size],
        }
        parts = tuple(Part(f"run{at}", size * count) for at, (size, count) in enumerate(self._runs))
        dtype = str(getattr(pool, "dtype", "uint8")).removeprefix("torch.")
        layers = range(getattr(pool, "layer_num", 1))
        self.format = PageFormat(config.model_name or "", dtype, fingerprint(facts), layers, parts)
        storage.accept(self.format)
        for memory in getattr(pool, "get_hybrid_pool_buffer", lambda: [pool.kv_buffer])():
            storage.register(memory)

    def count(self, keys: Sequence[str]) -> int:
        try:
            return self._storage.count(self.format, _raw(keys)) if keys else 0
        except Exception as error:
            log.warning("Storage cannot be searched: %r", error)
            return 0

    def move(self, call: _Move, keys: Sequence[str], indices: torch.Tensor | None) -> list[bool]:
        try:
            return call(self.format, _raw(keys), self._buffers(len(keys), indices)) if keys else []
        except Exception as error:
            log.warning("%d pages were not moved: %r", len(keys), error)
            return [False] * len(keys)

    def _buffers(self, pages: int, indices: torch.Tensor | None) -> list[Buffers]:
        if indices is None or len(indices) != pages * self._span:
            given = None if indices is None else len(indices)
            raise InvalidArgument(f"{pages} pages need {pages * self._span} slots, not {given}.")
        pointers, _ = self._pool.get_page_buffer_meta(indices)
        rows = np.array(pointers, np.int64).reshape(pages, -1)
        cuts = np.cumsum([count for _, count in self._runs])[:-1]
        return [
            Buffers(np.ascontiguousarray(addresses), size)
            for addresses, (size, _) in zip(np.hsplit(rows, cuts), self._runs, strict=True)
        ]


def _raw(keys: Sequence[str]) -> list[bytes]:
    """SGLang's keys are mostly hex digests, but some pools add to them."""
    return [hashlib.sha256(key.encode()).digest() for key in keys]
