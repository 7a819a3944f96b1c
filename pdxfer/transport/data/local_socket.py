"""A Unix socket between two ranks on one host.

It tells them that they share a host, and carries decode's memfds and the link's sockets. Prefill
keeps it open for as long as it could write, and the kernel closes it if prefill dies. Its end is
therefore the proof, which nothing else can give on one host, that no late write will come.

A GPU may run a dying process's kernels after that, until the driver has torn it down. So a prefill
that closes in order says farewell, and without that, decode waits for the process to be gone.
"""

import contextlib
import ctypes
import os
import secrets
import socket
import struct
import time
from collections.abc import Sequence

import psutil

from pdxfer.errors import ProtocolError
from pdxfer.transport.forks import disown_in_children

_TOKEN_BYTES = 16
_MOST_FDS = 8
LINK_SOCKETS = 2
"""How many sockets follow the memfds: one for messages, and one for a ring that is not mapped."""
_FAREWELL = b"."
_listening_here: set[str] = set()


def _socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)


def _path(name: str) -> str:
    return f"\0pdxfer-{name}"  # abstract, so no file is ever left behind


def _holds_files(process: psutil.Process) -> bool:
    """A zombie whose other threads are gone has closed all of them, the GPU driver's too."""
    try:
        is_spent = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
        return bool(process.is_running() and not is_spent)
    except psutil.NoSuchProcess:
        return False


class LocalSocket:
    def __init__(self, connected: socket.socket) -> None:
        self._socket = connected
        disown_in_children(self)
        credentials = connected.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        self._pid, user, group = struct.unpack("iII", credentials)  # 0 in another PID namespace
        is_other = user != os.geteuid() and group != os.getegid()
        self.other_user = f"user {user} and group {group}" if is_other else None
        """Who the peer runs as, if it has neither this process's user nor its group."""
        self.process: psutil.Process | None = None
        with contextlib.suppress(psutil.Error):
            self.process = psutil.Process(self._pid) if self._pid else None

    @classmethod
    def reach(cls, rendezvous: str) -> "LocalSocket | None":
        """Decode's side. Returns None if prefill is on another host."""
        connection = _socket()
        try:
            connection.connect(_path(rendezvous))
        except OSError:
            connection.close()
            return None
        reached = cls(connection)
        # Older gVisor gives the caller's own pid as the peer's, and decode would wait for itself.
        if reached._pid == os.getpid() and rendezvous not in _listening_here:
            reached.process = None
        return reached

    def hand_over(self, fds: Sequence[int]) -> bytes:
        """Passes descriptors. Returns a token, by which prefill tells that this is decode."""
        token = secrets.token_bytes(_TOKEN_BYTES)
        socket.send_fds(self._socket, [token], fds, socket.MSG_NOSIGNAL)
        return token

    def wait_for_end(self, peer_on_gpu: bool = False) -> None:
        self._socket.setblocking(True)
        said_farewell = False
        with contextlib.suppress(ConnectionError):
            while self._socket.recv(1):
                said_farewell = True
        while peer_on_gpu and not said_farewell and self.process and _holds_files(self.process):
            time.sleep(0.01)

    def refusal_to_copy(self, address: int) -> str | None:
        """Why the kernel will not copy to the peer's memory at `address`, if it will not."""
        byte = ctypes.c_char()
        here, there = ((ctypes.c_size_t * 2)(at, 1) for at in (ctypes.addressof(byte), address))
        one, zero = ctypes.c_ulong(1), ctypes.c_ulong(0)
        libc = ctypes.CDLL(None, use_errno=True)
        if libc.process_vm_readv(self._pid, here, one, there, one, zero) == 1:
            return None
        return os.strerror(ctypes.get_errno())

    def disown(self) -> None:
        """A forked child writes nothing, so it must not hide its parent's end from the peer."""
        self._socket.close()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.send(_FAREWELL, socket.MSG_NOSIGNAL)
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # Native code may have forked with a copy.
        self._socket.close()


class LocalListener:
    """Prefill's side: a socket with a name that cannot be guessed, for one decode to reach."""

    def __init__(self) -> None:
        self.name = secrets.token_hex(16)
        self._listener = _socket()
        self._listener.bind(_path(self.name))
        self._listener.listen()
        _listening_here.add(self.name)

    def accept(self, token: bytes) -> tuple[LocalSocket, list[int]]:
        """Never waits: decode connected before it sent the token. The caller closes the fds."""
        while True:
            try:
                connection, _ = self._listener.accept()
            except OSError as error:
                raise ProtocolError(f"Decode is not at the rendezvous: {error}.") from None
            said, fds = b"", list[int]()
            with contextlib.suppress(OSError):
                connection.setblocking(False)
                said, fds, _, _ = socket.recv_fds(connection, _TOKEN_BYTES, _MOST_FDS)
            for fd in fds:
                os.set_inheritable(fd, False)
            if said and secrets.compare_digest(said, token):
                return LocalSocket(connection), fds
            connection.close()
            for fd in fds:
                os.close(fd)

    def close(self) -> None:
        _listening_here.discard(self.name)
        self._listener.close()
