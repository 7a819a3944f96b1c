"""`mooncake://`: Mooncake Store, which moves pages to and from the registered host pool."""

import ctypes
import logging
import re
import socket
import threading
import urllib.request
from collections import Counter
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote, urlsplit

import torch

from pdxfer.cache.host.pool import Buffers
from pdxfer.cache.storage.base import PageFormat, Part, Storage, Usage
from pdxfer.cache.storage.url import StorageUrl
from pdxfer.checks import parse_size
from pdxfer.errors import InvalidArgument, OutOfMemory, StorageError, Unsupported

log = logging.getLogger(__name__)

_OPTIONS = (
    *("segment", "protocol", "devices", "local_host", "metadata", "standalone"),
    *("tag", "keys", "groups", "metrics_port"),
)
_OUR_TAG = "pdxfer1"
_OBJECT_NAMES = {"latent": "k", "draft_latent": "draft_k"}
_CONNECT_SECONDS = 5
_STAGING_BYTES = 16 << 20  # the client wants some, and zero-copy calls do not use it
_NO_SPACE, _NOT_FOUND, _RPC_FAILED = -200, -704, -900


class MooncakeStorage(Storage):
    def __init__(self, url: StorageUrl) -> None:
        url._allow(*_OPTIONS)
        self._options = url.options
        self._standalone = url._flag("standalone", False)
        self._host, self._port = _address(url, 50052 if self._standalone else 50051)
        self._segment_bytes = parse_size(url.options.get("segment", "1GiB"), "segment")
        self._metrics_port = url._number("metrics_port", 9003, 65535)
        self._tag = url.options.get("tag")
        if (keys := url.options.get("keys", "pdxfer")) not in ("pdxfer", "sglang"):
            raise InvalidArgument(f"The option keys is {keys!r}, and must be pdxfer or sglang.")
        self._sglang_keys = keys == "sglang"
        try:
            import mooncake.store
        except ImportError as error:
            raise Unsupported(
                f"Mooncake's client did not load: {error}. Install pdxfer's extra 'mooncake', "
                "and the system libraries libibverbs, libcurl and libnuma."
            ) from error
        self._api = mooncake.store
        self._groups = url._flag("groups", False)
        if self._groups and not hasattr(self._api.ReplicateConfig(), "group_ids"):
            log.warning("This Mooncake client has no group ids, so pages are stored without them.")
            self._groups = False
        if self._standalone:
            self.allocator = self._allocate
        self._client: Any = None
        self._lock = threading.Lock()
        self._registered: list[torch.Tensor] = []
        self._allocated: list[tuple[Any, int]] = []
        # The client would retry for over a minute.
        try:
            with socket.create_connection((self._host, self._port), _CONNECT_SECONDS) as probe:
                self._local_host = url.options.get("local_host") or probe.getsockname()[0]
        except (OSError, UnicodeError) as error:
            raise StorageError(f"No Mooncake answers at {url.location}: {error}.") from error

    def accept(self, form: PageFormat) -> None:
        if self._sglang_keys and form.shard.dcp_size > 1:
            raise Unsupported("keys=sglang does not cover decode context parallelism.")
        if len(set(suffixes := self._suffixes(form))) < len(suffixes):
            raise Unsupported(f"Two of a page's objects would have the same key: {suffixes}.")

    def register(self, memory: torch.Tensor) -> None:
        client = self._connected(self._segment_bytes)
        if code := client.register_buffer(memory.data_ptr(), memory.nbytes):
            raise StorageError(f"Mooncake cannot register the host pool: error {code}.")
        self._registered.append(memory)

    def count(self, form: PageFormat, keys: Sequence[bytes]) -> int:
        there = self._exist(self._names(form, keys))
        return [*there, False].index(False) // len(form.parts)

    def put(
        self, form: PageFormat, keys: Sequence[bytes], buffers: Sequence[Buffers]
    ) -> list[bool]:
        form._check(keys, buffers)
        names = self._names(form, keys)
        there = self._exist(names)
        if due := [at for at, exists in enumerate(there) if not exists]:
            config = self._api.ReplicateConfig()
            if self._groups:
                pages = self._page_names(form, keys)
                config.group_ids = [f"sglang-hicache:{pages[at // len(form.parts)]}" for at in due]
            lists = ([values[at] for at in due] for values in (names, *scatter_lists(buffers)))
            codes = self._reached(self._connected().batch_put_from_multi_buffers(*lists, config))
            for at, code in zip(due, codes, strict=True):
                there[at] = code == 0
            if errors := [code for code in codes if code]:
                why = "it has no room" if errors[0] == _NO_SPACE else f"error {errors[0]}"
                log.warning("Mooncake did not store %d objects: %s.", len(errors), why)
        return _by_page(there, form)

    def get(
        self, form: PageFormat, keys: Sequence[bytes], buffers: Sequence[Buffers]
    ) -> list[bool]:
        form._check(keys, buffers)
        names = self._names(form, keys)
        lengths = self._reached(
            self._connected().batch_get_into_multi_buffers(names, *scatter_lists(buffers))
        )
        # Some clients report success for an object that is shorter than its buffer.
        wanted = [part.nbytes for part in form.parts] * len(keys)
        whole = [length == nbytes for length, nbytes in zip(lengths, wanted, strict=True)]
        if bad := [at for at, good in enumerate(whole) if not good and lengths[at] != _NOT_FOUND]:
            log.warning(
                "%d objects are misses. For %r Mooncake gave %d, and not its %d bytes.",
                *(len(bad), names[bad[0]], lengths[bad[0]], wanted[bad[0]]),
            )
            for at in bad:
                self._discard_unless_of(names[at], wanted[at])
        return _by_page(whole, form)

    def clear(self, form: PageFormat | None = None) -> int:
        removed = self._connected().remove_by_regex(self._pattern(form), True)
        if removed < 0:
            raise StorageError(f"Mooncake did not remove the pages: error {removed}.")
        return int(removed)

    def usage(self) -> list[Usage]:
        """The client cannot list keys, so this asks the master's HTTP port."""
        url = f"http://{self._endpoint(self._metrics_port)}/get_all_keys"
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with direct.open(url, timeout=30) as reply:
                names = reply.read().decode(errors="replace").splitlines()
        except OSError as error:
            raise StorageError(f"{url} does not answer ({error}). Set metrics_port.") from error
        ours = re.compile(f"{self._pattern(None)}([0-9a-f]+)_(.*)_[0-9a-f]{{64}}_")
        objects: Counter[tuple[str, ...]] = Counter()
        nbytes: Counter[tuple[str, ...]] = Counter()
        for name in names:
            if (match := ours.match(name)) and (size := self._connected().get_size(name)) > 0:
                objects[match.groups()] += 1
                nbytes[match.groups()] += size
        return [Usage(kind[0], kind[1], objects[kind], nbytes[kind]) for kind in sorted(objects)]

    def close(self) -> None:
        client, self._client = self._client, None
        if client:
            for memory in self._registered:
                client.unregister_buffer(memory.data_ptr())
            client.close()
        self._registered.clear()
        while self._allocated:
            allocator, address = self._allocated.pop()
            allocator.free(address)

    def _connected(self, segment_bytes: int = 0) -> Any:
        """Only a cache lends memory to the store: pages put in a command's would end with it."""
        with self._lock:
            if self._client is None:
                client, option = self._api.MooncakeDistributedStore(), self._options.get
                if self._standalone:
                    code = client.setup_dummy(0, _STAGING_BYTES, self._endpoint(self._port))
                else:
                    code = client.setup(
                        *(self._local_host, option("metadata", "P2PHANDSHAKE"), segment_bytes),
                        *(_STAGING_BYTES, option("protocol", "tcp"), option("devices", "")),
                        self._endpoint(self._port),
                    )
                if code:
                    raise StorageError(f"Mooncake's client did not start: error {code}.")
                self._client = client
            return self._client

    def _allocate(self, nbytes: int) -> torch.Tensor:
        """Memory that the mooncake_client process can map."""
        allocator = self._api.MooncakeHostMemAllocator()
        if not (address := allocator.alloc(nbytes)):
            raise OutOfMemory(f"Mooncake's allocator cannot give {nbytes:,} bytes.")
        self._allocated.append((allocator, address))
        return torch.frombuffer((ctypes.c_ubyte * nbytes).from_address(address), dtype=torch.uint8)

    def _endpoint(self, port: int) -> str:
        return f"[{self._host}]:{port}" if ":" in self._host else f"{self._host}:{port}"

    def _exist(self, names: list[str]) -> list[bool]:
        return [code == 1 for code in self._reached(self._connected().batch_is_exist(names))]

    def _discard_unless_of(self, name: str, nbytes: int) -> None:
        """`put` skips a key that exists, so an object of another length would be a miss for ever.

        Under SGLang's keys it may be the good page of another geometry, and stays.
        """
        if not self._sglang_keys and 0 <= self._connected().get_size(name) != nbytes:
            self._connected().remove(name, True)

    def _reached(self, codes: list[int]) -> list[int]:
        if _RPC_FAILED in codes:
            raise StorageError(f"Mooncake at {self._endpoint(self._port)} does not answer.")
        return codes

    def _names(self, form: PageFormat, keys: Sequence[bytes]) -> list[str]:
        suffixes = self._suffixes(form)
        return [page + suffix for page in self._page_names(form, keys) for suffix in suffixes]

    def _page_names(self, form: PageFormat, keys: Sequence[bytes]) -> list[str]:
        prefix = self._prefix(form)
        return [prefix + key.hex() for key in keys]

    def _prefix(self, form: PageFormat) -> str:
        model = form.model.replace("/", "-")
        if self._sglang_keys:
            return f"{self._tag_prefix()}{model}-dtype_{form.dtype}_"
        return f"{self._tag_prefix()}{_OUR_TAG}-{form.fingerprint}_{quote(model)}_"

    def _tag_prefix(self) -> str:
        return "" if self._tag is None else f"{self._tag}_"

    def _suffixes(self, form: PageFormat) -> list[str]:
        return [
            f"_{self._owner(form, part)}_{quote(_OBJECT_NAMES.get(part.name, part.name))}"
            for part in form.parts
        ]

    def _owner(self, form: PageFormat, part: Part) -> str:
        """Our fingerprint has the layers and the heads in a part, so its place says the rest."""
        if not self._sglang_keys:
            return str(part.heads.start // len(part.heads)) if part.heads else ""
        stage = form.shard.pp_rank if form.shard.pp_size > 1 else None
        return "_".join(str(rank) for rank in (part.rank, stage) if rank is not None)

    def _pattern(self, form: PageFormat | None) -> str:
        if form is None and self._sglang_keys:
            raise Unsupported("With keys=sglang, nothing tells pdxfer's objects from others'.")
        prefix = self._prefix(form) if form else f"{self._tag_prefix()}{_OUR_TAG}-"
        # The master's regular expressions are ECMAScript's, where only these may be escaped.
        return "^" + re.sub(r"[\\^$.*+?()[\]{}|]", r"\\\g<0>", prefix)


def _address(url: StorageUrl, usual_port: int) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{url.location}")
        if parts.hostname and not url.path.strip("/"):
            return parts.hostname, parts.port or usual_port
    except ValueError:
        pass
    raise InvalidArgument(f"mooncake://{url.location}{url.path} must be mooncake://host:port.")


def scatter_lists(buffers: Sequence[Buffers]) -> tuple[list[list[int]], list[list[int]]]:
    """The addresses and the sizes of each object, page by page."""
    pages = zip(*(addresses.tolist() for addresses, _ in buffers), strict=True)
    sizes = [[nbytes] * addresses.shape[1] for addresses, nbytes in buffers]
    return [part for page in pages for part in page], sizes * len(buffers[0].addresses)


def _by_page(objects: list[bool], form: PageFormat) -> list[bool]:
    parts = len(form.parts)
    return [all(objects[at : at + parts]) for at in range(0, len(objects), parts)]
