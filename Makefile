PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
NATIVE := $(shell find csrc -type f)

PYTEST := $(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

.PHONY: demo test quick pytest ruff lint build sanitized system-packages clean

demo: build
	$(BIN)/pdxfer demo $(ARGS)

test: lint pytest

# Many tests wait on a paused or silent peer, so even two cores have room for three at once.
pytest quick: export PYTHONDONTWRITEBYTECODE =
pytest: build sanitized
	$(PYTEST) --durations 15 $(ARGS)

quick: ruff
	$(PYTEST) -m "not slow" $(ARGS)

ruff: build
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

lint: ruff
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $(filter %.h %.cpp %.cu %.cuh,$(NATIVE))

build: $(VENV)/.built

# The tests would build these themselves. Here `make --jobs` can do it while pip installs torch.
sanitized: $(VENV)/.build-tools
	$(BIN)/python tests/safety/native/build.py
	$(BIN)/python tests/gpu/emulator/build.py

system-packages:
	@PYTHON=$(PYTHON) sh scripts/check-system.sh

$(VENV)/.build-tools: pyproject.toml constraints.txt | system-packages
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(PIP) $$($(BIN)/python scripts/requirements.py build)
	touch $@

$(VENV)/.installed: $(VENV)/.build-tools
	$(PIP) $$($(BIN)/python scripts/requirements.py)
	touch $@

$(VENV)/.built: $(VENV)/.installed setup.py $(NATIVE)
	$(PIP) --no-build-isolation --no-deps --editable .
	touch $@

clean:
	rm -rf build dist *.egg-info $(shell find pdxfer -name "*.so" -o -name bundled_ucx) $(VENV)

include make/*.mk
