"""The calls for an engine that never waits and has no event loop."""

import threading
import time

import pytest
import reference
from children import eventually

import pdxfer
from pdxfer import Decode, KVPool, KVSpec, Prefill
from pdxfer.decode.protocol import DecodeProtocol
from pdxfer.prefill.protocol import PrefillProtocol

SPEC = KVSpec("test", layers=2, kv_heads=2, head_dim=16)


@pytest.fixture
def pair():
    with (
        Prefill(KVPool(SPEC, 4), "127.0.0.1:0") as prefill,
        Decode(reference.paint(KVPool(SPEC, 4))) as decode,
    ):
        yield prefill, decode
        assert prefill.pool.free_blocks == decode.pool.free_blocks == 4


def give_all(out):
    for layer in range(SPEC.layers):
        out.layer(layer)
    out.start_finish()


def release(incoming):
    incoming.start_release()
    eventually(lambda: incoming.released, "the blocks go back")


def test_a_whole_request(pair):
    prefill, decode = pair
    reference.write(prefill.pool, [3, 1], 32)
    assert decode.poll_offer() is None
    out = prefill.send("r", [3, 1], 32, decode.address, metadata={"user": "a"})
    offer = eventually(decode.poll_offer, "the offer comes")
    assert (offer.tokens, offer.metadata, out.cached_tokens) == (32, {"user": "a"}, None)

    incoming = offer.try_grant(cached_tokens=20)
    eventually(lambda: out.cached_tokens == 20, "prefill learns of the grant")
    out.layer(0)
    eventually(lambda: incoming.has_layer(0), "the first layer lands")
    assert not (incoming.has_layer(1) or incoming.finished or out.finished)

    out.layer(1)
    out.set_result({"token": 7})
    out.start_finish()
    eventually(lambda: incoming.finished and out.finished, "both sides finish")
    assert (incoming.error, out.error, incoming.result) == (None, None, {"token": 7})
    reference.assert_holds(decode.pool, (incoming.block_ids, 32, 0, 20))
    release(incoming)


def test_the_poll_handles_the_messages_itself(pair, monkeypatch):
    prefill, decode = pair
    pdxfer.blocking(prefill.connect(decode.address))
    threads, on_message = set(), PrefillProtocol.on_message

    def record_thread(*arguments):
        threads.add(threading.current_thread())
        on_message(*arguments)

    monkeypatch.setattr(PrefillProtocol, "on_message", record_thread)
    for attempt in range(1000):  # The control thread steps in whenever this one is descheduled.
        incoming = decode.expect(str(attempt), [0], 16)
        out = prefill.send(str(attempt), [0], 16, decode.address)
        give_all(out)
        while not (incoming.finished & out.finished):
            pass
        release(incoming)
        if threading.current_thread() in threads:
            break
    assert threading.current_thread() in threads


def test_decode_asks_first_and_takes_blocks_once_prefill_has_begun(pair):
    prefill, decode = pair
    offer = decode.ask("r", prefill.address)
    assert eventually(prefill.wanted, "prefill hears of it") == ["r"]
    assert not offer.offered
    with pytest.raises(pdxfer.InvalidState, match="has not been offered yet"):
        offer.try_grant([2])

    reference.write(prefill.pool, [0], 9)
    out = prefill.send("r", [0], 9, metadata={"prompt": 1})
    give_all(out)
    eventually(lambda: offer.offered, "the offer comes")
    assert out.asked
    assert (prefill.wanted(), offer.tokens, offer.metadata) == ([], 9, {"prompt": 1})
    incoming = offer.try_grant([2])
    eventually(lambda: incoming.finished and out.finished, "both sides finish")
    reference.assert_holds(decode.pool, ([2], 9))
    release(incoming)


def test_prefill_hears_that_decode_has_stopped_asking(pair):
    prefill, decode = pair
    offer = decode.ask("r", prefill.address)
    eventually(prefill.wanted, "prefill hears of it")
    offer.reject("the client left")
    eventually(lambda: not prefill.wanted(), "the want is withdrawn")
    out = prefill.send("r", [0], 16)
    assert out.finished and not out.asked
    assert "the client left" in str(out.error)


