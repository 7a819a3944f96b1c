# The config reader and the adapter, against every model type that transformers has.
.PHONY: models-check

models-check: build
	$(BIN)/pytest tests/models/check_model_types.py $(ARGS)
