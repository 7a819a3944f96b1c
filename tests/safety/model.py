"""The real PrefillProtocol, DecodeProtocol and block ledger, joined in memory.

FAKE: the sockets, the engines and the boards' few lines of glue. All that happens later in reality
waits here in a queue, until the state machine lets it happen. A write is a note of who made it.
"""

from collections import deque
from types import SimpleNamespace

import numpy as np

from pdxfer import KVPool, KVSpec, PeerLost, Shard
from pdxfer.decode.protocol import DecodeProtocol
from pdxfer.prefill.protocol import PrefillProtocol
from pdxfer.transport.peer import Negotiated, Peer
from pdxfer.transport.wire import messages
from pdxfer.transport.wire.routes import Rank, Route
from pdxfer.transport.wire.states import Step
from pdxfer.waiting import Signal

SPEC = KVSpec("model", layers=2, kv_heads=2, head_dim=1, block_size=1)
LAYERS = range(SPEC.layers)
TIMEOUT = 30
QUEUES = (
    *("to decode", "to prefill"),  # messages
    *("prefill's engine", "writes", "notices", "decode's engine"),
    *("prefill's events", "decode's events"),
)


def _rank(role, tp_rank, tp_size):
    return Rank(role, SPEC, Shard(tp_rank, tp_size), LAYERS)


class PrefillNode:
    def __init__(self, tp_rank, tp_size, clock):
        self.rank = _rank("prefill", tp_rank, tp_size)
        self.box = PrefillProtocol(self.rank, Signal(None), TIMEOUT, clock)
        self.requests = []


class DecodeNode:
    def __init__(self, tp_rank, tp_size, clock):
        self.rank = _rank("decode", tp_rank, tp_size)
        self.box = DecodeProtocol(self.rank, Signal(None), TIMEOUT, 3, clock)
        self.pool = KVPool(SPEC, 6, self.rank.shard)
        self.requests = []
        """Those that were granted blocks, until their caller has seen them released."""
        self.memory = {}
        """The send that last wrote each block, by block, layer and prefill rank."""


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
        send.written = not ids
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
                assert not send.source.is_reused(), "prefill reads blocks that it has let go"
                send.in_flight += 1
                layer = send.left.pop(0)
                self._path.later("writes", lambda: self._path.arrive(send, layer))  # noqa: B023
                return True
        return False

    def settle(self, send):
        send.written = not send.left and not send.in_flight
        if send.stopping and not send.in_flight and not self.is_closed:
            path = self._path
            path.later("prefill's events", lambda: path.outbox.on_stopped(path.up, send.transfer))


class Grant:
    def __init__(self, target):
        self.missing = set(LAYERS if target.cached_tokens < target.end else ())

    @property
    def complete(self):
        return not self.missing

    def watch(self, layer):
        return layer not in self.missing


class ReceiveEngine:
    def __init__(self, path, one_sided):
        self._path, self.one_sided, self.is_closed = path, one_sided, False
        self.grants, self.history = {}, {}

    def start(self, transfer, target):
        self.grants[transfer] = self.history[transfer] = Grant(target)
        return self.grants[transfer]

    def stop(self, transfer):
        def stop():
            del self.grants[transfer]
            self._path.step_later(transfer, Step.ENGINE_STOPS)

        self._path.later("decode's engine", stop)

    def notice(self, send, layer):
        path = self._path
        if send.transfer in self.grants and not self.is_closed:
            if not self.one_sided:
                path.land(send, layer)
            self.grants[send.transfer].missing.remove(layer)
            path.later("decode's events", lambda: path.inbox.on_landed(path.down, send.transfer))


class Path:
    """All that is between two ranks. `up` is prefill's peer, and `down` is decode's."""

    def __init__(self, prefill, decode, one_sided, one_host):
        self.prefill, self.decode, self._one_host = prefill, decode, one_host
        self.outbox, self.inbox = prefill.box, decode.box
        self.queues = {name: deque() for name in QUEUES}
        self.up = Peer(ControlConnection(self.queues["to decode"], self._to_decode), "decode")
        self.down = Peer(ControlConnection(self.queues["to prefill"], self._to_prefill), "prefill")
        self.sender, self.receiver = SendEngine(self), ReceiveEngine(self, one_sided)
        self.is_faulty = self._is_guarded = False
        route = Route(prefill.rank, decode.rank)
        self.up.terms = Negotiated(decode.rank, route, "auto", "auto", False, None)
        self.down.terms = Negotiated(prefill.rank, route, "auto", "auto", False, None)
        if route:
            self.up.link, self.down.link = self.sender, self.receiver
            self.later("decode's events", self._connect)

    def later(self, queue, action):
        self.queues[queue].append(action)

    def step_later(self, transfer, step):
        self.later("decode's events", lambda: self.inbox.on_step(self.down, transfer, step))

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
                one for one in decode.requests if block in one.target.hold.ids.get("full", ())
            ]
            legs = [(leg.peer, leg.transfer) for owner in owners for leg in owner.senders]
            assert (self.down, send.transfer) in legs, "a write lands in a block that was let go"
            decode.memory[block, layer, self.prefill.rank.shard.tp_rank] = send

    def drop_by_prefill(self):
        def close():
            self.sender.is_closed = True
            self.later("prefill's events", closed)
            self.later("decode's events", self._end_quarantine)

        def closed():
            self.up.link = None
            for transfer in list(self.up.legs):
                self.outbox.on_stopped(self.up, transfer)

        if self._drop(self.up, self.outbox):
            self.later("prefill's engine", close)
            self.later("to decode", self.drop_by_decode)

    def drop_by_decode(self):
        def close():
            self.receiver.is_closed = True
            self.later("decode's events", closed)

        def closed():
            self._step_all(Step.ENGINE_STOPS)
            self._is_guarded = True
            self._end_quarantine()

        if self._drop(self.down, self.inbox):
            self.later("decode's engine", close)
            self.later("to prefill", self.drop_by_prefill)

    def _drop(self, peer, box):
        if peer.error:
            return False
        peer.error, peer.connected, peer.line.is_open = PeerLost(f"{peer} has gone."), False, False
        box.on_drop(peer, peer.error)
        return True

    def _end_quarantine(self):
        may_write = self._one_host and self.receiver.one_sided and not self.sender.is_closed
        if self._is_guarded and not may_write:
            self._step_all(Step.WRITER_STOPS)

    def _step_all(self, step):
        for transfer in list(self.down.legs):
            self.inbox.on_step(self.down, transfer, step)

    def _connect(self):
        self.down.connected = not self.down.error
        self.inbox.on_connected(self.down)

    def _to_decode(self, message):
        if not self.down.error:
            self.inbox.on_message(self.down, message)

    def _to_prefill(self, message):
        if not self.up.error:
            self.outbox.on_message(self.up, message)
