"""TieredCache: the device pool's prefixes, kept in host memory and in storage."""

import atexit
import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Self, TypedDict, TypeVar, Unpack

from pdxfer.cache.host.budget import HostBudget
from pdxfer.cache.host.pages import HostPages
from pdxfer.cache.host.ranks import Group, check_group
from pdxfer.cache.host.sizes import check_pool_and_budget, usual_budget, warn_if_small
from pdxfer.cache.layout.planner import BlockTables
from pdxfer.cache.pool import KVPool
from pdxfer.cache.storage import Storage
from pdxfer.cache.tiered.back_end import BackEnd
from pdxfer.cache.tiered.caller_blocks import CallerBlocks
from pdxfer.cache.tiered.calls import Calls
from pdxfer.cache.tiered.controller import WRITE_POLICIES, Controller, Destination, Query
from pdxfer.cache.tiered.events import CacheEvent, SectionFeed
from pdxfer.cache.tiered.feed import Feed
from pdxfer.cache.tiered.generations import Generations
from pdxfer.cache.tiered.hashing import Content, Prompt, TokenIds
from pdxfer.cache.tiered.kinds import kinds_of
from pdxfer.cache.tiered.opening import open_in_time, register_in_time
from pdxfer.cache.tiered.request import Load, Request
from pdxfer.cache.tiered.search import Hit
from pdxfer.cache.tiered.section import agree_on_pages, count_section_pages, open_section
from pdxfer.cache.tiered.storage_tier import StorageTier
from pdxfer.cache.tiered.stored_format import StoredFormat
from pdxfer.cache.workers import Workers
from pdxfer.checks import choice, flag, seconds, whole_number
from pdxfer.errors import InvalidArgument, InvalidState
from pdxfer.waiting import Pending

log = logging.getLogger(__name__)
T = TypeVar("T")

PREFETCH_POLICIES = ("best_effort", "wait_complete", "timeout")
EVICTION_POLICIES = ("adaptive", "lru")


class LoadOptions(TypedDict, total=False):
    content: Content | None
    cached_tokens: int
    """Leading tokens that are in the blocks already, and are not written."""
    prefetch_policy: str | None
    label: object
    timeout: float | None


