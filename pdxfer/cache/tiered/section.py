"""A section of the host pool: the pages of one kind, their index, and their way to storage."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

from pdxfer._index import PrefixIndex
from pdxfer.cache.host.budget import HostBudget
from pdxfer.cache.host.pages import HostPages
from pdxfer.cache.pool import KVPool
from pdxfer.cache.storage import Storage
from pdxfer.cache.tiered.events import SectionFeed
from pdxfer.cache.tiered.kinds import PageKind
from pdxfer.cache.tiered.prefix import private_index
from pdxfer.cache.tiered.shared_pool import SharedHostPages, shared_path
from pdxfer.cache.tiered.storage_tier import StorageTier
from pdxfer.errors import Unsupported


@dataclass
class Section:
    """Each section evicts by itself, so windows and states never push out full pages."""

    kind: PageKind
    host: HostPages
    index: PrefixIndex
    storage: StorageTier | None = None
    feed: SectionFeed | None = None

    def in_host(self, keys: Sequence[bytes]) -> list[bool]:
        """Says for each key whether its page is in the host pool now. Nothing is held."""
        found: list[bool] = self.index.contains(b"".join(keys)).astype(bool).tolist()
        return found


def open_section(
    resources: contextlib.ExitStack,
    pool: KVPool,
    kind: PageKind,
    pages: int,
    *,
    storage: Storage | None,
    shared: str | None,
    pin: bool,
    budget: HostBudget,
    timeout: float,
) -> Section:
    """Takes a section's memory, which `resources` will free."""
    allocator = None if storage is None else storage.allocator
    pin = pin and kind.rule != "mark"  # No device copies a mark.
    if shared is None:
        host = HostPages(pool, kind.layout, pages, pin=pin, budget=budget, allocator=allocator)
        resources.callback(host.close)
        return Section(kind, host, private_index(pages))
    if allocator:
        raise Unsupported(
            f"{type(storage).__name__} reads through another process, which could still write a "
            "page after this one was killed. It cannot be used with a shared host pool."
        )
    path = shared_path(shared, pool.shard)
    if kind.rule != "full":
        path = path.with_name(f"{path.name}+{kind.name}")
    host = SharedHostPages(path, pool, kind.layout, pages, pin=pin, budget=budget, timeout=timeout)
    resources.callback(host.close)
    return Section(kind, host, host.index)
