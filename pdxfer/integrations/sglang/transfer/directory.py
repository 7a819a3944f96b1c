"""The directory of a prefill server's ranks, which listens on SGLang's bootstrap port.

It speaks ZeroMQ with the same key as the ranks do. Each message is one frame of JSON.
"""

import contextlib
import functools
import logging
import threading
from collections import OrderedDict
from typing import Annotated, Any, Literal, Self

import zmq
from pydantic import BaseModel, Field, TypeAdapter, ValidationError, model_validator
from sglang.srt.disaggregation.base.conn import BaseKVBootstrapServer

from pdxfer.cache.layout.shard import MAX_RANKS
from pdxfer.errors import AddressUnavailable, ProtocolError
from pdxfer.integrations.sglang.transfer.settings import read_settings
from pdxfer.transport.control.addresses import Address
from pdxfer.transport.control.auth import SharedKey

log = logging.getLogger(__name__)

MAX_SERVER_RANKS = 4096
MAX_ROOMS_ASKED = 1024
_MAX_ROOMS_KEPT = 1 << 16
_MAX_QUESTION_BYTES = 64 << 10
_MAX_ANSWER_BYTES = 2 << 20
_QUEUED_QUESTIONS = 16
_QUEUED_BY_A_CLIENT = 4096

_Index = Annotated[int, Field(ge=0, lt=MAX_SERVER_RANKS)]
_Room = Annotated[int, Field(ge=0, lt=1 << 64)]


class Server(BaseModel):
    """What every rank of a prefill server says of it. A replica is one data-parallel rank."""

    replicas: int = Field(ge=1, le=MAX_SERVER_RANKS)
    ranks_in_replica: int = Field(ge=1, le=MAX_RANKS * MAX_RANKS)
    follows_rooms: bool
    """Whether a request goes to the replica `room % replicas`, unless it names another."""
    http_port: int = Field(ge=0, le=65535)

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if self.ranks > MAX_SERVER_RANKS:
            raise ValueError(f"A server has {self.ranks} ranks, over {MAX_SERVER_RANKS}.")
        return self

    @property
    def ranks(self) -> int:
        return self.replicas * self.ranks_in_replica


class Register(BaseModel):
    """A rank of prefill says where it listens."""

    kind: Literal["register"] = "register"
    server: Server
    rank: _Index
    """Ranks are numbered through all replicas, one replica after another."""
    address: str = Field(max_length=300)


class Announce(BaseModel):
    """Says which replica has a request, where that does not follow from its room."""

    kind: Literal["announce"] = "announce"
    room: _Room
    replica: _Index


class Ask(BaseModel):
    """A decode asks for the ranks, and for the replicas that have these rooms."""

    kind: Literal["ask"] = "ask"
    rooms: list[_Room] = Field(max_length=MAX_ROOMS_ASKED)


class Answer(BaseModel):
    """The directory's reply to a Register or an Ask."""

    server: Server | None
    addresses: list[str] = Field(max_length=MAX_SERVER_RANKS)
    """The addresses of all ranks, in order. It is empty until all have registered."""
    replicas: dict[_Room, _Index] = Field(max_length=MAX_ROOMS_ASKED)
    """The replica of each room in the question that has been announced."""


_Question = Register | Announce | Ask
_QUESTIONS = TypeAdapter[_Question](Annotated[_Question, Field(discriminator="kind")])


