"""The tables and the chart of docs/performance.md, from the runs that compare.py took.

A cell is a list of contenders, each with its name, its settings and its runs.
"""

import re
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import NamedTuple

from peers import PEERS


class Row(NamedTuple):
    title: str
    settings: dict


ROWS = {
    "pool": Row("One host, our pool", {}),
    "wrapped": Row("One host, wrapped", {"wrapped": True}),
    "tcp": Row("TCP", {"transport": "tcp"}),
}
TITLES = {
    "pdxfer": "pdxfer",
    "nixl": "NIXL, direct",
    "staged": "NIXL, staged",
    "mooncake": "Mooncake",
    "limit": "the limit",
}


def _figures(contender: dict, figure: str = "gb_per_s") -> list[float]:
    return [run[figure] for run in contender["runs"]]


def _speed(contender: dict) -> float:
    return median(_figures(contender))


def _best(cell: list[dict], *names: str) -> dict | None:
    """Of the contenders with these names that stayed longest, the one with the highest median."""
    named = (each for each in cell if each["name"] in names)
    return max(named, key=lambda each: (len(each["runs"]), _speed(each)), default=None)


def _ratio(cell: list[dict], ours: str, *others: str, digits: int = 2) -> str:
    above, below = _best(cell, ours), _best(cell, *others)
    return f"{_speed(above) / _speed(below):.{digits}f}x" if above and below else ""


def _rate(cell: list[dict], name: str) -> str:
    """In brackets for a peer that was too slow to get all its turns."""
    if not (contender := _best(cell, name)):
        return ""
    text = f"{_speed(contender):.3g}"
    return text if len(contender["runs"]) == len(_best(cell, "pdxfer")["runs"]) else f"({text})"


def _range(values: list[float]) -> str:
    return f"{min(values):.1f} to {max(values):.1f}"


def _spread(cell: list[dict], *names: str) -> str:
    contender = _best(cell, *names)
    return _range(_figures(contender)) if contender else ""


def _spread_of_ratio(cell: list[dict]) -> str:
    if not (peer := _best(cell, *PEERS)):
        return ""
    turns = zip(_figures(_best(cell, "pdxfer")), _figures(peer), strict=False)
    return _range([ours / theirs for ours, theirs in turns])


def _cpu(cell: list[dict], *names: str) -> str:
    if not (contender := _best(cell, *names)):
        return ""
    sides = (_figures(contender, f"{side}_cpu_s_per_gb") for side in ("prefill", "decode"))
    return ", ".join(f"{median(side):.2f}" for side in sides)


def summary(cell: list[dict]) -> str:
    """One line, with each contender's GB/s and the lanes that pdxfer chose."""
    rates = [f"{name} {rate}" for name in (*TITLES, "checksums") if (rate := _rate(cell, name))]
    lanes = " and ".join(_best(cell, "pdxfer")["runs"][0]["lanes"])
    return f"{', '.join(rates)} GB/s; lane {lanes}"


def print_tables(results: dict) -> None:
    workloads = list(next(iter(results.values())))

    def line(row: str, label: str, text: Callable[..., str], *names: str) -> list[str]:
        return [label, *(text(cell, *names) for cell in results.get(row, {}).values())]

    def each_row(text: Callable[..., str], *names: str) -> list[list[str]]:
        return [line(row, ROWS[row].title, text, *names) for row in results]

    def table(title: str, lines: list[list[str]]) -> None:
        if lines := [cells for cells in lines if any(cells[1:])]:
            print(f"\n| {title} | {' | '.join(workloads)} |\n|---|{'---:|' * len(workloads)}")
            print("\n".join(f"| {' | '.join(cells)} |" for cells in lines))

    table("To the best peer", each_row(_ratio, "pdxfer", *PEERS))
    rates = [
        line(row, f"{ROWS[row].title}: {title}", _rate, name)
        for row in results
        for name, title in TITLES.items()
    ]
    table("GB/s", rates)
    spreads = [
        line("tcp", "pdxfer, GB/s", _spread, "pdxfer"),
        line("tcp", "The best peer, GB/s", _spread, *PEERS),
        line("tcp", "Their ratio in one turn", _spread_of_ratio),
    ]
    table("TCP, lowest to highest", spreads)
    table("To the limit", each_row(_ratio, "pdxfer", "limit"))
    table("Speed kept with checksums", each_row(_ratio, "checksums", "pdxfer"))
    costs = [
        line(row, f"{ROWS[row].title}: {title}", _cpu, *names)
        for row in results
        for title, names in {"pdxfer": ["pdxfer"], "the best peer": PEERS}.items()
    ]
    table("CPU s/GB: prefill, decode", costs)


