"""The protocol under aborts, loss, repeats, reordering, delay and restarts."""

import contextlib
import inspect
import itertools
import os
import sys
import textwrap
from collections import Counter

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from pdxfer import Aborted, InvalidState
from pdxfer.decode import protocol as decode_protocol
from pdxfer.decode.destination import Destination
from pdxfer.prefill import protocol as prefill_protocol
from pdxfer.prefill.request import PrefillRequest
from pdxfer.transport.wire import states
from pdxfer.transport.wire.codec import pack
from pdxfer.transport.wire.states import State, Step
from safety.model import LAYERS, QUEUES, TIMEOUT, TOKENS, DecodeNode, Path, PrefillNode, Source

pytestmark = pytest.mark.slow

SEED = int(os.getenv("PDXFER_FUZZ_SEED", 0))
EXAMPLES = int(os.getenv("PDXFER_FUZZ_EXAMPLES", 15))
LANES = [
    {"one_sided": True, "one_host": True},
    {"one_sided": True, "one_host": False},
    {"one_sided": False, "one_host": False},
]
IDS = st.sampled_from("abc")
PICK = st.integers(0, 7)
# Which ranks of a side take part: mostly all.
RANKS = st.sampled_from([(0, 1), (0, 1), (0, 1), (0,), (1,), ()])
CACHED = st.sampled_from([0, 0, 0, 1, TOKENS])
# Which queues stand still, and for how many turns the others move.
FLOW = st.tuples(st.sets(st.sampled_from(QUEUES), max_size=2), st.sampled_from([5, 9, 3, 2, 1, 0]))


def pick(items, number):
    """A list of one, or of none. Low numbers pick the newest."""
    return [items[-1 - number % len(items)]] if items else []


