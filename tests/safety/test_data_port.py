"""The data port over TCP: where it is, whom it admits, and what an admitted peer can write."""

import contextlib
import select
import socket
import struct
import threading

import psutil
import pytest
import torch
from children import DEADLINE, eventually
from ports import free_port, listening_ports

import pdxfer
from pdxfer import blocking
from pdxfer.transport import links, peers
from pdxfer.transport.control.addresses import Address
from pdxfer.transport.data import _ucx, ends
from pdxfer.transport.data.tcp import connector, dialler, greeting, listener
from pdxfer.transport.wire.features import FEATURES
from safety.forwarder import HOST, Forwarder

# K and V go between the pools and the sockets directly, and the scales through the ring.
SPEC = pdxfer.KVSpec("m", layers=4, kv_heads=4, head_dim=2048, dtype="uint8", scales=True)
SRC_IDS, DST_IDS, TOKENS = [5, 1, 6, 3, 8, 0], [2, 7, 0, 4, 9, 6], 90
KEY = "the-key-of-this-fleet"


def tensors(role):
    return [
        one.view(torch.uint8) for at in role.pool.layers for one in role.pool.layer(at).values()
    ]


def new_prefill(listen=None, **options):
    role = pdxfer.Prefill(pdxfer.KVPool(SPEC, 10), listen, **{"transport": "tcp"} | options)
    for tensor in tensors(role):
        tensor.random_(1, 256)
    return role


def new_decode(**options):
    return pdxfer.Decode(pdxfer.KVPool(SPEC, 10), **options)


def send(prefill, to, name="r"):
    out = prefill.send(name, SRC_IDS, TOKENS, to=to)
    for layer in prefill.pool.layers:
        out.layer(layer)
    return out


def transfer(prefill, decode, to=None, source=None, name="r"):
    with decode.expect(name, DST_IDS, TOKENS, source=source) as incoming:
        blocking(send(prefill, None if source else to or decode.address, name).finish())
        blocking(incoming.done())
    for sent, landed in zip(tensors(prefill), tensors(decode), strict=True):
        assert torch.equal(sent[SRC_IDS[:-1]], landed[DST_IDS[:-1]])  # The last is partly used.


def is_untouched(decode):
    return not any(tensor.any() for tensor in tensors(decode))


def port_of(role):
    return Address.parse(role.address).port


def call(port, said=b""):
    caller = socket.create_connection((HOST, port), DEADLINE)
    caller.sendall(said)
    return caller


def is_hung_up_on(caller):
    """Whether the connection ends with nothing said."""
    with caller, contextlib.suppress(ConnectionError):
        return not caller.recv(1)
    return True


@contextlib.contextmanager
def published(**forwarding):
    """A forwarder to a free port, and the `data_ports` that says so."""
    with Forwarder(free_port(), **forwarding) as forwarder:
        yield forwarder, f"{forwarder.port}:{forwarder.target}"


@pytest.mark.parametrize(("transport", "data_ports"), [("auto", 0), ("tcp", 1)])
def test_a_pair_opens_no_port_but_the_listeners_own(transport, data_ports):
    before = listening_ports()
    with new_decode() as decode, new_prefill(transport=transport) as prefill:
        assert listening_ports() - before == {port_of(decode)}
        transfer(prefill, decode)
        others = listening_ports() - before - {port_of(decode)}
        assert len(others) == data_ports
        assert all(is_hung_up_on(call(port, b"GET / HTTP/1.1\r\n")) for port in others)
    assert listening_ports() == before


@pytest.mark.parametrize("listens", ["decode", "prefill"])
def test_both_ports_may_be_published_under_other_numbers(listens):
    with published() as (data, data_ports):
        named = {listens: {"data_ports": data_ports}}
        with (
            new_decode(key=KEY, **named.get("decode", {})) as decode,
            new_prefill(f"{HOST}:0", key=KEY, **named.get("prefill", {})) as prefill,
            Forwarder(port_of(decode if listens == "decode" else prefill)) as control,
        ):
            address = f"{HOST}:{control.port}"
            transfer(prefill, decode, **{"to" if listens == "decode" else "source": address})
            carried = data.said if listens == "decode" else data.heard
            assert len(carried) == greeting.CONNECTIONS
            assert sum(map(len, carried)) >= prefill.stats()["bytes"]["done"]["packed"] > 0


def test_the_listeners_own_address_serves_where_only_the_control_port_is_forwarded(caplog):
    with (
        new_decode(data_ports=f"{free_port()}:{free_port()}") as decode,
        new_prefill() as prefill,
    ):
        transfer(prefill, decode)
    assert "so KV goes straight to" in caplog.text


