"""The calls of the receiving side. They check their arguments, tell the protocol, and wait."""

import math
import time
from collections.abc import Callable
from functools import cached_property
from typing import Any, Self, Unpack

from pdxfer.cache.layout.planner import BlockTables
from pdxfer.cache.layout.spec import MAX_TOKENS
from pdxfer.cache.pool import KVPool, check_layer, memory_of
from pdxfer.checks import as_integer, seconds, whole_number
from pdxfer.decode.destination import Destination
from pdxfer.decode.link import set_up_link
from pdxfer.decode.protocol import DecodeProtocol
from pdxfer.decode.request import DecodeRequest
from pdxfer.errors import (
    Aborted,
    InvalidArgument,
    InvalidState,
    PdxferError,
    Quarantined,
    Rejected,
    Timeout,
)
from pdxfer.transport.arguments import Addresses, check_request_id
from pdxfer.transport.options import Options, RoleOptions
from pdxfer.transport.peers import Peers
from pdxfer.transport.role import Role, rank_of
from pdxfer.transport.stats import Tally, TransferStats
from pdxfer.transport.wire.codec import ATTACHED, unpack_mapping
from pdxfer.transport.wire.messages import Renew
from pdxfer.transport.wire.states import SETTLED
from pdxfer.waiting import blocking

# How long closing waits for writers on this host to stop. The quarantine goes on without it.
_CLOSE_SECONDS = 2.0
_GPU_POLL_SECONDS = 0.001


class Decode(Role):
    """Receives blocks into a pool.

    Either the caller names the requests, with `expect` and `ask`, or it takes whatever is offered,
    with `offer`, `poll_offer` and `accept`. With `listen=None` it only dials. At most
    `max_pending` offers wait for blocks.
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
        rank, checked = rank_of("decode", pool), Options(**options)
        tally = Tally(rank.role, checked.trace)
        self._protocol = DecodeProtocol(rank, pool, tally, checked.timeout, max_pending)
        self._style: str | None = None
        super().__init__(pool, Peers(pool, checked, self._protocol, set_up_link), listen)
        memory_of(pool).blocks.on_free.add(self._on_blocks_freed)

    def expect(
        self,
        request_id: str,
        block_ids: BlockTables,
        tokens: int,
        cached_tokens: int = 0,
        source: Addresses | None = None,
    ) -> "Incoming":
        """Grants blocks to a request that the caller knows of, before or after prefill offers it.

        `source` has the addresses of one prefill replica's ranks, where decode is the side to dial.
        """
        check_request_id(request_id)
        tokens = whole_number("tokens", tokens, 0, MAX_TOKENS)
        if source is None and not self.address:
            raise InvalidArgument("expect() needs `source`, as this decode does not listen.")
        with self._reactor.lock:
            self._check_style("expect()")
            self._protocol.check_unexpected(request_id)
            sources = [] if source is None else self._dial("source", source)
            destination = Destination(self.pool, block_ids, tokens, cached_tokens, owned=False)
            self._style = "expect()"
            request = self._protocol.ask(request_id, sources, destination)
        return Incoming(self, request, destination)

    def ask(self, request_id: str, source: Addresses) -> "Offer":
        """As `expect`, for a scheduler that takes blocks only once prefill has begun the request.

        Poll the result's `offered` and `error`, then grant or reject it. It has no deadline here,
        and prefill keeps it for as long as `renew` is called.
        """
        check_request_id(request_id)
        with self._reactor.lock:
            self._check_style("expect()")
            self._protocol.check_unexpected(request_id)
            sources = self._dial("source", source)
            self._style = "expect()"
            return Offer(self, self._protocol.ask(request_id, sources))

    def renew(self, request_id: str, source: Addresses) -> None:
        """Restarts the time-out of a request that waits at `source` while decode has no blocks."""
        message = Renew(request_id=check_request_id(request_id))
        with self._reactor.lock:
            for peer in self._dial("source", source):
                peer.send(message)

    def poll_offer(self) -> "Offer | None":
        """The next request that a prefill has offered, or None. It never waits."""
        self._reactor.poll()
        return self._claim_offer()

    async def offer(self, timeout: float | None = None) -> "Offer":
        """The next request that a prefill offers. Without a `timeout` it may wait for ever."""
        timeout = math.inf if timeout is None else self._options.timeout_or_default(timeout)
        protocol, deadline = self._protocol, time.monotonic() + timeout

        def has_news() -> bool:
            return bool(protocol.waiting.unclaimed) or self._peers.closed

        try:
            while not (offer := self._claim_offer()):
                left = deadline - time.monotonic()
                if not await self._reactor.wait_for_peer(
                    protocol.offered, has_news, left, for_offer=True
                ):
                    raise Timeout(
                        f"No prefill offered a request to {self.address} in {timeout:g} s."
                    )
        except BaseException:
            if protocol.waiting.unclaimed:  # This caller may have been the one woken for it.
                protocol.offered.notify_one()
            raise
        return offer

    async def accept(self, timeout: float | None = None) -> "Incoming":
        """Short for `offer()`, then `grant()`."""
        offer = await self.offer(timeout)
        return await offer.grant(timeout=timeout)

    def _claim_offer(self) -> "Offer | None":
        with self._reactor.lock:
            self._check_style("offer()")
            self._style = "offer()"
            request = self._protocol.claim_next()
        return Offer(self, request) if request else None

    def _check_style(self, style: str) -> None:
        self._peers.check_open()
        if self._style not in (None, style):
            raise InvalidState(f"This decode uses {self._style}, so it cannot also use {style}.")

    def _on_blocks_freed(self) -> None:
        """The pool calls this from any thread, without the role's lock."""
        if self._protocol.waiting.block_queue:
            self._reactor.soon(self._protocol.serve_block_queue)

    def _shut_down(self) -> None:
        super()._shut_down()
        memory_of(self.pool).blocks.on_free.discard(self._on_blocks_freed)
        protocol, timeout = self._protocol, min(_CLOSE_SECONDS, self._options.timeout)
        self._reactor.block(
            protocol.writer_stopped, lambda: not protocol.unstopped_writers, timeout
        )


