"""How roles connect, fall back, and leave."""

import asyncio
import ctypes
import errno
import gc
import logging
import os
import signal
import socket
import struct
import subprocess
import sys
import textwrap
import threading
import weakref
from pathlib import Path

import psutil
import pytest
import reference
from children import child

import pdxfer
from pdxfer import Decode, KVPool, KVSpec, Prefill
from pdxfer.transport import peer
from pdxfer.transport.wire import messages
from pdxfer.transport.wire.codec import pack

SPEC = KVSpec("test", layers=2, kv_heads=8, head_dim=128)


async def round_trip(prefill, decode, address=None, ids=(2, 0), name="r"):
    tokens = 16 * len(ids)
    reference.paint(decode.pool)
    async with decode.expect(name, ids, tokens) as incoming:
        out = await reference.send(prefill, name, ids, tokens, address or decode.address)
        await incoming.done()
    reference.assert_holds(decode.pool, (ids, tokens))
    return out.stats


async def test_the_handshake_happens_once_a_peer(monkeypatch):
    said = []
    monkeypatch.setattr(
        peer, "encode", lambda m: said.append(type(m).__name__) or messages.encode(m)
    )
    async with Prefill(KVPool(SPEC, 4)) as prefill, Decode(KVPool(SPEC, 4)) as decode:
        assert not prefill.is_connected(decode.address)
        await prefill.connect(decode.address)
        assert prefill.is_connected(decode.address)
        assert said == ["Hello", "Hello", "Keys", "Ready"]
        for _ in range(3):
            await round_trip(prefill, decode)
        assert sorted(said[4:]) == sorted(["Offer", "Grant", "Finish", "Done"] * 3)


async def test_a_later_release_may_add_fields_and_messages(monkeypatch):
    def send_as_a_later_release(self, message):
        fields = {"type": type(message).__name__, **message.model_dump(), "novelty": [1]}
        for nested in ("spec", "shard", "ring"):
            fields.get(nested, {})["novelty"] = "yes"
        self.connection.send(pack(fields))
        self.connection.send(pack({"type": "Novelty"}))

    monkeypatch.setattr(peer.Peer, "send", send_as_a_later_release)
    async with Prefill(KVPool(SPEC, 4)) as prefill, Decode(KVPool(SPEC, 4)) as decode:
        await round_trip(prefill, decode)


@pytest.mark.parametrize("host", ["127.0.0.1", "tcp://localhost", " TCP://LocalHost", "[::1]"])
async def test_addresses_as_people_write_them(host):
    if "::" in host:
        try:
            socket.create_server(("::1", 0), family=socket.AF_INET6).close()
        except OSError:
            pytest.skip("this machine has no IPv6 loopback")
    async with (
        Prefill(KVPool(SPEC, 4), transport="tcp") as prefill,
        Decode(KVPool(SPEC, 4), f"{host}:0") as decode,
    ):
        await round_trip(prefill, decode, f"{host}:{decode.address.rpartition(':')[2]}")


def tcp_bytes_received():
    total = 0
    for connection in psutil.Process().net_connections("tcp"):
        with socket.socket(fileno=os.dup(connection.fd)) as held:
            info = held.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136)
        total += struct.unpack_from("Q", info, 128)[0]  # tcpi_bytes_received
    return total


@pytest.mark.parametrize(
    ("transport", "wrap", "ids", "chosen"),
    [
        ("auto", False, range(0, 128, 2), "mapped"),
        ("auto", True, range(0, 128, 2), "packed"),
        ("tcp", False, range(0, 128, 2), "packed"),
        ("tcp", False, range(64), "packed"),
    ],
)
async def test_the_lane_follows_the_link_the_memory_and_the_runs(transport, wrap, ids, chosen):
    pool = KVPool(SPEC, 128)
    pool = KVPool.wrap(SPEC, [pool.layer(0), pool.layer(1)]) if wrap else pool
    async with Prefill(KVPool(SPEC, 128)) as prefill, Decode(pool, transport=transport) as decode:
        before = tcp_bytes_received()
        stats = await round_trip(prefill, decode, ids=ids)
        assert list(stats.lanes) == [chosen]
        assert (tcp_bytes_received() - before >= stats.bytes) == (transport == "tcp")


