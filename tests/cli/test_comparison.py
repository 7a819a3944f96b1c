"""The report of `make bench`, from made-up runs. The peers themselves are not installed here."""

import json
import subprocess
import sys
from pathlib import Path

COMPARE = Path(__file__).parents[2] / "benchmarks/compare.py"


def contender(name, *speeds):
    costs = {"prefill_cpu_s_per_gb": 1, "decode_cpu_s_per_gb": 1}
    return {"name": name, "runs": [costs | {"gb_per_s": speed} for speed in speeds]}


def test_ratios_are_to_the_best_median_of_a_peer_that_had_every_turn(tmp_path):
    cell = [
        contender("pdxfer", 5, 6, 60),
        contender("nixl", 1, 2, 50),
        contender("staged", 1, 1, 1),
        contender("staged", 3, 4, 4),
        contender("mooncake", 9),
    ]
    (runs := tmp_path / "runs.json").write_text(json.dumps({"tcp": {"gqa": cell}}))
    tables = subprocess.check_output([sys.executable, COMPARE, "--load", runs], text=True)
    assert "| TCP | 1.50x |" in tables
    assert "| TCP: Mooncake | (9) |" in tables
    assert "| The best peer, GB/s | 3.0 to 4.0 |" in tables
