"""An abort from either side, at any point and by any means."""

import pytest
from children import eventually
from lanes import LANES

from pdxfer import Aborted, Shard, Timeout
from safety.cluster import LARGE, LARGE_POOL, SMALL, Cluster
from safety.ranks import LAYERS

POINTS = ("before the grant", "between layers", "in mid-write", "after the last layer")
BY_PREFILL = {
    "abort": "the client left",
    "abort elsewhere": "the client left",
    "exception": "ZeroDivisionError: in the forward pass",
    "cancel": "CancelledError",
    "close": "prefill was closed",
}
BY_DECODE = {
    "release": "Decode released it",
    "exception": "ZeroDivisionError: in the scheduler",
    "cancel": "CancelledError",
    "timeout": "lacks all its layers",
    "close": "decode was closed",
}


@pytest.fixture(scope="module", params=LANES)
def pair(request):
    """One pair goes through all the aborts of a lane, as a real one would."""
    with Cluster(request.param) as cluster:
        yield cluster, cluster.prefill(LARGE_POOL), cluster.decode(LARGE_POOL)


def reach(point, name, prefill, decode):
    """Starts a granted request, and returns the layers that are to be in flight."""
    tokens = LARGE if point == "in mid-write" else SMALL
    decode.expect(name, tokens)
    prefill.offer(name, tokens, decode.address())
    landed = {"between layers": LAYERS[:2], "after the last layer": LAYERS}.get(point, ())
    prefill.give(name, landed)
    for layer in landed:
        decode.layer(name, layer)
    return () if landed else LAYERS


@pytest.mark.parametrize("how", BY_PREFILL)
@pytest.mark.parametrize("point", POINTS)
def test_prefill_aborts(pair, point, how):
    cluster, prefill, decode = pair
    name = f"prefill, {point}, {how}"
    if point == "before the grant":
        prefill.connect(decode.address())
        prefill.offer(name, SMALL, decode.address())
        prefill.abort(name, how)
        eventually(lambda: any(name in line for line in decode.logs()), "decode hears of it")
        decode.expect(name, SMALL)
    else:
        prefill.abort(name, how, reach(point, name, prefill, decode))
    with pytest.raises(Aborted, match=BY_PREFILL[how]):
        decode.receive(name)
    if how == "close":
        prefill.start_role(**cluster.options)
    cluster.check_usable(prefill, decode)
    assert prefill.free_blocks() == LARGE_POOL


@pytest.mark.parametrize("how", BY_DECODE)
@pytest.mark.parametrize("point", POINTS)
def test_decode_aborts(pair, point, how):
    cluster, prefill, decode = pair
    name = f"decode, {point}, {how}"
    if point == "before the grant" and how == "close":
        prefill.offer(name, SMALL, decode.address())
        cluster.check_usable(prefill, decode)  # so the offer has arrived
        decode.close_role()
    elif point == "before the grant":
        decode.expect(name, SMALL)
        decode.abort(name, how)
        prefill.offer(name, SMALL, decode.address())
    else:
        layers = reach(point, name, prefill, decode)
        aborted = decode.begin("abort", name, how, after_layer=0)
        prefill.give(name, layers)
        aborted()
    eventually(lambda: prefill.error(name), "prefill hears of it while it still computes")
    with pytest.raises(Timeout if how == "timeout" else Aborted, match=BY_DECODE[how]):
        prefill.outcome(name)
    if how == "close":
        decode.start_role(**cluster.options)
    cluster.check_usable(prefill, decode)
    assert prefill.free_blocks() == LARGE_POOL


def test_prefill_times_out_before_the_grant(pair):
    cluster, prefill, decode = pair
    prefill.connect(decode.address())
    with pytest.raises(Timeout, match="has not granted it"):
        prefill.send("ungranted", SMALL, decode.address(), timeout=0.05)
    cluster.check_usable(prefill, decode)
    decode.expect("ungranted", SMALL)
    with pytest.raises(Timeout, match="has not granted it"):
        decode.receive("ungranted")
    decode.audit()


def test_an_abort_after_completion_changes_nothing(pair):
    cluster, prefill, decode = pair
    decode.expect("complete", SMALL)
    prefill.offer("complete", SMALL, decode.address())
    prefill.leave("complete", LAYERS)
    decode.done("complete")
    prefill.abort("complete", "abort")
    decode.receive("complete")
    cluster.check_usable(prefill, decode)


def two_by_two(cluster, **prefill_options):
    shards = Shard(0, 2), Shard(1, 2)
    prefills = [cluster.prefill(shard=shard, **prefill_options) for shard in shards]
    return prefills, [cluster.decode(shard=shard) for shard in shards]


def test_a_failure_reaches_every_rank(cluster):
    prefills, decodes = two_by_two(cluster)
    to = [decode.address() for decode in decodes]
    for name, failing, how in (("a", prefills[0], "abort"), ("b", decodes[1], "release")):
        for prefill, decode in zip(prefills, decodes, strict=True):
            decode.expect(name, SMALL)
            prefill.offer(name, SMALL, to)
            prefill.give(name, [0])
            decode.layer(name, 0)
        failing.abort(name, how)
        for rank in {*prefills, *decodes} - {failing}:
            if rank in prefills:
                eventually(lambda: rank.error(name), "each prefill hears of it")  # noqa: B023
            with pytest.raises(Aborted, match=(BY_PREFILL | BY_DECODE)[how]):
                rank.outcome(name) if rank in prefills else rank.receive(name)
    for decode in decodes:
        decode.audit()


def test_a_failure_reaches_a_prefill_rank_that_comes_late(cluster):
    early, late = (cluster.prefill(shard=Shard(rank, 2)) for rank in range(2))
    decode = cluster.decode()
    decode.expect("r", SMALL)
    early.offer("r", SMALL, decode.address())
    early.abort("r", "abort", [0])
    with pytest.raises(Aborted, match="the client left"):
        decode.receive("r")
    with pytest.raises(Aborted, match="the client left"):
        late.send("r", SMALL, decode.address())
    decode.audit()


def test_a_failure_reaches_a_decode_rank_that_dials_late(cluster):
    prefill = cluster.prefill(listen="127.0.0.1:0")
    early, late = (cluster.decode(shard=Shard(rank, 2)) for rank in range(2))
    source = prefill.address()
    prefill.offer("by prefill", SMALL)
    prefill.abort("by prefill", "abort")
    for decode in (early, late):
        decode.expect("by prefill", SMALL, source)
        with pytest.raises(Aborted, match="the client left"):
            decode.receive("by prefill")

    early.expect("by decode", SMALL, source)
    early.abort("by decode", "release")
    late.expect("by decode", SMALL, source)
    with pytest.raises(Aborted, match="Decode released it"):
        prefill.send("by decode", SMALL)
    with pytest.raises(Aborted, match="Decode released it"):
        late.receive("by decode")
    early.audit()
    late.audit()
