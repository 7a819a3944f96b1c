"""The receiving role."""

from typing import Unpack

from pdxfer.cache.layout.planner import BlockTables
from pdxfer.cache.layout.spec import MAX_TOKENS
from pdxfer.cache.pool import KVPool
from pdxfer.checks import whole_number
from pdxfer.decode.board import DecodeBoard
from pdxfer.decode.destination import Destination
from pdxfer.decode.incoming import Incoming
from pdxfer.decode.offer import Offer
from pdxfer.decode.request import Request
from pdxfer.errors import InvalidArgument, InvalidState, Timeout
from pdxfer.transport.arguments import Addresses, check_request_id
from pdxfer.transport.options import Options, RoleOptions
from pdxfer.transport.role import Role, check_pool
from pdxfer.transport.wire.messages import Renew


class Decode(Role):
    """Receives blocks into a pool. Use either `expect`, or `offer` and `accept`.

    With `listen=None` it only dials. At most `max_pending` offers wait for blocks.
    """

    def __init__(
        self,
        pool: KVPool,
        listen: str | None = "tcp://127.0.0.1:0",
        *,
        max_pending: int = 16384,
        **options: Unpack[RoleOptions],
    ) -> None:
        max_pending = whole_number("max_pending", max_pending, 1)
        self._board = DecodeBoard(check_pool(pool), Options(**options), max_pending)
        self._style: str | None = None
        super().__init__(self._board, listen)

    def expect(
        self,
        request_id: str,
        block_ids: BlockTables,
        tokens: int,
        cached_tokens: int = 0,
        source: Addresses | None = None,
    ) -> Incoming:
        """Grants blocks to a request that the caller knows of, before or after prefill offers it.

        `source` has the addresses of one prefill replica's ranks, where decode is the side to dial.
        """
        board = self._board
        check_request_id(request_id)
        tokens = whole_number("tokens", tokens, 0, MAX_TOKENS)
        if source is None and not self.address:
            raise InvalidArgument("expect() needs `source`, as this decode does not listen.")
        dial = None if source is None else self._dialler("source", source)
        with board.lock:
            self._check_style("expect()")
            board.inbox.check_unexpected(request_id)
            sources = dial() if dial else []
            target = Destination(self.pool, block_ids, tokens, cached_tokens, owned=False)
            self._style = "expect()"
            request = board.inbox.expect(request_id, tokens, target, sources)
        return Incoming(board, request, target)

    def renew(self, request_id: str, source: Addresses) -> None:
        """Restarts the time-out of a request that waits at `source` while decode has no blocks."""
        message = Renew(request_id=check_request_id(request_id))
        dial = self._dialler("source", source)
        with self._board.lock:
            for peer in dial():
                peer.send(message)

    async def offer(self, timeout: float | None = None) -> Offer:
        """The next request that a prefill offers. Without a `timeout` it may wait for ever."""
        board = self._board
        timeout = None if timeout is None else board.options.timeout_or_default(timeout)
        taken: list[Request] = []

        def take() -> bool:
            self._check_style("offer()")
            self._style = "offer()"
            if request := board.inbox.lobby.next_unseen():
                request.claimed = True
                taken.append(request)
            return bool(taken)

        if not await board.inbox.offered.wait(take, timeout):
            raise Timeout(f"No prefill offered a request to {self.address} in {timeout:g} s.")
        return Offer(board, taken[0])

    async def accept(self, timeout: float | None = None) -> Incoming:
        """Short for `offer()`, then `grant()`."""
        offer = await self.offer(timeout)
        return await offer.grant(timeout=timeout)

    def _check_style(self, style: str) -> None:
        self._board.check_open()
        if self._style not in (None, style):
            raise InvalidState(f"This decode uses {self._style}, so it cannot also use {style}.")

    def _in_flight(self) -> int:
        return sum(
            request.claimed for same_id in self._board.inbox.open.values() for request in same_id
        )