class Offer:
    """A request that has no blocks yet. Grant or reject it. Left alone, it times out."""

    def __init__(self, role: Decode, request: DecodeRequest) -> None:
        self._role, self._protocol, self._reactor = role, role._protocol, role._reactor
        self._request = request
        self._metadata: dict[str, Any] | None = None
        self._is_queued = self._is_answered = False
        self._cached_tokens = 0

    @property
    def request_id(self) -> str:
        return self._request.id

    @property
    def tokens(self) -> int:
        return self._request.tokens or 0

    @property
    def metadata(self) -> dict[str, Any]:
        if self._metadata is None and self._request.metadata:
            self._metadata = unpack_mapping(self._request.metadata)
        return {} if self._metadata is None else self._metadata

    @property
    def offered(self) -> bool:
        """False only for a request that `ask` has asked for, until its tokens and metadata come."""
        if not self._request.senders:
            self._reactor.poll()
        with self._reactor.lock:  # Another thread may be half way through the first offer.
            return bool(self._request.senders)

    @property
    def error(self) -> PdxferError | None:
        return self._request.error

    def reject(self, why: str = "no reason was given") -> None:
        with self._reactor.lock:
            if self._is_answered and self._request.destination:
                raise InvalidState(f"Request {self.request_id!r} has blocks. Release it instead.")
            self._protocol.release(self._request, Rejected(f"Decode rejected it: {why}"))

    def try_grant(
        self, block_ids: BlockTables | None = None, cached_tokens: int = 0
    ) -> "Incoming | None":
        """As `grant`, but it never waits: it returns None while the pool lacks the blocks.

        The offer then keeps its place in line. Call this again, with the same `cached_tokens`,
        until it returns or raises, or reject the offer. An offer with an `error` holds no blocks.
        """
        request = self._request
        self._reactor.poll()
        with self._reactor.lock:
            if self._is_answered or not self._is_queued:
                self._answer(block_ids, cached_tokens, timed=False)
            elif not request.error and (
                block_ids is not None or as_integer(cached_tokens) != self._cached_tokens
            ):
                raise InvalidState(
                    f"Request {self.request_id!r} is in line for the pool's blocks. Call "
                    f"try_grant(cached_tokens={self._cached_tokens}) as before, or reject it."
                )
            if request.error and request.is_uncollected:
                raise request.error.with_traceback(None)
            self._protocol.await_collection(request, not (request.destination or request.ended))
            if request.is_uncollected:
                return None
            self._is_answered = True
        return self._incoming()

    async def grant(
        self,
        block_ids: BlockTables | None = None,
        cached_tokens: int = 0,
        timeout: float | None = None,
    ) -> "Incoming":
        """Gives it blocks: the caller's, or else the pool's, for which it waits in line.

        Decode has the first `cached_tokens` already, so they are neither sent nor written. After a
        bad argument the offer still stands.
        """
        request, timeout = self._request, self._role._options.timeout_or_default(timeout)

        def is_decided() -> bool:
            return bool(request.destination or request.ended)

        with self._reactor.lock:
            self._answer(block_ids, cached_tokens, timed=True)
            self._is_answered = True
        try:
            if not is_decided() and not await self._reactor.wait(
                request.changed, is_decided, timeout
            ):
                with self._reactor.lock:
                    if not is_decided():
                        self._protocol.time_out(request, timeout)
        except BaseException as error:
            with self._reactor.lock:
                self._protocol.release(request, Aborted(f"Decode raised {error!r} in grant()."))
            raise
        return self._incoming()

    def _answer(self, block_ids: BlockTables | None, cached_tokens: int, timed: bool) -> None:
        request = self._request
        if self._is_answered or self._is_queued:
            raise InvalidState(f"Request {self.request_id!r} has been granted already.")
        if request.error:
            raise request.error.with_traceback(None)
        if not request.senders:
            raise InvalidState(f"Request {self.request_id!r} has not been offered yet.")
        cached_tokens = whole_number("cached_tokens", cached_tokens, 0, self.tokens)
        if block_ids is None:
            self._is_queued, self._cached_tokens = True, cached_tokens
            self._protocol.queue_for_blocks(request, cached_tokens, timed)
        else:
            pool = self._role.pool
            self._protocol.grant(
                request, Destination(pool, block_ids, self.tokens, cached_tokens, owned=False)
            )

    def _incoming(self) -> "Incoming":
        request = self._request
        if request.destination:
            return Incoming(self._role, request, request.destination)
        assert request.error, "a request that the caller has claimed ends only with blocks or fails"
        raise request.error.with_traceback(None)


