"""Latency, request rate and cost, between two processes on one host."""

import argparse
import asyncio
import time

import numpy as np
from pair import BLOCKS, GQA, Pair, Sent, pair

LARGE = np.random.default_rng(0).permutation(BLOCKS)[:256]


def row(what: str, measured: str) -> None:
    print(f"| {what} | {measured} |", flush=True)


async def one_block_each(two: Pair, requests: int) -> list[Sent]:
    return [await two.send([n % BLOCKS]) for n in range(requests)]


async def idle(two: Pair) -> None:
    before = two.cpu_seconds()
    await asyncio.sleep(5)
    row("An idle pair", f"{(two.cpu_seconds() - before) / 5:.1%} of a core")


async def one_at_a_time(two: Pair, style: str) -> None:
    times = two.until_done((await one_block_each(two, 2200))[200:])
    row(f"One block, from `send()` to `done()`, with `{style}`", f"{np.median(times):.2f} ms")


async def rate(two: Pair, at_a_time: int) -> None:
    start = time.monotonic()
    await asyncio.gather(*(one_block_each(two, 6400 // at_a_time) for _ in range(at_a_time)))
    row(f"The same, {at_a_time} at a time", f"{6400 / (time.monotonic() - start):,.0f} a second")


async def beside_large_requests(two: Pair) -> None:
    small = asyncio.create_task(one_block_each(two, 2000))
    while not small.done():
        await two.send(LARGE)
    median, worst = np.percentile(two.until_done(small.result()), [50, 99])
    measured = f"{median:.1f} ms, and {worst:.1f} ms at the 99th percentile"
    row("The same, beside a stream of 512 MiB requests", measured)


async def after_the_last_layer(two: Pair) -> None:
    whole = np.median(two.until_done([await two.send(LARGE) for _ in range(15)]))
    pace = 2 * whole / 1000 / GQA.layers
    paced = [await two.send(LARGE, pace) for _ in range(15)]
    tail = np.median(two.until_done(paced, since="last_layer"))
    measured = f"{tail:.2f} ms, or {tail / whole:.3f} of sending it all at once"
    row("The wait after the last layer of 512 MiB, with layers at half the link's pace", measured)


async def layer_calls(two: Pair, compute_seconds: float, requests: int) -> None:
    """Code that has not run for a while is slow whatever it does, which the counter shows."""

    def microseconds(call, *arguments) -> float:
        busy_until = time.perf_counter() + compute_seconds
        while (start := time.perf_counter()) < busy_until:
            pass
        call(*arguments)
        return (time.perf_counter() - start) * 1e6

    costs, pool = [], two.prefills[0].pool
    for block in range(requests):
        async with two.begin([block]) as out:
            await asyncio.sleep(0.005)  # for the grant, since nothing moves without one
            costs += [microseconds(out.layer, layer) for layer in pool.layers]
    counter = [microseconds(getattr, pool, "free_blocks") for _ in costs]
    apart = f"{compute_seconds * 1000:g} ms apart" if compute_seconds else "back to back"
    measured = f"{np.median(costs):.1f} µs, and {np.median(counter):.1f} µs to read a counter"
    row(f"`out.layer()`, with calls {apart}", measured)


async def main(device: str) -> None:
    print("| What | Median |\n|---|---|")
    async with pair(GQA, BLOCKS, expects=True, device=device) as two:
        await one_at_a_time(two, "expect()")
    async with pair(GQA, BLOCKS, device=device) as two:
        await one_at_a_time(two, "accept()")
        await rate(two, 4)
        await rate(two, 32)
        await beside_large_requests(two)
        await after_the_last_layer(two)
        await layer_calls(two, 0, 50)
        await layer_calls(two, 0.001, 50)
        await layer_calls(two, 0.3, 1)  # the engine has gone to sleep by then
        await idle(two)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="of both pools")
    asyncio.run(main(parser.parse_args().device))
