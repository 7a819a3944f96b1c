.PHONY: bench

# The peers need libibverbs1, librdmacm1, libnuma1 and libcurl4 to load.
bench: build
	$(PIP) matplotlib
	$(PIP) --no-deps nixl-cu12==1.5.1 mooncake-transfer-engine-non-cuda
	unshare --map-root-user --net sh -c 'ip link set lo up && \
		$(BIN)/python benchmarks/compare.py --chart docs/throughput.svg $(ARGS)'
	$(BIN)/python benchmarks/latency.py
	$(BIN)/python benchmarks/busy.py
	$(BIN)/python benchmarks/scaling.py
