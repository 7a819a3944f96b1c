"""The benchmark's prefill: times each run through the public interface, and checks its bytes."""

import asyncio
import contextlib
import itertools
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

import zmq

from pdxfer.cache.layout.planner import Ids
from pdxfer.cli.measure.control import Control
from pdxfer.cli.measure.workloads import Case, digest
from pdxfer.errors import ChecksumMismatch
from pdxfer.prefill.api import Prefill
from pdxfer.transport.control.addresses import Address
from pdxfer.transport.options import Options, RoleOptions


@dataclass(frozen=True)
class Result:
    """Medians of the runs."""

    workload: str
    fragment: str
    bytes: int
    lanes: dict[str, int]
    seconds: float
    gb_per_s: float
    prefill_cpu_s_per_gb: float
    decode_cpu_s_per_gb: float


class Run(NamedTuple):
    """One request. `lanes` has the bytes that took each lane."""

    seconds: float
    prefill_cpu_seconds: float
    decode_cpu_seconds: float
    lanes: dict[str, int]


async def measure(
    sink: str,
    case: Case,
    runs: int,
    device: str = "cpu",
    options: RoleOptions | None = None,
    on_run: Callable[[], object] = lambda: None,
) -> Result:
    """One run before the rest warms up, and does not count."""
    done = []
    async with connected(sink, case, device, options) as run_once:
        for _ in range(runs + 1):
            done.append(await run_once())
            on_run()
    timed, lanes = done[1:], done[-1].lanes
    moved = sum(lanes.values())
    seconds, gigabytes = median(run.seconds for run in timed), moved / 1e9
    return Result(
        workload=case.workload,
        fragment=case.work.fragment,
        bytes=moved,
        lanes=lanes,
        seconds=seconds,
        gb_per_s=gigabytes / seconds,
        prefill_cpu_s_per_gb=median(run.prefill_cpu_seconds for run in timed) / gigabytes,
        decode_cpu_s_per_gb=median(run.decode_cpu_seconds for run in timed) / gigabytes,
    )


@contextlib.asynccontextmanager
async def connected(
    sink: str, case: Case, device: str = "cpu", options: RoleOptions | None = None
) -> AsyncIterator[Callable[[], Awaitable[Run]]]:
    """Sets both sides up for a case, and gives a function that sends and checks one request.

    The clock runs from `send()` to the end of its block, so it includes the negotiation.
    """
    options = (options or {}) | case.role_options
    address, run_numbers = Address.parse(sink), itertools.count()

    async def run_once() -> Run:
        run = next(run_numbers)
        ids = case.work.block_tables(pools[0].spec, run, side=0)
        await control.ask(run=run)
        cpu, start = time.process_time(), time.perf_counter()
        sends = (_send(each, f"{case.workload}-{run}", ids, case, decode) for each in prefills)
        lanes = sum(await asyncio.gather(*sends), Counter[str]())
        seconds, cpu = time.perf_counter() - start, time.process_time() - cpu

        await control.send(check=True)
        sent = digest(pools, ids, case.work.tokens)
        checked = await control.answer()
        if checked["digest"] != sent:
            raise ChecksumMismatch(
                f"{case.workload}: decode's digest is {checked['digest']}, prefill's {sent}."
            )
        return Run(seconds, cpu, checked["cpu_seconds"], dict(lanes))

    async with contextlib.AsyncExitStack() as stack:
        control = Control(zmq.REQ, address, Options(**options).key)
        stack.callback(control.close)
        await control.send(case=case.model_dump())
        pools = case.prefill_pools(device)  # Decode makes its own meanwhile.
        started = await control.answer()
        offset = address.port - (started.get("sink_port") or address.port)
        ports = started.get("ports") or [started["port"]]  # A sink of version 0.1 has one rank.
        decode = [str(Address(address.host, port + offset)) for port in ports]
        prefills = [await stack.enter_async_context(Prefill(pool, **options)) for pool in pools]
        await asyncio.gather(*(prefill.connect(decode) for prefill in prefills))
        yield run_once
        await control.ask(end=True)


async def _send(
    prefill: Prefill, name: str, ids: dict[str, Ids], case: Case, decode: list[str]
) -> Counter[str]:
    async with prefill.send(name, ids, case.work.tokens, to=decode) as out:
        for layer in prefill.pool.layers:
            out.layer(layer)
    return Counter(out.stats.lanes)