class Protocol(RuleBasedStateMachine):
    def __init__(self, laggard, lane):
        """`laggard` is a queue that is slow throughout, such as the writes of a paused prefill."""
        super().__init__()
        self.lane, self.laggard = lane, laggard

    @initialize(
        sizes=st.sampled_from([(1, 1), (2, 1), (1, 2), (2, 2)]),
        style=st.sampled_from(["expect", "offer", "decode dials"]),
    )
    def start(self, sizes, style):
        self.now, self.style = 1, style
        self.prefills = [PrefillNode(rank, sizes[0], self.clock) for rank in range(sizes[0])]
        self.decodes = [DecodeNode(rank, sizes[1], self.clock) for rank in range(sizes[1])]
        self.paths = []
        self.begin("a", (0, 1), (0, 1), cached=0, computed=True, then=((), 3))

    def clock(self):
        return self.now

    def path(self, prefill, decode, is_for_decode):
        """The one that a side believes to be up, or else a new one."""
        for path in self.paths:
            own_end = path.down if is_for_decode else path.up
            if (path.prefill, path.decode) == (prefill, decode) and not own_end.error:
                return path
        self.paths.append(Path(prefill, decode, **self.lane))
        return self.paths[-1]

    @rule(
        request_id=IDS,
        senders=RANKS,
        receivers=RANKS,
        cached=CACHED,
        computed=st.booleans(),
        then=FLOW,
    )
    def begin(self, request_id, senders, receivers, cached, computed, then):
        for prefill in (one for rank, one in enumerate(self.prefills) if rank in senders):
            request = self.send(prefill, request_id)
            for _ in range(len(LAYERS) + 1 if computed else 1):
                self.compute_more(prefill, request)
        if self.style != "offer":
            for decode in (one for rank, one in enumerate(self.decodes) if rank in receivers):
                with contextlib.suppress(InvalidState):
                    self.expect(decode, request_id, cached)
        self.flow(then)

    def send(self, prefill, request_id):
        request = PrefillRequest(request_id, Source(request_id), pack({}))
        dials = self.style != "decode dials"
        peers = [self.path(prefill, decode, False).up for decode in self.decodes] if dials else None
        prefill.requests.append(request)
        prefill.box.begin(request, peers)
        return request

    def expect(self, decode, request_id, cached):
        decode.box.check_unexpected(request_id)
        if target := Destination.allocate(decode.pool, TOKENS, cached):
            dialled = self.prefills if self.style == "decode dials" else []
            sources = [self.path(prefill, decode, True).down for prefill in dialled]
            decode.claimed.append(decode.box.ask(request_id, sources, target))

    @precondition(lambda self: self.style == "offer")
    @rule(cached=CACHED)
    def grant(self, cached):
        for decode in self.decodes:
            decode.box.serve_block_queue()
            if request := decode.box.claim_next():
                decode.claimed.append(request)
                decode.box.queue_for_blocks(request, cached, timed=False)

    @rule(which=PICK)
    def compute(self, which):
        for prefill in self.prefills:
            for request in pick(list(prefill.box.open), which):
                self.compute_more(prefill, request)

    def compute_more(self, prefill, request):
        given = request.source.given
        if len(given) < len(LAYERS):
            given.append(len(given))
        elif request.result is None and not request.error:
            prefill.box.finish(request, pack({}), 2 * TIMEOUT)

    @rule(how=FLOW)
    def flow(self, how):
        stalled, turns = how
        for _, path in itertools.product(range(turns), self.paths):
            if path.advance({*stalled, self.laggard}):
                self.check()

    @rule(which=PICK, turns=st.integers(1, 6))
    def flow_on_one_path(self, which, turns):
        for path in pick(self.paths, which) * turns:
            path.advance()
            self.check()

    @rule(rank=PICK, which=PICK)
    def abort(self, rank, which):
        for prefill in pick(self.prefills, rank):
            for request in pick(list(prefill.box.open), which):
                prefill.box.fail(request, Aborted("by prefill"))

    @rule(rank=PICK, which=PICK, then=FLOW)
    def release(self, rank, which, then):
        for decode in pick(self.decodes, rank):
            for request in pick(decode.requests, which):
                decode.box.release(request, Aborted("by decode"))
        self.flow(then)

    @rule(which=PICK, queue=st.sampled_from(QUEUES[:2]), how=st.sampled_from("LRS"))
    def lose_repeat_or_swap(self, which, queue, how):
        """More than TCP can do. The news that a peer has gone always arrives."""
        for path in pick(self.paths, which):
            waiting = path.queues[queue]
            if waiting and not path.up.error and not path.down.error:
                path.is_faulty = True
                first = waiting[0] if how == "R" else waiting.popleft()
                if how != "L":
                    waiting.append(first)

    @rule(which=PICK, what=st.sampled_from(["drop up", "drop down", "prefill", "decode", "time"]))
    def disturb(self, which, what):
        """One rule for the drastic things, so that they leave the others some room."""
        if what == "time":
            self.pass_time()
        elif what.startswith("drop"):
            for path in pick(self.paths, which):
                path.drop_by_prefill() if what == "drop up" else path.drop_by_decode()
        else:
            self.restart(self.prefills if what == "prefill" else self.decodes, which)

    def restart(self, nodes, which):
        rank = which % len(nodes)
        for path in self.paths:
            if nodes[rank] in (path.prefill, path.decode):
                # It says nothing more, and some of what it said is lost.
                is_prefill = nodes[rank] is path.prefill
                end, queue = (path.up, "to decode") if is_prefill else (path.down, "to prefill")
                if not end.error and path.queues[queue]:
                    path.queues[queue].pop()
                path.drop_by_prefill() if is_prefill else path.drop_by_decode()
        nodes[rank] = type(nodes[rank])(rank, len(nodes), self.clock)

    def pass_time(self):
        self.now += TIMEOUT
        for node in self.prefills + self.decodes:
            node.box.on_tick()

    @invariant()
    def check(self):
        for decode in self.decodes:
            self.check_one_owner(decode)
            self.check_done_means_landed(decode)
        self.check_prefill_is_done_only_after_decode()

    def check_one_owner(self, decode):
        """Path.land checks the other half: that no write reaches a block without its owner."""
        held = [block for one in decode.requests for block in one.destination.ids["full"].tolist()]
        assert len(set(held)) == len(held), "a block has two owners"
        assert decode.pool.free_blocks == decode.pool.blocks - len(held), "a held block is free"
        doubtful = [one for one in decode.requests if one.error and not one.settled]
        assert decode.pool.quarantined_blocks == TOKENS * len(doubtful)

    def check_done_means_landed(self, decode):
        own = decode.rank.shard
        owing = range(len(self.prefills))
        owing = [own.tp_rank] if own.tp_size == len(owing) == 2 else owing
        for request in (one for one in decode.requests if not one.error):
            legs = [(leg.peer, leg.number) for leg in request.senders]
            layers = [layer for layer in LAYERS if request.ended or request.has_landed(layer)]
            blocks = request.destination.ids["full"].tolist()[request.destination.cached_tokens :]
            for place in itertools.product(blocks, layers, owing):
                send = decode.memory.get(place)
                assert send and (send.path.down, send.transfer) in legs, "done, and not landed"
                assert send.source.request_id == request.id

    def check_prefill_is_done_only_after_decode(self):
        for request in (one for prefill in self.prefills for one in prefill.requests):
            if request.ended and not request.error:
                sends = [leg.send for leg in request.legs if not leg.peer.has_no_data]
                assert len(sends) == (len(self.decodes) if len(self.prefills) == 1 else 1)
                for send in sends:
                    assert send.path.receiver.history[send.transfer].complete, (
                        "done, and not landed"
                    )

    def teardown(self):
        """Every caller reaches its deadline. Only a path that was tampered with is dropped."""
        if sys.exc_info()[0] or not hasattr(self, "paths"):
            return
        for path in self.paths:
            if path.is_faulty:
                path.drop_by_decode()
        for prefill in self.prefills:
            for request in prefill.requests:
                prefill.box.fail(request, Aborted("at the end"))
        for decode in self.decodes:
            for request in decode.claimed:
                decode.box.release(request, Aborted("at the end"))
        self.drain()
        self.pass_time()
        self.drain()
        for decode in self.decodes:
            pool, box = decode.pool, decode.box
            assert (pool.free_blocks, pool.quarantined_blocks) == (pool.blocks, 0), "blocks leak"
            assert not box.open and not box.holding and not box.in_flight and not box.claim_next()
        for prefill in self.prefills:
            assert not prefill.box.in_flight and not any(
                one.source.is_held for one in prefill.requests
            )
        for path in self.paths:
            assert not path.up.legs and not path.down.legs and not path.down.waiters

    def drain(self):
        while any(path.advance(held) for held in ([self.laggard], []) for path in self.paths):
            self.check()


