"""Peers that are killed, and peers that come back."""

import os
import re
import signal
import time

import pytest
from children import eventually

from pdxfer import Aborted, PeerLost
from safety.cluster import LARGE, LARGE_POOL, SMALL
from safety.ranks import LAYERS, PrefillRank

pytestmark = pytest.mark.slow


def test_prefill_is_killed_in_mid_write(cluster):
    doomed, other = cluster.prefill(LARGE_POOL), cluster.prefill()
    decode = cluster.decode(LARGE_POOL, peer_timeout=3600)
    for name, prefill, tokens in (("other", other, SMALL), ("r", doomed, LARGE)):
        decode.expect(name, tokens)
        prefill.offer(name, tokens, decode.address())
    doomed.give("r", LAYERS)
    decode.layer("r", 0)
    doomed.kill()
    with pytest.raises(PeerLost, match=f"prefill at .*pid {doomed.pid}"):
        decode.receive("r")
    other.give("other", LAYERS)
    other.outcome("other")
    decode.receive("other")
    cluster.check_usable(cluster.prefill(), decode)


def test_decode_is_killed_in_mid_write(cluster):
    prefill = cluster.prefill(LARGE_POOL, peer_timeout=3600)
    doomed, other = cluster.decode(LARGE_POOL), cluster.decode()
    address = doomed.address()
    for name, decode, tokens in (("other", other, SMALL), ("r", doomed, LARGE)):
        decode.expect(name, tokens)
        prefill.offer(name, tokens, decode.address())
    prefill.offer("ungranted", SMALL, address)
    prefill.give("r", [0])
    doomed.layer("r", 0)
    prefill.give("r", LAYERS[1:])
    doomed.kill()
    for name in ("r", "ungranted"):
        eventually(lambda: prefill.error(name), "prefill notices")  # noqa: B023
        with pytest.raises(PeerLost, match=re.escape(f"decode at {address}")):
            prefill.outcome(name)
    prefill.give("other", LAYERS)
    prefill.outcome("other")
    other.receive("other")
    other.audit()
    assert prefill.free_blocks() == LARGE_POOL


def test_a_decode_that_restarts_gets_nothing_of_an_old_grant(cluster):
    prefill, old = cluster.prefill(LARGE_POOL), cluster.decode(LARGE_POOL)
    address = old.address()
    old.expect("old", LARGE, request_id="r")
    prefill.offer("old", LARGE, address, request_id="r")
    written = prefill.begin("pause_and_write_late", "old", LAYERS[:2], LAYERS[2:])
    prefill.wait_until_paused()
    old.kill()
    new = cluster.decode(LARGE_POOL, listen=address)
    new.expect("new", LARGE, request_id="r")
    prefill.resume()
    written()
    with pytest.raises(PeerLost):
        prefill.outcome("old")
    assert new.is_untouched()
    prefill.send("new", LARGE, address, request_id="r")
    new.receive("new")
    cluster.check_usable(prefill, new)


class DistractedPrefill(PrefillRank):
    async def pause_and_send(self, to):
        """Sends after ZeroMQ has redialled, and before the control thread has heard of any loss."""
        with self.role._reactor.lock:
            os.kill(os.getpid(), signal.SIGSTOP)
            time.sleep(0.5)
            await self.offer("r", SMALL, to)
            self.give("r", self.pool.layers)
            time.sleep(0.3)


def test_a_request_on_a_stale_connection_fails_as_lost(cluster):
    prefill, old = cluster.start(DistractedPrefill), cluster.decode()
    prefill.connect(address := old.address())
    sent = prefill.begin("pause_and_send", address)
    prefill.wait_until_paused()
    old.kill()
    new = cluster.decode(listen=address)
    prefill.resume()
    sent()
    with pytest.raises(PeerLost, match=re.escape(f"decode at {address}")):
        prefill.outcome("r")
    cluster.check_usable(prefill, new)


def test_a_prefill_that_restarts_serves_the_decode_that_dials_it(cluster):
    old, decode = cluster.prefill(listen="127.0.0.1:0"), cluster.decode()
    address = old.address()
    decode.expect("old", SMALL, address, request_id="r")
    decode.expect("never offered", SMALL, address)
    old.offer("old", SMALL, request_id="r")
    old.give("old", [0])
    decode.layer("old", 0)
    old.kill()
    for name in ("old", "never offered"):
        with pytest.raises(PeerLost, match=re.escape(f"prefill at {address}")):
            decode.receive(name)
    decode.expect("new", SMALL, address, request_id="r")
    cluster.prefill(listen=address).send("new", SMALL, request_id="r")
    decode.receive("new")
    decode.audit()


def test_late_and_repeated_messages_touch_no_other_request(cluster):
    prefill, decode = cluster.prefill(), cluster.decode()
    prefill.record_messages()
    decode.record_messages()

    def begin(name):
        decode.expect(name, SMALL, request_id="r")
        prefill.offer(name, SMALL, decode.address(), request_id="r")
        prefill.give(name, [0])
        decode.layer(name, 0)

    def complete(name):
        prefill.give(name, LAYERS[1:])
        prefill.outcome(name)
        decode.receive(name)

    begin("done")
    complete("done")
    begin("released")
    decode.abort("released", "release")
    begin("aborted")
    prefill.abort("aborted", "abort")
    with pytest.raises(Aborted):
        decode.receive("aborted")

    begin("live")
    assert prefill.repeat_messages() == {"Offer", "Finish", "Abort", "Stopped"}
    assert decode.repeat_messages() == {"Grant", "Done", "Abort"}
    complete("live")
    cluster.check_usable(prefill, decode)


def test_an_id_is_used_again_while_its_first_request_is_in_quarantine(cluster):
    paused, other = cluster.prefill(), cluster.prefill()
    decode = cluster.decode(peer_timeout=3600)
    decode.expect("first", SMALL, request_id="r")
    paused.offer("first", SMALL, decode.address(), request_id="r")
    written = paused.begin("pause_and_write_late", "first", LAYERS[:1], LAYERS[1:])
    paused.wait_until_paused()
    with pytest.raises(TimeoutError):
        decode.done("first", timeout=0)
    decode.expect("second", SMALL, request_id="r")
    other.offer("second", SMALL, decode.address(), request_id="r")
    other.give("second", LAYERS[:2])
    decode.layer("second", 1)
    paused.resume()
    written()
    decode.release_blocks("first")
    other.give("second", LAYERS[2:])
    other.outcome("second")
    decode.receive("second")
    decode.audit()
