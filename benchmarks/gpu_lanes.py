"""Whole transfers on each lane, and host copies, on an idle GPU and beside large matrix products.

Each row moves bytes without a pause, so its slowdown of the products is the worst case. Its bytes
are checked. Rows are written as they come, and one that fails does not stop the others.
"""

import argparse
import functools
import itertools
import json
import multiprocessing
import os
import sys
import threading
import time
import traceback
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import torch

import pdxfer
from pdxfer.cli.measure.workloads import Case, digest
from pdxfer.kernels import BlockCopy
from pdxfer.transport.data import rdma
from pdxfer.waiting import blocking

AIMS = {"host": 0.9, "mapped": 0.8}  # as shares of one contiguous copy
PACKED_AIM, SLOWDOWN_AIM = 40, 0.05
SWEEPS = {
    "packed": {
        "PDXFER_GPU_SLOT_BYTES": [512 << 10, 2 << 20, 4 << 20],
        "PDXFER_GPU_BLOCK_THREADS": [128, 512, 1024],
        "PDXFER_GPU_BLOCK_QUOTA": [4, 16, 32, 128],
    },
    "mapped": {
        "PDXFER_GPU_BLOCK_THREADS": [128, 512, 1024],
        "PDXFER_GPU_BLOCK_QUOTA": [16, 32, 128, 256, 512],
    },
}


def wait_for_stream(device: str) -> None:
    if device != "cpu":
        torch.cuda.current_stream(device).synchronize()


def calls_a_second(call, seconds: float) -> float:
    call()  # to warm up
    calls, start = 0, time.perf_counter()
    while not calls or time.perf_counter() < start + seconds:
        call()
        calls += 1
    return calls / (time.perf_counter() - start)


class Model:
    """Stands in for a forward pass: products that each fill the GPU for about a millisecond."""

    def __init__(self, device: str, seconds: float) -> None:
        size = 64 if device == "cpu" else 8192
        self._device, self._seconds = device, seconds
        self._matrix = torch.randn(size, size, dtype=torch.bfloat16, device=device)
        wait_for_stream(device)
        calls_a_second(self._step, seconds)  # The clocks settle under load.
        self._steps_a_second = calls_a_second(self._step, seconds)

    def time_idle_and_beside(self, move, nbytes: int) -> dict:
        idle = calls_a_second(move, self._seconds)
        stop = threading.Event()
        stream = None if self._device == "cpu" else torch.cuda.Stream(self._device)
        with ThreadPoolExecutor(1) as thread:
            # A thread's first product sets up cuBLAS, and the GPU is idle meanwhile.
            thread.submit(self._step, stream).result()
            running = thread.submit(self._run_until, stop, stream)
            try:
                beside = calls_a_second(move, self._seconds)
            finally:
                stop.set()
        return {
            "idle": round(idle * nbytes / 1e9, 2),
            "beside": round(beside * nbytes / 1e9, 2),
            "slowdown": round(self._steps_a_second / running.result() - 1, 3),
        }

    def _run_until(self, stop: threading.Event, stream: torch.cuda.Stream | None) -> float:
        steps, start = 0, time.perf_counter()
        while not steps or not stop.is_set():
            self._step(stream)
            steps += 1
        return steps / (time.perf_counter() - start)

    def _step(self, stream: torch.cuda.Stream | None = None) -> None:
        with torch.cuda.stream(stream):
            for _ in range(8):
                self._matrix @ self._matrix
            wait_for_stream(self._device)


def contiguous_speed(src: torch.Tensor, dst: torch.Tensor, device: str, seconds: float) -> float:
    def copy() -> None:
        dst.copy_(src, non_blocking=True)
        wait_for_stream(device)

    return round(calls_a_second(copy, seconds) * src.nbytes / 1e9, 2)


def tune(settings: dict) -> None:
    for name in SWEEPS["packed"]:
        os.environ[name] = str(settings.get(name, ""))


_decodes = []


def open_decode(case: Case, device: str, settings: dict) -> str:
    tune(settings)
    _decodes.append(pdxfer.Decode(case.decode_pools(device)[0]))
    wait_for_stream(device)
    return _decodes[-1].address


def close_unused_decode() -> None:
    if _decodes:
        blocking(_decodes.pop().close())


def receive_until_the_last(case: Case) -> str:
    """Returns the digest of what arrived."""
    with _decodes.pop() as decode:
        ids = case.work.block_tables(decode.pool.spec, run=0, side=1)
        while True:
            offer = blocking(decode.offer(10))
            with blocking(offer.grant(ids)) as incoming:
                blocking(incoming.done())
            if offer.request_id == "last":
                return digest([decode.pool], ids, case.work.tokens)


@functools.cache
def prefill_pool(workload: str, layers: int | None, device: str) -> pdxfer.KVPool:
    return Case(workload=workload, layers=layers).prefill_pools(device)[0]


