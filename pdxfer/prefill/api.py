"""The calls of the sending side. They check their arguments, tell the protocol, and wait."""

import time
from collections.abc import Mapping
from typing import Any, Self, Unpack

import torch

from pdxfer.cache.layout.planner import BlockTables
from pdxfer.cache.layout.spec import MAX_TOKENS
from pdxfer.cache.pool import KVPool
from pdxfer.checks import flag, whole_number
from pdxfer.errors import (
    Aborted,
    InvalidArgument,
    InvalidState,
    PdxferError,
    Preempted,
    Quarantined,
)
from pdxfer.prefill.link import set_up_link
from pdxfer.prefill.protocol import PrefillProtocol
from pdxfer.prefill.request import PrefillRequest
from pdxfer.prefill.source import Source
from pdxfer.transport.arguments import Addresses, check_request_id
from pdxfer.transport.options import Options, RoleOptions
from pdxfer.transport.peers import Peers
from pdxfer.transport.role import Role, rank_of
from pdxfer.transport.stats import Tally, TransferStats
from pdxfer.transport.wire.codec import EMPTY_MAPPING, attach, pack_mapping
from pdxfer.waiting import blocking

# The protocol cuts off a peer that takes no data. After that only this rank's device can delay it.
_STOP_SECONDS = 65.0


