"""`mooncake://`: Mooncake Store, which moves pages to and from the registered host pool."""

import http.client
import logging
import re
import time
import urllib.request
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from typing import Any, NamedTuple

import numpy as np
import torch

from pdxfer._store import checksums
from pdxfer.cache.host.pages import Buffers
from pdxfer.cache.storage.base import BuffersInUse, PageFormat, Storage, Usage
from pdxfer.cache.storage.mooncake.clients import (
    CHECKSUM_BYTES,
    MOST_OBJECTS_IN_CALL,
    NO_ANSWER,
    NO_SPACE,
    NOT_FOUND,
    TRANSFER_FAILED,
    Clients,
)
from pdxfer.cache.storage.mooncake.keys import KeyScheme
from pdxfer.cache.storage.url import StorageUrl
from pdxfer.checks import choice
from pdxfer.errors import StorageError, Unsupported
from pdxfer.unavailable import Unavailable

log = logging.getLogger(__name__)

_OPTIONS = [
    "segment",
    "staging",
    "protocol",
    "devices",
    "local_host",
    "metadata",
    "standalone",
    "tag",
    "keys",
    "groups",
    "metrics_port",
    "timeout",
]
_DIGEST = np.dtype(f"V{CHECKSUM_BYTES}")
_WRONG_CHECKSUM = -801
# Over TCP each piece is a transfer, and those beyond 2,048 to one peer are dropped. Two puts and
# two gets may run at once.
_MOST_PIECES_IN_CALL = MOST_OBJECTS_IN_CALL
# A read that outlasts its lease, which is 10 s by default, is thrown away whole.
_MOST_BYTES_IN_CALL = 128 << 20
_LEASE_SECONDS = 10
_REMOVAL_SECONDS = 25
_CLOSING_SECONDS = 15


class _Object(NamedTuple):
    """One part of one page, and the pieces of memory that it is in."""

    name: str
    addresses: list[int]
    sizes: list[int]
    page: str


