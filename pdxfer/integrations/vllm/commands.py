"""What the connector's scheduler half and its workers tell each other, through vLLM.

The scheduler sends the same Commands to every worker with each step, and each worker answers with
Reports, which vLLM joins into one list.
"""

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from vllm.distributed.kv_events import BlockRemoved, BlockStored
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from pdxfer.integrations.vllm.groups import GroupIds


class Prompt(NamedTuple):
    """All that a request's KV depends on, as TieredCache takes it."""

    token_ids: list[int]
    adapter: str | None
    salt: str | None
    content: dict[int, str]
    blocks: BlockStored | None = None
    """How vLLM's KV events describe its blocks, if the cache publishes events."""


class Transfer(NamedTuple):
    """A prompt that goes from prefill to decode, as one of the sides sees it."""

    name: str
    """The router's id, a slash, and a digest of the prompt."""
    tokens: int
    adapter: str | None
    """The digest of the files of the request's LoRA adapter."""
    media: int
    """How many items of the prompt the token ids do not show."""


class RemoteKV(NamedTuple):
    """Where decode gets a prompt's KV."""

    transfer: Transfer
    sources: tuple[str, ...]
    is_computed: bool
    """Whether the router called prefill first, so that the KV is known to be waiting."""
    is_pushed: bool
    """Whether the router is in push mode, where it does not tell decode if prefill refuses."""


# Commands to prefill. A send has a number of its own, because it outlives vLLM's request.


class Queued(NamedTuple):
    """The request is in prefill's queue. A decode that has waited for a while asks if it is."""

    number: int
    name: str


class Chunk(NamedTuple):
    """This step computes the tokens [start, end). `block_ids` follow the earlier chunks'."""

    number: int
    transfer: Transfer
    start: int
    end: int
    block_ids: GroupIds


class Restart(NamedTuple):
    """vLLM preempted the request, and reuses its blocks in this very step. It will send again."""

    number: int


class Stop(NamedTuple):
    """Ends a send, whether or not it has begun, because vLLM has ended its request."""

    number: int
    transfer: Transfer
    had_last_chunk: bool


class Refuse(NamedTuple):
    """Tells the decode that wants `name` that prefill has another prompt under the same id."""

    number: int
    name: str


# Commands to decode


class Ask(NamedTuple):
    """The request is in decode's queue, and has no blocks yet."""

    remote: RemoteKV


class Fill(NamedTuple):
    """Fills tokens [start, end): from the cache if there is a `prompt`, then by any transfer."""

    block_ids: GroupIds
    start: int
    end: int
    prompt: Prompt | None


class Cancel(NamedTuple):
    """Takes back an Ask or a Fill."""


# Commands to the cache


class Lookup(NamedTuple):
    """Asks how much of a prompt is cached. Its first `local_tokens` are in vLLM's own cache."""

    number: int
    prompt: Prompt
    local_tokens: int


class Save(NamedTuple):
    """Saves the blocks as they are once this step has run."""

    number: int
    prompt: Prompt
    block_ids: GroupIds


class Reset(NamedTuple):
    """Makes everything that was saved so far a miss for this server."""

    name: str


class AskForHandshakes(NamedTuple):
    """Asks for each worker's Handshake, where vLLM has not passed them on."""


Command = (
    Queued
    | Chunk
    | Restart
    | Stop
    | Refuse
    | Ask
    | Fill
    | Cancel
    | Lookup
    | Save
    | Reset
    | AskForHandshakes
)


@dataclass
class Commands(KVConnectorMetadata):
    commands: list[tuple[str, Command]]
    """One step's commands in order, each with vLLM's id of its request, or "" if it has none."""


@dataclass
class Handshake(KVConnectorHandshakeMetadata):
    """What the scheduler must know of a worker, before any request."""

    rank: int
    address: str | None
    """Where it listens, if it is a prefill."""
    page_tokens: int | None
    """The size of its cache's pages, if it has a cache."""


class Sent(NamedTuple):
    """A send has ended on one rank, which reads its blocks no more."""

    number: int
    outcome: str
    lane: str


class Unmatched(NamedTuple):
    """No decode has asked for this send, while one wants `name`, which has the same id."""

    number: int
    name: str


class Offered(NamedTuple):
    """Prefill has begun to compute what this rank asked for, or has had to stop again."""

    rank: int
    is_offered: bool


class Received(NamedTuple):
    """How a transfer, or a load from the cache, ended on one rank. See `outcomes.py`."""

    outcome: str
    lane: str = "none"
    why: str = ""


class Found(NamedTuple):
    """What one rank found for the Lookup of this number."""

    number: int
    tokens: int
    storage_tokens: int


class Saved(NamedTuple):
    """One rank has stopped reading the blocks of the Save of this number."""

    number: int


Report: TypeAlias = (
    Handshake | Sent | Unmatched | Offered | Received | Found | Saved | BlockStored | BlockRemoved
)
ReportList = list[tuple[str, Report]]
"""Reports, each with vLLM's id of its request, or "" if it has none."""


@dataclass
class Reports(KVConnectorWorkerMetadata):
    reports: ReportList

    def aggregate(self, other: "Reports") -> "Reports":
        return Reports(self.reports + other.reports)
