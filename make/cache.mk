# The cache beside its peers. docs/performance.md has the figures.
.PHONY: bench-mooncake bench-sglang-file bench-lmcache-file bench-large-store

bench-mooncake: build
	PATH="$(abspath $(BIN)):$$PATH" sh benchmarks/mooncake_cache.sh $(ARGS)

bench-sglang-file: build build/sglang-file
	PYTHONPATH=build/sglang-file $(BIN)/python benchmarks/sglang_file.py $(ARGS)

# Just what SGLang's storage interface imports, kept out of the venv.
build/sglang-file: | build
	$(PIP) --no-deps --no-compile --target $@.partial sglang==1.0.1 pybase64 psutil \
		'meteorjson<4' msgspec pillow triton
	mv $@.partial $@

bench-lmcache-file: build build/lmcache-file
	$(BIN)/python benchmarks/lmcache_file.py build/lmcache-file/lmcache $(ARGS)

# Only the native file client is imported, so LMCache's dependencies are not needed.
build/lmcache-file: | build
	$(PIP) --no-deps --no-compile --target $@.partial lmcache==0.5.7.post1
	mv $@.partial $@

bench-large-store: build
	$(BIN)/python benchmarks/large_store.py $(ARGS)
