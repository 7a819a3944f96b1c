"""pdxfer's copy kernels beside one contiguous cudaMemcpyAsync and torch indexing, in GB/s.

Block ids are random on both sides. Every setting's bytes are checked before it is timed.
"""

import argparse
import functools
import itertools
import json
import math
import statistics
from pathlib import Path

import torch

from pdxfer.kernels import BlockCopy

GPU = torch.device("cuda", 0)
TENSORS = 8
# The axes and the shape of a block, in bytes.
GEOMETRIES = {
    "256 B rows": ("BD", (256,)),
    "1,152 B MLA rows": ("BD", (1152,)),
    "32 KiB HND blocks": ("BHND", (8, 16, 256)),
}
# Whether source and destination are on the host, and the aim as a share of a contiguous copy.
ROUTES = {
    "host to device": (True, False, 0.9),
    "device to host": (False, True, 0.9),
    "device to device": (False, False, 0.8),
}
HOST_QUOTAS, UNROLLS = (1, 2, 4), (1, 2, 4, 8)


def noise(*shape: int) -> torch.Tensor:
    """Drawn eight bytes at a time, since drawing each byte would take longer than the copies."""
    words = torch.empty(math.prod(shape) // 8, dtype=torch.int64).random_(-(2**63), None)
    return words.view(torch.uint8).view(shape)


def speed(copy, nbytes: int, repeats: int) -> float:
    """The median. All calls are queued at once, so that the GPU does not wait for Python."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for event in events:
        copy()
        event.record()
    events[-1].synchronize()
    milliseconds = statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(events))
    return round(nbytes / milliseconds / 1e6, 2)


def measure(route: str, geometry: str, nbytes: int, sms: int, repeats: int = 3) -> dict:
    (src_on_host, dst_on_host, aim), (axes, block) = ROUTES[route], GEOMETRIES[geometry]
    blocks = max(nbytes // TENSORS // math.prod(block), 2)
    values = noise(TENSORS, blocks, *block)
    src = values.pin_memory() if src_on_host else values.to(GPU)
    dst = values.pin_memory() if dst_on_host else values.to(GPU)
    host_ids = torch.randperm(blocks), torch.randperm(blocks)
    ids = [side.to(GPU) for side in host_ids]
    wanted = values.to(GPU)[:, ids[0]]
    copy = BlockCopy([list(src)], [list(dst)], axes, axes)

    def checked_speed(call) -> float:
        dst.zero_()
        call()
        torch.cuda.current_stream().synchronize()
        if not torch.equal(dst.to(GPU)[:, ids[1]], wanted):
            raise SystemExit(f"Wrong bytes: {route}, {geometry}, {call}")
        return speed(call, values.nbytes, repeats)

    def by_torch() -> None:
        read = host_ids[0] if src_on_host else ids[0]
        dst[:, host_ids[1] if dst_on_host else ids[1]] = src[:, read].to(dst.device)

    kernel = functools.partial(copy.all_layers, *ids, backend="kernel")
    quotas = HOST_QUOTAS if src_on_host or dst_on_host else sorted({16, sms // 2, sms})
    sweep = [{"unroll": unroll, "block_quota": quota} for quota in quotas for unroll in UNROLLS]
    sweep = [
        tuning | {"speed": checked_speed(functools.partial(kernel, **tuning))} for tuning in sweep
    ]
    result = {
        "route": route,
        "geometry": geometry,
        "bytes": values.nbytes,
        "fast_path": copy.fast_path,
        "contiguous": speed(lambda: dst.copy_(src, non_blocking=True), values.nbytes, repeats),
        "torch": checked_speed(by_torch),
        "default": checked_speed(kernel),
        "best": max(sweep, key=lambda tuning: tuning["speed"]),
        "sweep": sweep,
    }
    return result | {"meets_aim": result["default"] >= aim * result["contiguous"]}


def measure_write_back(nbytes: int, repeats: int = 3) -> dict:
    """Layer-first blocks of 64 KiB into adjacent page-first pages."""
    pages = max(nbytes // TENSORS >> 16, 2)
    values = noise(TENSORS, pages, 32, 2048)
    host = torch.zeros((pages, 32, TENSORS, 2048), dtype=torch.uint8).pin_memory()
    copy = BlockCopy([list(values.to(GPU))], [list(host.unbind(2))], "BND", "BND")
    ids = torch.randperm(pages), torch.arange(pages)
    speeds = {}
    for name, call in {"staged": copy.staged, "kernel": copy.all_layers}.items():
        host.zero_()
        speeds[name] = speed(functools.partial(call, *ids), values.nbytes, repeats)
        if not torch.equal(host.permute(2, 0, 1, 3), values[:, ids[0]]):
            raise SystemExit(f"Wrong bytes: {name} write-back")
    return speeds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=256, help="the size of each copy")
    parser.add_argument("--json", type=Path, help="a file for all the figures")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs an NVIDIA GPU.")
    card = torch.cuda.get_device_properties(GPU)
    print(f"{card.name}, {card.multi_processor_count} SMs, GB/s")
    print(f"{'':36}{'memcpy':>9}{'torch':>9}{'default':>9}{'best':>9}")
    copies = []
    for route, geometry in itertools.product(ROUTES, GEOMETRIES):
        row = measure(route, geometry, arguments.mib << 20, card.multi_processor_count)
        best = row["best"]
        copies.append(row)
        print(
            f"{route:18}{geometry:18}{row['contiguous']:9.1f}{row['torch']:9.1f}"
            f"{row['default']:9.1f}{best['speed']:9.1f} (unroll {best['unroll']}, "
            f"{best['block_quota']} SMs): aim {'met' if row['meets_aim'] else 'MISSED'} by default"
        )
        if arguments.json:
            arguments.json.write_text(json.dumps({"copies": copies}))
    write_back = measure_write_back(arguments.mib << 20)
    print("page-first write-back:", write_back)
    if arguments.json:
        arguments.json.write_text(json.dumps({"copies": copies, "write_back": write_back}))


if __name__ == "__main__":
    main()