def draw_chart(results: dict, path: Path) -> None:
    """A panel of bars for each row, and over each workload the limit from its own turns."""
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    # Text stays text and ids stay the same, so that the file is small and changes little.
    rcParams.update(
        {"svg.fonttype": "none", "svg.hashsalt": "pdxfer", "font.sans-serif": ["DejaVu Sans"]}
    )
    colors = {"pdxfer": "#1565c0", "staged": "#ef6c00", "nixl": "#ffb74d", "mooncake": "#8e6bb0"}
    figure, legend = Figure(figsize=(9, 0.6 + 1.8 * len(results)), layout="constrained"), {}
    panels = figure.subplots(len(results), squeeze=False)[:, 0]
    for axes, (row, cells) in zip(panels, results.items(), strict=True):
        first = next(iter(cells.values()))
        names = [name for name in colors if _best(first, name)]
        width = 0.8 / len(names)
        for place, name in enumerate(names):
            lefts = [at - 0.4 + place * width for at in range(len(cells))]
            speeds = [_speed(_best(cell, name)) for cell in cells.values()]
            bars = axes.bar(lefts, speeds, width, align="edge", color=colors[name], clip_on=False)
            legend[name] = bars
            if name == "pdxfer":
                ratios = [_ratio(cell, name, *PEERS, digits=1) for cell in cells.values()]
                axes.bar_label(bars, ratios, color=colors[name], fontsize=9)
        if _best(first, "limit"):
            limits = [_speed(_best(cell, "limit")) for cell in cells.values()]
            lefts, rights = ([at + edge for at in range(len(cells))] for edge in (-0.4, 0.4))
            legend["limit"] = axes.hlines(limits, lefts, rights, ls="--", lw=1, color="gray")
        axes.set_title(ROWS[row].title, loc="left", fontsize=10, fontweight="bold")
        axes.set_xticks(range(len(cells)), list(cells))
        axes.set_ylabel("GB/s")
        axes.margins(x=0.01, y=0.12)
        axes.locator_params(axis="y", nbins=4)
        axes.tick_params(length=0)
        axes.spines[["top", "right"]].set_visible(False)
    names = [name for name in (*colors, "limit") if name in legend]
    labels = TITLES | {"pdxfer": "pdxfer, and its ratio to the best peer", "limit": "The limit"}
    figure.legend(
        [legend[name] for name in names],
        [labels[name] for name in names],
        loc="outside upper center",
        ncols=5,
        frameon=False,
    )
    figure.savefig(path)
    if path.suffix == ".svg":
        path.write_text(_shrunk(path.read_text()))


def _shrunk(svg: str) -> str:
    """Without the date, the groups that only name a part, and digits that nobody can see."""
    svg = re.sub(
        r'<metadata>.*</metadata>| id="\w+_\d+"| transform="rotate\(-0 .*?\)"', "", svg, flags=re.S
    )
    svg = re.sub(r"(\d\.\d)\d{3,}", r"\1", re.sub(r"\s+", " ", svg)).replace("> <", "><")
    return re.sub(r"<g>(<path [^>]*>|<text [^>]*>[^<]*</text>)</g>", r"\1", svg) + "\n"
