"""`file://`: pages in a folder, read and written with O_DIRECT from the pool's own memory.

csrc/store does the work, so that a call gives up the GIL only once.
"""

import contextlib
import functools
import json
import logging
import os
import re
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from typing import NamedTuple

import torch

from pdxfer._store import Stalled, Store
from pdxfer.cache.host.pages import Buffers
from pdxfer.cache.memory.host_memory import aligned
from pdxfer.cache.storage.base import BuffersInUse, PageFormat, Storage, Usage
from pdxfer.cache.storage.deadline import within
from pdxfer.cache.storage.folder import Folder
from pdxfer.cache.storage.url import StorageUrl
from pdxfer.cache.workers import Workers
from pdxfer.checks import parse_size, user_path
from pdxfer.errors import InvalidArgument, PdxferError, StorageError

log = logging.getLogger(__name__)

# In this time a small version 1 folder comes under the cap. A large one does so in the background.
_FIRST_MAINTENANCE_SECONDS = 0.5


class Share(NamedTuple):
    """The parts of a page that have the same heads. They are stored together, under one name."""

    fingerprint: str
    suffix: str
    nbytes: int
    about: str
    parts: list[int]


class FileStorage(Storage):
    _OPTIONS: tuple[str, ...] = ("max_bytes", "depth", "direct", "timeout")
    batches_in_flight = 2  # the second keeps the disk busy while the first one ends

    def __init__(self, url: StorageUrl) -> None:
        url._allow(*self._OPTIONS)
        option = url.options.get("max_bytes")
        self._cap = None if option is None else min(parse_size(option, "max_bytes"), 1 << 62)
        self._timeout, self._depth = url._timeout(), url._number("depth", 4, 256)
        self._name = f"The store in {url.location}{url.path}"
        with self._reported():
            self._folder = within(self._timeout, self._name, lambda: Folder(_root(url)))
        direct = "direct" in self._OPTIONS and url._flag("direct", True)
        self._store = Store(os.fsencode(self._folder.root), self._cap, direct)
        self._maintainer = Workers("maintain", 1)
        self._is_prepared = False
        self._closed = threading.Event()
        self._add_channels()

    def register(self, memory: torch.Tensor) -> None:
        self._prepare()

    def count(self, form: PageFormat, keys: Sequence[bytes]) -> int:
        with self._calling():
            return len(self._store.exists(_shares(form), _checked(keys), True))

    def exists(self, form: PageFormat, keys: Sequence[bytes]) -> list[bool]:
        with self._calling():
            return self._store.exists(_shares(form), _checked(keys), False)

    def put(
        self, form: PageFormat, keys: Sequence[bytes], buffers: Sequence[Buffers]
    ) -> list[bool]:
        form._check(keys, buffers)
        self._prepare()
        with self._calling():
            stored = self._store.put(_shares(form), _checked(keys), buffers)
            # Someone may have removed the whole folder.
            if self._store.lacks_marker():
                self._folder.create()
        if self._store.wants_maintenance() and not self._maintainer.unfinished():
            self._maintainer.submit(self._maintain)
        return stored

    def get(
        self, form: PageFormat, keys: Sequence[bytes], buffers: Sequence[Buffers]
    ) -> list[bool]:
        form._check(keys, buffers)
        with self._calling():
            return self._store.get(_shares(form), _checked(keys), buffers)

    def touch(self, form: PageFormat, keys: Sequence[bytes]) -> None:
        if self._cap is not None:
            with self._calling():
                self._store.touch(_shares(form), _checked(keys))

    def clear(self, form: PageFormat | None = None) -> int:
        with self._calling():
            if form is None:
                self._folder.check_exists()
            fingerprint = form.fingerprint if form else None
            try:
                removed = self._store.clear(fingerprint or "")
            finally:
                # Version 1 pages may be left, and those of writers that are running or have died.
                others = self._folder.remove_names(fingerprint)
            return removed + others

    def usage(self) -> list[Usage]:
        with self._calling():
            self._folder.check_exists()
            return list(self._folder.usage(self._store.bytes_by_fingerprint()))

    def verify(self, remove: bool = False) -> Iterator[tuple[str, str | None]]:
        with self._calling():
            self._folder.check_exists()
            for page in self._folder.names():
                wrong = self._store.verify(
                    page.fingerprint, page.suffix, page.key, page.is_version_1
                )
                if wrong and remove:
                    self._folder.remove(page)
                yield page.name, wrong

    def close(self) -> None:
        self._closed.set()
        self._store.stop_maintenance()
        self._maintainer.close(timeout=10)

    def _add_channels(self) -> None:
        for write in (False, True) * self._depth:
            self._store.add_system_channel(write)

    def _prepare(self) -> None:
        """Makes the folder a store. Commands that only look at one never come here."""

        def create() -> None:
            try:
                self._folder.create()
            except OSError:
                # A store that is full or read-only still has hits to give.
                if not self._folder.exists():
                    raise

        if not self._is_prepared:
            with self._reported():
                within(self._timeout, self._name, create)
            wait([self._maintainer.submit(self._maintain)], _FIRST_MAINTENANCE_SECONDS)
            self._is_prepared = True

    def _maintain(self) -> None:
        try:
            with self._reported():
                self._store.maintain()
        except StorageError as error:
            log.warning("%s Its size is not being checked.", error)

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        """Surrounds a native call, and passes on what that has to say."""
        with self._reported():
            try:
                yield
            except Stalled as error:
                message = f"{self._name} has not ended an I/O in {self._timeout:g} s: {error}."
                raise BuffersInUse(message, self._when_settled()) from None
            finally:
                for warning in self._store.take_warnings():
                    log.warning("%s.", warning.decode(errors="replace"))

    @contextlib.contextmanager
    def _reported(self) -> Iterator[None]:
        try:
            yield
        except PdxferError:
            raise
        except (OSError, RuntimeError, UnicodeError) as error:
            raise StorageError(f"{self._name} cannot be used: {error}.") from error

    def _when_settled(self) -> Future[None]:
        """Closing does as well, since memory that I/O may still touch is then never freed."""
        settled: Future[None] = Future()

        def watch() -> None:
            while not (self._closed.is_set() or self._store.settle()):
                time.sleep(0.05)
            settled.set_result(None)

        threading.Thread(target=watch, name="pdxfer-settle", daemon=True).start()
        return settled


