"""Runs pdxfer beside NIXL, Mooncake and memcpy, prints the ratios, and draws the chart.

`make bench` installs the peers and runs this in a network namespace with only loopback, because
Mooncake listens on every interface.
"""

import argparse
import asyncio
import dataclasses
import json
import os
import socket
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from peers import PEERS, measure_peer
from report import draw_chart, print_tables

OURS = {
    "pdxfer": {},
    "pdxfer-wrapped": {"wrapped": True},
    "pdxfer-tcp": {"transport": "tcp"},
}
# A machine's speed drifts for seconds at a time. These are the close races.
ROUNDS = {"bulk": 5, "gqa": 5, "scales": 5}


def memcpy_limit(runs: int, size: int = 512 << 20) -> float:
    """GB/s of a contiguous copy on as many threads as pdxfer uses."""
    threads = min(len(os.sched_getaffinity(0)), 4)
    src, dst = (np.array_split(np.ones(size, np.uint8), threads) for _ in range(2))
    times = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(runs + 1):
            start = time.perf_counter()
            list(pool.map(np.copyto, dst, src))
            times.append(time.perf_counter() - start)
    return size / statistics.median(times[1:]) / 1e9


def measure_all(names: list[str], peers: list[str], runs: int, limit: float) -> dict:
    # Not at the top: the peers' processes import this file, and must have only their own UCX.
    from pdxfer.cli.measure.driver import measure
    from pdxfer.cli.measure.sink import local_sink
    from pdxfer.cli.measure.workloads import PEER_WORKLOADS, Case

    def one_round(sink: str, name: str) -> dict:
        row = {"memcpy": {"gb_per_s": memcpy_limit(runs)}}
        for label, settings in OURS.items():
            result = asyncio.run(measure(sink, Case(workload=name, **settings), runs))
            row[label] = dataclasses.asdict(result)
        for peer in peers:
            row[peer] = measure_peer(peer, PEER_WORKLOADS[name], runs, limit)
        rates = {label: found and round(found["gb_per_s"], 3) for label, found in row.items()}
        print(name, rates, file=sys.stderr, flush=True)
        return row

    results = {}
    with local_sink("cpu", {}) as sink:
        for name in names or PEER_WORKLOADS:
            rows = [one_round(sink, name) for _ in range(ROUNDS.get(name, 1))]
            results[name] = {label: middle([row[label] for row in rows]) for label in rows[0]}
    return results


def middle(results: list[dict | None]) -> dict | None:
    ordered = sorted(filter(None, results), key=lambda result: result["gb_per_s"])
    return ordered[len(ordered) // 2] if ordered else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", nargs="+", default=[])
    parser.add_argument("--peer", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--limit", type=float, default=300, help="seconds for each peer")
    parser.add_argument("--json", type=Path, help="where to write every figure")
    parser.add_argument("--chart", type=Path, help="where to draw the chart")
    arguments = parser.parse_args()
    if "mooncake-tcp" in arguments.peer and [name for _, name in socket.if_nameindex()] != ["lo"]:
        parser.error("Mooncake listens on every interface. Run `make bench`, which hides them.")
    results = measure_all(arguments.workload, arguments.peer, arguments.runs, arguments.limit)
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1))
    print_tables(results)
    if arguments.chart:
        draw_chart(results, arguments.chart)


if __name__ == "__main__":
    main()
