"""Every error that pdxfer raises, one class for each cause."""


class PdxferError(Exception):
    """The base of all of them."""


class InvalidArgument(PdxferError, ValueError):
    """A value that the call cannot use."""


class InvalidBlocks(InvalidArgument):
    """Block ids that are out of range, repeated, too few, or not allocated."""


class InvalidLayer(InvalidArgument):
    """A layer that this rank does not hold, or tokens of it given twice or never."""


class InvalidState(PdxferError, RuntimeError):
    """A call at the wrong time, such as on an object that is closed."""


class Unsupported(PdxferError):
    """A model, geometry, lane or device that pdxfer cannot serve exactly."""


class SpecMismatch(PdxferError):
    """The two sides describe different caches, or different requests under one id."""


class BlocksInUse(PdxferError):
    """Blocks that another request, live or quarantined, may write."""


class OutOfBlocks(PdxferError):
    """The pool has too few free blocks."""


class OutOfMemory(PdxferError, MemoryError):
    """The machine cannot spare the memory that a pool asks for."""


class Overloaded(PdxferError):
    """A limit on peers or on waiting requests was reached. Try again later."""


class AddressUnavailable(PdxferError):
    """The address cannot be listened on: its port is in use, or it is not this host's."""


class AuthenticationFailed(PdxferError):
    """The two sides do not have the same key."""


class ProtocolError(PdxferError):
    """A peer sent something that the protocol does not allow."""


class TransportError(PdxferError):
    """UCX, or the device under it, failed."""


class PeerLost(PdxferError):
    """A peer died, closed or went silent."""


class Timeout(PdxferError, TimeoutError):
    """A wait reached its deadline."""


class PeerUnreachable(Timeout):
    """Nobody answered at an address before the deadline."""


class Aborted(PdxferError):
    """One of the sides ended the request before it was complete."""


class Rejected(Aborted):
    """Decode turned the offer down."""


class Preempted(Aborted):
    """Prefill needed the request's blocks for another. It will compute the request again."""


class ChecksumMismatch(PdxferError):
    """Bytes in decode's pool differ from those in prefill's."""


class Quarantined(PdxferError):
    """A writer may still touch the request's blocks: do not reuse them yet."""


class StorageError(PdxferError):
    """The cache's storage cannot be opened or reached."""


def copy_of(error: PdxferError) -> PdxferError:
    """An error for one request. A shared one would collect the traceback of all who raise it."""
    return type(error)(*error.args)
