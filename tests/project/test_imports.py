"""A process can have only one UCX, so a program that moves no KV must be left to load its own."""

import subprocess
import sys

import pytest
from children import DEADLINE

pytestmark = pytest.mark.slow

PROGRAM = """
from pathlib import Path
import pdxfer, pdxfer.cli, pdxfer.kernels
import pdxfer.integrations.prometheus, pdxfer.integrations.transformers
from pdxfer import KVPool, KVSpec, TieredCache, TransferStats, blocking

def has_ucx():
    return "libucp" in Path("/proc/self/maps").read_text()

with TieredCache(KVPool(KVSpec("test", 1, 1, 8), 1), "1MiB") as cache:
    blocking(cache.lookup([1]))
print(has_ucx())
pdxfer.Prefill
print(has_ucx())
"""


def test_only_the_roles_load_ucx():
    ended = subprocess.run(
        [sys.executable, "-c", PROGRAM], capture_output=True, text=True, timeout=DEADLINE
    )
    assert ended.stdout.split() == ["False", "True"], ended.stderr
