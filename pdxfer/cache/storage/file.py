"""`file://`: a file for each page, read and written with O_DIRECT from the pool's own memory."""

import contextlib
import errno
import functools
import logging
import os
import re
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from pdxfer.cache.host.layout import ALIGNMENT
from pdxfer.cache.host.pool import Buffers
from pdxfer.cache.memory.private_memory import private_memory
from pdxfer.cache.storage import page_file
from pdxfer.cache.storage.base import PageFormat, Storage, Usage
from pdxfer.cache.storage.folder import Folder
from pdxfer.cache.storage.page_file import PageImage, Span
from pdxfer.cache.storage.url import StorageUrl
from pdxfer.cache.workers import Workers
from pdxfer.checks import parse_size, user_path
from pdxfer.errors import InvalidArgument, StorageError

log = logging.getLogger(__name__)

_MOST_SPANS_IN_CALL = 1024  # IOV_MAX
_VERIFY_BYTES = 4 << 20


class _File(NamedTuple):
    """One of a page's files: the parts that have the same heads."""

    fingerprint: str
    suffix: str
    parts: list[int]
    nbytes: int

    def name(self, key: bytes) -> str:
        if not isinstance(key, bytes) or not 0 < len(key) <= 64:
            raise InvalidArgument(f"A page's key is 1 to 64 bytes, not {key!r:.80}.")
        return f"{self.fingerprint}/{key[:1].hex()}/{key.hex()}.{self.suffix}.page"


