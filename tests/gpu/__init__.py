"""Tests that need a GPU. Where there is none, test_fake_gpu.py runs them on a fake one."""
