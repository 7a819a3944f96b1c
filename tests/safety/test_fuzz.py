"""Damaged messages, notices and greetings. `make fuzz` runs far more of them, from a new seed."""

import contextlib
import os
import random
import re
import select
import socket
import subprocess
from collections import Counter

import msgpack
import pytest
from children import DEADLINE

from pdxfer import KVSpec, LayerSpec, PdxferError, ProtocolError, Shard, TensorSpec
from pdxfer.transport.control.reactor import Reactor
from pdxfer.transport.data.tcp import greeting
from pdxfer.transport.data.tcp.listener import DataListener
from pdxfer.transport.data.tcp.ports import DataPorts
from pdxfer.transport.wire import messages
from pdxfer.transport.wire.codec import pack, unpack_mapping
from pdxfer.transport.wire.compatibility import check_compatible
from pdxfer.transport.wire.routes import Rank, Route
from safety.native import build

SEED = int(os.getenv("PDXFER_FUZZ_SEED", 0))
ROUNDS = int(os.getenv("PDXFER_FUZZ_ROUNDS", 5000))
pytestmark = [pytest.mark.slow, pytest.mark.timeout(300 + ROUNDS / 20)]

SPEC = KVSpec(
    *("m", 3, 4, 8),
    scales=True,
    side_tensors=[TensorSpec("indexer", 4, "uint8")],
    layer_specs={1: LayerSpec([TensorSpec("latent", 4, "float16")], window=8)},
    tensor_scales={0: {"k": 0.5}},
)
OWN = Rank("decode", SPEC, Shard(), range(3))
ODD_VALUES = [
    *(None, True, 0, 1, -1, 3, 255, 1 << 31, 1 << 62, (1 << 64) - 1, -(1 << 63), 0.5, float("nan")),
    *(float("inf"), "", "x" * 2000, "a\nb\x1b", "opaque:\n", "3", b"", b"\xff" * 9, [], {}, [[]]),
    *([0, 1 << 40], [2, 1], {1: 2}, {"": {}}, msgpack.Timestamp(1), msgpack.ExtType(5, b"")),
]


def valid_messages():
    blob, mapping = messages.seal(b"opaque"), pack({"a": [1, {"b": None}]})
    region = messages.RemoteRegion(address=4096, size=4096, key=blob)
    values = {
        **{"role": "prefill", "epoch": "0", "name": "n", "spec": messages.spec_fields(SPEC)},
        **{"shard": messages.shard_fields(Shard(1, 2), range(3)), "worker": blob, "ring": region},
        **{"memory": messages.SharedGpuMemory(offset=16), "word": b"w" * 16},
        **{"regions": [region], "ring_slots": 8, "slot_bytes": 512, "blocks": {"full": 8}},
        **{"views": bytes(40), "one_sided": True, "error": "Timeout", "reason": "why"},
        **{"request_id": "r", "transfer": 1, "tokens": 9, "metadata": mapping, "result": mapping},
        **{"cached_tokens": 0, "block_ids": {"full": bytes(8)}},
        **{"secret": bytes(32), "port": 1, "own_host": "fd00::1", "own_port": 65535},
    }
    frames = [messages.encode(kind(**values)) for kind in messages._KINDS.values()]
    return frames + frames[:1] * len(frames)  # the hello has the most to get wrong


def with_odd_value(value, chance):
    if isinstance(value, dict | list) and value and chance.random() < 0.93:
        key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if chance.random() < 0.1:
            moved = value.pop(key)
            if isinstance(value, dict):
                value[chance.choice([-1, 7, "other", None, 0.5, b"k"])] = moved
        else:
            value[key] = with_odd_value(value[key], chance)
        return value
    if isinstance(value, bytes) and value and chance.random() < 0.7:
        return with_odd_bytes(value, chance)
    return chance.choice(ODD_VALUES)


def with_odd_bytes(frame, chance):
    at = chance.randrange(len(frame))
    noise = chance.choice([b"", chance.randbytes(1), chance.randbytes(5), b"\xdd\xff", frame[:at]])
    return frame[:at] + noise + frame[at + chance.choice([0, 1, 1, 4, len(frame)]) :]


def read(frame):
    """As far as a role goes with a message before any request is involved."""
    message = messages.decode(frame)
    for name in ("metadata", "result"):
        unpack_mapping(getattr(message, name, pack({})))
    if isinstance(message, messages.Failure):
        assert str(message.as_error("", ProtocolError)).isprintable()
    if isinstance(message, messages.Hello):
        spec, shard = messages.read_spec_and_shard(message)
        rank = Rank("prefill", spec, shard, shard.layers_of(spec))
        check_compatible(OWN, rank, message.name)
        Route(rank, OWN)
        OWN.missing_ranks(frozenset([rank.position]))


def test_a_damaged_message_is_read_or_refused():
    chance, frames, outcomes = random.Random(SEED), valid_messages(), Counter()
    for _ in range(10 * ROUNDS):
        frame = chance.choice(frames)
        if chance.random() < 0.3:
            frame = with_odd_bytes(frame, chance)
        else:
            frame = pack(with_odd_value(msgpack.unpackb(frame, strict_map_key=False), chance))
        try:
            read(frame)
            outcomes["read"] += 1
        except PdxferError as error:
            assert str(error).isprintable(), frame
            outcomes[type(error).__name__] += 1
    print(f"seed {SEED}: {dict(outcomes)}")
    assert min(outcomes[kind] for kind in ("read", "ProtocolError", "SpecMismatch")) > ROUNDS / 1000


def test_a_damaged_notice_is_refused_or_stays_within_its_grant():
    command = [build.notice_fuzzer(), str(SEED), str(ROUNDS)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    print(f"seed {SEED}: {result.stdout}")
    counts = re.findall(r"(\d+) (?:complete|refused)", result.stdout)
    assert len(counts) == 4
    assert min(map(int, counts)) > ROUNDS / 20


def test_a_damaged_greeting_is_never_admitted():
    """The data port is real, and this thread takes the turns of its reactor."""
    chance, reactor = random.Random(SEED), Reactor("test")
    listener = DataListener(reactor, "127.0.0.1", DataPorts(range(1)), DEADLINE)
    invited = listener.invite(on_complete=pytest.fail)

    def answer_to(said):
        with socket.create_connection(("127.0.0.1", listener.port), DEADLINE) as caller:
            cut = chance.randint(0, len(said))
            with contextlib.suppress(OSError):
                for part in (said[:cut], said[cut:]):
                    caller.sendall(part)
                    reactor.poll()
                caller.shutdown(socket.SHUT_WR)
                while not select.select([caller], [], [], 0)[0]:
                    reactor.poll()
                return caller.recv(100)
        return b""

    with contextlib.closing(reactor), contextlib.closing(listener):
        for _ in range(ROUNDS // 5):
            right = greeting.greeting(invited.secret, chance.randrange(greeting.CONNECTIONS))
            if (said := with_odd_bytes(right, chance)) and not said.startswith(right):
                assert answer_to(said) == b"", said
        assert answer_to(greeting.greeting(invited.secret, 3)) == greeting.answer(invited.secret, 3)
        assert list(invited.admitted) == [3]
        listener.withdraw(invited)
