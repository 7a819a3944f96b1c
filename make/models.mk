# The config reader and the adapter, against every model type that transformers has, and with PEFT.
.PHONY: models-check

models-check: build
	$(PIP) peft==0.21.2
	EVERY_MODEL_TYPE=1 $(BIN)/pytest tests/models/test_model_types.py tests/models/check_peft.py $(ARGS)