def test_a_firewall_that_was_opened_for_ucx_has_the_data_port(monkeypatch):
    port = free_port()
    monkeypatch.setenv("UCX_TCP_PORT_RANGE", f"{port}-{port}")
    before = listening_ports()
    with new_decode() as decode, new_prefill() as prefill:
        transfer(prefill, decode)
        assert listening_ports() - before == {port_of(decode), port}


def test_ranks_share_a_range_and_one_too_many_fails_at_its_start():
    port = free_port(followed_by=1)
    both = f"{port}-{port + 1}"
    with new_decode(data_ports=both), new_decode(data_ports=both):
        assert listening_ports() >= {port, port + 1}
        with pytest.raises(pdxfer.AddressUnavailable, match=f"{port} to {port + 1}.*data_ports"):
            new_decode(data_ports=both)


@pytest.mark.parametrize(
    "given", [0, 65536, True, 1.5, "", "9-8", "1-2:3", "1:2:3", "0:5", "5:", "\u0663", [9900]]
)
def test_data_ports_that_cannot_be_are_refused(given):
    with pytest.raises(pdxfer.InvalidArgument, match=r"data_ports is .* must be like 9900"):
        new_decode(data_ports=given)


def test_an_impostor_at_the_data_port_gets_no_byte_and_no_secret(monkeypatch):
    monkeypatch.setattr(dialler, "_PATIENCE_SECONDS", 0)
    heard = []

    def echo():
        with impostor.accept()[0] as caller:
            heard.append(caller.recv(1000))
            caller.sendall(heard[0][-greeting.ANSWER_BYTES :])
            heard.append(caller.recv(1000))

    with (
        socket.create_server((HOST, 0)) as impostor,
        new_decode() as decode,
        new_prefill() as prefill,
    ):
        address, secrets = Address(*impostor.getsockname()), []
        monkeypatch.setattr(
            connector, "_addresses", lambda _, invited: secrets.append(invited.secret) or [address]
        )
        (thread := threading.Thread(target=echo)).start()
        with pytest.raises(pdxfer.TransportError, match=rf"{address} .*not the peer.*data_ports"):
            blocking(prefill.connect(decode.address))
        thread.join()
    assert list(map(len, heard)) == [greeting.GREETING_BYTES, 0]
    assert secrets[0] not in heard[0]


def test_a_data_port_that_accepts_and_says_nothing_is_named(monkeypatch):
    with (
        socket.create_server((HOST, 0)) as mute,
        new_decode() as decode,
        new_prefill(timeout=1) as prefill,
    ):
        monkeypatch.setattr(connector, "_addresses", lambda *_: [Address(*mute.getsockname())])
        with pytest.raises(pdxfer.TransportError, match=r"data port .*does not answer"):
            blocking(prefill.connect(decode.address, DEADLINE))


def test_a_greeting_that_was_overheard_admits_nobody(caplog):
    """Each is replayed as soon as the next begins, and so while the invitation is still open."""
    refused = []

    def replay(number, offset, data):
        if number and not offset:
            overheard = forwarder.said[number - 1][: greeting.GREETING_BYTES]
            refused.append(is_hung_up_on(call(forwarder.target, overheard)))
        return data

    with (
        published(tamper=replay) as (forwarder, data_ports),
        new_decode(data_ports=data_ports) as decode,
        new_prefill() as prefill,
    ):
        transfer(prefill, decode)
    assert refused == [True] * (greeting.CONNECTIONS - 1)
    assert caplog.text.count("its greeting is wrong, or has been used") == 1, "the log is spared"


def test_the_secret_of_a_peer_that_has_gone_admits_nobody(monkeypatch):
    invitations, port = [], free_port()
    monkeypatch.setattr(
        connector.TcpConnector, "on_invitation", lambda _, peer, sent: invitations.append(sent)
    )
    with new_decode(data_ports=port) as decode:
        with new_prefill() as prefill:
            send(prefill, decode.address)
            eventually(lambda: invitations, "the invitation")
            secret = invitations[0].secret
            admitted = call(port, greeting.greeting(secret, 0))
            assert admitted.recv(100) == greeting.answer(secret, 0)
        assert is_hung_up_on(admitted)
        assert is_hung_up_on(call(port, greeting.greeting(secret, 1)))


def test_callers_that_are_silent_or_slow_are_hung_up_on_and_keep_no_peer_out():
    port, process = free_port(), psutil.Process()
    with new_decode(data_ports=port) as decode, new_prefill() as prefill:
        before = process.num_fds()
        callers = [call(port, said) for said in (b"", b"pdx", b"pdxfer\0\1" + bytes(47)) * 60]
        assert process.num_fds() - before - len(callers) <= listener.MOST_CALLERS + 2
        transfer(prefill, decode)
        assert all(map(is_hung_up_on, callers))