class Incoming:
    """A request that has blocks. They are its own until `release()`, which `async with` calls.

    An engine that cannot wait polls `has_layer()` and `finished`, calls `start_release()`, and
    polls `released`.
    """

    def __init__(self, role: Decode, request: DecodeRequest, destination: Destination) -> None:
        self._role, self._protocol, self._reactor = role, role._protocol, role._reactor
        self._request, self._destination = request, destination
        self._in_use: tuple[int, float] | None = None

    @property
    def request_id(self) -> str:
        return self._request.id

    @property
    def tokens(self) -> int:
        return self._request.tokens or 0

    @property
    def cached_tokens(self) -> int:
        return self._destination.cached_tokens

    @cached_property
    def block_ids(self) -> Any:
        """A list, or a dict of lists if the ids were given by table."""
        return self._destination.block_ids

    @property
    def metadata(self) -> dict[str, Any]:
        """That of the first sender's offer. Empty until there is one."""
        packed = self._request.metadata
        return unpack_mapping(packed) if packed else {}

    @property
    def result(self) -> dict[str, Any]:
        """The senders' results so far, merged: a later stage or a higher rank wins."""
        return {name: value for name, value in self._merged().items() if name != ATTACHED}

    @property
    def finished(self) -> bool:
        """Whether `done()` would return or raise at once."""
        if not self._request.ended:
            self._reactor.poll()
        return self._request.ended

    @property
    def error(self) -> PdxferError | None:
        return self._request.error

    @property
    def released(self) -> bool:
        """Whether `release()` has taken effect, so that the blocks may be reused."""
        if not self._request.released:
            self._reactor.poll()
            with self._reactor.lock:
                self._protocol.check_readers(self._request)
        return self._request.released

    @property
    def stats(self) -> TransferStats:
        with self._reactor.lock:
            return self._request.stats

    def has_layer(self, layer: int) -> bool:
        """Whether all of a layer is in place. After a failure, none is."""
        layer, request = self._owner(layer), self._request
        self._reactor.poll()
        with self._reactor.lock:
            return not request.error and (request.ended or request.has_landed(layer))

    def fail_after(self, timeout: float) -> None:
        """Gives a polled request the deadline that `done(timeout)` gives an awaited one."""
        with self._reactor.lock:
            self._protocol.set_deadline(self._request, seconds("timeout", timeout))

    def start_release(self, reason: str = "Decode released it.") -> None:
        """Aborts the request if it is unfinished. The blocks are in use until it is `released`."""
        self._trace_use()
        is_still_read = self._gpu_readers()
        with self._reactor.lock:
            self._protocol.release(self._request, Aborted(reason), is_still_read)

    async def layer(self, layer: int, timeout: float | None = None) -> None:
        """Returns once all of a layer is in place. A time-out fails the request."""
        await self._wait(self._owner(layer), timeout)
        self._in_use = int(layer), time.monotonic()

    async def done(self, timeout: float | None = None) -> None:
        """Returns once every layer, and the result, is in place. A time-out fails the request."""
        await self._wait(None, timeout)

    async def release(self, timeout: float | None = None) -> None:
        """As `start_release`, and returns when nothing can touch the blocks.

        After Quarantined, the blocks still go back by themselves once the writer has stopped.
        """
        request, timeout = self._request, self._role._options.timeout_or_default(timeout)
        self.start_release()
        if request.released:
            return
        if not await self._reactor.wait(request.changed, lambda: request.settled, timeout):
            writers = [str(leg.peer) for leg in request.senders if leg.state not in SETTLED]
            raise Quarantined(
                f"The blocks of request {request.id!r} may still be written by "
                f"{', '.join(writers)}, which has not stopped in {timeout:g} s. "
                "Do not reuse them until release() returns."
            )
        while not self.released:
            await self._reactor.wait(request.changed, lambda: request.released, _GPU_POLL_SECONDS)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error:
            self.start_release(f"Decode raised {type(error).__name__}: {error}".removesuffix(": "))
        await self.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        blocking(self.__aexit__(kind, error, trace))

    @property
    def _attached(self) -> dict[str, Any]:
        """For adapters: what `Outgoing._attach` sent."""
        attached = self._merged().get(ATTACHED)
        return attached if isinstance(attached, dict) else {}

    @property
    def _gave_blocks_back(self) -> bool:
        """For adapters: whether decode allocated the blocks, and they have been released."""
        return self._destination.owned and self._request.wants_release

    def _owner(self, layer: int) -> int:
        """The layer whose cache this one reads, which is mostly its own."""
        pool = self._role.pool
        return pool.spec._owner(check_layer(layer, pool.layers))

    def _merged(self) -> dict[str, Any]:
        with self._reactor.lock:
            legs = sorted(
                self._request.senders,
                key=lambda leg: (leg.peer.rank.layers.start, leg.peer.rank.shard.tp_rank),
            )
        results = (unpack_mapping(leg.result) for leg in legs if leg.result)
        return {name: value for result in results for name, value in result.items()}

    async def _wait(self, layer: int | None, timeout: float | None) -> None:
        """Waits for a layer, or with None for the end."""
        self._trace_use()
        request, timeout = self._request, self._role._options.timeout_or_default(timeout)

        def is_there() -> bool:
            return request.ended or (layer is not None and request.has_landed(layer))

        signal = request.ends if layer is None else request.changed
        if not await self._reactor.wait_for_peer(signal, is_there, timeout):
            with self._reactor.lock:
                lacks = "all its layers" if layer is None else f"layer {layer}"
                self._protocol.time_out(request, timeout, lacks)
        if request.error:
            raise request.error.with_traceback(None)

    def _gpu_readers(self) -> Callable[[], bool] | None:
        """Blocks that decode allocated go to the next request at once, whose writer does not wait
        for the kernels that the caller has queued on them."""
        copier = self._role._peers.links.contexts.copier
        is_first = self._destination.owned and not self._request.wants_release
        event = copier.record_event() if is_first else None
        return (lambda: not copier.has_passed(event)) if event else None

    def _trace_use(self) -> None:
        """The caller is taken to compute on a layer from `layer()` until its next wait."""
        in_use, self._in_use = self._in_use, None
        if in_use and (trace := self._protocol.tally.trace):
            trace.add(self.request_id, "compute", *in_use, time.monotonic())
