"""A section of the host pool: the pages of one kind, their index, and their way to storage."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

from pdxfer._index import PrefixIndex
from pdxfer.cache.host.budget import HostBudget
from pdxfer.cache.host.pages import HostPages
from pdxfer.cache.host.ranks import Group, smallest
from pdxfer.cache.host.sizes import count_pages
from pdxfer.cache.pool import MAX_BLOCKS, KVPool
from pdxfer.cache.storage import Storage
from pdxfer.cache.tiered.events import SectionFeed
from pdxfer.cache.tiered.held_pages import private_index
from pdxfer.cache.tiered.kinds import PageKind, kind_names
from pdxfer.cache.tiered.shared_pool import SharedHostPages, shared_path
from pdxfer.cache.tiered.storage_tier import StorageTier
from pdxfer.errors import Unsupported

# A mark is tiny, and must outlast the states that it leads to, which are not evicted by age alone.
_MARKS_FOR_EACH_PREFIX = 8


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


def count_section_pages(
    pool: KVPool,
    kinds: Sequence[PageKind],
    host_bytes: int | str | None,
    ratio: float | None,
    full_share: float | None,
) -> list[int]:
    """The pages that this rank would give each kind."""
    layouts = [kind.layout for kind in kinds if kind.rule != "mark"]
    counts = count_pages(pool, layouts, host_bytes, ratio, full_share)
    # A prefix that needs a mark has a page of its own in every other section.
    return counts + [_MARKS_FOR_EACH_PREFIX * min(counts)] * (len(kinds) - len(layouts))


def agree_on_pages(
    kinds: Sequence[PageKind], counts: Sequence[int], group: Group, timeout: float
) -> list[int]:
    """For each kind, the fewest pages among the ranks that have it. A collective call."""
    ours = {kind.name: count for kind, count in zip(kinds, counts, strict=True)}
    # Every rank must take part for every kind, also a pipeline stage that has none of it.
    agreed = {
        name: smallest(ours.get(name, MAX_BLOCKS), group, timeout)
        for name in kind_names(kinds[0].layout.spec)
    }
    return [agreed[name] for name in ours]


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
