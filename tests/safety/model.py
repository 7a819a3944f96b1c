"""The real protocols of both roles and the real record of blocks, joined in memory.

FAKE: the sockets, the engines and the links. All that happens later in reality waits here in a
queue, until the state machine lets it happen. A write is a note of who made it.
"""

from collections import deque
from types import SimpleNamespace

import numpy as np

from pdxfer import KVPool, KVSpec, PeerLost, Shard
from pdxfer.decode.protocol import DecodeProtocol
from pdxfer.prefill.protocol import PrefillProtocol
from pdxfer.transport.data._ucx import EventKind
from pdxfer.transport.peer import Negotiated, Peer
from pdxfer.transport.stats import Tally
from pdxfer.transport.wire import messages
from pdxfer.transport.wire.routes import Rank, Route

SPEC = KVSpec("model", layers=2, kv_heads=2, head_dim=1, block_size=1)
LAYERS = range(SPEC.layers)
TIMEOUT = 30
TOKENS = 2
QUEUES = (
    *("to decode", "to prefill"),  # messages
    *("prefill's engine", "writes", "notices", "decode's engine"),
    *("prefill's events", "decode's events"),
)


def _rank(role, tp_rank, tp_size):
    return Rank(role, SPEC, Shard(tp_rank, tp_size), LAYERS)


def _keep(link):
    """A modelled link has no memory to free."""


class PrefillNode:
    def __init__(self, tp_rank, tp_size, clock):
        self.rank = _rank("prefill", tp_rank, tp_size)
        self.box = PrefillProtocol(self.rank, Tally("prefill", None), TIMEOUT, clock)
        self.requests = []


class DecodeNode:
    def __init__(self, tp_rank, tp_size, clock):
        self.rank = _rank("decode", tp_rank, tp_size)
        self.pool = KVPool(SPEC, 6, self.rank.shard)
        self.box = DecodeProtocol(self.rank, self.pool, Tally("decode", None), TIMEOUT, 3, clock)
        self.claimed = []
        self.memory = {}
        """The send that last wrote each block, by block, layer and prefill rank."""

    @property
    def requests(self):
        """Those that were granted blocks, until their caller would see them released."""
        return [one for one in self.claimed if one.destination and not one.released]


class Source:
    def __init__(self, request_id):
        self.request_id, self.tokens, self.given, self.is_held = request_id, TOKENS, [], False

    def hold(self):
        self.is_held = True

    def release(self):
        self.is_held = False


class ControlConnection:
    """One direction of a connection."""

    def __init__(self, queue, receive):
        self._queue, self._receive, self.is_open = queue, receive, True

    def send(self, frame):
        if self.is_open:
            self._queue.append(lambda: self._receive(messages.decode(frame)))


class SendEngine:
    def __init__(self, path):
        self._path, self.sends, self.is_closed = path, {}, False

    def start(self, source, grant):
        ids = np.frombuffer(grant.block_ids["full"], "<i4").tolist()[grant.cached_tokens :]
        send = SimpleNamespace(source=source, transfer=grant.transfer, ids=ids, path=self._path)
        send.left, send.in_flight, send.stopping = list(LAYERS if ids else ()), 0, False
        send.written, send.bytes, send.busy_seconds = not ids, [], 0
        self._path.later("prefill's engine", lambda: self.sends.update({grant.transfer: send}))
        return send

    def stop(self, transfer):
        def stop():
            self.sends[transfer].stopping = True
            self.settle(self.sends[transfer])

        self._path.later("prefill's engine", stop)

    def write(self):
        """Starts one write, if any can start."""
        for send in () if self.is_closed else self.sends.values():
            if not send.stopping and send.left and send.left[0] in send.source.given:
                assert send.source.is_held, "prefill reads blocks that it has let go"
                send.in_flight += 1
                layer = send.left.pop(0)
                self._path.later("writes", lambda: self._path.arrive(send, layer))  # noqa: B023
                return True
        return False

    def settle(self, send):
        send.written = not send.left and not send.in_flight
        if send.stopping and not send.in_flight and not self.is_closed:
            self._path.tell_prefill(EventKind.stopped, send.transfer)


class Grant:
    bytes = landed_at = ()

    def __init__(self, target):
        self.missing = set(LAYERS if target.cached_tokens < target.tokens else ())

    @property
    def complete(self):
        return not self.missing

    def watch(self, layer):
        return layer not in self.missing


