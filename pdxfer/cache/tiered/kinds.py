"""The kinds of page that a model has, and which pages of each kind a prefix needs.

Block tables with the same rule share a kind of page. A prefix of n tokens needs:

    full    every page, of the full and the compressed tables
    window  the pages of its last w tokens. Each length of window is a kind
    state   one page, with every state at exactly n
    mark    one tiny page if n is inside a page. It tells a search to try each n in that page

A device has windows and states only for the last token that it computed. So the prefixes of such
a model end wherever a save ended, and their last page, the tail, may be partly filled.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

from pdxfer.cache.host.layout import HostLayout, Stack, cached_tables, checked_page_size
from pdxfer.cache.layout.shard import Shard
from pdxfer.cache.layout.spec import KVSpec, TableSpec, TensorSpec
from pdxfer.cache.tiered.hashing import Prompt, key_from

Rule = Literal["full", "window", "state", "mark"]
_MARK_BYTES = 64


@dataclass(frozen=True)
class PageKind:
    name: str
    rule: Rule
    layout: HostLayout

    def first_token(self, end: int) -> int:
        """The first token of a prefix that this kind's pages are about."""
        if self.rule == "full":
            return 0
        if self.rule == "window":
            table = next(iter(self.layout.tables.values()))
            window = table.window or end
            return max(end - (end % window if table.chunked else window), 0)
        return max(end - 1, 0)

    def pages(self, end: int) -> range:
        """The numbers of the pages that a prefix of `end` tokens needs."""
        size, first = self.layout.page_tokens, self.first_token(end)
        if first >= end or (self.rule == "mark" and not end % size):
            return range(0)
        return range(first // size, -(-end // size))

    def tokens_in(self, page: int, end: int) -> range:
        """The tokens of a prefix that one of its pages is about."""
        size = self.layout.page_tokens
        first = self.first_token(end) if self.rule == "window" else 0
        return range(max(page * size, first), min((page + 1) * size, end))

    def key(self, prompt: Prompt, page: int, end: int) -> bytes:
        """A page that is partly filled has a key of its own, so it never passes for a whole one."""
        if self.rule == "mark":
            return prompt.key_at(page * prompt.page_tokens)
        tokens = self.tokens_in(page, end)
        key = prompt.key_at(tokens.stop)
        return key_from(key, tokens.start) if tokens.start % prompt.page_tokens else key

    def keys(self, prompt: Prompt, end: int) -> list[bytes]:
        """The key of each of `pages`."""
        pages = self.pages(end)
        if len(pages) <= 2:
            return [self.key(prompt, page, end) for page in pages]
        inner = prompt.keys[pages[1] : pages[-1]]
        return [self.key(prompt, pages[0], end), *inner, self.key(prompt, pages[-1], end)]


def kinds_of(spec: KVSpec, shard: Shard, layout: str, page_size: int | None) -> list[PageKind]:
    """One rank's kinds of page, the full one first."""
    tables: dict[tuple[Rule, str], list[str]] = defaultdict(list)
    for name in cached_tables(spec, shard):
        tables[_kind_of(spec.table(name))].append(name)
    kinds = [
        PageKind(name, rule, HostLayout(spec, shard, layout, page_size, names))
        for (rule, name), names in sorted(tables.items())
    ]
    # Every rank needs marks, also a pipeline stage whose own layers keep every token.
    if "mark" in kind_names(spec):
        kinds.append(PageKind("mark", "mark", _MarkLayout(spec, shard, layout, page_size, ())))
    return kinds


def kind_names(spec: KVSpec) -> list[str]:
    """The kinds of page of the whole model. A pipeline stage may have only some of them."""
    names = sorted({_kind_of(spec.table(name))[1] for name in spec.tables})
    return names if names == ["full"] else [*names, "mark"]


def check_cacheable(spec: KVSpec) -> None:
    """Raises if no page size suits all of a model's tables. pdxfer 0.1 exported this."""
    checked_page_size(spec, None)


def _kind_of(table: TableSpec) -> tuple[Rule, str]:
    if table.kind == "window":
        return "window", f"{'chunk' if table.chunked else 'window'}{table.window}"
    return ("state", "state") if table.kind == "state" else ("full", "full")


class _MarkLayout(HostLayout):
    """A mark says all by being there, so its page is a few zeros that belong to no table."""

    def _stack_layers(self) -> list[Stack]:
        mark = Stack(
            name="mark",
            tensor=TensorSpec("mark", _MARK_BYTES, "uint8"),
            layers=(self.layers.start,),
            heads=range(1),
            rows=1,
            pieces=1,
            piece_bytes=_MARK_BYTES,
            page_stride=_MARK_BYTES,
        )
        return [mark]
