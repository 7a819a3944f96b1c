"""Requests between two processes that share one GPU, beside NIXL, which must be installed."""

import argparse
import asyncio
import dataclasses
import sys

from peers import measure_peer
from report import best, print_table


def measure_all(names: list[str], runs: int, limit: float) -> dict:
    # Not at the top: NIXL's processes import this file, and must have only their own UCX.
    from pdxfer.cli.measure.driver import measure
    from pdxfer.cli.measure.sink import local_sink
    from pdxfer.cli.measure.workloads import PEER_WORKLOADS, Case

    results = {}
    with local_sink("cuda", {}) as sink:
        for name in names or PEER_WORKLOADS:
            ours = asyncio.run(measure(sink, Case(workload=name, wrapped=True), runs, "cuda"))
            theirs = measure_peer("nixl", PEER_WORKLOADS[name], runs, limit, "cuda")
            results[name] = {"pdxfer": dataclasses.asdict(ours), "nixl": theirs}
            print(name, results[name], file=sys.stderr, flush=True)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", nargs="+", default=[])
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--limit", type=float, default=120, help="seconds for NIXL")
    arguments = parser.parse_args()
    rows = {
        "pdxfer": lambda row: f"{best(row, ('pdxfer',)):.3g}",
        "NIXL": lambda row: f"{best(row, ('nixl',)):.3g}",
        "Ratio": lambda row: f"{best(row, ('pdxfer',)) / best(row, ('nixl',)):.3g}x",
    }
    print_table("GB/s", measure_all(arguments.workload, arguments.runs, arguments.limit), rows)


if __name__ == "__main__":
    main()