def time_lane(model: Model, other, case: Case, devices: list[str], settings: dict) -> dict:
    tune(settings)
    pool = prefill_pool(case.workload, case.layers, devices[0])
    ids, names = case.work.block_tables(pool.spec, run=0, side=0), map(str, itertools.count())
    address = other.submit(open_decode, case, devices[1], settings).result()
    with pdxfer.Prefill(pool, transport=case.transport, lane=case.lane, timeout=10) as prefill:
        # This comes first, so that a lane which is refused leaves no decode waiting for its offer.
        blocking(prefill.connect(address))
        received = other.submit(receive_until_the_last, case)

        def send(name: str = "") -> pdxfer.TransferStats:
            with prefill.send(name or next(names), ids, case.work.tokens, to=[address]) as out:
                for layer in pool.layers:
                    out.layer(layer, event=computed)
            return out.stats

        computed = None if devices[0] == "cpu" else torch.cuda.current_stream().record_event()
        stats = send()
        row = model.time_idle_and_beside(send, stats.bytes)
        (path,) = prefill.stats()["paths"].values()
        send("last")
    if received.result() != digest([pool], ids, case.work.tokens):
        raise ValueError("Wrong bytes arrived.")
    return row | {"lanes": list(stats.lanes), "path": path}


def time_host_copy(model: Model, device: str, to_host: bool, pages: int, seconds: float) -> dict:
    """Between blocks of 32 KiB and page-first pages, with ids on the host, as the cache does it."""
    on_device = torch.randint(256, (32, pages, 16, 2048), dtype=torch.uint8).to(device)
    on_host = torch.randint(256, (pages, 16, 32, 2048), dtype=torch.uint8)
    on_host = on_host if device == "cpu" else on_host.pin_memory()
    block_ids, page_ids = torch.randperm(pages), torch.arange(pages)
    blocks, pages_by_tensor = [list(on_device)], [list(on_host.unbind(2))]
    if to_host:
        copy = BlockCopy(blocks, pages_by_tensor, "BND", "BND")
        start = functools.partial(copy.staged, block_ids, page_ids)
    else:
        copy = BlockCopy(pages_by_tensor, blocks, "BND", "BND")
        start = functools.partial(copy.all_layers, page_ids, block_ids)
    row = model.time_idle_and_beside(lambda: (start(), wait_for_stream(device)), on_host.nbytes)
    if not torch.equal(on_host.permute(2, 0, 1, 3), on_device.cpu()[:, block_ids]):
        raise ValueError("Wrong bytes arrived.")
    flat = on_device.view(-1), on_host.view(-1)
    contiguous = contiguous_speed(*(flat if to_host else flat[::-1]), device, seconds)
    return row | {"contiguous": contiguous, "aim": round(AIMS["host"] * contiguous, 2)}


def rows(device: str, sweep: bool, seconds: float, layers: int | None, others: dict):
    """Each row's name, and the call that measures it."""
    model = Model(device, seconds)
    has_two = device != "cpu" and torch.cuda.device_count() > 1
    devices = [device, "cuda:1" if has_two else device]
    src, dst = (torch.zeros((layers or 256) << 20, dtype=torch.uint8, device=on) for on in devices)
    mapped_aim = round(AIMS["mapped"] * contiguous_speed(src, dst, device, seconds), 2)

    def lane(workload: str, transport: str, lane: str, settings: dict) -> dict:
        case = Case(workload=workload, transport=transport, lane=lane, layers=layers)
        # Two processes would take turns on one GPU, which two real ranks never do.
        other = others["thread" if lane == "packed" and not has_two else "process"]
        aim = {"mapped": mapped_aim, "packed": PACKED_AIM}.get(lane) if transport != "tcp" else None
        try:
            return time_lane(model, other, case, devices, settings) | {"aim": aim}
        finally:
            other.submit(close_unused_decode).result()

    ways = [("auto", "mapped"), ("auto", "packed")]
    if rdma.active_ports():
        ways += [("rdma", "packed"), ("rdma", "put")]
    if sweep:
        for transport, name in ways:
            for variable, values in SWEEPS.get(name, {}).items():
                for value in values:
                    measure = functools.partial(lane, "shard", transport, name, {variable: value})
                    yield f"shard {transport} {name} {variable}={value}", measure
        return
    for name, to_host in {"host to device": False, "device to host": True}.items():
        yield (
            name,
            functools.partial(time_host_copy, model, device, to_host, layers or 256, seconds),
        )
    for workload in ("shard", "gqa", "hybrid"):
        for transport, name in [*ways, *[("tcp", "packed")] * (workload == "shard")]:
            measure = functools.partial(lane, workload, transport, name, {})
            yield f"{workload} {transport} {name}", measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0", help="cpu only shows that this runs")
    parser.add_argument("--sweep", action="store_true", help="vary one setting at a time")
    parser.add_argument("--seconds", type=float, default=0.4, help="for each figure")
    parser.add_argument("--layers", type=int, help="fewer, for a quick trial")
    parser.add_argument("--json", type=Path, help="a file for all the figures")
    given, results = parser.parse_args(), {}
    torch.set_num_threads(1)  # Its idle workers would spin on the cores that the roles need.
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
        ThreadPoolExecutor(1) as thread,
    ):
        others = {"process": process, "thread": thread}
        for name, measure in rows(given.device, given.sweep, given.seconds, given.layers, others):
            try:
                row = measure()
                if row["aim"]:
                    row["meets_aim"] = row["idle"] >= row["aim"]
                row["spares_the_model"] = row["slowdown"] < SLOWDOWN_AIM
            except pdxfer.Unsupported as error:
                row = {"unsupported": str(error)}
            except Exception:
                row = {"error": traceback.format_exc()}
            results[name] = row
            print(f"{name}: {row}", flush=True)
            if given.json:
                given.json.write_text(json.dumps({"rows": results}))
    sys.exit(any("error" in row for row in results.values()))


if __name__ == "__main__":
    main()