async def test_drain_waits_for_requests_in_flight():
    async with Prefill(KVPool(SPEC, 4)) as prefill, Decode(KVPool(SPEC, 4)) as decode:
        incoming = decode.expect("r", [0], 16)
        with pytest.raises(pdxfer.Timeout, match="1 requests are still in flight"):
            await decode.drain(timeout=0.05)
        sending = asyncio.create_task(reference.send(prefill, "r", [0], 16, decode.address))
        await decode.drain()
        assert incoming.finished and not incoming.error
        await prefill.drain()
        await sending


async def test_closed_roles_let_their_pools_go_without_the_collector(lane):
    async def use_two_pools():
        async with Prefill(KVPool(SPEC, 4), **lane) as prefill, Decode(KVPool(SPEC, 4)) as decode:
            await round_trip(prefill, decode)
            prefill.send("left open", [0], 16, decode.address)
            return weakref.ref(prefill.pool), weakref.ref(decode.pool)

    gc.disable()
    try:
        assert [pool() for pool in await use_two_pools()] == [None, None]
    finally:
        gc.enable()


async def test_a_refusal_is_logged_once_on_each_side(caplog):
    other = KVSpec("other", layers=2, kv_heads=8, head_dim=128)
    async with Prefill(KVPool(other, 4)) as prefill, Decode(KVPool(SPEC, 4)) as decode:
        with pytest.raises(pdxfer.SpecMismatch):
            await prefill.connect(decode.address)
        async with Prefill(KVPool(SPEC, 4)) as later:  # by now decode has read the goodbye
            await later.connect(decode.address)
    assert len([record for record in caplog.records if record.levelname == "WARNING"]) == 2


SYSCALLS = {"x86_64": {"memfd": [319], "cma": [310, 311], "sysv": [29]}}


def forbid(numbers):
    """Makes system calls fail in this thread and those it starts, as a container's profile does."""
    rules = [(0x20, 0, 0, 0)]  # load the call's number
    for number in numbers:
        rules += [(0x15, 0, 1, number), (0x06, 0, 0, 0x50000 | errno.EPERM)]
    rules.append((0x06, 0, 0, 0x7FFF0000))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    program, libc = struct.pack("HP", len(rules), ctypes.addressof(code)), ctypes.CDLL(None)
    assert libc.prctl(38, 1, 0, 0, 0) == libc.prctl(22, 2, program, 0, 0) == 0


async def confined(pipe, role, forbidden, options):
    forbid([number for name in forbidden for number in SYSCALLS[os.uname().machine][name]])
    logged, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: logged.append(record.getMessage())
    logging.getLogger("pdxfer").addHandler(handler)
    pool = reference.paint(KVPool(SPEC, 4))
    async with role(pool, **options) as running:
        if role is Decode:
            pipe.say(running.address)
            await running.expect("r", [2, 0], 32).done()
            reference.assert_holds(pool, ([2, 0], 32))
            return " ".join(logged)
        out = await reference.send(running, "r", [1, 3], 32, await pipe.hear())
        return list(out.stats.lanes), " ".join(logged)


