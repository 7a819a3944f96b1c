"""Draws a trace's last request in the terminal."""

from collections.abc import Sequence

from rich.table import Table
from rich.text import Text

from pdxfer.transport.trace import Span

_COLUMNS = 56
_ROWS = {
    "prefill compute": ("Prefill computes", "cyan"),
    "prefill transfer": ("Prefill sends", "magenta"),
    "decode transfer": ("Decode has", "green"),
}


def draw(spans: Sequence[Span]) -> Table:
    """Compute alternates two shades from layer to layer. Decode's row rises as layers land."""
    spans = [span for span in spans if span.track in _ROWS]
    last = max(spans, key=lambda span: span.end)
    spans = [span for span in spans if span.request_id == last.request_id]
    began = min(span.start for span in spans)
    seconds = max(last.end - began, 1e-6)

    def column(time: float) -> int:
        return min(int((time - began) / seconds * _COLUMNS), _COLUMNS - 1)

    table = Table.grid(padding=(0, 2))
    for track, (label, style) in _ROWS.items():
        cells, own = [" "] * _COLUMNS, [span for span in spans if span.track == track]
        for done, span in enumerate(sorted(own, key=lambda span: span.end), 1):
            if track == "decode transfer":
                first, end, mark = column(span.end), _COLUMNS, "▁▂▃▄▅▆▇█"[7 * done // len(own)]
            else:
                first, end, mark = column(span.start), column(span.end) + 1, "█▒"[span.layer % 2]
            cells[first:end] = mark * (end - first)
        table.add_row(Text(label, "dim"), Text("".join(cells), style))
    table.add_row("", Text(f"0{f'{seconds * 1e3:,.1f} ms':>{_COLUMNS - 1}}", "dim"))
    return table
