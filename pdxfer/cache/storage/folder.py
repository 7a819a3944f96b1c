"""A folder of page files that several processes share: its names, its version and its size cap."""

import contextlib
import json
import os
import re
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pdxfer.cache.lock_file import LockFile
from pdxfer.cache.storage.base import PageFormat, Usage
from pdxfer.cache.storage.page_file import VERSION
from pdxfer.cache.workers import poll
from pdxfer.errors import StorageError, Unsupported

_FORMAT = "pdxfer-pages"
_MARKER = "pdxfer.json"
_ABOUT = "about.json"
_FINGERPRINT = re.compile("[0-9a-f]{8,64}")
# An unfinished file this old was left by a writer that died.
_ABANDONED_SECONDS = 600
# Evicting reads the whole folder, so it makes room for many writes.
_EVICT_TO = 0.9
_LOCK_SECONDS = 10


class Entry(NamedTuple):
    used_at: int
    nbytes: int
    name: str


class Folder:
    """Names are relative to `pages`, and are made of hex digits and numbers alone."""

    def __init__(self, root: Path, cap: int | None) -> None:
        self.root, self.cap = root, cap
        self.pages, self._unfinished = root / "pages", root / "unfinished"
        self._counted = False
        if self.exists():
            self._check_version()

    def exists(self) -> bool:
        return (self.root / _MARKER).exists()

    def create(self) -> None:
        self._unfinished.mkdir(parents=True, exist_ok=True)
        if not self.exists():
            self._write_json(self.root / _MARKER, {"format": _FORMAT, "version": VERSION})
        self._sweep()

    def describe(self, form: PageFormat) -> None:
        """Says, for people, what a fingerprint stands for."""
        about = self.pages / form.fingerprint / _ABOUT
        # Cleaners of temporary files remove empty folders.
        if not about.exists() or not self._unfinished.exists():
            self.create()
            about.parent.mkdir(parents=True, exist_ok=True)
            self._write_json(about, {"model": form.model, "dtype": form.dtype})

    def draft(self) -> Path:
        """A name to write under. A rename then makes the file appear whole."""
        return self._unfinished / f"{secrets.token_hex(16)}.tmp"

    def entries(self, fingerprint: str | None = None) -> Iterator[Entry]:
        for top in [fingerprint] if fingerprint else self._fingerprints():
            for bucket in _listing(self.pages / top):
                for file in _listing(bucket.path):
                    with contextlib.suppress(FileNotFoundError):
                        if file.name.endswith(".page"):
                            stat = file.stat()
                            name = f"{top}/{bucket.name}/{file.name}"
                            yield Entry(stat.st_mtime_ns, stat.st_size, name)

    def usage(self) -> Iterator[Usage]:
        for fingerprint in self._fingerprints():
            if sizes := [entry.nbytes for entry in self.entries(fingerprint)]:
                model = _read_json(self.pages / fingerprint / _ABOUT).get("model", "")
                yield Usage(fingerprint, str(model), len(sizes), sum(sizes))

    def remove(self, name: str) -> None:
        (self.pages / name).unlink(missing_ok=True)

    def clear(self, fingerprint: str | None) -> int:
        entries = list(self.entries(fingerprint))
        for entry in entries:
            self.remove(entry.name)
        for top in [fingerprint] if fingerprint else self._fingerprints():
            # Folders stay if a writer has come back meanwhile, or they hold files of others.
            with contextlib.suppress(OSError):
                for bucket in _listing(self.pages / top):
                    if bucket.is_dir():
                        Path(bucket.path).rmdir()
                (self.pages / top / _ABOUT).unlink(missing_ok=True)
                (self.pages / top).rmdir()
        return len(entries)

    def book(self, draft: Path, nbytes: int) -> None:
        """Books a draft under the cap, and evicts the least recently used files if it must.

        The booked total only ever overstates, and each eviction sets it right.
        """
        if self.cap is None:
            return
        with LockFile(self.root / "booked", os.O_RDWR | os.O_CREAT) as tally:
            if not poll(tally.try_flock, _LOCK_SECONDS):
                raise StorageError(f"Another process has kept {self.root} locked for too long.")
            booked = int.from_bytes(os.pread(tally.fd, 8, 0), "little")
            if not self._counted or booked + nbytes > self.cap:
                booked = self._evict(self.cap - nbytes, int(self.cap * _EVICT_TO) - nbytes)
                self._counted = True
            if booked + nbytes > self.cap:
                raise OSError(f"max_bytes is {self.cap}, and other writes in flight take {booked}")
            # At its full length from now on, so that an eviction counts it.
            with draft.open("wb") as file:
                file.truncate(nbytes)
            os.pwrite(tally.fd, (booked + nbytes).to_bytes(8, "little"), 0)

    def _evict(self, above: int, down_to: int) -> int:
        # Drafts first: one that is renamed meanwhile then counts twice, and not never.
        total = self._sweep()
        entries = sorted(self.entries(), reverse=True)
        total += sum(entry.nbytes for entry in entries)
        if total > above:
            while entries and total > down_to:
                oldest = entries.pop()
                self.remove(oldest.name)
                total -= oldest.nbytes
        return total

    def _sweep(self) -> int:
        """Removes abandoned drafts, and returns the bytes of the others."""
        live = 0
        for file in _listing(self._unfinished):
            with contextlib.suppress(FileNotFoundError):
                stat = file.stat()
                if file.name.endswith(".tmp") and time.time() - stat.st_mtime > _ABANDONED_SECONDS:
                    Path(file.path).unlink()
                else:
                    live += stat.st_size
        return live

    def _fingerprints(self) -> list[str]:
        return sorted(top.name for top in _listing(self.pages) if _FINGERPRINT.fullmatch(top.name))

    def _check_version(self) -> None:
        marker = _read_json(self.root / _MARKER)
        if marker.get("format") != _FORMAT:
            raise StorageError(
                f"{self.root / _MARKER} cannot be read, or does not say {_FORMAT!r}. Remove it if "
                "the folder is a pdxfer store."
            )
        if marker.get("version") != VERSION:
            raise Unsupported(
                f"{self.root} has {_FORMAT} version {marker.get('version')!r:.20}, and this pdxfer "
                f"reads version {VERSION}. Upgrade pdxfer, or use another folder."
            )

    def _write_json(self, path: Path, content: dict[str, Any]) -> None:
        draft = self.draft()
        try:
            with draft.open("w") as file:
                file.write(json.dumps(content) + "\n")
                file.flush()
                os.fsync(file.fileno())
            draft.rename(path)
        finally:
            draft.unlink(missing_ok=True)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        if not path.is_file():  # opening a pipe would wait for ever
            return {}
        with path.open("rb") as file:
            content = json.loads(file.read(1 << 16))
    except (OSError, ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}


def _listing(folder: str | Path) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(os.fspath(folder)))
    except (FileNotFoundError, NotADirectoryError):
        return []