# Hypothesis also draws constants from whichever modules are loaded, so a seed does not fix the
# examples, and one round may miss a planted bug. The search ends as soon as it is found.
ROUNDS_FOR_A_BUG = 5


def explore(rounds=1):
    quick = settings(
        max_examples=EXAMPLES,
        stateful_step_count=25,
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],
    )
    cases = list(itertools.product([*QUEUES[3:], *QUEUES[:3], None], LANES))
    for number, case in enumerate(cases * rounds):
        machine = seed(SEED + number)(lambda case=case: Protocol(*case))
        run_state_machine_as_test(machine, settings=quick)


@pytest.mark.timeout(20 * EXAMPLES)
def test_the_invariants_hold(monkeypatch):
    visits = Counter()

    def advance(table, state, step):
        visits[id(table), states.advance(table, state, step)] += 1
        return states.advance(table, state, step)

    for module in (decode_protocol, prefill_protocol):
        monkeypatch.setattr(module, "advance", advance)
    explore()
    for table in (states.PREFILL, states.DECODE):
        for state in {state for steps in table.values() for state in steps.values()}:
            assert visits[id(table), state] >= 10, f"the machine seldom reaches {state}"


@pytest.mark.parametrize(
    ("table", "state", "step", "wrong", "symptom"),
    [
        ("DECODE", State.REVOKING, Step.ENGINE_STOPS, State.FAILED, "a block that was let go"),
        ("DECODE", State.REVOKING, Step.WRITER_STOPS, State.FAILED, "a block that was let go"),
        ("PREFILL", State.WRITING, Step.ABORT, State.FAILED, "let go"),
        ("DECODE", State.OFFERED, Step.GRANT, State.DONE, "done, and not landed"),
        ("DECODE", State.QUARANTINED, Step.WRITER_STOPS, State.QUARANTINED, "blocks leak"),
    ],
    ids=["free before the writer", "free before the scatter", "free the source", "done", "leak"],
)
def test_a_planted_bug_is_caught(monkeypatch, table, state, step, wrong, symptom):
    monkeypatch.setitem(getattr(states, table)[state], step, wrong)
    with pytest.raises(AssertionError, match=symptom):
        explore(ROUNDS_FOR_A_BUG)


@pytest.mark.parametrize(
    ("right", "wrong", "symptom"),
    [
        ("link.one_sided and link.on_this_host", "False", "a block that was let go"),
        ("link.when_writer_stops(", "(", "blocks leak"),
    ],
    ids=["a closed link is taken to stop a writer on this host", "nobody waits for the writer"],
)
def test_a_bug_planted_in_the_quarantine_rule_is_caught(monkeypatch, right, wrong, symptom):
    source = textwrap.dedent(inspect.getsource(decode_protocol.DecodeProtocol._on_link_closed))
    assert source.count(right) == 1
    planted = {}
    exec(source.replace(right, wrong), vars(decode_protocol), planted)
    monkeypatch.setattr(
        decode_protocol.DecodeProtocol, "_on_link_closed", planted["_on_link_closed"]
    )
    with pytest.raises(AssertionError, match=symptom):
        explore(ROUNDS_FOR_A_BUG)
