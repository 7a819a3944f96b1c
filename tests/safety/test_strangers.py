"""Keys, callers without them, and peers that were let in and then talk nonsense."""

import ipaddress
import resource

import numpy as np
import pytest
import zmq
from children import DEADLINE, eventually

import pdxfer
from pdxfer import Aborted, AuthenticationFailed, InvalidArgument, ProtocolError, Shard
from pdxfer.transport.control.auth import SharedKey, generate_key
from pdxfer.transport.peers import MAX_PEERS
from pdxfer.transport.wire import codec, messages
from safety.cluster import SMALL
from safety.ranks import SPEC, DecodeRank, PrefillRank

pytestmark = pytest.mark.slow

KEY = generate_key()


def hello(shard=None):
    shard = shard or Shard()
    spec, fields = messages.spec_fields(SPEC), messages.shard_fields(shard, shard.layers_of(SPEC))
    return messages.encode(
        messages.Hello(role="prefill", epoch="0", name="a bare socket", spec=spec, shard=fields)
    )


@pytest.fixture
def dial():
    """Makes bare ZeroMQ sockets."""
    context, sockets = zmq.Context(), []
    context.max_sockets = 2 * MAX_PEERS

    def make(address=None, **options):
        socket = context.socket(zmq.DEALER)
        sockets.append(socket)
        socket.rcvtimeo, socket.reconnect_ivl, socket.linger = DEADLINE * 1000, -1, 0
        for name, value in options.items():
            setattr(socket, name, value)
        if address:
            socket.connect(address)
        return socket

    yield make
    context.destroy(linger=0)


def hear(socket):
    while not (frame := socket.recv()):
        pass
    return messages.decode(frame)


def send_until_hung_up_on(dial, address, frame, **options):
    """Returns whether anything came back."""
    socket = dial(**options)
    with socket.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
        socket.connect(address)
        socket.send(frame)
        assert monitor.poll(DEADLINE * 1000), "decode never hung up"
        socket.disable_monitor()
    return bool(socket.poll(100))


def test_everything_listens_on_loopback_by_default(cluster):
    prefill, decode = cluster.prefill(), cluster.decode()
    cluster.check_usable(prefill, decode)
    listening = decode.listening_on() + prefill.listening_on()
    others = {"put": 2, "packed": cluster.is_network, "mapped": 0}[cluster.lane]
    assert len(listening) == 1 + others, "ZeroMQ, and decode's data port or UCX on each side"
    assert all(ipaddress.ip_address(ip).is_loopback for ip in listening)


@pytest.mark.parametrize("role", [pdxfer.Decode, pdxfer.Prefill])
@pytest.mark.parametrize("address", ["0.0.0.0:0", "*:0", "[::]:0"])
def test_listening_beyond_loopback_needs_a_key(role, address):
    with pytest.raises(InvalidArgument, match=r"pdxfer keygen.*insecure=True"):
        role(pdxfer.KVPool(SPEC, 1), address)


def test_only_peers_with_the_key_are_served(cluster, tmp_path):
    (tmp_path / "key").write_text(KEY + "\n")
    decode = cluster.decode(key_file=tmp_path / "key")
    decode.expect("r", SMALL)
    for key in (None, generate_key()):
        stranger = cluster.prefill(key=key)
        with pytest.raises(AuthenticationFailed):
            stranger.send("r", SMALL, decode.address())
        stranger.close_role()
    assert decode.is_untouched()
    cluster.prefill(key=KEY).send("r", SMALL, decode.address())
    decode.receive("r")

    prefill = cluster.spawn(PrefillRank)
    prefill.set_variable("PDXFER_KEY", KEY)
    prefill.start_role(**cluster.options)
    cluster.check_usable(prefill, decode)


def test_a_prefill_with_a_key_tells_nothing_to_a_decode_without_it(plain_cluster):
    prefill = plain_cluster.prefill(listen="127.0.0.1:0", key=KEY)
    for key in (None, generate_key()):
        decode = plain_cluster.decode(key=key)
        with pytest.raises(AuthenticationFailed):
            prefill.connect(decode.address())
        with pytest.raises(AuthenticationFailed):
            decode.connect(prefill.address())
        assert not any("Hello" in line for line in decode.logs())
        decode.close_role()
    prefill.close_role()


def test_a_stranger_hears_nothing_at_all(plain_cluster, dial):
    address, key = plain_cluster.decode(key=KEY).address(), SharedKey(KEY)
    public, secret = zmq.curve_keypair()
    curve = {"curve_serverkey": key.server_public}
    assert not send_until_hung_up_on(dial, address, hello())
    # Even one that has the server's public key, and so passes CURVE's own handshake.
    theirs = {"curve_publickey": public, "curve_secretkey": secret}
    assert not send_until_hung_up_on(dial, address, hello(), **curve, **theirs)

    ours = {"curve_publickey": key.client_public, "curve_secretkey": key.client_secret}
    friend = dial(address, **curve, **ours)
    friend.send(hello())
    assert [type(hear(friend)) for _ in range(2)] == [messages.Hello, messages.Keys]


def nested_lists(length, depth):
    """Each ends with the next, so that none is complete before the last byte."""
    return (b"\xdd" + length.to_bytes(4, "big") + b"\xe0" * (length - 1)) * depth + b"\0"


