"""`hf3fs://`: the folder of `file://` on 3FS, with the pages' bytes moved by USRBIO.

Written against hf3fs_usrbio.h and UsrbIo.cc of 3FS. It has run only against a stand-in.
"""

import ctypes
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_bool, c_char, c_char_p, c_int, c_int64, c_size_t, c_uint64, c_void_p
from pathlib import Path

import torch

from pdxfer.cache.storage.file import FileStorage
from pdxfer.cache.storage.page_file import Span
from pdxfer.cache.storage.url import StorageUrl
from pdxfer.checks import user_path
from pdxfer.errors import OutOfMemory, StorageError, Unsupported

_RING_ENTRIES = 64
_ANY_NUMA_NODE = -1
_FORBID_READ_HOLES = 2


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


class _Cqe(ctypes.Structure):
    _fields_ = (("index", c_int), ("reserved", c_int), ("result", c_int64), ("userdata", c_size_t))


_IOV, _IOR = ctypes.POINTER(_Iov), ctypes.POINTER(_Ior)
_ARGUMENTS = {
    "extract_mount_point": (c_char_p, c_int, c_char_p),
    "iovcreate": (_IOV, c_char_p, c_size_t, c_size_t, c_int),
    "iovunlink": (_IOV,),
    "iovdestroy": (_IOV,),
    "iorcreate4": (_IOR, c_char_p, c_int, c_bool, c_int, c_int, c_int, c_uint64),
    "iordestroy": (_IOR,),
    "reg_fd": (c_int, c_uint64),
    "dereg_fd": (c_int,),
    "prep_io": (_IOR, _IOV, c_bool, c_void_p, c_int, c_size_t, c_uint64, c_size_t),
    "submit_ios": (_IOR,),
    "wait_for_ios": (_IOR, ctypes.POINTER(_Cqe), c_int, c_int, c_void_p),
}


class Hf3fsStorage(FileStorage):
    _OPTIONS = ("max_bytes", "depth")

    def __init__(self, url: StorageUrl) -> None:
        super().__init__(url)
        self._api = _load_library()
        self._mount = self._find_mount(self._folder.root)
        self._direct = False
        self._iovs: list[_Iov] = []
        self._rings: list[_Ior] = []
        self.allocator = self._allocate

    def close(self) -> None:
        super().close()
        while self._rings:
            self._api.hf3fs_iordestroy(self._rings.pop())
        while self._iovs:
            self._api.hf3fs_iovdestroy(self._iovs.pop())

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
        return torch.frombuffer((ctypes.c_ubyte * nbytes).from_address(iov.base), dtype=torch.uint8)

    def _iov_of(self, address: int, nbytes: int) -> _Iov | None:
        return next((v for v in self._iovs if v.base <= address <= v.base + v.size - nbytes), None)

    def _reachable(self, address: int, nbytes: int) -> bool:
        return self._iov_of(address, nbytes) is not None

    def _ring(self, read: bool) -> _Ior:
        rings: dict[bool, _Ior] = self._local.__dict__.setdefault("rings", {})
        if read not in rings:
            ring, flags = _Ior(), _FORBID_READ_HOLES if read else 0
            options = (_RING_ENTRIES, read, 0, 0, _ANY_NUMA_NODE, flags)
            _check(self._api.hf3fs_iorcreate4(ring, self._mount, *options))
            self._rings.append(ring)
            rings[read] = ring
        return rings[read]

    @contextmanager
    def _registered(self, fd: int) -> Iterator[None]:
        if (error := self._api.hf3fs_reg_fd(fd, 0)) > 0:
            raise OSError(error, os.strerror(error))
        try:
            yield
        finally:
            self._api.hf3fs_dereg_fd(fd)

    def _move(self, fd: int, spans: list[Span], write: bool) -> None:
        offset = 0
        with self._registered(fd):
            for at in range(0, len(spans), _RING_ENTRIES):
                offset = self._run(fd, spans[at : at + _RING_ENTRIES], offset, read=not write)

    def _run(self, fd: int, spans: list[Span], offset: int, read: bool) -> int:
        ring, started, refused = self._ring(read), 0, 0
        for address, nbytes in spans:
            iov = self._iov_of(address, nbytes)
            refused = self._api.hf3fs_prep_io(ring, iov, read, address, fd, offset, nbytes, nbytes)
            if refused < 0:
                break
            started, offset = started + 1, offset + nbytes
        self._api.hf3fs_submit_ios(ring)
        # An I/O cannot be taken back, so its memory is not free before it ends, however late.
        # The requests that wait for this thread have deadlines of their own.
        ended: list[_Cqe] = []
        while left := started - len(ended):
            results = (_Cqe * left)()
            ended += results[
                : _check(self._api.hf3fs_wait_for_ios(ring, results, left, left, None))
            ]
        _check(refused)
        if any(_check(io.result) != io.userdata for io in ended):
            raise EOFError if read else OSError("3FS wrote only a part of the page")
        return offset


def _check(result: int) -> int:
    if result < 0:
        raise OSError(f"3FS gave error {-result}")
    return result


def _load_library() -> ctypes.CDLL:
    name = os.environ.get("PDXFER_HF3FS_LIBRARY", "libhf3fs_api_shared.so")
    name = str(user_path("PDXFER_HF3FS_LIBRARY", name)) if name.startswith("~") else name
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
