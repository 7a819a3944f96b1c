"""How much host memory a rank may take for its host pools."""

import contextlib
import hashlib
import os
import re
import secrets
import socket
import threading
from collections.abc import Iterator
from pathlib import Path

from pdxfer.cache.parsing import parse_size, whole_number
from pdxfer.errors import OutOfMemory

_USUAL_RESERVE = 10 << 30
_MOST_RESERVED_FRACTION = 8
# By file system type: the files with limits, the file with the usage, and the part of the usage
# that the kernel takes back without harm.
_CGROUP_FILES = {
    "cgroup2": (("memory.max", "memory.high"), "memory.current", "inactive_file"),
    "cgroup": (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_inactive_file"),
}
_PROC = Path("/proc")


class HostBudget:
    """One snapshot of the memory that a rank may take. Pools that are given it book against it.

    `reserve` is left for everything else: 10 GiB, or an eighth of the machine or cgroup if that is
    less. The rest is split among the host's `ranks`, which default to $LOCAL_WORLD_SIZE, or to 1.
    """

    def __init__(self, reserve: int | str | None = None, ranks: int | None = None) -> None:
        capacity, available = memory_limits()
        if reserve is None:
            reserve = min(_USUAL_RESERVE, capacity // _MOST_RESERVED_FRACTION)
        self._reserve = parse_size(reserve, "reserve")
        self._ranks = whole_number("ranks", local_ranks(1) if ranks is None else ranks, 1)
        # A rank that starts late sees the others' pools as used. It takes its share of what the
        # first one saw, so that the order in which they start does not matter.
        self._host_available = max([available, *_announced()])
        share = min(
            (self._host_available - self._reserve) // self._ranks, available - self._reserve
        )
        self._available = available
        self._left = max(share, 0)
        self._lock = threading.Lock()

    @property
    def bytes_left(self) -> int:
        return self._left

    def _book(self, nbytes: int) -> "Booking":
        with self._lock:
            if nbytes > self._left:
                raise OutOfMemory(
                    f"The host pool needs {nbytes:,} bytes, and this rank may take {self._left:,} "
                    f"({self._available:,} are available, {self._reserve:,} are reserved, and the "
                    f"host has {self._ranks} ranks). Ask for less, or give it a HostBudget with a "
                    "smaller reserve."
                )
            self._left -= nbytes
        return Booking(self, nbytes)


class Booking:
    """One pool's bytes. While it lasts, ranks that start later can read its budget's snapshot."""

    def __init__(self, budget: HostBudget, nbytes: int) -> None:
        self._budget, self._nbytes = budget, nbytes
        # The name of an abstract socket is public and ends with its process. Nobody can connect.
        self._notice = socket.socket(socket.AF_UNIX)
        with contextlib.suppress(OSError):
            self._notice.bind(
                f"\0{_notice_prefix()}{budget._host_available}-{secrets.token_hex(8)}"
            )

    def close(self) -> None:
        self._notice.close()
        with self._budget._lock:
            self._budget._left += self._nbytes
            self._nbytes = 0


def local_ranks(otherwise: int) -> int:
    """The ranks on this host, where a launcher such as torchrun has said so."""
    told = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(int(told), 1) if told.isdecimal() else otherwise


def memory_limits(proc: Path = _PROC) -> tuple[int, int]:
    """The bytes that this process could have in all, and those that it can still get."""
    machine = _table(proc / "meminfo")
    capacity, available = machine["MemTotal:"] << 10, machine["MemAvailable:"] << 10
    for folder, kind in _cgroups(proc):
        limit_files, usage_file, reclaimable = _CGROUP_FILES[kind]
        for limit_file in limit_files:
            if (limit := _number(folder / limit_file)) is not None:
                used = _number(folder / usage_file) or 0
                used -= _table(folder / "memory.stat").get(reclaimable, 0)
                capacity = min(capacity, limit)
                available = min(available, max(limit - max(used, 0), 0))
    return capacity, available


def _cgroups(proc: Path) -> Iterator[tuple[Path, str]]:
    """The folder of this process's memory cgroup, and those of its visible ancestors."""
    paths = {}
    for line in _text(proc / "self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in _text(proc / "self/mountinfo").splitlines():
        mount, _, filesystem = line.partition(" - ")
        kind, *_, options = filesystem.split()
        if kind in paths and (kind == "cgroup2" or "memory" in options.split(",")):
            root, top = (Path(_unescape(field)) for field in mount.split()[3:5])
            # In a container the mount is often the cgroup itself, under another name.
            inner = paths[kind].relative_to(root) if paths[kind].is_relative_to(root) else Path()
            yield from ((top / folder, kind) for folder in (inner, *inner.parents))


def _announced() -> list[int]:
    sockets = _text(_PROC / "net/unix")
    return [int(found) for found in re.findall(f"@{_notice_prefix()}([0-9]+)-", sockets)]


def _notice_prefix() -> str:
    """Ranks in another cgroup have another budget."""
    cgroup = hashlib.sha256(_text(_PROC / "self/cgroup").encode()).hexdigest()[:16]
    return f"pdxfer-budget-{cgroup}-"


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field)


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _number(path: Path) -> int | None:
    text = _text(path).strip()
    return int(text) if text.isdecimal() else None


def _table(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, _text(path).splitlines())}
