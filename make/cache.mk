# The cache beside its peers. docs/performance.md has the figures.
.PHONY: bench-mooncake bench-sglang-file

bench-mooncake: build
	PATH="$(abspath $(BIN)):$$PATH" sh benchmarks/mooncake_cache.sh $(ARGS)

bench-sglang-file: build build/sglang-file
	PYTHONPATH=build/sglang-file $(BIN)/python benchmarks/sglang_file.py $(ARGS)

# Just what SGLang's storage interface imports, kept out of the venv.
build/sglang-file: | build
	$(PIP) --no-deps --no-compile --target $@.partial sglang==1.0.1 pybase64 psutil \
		'meteorjson<4' msgspec pillow triton
	mv $@.partial $@
