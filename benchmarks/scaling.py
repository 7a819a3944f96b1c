"""Time and memory at ten times the work, in both processes together.

Memory is what the requests add while in flight, or what the roles add beyond the pools' tensors.
"""

import asyncio
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from pair import pair

import pdxfer

# Blocks this small leave the bookkeeping to be measured.
TINY = pdxfer.KVSpec("bench", layers=4, kv_heads=1, head_dim=32, block_size=1)
SECONDS = 5
# What grows, its size at first, whose memory counts, and the other settings.
CASES = {
    "Blocks in a request": ("blocks", 100_000, "requests", {"pool": 1_000_000}),
    "Requests in flight": ("requests", 500, "requests", {"blocks": 20}),
    "Peers, with a request each": ("peers", 3, "roles", {}),
    "Blocks in the pool": ("pool", 200_000, "roles", {"requests": 10}),
}


async def cost(blocks=1000, requests=1, peers=1, pool=200_000) -> dict[str, float]:
    """Milliseconds for a round of `requests` from each peer, and MiB of the roles and requests."""
    ids = np.random.default_rng(0).permutation(pool)[:blocks].copy()
    senders = [peer for peer in range(peers) for _ in range(requests)]
    block_bytes = TINY.layers * sum(tensor.row_bytes for tensor in TINY.layer(0).tensors)
    async with pair(TINY, pool, peers) as two:
        connected = two.memory()
        in_flight = [two.begin(ids, peer) for peer in senders]
        for out in in_flight:
            for layer in range(TINY.layers):
                out.layer(layer)
        while any(out.stats.bytes < blocks * block_bytes and not out.error for out in in_flight):
            await asyncio.sleep(0.01)
        memory = {
            "roles": connected - two.memory_before_pools - 2 * pool * block_bytes,
            "requests": two.memory() - connected,
        }
        await asyncio.gather(*(out.finish() for out in in_flight))

        # A mean, since a median would leave the collector's rare passes out of short rounds only.
        start, rounds = time.monotonic(), 0
        while (seconds := time.monotonic() - start) < SECONDS:
            await asyncio.gather(*(two.send(ids, peer=peer) for peer in senders))
            rounds += 1
    return {"ms": seconds / rounds * 1000} | {key: n / 2**20 for key, n in memory.items()}


def run(settings: dict) -> dict[str, float]:
    return asyncio.run(cost(**settings))


def in_new_process(settings: dict) -> dict[str, float]:
    """Or a case would live on the memory that the one before had freed."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(run, settings).result()


if __name__ == "__main__":
    print("| Ten times the | From | ms | Time | MiB | Memory |\n|---|---:|---:|---:|---:|---:|")
    for label, (name, size, whose, others) in CASES.items():
        few, many = (in_new_process(others | {name: size * times}) for times in (1, 10))
        pairs = [(few[key], many[key]) for key in ("ms", whose)]
        cells = (f"{a:,.1f} to {b:,.1f} | {b / a:.1f}x" for a, b in pairs)
        print(f"| {label} | {size:,} | {' | '.join(cells)} |", flush=True)
