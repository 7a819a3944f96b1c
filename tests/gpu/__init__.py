"""Tests that need a GPU. Where there is none, test_fake_gpu.py runs them on a fake one."""

import os

# Here, so that the processes that the tests start have it too.
if os.getenv("PDXFER_FAKE_CUDA"):
    from gpu.emulator import fake_torch

    fake_torch.install()
