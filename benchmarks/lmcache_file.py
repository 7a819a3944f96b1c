"""Default pages in a full store: pdxfer's file:// beside dd and LMCache's native file adapter.

`make bench-lmcache-file` installs LMCache and runs this. The adapter's native client is called
directly, with O_DIRECT and its default threads, so none of LMCache's Python is in its time, and
nothing reports usage. It does not sync, so its clock includes one sync of the file system. It has
no checksum to compute, no pages to evict, and no copy to or from the device to make.
"""

import importlib.machinery
import importlib.util
import os
import select
import shutil
import subprocess
from pathlib import Path

import typer

from pdxfer.cache.memory.private_memory import private_memory
from pdxfer.cli.measure.cache import Workload
from pdxfer.cli.measure.cache_folder import measure_folder

WRITERS, READERS, CHUNK_TOKENS = 4, 256, 256  # LMCache's defaults


def load_client(package: Path):
    """Without the package's __init__, which imports all of LMCache."""
    spec = importlib.machinery.PathFinder.find_spec("lmcache_fs", [str(package)])
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.LMCacheFSClient


class LmcacheFiles:
    """An object for each `tokens` tokens, and a batch for each prompt."""

    def __init__(self, client, folder: Path, workload: Workload, tokens: int) -> None:
        self.name = f"LMCache, {tokens} tokens a file"
        self._folder = folder
        folder.mkdir(parents=True)
        self._client = client(str(folder), WRITERS, "", True, 0, READERS, 0)
        memory = private_memory(workload.nbytes).fill_(1).numpy()
        prompts = memory.reshape(workload.operations, workload.tokens // tokens, -1)
        self._batches = [
            (
                [f"bench@00000000@0@{at:032x}{part:032x}" for part in range(len(objects))],
                [memoryview(one) for one in objects],
            )
            for at, objects in enumerate(prompts)
        ]

    def write(self) -> None:
        self._run(self._client.submit_batch_set)
        subprocess.run(["sync", "--file-system", self._folder], check=True)

    def read(self) -> None:
        self._run(self._client.submit_batch_get)

    def remove(self) -> None:
        shutil.rmtree(self._folder)
        self._folder.mkdir()
        os.sync()

    def _run(self, submit) -> None:
        waiting = {submit(*batch) for batch in self._batches}
        while waiting:
            select.select([self._client.event_fd()], [], [])
            for batch, worked, error, each in self._client.drain_completions():
                if not worked or not all(each or ()):
                    raise RuntimeError(f"LMCache failed: {error}")
                waiting.remove(batch)


def main(package: Path, folder: Path = Path("build"), operations: int = 4, runs: int = 5) -> None:
    client = load_client(package)

    def peers(storage, workload):
        return [
            LmcacheFiles(client, storage._folder.root / f"lmcache-{tokens}", workload, tokens)
            for tokens in (workload.page_tokens, CHUNK_TOKENS)
        ]

    workload = Workload(operations, tokens=1024, layers=64, runs=runs)
    speeds = list(measure_folder(workload, str(folder.absolute()), lambda _: None, peers))
    print(f"| Step | Page | GB/s | {' | '.join(f'To {name}' for name in speeds[0].ratios)} |")
    print(f"|---|{'---:|' * (2 + len(speeds[0].ratios))}")
    for speed in sorted(speeds, key=lambda speed: speed.step != "save"):
        page = f"{speed.page_bytes >> 10:,} KiB"
        ratios = " | ".join(f"{ratio:.2f}x" for ratio in speed.ratios.values())
        print(f"| {speed.step.capitalize()} | {page} | {speed.gb_per_s:.2f} | {ratios} |")


if __name__ == "__main__":
    typer.run(main)
