"""A storage back end for SGLang's HiCache. docs/sglang.md says how to load it."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import sglang
import torch
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorage,
    HiCacheStorageConfig,
    PoolHitPolicy,
    PoolName,
    PoolTransfer,
    PoolTransferResult,
)

from pdxfer.cache.storage import StorageUrl, open_storage
from pdxfer.checks import flag
from pdxfer.errors import InvalidArgument, Unsupported
from pdxfer.integrations.sglang.identity import is_in_server, model_identity
from pdxfer.integrations.sglang.stored_pool import StoredPool

log = logging.getLogger(__name__)

_VERSION_TRIED = "1.0"

_Move = Callable[[StoredPool, Sequence[str], torch.Tensor | None], list[bool]]


class PdxferStorage(HiCacheStorage):
    """Moves pages straight between SGLang's host pools and the store that `storage` names."""

    # This asks SGLang to store an MHA draft's pool from every rank, also under an MLA model.
    rank_keyed_mha_drafts = True

    def __init__(self, config: HiCacheStorageConfig, _: object = None) -> None:
        if not sglang.__version__.startswith(f"{_VERSION_TRIED}."):
            log.warning(
                "This is SGLang %s; pdxfer was tried on %s.", sglang.__version__, _VERSION_TRIED
            )
        if config.unified_suffixes or config.unified_pool_plans or config.kv_sharded_store:
            raise Unsupported("SGLang's unified keys and KV-sharded stores are not supported.")
        extra = config.extra_config or {}
        if not (url := extra.get("storage")):
            raise InvalidArgument('The extra config needs a "storage", such as "file:///mnt/kv".')
        if "keys" in StorageUrl(url).options:
            raise Unsupported("To store under SGLang's own keys, use its mooncake back end.")
        extra["interface_v1"] = 1  # SGLang reads it next, and then copies no page
        self._adopt = flag("adopt", extra.get("adopt", False))
        names = extra.get("model"), extra.get("draft_model")
        self._identity = model_identity(*names) if is_in_server() else None
        self._config, self._storage = config, open_storage(url)
        self._pools: dict[str, StoredPool] = {}
        """The pools that hold bytes. DeepSeek V4's KV pool only numbers pages, and is not here."""
        if self._storage.allocator:
            self._storage.close()
            raise Unsupported(f"{url} reaches only memory of its own, and not SGLang's host pool.")

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        super().register_mem_pool_host(mem_pool_host)
        self.register_mem_host_pool_v2(mem_pool_host, PoolName.KV)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        super().register_mem_host_pool_v2(host_pool, host_pool_name)
        only_numbers_pages = host_pool_name == PoolName.KV and host_pool.kv_buffer is None
        if host_pool_name not in self._pools and not only_numbers_pages:
            self._pools[host_pool_name] = StoredPool(
                self._storage,
                self._config,
                host_pool_name,
                host_pool,
                identity=self._identity,
                adopt=self._adopt,
            )

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def batch_exists(self, keys: list[str], extra_info: object = None) -> int:
        return self.batch_exists_v2(keys).kv_hit_pages  # type: ignore[no-any-return]

    def batch_get_v1(
        self, keys: list[str], host_indices: torch.Tensor, extra_info: object = None
    ) -> list[bool]:
        transfer = PoolTransfer(PoolName.KV, host_indices, keys=keys)
        return self._move(StoredPool.get, transfer, extra_info)

    def batch_set_v1(
        self, keys: list[str], host_indices: torch.Tensor, extra_info: object = None
    ) -> list[bool]:
        transfer = PoolTransfer(PoolName.KV, host_indices, keys=keys)
        return self._move(StoredPool.put, transfer, extra_info)

    def batch_exists_v2(
        self,
        keys: list[str],
        pool_transfers: list[PoolTransfer] | None = None,
        extra_info: object = None,
    ) -> PoolTransferResult:
        """Finds the prefixes whose KV is stored, and whose side pools have what they need too."""
        # Any other policy marks an optional second form of the pages, which counts as missing.
        policies = (PoolHitPolicy.ALL_PAGES, PoolHitPolicy.TRAILING_PAGES)
        needed = [one for one in pool_transfers or () if one.hit_policy in policies]
        if PoolName.KV in self._pools:
            keys = keys[: self._pools[PoolName.KV].count(keys)]
        elif not needed:
            keys = []  # No pool with bytes was asked about, so nothing could vouch for a hit.
        hits, usable = {PoolName.KV: len(keys)}, set(range(1, len(keys) + 1))
        for transfer in needed:
            pool = self._pools[transfer.name]
            if transfer.hit_policy == PoolHitPolicy.ALL_PAGES:
                ends = set(range(1, pool.count(keys) + 1))
            else:
                there, tail = pool.exists(keys), len(transfer.keys or ()) or 1
                ends = {n for n in range(1, len(keys) + 1) if all(there[max(n - tail, 0) : n])}
            hits[transfer.name] = max(ends, default=0)
            usable &= ends
        found = {name: count for name, count in hits.items() if count}
        return PoolTransferResult(max(usable, default=0), found, sorted(usable))

    def batch_get_v2(
        self, transfers: list[PoolTransfer], extra_info: object = None
    ) -> dict[str, list[bool]]:
        return self._move_all(StoredPool.get, transfers, extra_info)

    def batch_set_v2(
        self, transfers: list[PoolTransfer], extra_info: object = None
    ) -> dict[str, list[bool]]:
        return self._move_all(StoredPool.put, transfers, extra_info)

    def clear(self) -> None:
        for pool in self._pools.values():
            pool.clear()

    def close(self) -> None:
        self._storage.close()

    def _refuse_copies(self, *_: object, **__: object) -> NoReturn:
        raise Unsupported("PdxferStorage moves only pages of a host pool. Use batch_get_v1 or _v2.")

    # SGLang's deprecated calls, which it does not make once `interface_v1` is set.
    get = batch_get = set = batch_set = _refuse_copies

    def _move_all(
        self, move: _Move, transfers: list[PoolTransfer], extra_info: object
    ) -> dict[str, list[bool]]:
        moved: dict[str, list[bool]] = {}
        for transfer in transfers:
            moved.setdefault(transfer.name, []).extend(self._move(move, transfer, extra_info))
        return moved

    def _move(self, move: _Move, transfer: PoolTransfer, extra_info: object) -> list[bool]:
        keys = transfer.keys or []
        if transfer.name == PoolName.KV and PoolName.KV not in self._pools:
            return [True] * len(keys)
        pool = self._pools[transfer.name]
        moved = move(pool, keys, transfer.host_indices)
        # A state or a window is of use without the pages before it. Other pages are not.
        needs_earlier = transfer.hit_policy == PoolHitPolicy.ALL_PAGES
        earlier = getattr(extra_info, "prefix_keys", None) if needs_earlier else None
        pool.touch(earlier or (), keys)
        return moved
