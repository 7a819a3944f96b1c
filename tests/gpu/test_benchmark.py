"""The benchmark of `make gpu-check`, at a size that shows only that it runs and checks bytes."""

import runpy
from pathlib import Path

import pytest

BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/gpu_copies.py"))


@pytest.mark.parametrize(
    ("route", "geometry"), [*zip(BENCHMARK["ROUTES"], BENCHMARK["GEOMETRIES"], strict=True)]
)
def test_a_sweep(route, geometry):
    row = BENCHMARK["measure"](route, geometry, 1 << 16, sms=64, repeats=1)
    assert row["fast_path"]
    assert len(row["sweep"]) == 12


def test_the_write_back():
    assert set(BENCHMARK["measure_write_back"](1 << 16, repeats=1)) == {"staged", "kernel"}


def test_wrong_bytes_are_not_timed(fake):
    BENCHMARK["measure_write_back"](1 << 16, repeats=1)  # the self-test passes first
    with fake.setting("drop_last_tile"), pytest.raises(SystemExit, match="Wrong bytes"):
        BENCHMARK["measure"]("host to device", "256 B rows", 1 << 16, sms=64)
