"""One request, as decode's caller sees it."""

import time
from functools import cached_property
from typing import Any, Self

from pdxfer.cache.pool import check_layer
from pdxfer.decode.board import DecodeBoard
from pdxfer.decode.destination import Destination
from pdxfer.decode.request import Request
from pdxfer.errors import Aborted, PdxferError, Quarantined, Timeout
from pdxfer.transport.stats import TransferStats
from pdxfer.transport.wire.codec import unpack_mapping
from pdxfer.transport.wire.states import SETTLED
from pdxfer.waiting import blocking

_POLL = 0.001


class Incoming:
    """A request that has blocks. They are its own until `release()`, which `async with` calls."""

    def __init__(self, board: DecodeBoard, request: Request, target: Destination) -> None:
        self._board, self._request, self._target = board, request, target
        self._in_use: tuple[int, float] | None = None

    @property
    def request_id(self) -> str:
        return self._request.id

    @property
    def tokens(self) -> int:
        return self._request.tokens or 0

    @property
    def cached_tokens(self) -> int:
        return self._target.cached_tokens

    @cached_property
    def block_ids(self) -> Any:
        """A list, or a dict of lists if the ids were given by table."""
        tables = {table: ids.tolist() for table, ids in self._target.ids.items()}
        return tables if self._target.by_table else tables.popitem()[1]

    @property
    def metadata(self) -> dict[str, Any]:
        """That of the first sender's offer. Empty until there is one."""
        packed = self._request.metadata
        return unpack_mapping(packed) if packed else {}

    @property
    def result(self) -> dict[str, Any]:
        """The senders' results so far, merged: a later stage or a higher rank wins."""
        with self._board.lock:
            legs = sorted(
                self._request.senders,
                key=lambda leg: (leg.peer.rank.layers.start, leg.peer.rank.shard.tp_rank),
            )
        results = (unpack_mapping(leg.result) for leg in legs if leg.result)
        return {name: value for result in results for name, value in result.items()}

    @property
    def finished(self) -> bool:
        """Whether `done()` would return or raise at once."""
        return bool(self._request.ended)

    @property
    def error(self) -> PdxferError | None:
        return self._request.error

    @property
    def released(self) -> bool:
        """Whether `release()` has taken effect, so that the blocks may be reused."""
        with self._board.lock:
            return self._request.released and self._request.settled

    @property
    def stats(self) -> TransferStats:
        with self._board.lock:
            return self._request.stats

    async def layer(self, layer: int, timeout: float | None = None) -> None:
        """Returns once all of a layer is in place. A time-out fails the request."""
        layer = check_layer(layer, self._board.fabric.pool.layers)
        await self._wait(layer, timeout)
        self._in_use = layer, time.monotonic()

    async def done(self, timeout: float | None = None) -> None:
        """Returns once every layer, and the result, is in place. A time-out fails the request."""
        await self._wait(None, timeout)

    async def release(self, timeout: float | None = None) -> None:
        """Aborts the request if it is unfinished, and returns when no writer can touch its blocks.

        After Quarantined, the blocks still go back by themselves once the writer has stopped.
        """
        await self._release("Decode released it.", timeout)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error:
            await self._release(f"Decode raised {type(error).__name__}: {error}", None)
        else:
            await self.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        blocking(self.__aexit__(kind, error, trace))

    def _trace_use(self) -> None:
        """The caller is taken to compute on a layer from `layer()` until its next wait."""
        in_use, self._in_use = self._in_use, None
        if in_use and self._board.trace:
            self._board.trace.add(self.request_id, "compute", *in_use, time.monotonic())

    async def _wait(self, layer: int | None, timeout: float | None) -> None:
        """For a layer, or with None for the end."""
        self._trace_use()
        board, request = self._board, self._request
        timeout = board.options.timeout_or_default(timeout)
        if layer is None:
            waiting = request.ending.wait(lambda: request.ended, timeout)
        else:
            waiting = request.changed.wait(
                lambda: request.ended or request.has_landed(layer), timeout
            )
        if not await waiting:
            with board.lock:
                what = "all its layers" if layer is None else f"layer {layer}"
                late = f"Request {request.id!r} lacks {what} after {timeout:g} s"
                board.inbox.fail(request, Timeout(f"{late}: {request.awaited()}."))
        if request.error:
            raise request.error

    async def _release(self, reason: str, timeout: float | None) -> None:
        self._trace_use()
        board, request = self._board, self._request
        timeout = board.options.timeout_or_default(timeout)
        try:
            if self._target.owned and not request.released:
                await self._outlast_readers()
        finally:
            with board.lock:
                board.inbox.release(request, Aborted(reason.removesuffix(": ")))
        if not await request.changed.wait(lambda: request.settled, timeout):
            writers = [str(leg.peer) for leg in request.senders if leg.state not in SETTLED]
            raise Quarantined(
                f"The blocks of request {request.id!r} may still be written by "
                f"{', '.join(writers)}, which has not stopped in {timeout:g} s. "
                "Do not reuse them until release() returns."
            )

    async def _outlast_readers(self) -> None:
        """The next request may be written into the blocks at once, and not on this stream."""
        copier = self._board.fabric.copier
        if mark := copier.record_event():
            try:
                while not await self._request.changed.wait(lambda: copier.has_passed(mark), _POLL):
                    pass
            except BaseException:
                copier.wait_for(mark)
                raise
