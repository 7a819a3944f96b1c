"""How much memory the machine and this process's cgroups allow."""

import re
from collections.abc import Iterator
from pathlib import Path

# By file system type: the files with limits, the file with the usage, and the part of the usage
# that the kernel takes back without harm.
_CGROUP_FILES = {
    "cgroup2": (("memory.max", "memory.high"), "memory.current", "inactive_file"),
    "cgroup": (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_inactive_file"),
}


def memory_limits(proc: Path = Path("/proc")) -> tuple[int, int]:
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
    for line in text_of(proc / "self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in text_of(proc / "self/mountinfo").splitlines():
        mount, _, filesystem = line.partition(" - ")
        kind, *_, options = filesystem.split()
        if kind in paths and (kind == "cgroup2" or "memory" in options.split(",")):
            root, top = (Path(_unescape(field)) for field in mount.split()[3:5])
            # In a container the mount is often the cgroup itself, under another name.
            inner = paths[kind].relative_to(root) if paths[kind].is_relative_to(root) else Path()
            yield from ((top / folder, kind) for folder in (inner, *inner.parents))


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field)


def text_of(path: Path) -> str:
    """Empty where this kernel has no such file."""
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _number(path: Path) -> int | None:
    text = text_of(path).strip()
    return int(text) if text.isdecimal() else None


def _table(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, text_of(path).splitlines())}