class FileStorage(Storage):
    _OPTIONS: tuple[str, ...] = ("max_bytes", "depth", "direct")
    batches_in_flight = 2  # the second keeps the disk busy while the first one ends

    def __init__(self, url: StorageUrl) -> None:
        url._allow(*self._OPTIONS)
        cap = url.options.get("max_bytes")
        with _reported(url.path):
            self._folder = Folder(_root(url), None if cap is None else parse_size(cap, "max_bytes"))
        self._pages = f"{self._folder.pages}/"
        self._direct = url._flag("direct", True)
        # Two crews, so that a read never queues behind a batch of writes.
        depth = url._number("depth", 4, 256)
        self._readers, self._writers = Workers("read", depth), Workers("write", depth)
        self._local = threading.local()

    def register(self, memory: torch.Tensor) -> None:
        with _reported(self._folder.root):
            try:
                self._folder.create()
            except OSError:
                # A store that is full or read-only still has hits to give.
                if not self._folder.exists():
                    raise

    def count(self, form: PageFormat, keys: Sequence[bytes]) -> int:
        files = _files(form)
        missing = (at for at, key in enumerate(keys) if not all(self._has(f, key) for f in files))
        return next(missing, len(keys))

    def put(
        self, form: PageFormat, keys: Sequence[bytes], buffers: Sequence[Buffers]
    ) -> list[bool]:
        form._check(keys, buffers)
        stored, files = [True] * len(keys), _files(form)
        due = [(at, f) for at, key in enumerate(keys) for f in files if not self._has(f, key)]
        if not due:
            return stored

        def write(job: int) -> str | None:
            page, file = due[job]
            return self._write(file.name(keys[page]), self._image(file, page, buffers))

        with _reported(self._folder.root):
            self._folder.describe(form)
            errors = self._writers.map(write, len(due))
            for folder in {Path(self._pages, file.name(keys[at])).parent for at, file in due}:
                _sync_folder(folder)
        for (page, _), error in zip(due, errors, strict=True):
            stored[page] &= error is None
        if failures := [error for error in errors if error]:
            log.warning(
                "%d pages were not stored in %s: %s", len(failures), self._pages, failures[0]
            )
        return stored

    def get(
        self, form: PageFormat, keys: Sequence[bytes], buffers: Sequence[Buffers]
    ) -> list[bool]:
        form._check(keys, buffers)
        files = _files(form)

        def read(page: int) -> bool:
            return all(self._read(f, keys[page], self._image(f, page, buffers)) for f in files)

        return self._readers.map(read, len(keys))

    def touch(self, form: PageFormat, keys: Sequence[bytes]) -> None:
        if self._folder.cap is not None:
            now = time.time_ns()
            for file in _files(form):
                for depth, key in enumerate(keys):
                    with contextlib.suppress(OSError):
                        os.utime(self._pages + file.name(key), ns=(now, now - depth))

    def clear(self, form: PageFormat | None = None) -> int:
        if form is None:
            self._check_exists()
        with _reported(self._folder.root):
            return self._folder.clear(form.fingerprint if form else None)

    def usage(self) -> list[Usage]:
        self._check_exists()
        with _reported(self._folder.root):
            return list(self._folder.usage())

    def verify(self, remove: bool = False) -> Iterator[tuple[str, str | None]]:
        self._check_exists()
        with _reported(self._folder.root):
            for entry in self._folder.entries():
                try:
                    with open(self._pages + entry.name, "rb", opener=_open_at_once) as file:
                        head = file.read(page_file.HEADER_BYTES)
                        chunks = iter(lambda: file.read(_VERIFY_BYTES), b"")
                        wrong = page_file.fault(head, entry.name, map(memoryview, chunks))
                except FileNotFoundError:
                    continue
                except OSError as error:
                    wrong = f"it cannot be read: {error.strerror}"
                if wrong and remove:
                    self._folder.remove(entry.name)
                yield entry.name, wrong

    def close(self) -> None:
        for idle in (self._readers, self._writers):
            idle.close(timeout=10)

    def _check_exists(self) -> None:
        if not self._folder.exists():
            raise StorageError(f"There is no pdxfer store in {self._folder.root}.")

    def _has(self, file: _File, key: bytes) -> bool:
        """A file of the wrong size counts as absent, and is written anew."""
        name = file.name(key)
        try:
            nbytes = os.stat(self._pages + name).st_size  # noqa: PTH116 (a third of Path's time)
        except OSError:
            return False
        if nbytes != file.nbytes:
            self._discard(name, f"it has {nbytes} bytes, not {file.nbytes}")
        return nbytes == file.nbytes

    def _image(self, file: _File, page: int, buffers: Sequence[Buffers]) -> PageImage:
        parts = [(buffers[part].addresses[page], buffers[part].nbytes) for part in file.parts]
        return PageImage(parts, self._reachable, self._scratch)

    def _write(self, name: str, image: PageImage) -> str | None:
        """Returns what went wrong, if anything."""
        nbytes = sum(length for _, length in image.spans)
        if self._folder.cap is not None and nbytes > self._folder.cap:
            return f"a page has {nbytes} bytes, and max_bytes is {self._folder.cap}"
        image.seal(name)
        draft, path = self._folder.draft(), Path(self._pages, name)
        try:
            self._folder.book(draft, nbytes)
            self._transfer(draft, image.spans, write=True)
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.rename(path)
        except OSError as error:
            with contextlib.suppress(OSError):
                draft.unlink()
            return str(error)
        return None

    def _read(self, file: _File, key: bytes, image: PageImage) -> bool:
        name = file.name(key)
        try:
            self._transfer(Path(self._pages, name), image.spans, write=False)
            wrong = image.unseal(name)
        except EOFError:
            wrong = "it is truncated"
        except OSError as error:
            if error.errno != errno.ENOENT:
                log.warning("The page %s%s cannot be read: %s", self._pages, name, error)
            return False
        if wrong:
            self._discard(name, wrong)
        return not wrong

    def _discard(self, name: str, why: str) -> None:
        log.warning("The page %s%s is damaged, and is a miss: %s.", self._pages, name, why)
        with contextlib.suppress(OSError):
            self._folder.remove(name)

    def _reachable(self, address: int, nbytes: int) -> bool:
        return address % ALIGNMENT == 0

    def _scratch(self, nbytes: int) -> int:
        """The address of this thread's buffer."""
        if len(getattr(self._local, "scratch", ())) < nbytes:
            self._local.scratch = (self.allocator or private_memory)(nbytes)
        return int(self._local.scratch.data_ptr())

    def _transfer(self, path: Path, spans: list[Span], write: bool) -> None:
        """Moves a whole file, durably if it writes. Raises OSError, or EOFError if it is short."""
        flags = os.O_WRONLY | os.O_CREAT if write else os.O_RDONLY
        direct = self._direct
        try:
            fd = _open_at_once(path, flags | (os.O_DIRECT if direct else 0))
            try:
                self._move(fd, spans, write)
                if write:
                    os.fsync(fd)
            finally:
                os.close(fd)
        except OSError as error:
            if not direct or error.errno != errno.EINVAL:
                raise
            if self._direct:
                self._direct = False
                log.warning("%s refuses O_DIRECT, so pages go through the page cache.", self._pages)
            self._transfer(path, spans, write)

    def _move(self, fd: int, spans: list[Span], write: bool) -> None:
        call: Callable[[int, list[memoryview], int], int] = os.pwritev if write else os.preadv
        views, offset = [page_file.memory_at(*span) for span in spans], 0
        while views:
            moved = call(fd, views[:_MOST_SPANS_IN_CALL], offset)
            offset += moved
            # Only the end of a file, or of the disk, stops a call between two blocks.
            if not moved or moved % ALIGNMENT:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) if write else EOFError()
            while views and moved >= len(views[0]):
                moved -= len(views.pop(0))
            if moved:
                views[0] = views[0][moved:]


@functools.lru_cache(maxsize=16)
def _files(form: PageFormat) -> list[_File]:
    groups = defaultdict(list)
    for at, part in enumerate(form.parts):
        heads = (
            f"h{part.heads.start}-{part.heads.stop}of{part.model_heads}" if part.heads else "all"
        )
        groups[f"l{form.layers.start}-{form.layers.stop}.{heads}"].append(at)
    return [
        _File(
            *(form.fingerprint, suffix, parts),
            page_file.file_bytes(form.parts[at].nbytes for at in parts),
        )
        for suffix, parts in groups.items()
    ]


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


def _open_at_once(path: str | Path, flags: int) -> int:
    """Does not wait, as it would for a FIFO."""
    fd = os.open(path, flags | os.O_NONBLOCK, 0o666)
    os.set_blocking(fd, True)
    return fd


def _sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # not every file system can
        fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)


@contextlib.contextmanager
def _reported(root: str | Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"The store in {root} cannot be used: {error}.") from error
