"""What opening, saving, looking up and evicting cost in a large store, beside a small one.

`make bench-large-store` runs this. Pages have 4 KiB, so that the index is most of the work, and the
default of 2 million takes 9 GB. Both stores are at their caps, so each save evicts as much as it
writes. The processes take turns between the two stores, all at the same time.
"""

import hashlib
import multiprocessing
import statistics
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import typer

from pdxfer.cache.memory.private_memory import private_memory
from pdxfer.cache.storage import Buffers, PageFormat, Part, open_storage

PAGE_BYTES, BATCH, TURNS = 4096, 128, 40
BATCH_BYTES = BATCH * PAGE_BYTES + 8192  # with its table
SMALL_BATCHES = 256


class Rank:
    def __init__(self, url: str, rank: int, ranks: int) -> None:
        part = Part("k", PAGE_BYTES, range(rank, rank + 1), ranks)
        self.form = PageFormat("bench", "uint8", "ab" * 16, range(1), (part,))
        self.memory = private_memory(BATCH * PAGE_BYTES).fill_(1)
        addresses = self.memory.data_ptr() + np.arange(BATCH)[:, None] * PAGE_BYTES
        self.buffers = [Buffers(addresses, PAGE_BYTES)]
        self.storage = open_storage(url)
        self.storage.register(self.memory)

    def save(self, keys: list[bytes]) -> None:
        if not all(self.storage.put(self.form, keys, self.buffers)):
            raise RuntimeError("A page was lost.")


def keys_of(batch: int) -> list[bytes]:
    return [hashlib.sha256(b"%d %d" % (batch, page)).digest() for page in range(BATCH)]


def fill(url: str, rank: int, ranks: int, batches: int) -> None:
    writer = Rank(url, rank, ranks)
    for batch in range(batches):
        writer.save(keys_of(batch))
    writer.storage.close()


def measure(stores: dict[str, tuple[str, int]], rank: int, ranks: int) -> dict:
    """Gives lists of milliseconds, and of MiB, by store and step."""
    figures, users = defaultdict(list), {}

    def timed(name, step, call, *arguments):
        start = time.perf_counter()
        result = call(*arguments)
        figures[step, name].append((time.perf_counter() - start) * 1000)
        return result

    for name, (url, _) in stores.items():
        before = psutil.Process().memory_info().rss
        users[name] = timed(name, "Open, ms", Rank, url, rank, ranks)
        figures["Memory to open, MiB", name] = [
            (psutil.Process().memory_info().rss - before) / 2**20
        ]
    for turn in range(TURNS):
        for name, (_, batches) in stores.items():
            user, new = users[name], keys_of(batches + turn)
            # From all over the newest quarter, so that it has not been evicted yet.
            old = keys_of(batches + turn - 1 - turn * 7919 % max(batches // 4, 1))
            timed(name, "Look up 128 misses, ms", user.storage.exists, user.form, new)
            if timed(name, "Look up 128 hits, ms", user.storage.count, user.form, old) != BATCH:
                figures["Look up 128 hits, ms", name].pop()  # Faster processes have evicted them.
            timed(name, "Save and evict 128 pages, ms", user.save, new)
    return figures


def main(folder: Path = Path("build"), pages: int = 2_000_000, processes: int = 8) -> None:
    sizes = {"small": SMALL_BATCHES // processes, "large": pages // BATCH // processes}
    with (
        tempfile.TemporaryDirectory(dir=folder) as root,
        ProcessPoolExecutor(processes, multiprocessing.get_context("fork")) as pool,
    ):

        def on_all(work, first, *rest):
            jobs = [pool.submit(work, first, rank, processes, *rest) for rank in range(processes)]
            return [job.result() for job in jobs]

        stores = {
            name: (f"{root}/{name}?max_bytes={batches * processes * BATCH_BYTES}", batches)
            for name, batches in sizes.items()
        }
        for url, batches in stores.values():
            on_all(fill, url, batches)
        by_process = on_all(measure, stores)
    headings = " | ".join(f"{batches * processes * BATCH:,} pages" for batches in sizes.values())
    print(f"| Median, in a store of | {headings} |\n|---|---:|---:|")
    for step in dict.fromkeys(step for step, _ in by_process[0]):
        columns = ([x for figures in by_process for x in figures[step, name]] for name in sizes)
        print(f"| {step} | {' | '.join(f'{statistics.median(each):.2f}' for each in columns)} |")


if __name__ == "__main__":
    typer.run(main)
