"""The cache as both of the demo's roles use it."""

import contextlib
import logging
from collections.abc import AsyncIterator

from pdxfer.cache.pool import KVPool
from pdxfer.cache.tiered import TieredCache
from pdxfer.cli.demo.messages import CacheSettings, Reused
from pdxfer.errors import OutOfMemory, Unsupported

log = logging.getLogger(__name__)


@contextlib.asynccontextmanager
async def open_cache(
    pool: KVPool, settings: CacheSettings | None
) -> AsyncIterator[TieredCache | None]:
    if settings is None:
        yield None
        return
    # The prompts are far shorter than the usual threshold.
    try:
        cache = TieredCache(
            pool, storage=settings.storage, prefetch_threshold=0, shared=settings.name
        )
    except (OutOfMemory, Unsupported) as error:
        log.warning("%s Each role gets a host pool of its own.", error)
        cache = TieredCache(pool, storage=settings.storage, prefetch_threshold=0)
    async with cache:
        yield cache


async def reuse(cache: TieredCache | None, tokens: list[int], block_ids: list[int]) -> Reused:
    if cache is None:
        return Reused(host=0, storage=0)
    before = cache.stats()["storage_hit_tokens"]
    hit = await cache.load(tokens, block_ids)
    from_storage = cache.stats()["storage_hit_tokens"] - before
    return Reused(host=hit - from_storage, storage=from_storage)


async def keep(cache: TieredCache | None, tokens: list[int], block_ids: list[int]) -> None:
    if cache is not None:
        await cache.save(tokens, block_ids)
        await cache.flush()