def test_frames_past_the_limits_are_refused_in_bounded_memory(plain_cluster, dial):
    prefill, decode = plain_cluster.prefill(), plain_cluster.decode()
    address, before = decode.address(), decode.peak_memory()
    assert not send_until_hung_up_on(dial, address, bytes(codec.MAX_MESSAGE_BYTES + 1))
    for frame in (
        b"not msgpack",
        b"\x91" * 100_000,
        b"\xdd\xff\xff\xff\xff",
        b"\xdd\x00\x0f\xff\xff" * 1000,
        nested_lists(1_000_000, 80),
        nested_lists(1024, 1000),
        codec.pack([[None] * 1000] * 2000),
    ):
        socket = dial(address)
        socket.send(frame)
        assert hear(socket).error == "ProtocolError"
    assert decode.peak_memory() - before < 6 * codec.MAX_MESSAGE_BYTES
    plain_cluster.check_usable(prefill, decode)


def deep(levels):
    return {"in": deep(levels - 1)} if levels else 0


def test_metadata_past_the_limits_is_refused_on_each_side(plain_cluster):
    prefill, decode = plain_cluster.prefill(), plain_cluster.decode()
    for metadata in ({"x": bytes(codec.MAX_METADATA_BYTES)}, deep(codec.MAX_DEPTH + 1)):
        prefill.lie("nothing")
        with pytest.raises(InvalidArgument, match=r"the limit is|nested more than"):
            prefill.send("r", SMALL, decode.address(), metadata=metadata)
        prefill.lie("Offer", metadata=codec.pack(metadata))
        with pytest.raises(ProtocolError, match=r"the limit is|nested more than"):
            prefill.send("r", SMALL, decode.address())


def test_one_peer_too_many_is_refused(plain_cluster, dial):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < 4 * MAX_PEERS:
        pytest.skip(f"needs {4 * MAX_PEERS} descriptors, and the hard limit is {hard}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4 * MAX_PEERS), hard))
    decode = plain_cluster.decode(shard=Shard(0, 2))
    resource.prlimit(decode.pid, resource.RLIMIT_NOFILE, (hard, hard))
    address, bystander = decode.address(), hello(Shard(1, 2))
    answers = []
    for _ in range(MAX_PEERS + 1):
        socket = dial(address)
        socket.send(bystander)
        answers.append(hear(socket))
    assert all(isinstance(answer, messages.Hello) for answer in answers[:-1])
    assert answers[-1].error == "Overloaded"


def test_a_million_tokens_in_blocks_of_one(cluster):
    tokens, spec = 1 << 20, pdxfer.KVSpec("safety", 1, 1, 8, block_size=1, dtype="uint8")
    prefill, decode = (cluster.start(kind, tokens, spec=spec) for kind in (PrefillRank, DecodeRank))
    scattered = np.random.default_rng(0).permutation(np.arange(tokens).reshape(-1, 64))
    decode.expect_in("r", scattered.ravel())
    assert prefill.send("r", tokens, decode.address()) == {cluster.lane}
    decode.done("r")


def test_a_grant_outside_the_pool_fails_its_request_alone(cluster):
    prefill, decode = cluster.prefill(), cluster.decode()
    decode.expect("other", SMALL)
    prefill.offer("other", SMALL, decode.address())
    prefill.wait_for_grant("other")
    packed = [np.array(ids, "<i4").tobytes() for ids in ([0, 1, 64], [0, 1, -1], [0, 1])]
    for block_ids in (*({"full": ids} for ids in packed), {"full": b"odd"}, {}):
        decode.lie("Grant", block_ids=block_ids)
        decode.expect("r", SMALL)
        for waiting in (
            prefill.begin("send", "r", SMALL, decode.address()),
            decode.begin("done", "r"),
        ):
            with pytest.raises(ProtocolError, match="A grant is not valid"):
                waiting()
        assert decode.is_untouched()
        decode.release_blocks("r")
    prefill.give("other", range(SPEC.layers))
    prefill.outcome("other")
    decode.receive("other")


PARTS = 4 * SPEC.layers
FALSE_KEYS = {
    "more blocks than memory": {"blocks": {"full": 65}},
    "too few views": {"views": bytes(40)},
    "a view at address 0": {"views": bytes(40 * PARTS)},
    "a region that is not there": {"views": np.full(5 * PARTS, 7, "<i8").tobytes()},
    "more slots than ring": {"ring_slots": 32, "slot_bytes": 4 << 20},
    "a damaged UCX address": {"worker": bytes(range(100))},
}


def test_false_keys_never_reach_native_code(cluster):
    prefill, decode = cluster.prefill(), cluster.decode()
    for fields in FALSE_KEYS.values():
        decode.lie("Keys", **fields)
        with pytest.raises(ProtocolError):
            prefill.connect(decode.address())
    decode.lie("nothing")
    cluster.check_usable(prefill, decode)


def test_a_peers_text_stays_text(plain_cluster):
    hostile = "x\nERROR forged line\r\x1b[2J\x00\u202e%s%n{0}"
    prefill, decode = plain_cluster.prefill(), plain_cluster.decode()
    prefill.lie("Hello", name=hostile, epoch=hostile)
    prefill.connect(decode.address())
    prefill.lie("Abort", error=hostile, reason=hostile * 1000)
    decode.expect("r", SMALL, request_id=hostile)
    prefill.offer("r", SMALL, decode.address(), request_id=hostile)
    prefill.abort("r", "abort")
    with pytest.raises(Aborted) as raised:
        decode.receive("r")
    prefill.lie("Goodbye", reason=hostile)
    prefill.close_role()
    eventually(lambda: any("hung up" in line for line in decode.logs()), "the goodbye")
    lines = [line for line in decode.logs() if "forged line" in line]
    assert len(lines) == 4, "the hello, the path, the failure and the goodbye"
    assert all(text.isprintable() and len(text) < 3000 for text in (*lines, str(raised.value)))
