"""UCX and the transfer engine.

UCX's failures are RuntimeErrors. Arguments are not checked: that is the Python side's job.
"""

import enum
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from pdxfer._native import Executor

def version() -> str: ...

class Context:
    def __init__(
        self, settings: Mapping[str, str], tcp_addresses: Mapping[str, str], any_route: bool, /
    ) -> None: ...
    def describe(self) -> str: ...

class Registration:
    def __init__(self, context: Context, address: int, size: int, on_gpu: bool, /) -> None: ...
    def key(self) -> bytes: ...

class Connection:
    """Not to be called once a Sender or Receiver has it."""

    def __init__(self, context: Context, /) -> None: ...
    def address(self) -> bytes: ...
    def connect(self, address: bytes, /) -> None: ...
    def close(self) -> None: ...

class Lane(enum.Enum):
    mapped = 0
    put = 1
    packed = 2

class EventKind(enum.Enum):
    connected = 0
    broken = 1
    violated = 2
    closed = 3
    stopped = 4
    landed = 5
    corrupt = 6

class Event:
    kind: EventKind
    link: int
    leg: int
    text: str
    piece: int

class Engine:
    @property
    def events_fd(self) -> int: ...
    def take_events(self) -> list[Event]: ...
    def hurry(self) -> None:
        """Has it look at once at the layers that it would find after its nap."""

    def shut_down(self) -> None: ...
    def close_descriptors(self) -> None: ...

class Extent:
    def __init__(
        self,
        transfer: int,
        dst_ids: Sequence[NDArray[np.int64]],
        starts: Sequence[int],
        end: int,
        /,
    ) -> None: ...

class Source:
    def __init__(
        self,
        engine: Engine,
        tables: int,
        layers: int,
        tokens: int,
        block_size: int,
        opaque: bool,
        /,
    ) -> None: ...
    def set_ids(self, table: int, first: int, ids: NDArray[np.int64], /) -> None: ...
    def give(self, layer: int, start: int, end: int, event: int, /) -> bool: ...
    def reached(self) -> list[int]: ...

class Send:
    @property
    def written(self) -> bool: ...
    @property
    def busy_seconds(self) -> float: ...
    @property
    def bytes(self) -> list[int]:
        """By lane."""

    @property
    def began(self) -> list[float]:
        """By layer, on time.monotonic(); 0 for a layer with nothing to send."""

    @property
    def ended(self) -> list[float]: ...

class Grant:
    def watch(self, layer: int, /) -> bool:
        """Whether the layer has landed. If not, an event follows when it does."""

    @property
    def complete(self) -> bool: ...
    @property
    def bytes(self) -> list[int]: ...
    @property
    def landed_at(self) -> list[float]: ...

class LinkParts:
    def __init__(
        self,
        connection: Connection,
        pieces: NDArray[np.int64],
        block_sizes: tuple[int, int],
        ring: tuple[int, int],
        scratch: int,
        /,
    ) -> None: ...

class _Link:
    @property
    def id(self) -> int: ...
    def stop(self, transfer: int, /) -> None: ...
    def close(self) -> None: ...

class Sender(_Link):
    def __init__(
        self,
        engine: Engine,
        executor: Executor,
        parts: LinkParts,
        local_regions: Sequence[Registration],
        remote_regions: Sequence[tuple[bytes, int, int | None]],
        staging: int,
        /,
    ) -> None: ...
    def start(self, source: Source, extent: Extent, lanes: Sequence[Lane], /) -> Send: ...

class Receiver(_Link):
    def __init__(
        self, engine: Engine, executor: Executor, parts: LinkParts, ring_address: int, /
    ) -> None: ...
    def start(self, extent: Extent, /) -> Grant: ...
