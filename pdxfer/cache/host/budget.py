"""How much host memory a rank may take for its host pools."""

import contextlib
import hashlib
import os
import re
import secrets
import socket
import threading
from pathlib import Path

from pdxfer.cache.memory.limits import memory_limits, text_of
from pdxfer.checks import parse_size, whole_number
from pdxfer.errors import OutOfMemory

_USUAL_RESERVE = 10 << 30
_MOST_RESERVED_FRACTION = 8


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
        """What the pools that are open have not booked."""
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
        self._announcement = socket.socket(socket.AF_UNIX)
        with contextlib.suppress(OSError):
            self._announcement.bind(
                f"\0{_announcement_prefix()}{budget._host_available}-{secrets.token_hex(8)}"
            )

    def close(self) -> None:
        self._announcement.close()
        with self._budget._lock:
            self._budget._left += self._nbytes
            self._nbytes = 0


def local_ranks(otherwise: int) -> int:
    """The ranks on this host, where a launcher such as torchrun has said so."""
    told = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(int(told), 1) if told.isdecimal() else otherwise


def _announced() -> list[int]:
    """The available bytes that the budgets of this host's open pools saw when they were made."""
    sockets = text_of(Path("/proc/net/unix"))
    return [int(found) for found in re.findall(f"@{_announcement_prefix()}([0-9]+)-", sockets)]


def _announcement_prefix() -> str:
    """Ranks in another cgroup have another budget."""
    cgroup = hashlib.sha256(text_of(Path("/proc/self/cgroup")).encode()).hexdigest()[:16]
    return f"pdxfer-budget-{cgroup}-"
