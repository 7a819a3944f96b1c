"""Times TieredCache through its public calls, each step beside its baselines in the same run."""

import contextlib
import secrets
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import xxhash

from pdxfer.cache.layout.spec import KVSpec
from pdxfer.cache.pool import KVPool
from pdxfer.cache.storage import open_storage
from pdxfer.cache.tiered import TieredCache
from pdxfer.cli.measure import cache_baselines as baselines
from pdxfer.errors import ChecksumMismatch, InvalidArgument, StorageError
from pdxfer.waiting import Pending

PAGE_TOKENS = 64
_LOOKUP_TOKENS = 128_000
TIMEOUT = 600


@dataclass(frozen=True)
class Workload:
    operations: int
    tokens: int
    layers: int
    runs: int
    device: str = "cpu"
    device_layout: str = "HND"
    heads: int = 8
    page_tokens: int = PAGE_TOKENS

    @property
    def pages(self) -> int:
        return self.operations * self.tokens // self.page_tokens

    @property
    def nbytes(self) -> int:
        return self.operations * self.tokens * self.layers * 2 * self.heads * 128 * 2


class Speed(NamedTuple):
    step: str
    layout: str
    gb_per_s: float
    baselines: dict[str, float]

    @property
    def ratios(self) -> dict[str, float]:
        return {name: self.gb_per_s / speed for name, speed in self.baselines.items()}


class Lookup(NamedTuple):
    tokens: int
    page_size: int
    cached_pages: int
    milliseconds: float


