"""The other end of a line, from its hello until nothing of it is left."""

import time
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from pdxfer.errors import PdxferError
from pdxfer.transport.control.channel import ControlConnection
from pdxfer.transport.data.local_socket import LocalListener
from pdxfer.transport.wire.messages import LaneChoice, Message, Transport, encode
from pdxfer.transport.wire.routes import Rank, Route


class Link(Protocol):
    """One end of the data path."""

    def close(self) -> None:
        """Frees what it holds. The engine has closed its end, or never had it."""


LinkT = TypeVar("LinkT", bound=Link)
LegT = TypeVar("LegT")


@dataclass(frozen=True)
class Negotiated:
    """What the two hellos agree on."""

    rank: Rank
    route: Route
    transport: Transport
    lane: LaneChoice
    checksums: bool
    rendezvous: str | None


class Peer(Generic[LinkT, LegT]):
    def __init__(self, line: ControlConnection, name: str) -> None:
        self.line, self.name = line, name
        self.terms: Negotiated | None = None
        self.link: LinkT | None = None
        self.has_begun_link = False
        self.connected = False
        self.error: PdxferError | None = None
        """Why it was dropped."""
        self.legs: dict[int, LegT] = {}
        """Those that have not settled, by transfer."""
        self.last_transfer = 0
        self.rendezvous: LocalListener | None = None
        self.waiters = 0
        """Callers and requests that wait for it to answer, other than through a leg."""
        self.idle_since = time.monotonic()
        self.deadline: tuple[float, PdxferError] | None = None
        """When to drop it, and why, unless it has gone by then."""

    def __str__(self) -> str:
        return self.name

    @property
    def has_no_data(self) -> bool:
        """Whether it is a rank with which this one has no data to exchange."""
        return self.terms is not None and not self.terms.route

    @property
    def rank(self) -> Rank:
        assert self.terms, "only a peer that has said hello has a rank"
        return self.terms.rank

    def close_rendezvous(self) -> None:
        if self.rendezvous:
            self.rendezvous.close()
            self.rendezvous = None

    def send(self, message: Message) -> None:
        self.line.send(encode(message))