def test_a_flood_keeps_no_peer_out():
    port, has_ended = free_port(), threading.Event()

    def flood():
        while not has_ended.is_set():
            callers = [call(port, b"p") for _ in range(4 * listener.MOST_CALLERS)]
            select.select(callers, [], [], DEADLINE)
            for caller in callers:
                caller.close()

    with new_decode(data_ports=port) as decode:
        (thread := threading.Thread(target=flood)).start()
        try:
            for name in "abc":
                with new_prefill() as prefill:
                    transfer(prefill, decode, name=name)
        finally:
            has_ended.set()
            thread.join()


# The first notice with entries follows the greeting, and an empty notice with its length.
FIRST_NOTICE = greeting.GREETING_BYTES + 4 + 24


@pytest.mark.parametrize(
    ("field", "value", "fault"),
    [
        (0, 1 << 30, "impossible size"),
        (20, 99, "names slot"),
        (28, 9999, "names piece"),
        (36, 1, "jumps to row"),
        (40, TOKENS + 1, "leaves the grant|overflows"),
    ],
)
def test_a_frame_outside_its_grant_lands_nowhere(field, value, fault):
    def falsify(number, offset, data):
        at = FIRST_NOTICE + field - offset
        if number == 0 and 0 <= at < len(data):
            return data[:at] + struct.pack("<I", value) + data[at + 4 :]
        return data

    with (
        published(tamper=falsify) as (_, data_ports),
        new_decode(data_ports=data_ports) as decode,
        new_prefill() as prefill,
    ):
        with pytest.raises(pdxfer.ProtocolError, match=fault):
            transfer(prefill, decode)
        assert is_untouched(decode)


def test_a_grant_that_is_revoked_in_mid_frame_takes_no_further_byte():
    may_go_on = threading.Event()

    def stall(number, offset, data):
        if number and offset > 20_000:
            may_go_on.wait(DEADLINE)
        return data

    with (
        published(tamper=stall) as (_, data_ports),
        new_decode(data_ports=data_ports) as decode,
        new_prefill() as prefill,
    ):
        incoming = decode.expect("cut", [1, 3, 5, 8, 0, 2], TOKENS)
        out = send(prefill, decode.address, "cut")
        eventually(lambda: not is_untouched(decode), "a part of a frame is in the pool")
        blocking(incoming.release())
        for tensor in tensors(decode):
            tensor.zero_()
        may_go_on.set()
        with pytest.raises(pdxfer.Aborted):
            blocking(out.finish())
        transfer(prefill, decode)  # It comes after the rest of those frames.
        assert not any(tensor[[1, 3, 5, 8]].any() for tensor in tensors(decode))


@pytest.mark.parametrize("checksums", [False, True])
@pytest.mark.parametrize(("sent_from", "received_from"), [(1, 1), (1, 1 << 40), (1 << 40, 1)])
def test_each_end_may_bypass_its_ring_or_not(monkeypatch, checksums, sent_from, received_from):
    """It has more threads than a machine with few cores would start."""
    monkeypatch.setattr(ends, "_SENT_DIRECTLY_FROM_BYTES", sent_from)
    monkeypatch.setattr(ends, "_RECEIVED_DIRECTLY_FROM_BYTES", received_from)
    monkeypatch.setattr(links, "socket_threads", lambda: _ucx.SocketThreads(4))
    with new_decode() as decode, new_prefill(checksums=checksums) as prefill:
        for name in "abc":
            for tensor in tensors(prefill):
                tensor.random_(1, 256)
            transfer(prefill, decode, name=name)


@pytest.fixture(params=["it runs an older release", "the lane is 'put'"])
def unchecked(request, monkeypatch):
    """The cause of an unchecked port, and the options of a prefill that has it."""
    if "older" in request.param:
        monkeypatch.setattr(peers, "FEATURES", [name for name in FEATURES if name != "sockets"])
        return request.param, {}
    return request.param, {"lane": "put"}


def test_an_unchecked_port_is_logged(caplog, unchecked):
    cause, options = unchecked
    with new_decode() as decode, new_prefill(**options) as prefill:
        transfer(prefill, decode)
    assert f"opens UCX's TCP port, because {cause}" in caplog.text


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_an_unchecked_port_can_be_forbidden(unchecked, transport):
    cause, options = unchecked
    with (
        new_decode(unchecked_ports=False) as decode,
        new_prefill(transport=transport, **options) as prefill,
    ):
        with pytest.raises(pdxfer.Unsupported, match=f"{cause}.*unchecked_ports=False"):
            blocking(prefill.connect(decode.address))


def test_a_role_cannot_both_ask_for_ucx_over_tcp_and_forbid_it():
    with pytest.raises(pdxfer.InvalidArgument, match="unchecked_ports=False forbids"):
        new_decode(lane="put", unchecked_ports=False)
