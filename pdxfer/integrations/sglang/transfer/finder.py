"""Finds the prefill ranks that have a request, without ever making decode's scheduler wait."""

import math
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import zmq

from pdxfer.errors import InvalidArgument, PeerUnreachable, ProtocolError, Timeout
from pdxfer.integrations._transfer_settings import TransferSettings
from pdxfer.integrations.sglang.transfer.directory import (
    MAX_ROOMS_ASKED,
    Ask,
    DirectoryClient,
    Server,
)
from pdxfer.transport.control.addresses import Address, ip_of

# Clients name the directories, so there could be any number of them.
_MAX_DIRECTORIES = 256
_ASK_EVERY_SECONDS = 0.002
_ASK_AGAIN_SECONDS = 1.0
_HANDSHAKE_SECONDS = 0.5


@dataclass
class Search:
    """One request's search. `replica` is None unless the request names one."""

    directory: Address
    room: int
    replica: int | None
    began_at: float = field(default_factory=time.monotonic)


@dataclass
class Found:
    """The ranks of the replica that has a request, and the HTTP address of their server."""

    ranks: list[str]
    http_address: Address
    replica: int | None
    """None if the server has only one."""


@dataclass
class _DirectoryState:
    """What one directory has said, and the state of the question to it."""

    client: DirectoryClient | None = None
    server: Server | None = None
    addresses: list[Address] = field(default_factory=list)
    replicas: dict[int, int] = field(default_factory=dict)
    rooms_to_ask: set[int] = field(default_factory=set)
    asked_at: float = -math.inf
    answered_at: float = -math.inf
    """When the last answered question was asked. The answer is known to be no older than that."""
    dialling_since: float | None = None
    refused_at: float = -math.inf

    def hang_up(self) -> None:
        if self.client:
            self.client.close()
        self.client, self.dialling_since, self.asked_at = None, None, -math.inf


class Finder:
    """Asks directories for their ranks, and remembers the answers."""

    def __init__(self, settings: TransferSettings, is_connected: Callable[[str], bool]) -> None:
        self._settings, self._is_connected = settings, is_connected
        self._known = OrderedDict[Address, _DirectoryState]()

    def find(self, search: Search) -> Found | None:
        """None until the ranks are known. Raises if they never will be."""
        self._settings.check_allowed(search.directory)
        known = self._known.setdefault(search.directory, _DirectoryState())
        self._known.move_to_end(search.directory)
        if len(self._known) > _MAX_DIRECTORIES:
            self._known.popitem(last=False)[1].hang_up()
        try:
            self._read_answer(search.directory, known)
            if found := self._found(search, known):
                return found
            self._ask(search, known)
        except zmq.ZMQError as error:
            known.hang_up()
            raise PeerUnreachable(f"{search.directory} cannot be dialled: {error}.") from None
        except ProtocolError:
            known.hang_up()
            raise
        self._check_time(search, known)
        return None

    def forget(self, directory: Address) -> None:
        """A failure may mean that the server has restarted with other ranks."""
        if known := self._known.get(directory):
            known.server = None

    def _found(self, search: Search, known: _DirectoryState) -> Found | None:
        if not (server := known.server):
            return None
        replica = search.replica if server.replicas > 1 else 0
        if replica is None and server.follows_rooms:
            replica = search.room % server.replicas
        if replica is None and (replica := known.replicas.pop(search.room, None)) is None:
            known.rooms_to_ask.add(search.room)
            return None
        size = server.ranks_in_replica
        addresses = known.addresses[replica * size : (replica + 1) * size] if replica >= 0 else []
        ranks = list(map(str, addresses))
        # An answer from before the request still holds if the ranks' connections do.
        if known.answered_at < search.began_at and not (
            ranks and all(map(self._is_connected, ranks))
        ):
            return None
        if not ranks:
            raise InvalidArgument(
                f"The request names prefill's data-parallel rank {replica}, and {search.directory} "
                f"has {server.replicas}."
            )
        for address in addresses:
            self._settings.check_allowed(address)
        http_address = replace(search.directory, port=server.http_port)
        return Found(ranks, http_address, replica if server.replicas > 1 else None)

    def _read_answer(self, directory: Address, known: _DirectoryState) -> None:
        if not known.client or not (answer := known.client.receive()):
            return
        known.answered_at, known.server = known.asked_at, None
        # Rooms that nobody came back for are dropped. Anybody who still waits asks again.
        known.replicas = answer.replicas
        if (server := answer.server) and len(answer.addresses) == server.ranks:
            known.addresses = [_as_dialled(text, directory) for text in answer.addresses]
            known.server = server
            if server.replicas == 1 or server.follows_rooms:
                known.hang_up()

    def _ask(self, search: Search, known: _DirectoryState) -> None:
        now, options = time.monotonic(), self._settings.options
        is_answered = known.answered_at >= known.asked_at
        if now < known.asked_at + (_ASK_EVERY_SECONDS if is_answered else _ASK_AGAIN_SECONDS):
            return
        if known.refused_at >= search.began_at:
            return
        known.client = known.client or DirectoryClient(search.directory, options.key)
        if known.client.send(Ask(rooms=list(known.rooms_to_ask)[:MAX_ROOMS_ASKED])):
            known.asked_at, known.dialling_since = now, None
            known.rooms_to_ask.clear()
            return
        known.dialling_since = known.dialling_since or now
        timeout = options.timeout if options.refused_timeout is None else options.refused_timeout
        if now > known.dialling_since + timeout + _HANDSHAKE_SECONDS:
            known.hang_up()
            known.refused_at = now

    def _check_time(self, search: Search, known: _DirectoryState) -> None:
        settings, now = self._settings, time.monotonic()
        if known.refused_at >= search.began_at:
            raise PeerUnreachable(
                f"No directory of ranks answers at {search.directory}. Is that prefill up, with "
                "pdxfer as its back end, a `listen` that reaches here, and the same key?"
            )
        if now > max(search.began_at, known.answered_at) + settings.timeout:
            known.hang_up()
            raise Timeout(f"{search.directory} has not answered in {settings.timeout:g} s.")
        if now > search.began_at + settings.prefill_timeout:
            lacks = f"has no request in room {search.room}" if known.server else "lacks some ranks"
            raise Timeout(f"{search.directory} {lacks} after {settings.prefill_timeout:g} s.")


def _as_dialled(text: str, directory: Address) -> Address:
    """A rank that listens on every interface of the directory's host is reached as that is."""
    try:
        address = Address.parse(text)
        is_anywhere = address.is_number and ip_of(address.host).is_unspecified
    except (InvalidArgument, ValueError):
        raise ProtocolError(f"{directory} lists {text!r:.80}, which is no address.") from None
    return replace(address, host=directory.host) if is_anywhere else address
