.PHONY: install-check

install-check: $(VENV)/.installed
	$(BIN)/python scripts/install_check.py $(ARGS)
