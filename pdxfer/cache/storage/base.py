"""What a storage back end is given, and what it must do."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import torch

from pdxfer.cache.host.pages import Buffers
from pdxfer.cache.layout.shard import Shard
from pdxfer.errors import InvalidArgument, StorageError, Unsupported


@dataclass(frozen=True)
class Part:
    """One tensor of a page, or some heads of it. Without `heads`, every rank has the same."""

    name: str
    nbytes: int
    heads: range = range(0)
    model_heads: int = 0
    rank: int | None = None
    """The tensor-parallel rank that SGLang would name it by."""


@dataclass(frozen=True)
class PageFormat:
    """One rank's pages. Parts are interchangeable if fingerprint, key, name and heads are equal."""

    model: str
    dtype: str
    fingerprint: str
    """Hex digits that stand for all that the bytes depend on, but for the key and the heads."""
    layers: range
    parts: tuple[Part, ...]
    shard: Shard = field(default_factory=Shard)

    def __post_init__(self) -> None:
        if not 8 <= len(self.fingerprint) <= 64 or self.fingerprint.strip("0123456789abcdef"):
            raise InvalidArgument(
                f"The fingerprint {self.fingerprint!r} is not 8 to 64 hex digits."
            )

    def _check(self, keys: Sequence[bytes], buffers: Sequence[Buffers]) -> None:
        """Raises unless there are buffers of the right size for each part of each page."""
        wanted = [(len(keys), part.nbytes) for part in self.parts]
        given = [(len(where), where.shape[1] * nbytes) for where, nbytes in buffers]
        if given != wanted:
            raise InvalidArgument(f"The buffers have the pages and bytes {given}, not {wanted}.")


class Usage(NamedTuple):
    """What a store has under one fingerprint."""

    fingerprint: str
    model: str
    objects: int
    nbytes: int


class BuffersInUse(StorageError):
    """Raised by a `put` or `get` that has given up on I/O which it could not take back.

    The batch has failed, and that I/O may still read or write its buffers. The back end sets the
    result of `released` once it cannot, and the caller keeps the buffers out of use until then.
    """

    def __init__(self, message: str, released: Future[None]) -> None:
        super().__init__(message)
        self.released = released


class Storage(ABC):
    """Pages by key. It is made from a StorageUrl, and called from several threads at once.

    Calls block. When one returns or raises, nothing may touch its buffers any more, unless it
    raises BuffersInUse. `buffers` has an entry for each of the format's parts, with a row for each
    key. Raise StorageError when the whole store is out of reach; the cache takes that as misses.
    """

    allocator: Callable[[int], torch.Tensor] | None = None
    """Set by a back end that reaches only memory of its own. That must last until `close`."""

    batches_in_flight = 1
    """How many `put`s, and as many `get`s, the cache runs at once."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def accept(self, form: PageFormat) -> None:  # noqa: B027
        """Raises Unsupported for pages that it cannot store, before any memory is taken."""

    def register(self, memory: torch.Tensor) -> None:  # noqa: B027
        """Announces memory that buffers will lie in, before the first `put` or `get`."""

    @abstractmethod
    def count(self, form: PageFormat, keys: Sequence[bytes]) -> int:
        """How many of the leading pages are there, with all their parts."""

    def exists(self, form: PageFormat, keys: Sequence[bytes]) -> list[bool]:
        """Says for each page whether it is there, also after one that is not."""
        there: list[bool] = []
        while len(there) < len(keys):
            there += [True] * self.count(form, keys[len(there) :]) + [False]
        return there[: len(keys)]

    @abstractmethod
    def put(
        self, form: PageFormat, keys: Sequence[bytes], buffers: Sequence[Buffers]
    ) -> list[bool]:
        """Stores what is not there yet. Says for each page whether it is there now."""

    @abstractmethod
    def get(
        self, form: PageFormat, keys: Sequence[bytes], buffers: Sequence[Buffers]
    ) -> list[bool]:
        """Says for each page whether it was read whole. The others' buffers may hold anything."""

    @abstractmethod
    def clear(self, form: PageFormat | None = None) -> int:
        """Removes the pages with a format's fingerprint, or all. Returns the objects removed."""

    def touch(self, form: PageFormat, keys: Sequence[bytes]) -> None:  # noqa: B027
        """Says that a prefix was used, for a store that evicts: its last page should go first."""

    def usage(self) -> list[Usage]:
        raise Unsupported(f"{type(self).__name__} cannot list what it holds.")

    def verify(self, remove: bool = False) -> Iterator[tuple[str, str | None]]:
        """Reads every object, and yields its name and what is wrong with it, if anything."""
        raise Unsupported(f"{type(self).__name__} keeps no checksums to verify.")

    def close(self) -> None:  # noqa: B027
        """Called when no other call is running. May be called twice."""
