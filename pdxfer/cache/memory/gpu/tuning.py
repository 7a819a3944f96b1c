"""The settings that `make gpu-check` sweeps. docs/gpu.md describes each."""

import os
from dataclasses import dataclass

from pdxfer.checks import whole_number
from pdxfer.errors import InvalidArgument


@dataclass(frozen=True)
class Tuning:
    """A zero stands for the default."""

    block_threads: int
    block_quota: int
    slot_bytes: int

    @classmethod
    def from_environment(cls) -> "Tuning":
        return cls(
            block_threads=_read("PDXFER_GPU_BLOCK_THREADS", step=32, most=1024),
            block_quota=_read("PDXFER_GPU_BLOCK_QUOTA", step=1, most=1 << 16),
            slot_bytes=_read("PDXFER_GPU_SLOT_BYTES", step=512 << 10, most=8 << 20),
        )


def _read(name: str, step: int, most: int) -> int:
    if not (text := os.environ.get(name, "").strip()):
        return 0
    number = whole_number(name, text, step, most)
    if number % step:
        raise InvalidArgument(f"{name} is {number}, and must be a multiple of {step}.")
    return number
