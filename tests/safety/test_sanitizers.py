"""The executor, its threads, the ledger and both engines, over real UCX, under sanitizers."""

import platform
import subprocess
import sys

import pytest

from safety.native import build, workload

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]
REPORTS = {"asan": "ERROR: AddressSanitizer", "tsan": "ThreadSanitizer: data race"}


@pytest.fixture(scope="module", params=build.SANITIZERS)
def sanitized(request):
    folder = build.modules(request.param)
    variables = [f"{name}={value}" for name, value in build.environment(request.param).items()]
    # The sanitizers of GCC 12 cannot cope with the address randomisation of newer kernels.
    fixed = ["setarch", platform.machine(), "-R"]
    start = fixed if subprocess.run([*fixed, "true"]).returncode == 0 else []

    def run(job):
        command = [*start, "env", *variables, sys.executable, workload.__file__, folder, job]
        return subprocess.run(command, capture_output=True, text=True)

    return run, REPORTS[request.param]


def test_the_sanitizer_reports_a_planted_bug(sanitized):
    run, report = sanitized
    assert report in run("planted bug").stderr


def test_transfers_and_aborts_on_every_lane(sanitized):
    result = sanitized[0]("transfers")
    assert result.returncode == 0, result.stderr[-8000:]
    assert result.stdout.count("passed") == 5
