# The config reader and the adapter, on every model type of transformers, with PEFT and compiled.
.PHONY: models-check

models-check: build
	$(PIP) peft==0.21.2
	EVERY_MODEL_TYPE=1 $(BIN)/pytest tests/models/*.py $(ARGS)
