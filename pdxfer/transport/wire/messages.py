"""What the roles say over ZeroMQ. docs/protocol.md gives the order.

Unknown fields and unknown messages are ignored, so a later release may add either.
"""

import dataclasses
import ipaddress
import zlib
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from pdxfer import errors
from pdxfer.cache.layout.shard import Shard
from pdxfer.cache.layout.spec import (
    MAX_TABLES,
    MAX_TOKENS,
    KVSpec,
    LayerSpec,
    TableSpec,
    TensorSpec,
)
from pdxfer.errors import PdxferError, ProtocolError
from pdxfer.transport.wire.codec import pack, unpack

PROTOCOL = 1
MAX_NAME = 1024
_MAX_TEXT = 1000
# These keep their class on the other side. Any other cause arrives as Aborted.
_SHARED_ERRORS = (
    errors.ChecksumMismatch,
    errors.OutOfBlocks,
    errors.Overloaded,
    errors.PeerLost,
    errors.Preempted,
    errors.ProtocolError,
    errors.Rejected,
    errors.SpecMismatch,
    errors.Timeout,
    errors.TransportError,
    errors.Unsupported,
)


def printable(text: str) -> str:
    """Short, and with no control character that could forge a log line or drive a terminal."""
    short = text if len(text) <= _MAX_TEXT else text[:_MAX_TEXT] + "..."
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in short)


def seal(blob: bytes) -> bytes:
    """UCX does not check its addresses and keys, so damage must be caught before it reads them."""
    return blob + zlib.crc32(blob).to_bytes(4, "little")


def unseal(sealed: bytes) -> bytes:
    return sealed[:-4]


def _check_seal(sealed: bytes) -> bytes:
    if len(sealed) <= 4 or seal(unseal(sealed)) != sealed:
        raise ValueError("its checksum is wrong")
    return sealed


def _check_ip(host: str) -> str:
    ipaddress.ip_address(host)
    return printable(host)


Count = Annotated[int, Field(ge=0, lt=1 << 62)]
Tokens = Annotated[int, Field(ge=0, le=MAX_TOKENS)]
Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME)]
Text = Annotated[str, AfterValidator(printable)]
Sealed = Annotated[bytes, Field(max_length=1 << 16), AfterValidator(_check_seal)]
Port = Annotated[int, Field(ge=1, le=65535)]
Transport = Literal["auto", "tcp", "rdma"]
LaneChoice = Literal["auto", "mapped", "put", "packed"]


class Message(BaseModel):
    model_config = ConfigDict(strict=True, extra="ignore")


class Hello(Message):
    """Each side's first message. `rendezvous` names a socket that only prefill's host can reach."""

    protocol: int = PROTOCOL
    role: Literal["prefill", "decode"]
    epoch: Text
    name: Text
    spec: dict[str, Any]
    shard: dict[str, Any]
    transport: Transport = "auto"
    lane: LaneChoice = "auto"
    checksums: bool = False
    rendezvous: Annotated[str, Field(pattern="^[0-9a-f]{32}$")] | None = None
    knows: Annotated[list[Text], Field(max_length=256)] = []
    """The features that this release has. See features.py."""
    needs: Annotated[list[Text], Field(max_length=256)] = []
    """Those that a peer must have in order to read this spec and shard rightly."""
    on_gpu: bool = False
    has_card: bool = False
    """Whether it has an RDMA port that it can use."""


class SharedGpuMemory(Message):
    """The CUDA IPC handle of an allocation and a region's offset in it, or why there is none."""

    handle: Sealed | None = None
    offset: Count = 0
    refusal: Text = ""


class RemoteRegion(Message):
    address: Count
    size: Count
    key: Sealed | None
    """None for memory that takes no puts."""
    on_gpu: bool = False
    shared: bool = False
    """Whether its memfd was passed through the rendezvous."""
    ipc: SharedGpuMemory | None = None


class Probe(Message):
    """Decode asks a prefill on its host to write a word into this GPU memory, as a trial."""

    memory: SharedGpuMemory


class Probed(Message):
    """The word that prefill's kernel wrote, or why it could not."""

    word: Annotated[bytes, Field(max_length=64)] = b""
    refusal: Text = ""


RingSlots = Annotated[int, Field(ge=1, le=32)]
SlotBytes = Annotated[int, Field(ge=64, le=8 << 20, multiple_of=64)]


class GpuRing(Message):
    region: RemoteRegion
    slots: RingSlots
    slot_bytes: SlotBytes


class Keys(Message):
    """Decode's memory. `token` is set if decode reached the rendezvous, and so is on this host."""

    worker: Sealed | None
    """Its UCX address, or None if the link can only use sockets."""
    regions: Annotated[list[RemoteRegion], Field(fail_fast=True)]
    ring: RemoteRegion
    ring_slots: RingSlots
    slot_bytes: SlotBytes
    blocks: Annotated[dict[Name, Count], Field(max_length=MAX_TABLES)]
    views: bytes
    """For each piece of the route, as int64: region, address, block, token and head stride."""
    token: bytes | None = None
    sees_process: bool = False
    """Whether decode could see prefill's process end, which alone proves that its GPU stopped."""
    gpu_ring: GpuRing | None = None
    """A second ring, for prefill to use instead if its link turns out to be RDMA."""
    why_cards_on_one_host: Text = ""
    """Set if decode is on prefill's host, but cannot be mapped, and so is reached by RDMA."""


