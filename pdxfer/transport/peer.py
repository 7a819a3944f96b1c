"""One other rank, from its hello until nothing of it is left."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from pdxfer.errors import PdxferError
from pdxfer.transport.control.addresses import Address
from pdxfer.transport.control.connection import ControlConnection
from pdxfer.transport.data.chosen_path import ChosenPath
from pdxfer.transport.data.local_socket import LocalListener
from pdxfer.transport.wire.messages import LaneChoice, Message, Transport, encode
from pdxfer.transport.wire.routes import Rank, Route
from pdxfer.waiting import Signal


class Link(Protocol):
    """One end of the data path."""

    @property
    def path(self) -> ChosenPath:
        """It is known by the time that the peer is connected."""

    def close(self) -> None:
        """Frees what it holds. The engine has closed its end, or never had it."""


LinkT = TypeVar("LinkT", bound=Link)
LegT = TypeVar("LegT")


@dataclass(frozen=True)
class Negotiated:
    """What the two hellos agree on. `rank` is the peer's."""

    rank: Rank
    route: Route
    transport: Transport
    lane: LaneChoice
    checksums: bool
    rendezvous: str | None
    peer_knows: frozenset[str] = frozenset()
    peer_on_gpu: bool = False
    peer_has_card: bool = False

    @property
    def may_use_sockets(self) -> bool:
        return self.transport != "rdma" and self.lane != "put" and "sockets" in self.peer_knows


class Peer(Generic[LinkT, LegT]):
    """Everything here is read and changed under the role's lock."""

    def __init__(
        self,
        connection: ControlConnection,
        name: str,
        dispose: Callable[[Link], None],
        address: Address | None = None,
    ) -> None:
        self.connection, self.name, self._dispose = connection, name, dispose
        self.address = address
        """Where this role dialled it, or None if it dialled this role."""
        self.negotiated: Negotiated | None = None
        """None until it has said hello."""
        self.has_no_data = False
        """Whether its heads and layers are all others than this rank's, so that no link is made."""
        self.listener: LocalListener | None = None
        """Where a decode on this host can reach this prefill, until the link is made."""
        self.local_host: str | None = None
        """The address of this host that it called, if it called one in particular."""
        self.link: LinkT | None = None
        self.probe_offset: int | None = None
        """Where in decode's GPU memory the mapping is tried, once that has been asked for."""
        self.has_begun_link = False
        self.connected = False
        """Whether a request could start moving at once."""
        self.error: PdxferError | None = None
        """Why it was dropped."""
        self.changed = Signal()
        """Fires when it becomes connected, and when it is dropped."""
        self.legs: dict[int, LegT] = {}
        """Legs to this peer that may still read or write blocks, by leg number."""
        self.last_leg_number = 0
        self.waiters = 0
        """How many callers and requests wait for it to answer, other than through a leg."""
        self.wanted_at = time.monotonic()
        """When somebody last waited for it. One that never answers is dropped a time-out later."""
        self.drop_at: tuple[float, PdxferError] | None = None
        """When to drop it, and why, unless it has gone by then."""

    def __str__(self) -> str:
        return self.name

    @property
    def rank(self) -> Rank:
        assert self.negotiated, "only a peer that has said hello has a rank"
        return self.negotiated.rank

    def send(self, message: Message) -> None:
        """Never blocks and never raises. A failure comes later, as the loss of the peer."""
        self.connection.send(encode(message))

    def close_listener(self) -> None:
        if self.listener:
            self.listener.close()
            self.listener = None

    def close_link(self) -> None:
        """Frees the link's memory. Nothing may be able to read or write through it any more."""
        link, self.link = self.link, None
        if link:
            self._dispose(link)


AnyPeer = Peer[Any, Any]