class MooncakeStorage(Storage):
    batches_in_flight = 2  # one is checked while the other moves

    def __init__(self, url: StorageUrl) -> None:
        url._allow(*_OPTIONS)
        self._metrics_port = url._number("metrics_port", 9003, 65535)
        self._groups = url._flag("groups", False)
        keys = choice("The option keys", url.options.get("keys", "pdxfer"), ("pdxfer", "sglang"))
        tag = url.options.get("tag")
        self._scheme = KeyScheme("sglang" if keys == "sglang" else "pdxfer2", tag)
        # Objects that pdxfer 0.1 stored are read too, and never written.
        self._old_scheme = None if keys == "sglang" else KeyScheme("pdxfer1", tag)
        self._found_old = False
        self._clients = Clients(url)
        if self._clients.standalone:
            self.allocator = self._clients.allocate
        if self._groups and not hasattr(self._clients.api.ReplicateConfig(), "group_ids"):
            log.warning("This Mooncake client has no group ids, so pages are stored without them.")
            self._groups = False
        if keys == "sglang" and tag is None:
            log.warning(
                "SGLang's keys name only the model and its dtype. Unless every client of this "
                "Mooncake has the same revision, settings, TP size and layout, set the option tag."
            )

    def accept(self, form: PageFormat) -> None:
        if self._scheme.name == "sglang" and form.shard.dcp_size > 1:
            raise Unsupported("keys=sglang does not cover decode context parallelism.")
        if len(set(suffixes := self._scheme.suffixes(form))) < len(suffixes):
            raise Unsupported(f"Two of a page's objects would have the same key: {suffixes}.")

    def register(self, memory: torch.Tensor) -> None:
        self._clients.register(memory)

    def count(self, form: PageFormat, keys: Sequence[bytes]) -> int:
        return [*self.exists(form, keys), False].index(False)

    def exists(self, form: PageFormat, keys: Sequence[bytes]) -> list[bool]:
        there = self._exist(self._scheme.objects(form, keys))
        if self._old_scheme and (missing := [at for at, found in enumerate(there) if not found]):
            names = self._old_scheme.objects(form, keys)
            for at, found in zip(missing, self._exist([names[at] for at in missing]), strict=True):
                there[at] = found
                self._found_old |= found
        return _by_page(there, form)

    def put(
        self, form: PageFormat, keys: Sequence[bytes], buffers: Sequence[Buffers]
    ) -> list[bool]:
        objects = _objects(self._scheme, form, keys, buffers)
        there = self._exist([one.name for one in objects])
        due = [at for at, found in enumerate(there) if not found]
        codes = self._move(self._scheme, [objects[at] for at in due], write=True)
        for at, code in zip(due, codes, strict=True):
            there[at] = code == 0
        if errors := [code for code in codes if code]:
            why = "it has no room" if errors[0] == NO_SPACE else f"error {errors[0]}"
            log.warning("Mooncake did not store %d objects: %s.", len(errors), why)
        return _by_page(there, form)

    def get(
        self, form: PageFormat, keys: Sequence[bytes], buffers: Sequence[Buffers]
    ) -> list[bool]:
        whole = self._read(self._scheme, _objects(self._scheme, form, keys, buffers))
        if self._old_scheme and (missing := [at for at, good in enumerate(whole) if not good]):
            objects = _objects(self._old_scheme, form, keys, buffers)
            old = self._read(self._old_scheme, [objects[at] for at in missing])
            for at, good in zip(missing, old, strict=True):
                whole[at] = good
                self._found_old |= good
        return _by_page(whole, form)

    def touch(self, form: PageFormat, keys: Sequence[bytes]) -> None:
        """Mooncake evicts the oldest lease first, and asking for an object renews its lease."""
        self._exist(self._scheme.objects(form, keys)[::-1])

    def clear(self, form: PageFormat | None = None) -> int:
        return sum(
            self._clear(scheme, form) for scheme in (self._scheme, self._old_scheme) if scheme
        )

    def usage(self) -> list[Usage]:
        patterns = {
            re.compile(f"{scheme.pattern(None)}([0-9a-f]+)_(.*)_[0-9a-f]{{64}}_"): scheme
            for scheme in filter(None, (self._scheme, self._old_scheme))
        }
        if isinstance(names := self._all_names(), Unavailable):
            raise StorageError(f"{names}. Set metrics_port.")
        objects: Counter[tuple[str, ...]] = Counter()
        nbytes: Counter[tuple[str, ...]] = Counter()
        with self._clients.borrowed() as client:
            for ours, scheme in patterns.items():
                for match in filter(None, map(ours.match, names)):
                    if (size := client.store.get_size(match.string)) > 0:
                        objects[match.groups()] += 1
                        nbytes[match.groups()] += size - CHECKSUM_BYTES * scheme.has_checksum
        return [Usage(kind[0], kind[1], objects[kind], nbytes[kind]) for kind in sorted(objects)]

    def close(self) -> None:
        self._clients.close()

    @property
    def _client(self) -> Any:
        """Mooncake's own client, for measuring beside it."""
        with self._clients.borrowed() as client:
            return client.store

    def _exist(self, names: list[str]) -> list[bool]:
        with self._clients.borrowed() as client:
            codes = client.store.batch_is_exist(names) if names else []
        if (worst := min(codes, default=0)) < 0:
            raise self._no_answer(worst)
        return [code == 1 for code in codes]

    def _read(self, scheme: KeyScheme, objects: list[_Object]) -> list[bool]:
        lengths = self._move(scheme, objects, write=False)
        # Objects that the store has moved to disk come through the client's staging buffer, which
        # must hold all of a call's at once.
        if crowded := [at for at, length in enumerate(lengths) if length == NO_SPACE]:
            again, room = [objects[at] for at in crowded], self._clients.staging_bytes // 4
            retried = self._move(scheme, again, write=False, most_bytes=room)
            for at, length in zip(crowded, retried, strict=True):
                lengths[at] = length
        # Some clients report success for an object that is shorter than its buffer.
        wanted = [sum(one.sizes) + CHECKSUM_BYTES * scheme.has_checksum for one in objects]
        bad = [at for at, length in enumerate(lengths) if length not in (wanted[at], NOT_FOUND)]
        if bad:
            why = _explain(lengths[bad[0]], wanted[bad[0]])
            log.warning(
                "%d objects are misses, such as %r: %s.", len(bad), objects[bad[0]].name, why
            )
        # `put` skips a key that exists, so a damaged object would be a miss for ever. Under
        # SGLang's keys it may be the good page of another geometry, and stays.
        for at in bad if scheme.has_checksum else ():
            if lengths[at] == TRANSFER_FAILED:
                continue
            with self._clients.borrowed() as client:
                name = objects[at].name
                if lengths[at] == _WRONG_CHECKSUM or 0 <= client.store.get_size(name) != wanted[at]:
                    client.store.remove(name, True)
        return [length == nbytes for length, nbytes in zip(lengths, wanted, strict=True)]

    def _move(
        self,
        scheme: KeyScheme,
        objects: list[_Object],
        *,
        write: bool,
        most_bytes: int = _MOST_BYTES_IN_CALL,
    ) -> list[int]:
        """Gives for each object a negative error, or else 0 if written and its length if read."""
        codes: list[int] = []
        try:
            for call in _split_into_calls(objects, most_bytes):
                codes += self._call(scheme, call, write=write)
        except BuffersInUse as error:
            # Some callers cannot keep memory out of use, so they are spared it if that is quick.
            if self._clients.standalone or wait([error.released], _CLOSING_SECONDS).not_done:
                raise
            log.warning("%s", error)
        return codes + [TRANSFER_FAILED] * (len(objects) - len(codes))

    def _call(self, scheme: KeyScheme, objects: list[_Object], *, write: bool) -> list[int]:
        names, addresses, sizes, pages = map(list, zip(*objects, strict=True))
        with self._clients.borrowed() as client:
            lists = names, addresses, sizes
            if scheme.has_checksum:
                slots = self._clients.checksum_slots(client)
                stored_sums = slots.numpy().view(_DIGEST)[: len(names)]
                if write:
                    stored_sums[:] = np.frombuffer(checksums(names, addresses, sizes), _DIGEST)
                first = slots.data_ptr()
                lists = (
                    names,
                    [[*row, first + at * CHECKSUM_BYTES] for at, row in enumerate(addresses)],
                    [[*row, CHECKSUM_BYTES] for row in sizes],
                )
            began = time.monotonic()
            if write:
                config = self._clients.api.ReplicateConfig()
                if self._groups:
                    config.group_ids = [f"sglang-hicache:{page}" for page in pages]
                codes: list[int] = client.store.batch_put_from_multi_buffers(*lists, config)
            else:
                codes = client.store.batch_get_into_multi_buffers(*lists)
            seconds = time.monotonic() - began
            # Mooncake starts no transfer for an object of another length, but gives the same error.
            for at in (at for at, code in enumerate(codes) if code == TRANSFER_FAILED):
                if write or (length := client.store.get_size(names[at])) < 0:
                    break
                if length != sum(lists[2][at]):
                    codes[at] = length
            self._clients.check_ended(client, codes, seconds)
            if silent := NO_ANSWER.intersection(codes):
                raise self._no_answer(min(silent))
            if scheme.has_checksum and not write:
                read = [at for at, row in enumerate(lists[2]) if codes[at] == sum(row)]
                sums = checksums(*([rows[at] for at in read] for rows in (names, addresses, sizes)))
                for at in np.array(read, int)[stored_sums[read] != np.frombuffer(sums, _DIGEST)]:
                    codes[at] = _WRONG_CHECKSUM
        return codes

    def _clear(self, scheme: KeyScheme, form: PageFormat | None) -> int:
        """A forced removal ignores leases, so an object's memory may be reused under a reader.

        A reader of an object with a checksum notices that, and has a miss. Other objects must not
        be forced, so their removal is repeated until their leases have run out.
        """
        pattern, began = scheme.pattern(form), time.monotonic()
        removed = self._remove(pattern, force=scheme.has_checksum)
        while not scheme.has_checksum:
            waited = time.monotonic() - began
            if isinstance(names := self._all_names(), Unavailable):
                in_use = scheme is self._scheme or self._found_old or removed
                if not in_use:
                    break
                if waited > _LEASE_SECONDS + 1:
                    log.warning("Pages that others keep reading may be left, since %s.", names)
                    break
            elif not (left := sum(map(bool, map(re.compile(pattern).match, names)))):
                break
            elif waited > _REMOVAL_SECONDS:
                raise StorageError(f"Other clients keep using {left} of the objects to remove.")
            time.sleep(0.5)
            removed += self._remove(pattern, force=False)
        return removed

    def _remove(self, pattern: str, *, force: bool) -> int:
        with self._clients.borrowed() as client:
            removed: int = client.store.remove_by_regex(pattern, force)
        if removed < 0:
            raise StorageError(f"Mooncake did not remove the pages: error {removed}.")
        return removed

    def _all_names(self) -> list[str] | Unavailable:
        """The client cannot list keys, so this asks the master's HTTP port."""
        url = f"http://{self._clients.endpoint(self._metrics_port)}/get_all_keys"
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with direct.open(url, timeout=_LEASE_SECONDS) as reply:
                names: list[str] = reply.read().decode(errors="replace").splitlines()
        except (OSError, http.client.HTTPException) as error:
            return Unavailable(f"{url} does not answer ({error})")
        return names

    def _no_answer(self, code: int) -> StorageError:
        return StorageError(
            f"Mooncake at {self._clients.endpoint()} does not answer: error {code}."
        )


