"""One-block requests between engines that run Python flat out, as real ones do.

Each side is idle and awaits, or is a busy loop that polls, or awaits beside a busy thread. The
cases take turns, so that their ratios hold on a machine whose speed drifts.
"""

import argparse
import asyncio
import contextlib
import itertools
import multiprocessing
import threading
import time
from collections import defaultdict

import numpy as np
from pair import BLOCKS, GQA

import pdxfer

BUSY = {"polls": "The busy loop polls", "thread": "A busy thread never polls"}
# What prefill does, and what decode does.
CASES = [("idle", "idle")] + [
    case for busy in BUSY for case in ((busy, "idle"), ("idle", busy), (busy, busy))
]


def compute() -> None:
    sum(range(200))


@contextlib.contextmanager
def busy_thread(wanted: bool):
    def run() -> None:
        while wanted:
            compute()

    thread = threading.Thread(target=run)
    thread.start()
    try:
        yield
    finally:
        wanted = False
        thread.join()


async def receive(decode: pdxfer.Decode, polls: bool) -> float:
    """Returns when the request was done, on the clock that both processes share."""
    if not polls:
        async with await decode.accept() as incoming:
            await incoming.done()
            return time.monotonic()
    while not (offer := decode.poll_offer()):
        compute()
    incoming = offer.try_grant()
    while not incoming.finished:
        compute()
    done_at = time.monotonic()
    incoming.start_release()
    return done_at


async def send(prefill: pdxfer.Prefill, address: str, number: int, polls: bool) -> float:
    began = time.monotonic()
    out = prefill.send(str(number), [number % BLOCKS], GQA.block_size, address)
    for layer in range(GQA.layers):
        out.layer(layer)
    if polls:
        out.start_finish()
        while not out.finished:
            compute()
    await out.finish()
    return began


def run_decode(pipe) -> None:
    async def serve() -> None:
        async with pdxfer.Decode(pdxfer.KVPool(GQA, BLOCKS)) as decode:
            pipe.send(decode.address)
            while order := pipe.recv():
                mode, requests = order
                with busy_thread(mode == "thread"):
                    pipe.send("ready")
                    done_at = [await receive(decode, mode == "polls") for _ in range(requests)]
                pipe.send(done_at)

    asyncio.run(serve())


async def main(rounds: int, requests: int) -> None:
    context = multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    context.Process(target=run_decode, args=(theirs,), daemon=True).start()
    times, numbers, address = defaultdict(list), itertools.count(), pipe.recv()
    async with pdxfer.Prefill(pdxfer.KVPool(GQA, BLOCKS)) as prefill:
        await prefill.connect(address)
        for _, (here, there) in itertools.product(range(rounds), CASES):
            pipe.send((there, requests))
            pipe.recv()
            with busy_thread(here == "thread"):
                began = [
                    await send(prefill, address, next(numbers), here == "polls")
                    for _ in range(requests)
                ]
            times[here, there] += list(np.subtract(pipe.recv(), began) * 1000)
    pipe.send(None)
    cells = {
        case: "{:.2f}, {:.1f}".format(*np.percentile(taken, [50, 90]))
        for case, taken in times.items()
    }
    print("\n| Median ms, and the 90th percentile | On prefill | On decode | On both |")
    print(f"|---|---:|---:|---:|\n| An idle caller awaits | | | {cells['idle', 'idle']} |")
    for busy, label in BUSY.items():
        print(f"| {label} | {cells[busy, 'idle']} | {cells['idle', busy]} | {cells[busy, busy]} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--requests", type=int, default=100, help="of each case, in a round")
    asyncio.run(main(**vars(parser.parse_args())))
