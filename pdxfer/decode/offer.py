"""A request that prefill has offered, and that has no blocks yet."""

from functools import cached_property
from typing import Any

from pdxfer.cache.layout.planner import BlockTables
from pdxfer.checks import whole_number
from pdxfer.decode.board import DecodeBoard
from pdxfer.decode.destination import Destination
from pdxfer.decode.incoming import Incoming
from pdxfer.decode.request import Request
from pdxfer.errors import Aborted, InvalidState, OutOfBlocks, Rejected
from pdxfer.transport.wire.codec import unpack_mapping


class Offer:
    """Answer it with `grant` or `reject`. Left alone, it times out."""

    def __init__(self, board: DecodeBoard, request: Request) -> None:
        self._board, self._request = board, request
        self._answered = False

    @property
    def request_id(self) -> str:
        return self._request.id

    @property
    def tokens(self) -> int:
        return self._request.tokens or 0

    @cached_property
    def metadata(self) -> dict[str, Any]:
        return unpack_mapping(self._request.metadata or b"")

    def reject(self, why: str = "no reason was given") -> None:
        with self._board.lock:
            if self._request.target:
                raise InvalidState(f"Request {self.request_id!r} has blocks. Release it instead.")
            self._board.inbox.fail(self._request, Rejected(f"Decode rejected it: {why}"))

    async def grant(
        self,
        block_ids: BlockTables | None = None,
        cached_tokens: int = 0,
        timeout: float | None = None,
    ) -> Incoming:
        """Gives it blocks: the caller's, or else the pool's, for which it waits in line.

        Decode has the first `cached_tokens` already, so they are neither sent nor written. After a
        bad argument the offer still stands.
        """
        board, request = self._board, self._request
        timeout = board.options.timeout_or_default(timeout)
        cached_tokens = whole_number("cached_tokens", cached_tokens, 0, self.tokens)
        with board.lock:
            if self._answered:
                raise InvalidState(f"Request {self.request_id!r} has been granted already.")
            if request.error:
                raise request.error
            if block_ids is not None:
                pool = board.fabric.pool
                board.inbox.grant(
                    request, Destination(pool, block_ids, self.tokens, cached_tokens, False)
                )
            self._answered = True
        if block_ids is None:
            await self._allocate(cached_tokens, timeout)
        if not request.target:
            raise request.error or InvalidState(f"Request {self.request_id!r} has ended.")
        return Incoming(board, request, request.target)

    async def _allocate(self, cached_tokens: int, timeout: float) -> None:
        board, request, pool = self._board, self._request, self._board.fabric.pool
        lobby, needed = board.inbox.lobby, pool.spec.blocks_for(self.tokens)
        needs = f"Request {self.request_id!r} needs {needed} blocks, and"

        def try_to_grant() -> bool:
            if lobby.is_next(request) and (
                target := Destination.allocate(pool, self.tokens, cached_tokens)
            ):
                board.inbox.grant(request, target)
            return bool(request.target or request.ended)

        with board.lock:
            if needed > pool.blocks:
                board.inbox.fail(request, OutOfBlocks(f"{needs} the whole pool has {pool.blocks}."))
            elif not request.ended:
                lobby.join_line(request)
        try:
            if not await request.changed.wait(try_to_grant, timeout):
                late = f"{needs} {pool.free_blocks} are free after {timeout:g} s in line."
                with board.lock:
                    board.inbox.fail(request, OutOfBlocks(late))
        except BaseException as error:
            with board.lock:
                board.inbox.release(request, Aborted(f"Decode raised {error!r} in grant()."))
            raise
