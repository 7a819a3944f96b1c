"""Time and memory at ten times the work. Memory leaves out the pools' own tensors."""

import asyncio
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from pair import pair

import pdxfer

# Blocks this small leave the bookkeeping to be measured.
TINY = pdxfer.KVSpec("bench", layers=4, kv_heads=1, head_dim=32, block_size=1)
# What grows, its size at first, and the other settings.
CASES = {
    "blocks in a request": ("blocks", 100_000, {"requests": 1, "pool": 1_000_000}),
    "requests in flight": ("requests", 500, {"blocks": 20}),
    "peers, with a request each": ("peers", 3, {}),
    "blocks in the pool": ("pool", 200_000, {"requests": 10}),
}


async def cost(blocks=1000, requests=1, peers=1, pool=200_000) -> tuple[float, float]:
    """Milliseconds for a round of `requests` from each peer, and MiB while they are in flight."""
    ids = np.random.default_rng(0).permutation(pool)[:blocks].copy()
    senders = [peer for peer in range(peers) for _ in range(requests)]
    async with pair(TINY, pool, peers) as two:
        in_flight = [two.begin(ids, peer) for peer in senders]
        for out in in_flight:
            for layer in range(TINY.layers):
                out.layer(layer)
        tensors = two.prefills[0].pool.layer(0).values()
        block_bytes = TINY.layers * sum(tensor[0].nbytes for tensor in tensors)
        while any(out.stats.bytes < blocks * block_bytes for out in in_flight):
            await asyncio.sleep(0.01)
        memory = two.added_bytes() - 2 * pool * block_bytes
        await asyncio.gather(*(out.finish() for out in in_flight))

        times = []
        for _ in range(7):
            start = time.monotonic()
            await asyncio.gather(*(two.send(ids, peer=peer) for peer in senders))
            times.append(time.monotonic() - start)
    return statistics.median(times) * 1000, memory / 2**20


def run(settings: dict) -> tuple[float, float]:
    return asyncio.run(cost(**settings))


def in_new_process(settings: dict) -> tuple[float, float]:
    """Or a case would live on the memory that the one before had freed."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(run, settings).result()


if __name__ == "__main__":
    print("| Ten times the | From | ms | Time | MiB | Memory |\n|---|---:|---:|---:|---:|---:|")
    for label, (name, size, others) in CASES.items():
        few, many = (in_new_process(others | {name: size * times}) for times in (1, 10))
        cells = (f"{a:,.0f} to {b:,.0f} | {b / a:.1f}x" for a, b in zip(few, many, strict=True))
        print(f"| {label.capitalize()} | {size:,} | {' | '.join(cells)} |", flush=True)