@pytest.mark.skipif(os.uname().machine not in SYSCALLS, reason="system call numbers are for x86-64")
@pytest.mark.parametrize(
    ("forbidden", "options", "chosen", "why"),
    [
        (["cma"], {}, "mapped", ""),
        (["cma"], {"lane": "put"}, "put", "No cross-process copy"),
        (["memfd"], {}, "packed", "No shared memory"),
        (["memfd", "cma", "sysv"], {}, "packed", "No shared memory"),
        (["memfd", "cma", "sysv"], {"lane": "put"}, "put", "No shared memory for UCX"),
    ],
)
async def test_a_container_falls_back_and_logs_why(forbidden, options, chosen, why):
    with (
        child(confined, Decode, forbidden, options) as decode,
        child(confined, Prefill, forbidden, options) as prefill,
    ):
        prefill.say(await decode.hear())
        lanes, logged = await prefill.hear()
        await decode.hear()
    assert lanes == [chosen]
    assert why in logged if why else not logged


def holdings():
    gc.collect()
    shared = [line for line in Path("/proc/self/maps").read_text().splitlines() if " rw-s " in line]
    return psutil.Process().num_threads(), psutil.Process().num_fds(), len(shared)


async def count_holdings(pipe, options):
    counts = []
    for _ in range(2):  # the first round starts what libraries keep for good
        async with (
            Prefill(KVPool(SPEC, 64), **options) as prefill,
            Decode(KVPool(SPEC, 64)) as decode,
        ):
            await round_trip(prefill, decode, ids=range(64))
        del prefill, decode
        await asyncio.sleep(0.05)
        names = [path.read_text().strip() for path in Path("/proc/self/task").glob("*/comm")]
        counts.append((*holdings(), [name for name in names if name.startswith(("pdxfer", "ZMQ"))]))
    return counts


async def test_closing_leaves_no_thread_descriptor_or_shared_memory(lane):
    with child(count_holdings, lane) as process:
        first, second = await process.hear()
    assert first == second
    assert second[2:] == (0, [])


@pytest.mark.parametrize("ending", ["ctrl-c", "never closed"])
def test_a_process_leaves_nothing_behind(ending):
    program = """
        import asyncio, signal, sys, pdxfer
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        async def main():
            spec = pdxfer.KVSpec("test", 2, 2, 16)
            decode = pdxfer.Decode(pdxfer.KVPool(spec, 4))
            prefill = pdxfer.Prefill(pdxfer.KVPool(spec, 4))
            incoming = decode.expect("r", [0], 16)
            out = prefill.send("r", [0], 16, to=decode.address)
            out.layer(0)
            await incoming.layer(0)
            if sys.argv[1] == "ctrl-c":
                async with decode, prefill, out:
                    print(flush=True)
                    await asyncio.Event().wait()
        try:
            asyncio.run(main())
        except KeyboardInterrupt:
            pass
    """
    command = [sys.executable, "-c", textwrap.dedent(program), ending]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        if ending == "ctrl-c":
            process.stdout.readline()
            process.send_signal(signal.SIGINT)
        assert (process.communicate(timeout=120)[0], process.returncode) == (b"", 0)
    segments = [line.split() for line in Path("/proc/sysvipc/shm").read_text().splitlines()]
    assert not [segment for segment in segments if segment[4] == str(process.pid)]
    assert not list(Path("/dev/shm").glob("*pdxfer*"))


def test_a_prefill_that_reads_late_still_hears_what_decode_said_before_it_closed(monkeypatch):
    monkeypatch.setattr("pdxfer.transport.control.listener._FAREWELL_SECONDS", 30)
    with Prefill(KVPool(SPEC, 4)) as prefill, Decode(KVPool(SPEC, 4)) as decode:
        incoming, out = decode.expect("r", [0], 16), prefill.send("r", [0], 16, decode.address)
        out.layer(0)
        pdxfer.blocking(incoming.layer(0))
        with prefill._reactor.lock:  # Nothing is read meanwhile, as when a thread has the GIL.
            out.layer(1)
            out.start_finish()
            pdxfer.blocking(incoming.done())
            closing = threading.Thread(target=lambda: pdxfer.blocking(decode.close()))
            closing.start()
            closing.join(0.3)
        closing.join()
        pdxfer.blocking(out.finish())
        assert out.error is None
