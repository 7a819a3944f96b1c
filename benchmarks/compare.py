"""Times pdxfer in turns with NIXL, Mooncake and the link's limit, and prints Markdown tables.

`make bench` installs the peers and runs this in a network namespace with only loopback, because
Mooncake listens on every interface.
"""

import argparse
import asyncio
import json
import socket
from pathlib import Path

from report import ROWS, draw_chart, print_tables

WORKLOADS = ["vllm-gqa", "vllm-shard", "vllm-mla", "gqa", "shard", "mla", "token", "bulk"]
OTHERS = ["nixl", "staged", "mooncake", "checksums", "limit"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", nargs="+", choices=[*WORKLOADS, "scales"], default=WORKLOADS)
    parser.add_argument("--row", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--beside", nargs="*", choices=OTHERS, default=OTHERS)
    parser.add_argument("--runs", type=int, default=11, help="timed runs of each contender")
    parser.add_argument("--device", default="cpu", help="of the pools; a GPU needs --beside nixl")
    parser.add_argument("--json", type=Path, help="write every run here")
    parser.add_argument("--load", type=Path, help="report the runs in this file, and measure none")
    parser.add_argument("--chart", type=Path, help="draw the chart here")
    arguments = parser.parse_args()
    if arguments.runs < 1:
        parser.error(f"--runs is {arguments.runs}, and must be at least 1.")
    if arguments.device != "cpu" and set(arguments.beside) - {"nixl", "checksums"}:
        parser.error(f"With --device {arguments.device}, --beside takes only nixl and checksums.")

    if arguments.load:
        results = json.loads(arguments.load.read_text())
    else:
        if "mooncake" in arguments.beside and [name for _, name in socket.if_nameindex()] != ["lo"]:
            parser.error("Mooncake listens on every interface. Run `make bench`, which hides them.")
        # Not at the top: the peers' processes import this file, and must not load pdxfer.
        from turns import measure_all

        results = asyncio.run(measure_all(arguments))
    if arguments.json:
        arguments.json.parent.mkdir(parents=True, exist_ok=True)
        arguments.json.write_text(json.dumps(results))
    print_tables(results)
    if arguments.chart:
        draw_chart(results, arguments.chart)


if __name__ == "__main__":
    main()
