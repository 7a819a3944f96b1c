# The longer checks behind docs/guarantees.md. `make test` runs the short ones.
SEED ?= $(shell date +%s)

.PHONY: soak detection fuzz rdma-check

soak: build
	PYTHONPATH=tests:tests/support $(BIN)/python -m safety.soak $(ARGS)

detection: build
	PYTHONPATH=tests:tests/support $(BIN)/python -m safety.detection

fuzz: build
	PDXFER_FUZZ_SEED=$(SEED) PDXFER_FUZZ_ROUNDS=200000 PDXFER_FUZZ_EXAMPLES=300 $(BIN)/pytest -s \
		tests/safety/test_fuzz.py tests/safety/test_state_machine.py::test_the_invariants_hold

rdma-check: build
	bash scripts/rdma-check.sh $(BIN)/python $(ARGS)