def test_offers_keep_their_place_in_line_for_blocks(pair):
    prefill, decode = pair
    taken = decode.pool.alloc(3)
    large = prefill.send("large", [0, 1], 32, decode.address)
    small = prefill.send("small", [2], 16, decode.address)
    offers = [eventually(decode.poll_offer, "an offer comes") for _ in range(2)]
    assert [offer.try_grant() for offer in offers] == [None, None]

    decode.pool.free(taken)
    granted = [eventually(offer.try_grant, "blocks are granted") for offer in offers]
    assert [incoming.block_ids for incoming in granted] == [[0, 1], [2]]
    for incoming in granted:
        release(incoming)
    eventually(lambda: large.finished and small.finished, "prefill hears of the releases")
    assert isinstance(large.error, pdxfer.Aborted)


def test_an_offer_that_fails_before_its_blocks_are_collected_gives_them_back(pair):
    prefill, decode = pair
    taken = decode.pool.alloc(4)
    out = prefill.send("r", [0, 1], 32, decode.address)
    offer = eventually(decode.poll_offer, "the offer comes")
    assert offer.try_grant(cached_tokens=16) is None
    with pytest.raises(pdxfer.InvalidState, match="cached_tokens=16"):
        offer.try_grant()
    decode.pool.free(taken)
    eventually(lambda: out.cached_tokens == 16, "the pool's blocks are granted")
    out.start_abort()
    eventually(lambda: offer.error and decode.pool.free_blocks == 4, "the blocks go back")
    with pytest.raises(pdxfer.Aborted):
        offer.try_grant(cached_tokens=16)
    assert out.finished


@pytest.mark.parametrize(("preempted", "kind"), [(False, pdxfer.Aborted), (True, pdxfer.Preempted)])
def test_a_batch_goes_on_after_an_abort(pair, preempted, kind):
    prefill, decode = pair
    incoming = decode.expect("r", [0], 16)
    out = prefill.send("r", [0], 16, decode.address)
    eventually(lambda: out.cached_tokens == 0, "the grant comes")
    out.start_abort("no room", preempted=preempted)
    out.extend([1])
    out.set_result({"token": 1})
    give_all(out)
    eventually(lambda: out.finished and incoming.finished, "both sides finish")
    assert type(out.error) is type(incoming.error) is kind
    assert "no room" in str(incoming.error)
    assert not incoming.has_layer(0)
    release(incoming)
    reference.assert_holds(decode.pool)


def test_polled_requests_have_deadlines(pair):
    prefill, decode = pair
    pdxfer.blocking(prefill.connect(decode.address))
    incoming = decode.expect("never sent", [0], 16)
    incoming.fail_after(0.01)
    out = prefill.send("never expected", [0], 16, decode.address, timeout=0.01)
    give_all(out)
    eventually(lambda: incoming.finished and out.finished, "both time out")
    assert isinstance(incoming.error, pdxfer.Timeout)
    assert "has not granted it" in str(out.error)
    release(incoming)


def test_finishing_without_every_layer_aborts(pair):
    prefill, decode = pair
    incoming = decode.expect("r", [0], 16)
    out = prefill.send("r", [0], 16, decode.address)
    with pytest.raises(pdxfer.InvalidLayer, match="never given"):
        out.start_finish()
    eventually(lambda: incoming.finished and out.finished, "both sides finish")
    assert isinstance(incoming.error, pdxfer.Aborted)
    release(incoming)


def test_an_offer_that_another_thread_is_handling_is_not_seen_half_made(monkeypatch):
    admit, has_begun = DecodeProtocol._admit, threading.Event()

    def admit_slowly(*arguments):
        has_begun.set()
        time.sleep(0.2)
        admit(*arguments)

    monkeypatch.setattr(DecodeProtocol, "_admit", admit_slowly)
    spec = pdxfer.KVSpec("m", layers=1, kv_heads=1, head_dim=8)
    with (
        pdxfer.Prefill(pdxfer.KVPool(spec, 1), "127.0.0.1:0") as prefill,
        pdxfer.Decode(pdxfer.KVPool(spec, 1), None) as decode,
    ):
        offer = decode.ask("r", prefill.address)
        prefill.send("r", [0], 5, metadata={"n": 1})
        assert has_begun.wait(60)  # Nobody polls, so the control thread has the offer.
        assert (offer.offered, offer.tokens, offer.metadata) == (True, 5, {"n": 1})
