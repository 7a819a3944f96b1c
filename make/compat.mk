# The current code beside the last release. Give RELEASE the commit or tag of each new one.
RELEASE ?= c5065ab
RELEASED := build/release/$(RELEASE)

.PHONY: compat-check

compat-check: build $(RELEASED)/.built
	PDXFER_RELEASE=$(abspath $(RELEASED)) $(BIN)/pytest tests/compat/check_*.py $(ARGS)

$(RELEASED)/.built: | $(VENV)/.installed
	rm -rf $(RELEASED) && mkdir -p $(RELEASED)
	git archive --output $(RELEASED)/source.tar $(RELEASE)
	cd $(RELEASED) && tar -xf source.tar && \
		PDXFER_CUDA=0 $(abspath $(BIN))/python setup.py --quiet build_ext --inplace
	touch $@
