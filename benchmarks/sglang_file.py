"""Durable writes and cold reads of the same pages: pdxfer's file:// beside SGLang's HiCacheFile.

`make bench-sglang-file` installs SGLang and runs this. HiCacheFile does not sync, so its clock
includes an fsync of each of its files. It is handed flat pages, which leaves out the copy that
SGLang makes to get them.
"""

import os
import shutil
import tempfile
from pathlib import Path

import typer
from sglang.srt.mem_cache.hicache_storage import HiCacheFile, HiCacheStorageConfig

from pdxfer.cli.measure.cache import Bench, Workload

ONE_RANK = {"tp_rank": 0, "tp_size": 1, "pp_rank": 0, "pp_size": 1}


def each_file(folder: Path, action) -> None:
    for path in folder.glob("*.bin"):
        with path.open("rb") as file:
            action(file.fileno())


def sglang_run(bench: Bench, pages, folder: Path) -> None:
    config = HiCacheStorageConfig(
        **ONE_RANK,
        attn_cp_rank=0,
        attn_cp_size=1,
        is_mla_model=False,
        enable_storage_metrics=False,
        is_page_first_layout=True,
        model_name="bench",
    )
    store, keys = HiCacheFile(config, str(folder)), [f"{at:064x}" for at in range(len(pages))]
    with bench.timed("backup", "page_first", "HiCacheFile"):
        assert store.batch_set(keys, pages)
        each_file(folder, os.fsync)
    each_file(folder, lambda fd: os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED))
    with bench.timed("prefetch", "page_first", "HiCacheFile"):
        assert all(page is not None for page in store.batch_get(keys, pages))
    shutil.rmtree(folder)


def main(folder: Path = Path("build"), operations: int = 4, runs: int = 3) -> None:
    bench = Bench(Workload(operations, tokens=1024, layers=64, runs=runs))
    with (
        tempfile.TemporaryDirectory(dir=folder) as root,
        bench.cache("page_first", f"{root}/pdxfer") as cache,
    ):
        pages = list(cache._host.memory.view(cache._host.pages, -1))
        for _ in range(runs):
            bench.storage_run(cache, "page_first")
            sglang_run(bench, pages, Path(root, "sglang"))
    for speed in bench.speeds():
        theirs, ratio = speed.baselines["HiCacheFile"], speed.ratios["HiCacheFile"]
        print(f"{speed.step}: {speed.gb_per_s:.2f} GB/s, HiCacheFile {theirs:.2f}, {ratio:.2f}x")


if __name__ == "__main__":
    typer.run(main)