class Bench:
    """A device pool of random bytes, and prompts whose blocks are scattered over it."""

    def __init__(self, workload: Workload) -> None:
        if workload.tokens % PAGE_TOKENS:
            raise InvalidArgument(
                f"--tokens is {workload.tokens}, not a multiple of {PAGE_TOKENS}."
            )
        self.workload = workload
        # A model of its own, so that clearing up touches nobody else's pages.
        model = f"pdxfer-bench-{secrets.token_hex(8)}"
        shape = workload.layers, workload.heads, 128, workload.page_tokens
        spec = KVSpec(model, *shape, layout=workload.device_layout)
        self.pool = KVPool(spec, workload.pages, device=workload.device)
        self.tensors = [t for layer in self.pool.layers for t in self.pool.layer(layer).values()]
        random = np.random.default_rng(0)
        noise = torch.from_numpy(random.integers(1 << 62, size=self.tensors[0].nbytes // 8))
        for at, tensor in enumerate(self.tensors):
            torch.add(noise.to(tensor.device), at, out=tensor.view(torch.int64).view(-1))
        self.blocks = random.permutation(workload.pages).reshape(workload.operations, -1)
        self.prompts = random.integers(100_000, size=(workload.operations, workload.tokens))
        self._digest = self._checksum()
        # The times of each step and host layout, by baseline. The cache's own are under "".
        self._seconds: dict[tuple[str, str, str], list[float]] = defaultdict(list)

    @contextlib.contextmanager
    def timed(self, step: str, layout: str, who: str = "") -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._seconds[step, layout, who].append(time.perf_counter() - start)

    def speeds(self) -> list[Speed]:
        speeds: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
        for (step, layout, who), seconds in self._seconds.items():
            speeds[step, layout][who] = self.workload.nbytes / statistics.median(seconds) / 1e9
        return [Speed(*names, by_who.pop(""), by_who) for names, by_who in speeds.items()]

    def cache(self, layout: str, storage: str | None = None) -> TieredCache:
        return TieredCache(
            self.pool,
            storage=storage,
            ratio=1,
            layout=layout,
            # A first save then fills only the host pool, and a second only storage.
            write_policy="write_through_selective",
            prefetch_threshold=0,
            timeout=TIMEOUT,
        )

    def copies(self, layout: str) -> None:
        with self.cache(layout) as cache:
            host = cache._host.memory
            for _ in range(self.workload.runs):
                for step, to_host in (("device to host", True), ("host to device", False)):
                    with self.timed(step, layout, "memcpy"):
                        baselines.memcpy(self.tensors, host, to_host)
                    with self.timed(step, layout, "torch indexing"):
                        baselines.index(self.pool, self.blocks, host, layout, to_host)
                cache.invalidate().result()
                with self.timed("device to host", layout):
                    self.wait_for(map(cache.save, self.prompts, self.blocks))
                self.load_and_check(cache, self.timed("host to device", layout))

    def storage(self, layout: str, url: str) -> None:
        with self.cache(layout, url) as cache:
            limit = baselines.storage_limit(cache, self.workload.operations)
            try:
                for _ in range(self.workload.runs):
                    if limit:
                        with self.timed("backup", layout, limit.name):
                            limit.write()
                        with self.timed("prefetch", layout, limit.name):
                            limit.read()
                        limit.remove()
                    self.storage_run(cache, layout)
            finally:
                if limit:
                    limit.remove()
                cache.invalidate().result()

    def storage_run(self, cache: TieredCache, layout: str) -> None:
        self.wait_for(map(cache.save, self.prompts, self.blocks))
        with self.timed("backup", layout):
            self.wait_for(list(map(cache.save, self.prompts, self.blocks)))
            if not cache.flush().result():
                raise StorageError("Storage did not take every page. Is it too small?")
        cache._controller.clear_host()
        cache._host.memory.zero_()
        baselines.drop_page_cache(cache)
        with self.timed("prefetch", layout):
            self.wait_for(list(map(cache.prefetch, self.prompts)))
        self.load_and_check(cache, contextlib.nullcontext())
        cache.invalidate().result()

    def load_and_check(
        self,
        cache: TieredCache,
        clock: contextlib.AbstractContextManager[None],
        at_once: bool = False,
    ) -> None:
        for tensor in self.tensors:
            tensor.zero_()
        with clock:
            loads = map(cache.load, self.prompts, self.blocks)
            self.wait_for(list(loads) if at_once else loads)
        if self._checksum() != self._digest:
            raise ChecksumMismatch("The cache gave back other bytes than it was given.")

    def wait_for(self, calls: Iterable[Pending[int]]) -> None:
        for call in calls:
            if (tokens := call.result()) != self.workload.tokens:
                raise StorageError(f"A call moved {tokens} of {self.workload.tokens} tokens.")

    def _checksum(self) -> int:
        checksum = xxhash.xxh3_64()
        for tensor in self.tensors:
            checksum.update(tensor.view(torch.uint8).cpu().numpy().data)
        return checksum.intdigest()


def measure_cache(
    workload: Workload, storage: str | None, announce: Callable[[str], None]
) -> tuple[list[Speed], list[Lookup]]:
    if storage:
        with open_storage(storage) as store:
            baselines.check_room(store, workload.nbytes)
    bench = Bench(workload)
    for layout in ("page_first", "layer_first"):
        announce(f"Copies, {layout}")
        bench.copies(layout)
        if storage:
            announce(f"Storage, {layout}")
            bench.storage(layout, storage)
    announce("Lookups")
    return bench.speeds(), [*_lookups(PAGE_TOKENS), *_lookups(16)]


def _lookups(page_size: int) -> Iterator[Lookup]:
    """A full hit on a Python list of tokens. The size of a page's bytes plays no part in it."""
    pages = _LOOKUP_TOKENS // page_size
    pool = KVPool(KVSpec("pdxfer-bench", 1, 1, 1, page_size), pages)
    prompts = np.random.default_rng(0).integers(100_000, size=(10, _LOOKUP_TOKENS))
    with TieredCache(pool, ratio=10, layout="layer_first") as cache:
        for saved in (prompts[:1], prompts[1:]):
            for prompt in saved:
                cache.save(prompt, np.arange(pages)).result()
            tokens, seconds = prompts[0].tolist(), []
            for _ in range(31):
                start = time.perf_counter()
                hit = cache.lookup(tokens).result()
                seconds.append(time.perf_counter() - start)
            cached = cache.stats()["cached_pages"]
            yield Lookup(hit, page_size, cached, statistics.median(seconds) * 1000)
