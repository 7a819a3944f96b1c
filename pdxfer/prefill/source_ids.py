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
    ends_in_doubt: bool = False
    """Whether the list ends in ids that were counted, and may have been padding."""
    may_be_shifted: bool = False
    """Whether other ids have followed such ones, and so may be further on than they should."""
    zeros_from: int | None = None
    """If the last id that is needed is a 0 in doubt, where the zeros that end the list start."""
    is_zero_padded: bool = False
    zeros: int = 0
    """How many 0s have come, other than as placeholders."""
    may_be_padded: bool = False
    """False while the ids have come in plain lists that would be right with nothing dropped."""


class SourceIds:
    """Tells blocks from padding, and checks each id once. Its owner locks.

    Ids beyond what the tokens need are dropped, and so are -1s, or two or more 0s, that end a row.
    Two endings may be padding or not: a single 0, and a row of nothing but placeholders. These are
    counted, and are beyond doubt once a layer is given for their tokens. If they were padding, the
    list comes out too long, so ids to spare are refused after such an ending, unless the rows are
    plain lists with no other sign of padding: an allocator's list may well end in block 0.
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
        """The furthest that a layer may be given without a call of `require`."""
        if self._last.ends_in_doubt:
            return min(self._tokens_with_ids(), (self._last.length - 1) * self.table.block_tokens)
        return self._tokens_with_ids()

    def require(self, end: int) -> None:
        """Checks that the tokens before `end` have their blocks, as they are about to be read."""
        needed = self.table.blocks_for(end)
        if end > self._tokens_with_ids():
            advice = " Pass more to send() or extend(). Trailing 0s and -1s count as padding."
            raise self.table.too_few_ids(end, needed, self._last.length, advice)
        if self._last.ends_in_doubt and needed >= self._last.length:
            self._last = self._last._replace(ends_in_doubt=False, zeros_from=None)

    def check(self, row: Ids, used: range, is_array: bool = True) -> Addition:
        """Changes nothing. `used` has the places that any table which shares the list reads.

        `is_array` says that the caller gave an array or a tensor, as a row of a block table is.
        """
        last = self._last
        if not len(row):
            return last._replace(live=row)
        if last.zeros_from is not None and not (row > 0).any():
            return last._replace(live=row[:0], may_be_padded=True)
        start, shifted = last.length, last.may_be_shifted or last.ends_in_doubt
        # A row that went on with more 0s shows that its 0 in the last place was padding too.
        if replaces_zero := last.zeros_from is not None and last.is_zero_padded:
            start, shifted = last.zeros_from or 0, last.may_be_shifted
        room = max(used.stop - start, 0)
        ids, spare = row[:room], row[room:]
        placeholders = max(used.start - start, 0)
        count, in_doubt = _count_before_padding(ids, placeholders)
        zeros, padded = last.zeros, last.may_be_padded or is_array or count < len(ids)
        if not padded and row.min() <= 0:
            zeros += int(np.count_nonzero(row[placeholders:] == 0))
            padded = zeros > 1 or bool((row[placeholders:] < 0).any())
        if shifted and padded and used and _has_blocks(spare):
            raise self._unclear()
        ids, zeros_from = ids[:count], None
        in_doubt &= len(row) > 1  # Nobody pads a row to a width of one.
        if in_doubt and start + count == used.stop:
            in_doubt = used.stop == self.positions.stop and not (spare > 0).any()
            zeros_from = start + _start_of_last_run(ids) if in_doubt else None
            if zeros_from == start < used.start:  # Those before it count as placeholders.
                zeros_from, shifted = used.start, True
        position = max(self.positions.start, start)
        live = ids[position - start : max(self.positions.stop - start, 0)]
        check_in_pool(live, self._blocks)
        check_distinct(live)
        if self._live and len(live):
            self._check_new(live, replaces_zero)
        return Addition(
            position=position,
            live=live,
            length=start + count,
            ends_in_doubt=in_doubt,
            may_be_shifted=shifted,
            zeros_from=zeros_from,
            is_zero_padded=zeros_from is not None and len(spare) > 0 and not spare.any(),
            zeros=zeros,
            may_be_padded=padded,
        )

    def add(self, addition: Addition) -> None:
        self._last = addition
        if len(addition.live):
            self._live.append(addition.live)
            if self._seen is not None:
                self._seen.update(addition.live.tolist())

    def _tokens_with_ids(self) -> int:
        if self._last.length >= self.positions.stop or not self.positions:
            return self._tokens
        if self.table.kind == "state":
            return self._tokens - 1
        known = max(self._last.length, self.positions.start)
        return min(known * self.table.block_tokens, self._tokens - 1)

    def _check_new(self, live: Ids, replaces_zero: bool) -> None:
        if self._seen is None:
            self._seen = set(np.concatenate(self._live).tolist())
        if repeated := self._seen.intersection(live.tolist()) - ({0} if replaces_zero else set()):
            raise InvalidBlocks(f"Block id {min(repeated)} is given more than once.")

    def _unclear(self) -> InvalidBlocks:
        return InvalidBlocks(
            f"The table {self.table.name!r} was given more ids than {self._tokens} tokens need, "
            "after a row that ended in one 0 or had only placeholders, so it is not clear whether "
            "those were padding. Pad rows with -1, and only rows that have a block. Give ids that "
            "have no padding as a list."
        )


def _count_before_padding(ids: Ids, placeholders: int) -> tuple[int, bool]:
    """How many ids count, and whether that is in doubt. The first `placeholders` are never read."""
    if not len(ids) or ids[-1] not in (0, PLACEHOLDER):
        return len(ids), False
    run_start = _start_of_last_run(ids)
    # An engine may use 0 as its placeholder, so only the 0s in places that are read tell anything.
    zeros = len(ids) - (max(run_start, placeholders) if len(ids) > placeholders else run_start)
    if ids[-1] == 0 and zeros == 1:
        return len(ids), True
    if run_start or not placeholders:
        return run_start, False
    return min(len(ids), placeholders), True


def _start_of_last_run(ids: Ids) -> int:
    others = np.flatnonzero(ids != ids[-1])
    return int(others[-1]) + 1 if len(others) else 0


def _has_blocks(spare: Ids) -> bool:
    return bool((spare > 0).any()) or np.count_nonzero(spare == 0) == 1


_NOTHING = Addition(0, np.empty(0, np.int64), 0)
