"""TieredCache: the device pool's prefixes, kept in host memory and in storage."""

import atexit
import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, Self, TypedDict, TypeVar, Unpack

from pdxfer.cache.host.budget import HostBudget
from pdxfer.cache.host.layout import HostLayout
from pdxfer.cache.host.pool import HostPool
from pdxfer.cache.host.ranks import Group
from pdxfer.cache.layout.planner import BlockTables, check_distinct
from pdxfer.cache.layout.spec import KVSpec
from pdxfer.cache.pool import KVPool
from pdxfer.cache.storage import Storage, open_storage
from pdxfer.cache.tiered.controller import WRITE_POLICIES, Controller
from pdxfer.cache.tiered.hashing import Content, TokenIds, page_keys
from pdxfer.cache.tiered.pending import Load, Request, give
from pdxfer.cache.tiered.prefix import private_index
from pdxfer.cache.tiered.shared_pool import SharedHostPool
from pdxfer.cache.tiered.storage_tier import StorageTier
from pdxfer.cache.tiered.stored_format import StoredFormat
from pdxfer.cache.workers import Workers
from pdxfer.checks import choice, seconds, whole_number
from pdxfer.errors import Aborted, InvalidArgument, InvalidBlocks, InvalidState, Unsupported
from pdxfer.waiting import Pending

log = logging.getLogger(__name__)
T = TypeVar("T")

PREFETCH_POLICIES = ("best_effort", "wait_complete", "timeout")
_MOST_WAITING_CALLS = 64


class LoadOptions(TypedDict, total=False):
    content: Content | None
    cached_tokens: int
    """Leading tokens that are in the blocks already, and are not written."""
    prefetch_policy: str | None
    timeout: float | None


