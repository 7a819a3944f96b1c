# Transfers beside their peers. docs/performance.md has the figures.
.PHONY: bench bench-latency bench-scaling

# pdxfer's connections choose Reno over BBR, whose pacing slows loopback. This gives the peers the
# same, and holds only within the benchmark's own network namespace.
WITH_RENO := sh -c 'echo reno > /proc/sys/net/ipv4/tcp_congestion_control && exec "$$@"' -

# The peers need libibverbs1, librdmacm1, libnuma1 and libcurl4 to load. ISOLATED is in engines.mk.
# Only a whole run, with no ARGS, replaces the chart.
bench: build
	$(PIP) matplotlib
	$(PIP) --no-deps nixl-cu12==1.5.1 mooncake-transfer-engine-non-cuda
	$(ISOLATED) $(WITH_RENO) $(BIN)/python benchmarks/compare.py \
		$(or $(ARGS),--chart docs/throughput.svg --json build/bench.json)

bench-latency: build
	$(BIN)/python benchmarks/latency.py
	$(BIN)/python benchmarks/busy.py

bench-scaling: build
	$(BIN)/python benchmarks/scaling.py
