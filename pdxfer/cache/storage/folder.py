"""A store's folder as a whole: its version, and the names of all its pages."""

import contextlib
import json
import os
import re
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pdxfer.cache.storage.base import Usage
from pdxfer.errors import StorageError, Unsupported

VERSION = 2
_FORMAT = "pdxfer-pages"
_MARKER = "pdxfer.json"
_ABOUT = "about.json"
_FINGERPRINT = re.compile("[0-9a-f]{8,64}")
_KEY, _SUFFIX = "(?P<key>(?:[0-9a-f]{2})+)", r"(?P<suffix>l[0-9-]+\.[a-z0-9-]+)"
_NAME = re.compile(rf"{_SUFFIX}/{_KEY}\.page")
_VERSION_1_NAME = re.compile(rf"[0-9a-f]{{2}}/{_KEY}\.{_SUFFIX}\.page")


class PageName(NamedTuple):
    name: str
    """The path below `pages`."""
    fingerprint: str
    suffix: str
    key: bytes
    is_version_1: bool


class Folder:
    def __init__(self, root: Path) -> None:
        self.root, self.pages = root, root / "pages"
        if self.exists():
            self._version()

    def exists(self) -> bool:
        return (self.root / _MARKER).exists()

    def check_exists(self) -> None:
        if not self.exists():
            raise StorageError(f"There is no pdxfer store in {self.root}.")

    def create(self) -> None:
        """Also marks a version 1 folder as version 2. Its pages stay as they are."""
        if self.exists() and self._version() == VERSION:
            return
        self.root.mkdir(parents=True, exist_ok=True)
        draft = self.draft()
        try:
            with draft.open("w") as file:
                file.write(json.dumps({"format": _FORMAT, "version": VERSION}) + "\n")
                file.flush()
                os.fsync(file.fileno())
            draft.rename(self.root / _MARKER)
        finally:
            draft.unlink(missing_ok=True)

    def draft(self) -> Path:
        """A name that nothing else has."""
        return self.root / f"{secrets.token_hex(16)}.tmp"

    def names(self, fingerprint: str | None = None) -> Iterator[PageName]:
        for top in [fingerprint] if fingerprint else self._fingerprints():
            for folder in _listing(self.pages / top):
                for file in _listing(self.pages / top / folder):
                    name = f"{folder}/{file}"
                    if match := _NAME.fullmatch(name) or _VERSION_1_NAME.fullmatch(name):
                        key, is_old = bytes.fromhex(match["key"]), match.re is _VERSION_1_NAME
                        yield PageName(f"{top}/{name}", top, match["suffix"], key, is_old)

    def usage(self, segment_bytes: dict[str, int]) -> Iterator[Usage]:
        for fingerprint in sorted({*self._fingerprints(), *segment_bytes}):
            objects, nbytes = 0, segment_bytes.get(fingerprint, 0)
            for page in self.names(fingerprint):
                with contextlib.suppress(FileNotFoundError):
                    nbytes += (self.pages / page.name).stat().st_size if page.is_version_1 else 0
                    objects += 1
            if objects or nbytes:
                model = _read_json(self.pages / fingerprint / _ABOUT).get("model", "")
                yield Usage(fingerprint, str(model), objects, nbytes)

    def remove(self, page: PageName) -> None:
        (self.pages / page.name).unlink(missing_ok=True)

    def remove_names(self, fingerprint: str | None) -> int:
        removed = 0
        for page in self.names(fingerprint):
            self.remove(page)
            removed += 1
        for top in [fingerprint] if fingerprint else self._fingerprints():
            # Folders stay if a writer has come back meanwhile, or they hold files of others.
            with contextlib.suppress(OSError):
                for folder in set(_listing(self.pages / top)) - {_ABOUT}:
                    (self.pages / top / folder).rmdir()
                (self.pages / top / _ABOUT).unlink(missing_ok=True)
                (self.pages / top).rmdir()
        return removed

    def _fingerprints(self) -> list[str]:
        return sorted(filter(_FINGERPRINT.fullmatch, _listing(self.pages)))

    def _version(self) -> int:
        marker = _read_json(self.root / _MARKER)
        if marker.get("format") != _FORMAT:
            raise StorageError(
                f"{self.root / _MARKER} cannot be read, or does not say {_FORMAT!r}. Remove it if "
                "the folder is a pdxfer store."
            )
        if marker.get("version") not in (1, VERSION):
            raise Unsupported(
                f"{self.root} has {_FORMAT} version {marker.get('version')!r:.20}, and this pdxfer "
                f"reads versions 1 and {VERSION}. Upgrade pdxfer, or use another folder."
            )
        return int(marker["version"])


def _read_json(path: Path) -> dict[str, Any]:
    try:
        if not path.is_file():  # opening a pipe would wait for ever
            return {}
        with path.open("rb") as file:
            content = json.loads(file.read(1 << 16))
    except (OSError, ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}


def _listing(folder: Path) -> Iterator[str]:
    """One name at a time, since a folder may have millions."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
        for entry in entries:
            yield entry.name
