PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
NATIVE := $(shell find csrc -type f)

.PHONY: demo test lint build system-packages clean

demo: build
	$(BIN)/pdxfer demo $(ARGS)

# Many tests wait on a paused or silent peer, so even two cores have room for three at once.
test: export PYTHONDONTWRITEBYTECODE =
test: lint
	$(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: build
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $(filter %.h %.cpp %.cu %.cuh,$(NATIVE))

build: $(VENV)/.built

system-packages:
	@PYTHON=$(PYTHON) sh scripts/check-system.sh

$(VENV)/.installed: pyproject.toml constraints.txt | system-packages
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(PIP) $$($(BIN)/python scripts/requirements.py)
	touch $@

$(VENV)/.built: $(VENV)/.installed setup.py $(NATIVE)
	$(PIP) --no-build-isolation --no-deps --editable .
	touch $@

clean:
	rm -rf build dist *.egg-info $(shell find pdxfer -name "*.so") $(VENV)

include make/*.mk