class ReceiveEngine:
    def __init__(self, path, one_sided, on_this_host):
        self._path, self.one_sided, self.on_this_host = path, one_sided, on_this_host
        self.grants, self.history, self.is_closed = {}, {}, False
        self._on_writer_stop = None

    def when_writer_stops(self, callback):
        self._on_writer_stop = callback
        self._path.later("decode's events", self.look_at_writer)

    def look_at_writer(self):
        if self._on_writer_stop and self._path.sender.is_closed:
            callback, self._on_writer_stop = self._on_writer_stop, None
            callback()

    def start(self, transfer, target):
        self.grants[transfer] = self.history[transfer] = Grant(target)
        return self.grants[transfer]

    def stop(self, transfer):
        def stop():
            del self.grants[transfer]
            self._path.tell_decode(EventKind.stopped, transfer)

        self._path.later("decode's engine", stop)

    def notice(self, send, layer):
        path = self._path
        if send.transfer in self.grants and not self.is_closed:
            if not self.one_sided:
                path.land(send, layer)
            self.grants[send.transfer].missing.remove(layer)
            path.tell_decode(EventKind.landed, send.transfer)


class Path:
    """All that is between two ranks. `up` is prefill's peer, and `down` is decode's."""

    def __init__(self, prefill, decode, one_sided, one_host):
        self.prefill, self.decode, self._one_host = prefill, decode, one_host
        self.queues = {name: deque() for name in QUEUES}
        self.up = Peer(
            ControlConnection(self.queues["to decode"], self._to_decode), "decode", _keep
        )
        self.down = Peer(
            ControlConnection(self.queues["to prefill"], self._to_prefill), "prefill", _keep
        )
        self.sender, self.receiver = SendEngine(self), ReceiveEngine(self, one_sided, one_host)
        self.is_faulty = False
        route = Route(prefill.rank, decode.rank)
        self.up.negotiated = Negotiated(decode.rank, route, "auto", "auto", False, None)
        self.down.negotiated = Negotiated(prefill.rank, route, "auto", "auto", False, None)
        self.up.has_no_data = self.down.has_no_data = not route
        if route:
            self.up.link, self.down.link = self.sender, self.receiver
            self.later("decode's events", self._connect)

    def later(self, queue, action):
        self.queues[queue].append(action)

    def tell_prefill(self, kind, leg=0):
        event = SimpleNamespace(kind=kind, leg=leg)
        self.later("prefill's events", lambda: self.prefill.box.on_event(self.up, event))

    def tell_decode(self, kind, leg=0):
        event = SimpleNamespace(kind=kind, leg=leg)
        self.later("decode's events", lambda: self.decode.box.on_event(self.down, event))

    def advance(self, stalled=()):
        """Lets one thing happen in each queue that is not stalled. Returns whether any did."""
        moved = False
        for name, queue in self.queues.items():
            if queue and name not in stalled:
                queue.popleft()()
                moved = True
        return self.sender.write() or moved

    def arrive(self, send, layer):
        # Closing decode's end stops a write over a network. On one host only the writer's end does.
        is_stopped = (self.sender if self._one_host else self.receiver).is_closed
        if self.receiver.one_sided and not is_stopped:
            self.land(send, layer)
        send.in_flight -= 1
        if not self.sender.is_closed:
            self.sender.settle(send)
            self.later("notices", lambda: self.receiver.notice(send, layer))

    def land(self, send, layer):
        decode = self.decode
        for block in send.ids:
            owners = [
                one for one in decode.requests if block in one.destination.hold.ids.get("full", ())
            ]
            legs = [(leg.peer, leg.number) for owner in owners for leg in owner.senders]
            assert (self.down, send.transfer) in legs, "a write lands in a block that was let go"
            decode.memory[block, layer, self.prefill.rank.shard.tp_rank] = send

    def drop_by_prefill(self):
        def close():
            self.sender.is_closed = True
            self.tell_prefill(EventKind.closed)
            self.later("decode's events", self.receiver.look_at_writer)

        if self._drop(self.up, self.prefill.box):
            self.later("prefill's engine", close)
            self.later("to decode", self.drop_by_decode)

    def drop_by_decode(self):
        def close():
            self.receiver.is_closed = True
            self.tell_decode(EventKind.closed)

        if self._drop(self.down, self.decode.box):
            if self.down.link:
                self.later("decode's engine", close)
            self.later("to prefill", self.drop_by_prefill)

    def _drop(self, peer, box):
        if peer.error:
            return False
        peer.error, peer.connected, peer.connection.is_open = (
            PeerLost(f"{peer} has gone."),
            False,
            False,
        )
        box.on_drop(peer, peer.error)
        return True

    def _connect(self):
        self.down.connected = not self.down.error
        self.decode.box.on_event(self.down, SimpleNamespace(kind=EventKind.connected, leg=0))

    def _to_decode(self, message):
        if not self.down.error:
            self.decode.box.on_message(self.down, message)

    def _to_prefill(self, message):
        if not self.up.error:
            self.prefill.box.on_message(self.up, message)
