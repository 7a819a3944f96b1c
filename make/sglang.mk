# ENGINES, ISOLATED and PURELIB are in engines.mk.
SGLANG := .venv-sglang
SGLANG_TESTS := tests/engines/sglang_backends
SGLANG_PYTHON := PYTHONPATH=$(CURDIR)/$(SGLANG_TESTS)/on_cpu:$(CURDIR)/tests/engines \
	$(ISOLATED) $(SGLANG)/bin/python

.PHONY: sglang-test sglang-check sglang-wait

# SGLang is thousands of modules, which would otherwise be compiled again by each process.
sglang-test sglang-check sglang-wait: export PYTHONDONTWRITEBYTECODE =

sglang-test: build $(SGLANG)/.installed
	$(SGLANG_PYTHON) -m pytest $(SGLANG_TESTS) $(ARGS)

sglang-check: build $(SGLANG)/.serving
	$(SGLANG_PYTHON) -m pytest $(SGLANG_TESTS)/check_servers.py $(ARGS)
	$(MAKE) sglang-wait ARGS=

sglang-wait: build $(SGLANG)/.serving
	$(SGLANG_PYTHON) $(SGLANG_TESTS)/measure_wait.py $(ARGS)

$(SGLANG)/.serving: $(SGLANG_TESTS)/requirements-servers.txt $(SGLANG)/.installed
	$(SGLANG)/bin/pip install --quiet --no-compile --no-warn-conflicts \
		--constraint constraints.txt --requirement $<
	$(BIN)/hf download HuggingFaceTB/SmolLM2-135M-Instruct --exclude 'onnx/*' --exclude 'runs/*'
	touch $@

# This adds to the venv that has SGLang itself. It is another one because vLLM's tests cannot run
# beside torchvision, whose build on PyPI does not fit a CPU build of torch.
$(SGLANG)/.installed: $(SGLANG_TESTS)/requirements.txt | $(ENGINES)/.installed
	$(PYTHON) -m venv $(SGLANG)
	echo "import site; site.addsitedir('$$($(ENGINES)/bin/python $(PURELIB))')" \
		> "$$($(SGLANG)/bin/python $(PURELIB))/engines.pth"
	$(SGLANG)/bin/pip install --quiet --no-compile --no-warn-conflicts \
		--constraint constraints.txt --requirement $<
	$(SGLANG)/bin/pip install --quiet --no-compile --no-deps torchvision==0.28.0
	touch $@
