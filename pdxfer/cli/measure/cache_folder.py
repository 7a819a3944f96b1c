"""Times a folder as deployments use it: 16-token pages, default options, and a cap that is full."""

import dataclasses
import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol
from urllib.parse import quote, urlencode

from pdxfer.cache.storage import StorageUrl, open_storage
from pdxfer.cache.storage.file import FileStorage
from pdxfer.cache.tiered import TieredCache
from pdxfer.cli.measure import cache_baselines as baselines
from pdxfer.cli.measure.cache import TIMEOUT, Bench, Workload
from pdxfer.errors import StorageError

_PAGE_TOKENS = 16
# The layers and KV heads of a small model, one rank of a 70B model at TP 8, and an 8B model.
_MODELS = (8, 1), (80, 1), (32, 8)
_MOST_BYTES = 1 << 30
# One run's pages fit, with their tables. The next run evicts nearly all of them.
_CAP_PER_RUN = 1.1


class Baseline(Protocol):
    """Writes as many bytes as one run saves, reads them, and removes them."""

    name: str

    def write(self) -> None: ...
    def read(self) -> None: ...
    def remove(self) -> None: ...


Peers = Callable[[FileStorage, Workload], Sequence[Baseline]]


class FolderSpeed(NamedTuple):
    step: str
    page_bytes: int
    gb_per_s: float
    baselines: dict[str, float]
    ratios: dict[str, float]


def measure_folder(
    workload: Workload, url: str, announce: Callable[[str], None], peers: Peers = lambda *_: ()
) -> Iterator[FolderSpeed]:
    """Gives nothing for a store that is no folder."""
    for layers, heads in _MODELS:
        prompt = dataclasses.replace(
            workload, operations=1, layers=layers, heads=heads, page_tokens=_PAGE_TOKENS
        )
        operations = max(min(workload.nbytes, _MOST_BYTES) // prompt.nbytes, 1)
        run = dataclasses.replace(prompt, operations=operations)
        if not (storage := _own_folder(url, int(run.nbytes * _CAP_PER_RUN))):
            return
        page_bytes = run.nbytes // run.pages
        announce(f"A full store, {page_bytes >> 10} KiB pages")
        try:
            baselines.check_room(storage, 2 * run.nbytes)
            bench = Bench(run)
            limits = [baselines.Dd(storage, run.pages, page_bytes), *peers(storage, run)]
            _measure(bench, storage, limits)
        finally:
            storage.close()
            shutil.rmtree(storage._folder.root, ignore_errors=True)
        for speed in bench.speeds():
            yield FolderSpeed(speed.step, page_bytes, speed.gb_per_s, speed.baselines, speed.ratios)


def _own_folder(url: str, cap: int) -> FileStorage | None:
    """A new store inside the given one, so that its cap evicts none of that one's pages."""
    parsed = StorageUrl(url)
    if parsed.scheme not in ("file", "hf3fs"):
        return None
    with open_storage(url) as given:
        assert isinstance(given, FileStorage)
        root = given._folder.root / f"pdxfer-bench-{secrets.token_hex(8)}"
        parsed._allow(*given._OPTIONS)
    options = urlencode(parsed.options | {"max_bytes": cap})
    own = open_storage(f"{parsed.scheme}://{quote(str(root))}?{options}")
    assert isinstance(own, FileStorage)
    return own


def _measure(bench: Bench, storage: FileStorage, limits: Sequence[Baseline]) -> None:
    with TieredCache(bench.pool, storage=storage, prefetch_threshold=0, timeout=TIMEOUT) as cache:

        def save_new_prompts() -> None:
            bench.prompts += 1
            bench.wait_for(list(map(cache.save, bench.prompts, bench.blocks)))
            if not cache.flush().result():
                raise StorageError("Storage did not take every page. Is the disk full?")

        save_new_prompts()  # This fills the store, so that each timed save must evict.
        for _ in range(bench.workload.runs):
            for limit in limits:
                with bench.timed("save", "", limit.name):
                    limit.write()
                with bench.timed("load", "", limit.name):
                    limit.read()
                limit.remove()
            with bench.timed("save", ""):
                save_new_prompts()
            cache._controller.clear_host()
            cache._host.memory.zero_()
            baselines.drop_page_cache(cache)
            bench.load_and_check(cache, bench.timed("load", ""), at_once=True)