@functools.lru_cache(maxsize=16)
def _shares(form: PageFormat) -> list[Share]:
    groups = defaultdict(list)
    for at, part in enumerate(form.parts):
        heads = (
            f"h{part.heads.start}-{part.heads.stop}of{part.model_heads}" if part.heads else "all"
        )
        groups[f"l{form.layers.start}-{form.layers.stop}.{heads}"].append(at)
    about = json.dumps({"model": form.model, "dtype": form.dtype}) + "\n"
    shares = []
    for suffix, parts in groups.items():
        if not (nbytes := sum(aligned(form.parts[at].nbytes) for at in parts)):
            raise InvalidArgument(f"A page's part {form.parts[parts[0]].name!r} has no bytes.")
        shares.append(Share(form.fingerprint, suffix, nbytes, about, parts))
    return shares


def _checked(keys: Sequence[bytes]) -> Sequence[bytes]:
    for key in keys:
        if not isinstance(key, bytes) or not 0 < len(key) <= 64:
            raise InvalidArgument(f"A page's key is 1 to 64 bytes, not {key!r:.80}.")
    return keys


def _root(url: StorageUrl) -> Path:
    # In file://./kv and file://~/kv, what a URL takes for the host is the start of the path.
    start = "" if url.location.lower() == "localhost" else url.location
    if not (start in ("", ".", "..") or start.startswith("~")) or not start + url.path:
        raise InvalidArgument(
            f"{url.scheme}://{url.location}{url.path} names a host, or no folder. Write "
            f"{url.scheme}:///folder with three slashes, or {url.scheme}://./folder."
        )
    path = user_path("storage", re.sub("^/(?=~(/|$))", "", start + url.path))
    if str(path).startswith(("~", "$")) and not Path(path.parts[0]).is_dir():
        raise InvalidArgument(
            f"The storage is in {path}, and {path.parts[0]} is no user's home and no folder. A "
            "shell's variables are not expanded here."
        )
    return path.absolute()
