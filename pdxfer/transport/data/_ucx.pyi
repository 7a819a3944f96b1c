"""The transfer engine, and its channels over UCX and sockets.

UCX's failures are RuntimeErrors. Arguments are not checked: that is the Python side's job.
"""

import enum
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from pdxfer._native import Executor

_Span = tuple[NDArray[np.int64], int, int]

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
    def transports(self) -> list[tuple[str, str]]:
        """The transport and the device of each way that UCX chose in `connect`."""

    def close(self) -> None: ...

class Channel:
    """For one Sender or Receiver."""

def ucx_channel(
    connection: Connection,
    local_regions: Sequence[Registration] = (),
    remote_keys: Sequence[bytes] = (),
    ring_address: int | None = None,
    slot_bytes: int = 0,
) -> Channel: ...

class SocketThreads:
    def __init__(self, count: int, /) -> None: ...

def socket_channel(
    fds: Sequence[int],
    threads: SocketThreads,
    direct_from: int | None,
    slot_file: tuple[int, int] | None,
) -> Channel:
    """Takes over the descriptors, also if it fails.

    `slot_file` is the memfd and the address of prefill's slots.
    """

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

class RouteTable:
    def __init__(
        self,
        src_table: int,
        src_block_rows: int,
        dst_block_rows: int,
        ratio: int,
        opaque: bool,
        is_state: bool,
        dcp_rank: int,
        dcp_size: int,
        interleave: int,
    ) -> None: ...

class Piece:
    def __init__(
        self,
        copy: Sequence[int],
        layer: int,
        table: int,
        kind: int = 0,
        src_region: int = 0,
        dst_region: int = 0,
    ) -> None: ...

class Source:
    def __init__(
        self, engine: Engine, id_counts: Sequence[int], layers: int, tokens: int, /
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

class SumKind(enum.Enum):
    none = 0
    legacy = 1
    xxh3 = 2

class LinkParts:
    def __init__(
        self,
        pieces: Sequence[Piece],
        tables: Sequence[RouteTable],
        ring_slots: int,
        slot_bytes: int,
        sum: SumKind,
        scratch: int,
        scratch_bytes: int,
    ) -> None: ...

class _Link:
    @property
    def id(self) -> int: ...
    def stop(self, leg: int, /) -> None: ...
    def close(self) -> None: ...

class Sender(_Link):
    def __init__(
        self,
        engine: Engine,
        executor: Executor,
        channel: Channel,
        parts: LinkParts,
        remote_regions: Sequence[tuple[int, int | None]],
        lane_rules: Sequence[tuple[Lane, int | None]],
        staging: int,
        frame_bytes: int,
        /,
    ) -> None: ...
    def start(self, source: Source, leg: int, spans: Sequence[_Span], /) -> Send: ...

class Receiver(_Link):
    def __init__(
        self,
        engine: Engine,
        executor: Executor,
        channel: Channel,
        parts: LinkParts,
        ring_address: int,
        ring_on_gpu: bool,
        /,
    ) -> None: ...
    def start(self, leg: int, spans: Sequence[_Span], /) -> Grant: ...
