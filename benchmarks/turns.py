"""Measures each cell of the comparison. Its contenders take turns, one request at a time.

A machine's speed drifts from second to second, so only figures that were taken in turns compare.
"""

import argparse
import contextlib
import functools
import os
import random
import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from multiprocessing.pool import Pool

import limits
from peer_pair import PeerPair, peer_pair
from peers import PEERS, Fragments, settings_to_try
from report import ROWS, summary

from pdxfer.cli.measure.driver import connected
from pdxfer.cli.measure.sink import local_sink
from pdxfer.cli.measure.workloads import WORKLOADS, Case

# Giving every setting of every peer all the turns would take half an hour. A setting leaves once
# it is HOPELESS times slower than another, and only finalists outlast the trial.
HOPELESS = 4
TRIAL_TURNS = 3


@dataclass
class Contender:
    """One way to move a request. `run` does it once, and returns the figures of that run."""

    name: str
    settings: dict
    run: Callable[[], Awaitable[dict]]
    runs: list[dict] = field(default_factory=list)

    @property
    def fastest(self) -> float:
        return max(run["gb_per_s"] for run in self.runs)


async def measure_all(chosen: argparse.Namespace) -> dict:
    """Every run of every contender, by row and workload."""
    results = {row: {} for row in chosen.row}
    with contextlib.ExitStack() as stack:
        plain = stack.enter_context(limits.start_process())
        # A sink holds one case at a time.
        checksums = (False, True) if "checksums" in chosen.beside else (False,)
        sinks = {on: stack.enter_context(local_sink(chosen.device, {})) for on in checksums}
        for workload in chosen.workload:
            with peer_pair(Fragments.of(WORKLOADS[workload], chosen.device)) as pair:
                for row in chosen.row:
                    case = Case(workload=workload, **ROWS[row].settings)
                    results[row][workload] = cell = await _cell(case, sinks, pair, plain, chosen)
                    print(f"{row} {workload}: {summary(cell)}", file=sys.stderr, flush=True)
    return results


async def _cell(
    case: Case, sinks: dict, pair: PeerPair, plain: Pool, chosen: argparse.Namespace
) -> list[dict]:
    tcp = case.transport == "tcp"
    async with contextlib.AsyncExitStack() as stack:
        contenders = []
        for checksums, sink in sinks.items():
            own_case = case.model_copy(update={"checksums": checksums})
            run_once = await stack.enter_async_context(connected(sink, own_case, chosen.device))
            name = "checksums" if checksums else "pdxfer"
            contenders.append(Contender(name, {}, functools.partial(_run_pdxfer, run_once)))
        for peer in (name for name in PEERS if name in chosen.beside):
            for settings in settings_to_try(peer, tcp):
                run = functools.partial(_run_peer, pair, pair.add(peer, settings))
                contenders.append(Contender(peer, settings, run))
        if "limit" in chosen.beside:
            cores = len(os.sched_getaffinity(0))
            copy, counts = (limits.sockets, (1, 2, 4)) if tcp else (limits.memcpy, [min(cores, 4)])
            for count in counts:
                run = functools.partial(_run_limit, plain, copy, count)
                contenders.append(Contender("limit", {"at_once": count}, run))
        await _take_turns(contenders, chosen.runs)
    # The first run warms up, and counts only where there is no other.
    return [
        {"name": each.name, "settings": each.settings, "runs": each.runs[1:] or each.runs}
        for each in contenders
    ]


async def _take_turns(contenders: list[Contender], runs: int) -> None:
    others = [each for each in contenders if each.name not in PEERS]
    peers = [each for each in contenders if each.name in PEERS]
    for turn in range(1, runs + 2):
        # Whoever always followed the same contender would always find the caches as it left them.
        for contender in random.sample(others + peers, len(others + peers)):
            contender.runs.append(await contender.run())
        peers.sort(key=lambda peer: peer.fastest, reverse=True)
        peers = [peer for peer in peers if peer.fastest * HOPELESS >= peers[0].fastest]
        if turn == TRIAL_TURNS:
            peers = _finalists(peers)


def _finalists(fastest_first: list[Contender]) -> list[Contender]:
    """The two fastest settings of all, and the fastest of each peer."""
    names = [peer.name for peer in fastest_first]
    return [peer for at, peer in enumerate(fastest_first) if at < 2 or peer.name not in names[:at]]


async def _run_pdxfer(run_once) -> dict:
    run = await run_once()
    times = run.seconds, run.prefill_cpu_seconds, run.decode_cpu_seconds
    return _figures(sum(run.lanes.values()), *times) | {"lanes": run.lanes}


async def _run_peer(pair: PeerPair, number: int) -> dict:
    return _figures(pair.work.total_bytes, *pair.run(number))


async def _run_limit(plain: Pool, copy: Callable[[int], float], count: int) -> dict:
    return {"gb_per_s": limits.BYTES / 1e9 / plain.apply(copy, [count])}


def _figures(moved: int, seconds: float, prefill_cpu: float, decode_cpu: float) -> dict:
    gigabytes = moved / 1e9
    return {
        "gb_per_s": gigabytes / seconds,
        "prefill_cpu_s_per_gb": prefill_cpu / gigabytes,
        "decode_cpu_s_per_gb": decode_cpu / gigabytes,
    }
