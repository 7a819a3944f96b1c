"""Latency, request rate, cost and scaling, between two processes on one host.

Times that span the two processes use CLOCK_MONOTONIC, which they share.
"""

import argparse
import asyncio
import contextlib
import gc
import itertools
import multiprocessing
import statistics
import time

import numpy as np
import psutil

import pdxfer

GQA = pdxfer.KVSpec("bench", layers=32, kv_heads=8, head_dim=128)
TINY = pdxfer.KVSpec("bench", layers=4, kv_heads=1, head_dim=32, block_size=1)
_names = itertools.count()


async def _decode(pipe, spec, blocks) -> None:
    done_at, tasks = {}, set()

    async def receive(incoming):
        async with incoming:
            await incoming.done()
            done_at[incoming.request_id] = time.monotonic()

    async def accept(decode):
        while True:
            task = asyncio.create_task(receive(await decode.accept()))
            tasks.add(task)
            task.add_done_callback(tasks.discard)

    async with pdxfer.Decode(pdxfer.KVPool(spec, blocks)) as decode:
        accepting = asyncio.create_task(accept(decode))
        pipe.send(decode.address)
        while await asyncio.to_thread(pipe.recv):
            await asyncio.gather(*tasks)
            pipe.send(done_at)
        accepting.cancel()


def _run_decode(*arguments) -> None:
    asyncio.run(_decode(*arguments))


class Pair:
    def __init__(self, prefills, address, pipe, decode_pid) -> None:
        self.prefills, self.address, self.pipe = prefills, address, pipe
        self.processes = psutil.Process(), psutil.Process(decode_pid)

    async def send(self, ids, pace=0.0, peer=0) -> tuple[str, float, float]:
        """Returns the request's id, and the times of send() and of the last layer."""
        prefill, name, start = self.prefills[peer], str(next(_names)), time.monotonic()
        async with prefill.send(
            name, ids, len(ids) * prefill.pool.spec.block_size, self.address
        ) as out:
            for layer in prefill.pool.layers:
                if pace:
                    time.sleep(pace)
                out.layer(layer)
            last_layer = time.monotonic()
        return name, start, last_layer

    def until_done(self, sent, since=1) -> np.ndarray:
        """Milliseconds until decode's done() returned, from send() or (2) from the last layer."""
        self.pipe.send(True)
        done_at = self.pipe.recv()
        return np.array([done_at[each[0]] - each[since] for each in sent]) * 1000

    def cpu_seconds(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self.processes)


@contextlib.asynccontextmanager
async def pair(spec, blocks, peers=1):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_run_decode, args=(theirs, spec, blocks), daemon=True)
    process.start()
    async with contextlib.AsyncExitStack() as stack:
        stack.callback(process.join)
        stack.callback(ours.send, False)
        pool, address = pdxfer.KVPool(spec, blocks), ours.recv()
        prefills = [await stack.enter_async_context(pdxfer.Prefill(pool)) for _ in range(peers)]
        await asyncio.gather(*(prefill.connect(address) for prefill in prefills))
        yield Pair(prefills, address, ours, process.pid)


async def small_requests() -> None:
    large = np.random.default_rng(0).permutation(520)[:256]
    async with pair(GQA, 520) as two:
        before = two.cpu_seconds()
        await asyncio.sleep(5)
        print(f"Idle pair: {(two.cpu_seconds() - before) / 5:.1%} of a core")

        times = two.until_done([await two.send([n % 512]) for n in range(2200)][200:])
        print(f"One block, 32 layers (2 MiB): median {np.median(times):.2f} ms to done()")

        async def stream(count):
            return [await two.send([n % 512]) for n in range(count)]

        start = time.monotonic()
        await asyncio.gather(*(stream(1000) for _ in range(4)))
        print(f"  four at a time: {4000 / (time.monotonic() - start):,.0f} a second")

        async def large_requests():
            while not small.done():
                await two.send(large)

        small = asyncio.create_task(stream(2000))
        await large_requests()
        times = two.until_done(small.result())
        median, worst = np.percentile(times, [50, 99])
        print(f"  beside 512 MiB requests: median {median:.2f} ms, 99th percentile {worst:.2f} ms")

        whole = np.median(two.until_done([await two.send(large) for _ in range(9)]))
        pace = 2 * whole / 1000 / GQA.layers
        tail = np.median(two.until_done([await two.send(large, pace) for _ in range(9)], since=2))
        print(f"Wait after the last layer, at half the link's pace: {tail:.2f} ms")
        print(f"  which is {tail / whole:.3f} of the {whole:.1f} ms that the whole request takes")

        for label, pause in (("back to back", 0), ("waking the engine each time", 0.001)):
            costs = []
            for n in range(50):
                async with two.prefills[0].send(f"{label}{n}", [n], 16, two.address) as out:
                    await asyncio.sleep(0.002)
                    for layer in range(GQA.layers):
                        busy_until = time.perf_counter() + pause  # as a forward pass would be
                        while (start := time.perf_counter()) < busy_until:
                            pass
                        out.layer(layer)
                        costs.append(time.perf_counter() - start)
            print(f"out.layer(), {label}: median {statistics.median(costs) * 1e6:.1f} microseconds")


async def scaling() -> None:
    async def cost(blocks=1000, requests=10, peers=1, pool=200_000):
        gc.collect()  # the pool of the case before
        async with pair(TINY, pool, peers) as two:
            ids, times = np.random.default_rng(0).permutation(pool)[:blocks], []
            for _ in range(16):
                start = time.monotonic()
                await asyncio.gather(*(two.send(ids, peer=n % peers) for n in range(requests)))
                times.append(time.monotonic() - start)
            private = sum(p.memory_full_info().pss for p in two.processes)
        return statistics.median(times[1:]) * 1000, private / 2**20

    cases = {
        "blocks in a request": (
            {"blocks": 10_000, "requests": 1},
            {"blocks": 100_000, "requests": 1},
        ),
        "requests in flight": ({"blocks": 100, "requests": 100}, {"blocks": 100, "requests": 1000}),
        "peers, a request each": ({"peers": 3, "requests": 3}, {"peers": 30, "requests": 30}),
        "blocks in the pool": ({"pool": 200_000}, {"pool": 2_000_000}),
    }
    print("\n| Ten times the | ms | time | MiB, both processes |\n|---|---:|---:|---:|")
    for label, (few, many) in cases.items():
        (time_a, memory_a), (time_b, memory_b) = await cost(**few), await cost(**many)
        print(
            f"| {label} | {time_a:.1f} to {time_b:.1f} | {time_b / time_a:.1f}x "
            f"| {memory_a:.0f} to {memory_b:.0f} |"
        )


if __name__ == "__main__":
    parts = {"small": small_requests, "scaling": scaling}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    for part in [parts[only]] if only else parts.values():
        asyncio.run(part())
