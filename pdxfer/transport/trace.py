"""Each layer's compute and transfer, as a timeline that ui.perfetto.dev opens."""

import fcntl
import itertools
import json
import logging
import os
import secrets
import socket
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TextIO

from pdxfer.checks import user_path
from pdxfer.errors import InvalidArgument

log = logging.getLogger(__name__)

MAX_SPANS = 1 << 18
Event = dict[str, Any]


class Span(NamedTuple):
    """Times are on time.monotonic()."""

    request_id: str
    track: str
    layer: int
    start: float
    end: float


class Trace:
    """Keeps a role's latest spans, and adds them to a file that other roles may share."""

    def __init__(self, path: str | os.PathLike[str], role: str) -> None:
        self._role = role
        self._spans: deque[Span] = deque(maxlen=MAX_SPANS)
        self._path = user_path("trace", path).absolute()
        try:
            with self._locked() as file:
                _read(file)
        except (OSError, ValueError) as error:
            raise InvalidArgument(f"trace is {path}, which cannot be added to: {error}") from None

    def add(self, request_id: str, track: str, layer: int, start: float, end: float) -> None:
        """Thread-safe."""
        self._spans.append(Span(request_id, track, layer, start, end))

    def add_transfer(
        self, request_id: str, peer: str, starts: Iterable[float], ends: Sequence[float]
    ) -> None:
        """Takes times by layer. Perfetto wants no overlap, so each starts after the one before."""
        track, reached = f"transfer, {peer}", 0.0
        for end, start, layer in sorted(zip(ends, starts, itertools.count(), strict=False)):
            if end:
                self.add(request_id, track, layer, min(max(start, reached), end), end)
                reached = end

    def save(self) -> None:
        if not self._spans:
            return
        try:
            with self._locked() as file:
                text = json.dumps({"traceEvents": [*_read(file), *self._events()]})
                file.truncate(0)
                file.write(text)
        except (OSError, ValueError) as error:
            log.warning("The trace was not written to %s: %s", self._path, error)

    def _locked(self) -> TextIO:
        file = self._path.open("a+")
        fcntl.flock(file, fcntl.LOCK_EX)
        return file

    def _events(self) -> Iterator[Event]:
        # Real pids repeat across hosts, and among the roles of one process.
        pid, tids = secrets.randbits(30), dict[tuple[str, str], int]()
        name = f"{self._role} on {socket.gethostname()}, pid {os.getpid()}"
        yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}
        to_wall_clock = time.time() - time.monotonic()
        for request_id, track, layer, start, end in self._spans.copy():
            is_new = (request_id, track) not in tids
            where = {"pid": pid, "tid": tids.setdefault((request_id, track), pid + len(tids) + 1)}
            if is_new:
                title = {"name": f"{request_id}: {track}"}
                yield {"ph": "M", "name": "thread_name", **where, "args": title}
            first, last = (round((at + to_wall_clock) * 1e6) for at in (start, end))
            yield {
                "ph": "X",
                "name": f"layer {layer}",
                "cat": f"{self._role} {track.partition(',')[0]}",
                **where,
                "ts": first,
                "dur": last - first,
                "args": {"request": request_id, "layer": layer},
            }


def read_spans(path: str | os.PathLike[str]) -> list[Span]:
    """A file's spans, in seconds of the wall clock, on tracks such as "prefill compute"."""
    with user_path("trace", path).open() as file:
        return [
            Span(
                request_id=event["args"]["request"],
                track=event["cat"],
                layer=event["args"]["layer"],
                start=event["ts"] / 1e6,
                end=(event["ts"] + event["dur"]) / 1e6,
            )
            for event in _read(file)
            if event["ph"] == "X"
        ]


def start_afresh(path: str | os.PathLike[str]) -> None:
    """Empties a file, so that it will hold one run."""
    try:
        user_path("trace", path).write_text("")
    except OSError as error:
        raise InvalidArgument(f"The trace cannot be written to {path}: {error}") from None


def _read(file: TextIO) -> list[Event]:
    file.seek(0)
    content = json.loads(file.read().strip() or '{"traceEvents": []}')
    if not isinstance(content, dict) or not isinstance(events := content.get("traceEvents"), list):
        raise ValueError("it holds something other than a trace")
    return events
