import os

import pytest
import torch

if os.getenv("PDXFER_FAKE_CUDA"):
    from gpu.emulator import fake_torch


@pytest.fixture(autouse=True)
def device(request):
    if not request.node.get_closest_marker("without_gpu"):
        if not torch.cuda.device_count():
            pytest.skip("needs an NVIDIA GPU; test_fake_gpu.py runs this test on a fake one")
        pytest.importorskip("pdxfer._cuda", reason="built without nvcc, or with PDXFER_CUDA=0")
    return torch.device("cuda", 0)


@pytest.fixture
def fake():
    """The fake GPU's counters and faults."""
    if not os.getenv("PDXFER_FAKE_CUDA"):
        pytest.skip("counts calls or injects faults, which only the fake GPU can")
    return fake_torch


@pytest.fixture
def executor(device):
    from pdxfer import _cuda

    return _cuda.CudaExecutor(device.index)
