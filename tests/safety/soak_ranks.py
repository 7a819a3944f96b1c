"""The ranks of the soak test. One that sees anything wrong says so and exits."""

import asyncio
import contextlib
import dataclasses
import logging
import os
import random
import traceback
from collections import Counter, deque

from pdxfer import (
    Aborted,
    Decode,
    LayerSpec,
    PeerLost,
    Prefill,
    Quarantined,
    TableSpec,
    TensorSpec,
    Timeout,
    errors,
)
from safety.contents import CANARY, POISON
from safety.ranks import SPEC, Rank

_STATE = (
    TensorSpec("conv", None, "float32", heads=96, rows=3),
    TensorSpec("recurrent", 32, "float32", heads=4, rows=24),
)
HYBRID = dataclasses.replace(
    SPEC,
    layer_specs={layer: LayerSpec(_STATE, table="state") for layer in (0, 2)},
    table_specs={"state": TableSpec("state")},
)
AT_ONCE = 8
ABORTS = 0.05
"""The share of requests that each side aborts."""
# The last two are what a peer's death looks like during a handshake.
EXPECTED = (Aborted, PeerLost, errors.AuthenticationFailed, errors.TransportError)


@contextlib.contextmanager
def outcome_in(tally, side):
    """Any time-out but one that was asked for is a hang."""
    try:
        yield
        tally[f"{side}: complete"] += 1
    except Exception as error:
        if not isinstance(error, (*EXPECTED, ZeroDivisionError)) and not (
            isinstance(error, Timeout) and "after 0 s" in str(error)
        ):
            traceback.print_exc()
            os._exit(3)
        lost = isinstance(error, EXPECTED[1:])
        tally[f"{side}: {'lost with its peer' if lost else 'aborted'}"] += 1


class BusyRank(Rank):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        logging.getLogger("pdxfer").setLevel(logging.ERROR)  # kept records would pass for a leak


class BusyPrefill(BusyRank):
    kind = Prefill

    async def load(self, requests, addresses, seed):
        tally, numbers, chance = Counter(), iter(range(requests)), random.Random(seed)

        async def client():
            for number in numbers:
                with outcome_in(tally, "prefill"):
                    await self._send(f"{seed} {number}", chance.choice(addresses), chance, tally)

        await asyncio.gather(*(client() for _ in range(AT_ONCE)))
        assert self.pool.free_blocks == self.pool.blocks
        return tally

    async def reach(self, addresses):
        for _ in range(10):
            with contextlib.suppress(*EXPECTED):  # a loss that was still on its way
                return await self.role.connect(addresses)
        raise AssertionError("the decodes cannot be reached")

    async def _send(self, name, to, chance, tally):
        tokens = chance.randint(1, 64)
        ids = self.pool.alloc(self.pool.spec.blocks_for(tokens))
        self.contents.fill(ids, name)
        failing = chance.choice(self.pool.layers) if chance.random() < ABORTS else None
        try:
            # A few ids serve all requests, so each is used again and again, also at the same time.
            request_id = str(chance.randrange(16))
            async with self.role.send(request_id, ids, tokens, to, {"name": name}) as out:
                for layer in self.pool.layers:
                    out.layer(layer)
                    if failing is not None or chance.random() < 0.3:
                        await asyncio.sleep(chance.random() / 200)
                    if layer == failing:
                        raise ZeroDivisionError
            tally.update(f"prefill: complete, {lane}" for lane in out.stats.lanes)
        finally:
            self.contents.paint(ids, POISON)
            self.pool.free(ids)


class BusyDecode(BusyRank):
    """Reuses the block that has been free the longest, and first checks its canaries."""

    kind = Decode

    def __init__(self, **arguments):
        super().__init__(**arguments)
        self._free = deque(self.pool.alloc(self.pool.blocks))
        self._chance, self._tally, self._tasks = random.Random(0), Counter(), set()
        self._chance.shuffle(self._free)

    def start_role(self, listen="127.0.0.1:0", **options):
        super().start_role(listen, **options)
        self._server = asyncio.create_task(self._serve())

    async def close_role(self):
        self._server.cancel()
        await super().close_role()

    def is_idle(self):
        return not self._tasks

    def take_stock(self):
        assert self.contents.is_all(slice(None), CANARY), "a late write"
        self.pool.free(list(self._free))
        assert (self.pool.free_blocks, self.pool.quarantined_blocks) == (self.pool.blocks, 0)
        self.pool.alloc(self.pool.blocks)
        tally, self._tally = self._tally, Counter()
        return tally

    async def _serve(self):
        while True:
            task = asyncio.create_task(self._answer(await self.role.offer()))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _answer(self, offer):
        with outcome_in(self._tally, "decode"):
            ids = [self._free.popleft() for _ in range(self.pool.spec.blocks_for(offer.tokens))]
            assert self.contents.is_all(ids, CANARY), "a late write"
            try:
                await self._receive(await offer.grant(ids), ids)
            finally:
                self._free += ids

    async def _receive(self, incoming, ids):
        name, chance = incoming.metadata["name"], self._chance
        try:
            if chance.random() < ABORTS:
                await asyncio.sleep(chance.random() / 100)
                await incoming.done(0)
            elif chance.random() < 0.2:
                layer = chance.choice(self.pool.layers)
                await incoming.layer(layer)
                assert not self.contents.wrong(ids, name, incoming.tokens, layer), "a wrong byte"
            await incoming.done()
            assert not self.contents.wrong(ids, name, incoming.tokens), "a wrong byte"
        finally:
            try:
                await incoming.release(0.1)
            except Quarantined:
                self._tally["decode: in quarantine for over 0.1 s"] += 1
                await incoming.release()
            assert not (incoming.error and self.contents.count(ids, POISON)), "a late read"
            self.contents.paint(ids, CANARY)