class Directory(BaseKVBootstrapServer):
    """Runs in prefill's HTTP process, on the host of `listen` rather than on SGLang's `host`."""

    def __init__(self, host: str, port: int) -> None:
        settings = read_settings()
        address = settings.options.check_may_listen(Address(settings.listen.host, port))
        self._server: Server | None = None
        self._addresses: dict[int, str] = {}
        self._replicas = OrderedDict[int, int]()
        self._context = zmq.Context()
        self._socket = socket = self._context.socket(zmq.ROUTER)
        socket.ipv6, socket.linger, socket.maxmsgsize = address.is_ipv6, 0, _MAX_QUESTION_BYTES
        socket.sndhwm = socket.rcvhwm = _QUEUED_QUESTIONS
        socket.heartbeat_ivl = socket.heartbeat_timeout = 30_000  # drops clients that vanished
        if settings.options.key:
            settings.options.key.secure_listener(socket)
        try:
            socket.bind(str(address))
        except zmq.ZMQError as error:
            self._context.destroy()
            raise AddressUnavailable(
                f"The directory of ranks cannot listen on {address}: {error}. Give each prefill "
                "on a host its own --disaggregation-bootstrap-port."
            ) from None
        threading.Thread(target=self._serve, name="pdxfer-directory", daemon=True).start()

    def close(self) -> None:
        self._context.term()

    def _serve(self) -> None:
        try:
            while True:
                client, *frames = self._socket.recv_multipart()
                try:
                    answer = self._answer(_QUESTIONS.validate_json(frames[-1]))
                except ValidationError as error:
                    log.debug("The directory ignores a message: %s", error)
                    continue
                if answer:
                    self._socket.send_multipart([client, answer.model_dump_json().encode()])
        except zmq.ContextTerminated:
            self._socket.close()

    def _answer(self, question: _Question) -> Answer | None:
        replicas = {}
        if isinstance(question, Announce):
            self._replicas.pop(question.room, None)
            self._replicas[question.room] = question.replica
            if len(self._replicas) > _MAX_ROOMS_KEPT:
                self._replicas.popitem(last=False)
            return None
        if isinstance(question, Register):
            self._server = self._server or question.server
            if question.rank < self._server.ranks:
                self._addresses[question.rank] = question.address
        else:
            replicas = {r: self._replicas[r] for r in question.rooms if r in self._replicas}
        is_whole = self._server and len(self._addresses) == self._server.ranks
        addresses = [address for _, address in sorted(self._addresses.items())] if is_whole else []
        return Answer(server=self._server, addresses=addresses, replicas=replicas)


@functools.cache
def _clients_context() -> zmq.Context[Any]:
    """It lives as long as the process, and is not SGLang's, whose thread a slow name would stop."""
    return zmq.Context()


class DirectoryClient:
    """A connection to a directory, which ZeroMQ makes and remakes in the background."""

    def __init__(self, address: Address, key: SharedKey | None) -> None:
        self._address = address
        self._sockets: list[zmq.Socket[bytes]] = []
        try:
            # ZeroMQ resolves a name in one family only, so a name gets a socket for each.
            for is_ipv6 in [address.is_ipv6] if address.is_number else [False, True]:
                self._sockets.append(socket := _clients_context().socket(zmq.DEALER))
                socket.ipv6, socket.linger, socket.maxmsgsize = is_ipv6, 0, _MAX_ANSWER_BYTES
                socket.sndhwm, socket.rcvhwm = _QUEUED_BY_A_CLIENT, _QUEUED_QUESTIONS
                socket.immediate = True  # It takes messages only once the handshake has succeeded.
                if key:
                    key.secure_dialler(socket)
                socket.connect(str(address))
        except zmq.ZMQError:
            self.close()
            raise

    def send(self, question: _Question, timeout: float = 0) -> bool:
        """False if there is no connection within `timeout` seconds."""
        for socket in zmq.select([], self._sockets, [], timeout)[1]:
            with contextlib.suppress(zmq.Again):
                socket.send(question.model_dump_json().encode(), zmq.NOBLOCK)
                return True
        return False

    def receive(self, timeout: float = 0) -> Answer | None:
        if not (ready := zmq.select(self._sockets, [], [], timeout)[0]):
            return None
        try:
            return Answer.model_validate_json(ready[0].recv_multipart()[-1])
        except ValidationError as error:
            problem = error.errors()[0]["msg"]
            raise ProtocolError(f"{self._address} is no directory of ranks: {problem}.") from None

    def close(self) -> None:
        for socket in self._sockets:
            socket.close()
