"""workload.py FOLDER JOB: runs a job on the sanitized modules in FOLDER."""

import asyncio
import importlib.util
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np


class SanitizedModules:
    def __init__(self, folder):
        self._folder = Path(folder)

    def find_spec(self, name, *_):
        if name in ("pdxfer._native", "pdxfer.transport.data._ucx"):
            file = self._folder / f"{name.rpartition('.')[2]}.so"
            return importlib.util.spec_from_file_location(name, file)


async def transfers():
    """Both roles in one process, on every lane, with aborts and with closing in flight."""
    from lanes import LANES

    from pdxfer import KVSpec
    from safety.soak_ranks import BusyDecode, BusyPrefill

    def spec(block_size):  # wide enough that large requests are copied by several threads
        return KVSpec("m", 2, 2, 4096, block_size, "uint8", scales=True)

    for number, (lane, options) in enumerate(LANES.items()):
        # Wrapped tensors are allocations of their own, whose bounds ASan knows.
        decode = BusyDecode(blocks=128, spec=spec(16), wrapped=lane != "mapped")
        decode.start_role(checksums=number % 2 == 0, **options)
        prefills = [
            BusyPrefill(blocks=512 // size, spec=spec(size), wrapped=True) for size in (8, 32)
        ]
        for prefill in prefills:
            prefill.start_role()
        loads = (one.load(30, [decode.address()], seed) for seed, one in enumerate(prefills))
        for tally in await asyncio.gather(*loads):
            assert tally[f"prefill: complete, {options['lane']}"] >= 20, tally

        # These are never finished, so all of it is in flight when the roles close.
        outs = []
        for prefill in prefills:
            prefill.contents.fill(ids := prefill.pool.alloc(16), "last")
            outs.append(prefill.role.send("r", ids, 128, decode.address(), {"name": "last"}))
        with ThreadPoolExecutor(2) as threads:
            for out in outs:
                list(threads.map(out.layer, range(2)))
                while not out.stats.bytes:
                    await asyncio.sleep(0)
        await asyncio.gather(prefills[0].close_role(), decode.close_role())
        await prefills[1].close_role()
        assert not [bug for rank in (decode, *prefills) for bug in rank.bugs()]
        print(lane, "passed", flush=True)


def planted_bug(folder):
    """Writes past a buffer, from two threads at once, which each sanitizer must report."""
    spec = SanitizedModules(folder).find_spec("pdxfer._native")  # alone, as torch is slow to load
    native = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(native)
    source, short, ids = np.zeros(4096, np.uint8), np.zeros(4095, np.uint8), np.zeros(1, np.int64)
    rows = np.array([[source.ctypes.data, 0, 0, 0, short.ctypes.data, 0, 0, 0, 1, 4096]])
    plan = native.CopyPlan(rows, ids, 1, ids, 1, 0, 1, ())

    def copy(executor):
        for _ in range(1000):
            executor.run(plan, False)

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(copy, [native.CpuExecutor(1), native.CpuExecutor(1)]))


if __name__ == "__main__":
    folder, job = sys.argv[1:]
    sys.meta_path.insert(0, SanitizedModules(folder))
    if job == "planted bug":
        planted_bug(folder)
    else:
        asyncio.run(transfers())
        for name in ("pdxfer._native", "pdxfer.transport.data._ucx"):
            assert Path(sys.modules[name].__file__).parent == Path(folder)