class Ready(Message):
    """Prefill's answer to Keys. `one_sided` says whether it may write into the pool itself."""

    worker: Sealed | None
    """Its UCX address, or None if the link uses sockets."""
    one_sided: bool
    on_gpu: bool = False
    uses_gpu_ring: bool = False
    maps_ring: bool = False
    """Whether it gathers frames in decode's ring itself, so that no socket carries them."""


class Invitation(Message):
    """From the side that listens: dial my data port, and prove that you know this secret."""

    secret: Annotated[bytes, Field(min_length=32, max_length=32, repr=False)]
    port: Port | None
    """As it is published at the host that the peer has dialled, or None if it is not there."""
    own_host: Annotated[str, Field(max_length=64), AfterValidator(_check_ip)]
    own_port: Port


LinkMessage = Hello | Probe | Probed | Keys | Ready
"""Those that make a data path, in their order."""


class Failure(Message):
    error: Text
    reason: Text

    def as_error(self, context: str, otherwise: type[PdxferError]) -> PdxferError:
        kind = next((kind for kind in _SHARED_ERRORS if kind.__name__ == self.error), otherwise)
        return kind(f"{context}: {self.reason}")


class Goodbye(Failure):
    """Ends the connection, or refuses it."""


class Want(Message):
    """From a decode that dialled: offer me this request."""

    request_id: Name


class Withdraw(Failure):
    """Takes back a Want. `error` is empty if the request was complete without this prefill."""

    request_id: Name


class Renew(Message):
    """From a decode that dialled: I will want this request, so go on holding it."""

    request_id: Name


class Offer(Message):
    """`transfer` is higher than any before it on this connection, and names it from here on."""

    transfer: Count
    request_id: Name
    tokens: Tokens
    metadata: bytes


class Grant(Message):
    transfer: Count
    cached_tokens: Tokens
    block_ids: Annotated[dict[Name, bytes], Field(max_length=MAX_TABLES)]
    """By table, as int32."""


class Finish(Message):
    """Prefill's caller gave every layer and left its block without an exception."""

    transfer: Count
    result: bytes


class Done(Message):
    """Every byte of the transfer has landed, and so has its Finish."""

    transfer: Count


class Abort(Failure):
    transfer: Count


class Stopped(Message):
    """Prefill will write nothing more for a failed transfer, and nothing is in flight."""

    transfer: Count


_KINDS: dict[str, type[Message]] = {
    kind.__name__: kind
    for kind in (
        Hello,
        Probe,
        Probed,
        Keys,
        Ready,
        Invitation,
        Goodbye,
        Want,
        Withdraw,
        Renew,
        Offer,
        Grant,
        Finish,
        Done,
        Abort,
        Stopped,
    )
}
F = TypeVar("F", bound=Failure)


def failure(kind: type[F], error: PdxferError, **fields: Any) -> F:
    shared = next((known for known in _SHARED_ERRORS if isinstance(error, known)), type(error))
    return kind(error=shared.__name__, reason=printable(str(error)), **fields)


def encode(message: Message) -> bytes:
    return pack({"type": type(message).__name__, **message.model_dump()})


def decode(frame: bytes) -> Message | None:
    """None for a kind of message that this release does not know. Raises ProtocolError."""
    fields = unpack(frame)
    if not isinstance(fields, dict) or not isinstance(fields.get("type"), str):
        raise ProtocolError("A message is not a map with a type.")
    kind = _KINDS.get(fields["type"])
    if kind is Hello and fields.get("protocol") != PROTOCOL:
        theirs = fields.get("protocol")
        raise ProtocolError(
            f"A hello has protocol {theirs if isinstance(theirs, int) else 'none'}, and this "
            f"release speaks {PROTOCOL}. Upgrade the older side."
        )
    try:
        return kind.model_validate(fields) if kind else None
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        where = ".".join(map(str, first["loc"]))
        raise ProtocolError(
            printable(f"{fields['type']}.{where} is wrong: {first['msg']}")
        ) from None


def spec_fields(spec: KVSpec) -> dict[str, Any]:
    fields = dataclasses.asdict(spec)
    # The first release looks for a window only in its layer, and not in the layer's table.
    for layer in range(spec.total_layers) if spec.table_specs else ():
        if window := spec.layer(layer).window:
            own = fields["layer_specs"].setdefault(layer, dataclasses.asdict(LayerSpec()))
            own["window"] = window
    return fields


def shard_fields(shard: Shard, layers: range) -> dict[str, Any]:
    return {**dataclasses.asdict(shard), "layers": [layers.start, layers.stop]}


def read_spec_and_shard(hello: Hello) -> tuple[KVSpec, Shard]:
    def build(kind: Any, fields: Any, **parsed: Any) -> Any:
        known = {field.name for field in dataclasses.fields(kind)}
        return kind(**{name: value for name, value in fields.items() if name in known} | parsed)

    def tensors(listed: Any) -> list[TensorSpec]:
        return [build(TensorSpec, fields) for fields in listed]

    try:
        layer_specs = {
            layer: build(LayerSpec, fields, tensors=tensors(fields["tensors"]))
            for layer, fields in hello.spec["layer_specs"].items()
        }
        table_specs = {
            name: build(TableSpec, fields)
            for name, fields in hello.spec.get("table_specs", {}).items()
        }
        spec = build(
            KVSpec,
            hello.spec,
            layer_specs=layer_specs,
            side_tensors=tensors(hello.spec["side_tensors"]),
            table_specs=table_specs,
        )
        return spec, build(Shard, hello.shard)
    except (PdxferError, AttributeError, KeyError, TypeError, RecursionError) as error:
        raise ProtocolError(printable(f"A hello has a spec that cannot be: {error}")) from None
