"""Runs tests/gpu on a FAKE GPU: the real kernel bodies and executor, under ASan and UBSan."""

import subprocess
import sys

import pytest
from gpu.emulator import build


@pytest.mark.slow
@pytest.mark.required_in_ci
@pytest.mark.timeout(900)
@pytest.mark.skipif(not build.cuda_headers(), reason="the fake needs CUDA's headers, from nvcc")
def test_the_gpu_tests_pass_on_a_fake_gpu():
    # Sanitizers write to the descriptor, so pytest must leave that alone.
    command = [sys.executable, "-m", "pytest", "-q", "--capture=sys", "tests/gpu"]
    done = subprocess.run(
        command, cwd=build.ROOT, env=build.environment(), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "needs an NVIDIA GPU" not in done.stdout