class TieredCache:
    """Keeps the KV of prompts that were computed. docs/cache.md describes each argument.

    Thread-safe. A call starts its work at once and returns a Pending: `await` that, or call its
    `result()` where there is no event loop.
    """

    page_tokens: int
    """Hits are multiples of this, unless the model has windows or states."""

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
        eviction: str = "adaptive",
        full_share: float | None = None,
        adopt: bool = False,
        events: bool = False,
    ) -> None:
        check_pool_and_budget(pool, budget)
        self._timeout = seconds("timeout", timeout)
        self._prefetch_policy = choice("prefetch_policy", prefetch_policy, PREFETCH_POLICIES)
        self._prefetch_timeout = _base_and_rate(prefetch_timeout)
        write_policy = choice("write_policy", write_policy, WRITE_POLICIES)
        eviction = choice("eviction", eviction, EVICTION_POLICIES)
        batch_pages = whole_number("batch_pages", batch_pages, 1)
        threshold = whole_number("prefetch_threshold", prefetch_threshold, 0)
        pin, adopt, events = flag("pin", pin), flag("adopt", adopt), flag("events", events)
        self._group, self._is_shared = check_group(group), shared is not None
        self._calls = Calls(loads_in_order=group is not None)
        self._generations = Generations(self._calls, weights)

        kinds = kinds_of(pool.spec, pool.shard, layout, page_size)
        self.page_tokens = kinds[0].layout.page_tokens
        namings = [
            StoredFormat(kind.layout, tp_lcm_size, "" if kind.rule == "full" else f"{kind.name}_")
            for kind in kinds
        ]
        counts = count_section_pages(pool, kinds, host_bytes, ratio, full_share)
        budget = budget or usual_budget(pool)

        with contextlib.ExitStack() as resources:
            store = back_end = None
            if storage is not None:
                forms = [naming.format for naming in namings]
                store = resources.enter_context(open_in_time(storage, forms, self._timeout))
                back_end = BackEnd(store, self._timeout)
            counts = agree_on_pages(kinds, counts, group, self._timeout)
            sections = [
                open_section(
                    resources,
                    pool,
                    kind,
                    count,
                    storage=store,
                    shared=shared,
                    pin=pin,
                    budget=budget,
                    timeout=self._timeout,
                )
                for kind, count in zip(kinds, counts, strict=True)
            ]
            for section, naming in zip(sections, namings, strict=True):
                if events and section.kind.rule != "mark":
                    section.feed = SectionFeed(section.kind, section.index, section.host.pages)
                if back_end:
                    register_in_time(
                        back_end.storage, section.host.memory, resources, self._timeout
                    )
                    section.storage = StorageTier(
                        back_end,
                        section.host,
                        section.index,
                        naming,
                        feed=section.feed,
                        write_back=write_policy == "write_back",
                        batch_pages=batch_pages,
                        adopt=adopt,
                    )
            self._resources = resources.pop_all()
        if kinds[0].rule == "full":
            warn_if_small(pool, kinds[0].layout, sections[0].host.pages)
        self._open_controller: Controller | None = Controller(
            sections,
            back_end,
            Feed(sections, back_end) if events else None,
            write_policy=write_policy,
            learns=eviction == "adaptive",
            batch_pages=batch_pages,
            threshold=threshold,
            group=group,
        )
        self._closed: Future[None] = Future()
        self._closed.set_running_or_notify_cancel()  # so that no waiter can cancel it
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
        label: object = None,
        timeout: float | None = None,
    ) -> Pending[int]:
        """Copies a computed prompt to the host pool. Ends when the blocks may be reused.

        Windows and states must be as they were after exactly these tokens. Gives the leading
        tokens that are now cached, which are fewer if the host pool is too full.
        """
        query = self._query(token_ids, adapter, salt, content, label, timeout)
        controller, request = self._controller, query.request
        blocks = CallerBlocks(self._pool, block_ids, self._host.record_event())
        ends = blocks.ends_in(query.limit, self.page_tokens) if controller.has_tails else []
        request.holds.callback(blocks.check_for_saving(query.limit, ends).lift)
        if controller.back_end:
            self._calls.hurry_earlier_saves(request)
        return self._run(self._calls.saves, query, partial(controller.save, query, ends, blocks))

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
        query = self._query(token_ids, adapter, salt, content, None, timeout)
        return self._run(
            self._calls.loads, query, lambda: self._controller.lookup(query, fetch=False).tokens
        )

    def find(
        self,
        token_ids: TokenIds,
        adapter: str | None = None,
        salt: str | None = None,
        *,
        content: Content | None = None,
        fetch: bool = False,
        label: object = None,
        timeout: float | None = None,
    ) -> Pending[Hit]:
        """As `lookup`, and says which tier has the tokens. With `fetch` it prefetches them too."""
        query = self._query(token_ids, adapter, salt, content, label, timeout)
        work = partial(self._controller.lookup, query, flag("fetch", fetch))
        return self._run(self._calls.loads, query, work)

    def prefetch(
        self,
        token_ids: TokenIds,
        adapter: str | None = None,
        salt: str | None = None,
        *,
        content: Content | None = None,
        label: object = None,
        timeout: float | None = None,
    ) -> Pending[int]:
        """Brings a prefix from storage to the host pool, and gives the tokens that are there."""
        query = self._query(token_ids, adapter, salt, content, label, timeout)
        return self._run(self._calls.waits, query, partial(self._controller.prefetch, query))

    def load(
        self,
        token_ids: TokenIds,
        block_ids: BlockTables,
        adapter: str | None = None,
        salt: str | None = None,
        **options: Unpack[LoadOptions],
    ) -> Pending[int]:
        """Fills blocks with the longest cached prefix that they have room for. Gives its tokens.

        That may be every token. A model needs one to compute, so pass all but a prompt's last.
        """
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
        self._calls.check_open()
        saves, request = self._calls.saves.unfinished(), self._request(timeout)

        def flush() -> bool:
            wait(saves)  # Each save has a deadline of its own.
            return self._controller.flush(request)

        return self._calls.start(self._calls.waits, request, flush)

    def invalidate(self, weights: str | None = None) -> Pending[None]:
        """Makes everything that was saved so far a miss, as after a weight update.

        `weights` names the new weights, and pages of other weights stay in storage for whoever
        still runs them. Without it, this rank's stored pages are removed.
        """
        self._calls.check_open()
        return self._generations.invalidate(self._controller, weights, self._timeout)

    def reset(self, name: str | None = None) -> Pending[None]:
        """Makes everything that was saved so far a miss for this cache alone, from this call on.

        Storage and a shared pool keep their pages for others. From now on this cache shares pages
        only with caches that were reset with the same `name`, as the ranks of a server must be.
        """
        self._calls.check_open()
        if name is None and self._group is not None:
            raise InvalidArgument(
                "reset() has no name, and the ranks of a group need the same one."
            )
        self._generations.reset(self._controller, name)
        # Nothing can hit the older pages of a private pool any more, so their room is given back.
        tidy = (lambda: None) if self._is_shared else self._controller.clear_host
        return self._calls.start(self._calls.saves, self._request(None), tidy)

    def take_events(self) -> list[CacheEvent]:
        """What has entered and left the tiers since the last call. It never waits for storage."""
        self._calls.check_open()
        if not (feed := self._controller.feed):
            raise InvalidState("This cache keeps no events. Make it with events=True.")
        return feed.take()

    def stats(self) -> dict[str, int]:
        """Counters since the start, and the host pool's pages now."""
        self._calls.check_open()
        return self._controller.stats()

    def close(self) -> Pending[None]:
        """Cancels the calls in flight, finishes the backups, and frees the host pool."""
        self._calls.check_process()
        if self._calls.begin_closing():
            threading.Thread(target=self._finish_closing, name="pdxfer-close").start()
        return Pending(self._closed)

    @property
    def _pool(self) -> KVPool:
        return self._host.pool

    @property
    def _host(self) -> HostPages:
        """The first section's memory, which is all of it unless the model has windows or states."""
        return self._controller.sections[0].host

    @property
    def _tier(self) -> StorageTier | None:
        """The first section's way to storage, which the benchmarks measure beside their own."""
        return self._controller.sections[0].storage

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
        label: object = None,
        timeout: float | None = None,
    ) -> Load:
        query = self._query(token_ids, adapter, salt, content, label, timeout)
        controller, request = self._controller, query.request
        cached = whole_number("cached_tokens", cached_tokens, 0, 1 << 32)
        policy = choice(
            "prefetch_policy", prefetch_policy or self._prefetch_policy, PREFETCH_POLICIES
        )
        blocks = CallerBlocks(self._pool, block_ids, self._host.record_event())
        query.limit = controller.usable_tokens(min(query.limit, blocks.room))
        request.holds.callback(blocks.check_for_loading(query.limit, cached).lift)
        if policy == "timeout":
            base, per_1024 = self._prefetch_timeout
            request.deadline = time.monotonic() + base + per_1024 * query.limit / 1024
        load = Load(request, self._pool.layers)
        to = Destination(blocks, cached, by_layer, load._report)
        work = partial(controller.load, query, to, use_storage=policy != "best_effort")
        load._done = self._run(self._calls.loads, query, work)
        return load

    def _close_at_exit(self) -> None:
        if self._calls.in_own_process and self._calls.begin_closing():
            self._finish_closing()

    def _finish_closing(self) -> None:
        atexit.unregister(self._close_at_exit)
        try:
            self._shut_down()
            self._closed.set_result(None)
        except Exception as error:
            self._closed.set_exception(error)

    def _shut_down(self) -> None:
        idle = self._calls.close(self._timeout + 1)
        back_end = self._controller.back_end
        if (not back_end or back_end.close()) and idle:
            self._resources.close()
            # The controller has the indexes, and a shared index keeps its whole file in memory.
            self._open_controller = None
        else:
            # The stuck call may yet touch the pages, so they must stay this cache's.
            log.warning("Storage is stuck, so the host pool is kept until this process ends.")

    def _query(
        self,
        token_ids: TokenIds,
        adapter: str | None,
        salt: str | None,
        content: Content | None,
        label: object,
        timeout: float | None,
    ) -> Query:
        self._calls.check_open()
        generation, seed = self._generations.current, self._generations.seed(adapter, salt)
        prompt = Prompt(
            token_ids, self.page_tokens, seed, content, label=label, generation=generation
        )
        limit = self._controller.usable_tokens(prompt.tokens)
        return Query(prompt, limit, self._request(timeout), contextlib.ExitStack())

    def _request(self, timeout: float | None) -> Request:
        return Request(self._timeout if timeout is None else seconds("timeout", timeout))

    def _run(self, workers: Workers, query: Query, work: Callable[[], T]) -> Pending[T]:
        def holding_pages() -> T:
            with query.page_holds:
                return work()

        return self._calls.start(workers, query.request, holding_pages)


def _base_and_rate(value: object) -> tuple[float, float]:
    if not isinstance(value, Sequence) or len(value) != 2:
        raise InvalidArgument(
            f"prefetch_timeout is {value!r}, and must be (seconds, seconds for each 1,024 tokens)."
        )
    return seconds("prefetch_timeout", value[0]), seconds("prefetch_timeout", value[1])
