"""The benchmark's prefill: times each run through the public interface, and checks its bytes."""

import asyncio
import contextlib
import statistics
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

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


async def measure(
    sink: str,
    case: Case,
    runs: int,
    device: str = "cpu",
    options: RoleOptions | None = None,
    on_run: Callable[[], object] = lambda: None,
) -> Result:
    """The clock runs from `send()` to the end of its block. One run before the rest warms up."""
    options = (options or {}) | {"transport": case.transport, "checksums": case.checksums}
    address, samples = Address.parse(sink), []
    async with contextlib.AsyncExitStack() as stack:
        control = Control(zmq.REQ, address, Options(**options).key)
        stack.callback(control.close)
        pools = case.prefill_pools(device)
        ports = (await control.ask(case=case.model_dump()))["ports"]
        decode = [str(Address(address.host, port)) for port in ports]
        prefills = [await stack.enter_async_context(Prefill(pool, **options)) for pool in pools]
        await asyncio.gather(*(prefill.connect(decode) for prefill in prefills))
        for run in range(runs + 1):
            ids = case.work.block_tables(pools[0].spec, run, side=0)
            name = f"{case.workload}-{run}"
            await control.ask(run=run)
            cpu, start = time.process_time(), time.perf_counter()
            sends = (_send(prefill, name, ids, case, decode) for prefill in prefills)
            lanes = sum(await asyncio.gather(*sends), Counter[str]())
            seconds, cpu = time.perf_counter() - start, time.process_time() - cpu

            await control.send(check=True)
            sent = digest(pools, ids, case.work.tokens)
            checked = await control.answer()
            if checked["digest"] != sent:
                raise ChecksumMismatch(
                    f"{case.workload}: decode's digest is {checked['digest']}, prefill's {sent}."
                )
            samples.append((seconds, cpu, checked["cpu_seconds"]))
            on_run()
        await control.ask(end=True)
    seconds, prefill_cpu, decode_cpu = map(statistics.median, zip(*samples[1:], strict=True))
    gigabytes = lanes.total() / 1e9
    return Result(
        workload=case.workload,
        fragment=case.work.fragment,
        bytes=lanes.total(),
        lanes=dict(lanes),
        seconds=seconds,
        gb_per_s=gigabytes / seconds,
        prefill_cpu_s_per_gb=prefill_cpu / gigabytes,
        decode_cpu_s_per_gb=decode_cpu / gigabytes,
    )


async def _send(
    prefill: Prefill, name: str, ids: dict[str, Ids], case: Case, decode: list[str]
) -> Counter[str]:
    async with prefill.send(name, ids, case.work.tokens, to=decode) as out:
        for layer in prefill.pool.layers:
            out.layer(layer)
    return Counter(out.stats.lanes)
