"""SIGSTOP and SIGCONT, and a peer that is only busy."""

import contextlib

import pytest
from children import eventually

from pdxfer import Aborted, BlocksInUse, PdxferError, PeerLost, Quarantined, Timeout
from safety.cluster import LARGE, LARGE_POOL, SHORT_PEER_TIMEOUT, SMALL
from safety.ranks import LAYERS

pytestmark = pytest.mark.slow


def pause_in_mid_write(cluster, **decode_options):
    prefill, decode = cluster.prefill(LARGE_POOL), cluster.decode(LARGE_POOL, **decode_options)
    ids = decode.expect("r", LARGE)
    prefill.offer("r", LARGE, decode.address())
    written = prefill.begin("pause_and_write_late", "r", LAYERS[:2], LAYERS[2:])
    prefill.wait_until_paused()
    return prefill, decode, ids, written


def check_quarantined(decode, ids):
    with pytest.raises(Quarantined, match="prefill at"):
        decode.release_blocks("r", timeout=0.2)
    assert decode.quarantined() == len(ids)
    assert not decode.is_released("r")


@pytest.mark.parametrize("end", ["resumes", "dies"])
def test_a_paused_writer(cluster, end):
    prefill, decode, ids, written = pause_in_mid_write(cluster, peer_timeout=3600)
    if cluster.one_sided:
        check_quarantined(decode, ids)
        with pytest.raises(BlocksInUse):
            decode.expect_in("another", ids[-1:])
    else:
        decode.release_blocks("r")  # decode does the writing, so it need not wait

    other = cluster.prefill()
    decode.expect("other", SMALL)
    other.send("other", SMALL, decode.address())
    decode.receive("other")

    if end == "resumes":
        prefill.resume()
        written()
        eventually(lambda: prefill.error("r"), "prefill hears of it")
        with pytest.raises(Aborted, match="Decode released it"):
            prefill.outcome("r")
    else:
        prefill.kill()
    if cluster.one_sided:
        eventually(lambda: decode.is_released("r"), "the quarantine ends by itself")
        if end == "resumes" and cluster.lane == "mapped":
            assert decode.has_bytes_of("r", LAYERS[-1]), "the test made no late write"
        decode.release_blocks("r")
    cluster.check_usable(prefill if end == "resumes" else other, decode)


@pytest.mark.parametrize("cause", ["silence", "decode closes"])
def test_a_paused_writer_that_is_dropped(cluster, cause):
    """Over a network that cuts it off. On one host nothing can, so the quarantine goes on."""
    silence = cause == "silence"
    prefill, decode, ids, written = pause_in_mid_write(
        cluster, peer_timeout=SHORT_PEER_TIMEOUT if silence else 3600
    )
    if not silence:
        decode.close_role()
    with pytest.raises(PeerLost if silence else Aborted):
        decode.done("r")
    can_still_write = cluster.one_sided and not cluster.is_network
    if can_still_write:
        check_quarantined(decode, ids)
    else:
        decode.release_blocks("r")

    prefill.resume()
    written()
    with pytest.raises(PdxferError):
        prefill.outcome("r")
    if can_still_write:
        decode.release_blocks("r")
    if not silence:
        decode.start_role(**cluster.options)
    eventually(lambda: not prefill.is_connected(decode.address()), "prefill notices")
    cluster.check_usable(prefill, decode)


def test_a_paused_decode_holds_up_only_its_own_requests(cluster):
    prefill = cluster.prefill(LARGE_POOL, peer_timeout=3600)
    decode, other = cluster.decode(LARGE_POOL), cluster.decode()
    decode.expect("r", LARGE)
    prefill.offer("r", LARGE, decode.address(), timeout=0.5)
    prefill.give("r", [0])
    decode.layer("r", 0)
    decode.pause()
    prefill.give("r", LAYERS[1:])
    cluster.check_usable(prefill, other)
    with pytest.raises(Timeout, match="has not had it all"):
        prefill.outcome("r")
    assert prefill.free_blocks() == LARGE_POOL

    decode.resume()
    with contextlib.suppress(Timeout, PeerLost):
        decode.receive("r")  # all of it may have been there already, and then it must be right
    cluster.check_usable(prefill, decode)


def test_peers_that_hold_their_gil_are_not_taken_for_dead(cluster):
    prefill = cluster.prefill(peer_timeout=SHORT_PEER_TIMEOUT)
    decode = cluster.decode(peer_timeout=SHORT_PEER_TIMEOUT)
    decode.expect("r", SMALL)
    prefill.offer("r", SMALL, decode.address())
    prefill.give("r", [0])
    decode.layer("r", 0)
    # libzmq's thread judges each of them, so both can be tried at once.
    for held in [rank.begin("hold_the_gil", SHORT_PEER_TIMEOUT + 1) for rank in (prefill, decode)]:
        held()
    prefill.give("r", LAYERS[1:])
    prefill.outcome("r")
    decode.receive("r")
    decode.audit()
