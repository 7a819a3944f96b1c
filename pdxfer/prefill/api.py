"""The sending role."""

from collections.abc import Mapping
from typing import Any, Unpack

from pdxfer.cache.layout.planner import BlockTables
from pdxfer.cache.layout.spec import MAX_TOKENS
from pdxfer.cache.pool import KVPool
from pdxfer.checks import whole_number
from pdxfer.errors import InvalidArgument
from pdxfer.prefill.board import PrefillBoard
from pdxfer.prefill.outgoing import Outgoing
from pdxfer.prefill.protocol import Request
from pdxfer.prefill.source import Source
from pdxfer.transport.arguments import Addresses, check_request_id
from pdxfer.transport.options import Options, RoleOptions
from pdxfer.transport.role import Role, check_pool
from pdxfer.transport.wire.codec import pack_mapping


class Prefill(Role):
    """Sends a pool's blocks to decode ranks, layer by layer. With `listen`, they may dial it."""

    def __init__(
        self, pool: KVPool, listen: str | None = None, **options: Unpack[RoleOptions]
    ) -> None:
        self._board = PrefillBoard(check_pool(pool), Options(**options))
        super().__init__(self._board, listen)

    def send(
        self,
        request_id: str,
        block_ids: BlockTables,
        tokens: int,
        to: Addresses | None = None,
        metadata: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> Outgoing:
        """Offers a request at once, and waits for nothing.

        `to` has the addresses of one decode replica's ranks. Without it, the request goes to the
        ranks that ask for it with `expect(source=)`.
        """
        board = self._board
        board.check_open()
        if to is None and not self.address:
            raise InvalidArgument("send() needs `to`, unless this prefill was given `listen`.")
        timeout = board.options.timeout_or_default(timeout)
        tokens = whole_number("tokens", tokens, 0, MAX_TOKENS)
        request = Request(
            check_request_id(request_id),
            Source(board.engine, board.fabric, block_ids, tokens),
            pack_mapping("metadata", metadata),
            board.changed.sibling(),
        )
        dial = None if to is None else self._dialler("to", to)
        with board.lock:
            board.check_open()
            board.outbox.begin(request, dial() if dial else None)
        return Outgoing(board, request, timeout)

    def _in_flight(self) -> int:
        return len(self._board.outbox.in_flight)
