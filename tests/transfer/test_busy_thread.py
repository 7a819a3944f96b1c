"""Waits beside a thread that is busy in Python. Their speed is in benchmarks/busy.py."""

import asyncio
import threading

import pytest

import pdxfer
from pdxfer.transport.control.gil_watch import GilWatch

SPEC = pdxfer.KVSpec("m", layers=1, kv_heads=1, head_dim=8)


@pytest.fixture
def brief_waits(monkeypatch):
    """Runs a busy thread, and lists whether each brief wait has succeeded."""
    outcomes, wait_briefly, stop = [], GilWatch.wait_briefly, threading.Event()

    async def record(watch, test):
        outcomes.append(await wait_briefly(watch, test))
        return outcomes[-1]

    def compute():
        while not stop.is_set():
            sum(range(200))

    monkeypatch.setattr(GilWatch, "wait_briefly", record)
    (thread := threading.Thread(target=compute)).start()
    yield outcomes
    stop.set()
    thread.join()


async def test_tasks_that_need_each_other_on_one_loop_all_end(brief_waits):
    source, target = pdxfer.KVPool(SPEC, 16), pdxfer.KVPool(SPEC, 16)
    async with pdxfer.Prefill(source) as prefill, pdxfer.Decode(target) as decode:

        async def send(block):
            source.layer(0)["k"][block] = block + 1
            async with prefill.send(str(block), [block], 16, decode.address) as out:
                out.layer(0)

        async def receive():
            async with await decode.accept() as incoming:
                await incoming.done()
                value = int(incoming.request_id) + 1
                assert (target.layer(0)["k"][incoming.block_ids] == value).all()

        for count in (1, 1, 16, 1):
            await asyncio.gather(*map(send, range(count)), *(receive() for _ in range(count)))
        while False not in brief_waits:  # A wait that fails goes on as a usual one.
            with pytest.raises(pdxfer.Timeout):
                await decode.offer(timeout=0.02)
        assert decode.stats()["requests"] == {"done": {"mapped": 19}}