class Prefill(Role):
    """Sends a pool's blocks to decode ranks, layer by layer. With `listen`, they may dial it."""

    def __init__(
        self, pool: KVPool, listen: str | None = None, **options: Unpack[RoleOptions]
    ) -> None:
        rank, checked = rank_of("prefill", pool), Options(**options)
        self._protocol = PrefillProtocol(rank, Tally(rank.role, checked.trace), checked.timeout)
        super().__init__(pool, Peers(pool, checked, self._protocol, set_up_link), listen)

    def send(
        self,
        request_id: str,
        block_ids: BlockTables,
        tokens: int,
        to: Addresses | None = None,
        metadata: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> "Outgoing":
        """Offers a request at once, and waits for nothing. Its blocks are held until it finishes.

        `to` has the addresses of one decode replica's ranks. Without it, the request goes to the
        ranks that ask for it with `expect(source=)`.
        """
        peers = self._peers
        peers.check_open()
        if to is None and not self.address:
            raise InvalidArgument("send() needs `to`, unless this prefill was given `listen`.")
        timeout = self._options.timeout_or_default(timeout)
        tokens = whole_number("tokens", tokens, 0, MAX_TOKENS)
        request_id, packed = check_request_id(request_id), pack_mapping("metadata", metadata)
        source = Source(peers.links.engine, peers.links.contexts, block_ids, tokens)
        request = PrefillRequest(request_id, source, packed)
        with self._reactor.lock:
            peers.check_open()
            self._protocol.begin(request, None if to is None else self._dial("to", to))
        return Outgoing(self, request, timeout)

    def wanted(self) -> list[str]:
        """The ids of the requests that a decode has asked for, and that have not been sent."""
        self._reactor.poll()
        with self._reactor.lock:
            return self._protocol.wanted


class Outgoing:
    """One request, as prefill's caller sees it. Any thread may call it.

    Use it in `async with`, or end it with `finish()` or `abort()`. An engine that cannot wait calls
    `start_finish()` or `start_abort()` instead, and polls `finished`.
    """

    def __init__(self, role: Prefill, request: PrefillRequest, timeout: float) -> None:
        self._role, self._protocol, self._reactor = role, role._protocol, role._reactor
        self._request, self._source, self._timeout = request, request.source, timeout
        self._result = EMPTY_MAPPING
        self._attached: dict[str, Any] = {}
        self._is_complete = False
        """Whether the caller has said that it gave every layer."""
        self._knows_of_failure = False
        """Whether the caller aborted the request, or has had its error raised."""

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
    def finished(self) -> bool:
        """Whether it is done or has failed, and nothing reads its blocks any more."""
        if not self._request.finished:
            self._reactor.poll()
        return self._request.finished

    @property
    def asked(self) -> bool:
        """Whether some decode rank has asked for it, or has been offered it."""
        self._reactor.poll()
        return bool(self._request.legs)

    @property
    def cached_tokens(self) -> int | None:
        """How many leading tokens decode has already. None until all its ranks have granted."""
        self._reactor.poll()
        with self._reactor.lock:
            return self._request.cached_tokens

    @property
    def stats(self) -> TransferStats:
        with self._reactor.lock:
            return self._request.stats

    def layer(
        self,
        layer: int,
        start: int = 0,
        end: int | None = None,
        event: torch.cuda.Event | None = None,
    ) -> None:
        """Says that a layer, or its tokens [start, end), is written and will not change.

        Never blocks. On a GPU the bytes are read once `event` has fired, or else once the work now
        on the current stream is done. After an abort it does nothing.
        """
        if self._takes_more():
            self._source.give(layer, start, end, event)
            self._protocol.note_layer(self._request, layer)

    def extend(self, block_ids: BlockTables) -> None:
        """Adds source blocks after those given so far."""
        if self._takes_more():
            self._source.extend(block_ids)

    def set_result(self, result: Mapping[str, Any]) -> None:
        """Sets what decode gets with the end of the request, such as the first token."""
        if self._takes_more():
            self._result = pack_mapping("The result", result)

    def start_finish(self, timeout: float | None = None) -> None:
        """Says that every layer has been given. If one has not, it aborts the request and raises.

        Decode has `timeout` seconds to take the rest. They start again when it calls `renew()`.
        """
        timeout = (
            self._timeout if timeout is None else self._role._options.timeout_or_default(timeout)
        )
        try:
            result = attach(self._result, self._attached) if self._attached else self._result
            with self._reactor.lock:
                if not self._request.ended:
                    self._source.check_complete()
                    self._role._peers.links.engine.hurry()
                self._is_complete = True
                self._protocol.finish(self._request, result, timeout)
        except PdxferError as error:
            self._fail(_as_cause(error))
            raise

    def start_abort(self, reason: str = "no reason was given", *, preempted: bool = False) -> None:
        """Ends the request on both sides. Its blocks may be read until it is `finished`.

        With `preempted` the error is Preempted, which tells decode to ask for it again.
        """
        kind = Preempted if flag("preempted", preempted) else Aborted
        self._fail(kind(f"Prefill aborted it: {reason}"))

    async def finish(self, timeout: float | None = None) -> None:
        """As `start_finish`, and waits. However it ends, nothing reads the source afterwards."""
        request = self._request
        if timeout is not None:  # A bad argument leaves the request as it is.
            timeout = self._role._options.timeout_or_default(timeout)
        try:
            self.start_finish(timeout)
            while not await self._reactor.wait_for_peer(
                request.finishes, lambda: request.ended, request.deadline - time.monotonic()
            ):
                with self._reactor.lock:
                    self._protocol.check_lease(request)
        except BaseException as error:
            self._fail(_as_cause(error))
            raise
        finally:
            await self._outlast_readers()
        if request.error:
            self._knows_of_failure = True
            raise request.error.with_traceback(None)

    async def abort(self, reason: str = "no reason was given") -> None:
        """As `start_abort`, and returns when nothing reads the source blocks."""
        self.start_abort(reason)
        await self._outlast_readers()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error:
            self._fail(_as_cause(error))
        # An abort from another task may still be waiting for the engine, so this one must too.
        await (self._outlast_readers() if self._knows_of_failure else self.finish())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        blocking(self.__aexit__(kind, error, trace))

    def _attach(self, name: str, value: Any) -> None:
        """For adapters: sends a value with the result, where decode's caller does not see it."""
        self._attached[name] = value

    def _takes_more(self) -> bool:
        """A batch goes on computing a request that it has aborted, so that is no error."""
        if self._is_complete and not self._knows_of_failure:
            raise InvalidState(f"Request {self.request_id!r} has been finished.")
        return not self._knows_of_failure

    def _fail(self, cause: PdxferError) -> None:
        with self._reactor.lock:
            self._knows_of_failure = True
            self._protocol.fail(self._request, cause)

    async def _outlast_readers(self) -> None:
        request, deadline = self._request, time.monotonic() + _STOP_SECONDS
        if request.finished:
            return
        try:
            await self._reactor.wait(request.finishes, lambda: request.finished, _STOP_SECONDS)
        finally:
            # This does not await, so that not even a cancellation lets the caller go early.
            left = deadline - time.monotonic()
            if not self._reactor.block(request.finishes, lambda: request.finished, left):
                raise Quarantined(
                    f"The device may still be reading the blocks of request {request.id!r} "
                    f"after {_STOP_SECONDS:g} s. Do not reuse them until abort() returns."
                )


def _as_cause(error: BaseException) -> PdxferError:
    return Aborted(f"Prefill raised {type(error).__name__}: {error}".removesuffix(": "))