class TieredCache:
    """Keeps the KV of prompts that were computed. docs/cache.md describes each argument.

    Thread-safe. A call starts its work at once and returns a Pending: `await` that, or call its
    `result()` where there is no event loop.
    """

    page_tokens: int
    """Hits are multiples of this."""

    def __init__(
        self,
        pool: KVPool,
        host_bytes: int | str | None = None,
        storage: str | os.PathLike[str] | Storage | None = None,
        *,
        ratio: float | None = None,
        layout: str = "page_first",
        page_size: int | None = None,
        pin: bool = True,
        budget: HostBudget | None = None,
        shared: str | None = None,
        write_policy: str = "write_through",
        prefetch_policy: str = "wait_complete",
        prefetch_threshold: int = 256,
        prefetch_timeout: tuple[float, float] = (1.0, 0.25),
        batch_pages: int = 128,
        tp_lcm_size: int | None = None,
        weights: str | None = None,
        group: Group = None,
        timeout: float = 30,
    ) -> None:
        if not isinstance(pool, KVPool):
            raise InvalidArgument(f"A cache needs a KVPool, not {pool!r:.80}.")
        check_cacheable(pool.spec)
        self._timeout = seconds("timeout", timeout)
        self._prefetch_policy = choice("prefetch_policy", prefetch_policy, PREFETCH_POLICIES)
        self._prefetch_timeout = _base_and_rate(prefetch_timeout)
        write_policy = choice("write_policy", write_policy, WRITE_POLICIES)
        batch_pages = whole_number("batch_pages", batch_pages, 1)
        threshold = whole_number("prefetch_threshold", prefetch_threshold, 0)
        naming = StoredFormat(HostLayout(pool.spec, pool.shard, layout, page_size), tp_lcm_size)
        self._set_weights(weights)
        options: dict[str, Any] = {"ratio": ratio, "layout": layout, "page_size": page_size}
        options |= {"pin": pin, "budget": budget, "group": group, "timeout": self._timeout}
        with contextlib.ExitStack() as resources:
            store = self._tier = None
            if storage is not None:
                store = storage if isinstance(storage, Storage) else open_storage(storage)
                resources.enter_context(store)
                store.accept(naming.format)
            self._host = resources.enter_context(
                _host_pool(pool, host_bytes, shared, store, options)
            )
            self.page_tokens = self._host.page_tokens
            if isinstance(self._host, SharedHostPool):
                index = self._host.index
            else:
                index = private_index(self._host.pages)
            if store is not None:
                store.register(self._host.memory)
                self._tier = StorageTier(
                    *(store, self._host, index, naming),
                    write_back=write_policy == "write_back",
                    batch_pages=batch_pages,
                    threshold_pages=max(-(-threshold // self.page_tokens), 1),
                    timeout=self._timeout,
                )
            self._resources = resources.pop_all()
        self._open_controller: Controller | None = Controller(
            *(self._host, index, self._tier),
            write_policy=write_policy,
            batch_pages=batch_pages,
            group=group,
        )
        # Saves keep their order among themselves and with `invalidate`. So must the calls in which
        # the ranks of a group meet.
        self._saves = Workers("save", 1)
        self._loads = Workers("load", _MOST_WAITING_CALLS if group is None else 1)
        self._waits = Workers("wait", _MOST_WAITING_CALLS)
        self._requests: set[Request] = set()
        self._lock = threading.Lock()
        self._closed: Future[None] = Future()
        self._pid = os.getpid()
        atexit.register(self._close_at_exit)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close().result()

    def save(
        self,
        token_ids: TokenIds,
        block_ids: BlockTables,
        adapter: str | None = None,
        salt: str | None = None,
        *,
        content: Content | None = None,
        timeout: float | None = None,
    ) -> Pending[int]:
        """Copies whole pages to the host pool. Ends when the blocks may be reused.

        Gives the leading tokens that are now cached, which are fewer if the host pool is too full.
        """
        keys = self._keys(token_ids, adapter, salt, content)
        tables, request = self._host._tables(block_ids), self._request(timeout)
        needed = len(keys) * self._controller.blocks_in_page
        if (given := min(map(len, tables.values()))) < needed:
            raise InvalidBlocks(f"The whole pages need {needed} blocks, and {given} were given.")
        after = self._host._copier.record_event()
        return self._tokens(self._saves, request, self._controller.save, keys, tables, after)

    def lookup(
        self,
        token_ids: TokenIds,
        adapter: str | None = None,
        salt: str | None = None,
        *,
        content: Content | None = None,
        timeout: float | None = None,
    ) -> Pending[int]:
        """The leading tokens in the host pool and storage. `load` may find fewer, so trust it."""
        keys = self._keys(token_ids, adapter, salt, content)
        return self._tokens(self._loads, self._request(timeout), self._controller.lookup, keys)

    def prefetch(
        self,
        token_ids: TokenIds,
        adapter: str | None = None,
        salt: str | None = None,
        *,
        content: Content | None = None,
        timeout: float | None = None,
    ) -> Pending[int]:
        """Brings a prefix from storage to the host pool, and gives the tokens that are there."""
        keys = self._keys(token_ids, adapter, salt, content)
        return self._tokens(self._waits, self._request(timeout), self._controller.prefetch, keys)

    def load(
        self,
        token_ids: TokenIds,
        block_ids: BlockTables,
        adapter: str | None = None,
        salt: str | None = None,
        **options: Unpack[LoadOptions],
    ) -> Pending[int]:
        """Fills blocks with the longest cached prefix that they have room for. Gives its tokens."""
        return self._load(False, token_ids, block_ids, adapter, salt, **options).done()

    def start_load(
        self,
        token_ids: TokenIds,
        block_ids: BlockTables,
        adapter: str | None = None,
        salt: str | None = None,
        **options: Unpack[LoadOptions],
    ) -> Load:
        """As `load`, but layer by layer, so that compute can start on the first."""
        return self._load(True, token_ids, block_ids, adapter, salt, **options)

    def flush(self, *, timeout: float | None = None) -> Pending[bool]:
        """Waits for the writes that the policy has made due. False means that some were lost."""
        self._check_open()
        saves, request = self._saves.unfinished(), self._request(timeout)
        return self._start(self._waits, request, lambda: self._controller.flush(saves, request))

    def invalidate(self, weights: str | None = None) -> Pending[None]:
        """Makes everything that was saved so far a miss, as after a weight update.

        `weights` names the new weights, and pages of other weights stay in storage for whoever
        still runs them. Without it, this rank's stored pages are removed.
        """
        self._check_open()
        request, remove = self._request(None), weights in (None, self._weights)
        if weights is not None:
            self._set_weights(weights)
        return self._start(
            self._saves, request, lambda: self._controller.invalidate(remove, request)
        )

    def stats(self) -> dict[str, int]:
        """Counters since the start, and the host pool's pages now."""
        self._check_open()
        return self._controller.stats()

    def close(self) -> Pending[None]:
        """Cancels the calls in flight, finishes the backups, and frees the host pool."""
        self._check_process()
        if self._begin_closing():
            threading.Thread(target=self._finish_closing, name="pdxfer-close").start()
        return Pending(self._closed)

    @property
    def _pool(self) -> KVPool:
        return self._host._pool

    @property
    def _controller(self) -> Controller:
        if (controller := self._open_controller) is None:
            raise InvalidState("The cache is closed.")
        return controller

    def _load(
        self,
        by_layer: bool,
        token_ids: TokenIds,
        block_ids: BlockTables,
        adapter: str | None,
        salt: str | None,
        *,
        content: Content | None = None,
        cached_tokens: int = 0,
        prefetch_policy: str | None = None,
        timeout: float | None = None,
    ) -> Load:
        keys = self._keys(token_ids, adapter, salt, content)
        tables, request = self._host._tables(block_ids), self._request(timeout)
        keys = keys[: min(map(len, tables.values())) // self._controller.blocks_in_page]
        for ids in tables.values():
            check_distinct(ids[: len(keys) * self._controller.blocks_in_page])
        spec, cached = self._pool.spec, whole_number("cached_tokens", cached_tokens, 0)
        if spec.opaque and cached % (block := spec.block_size * self._pool.shard.dcp_size):
            raise Unsupported(
                f"{spec.layout} moves whole blocks of {block}, not from token {cached}."
            )
        policy = choice(
            "prefetch_policy", prefetch_policy or self._prefetch_policy, PREFETCH_POLICIES
        )
        if policy == "timeout":
            base, per_1024 = self._prefetch_timeout
            tokens = len(keys) * self.page_tokens
            request.deadline = time.monotonic() + base + per_1024 * tokens / 1024
        load = Load(request, self._pool, self.page_tokens, by_layer)
        load._done = self._tokens(
            *(self._loads, request, self._controller.load, keys, tables, cached),
            *(policy != "best_effort", self._host._copier.record_event(), load),
        )
        return load

    def _close_at_exit(self) -> None:
        if os.getpid() == self._pid and self._begin_closing():
            self._finish_closing()

    def _begin_closing(self) -> bool:
        with self._lock:
            return not self._closing() and self._closed.set_running_or_notify_cancel()

    def _closing(self) -> bool:
        return self._closed.running() or self._closed.done()

    def _finish_closing(self) -> None:
        atexit.unregister(self._close_at_exit)
        try:
            self._shut_down()
            self._closed.set_result(None)
        except Exception as error:
            self._closed.set_exception(error)

    def _shut_down(self) -> None:
        with self._lock:
            requests = list(self._requests)
        for request in requests:
            request.cancel()
        idle = [crew.close(self._timeout + 1) for crew in (self._saves, self._loads, self._waits)]
        if (not self._tier or self._tier.close()) and all(idle):
            self._resources.close()
            # They hold the index, and a shared one keeps its whole file in memory.
            self._open_controller = self._tier = None
        else:
            # The stuck call may yet touch the pages, so they must stay this cache's.
            log.warning("Storage is stuck, so the host pool is kept until this process ends.")

    def _check_process(self) -> None:
        """A forked child has no threads, and must not lift its parent's locks on a shared pool."""
        if os.getpid() != self._pid:
            raise InvalidState("The cache belongs to the process that made it. Make one here.")

    def _check_open(self) -> None:
        self._check_process()
        if self._closing():
            raise InvalidState("The cache is closed.")

    def _set_weights(self, weights: str | None) -> None:
        page_keys([], 1, weights=weights)  # checks it
        self._weights = weights

    def _keys(
        self, token_ids: TokenIds, adapter: str | None, salt: str | None, content: Content | None
    ) -> list[bytes]:
        self._check_open()
        return page_keys(token_ids, self.page_tokens, adapter, salt, content, self._weights)

    def _request(self, timeout: float | None) -> Request:
        return Request(self._timeout if timeout is None else seconds("timeout", timeout))

    def _tokens(
        self, crew: Workers, request: Request, step: Callable[..., int], *arguments: object
    ) -> Pending[int]:
        return self._start(crew, request, lambda: step(*arguments, request) * self.page_tokens)

    def _start(self, crew: Workers, request: Request, work: Callable[[], T]) -> Pending[T]:
        result: Future[T] = request.promise()

        def serve() -> None:
            try:
                give(result, work())
            except Aborted:
                request.cancel()  # not with this error, whose traceback would keep the pools
            except Exception as error:
                request.fail(error)
            finally:
                with self._lock:
                    self._requests.discard(request)

        with self._lock:
            self._check_open()
            crew.submit(serve)
            self._requests.add(request)
        return Pending(result, request.cancel)


def check_cacheable(spec: KVSpec) -> None:
    for layer in range(spec.total_layers):
        if window := spec.layer(layer).window:
            raise Unsupported(
                f"Layer {layer} has a sliding window of {window} tokens, so its blocks may lack "
                "the earlier ones, and the cache keeps only pages that have every layer."
            )


def _host_pool(
    pool: KVPool, nbytes: Any, shared: str | None, storage: Storage | None, options: dict[str, Any]
) -> HostPool:
    allocator = None if storage is None else storage.allocator
    if shared is None:
        return HostPool(pool, nbytes, allocator=allocator, **options)
    if allocator:
        raise Unsupported(
            f"{type(storage).__name__} reads through another process, which could still write a "
            "page after this one was killed. It cannot be used with a shared host pool."
        )
    return SharedHostPool(shared, pool, nbytes, **options)


def _base_and_rate(value: object) -> tuple[float, float]:
    if not isinstance(value, Sequence) or len(value) != 2:
        raise InvalidArgument(
            f"prefetch_timeout is {value!r}, and must be (seconds, seconds for each 1,024 tokens)."
        )
    return seconds("prefetch_timeout", value[0]), seconds("prefetch_timeout", value[1])
