"""`hf3fs://`: the folder of `file://` on 3FS, with the pages' bytes moved by USRBIO.

This makes the memory and the rings that 3FS shares, and csrc/store/usrbio.cpp does the I/O. Both
are written against hf3fs_usrbio.h and UsrbIo.cc of 3FS, and have run only against a stand-in.
"""

import ctypes
import functools
import logging
import os
import resource
import shutil
from collections.abc import Callable
from ctypes import c_bool, c_char, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import TypeVar

import torch

from pdxfer._store import BUFFER_BYTES, Usrbio
from pdxfer.cache.storage.deadline import result_within
from pdxfer.cache.storage.file import FileStorage
from pdxfer.cache.storage.url import StorageUrl
from pdxfer.cache.workers import Workers
from pdxfer.checks import user_path
from pdxfer.errors import OutOfMemory, StorageError, Unsupported

log = logging.getLogger(__name__)
T = TypeVar("T")

_RING_ENTRIES = 64
_ANY_NUMA_NODE = -1
# The flag that forbids holes is not used: 3FS never frees a ring that has it, and a hole fails
# the checksum anyway.
_NO_FLAGS = 0
_MOST_OPEN_FILES = 1 << 24
# I/O that never ended may still write to these.
_never_freed: list[object] = []


class _Iov(ctypes.Structure):
    """Memory that the 3FS client process maps too."""

    _fields_ = (
        *(("base", c_void_p), ("iovh", c_void_p), ("id", c_char * 16)),
        *(("mount_point", c_char * 256), ("size", c_size_t), ("block_size", c_size_t)),
        ("numa", c_int),
    )


class _Ior(ctypes.Structure):
    """A ring of reads, or of writes, for one thread."""

    _fields_ = (
        *(("iov", _Iov), ("iorh", c_void_p), ("mount_point", c_char * 256), ("for_read", c_bool)),
        *(("io_depth", c_int), ("priority", c_int), ("timeout", c_int), ("flags", c_uint64)),
    )


_IOV, _IOR = ctypes.POINTER(_Iov), ctypes.POINTER(_Ior)
_ARGUMENTS = {
    "extract_mount_point": (c_char_p, c_int, c_char_p),
    "iovcreate": (_IOV, c_char_p, c_size_t, c_size_t, c_int),
    "iovunlink": (_IOV,),
    "iovdestroy": (_IOV,),
    "iorcreate4": (_IOR, c_char_p, c_int, c_bool, c_int, c_int, c_int, c_uint64),
    "iordestroy": (_IOR,),
}


class Hf3fsStorage(FileStorage):
    _OPTIONS = ("max_bytes", "depth", "timeout")

    def __init__(self, url: StorageUrl) -> None:
        self._iovs: list[_Iov] = []
        self._rings: list[_Ior] = []
        super().__init__(url)
        self.allocator = lambda nbytes: self._create(lambda: self._allocate(nbytes))

    def close(self) -> None:
        super().close()
        if not self._store.settle():
            _never_freed.append(self)
            return
        while self._rings:
            self._api.hf3fs_iordestroy(self._rings.pop())
        while self._iovs:
            self._api.hf3fs_iovdestroy(self._iovs.pop())

    def _add_channels(self) -> None:
        self._api = _load_library()
        with self._reported():
            self._usrbio = Usrbio(self._api._handle, self._timeout)
            self._create(self._make_rings)

    def _create(self, step: Callable[[], T]) -> T:
        return result_within(self._timeout, self._name, _creator(os.getpid()).submit(step))

    def _make_rings(self) -> None:
        self._mount = self._find_mount(self._folder.root)
        try:
            buffers = self._allocate(2 * self._depth * BUFFER_BYTES).data_ptr()
            for at, write in enumerate((False, True) * self._depth):
                ring, options = _Ior(), (_RING_ENTRIES, not write, 0, 0, _ANY_NUMA_NODE, _NO_FLAGS)
                if code := self._api.hf3fs_iorcreate4(ring, self._mount, *options):
                    raise StorageError(f"3FS cannot make a ring: {os.strerror(-code)}.")
                self._rings.append(ring)
                address, buffer = ctypes.addressof(ring), buffers + at * BUFFER_BYTES
                self._store.add_usrbio_channel(write, self._usrbio, address, _RING_ENTRIES, buffer)
        except Exception:
            self.close()
            raise

    def _find_mount(self, folder: Path) -> bytes:
        # 3FS throws a C++ exception for a path that does not exist.
        existing = next(path for path in (folder, *folder.parents) if path.exists())
        mount = ctypes.create_string_buffer(256)
        if not 0 < self._api.hf3fs_extract_mount_point(mount, len(mount), bytes(existing)) <= 256:
            raise StorageError(f"{folder} is not on a 3FS mount. For other folders, use file://.")
        return mount.value

    def _allocate(self, nbytes: int) -> torch.Tensor:
        # 3FS makes a sparse file there, and a process that overfills it is killed.
        if nbytes > (free := shutil.disk_usage("/dev/shm").free):
            raise OutOfMemory(f"3FS needs {nbytes:,} bytes in /dev/shm, which has {free:,} free.")
        iov = _Iov()
        if code := self._api.hf3fs_iovcreate(iov, self._mount, nbytes, 0, _ANY_NUMA_NODE):
            raise StorageError(f"3FS cannot share {nbytes:,} bytes: {os.strerror(-code)}.")
        # Both sides have mapped it by now, and without a name it cannot outlive them.
        self._api.hf3fs_iovunlink(iov)
        self._iovs.append(iov)
        self._usrbio.add_iov(ctypes.addressof(iov), iov.base, iov.size)
        return torch.frombuffer((ctypes.c_ubyte * nbytes).from_address(iov.base), dtype=torch.uint8)


@functools.cache
def _creator(_process: int) -> Workers:
    """When a process dies, 3FS frees only the rings and memory of the first thread that made any.

    So one thread makes them all. A forked child has no threads, and needs one of its own.
    """
    return Workers("3fs", 1)


def _load_library() -> ctypes.CDLL:
    name = os.environ.get("PDXFER_HF3FS_LIBRARY", "libhf3fs_api_shared.so")
    name = str(user_path("PDXFER_HF3FS_LIBRARY", name)) if name.startswith("~") else name
    if (files := resource.getrlimit(resource.RLIMIT_NOFILE)[1]) > _MOST_OPEN_FILES:
        log.warning(
            "3FS's library takes memory for each file that a process may ever open, and the hard "
            "limit is %d. Lower it, such as with ulimit -Hn 1048576.",
            files,
        )
    try:
        library = ctypes.CDLL(name)
        for function, arguments in _ARGUMENTS.items():
            getattr(library, f"hf3fs_{function}").argtypes = arguments
    except (OSError, AttributeError) as error:
        raise Unsupported(
            f"hf3fs:// needs 3FS's client library ({error}). Put it on the library path, or name "
            "it in PDXFER_HF3FS_LIBRARY."
        ) from error
    return library
