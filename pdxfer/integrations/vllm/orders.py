"""What the connector's scheduler half and its workers tell each other, through vLLM."""

from dataclasses import dataclass, field
from typing import NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

# An abort that ends in this is followed by the same transfer again, once prefill resumes it.
PREEMPTED = "vLLM preempted the request"


@dataclass(frozen=True)
class Prompt:
    """All that a request's KV depends on, as TieredCache takes it."""

    token_ids: list[int]
    adapter: str | None
    salt: str | None
    content: dict[int, str]


@dataclass(frozen=True)
class Ticket:
    """Where decode gets a prompt's KV."""

    transfer: str
    sources: tuple[str, ...]
    tokens: int
    patience: float


class Chunk(NamedTuple):
    """This step computes a prompt's tokens up to `end`. `block_ids` follow the earlier chunks'."""

    transfer: str
    tokens: int
    start: int
    end: int
    block_ids: list[int]


class Stop(NamedTuple):
    """Ends a transfer, begun or not. After a preemption its blocks are reused in this very step."""

    transfer: str
    tokens: int
    preempted: bool


class Save(NamedTuple):
    prompt: Prompt
    block_ids: list[int]


class Release(NamedTuple):
    """vLLM keeps a finished request's blocks until the workers say that nothing reads them."""


class Expect(NamedTuple):
    """The request is in decode's queue."""

    ticket: Ticket


class Fill(NamedTuple):
    """Fills tokens [start, end): from the cache if there is a `prompt`, then by any ticket."""

    block_ids: list[int]
    start: int
    end: int
    prompt: Prompt | None


class Cancel(NamedTuple):
    """Takes back an Expect or a Fill."""


class Lookup(NamedTuple):
    number: int
    prompt: Prompt


class Invalidate(NamedTuple):
    """Empties the cache."""


Order = Chunk | Stop | Save | Release | Expect | Fill | Cancel | Lookup | Invalidate


@dataclass
class Orders(KVConnectorMetadata):
    """One step's, in order, each with vLLM's id of its request."""

    orders: list[tuple[str, Order]]


@dataclass
class Reports(KVConnectorWorkerMetadata):
    hits: list[tuple[str, int, int]] = field(default_factory=list)
    """The request, the lookup's number, and the tokens that one rank found."""
    short: list[str] = field(default_factory=list)
    """Requests for which one rank's cache no longer had what it had found."""

    def aggregate(self, other: "Reports") -> "Reports":
        return Reports(self.hits + other.hits, self.short + other.short)


@dataclass
class Greeting(KVConnectorHandshakeMetadata):
    address: str | None
    page_tokens: int | None
