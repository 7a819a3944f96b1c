"""What the two sides have in common: a rank's manager, and the end of a request."""

import logging
import time
from abc import abstractmethod
from dataclasses import replace
from typing import Any, Generic, NoReturn, TypeVar

from sglang.srt.disaggregation.base.conn import BaseKVManager, KVPoll
from sglang.srt.disaggregation.common.conn import KVTransferError
from sglang.srt.disaggregation.utils import ABORT_REASON_REQUEST
from sglang.srt.runtime_context import get_observability, get_parallel

from pdxfer.errors import Aborted, PdxferError, Unsupported
from pdxfer.integrations.sglang.identity import model_identity
from pdxfer.integrations.sglang.transfer.handover import Handover
from pdxfer.integrations.sglang.transfer.metrics import Meter
from pdxfer.integrations.sglang.transfer.pools import Pages
from pdxfer.integrations.sglang.transfer.settings import read_settings
from pdxfer.transport.role import Role
from pdxfer.transport.stats import TransferStats
from pdxfer.waiting import blocking

log = logging.getLogger(__name__)

R = TypeVar("R", bound=Role)

_POLL_SECONDS = 0.0005
_REMINDER_SECONDS = 30


class Manager(BaseKVManager, Generic[R]):
    """One rank's pool and role. It is for the scheduler's thread alone.

    SGLang makes it, and hooks.py then calls `start`.
    """

    side: str
    role: R

    def __init__(self, args: Any) -> None:
        self.kv_args, self.settings, parallel = args, read_settings(), get_parallel()
        self.replica: int = parallel.attn_dp_rank if parallel.dp_size == 1 else parallel.dp_rank
        self.replicas: int = parallel.num_dp_ranks
        self.ranks_in_replica: int = parallel.pp_size * parallel.attn_tp_size
        self.rank_in_replica: int = parallel.pp_rank * parallel.attn_tp_size + parallel.attn_tp_rank
        self.rank = self.replica * self.ranks_in_replica + self.rank_in_replica
        self._meter: Meter | None = None
        self._has_metrics: bool = get_observability().enable_metrics
        if parallel.attn_cp_size > 1:
            raise Unsupported(
                f"attn_cp_size is {parallel.attn_cp_size}, and pdxfer's back end needs 1."
            )

    def start(self, queue: Any) -> None:
        args, settings = self.kv_args, self.settings
        if queue.scheduler.enable_hisparse:
            raise Unsupported("pdxfer's back end cannot be used with --enable-hisparse.")
        self.scheduler, self.feed_watchdog = queue.scheduler, queue.scheduler.feed_watchdog
        identity = model_identity(settings.model, settings.draft_model)
        # Flags change which buffers there are, and the two sides must have the same.
        rows = {"sizes of SGLang's metadata buffers": str(args.aux_item_lens)}
        self.pages = Pages(args, queue, replace(identity, settings=identity.settings | rows))
        device = queue.metadata_buffers.output_ids.device
        self.handover = Handover(args, device, self.pages.pool.shard)
        self.register_buffer_to_engine()
        pool = self.pages.pool
        log.info("pdxfer moves the tables %s of %s.", sorted(pool.spec.tables), pool.shard)

    def register_buffer_to_engine(self) -> None:
        """SGLang also calls this when it has mapped new memory at the pool's addresses."""
        self.role = self._new_role()
        if self._has_metrics:
            self._meter = Meter(self.role, self.side, self.rank)
        self.register_to_bootstrap()

    def deregister_buffer_to_engine(self) -> None:
        """SGLang is about to unmap the pool, and has no request in flight."""
        blocking(self.role.close())

    def update_metrics(self, succeeded: TransferStats | None = None) -> None:
        if self._meter:
            self._meter.update(succeeded)

    @abstractmethod
    def _new_role(self) -> R: ...


class Transfer:
    """A request on one rank, as a sender or a receiver.

    SGLang frees a request's pages as soon as it has failed on any rank. So a rank says Failed only
    once nothing touches its pages, and the calls that come before the freeing wait for that.
    """

    def __init__(self, manager: Manager[Any], room: int) -> None:
        self.kv_mgr, self.bootstrap_room = manager, room
        self.conclude_state: int | None = None
        self._state: int = KVPoll.Bootstrapping
        self._error: PdxferError | None = None
        self._is_from_another_rank = self._is_aborted_here = False

    def poll(self) -> int:
        if self.conclude_state is None and not self._error:
            try:
                self._state = self._advance()
            except PdxferError as error:
                self.fail(error)
        if self.conclude_state is None and (self._error or self._state == KVPoll.Success):
            if not self._has_released_pages():
                return int(min(self._state, KVPoll.Transferring))
            self.conclude_state = KVPoll.Failed if self._error else KVPoll.Success
            self._on_concluded()
        return self._state if self.conclude_state is None else self.conclude_state

    def fail(self, error: PdxferError, is_from_another_rank: bool = False) -> None:
        """Ends the request on both servers, unless it has ended. It does not wait."""
        if self.conclude_state is None and not self._error:
            self._error, self._is_from_another_rank = error, is_from_another_rank
            self._stop(error)
            self.kv_mgr.update_metrics()

    def fail_with_the_others(self) -> None:
        """Ends a request that has failed on some rank, which may be this one."""
        self.poll()  # If this rank has a cause of its own, that is the one to report.
        error = Aborted("It failed on another rank, whose log has the cause.")
        self.fail(error, is_from_another_rank=True)

    def abort(self) -> None:
        self.fail(error := Aborted(ABORT_REASON_REQUEST))
        if self.conclude_state == KVPoll.Success:  # SGLang has not acted on that yet.
            self.conclude_state, self._error = KVPoll.Failed, error
        self._is_aborted_here |= self._error is error

    def failure_exception(self) -> NoReturn:
        """SGLang calls this for the cause of a failure, just before it frees the pages."""
        self.fail_with_the_others()
        self._wait_until_concluded()
        error = self._error
        reason = f"{type(error).__name__}: {error}" if error else "It failed on another rank."
        if self._is_aborted_here:  # SGLang knows this text, and passes it on to the client.
            reason = ABORT_REASON_REQUEST
        raise KVTransferError(self.bootstrap_room, reason, self._is_from_another_rank or not error)

    def clear(self) -> None:
        self.fail(Aborted("SGLang dropped the request."))
        self._wait_until_concluded()

    def _wait_until_concluded(self) -> None:
        remind_at = time.monotonic() + _REMINDER_SECONDS
        while self.poll() not in (KVPoll.Failed, KVPoll.Success):
            time.sleep(_POLL_SECONDS)
            self.kv_mgr.feed_watchdog()
            if time.monotonic() > remind_at:
                remind_at += _REMINDER_SECONDS
                log.error(
                    "The pages of room %s may still be in use, so this rank waits: %s",
                    self.bootstrap_room,
                    self._error,
                )

    def _advance(self) -> int:
        """The request's state now. Raises if it has failed."""
        raise NotImplementedError

    def _stop(self, error: PdxferError) -> None:
        """Begins to end the transfer, and tells the other server."""
        raise NotImplementedError

    def _has_released_pages(self) -> bool:
        """Whether nothing can read or write the request's pages any more."""
        raise NotImplementedError

    def _on_concluded(self) -> None:
        """Called once, when `poll` first gives Failed or Success."""
        raise NotImplementedError
