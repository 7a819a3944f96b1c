"""A full pool, a full queue, and requests that are too large."""

import asyncio
import time

import pytest
from children import eventually

from pdxfer import Aborted, OutOfBlocks, Overloaded, Rejected, Timeout
from safety.cluster import LARGE, LARGE_POOL, SMALL
from safety.ranks import LAYERS, SPEC, DecodeRank, PrefillRank

BLOCKS = SPEC.blocks_for(SMALL)


class AllocatingDecode(DecodeRank):
    """Learns of requests from their offers, and lets them wait in line for the pool."""

    def __init__(self, **arguments):
        super().__init__(**arguments)
        self._grants, self._order = {}, []

    async def line_up(self, timeout=None):
        offer = await self.role.offer()

        async def grant():
            self._incoming[offer.request_id] = await offer.grant(timeout=timeout)
            self._order.append(offer.request_id)

        self._grants[offer.request_id] = asyncio.create_task(grant())

    async def granted(self, name):
        await self._grants[name]
        return self._order

    def cancel_grant(self, name):
        self._grants[name].cancel()

    async def reject(self, why):
        (await self.role.offer()).reject(why)

    async def let_go(self, name):
        await self._incoming.pop(name).release()

    async def cpu_seconds_in(self, seconds):
        before = time.process_time()
        await asyncio.sleep(seconds)
        return time.process_time() - before


def offer(prefill, decode, name, tokens=SMALL, **arguments):
    prefill.offer(name, tokens, decode.address(), **arguments)
    prefill.leave(name, LAYERS)


def test_offers_wait_in_order_and_nothing_spins(cluster):
    prefill, decode = cluster.prefill(), cluster.start(AllocatingDecode, BLOCKS + 1)
    # "small" would fit at once, and must not pass those before it.
    requests = {"first": SMALL, "second": SMALL, "cancelled": SMALL, "third": SMALL, "small": 16}
    for name, tokens in requests.items():
        offer(prefill, decode, name, tokens)
        decode.line_up()
    decode.granted("first")
    decode.done("first")
    assert decode.cpu_seconds_in(0.5) < 0.05
    assert decode.granted("first") == ["first"]

    decode.cancel_grant("cancelled")
    with pytest.raises(Aborted, match="CancelledError"):
        prefill.outcome("cancelled")
    del requests["cancelled"]
    for name in requests:
        order = decode.granted(name)
        decode.done(name)
        decode.let_go(name)
        prefill.outcome(name)
    assert order == list(requests)
    assert decode.free_blocks() == BLOCKS + 1


def test_a_long_deadline_does_not_delay_a_short_one(cluster):
    prefill, decode = cluster.prefill(), cluster.start(AllocatingDecode, BLOCKS)
    for name, timeout in (("holder", None), ("long", 3600), ("short", 0.1)):
        offer(prefill, decode, name)
        decode.line_up(timeout)
    for waiting in (decode.begin("granted", "short"), prefill.begin("outcome", "short")):
        with pytest.raises(OutOfBlocks, match=r"0 of 3 are free after 0\.1 s in line"):
            waiting()
    decode.let_go("holder")
    decode.granted("long")
    decode.done("long")


def test_what_cannot_wait_is_refused_at_once(cluster):
    prefill = cluster.prefill(timeout=3600)
    decode = cluster.start(AllocatingDecode, BLOCKS, max_pending=2, timeout=3600)
    offer(prefill, decode, "huge", 2 * SMALL)
    decode.line_up()
    with pytest.raises(OutOfBlocks, match=f"larger than the whole pool.* of {BLOCKS} are"):
        prefill.outcome("huge")

    for name in ("rejected", "served", "one too many"):
        offer(prefill, decode, name)
    with pytest.raises(Overloaded, match="limit of 2 offers"):
        prefill.outcome("one too many")
    decode.reject("not today")
    with pytest.raises(Rejected, match="not today"):
        prefill.outcome("rejected")
    decode.line_up()
    assert prefill.outcome("served") == {cluster.lane}


def test_an_offer_that_nobody_takes_has_a_deadline(plain_cluster):
    prefill, decode = plain_cluster.prefill(timeout=3600), plain_cluster.decode(timeout=0.5)
    offer(prefill, decode, "r")
    with pytest.raises(Timeout, match="granted no blocks"):
        prefill.outcome("r")


def test_waiting_results_take_bounded_memory(plain_cluster):
    prefill, decode = plain_cluster.prefill(300), plain_cluster.decode()
    address, result = decode.address(), {"logits": bytes(1_000_000)}
    for number in range(300):
        prefill.offer(str(number), 1, address)
        prefill.set_result(str(number), result)
        prefill.leave(str(number), LAYERS)
    eventually(lambda: prefill.error("299"), "the last is refused")
    assert prefill.error("250") is None
    with pytest.raises(Overloaded, match="bytes of metadata and results"):
        prefill.outcome("299")


class RacingPrefill(PrefillRank):
    async def race(self, first, second):
        """Gives all of `first`, then all of `second`. Returns when the engine had sent each."""
        outs = [self._sending[name].out for name in (first, second)]
        for name in (first, second):
            self.leave(name, LAYERS)
        for name in (first, second):
            await self.outcome(name)
        return [max(out._request.legs[0].send.ended) for out in outs]


def test_a_huge_request_does_not_hold_up_a_small_one(cluster):
    prefill, decode = cluster.start(RacingPrefill, 2 * LARGE_POOL), cluster.decode(2 * LARGE_POOL)
    for _ in range(5):  # on a loaded machine, the huge one may be over before the small one begins
        for name, tokens in (("huge", 2 * LARGE), ("small", SMALL)):
            decode.expect(name, tokens)
            prefill.offer(name, tokens, decode.address())
        prefill.wait_for_grant("small")
        huge_sent, small_sent = prefill.race("huge", "small")
        decode.receive("huge")
        decode.receive("small")
        decode.audit()
        if small_sent < huge_sent:
            return
    pytest.fail("the small request always waited for all of the huge one")
