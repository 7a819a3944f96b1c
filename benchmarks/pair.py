"""A prefill in this process and a decode in another, for the latency and scaling benchmarks.

Times that span the two use CLOCK_MONOTONIC, which they share.
"""

import asyncio
import contextlib
import ctypes
import itertools
import multiprocessing
import time
from typing import NamedTuple

import numpy as np
import psutil

import pdxfer

GQA = pdxfer.KVSpec("bench", layers=32, kv_heads=8, head_dim=128)
BLOCKS = 520  # Two requests of 512 MiB fit, with a few small ones.
# How many one-block requests a decode that knows their ids is ready for.
EXPECTED_AHEAD = 4


class Sent(NamedTuple):
    request_id: str
    began: float
    last_layer: float


class Pair:
    def __init__(self, prefills, address, pipe, processes, memory_before_pools) -> None:
        self.prefills, self.address, self.processes = prefills, address, processes
        self._pipe, self.memory_before_pools = pipe, memory_before_pools
        self._names = itertools.count()

    def begin(self, ids, peer=0) -> pdxfer.Outgoing:
        prefill = self.prefills[peer]
        tokens = len(ids) * prefill.pool.spec.block_size
        return prefill.send(str(next(self._names)), ids, tokens, self.address)

    async def send(self, ids, pace=0.0, peer=0) -> Sent:
        began = time.monotonic()
        async with self.begin(ids, peer) as out:
            for layer in self.prefills[peer].pool.layers:
                if pace:
                    time.sleep(pace)
                out.layer(layer)
            last_layer = time.monotonic()
        return Sent(out.request_id, began, last_layer)

    def until_done(self, sent: list[Sent], since: str = "began") -> np.ndarray:
        """Milliseconds until decode's done() returned."""
        self._pipe.send("times")
        done_at = self._pipe.recv()
        return np.array([done_at[each.request_id] - getattr(each, since) for each in sent]) * 1000

    def cpu_seconds(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self.processes)

    def memory(self) -> int:
        self._pipe.send("trim")
        self._pipe.recv()
        return _memory(self.processes)


@contextlib.asynccontextmanager
async def pair(spec, blocks, peers=1, expects=False, device="cpu"):
    """Decode accepts whatever comes, or else it `expects` requests of one block."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_run_decode, args=(theirs, expects), daemon=True)
    process.start()
    async with contextlib.AsyncExitStack() as stack:
        stack.callback(process.join)
        stack.callback(ours.send, None)
        ours.recv()
        processes = psutil.Process(), psutil.Process(process.pid)
        memory_before = _memory(processes)
        ours.send((spec, blocks, None, device))
        pool, address = pdxfer.KVPool(spec, blocks, None, device), ours.recv()
        prefills = [await stack.enter_async_context(pdxfer.Prefill(pool)) for _ in range(peers)]
        await asyncio.gather(*(prefill.connect(address) for prefill in prefills))
        yield Pair(prefills, address, ours, processes, memory_before)


def _memory(processes) -> int:
    """Shared pages count once."""
    _trim()
    return sum(process.memory_full_info().pss for process in processes)


def _trim() -> None:
    """Or what malloc keeps of freed memory would count, and hide the next allocations."""
    ctypes.CDLL(None).malloc_trim(0)


def _run_decode(pipe, expects) -> None:
    _trim()
    pipe.send("imported")
    asyncio.run(_decode(pipe, pdxfer.KVPool(*pipe.recv()), expects))


async def _decode(pipe, pool, expects) -> None:
    done_at, receiving = {}, set()

    async def receive(incoming):
        async with incoming:
            await incoming.done()
            done_at[incoming.request_id] = time.monotonic()

    async def accept():
        while True:
            task = asyncio.create_task(receive(await decode.accept()))
            receiving.add(task)
            task.add_done_callback(receiving.discard)

    async def expect(block):
        for name in itertools.count(block, EXPECTED_AHEAD):
            await receive(decode.expect(str(name), [block], pool.spec.block_size))

    async with pdxfer.Decode(pool) as decode:
        loops = map(expect, range(EXPECTED_AHEAD)) if expects else [accept()]
        tasks = [asyncio.create_task(loop) for loop in loops]
        pipe.send(decode.address)
        while order := await asyncio.to_thread(pipe.recv):
            if order == "trim":
                pipe.send(_trim())
            else:
                await asyncio.gather(*receiving)
                pipe.send(done_at)
        for task in tasks:
            task.cancel()
