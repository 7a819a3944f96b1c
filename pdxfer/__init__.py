"""Move LLM KV caches from prefill to decode, and keep them in host memory and storage."""

import importlib
from typing import TYPE_CHECKING

from pdxfer.cache.host.budget import HostBudget
from pdxfer.cache.host.pool import HostPool
from pdxfer.cache.layout.shard import Shard
from pdxfer.cache.layout.spec import KVSpec, LayerSpec, TableSpec, TensorSpec
from pdxfer.cache.pool import KVPool
from pdxfer.cache.tiered import CacheEvent, Hit, Load, TieredCache
from pdxfer.errors import (
    Aborted,
    AddressUnavailable,
    AuthenticationFailed,
    BlocksInUse,
    ChecksumMismatch,
    InvalidArgument,
    InvalidBlocks,
    InvalidLayer,
    InvalidState,
    OutOfBlocks,
    OutOfMemory,
    Overloaded,
    PdxferError,
    PeerLost,
    PeerUnreachable,
    Preempted,
    ProtocolError,
    Quarantined,
    Rejected,
    SpecMismatch,
    StorageError,
    Timeout,
    TransportError,
    Unsupported,
)
from pdxfer.waiting import Pending, blocking

__version__ = "0.2.0"

# The roles load UCX, of which a process can have only one. A program that wants only the cache or
# the kernels may have its own, so they are imported on use.
if TYPE_CHECKING:
    from pdxfer.decode.api import Decode, Incoming, Offer
    from pdxfer.prefill.api import Outgoing, Prefill
    from pdxfer.transport.stats import TransferStats
else:
    _ON_USE = {
        "Incoming": "pdxfer.decode.api",
        "Offer": "pdxfer.decode.api",
        "Decode": "pdxfer.decode.api",
        "Outgoing": "pdxfer.prefill.api",
        "Prefill": "pdxfer.prefill.api",
        "TransferStats": "pdxfer.transport.stats",
    }

    def __getattr__(name: str) -> object:
        if name not in _ON_USE:
            raise AttributeError(f"module 'pdxfer' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(_ON_USE[name]), name)
        return globals()[name]


__all__ = [
    "Aborted",
    "AddressUnavailable",
    "AuthenticationFailed",
    "BlocksInUse",
    "CacheEvent",
    "ChecksumMismatch",
    "Decode",
    "Hit",
    "HostBudget",
    "HostPool",
    "Incoming",
    "InvalidArgument",
    "InvalidBlocks",
    "InvalidLayer",
    "InvalidState",
    "KVPool",
    "KVSpec",
    "LayerSpec",
    "Load",
    "Offer",
    "OutOfBlocks",
    "OutOfMemory",
    "Outgoing",
    "Overloaded",
    "PdxferError",
    "PeerLost",
    "PeerUnreachable",
    "Pending",
    "Preempted",
    "Prefill",
    "ProtocolError",
    "Quarantined",
    "Rejected",
    "Shard",
    "SpecMismatch",
    "StorageError",
    "TableSpec",
    "TensorSpec",
    "TieredCache",
    "Timeout",
    "TransferStats",
    "TransportError",
    "Unsupported",
    "__version__",
    "blocking",
]
