"""Mooncake's clients, and how their transfers are stopped.

When a transfer takes too long, Mooncake reports an error and lets it run on. Nothing cancels it
but closing the client, so the client that moves pages can be replaced at any time. The memory that
this process lends to the store belongs to a second client, which stays.
"""

import contextlib
import ctypes
import os
import socket
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any
from urllib.parse import urlsplit

import torch

from pdxfer.cache.storage.base import BuffersInUse
from pdxfer.cache.storage.deadline import within
from pdxfer.cache.storage.url import StorageUrl
from pdxfer.checks import as_integer, parse_size
from pdxfer.errors import InvalidArgument, InvalidState, OutOfMemory, StorageError, Unsupported

NO_SPACE, NOT_FOUND, TRANSFER_FAILED = -200, -704, -800
# A remote call that failed, one that timed out, and what a standalone client may give for either.
NO_ANSWER = frozenset({-900, -901, -1})
MOST_OBJECTS_IN_CALL = 512
CHECKSUM_BYTES = 16
_CONNECT_SECONDS = 5
# Mooncake gives up on a transfer after 60 s, and by default on a remote call after 30 s.
_TRANSFER_SECONDS, _CALL_SECONDS = 60, 30


class Client:
    """One MooncakeDistributedStore, and the calls that are using it."""

    def __init__(self, store: Any) -> None:
        self.store = store
        self.users = 0
        self.registered: list[torch.Tensor] = []
        self.per_thread = threading.local()
        self.closed: Future[None] = Future()

    def register(self, memory: torch.Tensor) -> None:
        if code := self.store.register_buffer(memory.data_ptr(), memory.nbytes):
            raise StorageError(f"Mooncake cannot register {memory.nbytes:,} bytes: error {code}.")
        self.registered.append(memory)

    def close(self) -> None:
        self.store.close()
        self.registered.clear()
        self.closed.set_result(None)


