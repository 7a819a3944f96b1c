"""Ordered frames to and from one peer, and word when it is gone."""

from abc import ABC, abstractmethod
from typing import Protocol

from pdxfer.errors import PdxferError
from pdxfer.transport.control.reactor import Reactor
from pdxfer.transport.control.sockets import QUEUED_FRAMES, Reader

GONE = "has gone, or stopped answering."
NOT_READING = f"has left {QUEUED_FRAMES} messages unread."


class Handler(Protocol):
    def on_frame(self, connection: "ControlConnection", frame: bytes) -> None: ...
    def on_lost(
        self, connection: "ControlConnection", kind: type[PdxferError], why: str
    ) -> None: ...


class ControlConnection(ABC):
    """It is never resumed: a peer that comes back has a new one. It runs under the role's lock."""

    def __init__(self, reactor: Reactor, handler: Handler, reader: Reader | None) -> None:
        self.peer_host = ""
        self.is_open = True
        """False once it is lost or closed."""
        self._reactor, self._reader = reactor, reader
        self._handler: Handler | None = handler

    @abstractmethod
    def send(self, frame: bytes) -> None:
        """Never blocks and never raises. A failure comes later, as the loss of the connection."""

    def close(self) -> None:
        # Old requests still refer to their connections, and must not keep a pool alive.
        self.is_open, self._handler = False, None

    def _lose(self, kind: type[PdxferError], why: str) -> None:
        def report() -> None:
            if self._reader:
                self._reader.read(QUEUED_FRAMES)  # Its last words come first.
            if self._handler:
                self._handler.on_lost(self, kind, why)

        if self.is_open:
            self.is_open = False
            self._reactor.soon(report)
