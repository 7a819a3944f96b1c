"""What the cache is measured beside: memcpy, torch indexing, dd and Mooncake's own client."""

import contextlib
import os
import secrets
import shutil
import subprocess
from collections.abc import Sequence

import numpy as np
import torch

from pdxfer.cache.layout.planner import Ids
from pdxfer.cache.pool import KVPool
from pdxfer.cache.storage import Storage
from pdxfer.cache.storage.file import FileStorage
from pdxfer.cache.storage.mooncake import MooncakeStorage, scatter_lists
from pdxfer.cache.tiered import TieredCache
from pdxfer.errors import StorageError


def memcpy(tensors: Sequence[torch.Tensor], host: torch.Tensor, to_host: bool) -> None:
    """One contiguous copy, on one thread."""
    device = tensors[0].view(torch.uint8).as_strided((len(host),), (1,))  # a pool is one buffer
    source, target = (device, host) if to_host else (host, device)
    if device.is_cuda:
        target.copy_(source)
    else:
        np.copyto(target.numpy(), source.numpy())


def index(pool: KVPool, blocks: Ids, host: torch.Tensor, layout: str, to_host: bool) -> None:
    """The same copies as the cache makes, as one would write them in torch."""
    layers, page = len(pool.layers), (pool.spec.block_size, 8, 128)
    kv = host.view(torch.bfloat16)
    if layout == "layer_first":
        kv = kv.view(2, layers, pool.blocks, *page)
    else:
        kv = kv.view(2, pool.blocks, page[0], layers, *page[1:]).permute(0, 3, 1, 2, 4, 5)
    for ids, pages in zip(
        torch.from_numpy(blocks), torch.arange(blocks.size).view(blocks.shape), strict=True
    ):
        for layer in pool.layers:
            for on_host, tensor in zip(kv[:, layer], pool.layer(layer).values(), strict=True):
                by_token = tensor if pool.spec.layout == "NHD" else tensor.transpose(1, 2)
                if to_host:
                    on_host[pages] = by_token[ids].cpu()
                else:
                    by_token[ids] = on_host[pages].to(pool.device)


class Dd:
    """One file, in blocks of a page."""

    name = "dd"

    def __init__(self, storage: FileStorage, pages: int, page_bytes: int) -> None:
        self._path = storage._folder.draft()
        self._size = [f"bs={page_bytes}", f"count={pages}"]

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)

    def write(self) -> None:
        self._dd("if=/dev/zero", f"of={self._path}", "oflag=direct", "conv=fsync")

    def read(self) -> None:
        self._dd(f"if={self._path}", "of=/dev/null", "iflag=direct")

    def _dd(self, *operands: str) -> None:
        done = subprocess.run(["dd", *operands, *self._size], capture_output=True, text=True)
        if done.returncode:
            raise StorageError(f"dd with O_DIRECT failed: {done.stderr.strip()}")


class BareClient:
    """The same objects from the same memory, with the lists made beforehand."""

    name = "Mooncake's client"

    def __init__(self, cache: TieredCache, storage: MooncakeStorage, operations: int) -> None:
        self._client, self._batches = storage._client, []
        for pages in np.arange(cache._host.pages).reshape(operations, -1):
            addresses, sizes = scatter_lists(list(cache._host.buffers(pages).values()))
            names = [f"pdxfer-bench-{secrets.token_hex(32)}" for _ in sizes]
            self._batches.append((names, addresses, sizes))

    def remove(self) -> None:
        for names, *_ in self._batches:
            self._client.batch_remove(names, True)

    def write(self) -> None:
        for batch in self._batches:
            if any(self._client.batch_put_from_multi_buffers(*batch)):
                raise StorageError("Mooncake did not take every object. Is it too small?")

    def read(self) -> None:
        for batch in self._batches:
            if min(self._client.batch_get_into_multi_buffers(*batch)) < 0:
                raise StorageError("Mooncake has evicted objects. Is it too small?")


def _storage_of(cache: TieredCache) -> Storage | None:
    return cache._tier._storage if cache._tier else None


def storage_limit(cache: TieredCache, operations: int) -> Dd | BareClient | None:
    """What writes as many bytes as the host pool has, reads them, and removes them."""
    storage = _storage_of(cache)
    if isinstance(storage, FileStorage):
        return Dd(storage, cache._host.pages, cache._host.page_bytes)
    return BareClient(cache, storage, operations) if isinstance(storage, MooncakeStorage) else None


def check_room(storage: Storage, nbytes: int) -> None:
    if isinstance(storage, FileStorage):
        root = storage._folder.root
        free = shutil.disk_usage(next(p for p in (root, *root.parents) if p.exists())).free
        if free < (needed := int(nbytes * 1.1)):
            raise StorageError(
                f"The benchmark needs {needed:,} bytes, and {root} has {free:,} free. Give fewer "
                "--operations."
            )


def drop_page_cache(cache: TieredCache) -> None:
    """O_DIRECT leaves nothing there, but buffered writes do."""
    if cache._tier and isinstance(storage := _storage_of(cache), FileStorage):
        for path in storage._folder.root.glob("data/*"):
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
