"""The tables and the chart of docs/performance.md, from compare.py's results."""

from pathlib import Path

TCP_PEERS = ("nixl-tcp", "nixl-tcp-unguarded", "mooncake-tcp")
HOST_PEERS = ("nixl", *TCP_PEERS)
FRAGMENT_BYTES = {"token": 256, "mla": 1152, "shard": 4096, "gqa": 32768, "bulk": 8 << 20}


def best(row: dict, labels: tuple[str, ...]) -> float:
    rates = [row[label]["gb_per_s"] for label in labels if row.get(label)]
    return max(rates, default=float("nan"))


def host_limit(results: dict) -> float:
    """The fastest memcpy in this run. The copy is the same for every workload."""
    return max(best(row, ("memcpy",)) for row in results.values())


def tcp_limit(results: dict) -> float:
    """The fastest contiguous transfer over TCP in this run, by anyone."""
    return best(results.get("bulk", {}), ("pdxfer-tcp", *TCP_PEERS))


def print_table(title: str, results: dict, rows: dict) -> None:
    print(f"\n| {title} | {' | '.join(results)} |\n|---|{'---:|' * len(results)}")
    for label, cell in rows.items():
        print(f"| {label} | {' | '.join(cell(row) for row in results.values())} |")


def print_tables(results: dict) -> None:
    def rate(*labels):
        return lambda row: f"{best(row, labels):.3g}"

    def ratio(label, others):
        return lambda row: f"{best(row, (label,)) / best(row, others):.3g}x"

    def share(label, limit):
        return lambda row: f"{best(row, (label,)) / limit:.2f}x"

    def cpu(label):
        fields = ("prefill_cpu_s_per_gb", "decode_cpu_s_per_gb")
        return lambda row: (
            ", ".join(f"{row[label][f]:.2f}" for f in fields) if row.get(label) else ""
        )

    rates = {
        "One host: pdxfer": rate("pdxfer"),
        "One host: pdxfer, wrapped tensors": rate("pdxfer-wrapped"),
        "One host: NIXL": rate("nixl"),
        "One host: threaded memcpy": lambda _: f"{host_limit(results):.3g}",
        "TCP: pdxfer": rate("pdxfer-tcp"),
        "TCP: NIXL, best mode": rate("nixl-tcp", "nixl-tcp-unguarded"),
        "TCP: Mooncake": rate("mooncake-tcp"),
    }
    to_peer = {
        "One host": ratio("pdxfer", HOST_PEERS),
        "One host, wrapped tensors": ratio("pdxfer-wrapped", HOST_PEERS),
        "TCP": ratio("pdxfer-tcp", TCP_PEERS),
    }
    to_limit = {
        "One host": share("pdxfer", host_limit(results)),
        "One host, wrapped tensors": share("pdxfer-wrapped", host_limit(results)),
        "TCP": share("pdxfer-tcp", tcp_limit(results)),
    }
    labels = ("pdxfer", "pdxfer-wrapped", "nixl", "pdxfer-tcp", "nixl-tcp")
    print_table("GB/s", results, rates)
    print_table("To the best peer", results, to_peer)
    print_table("To the link's limit", results, to_limit)
    print_table("CPU s/GB: prefill, decode", results, {label: cpu(label) for label in labels})


def draw_chart(results: dict, path: Path) -> None:
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "pdxfer"})
    names = [name for name in FRAGMENT_BYTES if name in results]
    sizes = [FRAGMENT_BYTES[name] for name in names]
    panels = {
        "One host": {
            "pdxfer": (("pdxfer",), "#1565c0"),
            "pdxfer, wrapped tensors": (("pdxfer-wrapped",), "#64b5f6"),
            "NIXL": (("nixl",), "#ef6c00"),
        },
        "TCP": {
            "pdxfer": (("pdxfer-tcp",), "#1565c0"),
            "NIXL, best mode": (("nixl-tcp", "nixl-tcp-unguarded"), "#ef6c00"),
            "Mooncake": (("mooncake-tcp",), "#6a1b9a"),
        },
    }
    limits = {
        "One host": ("threaded memcpy", [host_limit(results)] * len(names)),
        "TCP": ("fastest contiguous transfer", [tcp_limit(results)] * len(names)),
    }
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    for axes, (title, lines) in zip(
        figure.subplots(1, 2, sharey=True), panels.items(), strict=True
    ):
        axes.plot(sizes, limits[title][1], "--", color="gray", label=limits[title][0])
        for label, (labels, color) in lines.items():
            axes.plot(
                sizes, [best(results[n], labels) for n in names], "o-", color=color, label=label
            )
        axes.set(title=title, xscale="log", yscale="log", xlabel="fragment size", ylabel="GB/s")
        axes.set_xticks(sizes, [results[name]["pdxfer"]["fragment"] for name in names])
        axes.yaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
        axes.grid(alpha=0.25)
        axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
