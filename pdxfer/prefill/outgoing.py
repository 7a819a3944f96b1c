"""One request, as prefill's caller sees it."""

import time
from collections.abc import Mapping
from typing import Any, Self

import torch

from pdxfer.cache.layout.planner import BlockTables
from pdxfer.errors import Aborted, InvalidState, PdxferError, PeerLost, PeerUnreachable, Quarantined
from pdxfer.prefill.board import PrefillBoard
from pdxfer.prefill.protocol import Request
from pdxfer.transport.stats import TransferStats
from pdxfer.transport.wire.codec import pack_mapping
from pdxfer.transport.wire.states import SETTLED
from pdxfer.waiting import blocking

# Puts cannot be taken back one by one. A peer that accepts none for this long is cut off.
_STOP_SECONDS = 5.0
# Cutting waits for nothing but this rank's own engine and device.
_CUT_SECONDS = 60.0


class Outgoing:
    """Use it in `async with`, or else end it with `finish()` or `abort()`."""

    def __init__(self, board: PrefillBoard, request: Request, timeout: float) -> None:
        self._board, self._request, self._timeout = board, request, timeout
        self._source = request.source
        self._result = pack_mapping("The result", None)
        self._is_open = True

    @property
    def request_id(self) -> str:
        return self._request.id

    @property
    def tokens(self) -> int:
        return self._source.tokens

    @property
    def error(self) -> PdxferError | None:
        """Why the request failed, as soon as it has. A caller may then stop computing."""
        return self._request.error

    @property
    def stats(self) -> TransferStats:
        with self._board.lock:
            return self._request.stats

    def layer(
        self,
        layer: int,
        start: int = 0,
        end: int | None = None,
        event: torch.cuda.Event | None = None,
    ) -> None:
        """Says that a layer, or its tokens [start, end), is written and will not change.

        Never blocks, and may be called from any thread. On a GPU the bytes are read once `event`
        has fired, or else once the work now on the current stream is done.
        """
        self._check_open()
        self._source.give(layer, start, end, event)
        request, now = self._request, time.monotonic()
        if trace := self._board.trace:
            trace.add(request.id, "compute", int(layer), request.last_layer or request.began, now)
        request.last_layer = now

    def extend(self, block_ids: BlockTables) -> None:
        """Adds source blocks after those given so far."""
        self._check_open()
        self._source.extend(block_ids)

    def set_result(self, result: Mapping[str, Any]) -> None:
        """Sets what decode gets with the end of the request, such as the first token."""
        self._check_open()
        self._result = pack_mapping("The result", result)

    async def finish(self, timeout: float | None = None) -> None:
        """Waits until decode has everything. However it ends, nothing reads the source after.

        The time-out is a lease: it starts again whenever a decode calls `renew()` for the request.
        """
        board, request = self._board, self._request
        timeout = self._timeout if timeout is None else board.options.timeout_or_default(timeout)
        try:
            with board.lock:
                if self._is_open and not request.error:
                    self._is_open = False
                    self._source.check_complete()
                    board.engine.hurry()
                    board.outbox.finish(request, self._result)
            left = timeout
            while not await request.changed.wait(lambda: request.ended, left):
                with board.lock:
                    if (left := request.renewed + timeout - time.monotonic()) <= 0:
                        board.outbox.fail(request, board.outbox.overdue(request, timeout))
        except BaseException as error:
            await self._stop(_as_cause(error))
            raise
        if request.error:
            await self._stop(request.error)
            raise request.error

    async def abort(self, reason: str = "no reason was given") -> None:
        """Ends the request on both sides, and returns when nothing reads the source blocks."""
        await self._stop(Aborted(f"Prefill aborted it: {reason}"))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error:
            await self._stop(_as_cause(error))
        elif self._is_open or not self._request.ended:
            await self.finish()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        blocking(self.__aexit__(kind, error, trace))

    def _check_open(self) -> None:
        if not self._is_open:
            raise InvalidState(f"Request {self.request_id!r} has been finished or aborted.")

    async def _stop(self, cause: PdxferError) -> None:
        board, request = self._board, self._request
        with board.lock:
            self._is_open = False
            board.outbox.fail(request, cause)
            for leg in request.legs:
                if isinstance(request.error, PeerUnreachable):
                    board.give_up_on(leg.peer)
        deadline = time.monotonic() + min(_STOP_SECONDS, board.options.timeout)
        try:
            await request.changed.wait(lambda: request.settled, deadline - time.monotonic())
        finally:
            # Without awaiting, so that not even a second cancellation lets the caller go early.
            if not request.changed.block(lambda: request.settled, deadline - time.monotonic()):
                with board.lock:
                    for leg in request.legs:
                        if leg.state not in SETTLED:
                            board.drop(leg.peer, PeerLost(f"{leg.peer} has stopped taking data."))
                if not request.changed.block(lambda: request.settled, _CUT_SECONDS):
                    raise Quarantined(
                        f"The device may still be reading the blocks of request {request.id!r} "
                        f"after {_CUT_SECONDS:g} s. Do not reuse them until abort() returns."
                    )


def _as_cause(error: BaseException) -> PdxferError:
    return Aborted(f"Prefill raised {type(error).__name__}: {error}".removesuffix(": "))
