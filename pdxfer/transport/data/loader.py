"""Chooses which UCX to run on, and loads it.

The UCX that is bundled with pdxfer has no verbs, so a system UCX that has them comes first.

The bundled libraries have names of their own, so that nothing else in the process takes them for
its UCX. `_ucx` links against those names. To run it on another UCX, we first load a forwarder: an
empty library that has the bundled name and depends on the usual one. setup.py builds both.
"""

import ctypes
import functools
import logging
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pdxfer.checks import user_path
from pdxfer.errors import TransportError

log = logging.getLogger(__name__)

OLDEST = (1, 16)
_LIBRARIES = ("libucs.so.0", "libuct.so.0", "libucp.so.0")
_BUNDLE = Path(__file__).with_name("bundled_ucx")
# Read once, as UCX loads. Left alone, it takes over SIGHUP and the handling of crashes.
_LOAD_SETTINGS = {"UCX_DEBUG_SIGNO": "0", "UCX_ERROR_SIGNALS": "", "UCX_HANDLE_ERRORS": "none"}
# UCX learns of unmapped memory by patching libc, which would undo the patches of another UCX in the
# process. Only a cache of registrations needs them, and the bundled UCX never has one.
_BUNDLED_SETTINGS = {"UCX_MEM_EVENTS": "no"}


@dataclass(frozen=True)
class Library:
    folder: Path
    origin: str

    @property
    def has_verbs(self) -> bool:
        return (self.folder / "ucx/libuct_ib.so.0").exists()


@functools.cache
def load() -> Library:
    """Loads UCX for `_ucx`. One that the process has under the usual names already is used."""
    library = _already_loaded() or _choose()
    settings = _LOAD_SETTINGS | (_BUNDLED_SETTINGS if library.origin == "wheel" else {})
    added = {name: value for name, value in settings.items() if name not in os.environ}
    os.environ.update(added)
    try:
        for file in _files_to_load(library):
            ctypes.CDLL(str(file))
    except OSError as error:
        raise TransportError(f"UCX in {library.folder} does not load: {error}") from error
    finally:
        for name in added:
            del os.environ[name]
    log.info("Using the %s UCX in %s.", library.origin, library.folder)
    return library


def _files_to_load(library: Library) -> list[Path]:
    if library.origin == "wheel":
        return [library.folder / "libucp-pdxfer.so.0"]
    names = () if library.origin == "already loaded" else _LIBRARIES
    return [*(library.folder / name for name in names), _BUNDLE / "forwarder.so"]


def _already_loaded() -> Library | None:
    found = re.search(r"(/\S*)/libucp\.so[.\d]*$", Path("/proc/self/maps").read_text(), re.M)
    return Library(Path(found[1]), "already loaded") if found else None


def _choose() -> Library:
    wanted = os.environ.get("PDXFER_UCX", "")
    if wanted.strip().lower() not in ("", "wheel"):
        prefix = user_path("PDXFER_UCX", wanted)
        for folder in (prefix / "lib", prefix):
            if (folder / _LIBRARIES[-1]).exists():
                return Library(folder, "named")
        raise TransportError(
            f"PDXFER_UCX is {wanted!r}, which has no {_LIBRARIES[-1]}. "
            "Set it to the prefix of a UCX, or to 'wheel'."
        )
    for folder in () if wanted else _system_folders():
        library = Library(folder, "system")
        if (folder / _LIBRARIES[-1]).exists() and library.has_verbs:
            if (version := _version(folder)) >= OLDEST:
                return library
            log.warning(
                "Passing over the UCX in %s: it is %s.%s, before %s.%s.", folder, *version, *OLDEST
            )
    return Library(_BUNDLE / "lib", "wheel")


def _system_folders() -> Iterator[Path]:
    yield from map(Path, filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":")))
    yield Path(sys.base_prefix, "lib")  # a conda environment
    if tool := shutil.which("ucx_info"):
        yield Path(tool).resolve().parent.parent / "lib"
    for prefix in ("/opt/hpcx/ucx", "/usr/local/ucx", "/usr/local", "/usr"):
        for folder in ("lib", "lib64", f"lib/{os.uname().machine}-linux-gnu"):
            yield Path(prefix, folder)


def _version(folder: Path) -> tuple[int, int]:
    """Asked in another process, since a library that was loaded cannot be taken back."""
    ask = (
        "import ctypes as c, sys; f = c.CDLL(sys.argv[1]).ucp_get_version_string; "
        "f.restype = c.c_char_p; print(f().decode())"
    )
    command = [sys.executable, "-IS", "-c", ask, str(folder / _LIBRARIES[-1])]
    answer = subprocess.run(command, capture_output=True, text=True, timeout=60).stdout
    found = re.search(r"^(\d+)\.(\d+)", answer, re.M)
    return (int(found[1]), int(found[2])) if found else (0, 0)