def scatter_lists(buffers: Sequence[Buffers]) -> tuple[list[list[int]], list[list[int]]]:
    """The addresses and the sizes of each object, page by page."""
    pages = zip(*(addresses.tolist() for addresses, _ in buffers), strict=True)
    sizes = [[nbytes] * addresses.shape[1] for addresses, nbytes in buffers]
    return [part for page in pages for part in page], sizes * len(buffers[0].addresses)


def _objects(
    scheme: KeyScheme, form: PageFormat, keys: Sequence[bytes], buffers: Sequence[Buffers]
) -> list[_Object]:
    form._check(keys, buffers)
    pages = [page for page in scheme.pages(form, keys) for _ in form.parts]
    return list(map(_Object, scheme.objects(form, keys), *scatter_lists(buffers), pages))


def _split_into_calls(objects: list[_Object], most_bytes: int) -> Iterator[list[_Object]]:
    call: list[_Object] = []
    pieces = nbytes = 0
    for one in objects:
        its_pieces, its_bytes = len(one.sizes) + 1, sum(one.sizes)  # a checksum is a piece too
        if call and (pieces + its_pieces > _MOST_PIECES_IN_CALL or nbytes + its_bytes > most_bytes):
            yield call
            call, pieces, nbytes = [], 0, 0
        call.append(one)
        pieces, nbytes = pieces + its_pieces, nbytes + its_bytes
    if call:
        yield call


def _explain(length: int, wanted: int) -> str:
    if length == _WRONG_CHECKSUM:
        return "its checksum is wrong"
    if length == TRANSFER_FAILED:
        return "its transfer failed"
    if length == NO_SPACE:
        return f"it is on disk, and its {wanted} bytes need a larger option staging"
    return f"Mooncake gave {length}, and not its {wanted} bytes"


def _by_page(objects: list[bool], form: PageFormat) -> list[bool]:
    parts = len(form.parts)
    return [all(objects[at : at + parts]) for at in range(0, len(objects), parts)]
