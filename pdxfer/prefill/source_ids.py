"""The source ids of one block table, which may come chunk by chunk and in padded rows."""

from typing import NamedTuple

import numpy as np

from pdxfer.cache.layout.planner import Ids, check_distinct, check_in_pool
from pdxfer.cache.layout.tables import PLACEHOLDER, Table
from pdxfer.errors import InvalidBlocks


class Addition(NamedTuple):
    """Checked ids, on their way into a SourceIds."""

    position: int
    """Where in the request's list `live` starts."""
    live: Ids
    """The new ids of blocks that the request reads."""
    length: int
    """The list's new length, placeholders included."""
    zeros_from: int | None = None
    """If the last id is a 0 that may be padding, where the zeros that end the list start."""
    is_zero_padded: bool = False


class SourceIds:
    """Tells blocks from padding, and checks each id once. Its owner locks.

    Ids beyond what the tokens need are dropped, and so are -1s, or two or more 0s, that end a row
    where blocks are needed. One 0 in the last place may be either. It becomes a block when a layer
    is given for its tokens. If other ids come first, it was padding or is refused.
    """

    __slots__ = ("_blocks", "_last", "_live", "_seen", "_tokens", "positions", "table")

    def __init__(self, table: Table, blocks: int, tokens: int) -> None:
        self.table, self._blocks, self._tokens = table, blocks, tokens
        self.positions = table.positions(tokens)
        """The places in the list of the blocks that are read."""
        self._live: list[Ids] = []
        self._seen: set[int] | None = None  # made only when ids come for a second time
        self._last = _NOTHING

    @property
    def live(self) -> list[Ids]:
        """The ids so far of the blocks that are read."""
        return self._live

    def tokens_covered(self) -> int:
        """The furthest that a layer may be given without another look at the ids."""
        known = self._last.length - (self._last.zeros_from is not None)
        if known >= self.positions.stop or not self.positions:
            return self._tokens
        if self.table.kind == "state":
            return self._tokens - 1
        return min(max(known, self.positions.start) * self.table.block_tokens, self._tokens - 1)

    def require(self, end: int) -> None:
        """Checks that the tokens before `end` have their blocks, as they are about to be read."""
        if end > self.tokens_covered():
            self._last = self._last._replace(zeros_from=None)
        if end > self.tokens_covered():
            advice = " Pass more to send() or extend(). Trailing 0s and -1s count as padding."
            raise self.table.too_few_ids(end, self.table.blocks_for(end), self._last.length, advice)

    def check(self, row: Ids, used: range) -> Addition:
        """Changes nothing. `used` has the places that any table which shares the list reads."""
        start, replaces_zero = self._last.length, False
        if self._last.zeros_from is not None:
            if not (row > 0).any():
                return self._last._replace(live=row[:0])
            if not self._last.is_zero_padded:
                raise InvalidBlocks(
                    f"The ids so far cover all {self._tokens} tokens and end in 0, and more were "
                    "given, so it is not clear whether that 0 is a block. Pad rows with -1."
                )
            start, replaces_zero = self._last.zeros_from, True
        ids, zeros_from, is_zero_padded = row[: max(used.stop - start, 0)], None, False
        if len(ids) and start + len(ids) > used.start and (last := ids[-1]) in (0, PLACEHOLDER):
            others = np.flatnonzero(ids != last)
            run_start = int(others[-1]) + 1 if len(others) else 0
            if last == PLACEHOLDER or len(ids) - max(run_start, used.start - start) > 1:
                ids = ids[:run_start]
            elif start + len(ids) == used.stop == self.positions.stop:
                zeros_from = start + run_start
                is_zero_padded = len(row) > len(ids) and not row[len(ids) :].any()
        position = max(self.positions.start, start)
        live = ids[position - start : max(self.positions.stop - start, 0)]
        check_in_pool(live, self._blocks)
        check_distinct(live)
        if self._live and len(live):
            self._check_new(live, replaces_zero)
        return Addition(position, live, start + len(ids), zeros_from, is_zero_padded)

    def add(self, addition: Addition) -> None:
        self._last = addition
        if len(addition.live):
            self._live.append(addition.live)
            if self._seen is not None:
                self._seen.update(addition.live.tolist())

    def _check_new(self, live: Ids, replaces_zero: bool) -> None:
        if self._seen is None:
            self._seen = set(np.concatenate(self._live).tolist())
        if repeated := self._seen.intersection(live.tolist()) - ({0} if replaces_zero else set()):
            raise InvalidBlocks(f"Block id {min(repeated)} is given more than once.")


_NOTHING = Addition(0, np.empty(0, np.int64), 0)
