# These use $(PYTHON) and its torch, not the venv: a GPU machine may have no network.
GPU_PYTHON ?= 3.12

.PHONY: gpu-check gpu-wheels

gpu-check:
	@$(PYTHON) scripts/gpu_check.py $(ARGS)

gpu-wheels:
	@$(PYTHON) scripts/gpu_wheels.py $(GPU_PYTHON)