class Clients:
    """Makes clients as they are needed. Thread-safe."""

    def __init__(self, url: StorageUrl) -> None:
        self._options, self._timeout = url.options, url._timeout()
        self.standalone = url._flag("standalone", False)
        self._host, self._port = _address(url, 50052 if self.standalone else 50051)
        self._segment_bytes = parse_size(url.options.get("segment", "1GiB"), "segment")
        self.staging_bytes = parse_size(url.options.get("staging", "16MiB"), "staging")
        try:
            import mooncake.store
        except ImportError as error:
            raise Unsupported(
                f"Mooncake's client did not load: {error}. Install pdxfer's extra 'mooncake', "
                "and the system libraries libibverbs, libcurl and libnuma."
            ) from error
        self.api = mooncake.store
        self._changed = threading.Condition()
        self._current: Client | None = None
        self._lender: Client | None = None
        self._retired: list[Client] = []
        self._memory: list[torch.Tensor] = []
        self._allocated: list[tuple[Any, int]] = []
        self._closed = threading.Event()
        self._name = f"Mooncake at {self.endpoint()}"
        local_host = within(self._timeout, self._name, self._probe)
        self._local_host = url.options.get("local_host") or local_host

    def endpoint(self, port: int | None = None) -> str:
        host = f"[{self._host}]" if ":" in self._host else self._host
        return f"{host}:{port or self._port}"

    def register(self, memory: torch.Tensor) -> None:
        """Also starts lending. A command lends nothing, as pages put there would end with it."""
        with self.borrowed() as client, self._changed:
            if self._segment_bytes and not (self._lender or self.standalone):
                self._lender = self._connect(self._segment_bytes)
            client.register(memory)
            self._memory.append(memory)

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[Client]:
        """The current client, which is not closed before the block ends."""
        with self._changed:
            if self._closed.is_set():
                raise InvalidState("The storage is closed.")
            client = self._current = self._current or self._connect(0)
            client.users += 1
        try:
            yield client
        finally:
            with self._changed:
                client.users -= 1
                self._changed.notify_all()

    def checksum_slots(self, client: Client) -> torch.Tensor:
        """This thread's registered memory for the checksums of one call."""
        if not hasattr(client.per_thread, "slots"):
            nbytes = CHECKSUM_BYTES * MOST_OBJECTS_IN_CALL
            memory = self.allocate(nbytes) if self.standalone else torch.zeros(nbytes).byte()
            client.register(memory)
            client.per_thread.slots = memory
        slots: torch.Tensor = client.per_thread.slots
        return slots

    def check_ended(self, client: Client, codes: list[int], seconds: float) -> None:
        """Raises BuffersInUse if a call that gave these codes may have left a transfer running."""
        errors = {code for code in codes if code in NO_ANSWER or code == TRANSFER_FAILED}
        if not errors:
            return
        problem = f"Mooncake gave error {min(errors)} after {seconds:.0f} s."
        if self.standalone:
            # The other process cannot be stopped from here, so it matters that it reports a failure
            # before any time-out only once all transfers have ended.
            milliseconds = as_integer(os.environ.get("MC_RPC_TIMEOUT_MS")) or 0
            limit = min(milliseconds / 1000, _TRANSFER_SECONDS) if milliseconds > 0 else None
            if seconds > 0.9 * (limit or _CALL_SECONDS):
                raise BuffersInUse(
                    f"{problem} The pages stay out of use until mooncake_client is restarted.",
                    self._when_the_other_process_ends(),
                )
        elif TRANSFER_FAILED in errors or seconds > 0.9 * _TRANSFER_SECONDS:
            self._retire(client)
            raise BuffersInUse(f"{problem} Its client is replaced.", client.closed)

    def allocate(self, nbytes: int) -> torch.Tensor:
        """Memory that the mooncake_client process can map."""
        allocator = self.api.MooncakeHostMemAllocator()
        if not (address := allocator.alloc(nbytes)):
            raise OutOfMemory(f"Mooncake's allocator cannot give {nbytes:,} bytes.")
        self._allocated.append((allocator, address))
        return torch.frombuffer((ctypes.c_ubyte * nbytes).from_address(address), dtype=torch.uint8)

    def close(self) -> None:
        with self._changed:
            clients, self._current, self._lender = (self._current, self._lender), None, None
        for client in filter(None, clients):
            client.close()
        for client in self._retired:
            client.closed.result()
        self._memory.clear()
        while self._allocated:
            allocator, address = self._allocated.pop()
            allocator.free(address)
        self._closed.set()

    def _probe(self) -> str:
        """Raises unless the server is running. Returns this host's address.

        Mooncake's client keeps the GIL while it starts, and retries for minutes, so no thread can
        put a deadline on it. The kernel accepts connections even for a paused server, but only a
        running one hangs up in turn.
        """
        try:
            with socket.create_connection((self._host, self._port), _CONNECT_SECONDS) as probe:
                address = str(probe.getsockname()[0])
                probe.shutdown(socket.SHUT_WR)
                probe.settimeout(self._timeout + 1)
                with contextlib.suppress(ConnectionResetError):
                    probe.recv(1)
                return address
        except (OSError, UnicodeError) as error:
            raise StorageError(f"No Mooncake answers at {self.endpoint()}: {error}.") from error

    def _connect(self, segment_bytes: int) -> Client:
        within(self._timeout, self._name, self._probe)
        client = self._start(segment_bytes)
        for memory in () if segment_bytes else self._memory:
            client.register(memory)
        return client

    def _start(self, segment_bytes: int) -> Client:
        client, option = Client(self.api.MooncakeDistributedStore()), self._options.get
        if self.standalone:
            code = client.store.setup_dummy(0, self.staging_bytes, self.endpoint())
        else:
            code = client.store.setup(
                self._local_host,
                option("metadata", "P2PHANDSHAKE"),
                segment_bytes,
                0 if segment_bytes else self.staging_bytes,
                option("protocol", "tcp").strip().lower(),
                option("devices", ""),
                self.endpoint(),
            )
        if code:
            raise StorageError(f"Mooncake's client did not start: error {code}.")
        return client

    def _retire(self, client: Client) -> None:
        """Closes a client once its calls have returned. Later calls get a new one."""

        def close_when_unused() -> None:
            with self._changed:
                self._changed.wait_for(lambda: not client.users)
            client.close()

        with self._changed:
            if self._current is client:
                self._current = None
                self._retired = [*(old for old in self._retired if not old.closed.done()), client]
                threading.Thread(
                    target=close_when_unused, name="pdxfer-retire", daemon=True
                ).start()

    def _when_the_other_process_ends(self) -> Future[None]:
        """Closing does as well, since this process then no longer maps the memory."""
        ended: Future[None] = Future()

        def watch() -> None:
            with contextlib.suppress(ConnectionRefusedError):
                while not self._closed.is_set():
                    with contextlib.suppress(TimeoutError, ConnectionResetError):
                        socket.create_connection((self._host, self._port), 0.2).close()
                    time.sleep(0.2)
            ended.set_result(None)

        threading.Thread(target=watch, name="pdxfer-retire", daemon=True).start()
        return ended


def _address(url: StorageUrl, usual_port: int) -> tuple[str, int]:
    with contextlib.suppress(ValueError):
        parts = urlsplit(f"//{url.location}")
        if parts.hostname and not url.path.strip("/"):
            return parts.hostname, parts.port or usual_port
    raise InvalidArgument(f"mooncake://{url.location}{url.path} must be mooncake://host:port.")
