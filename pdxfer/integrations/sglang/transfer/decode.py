"""The receiving side: it finds prefill's ranks, and grants them the pages that SGLang allocates."""

import contextlib
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

import numpy as np
import requests
import torch
from sglang.srt.disaggregation.base.conn import BaseKVReceiver, KVPoll
from sglang.srt.disaggregation.utils import all_reduce_flags

from pdxfer.decode.api import Decode, Incoming
from pdxfer.errors import Aborted, InvalidArgument, PdxferError
from pdxfer.integrations.sglang.transfer.finder import Finder, Found, Search
from pdxfer.integrations.sglang.transfer.handover import Prompt, check_room
from pdxfer.integrations.sglang.transfer.manager import Manager, Transfer
from pdxfer.transport.control.addresses import Address

_RECOMPUTES_AT_ONCE = 16


class _EveryPrefill:
    """Tells SGLang that any prefill is known and has one replica, so that it looks up nothing.

    Its own lookup would dial a client's address over HTTP, and wait. Receivers do theirs instead.
    """

    def get(self, _: str) -> SimpleNamespace:
        return SimpleNamespace(dp_size=1, follow_bootstrap_room=True)


class DecodeManager(Manager[Decode]):
    """One rank of a decode server."""

    side = "decode"
    prefill_info_table = _EveryPrefill()

    def __init__(self, args: Any) -> None:
        super().__init__(args)
        self.finder = Finder(self.settings, lambda address: self.role.is_connected(address))
        self.recomputes = ThreadPoolExecutor(_RECOMPUTES_AT_ONCE, "pdxfer-recompute")

    def register_to_bootstrap(self) -> None:
        """Only prefill's ranks are listed, since decode is the side that dials."""

    def try_ensure_parallel_info(self, bootstrap_addr: str) -> bool:
        return True

    def submit_prefill_recompute(self, kv_receiver: "Receiver", payload: dict[str, Any]) -> None:
        """Sends a retracted request back to its prefill, which no router will do. One rank asks."""
        if self.rank_in_replica == 0:
            kv_receiver.recompute(payload)

    def _new_role(self) -> Decode:
        return Decode(self.pages.pool, None, **self.settings.role)


class Receiver(Transfer, BaseKVReceiver):
    """One request. It finds prefill's ranks, and then waits for pages and for the KV."""

    kv_mgr: DecodeManager
    require_staging = abort_notified = False

    def __init__(self, mgr: DecodeManager, bootstrap_addr: str, bootstrap_room: int) -> None:
        super().__init__(mgr, bootstrap_room)
        self._bootstrap_address, self._row = bootstrap_addr, 0
        self._search: Search | None = None
        self._found: Found | None = None
        self._incoming: Incoming | None = None
        self._recomputing: Future[None] | None = None

    def begin(self, req: Any) -> None:
        """hooks.py calls this with the request, which SGLang does not give to a receiver."""
        self._prompt = Prompt.of(req, self.kv_mgr.scheduler)
        try:
            if not self._bootstrap_address:
                raise InvalidArgument("The request has no bootstrap_host to name its prefill.")
            directory = Address.parse(self._bootstrap_address)
            room = check_room(self.bootstrap_room)
            self._search = Search(directory, room, req.disagg_prefill_dp_rank)
        except PdxferError as error:
            self.fail(error)
        self.poll()

    def init(self, prefill_dp_rank: int) -> None:
        """Ignores the rank, which is `_EveryPrefill`'s guess or the one that `begin` has seen."""

    def send_metadata(
        self,
        kv_indices: Any,
        aux_index: int | None = None,
        state_indices: Any = None,
        decode_prefix_len: int | None = None,
    ) -> None:
        if self._error or not self._found:
            return
        manager, tokens, cached = self.kv_mgr, self._prompt.tokens, decode_prefix_len or 0
        self._row, self._state = aux_index or 0, KVPoll.Transferring
        try:
            ids = manager.pages.request_ids(tokens, cached, np.asarray(kv_indices), state_indices)
            self._incoming = manager.role.expect(
                str(self.bootstrap_room), ids, tokens, cached, self._found.ranks
            )
            self._incoming.fail_after(manager.settings.prefill_timeout)
        except PdxferError as error:
            self.fail(error)
        manager.update_metrics()

    def recompute(self, payload: dict[str, Any]) -> None:
        if self._found and not self._error:
            # SGLang's payload leaves out the adapter, and the replica at which this side waits.
            if self._prompt.adapter:
                payload = payload | {"lora_path": self._prompt.adapter}
            if (replica := self._found.replica) is not None:
                payload = payload | {"routed_dp_rank": replica, "disagg_prefill_dp_rank": replica}
            self._recomputing = self.kv_mgr.recomputes.submit(
                self._post, self._found.http_address, payload
            )

    def _post(self, address: Address, payload: dict[str, Any]) -> None:
        self.kv_mgr.settings.check_allowed(address)
        url = f"{str(address).replace('tcp', 'http', 1)}/generate"
        timeout = self.kv_mgr.settings.prefill_timeout
        requests.post(url, json=payload, timeout=timeout, allow_redirects=False).raise_for_status()

    def _advance(self) -> Any:
        assert self._search, "hooks.py calls begin() before SGLang polls"
        if not (incoming := self._incoming):
            self._found = self._found or self.kv_mgr.finder.find(self._search)
            return KVPoll.WaitingForInput if self._found else KVPoll.Bootstrapping
        if self._state == KVPoll.Success:
            return KVPoll.Success
        if not incoming.finished:
            asked = self._recomputing
            if asked and asked.done() and (refusal := asked.exception()):
                raise Aborted(f"Prefill did not compute the retracted request again: {refusal}")
            return KVPoll.Transferring
        if incoming.error:
            self.kv_mgr.finder.forget(self._search.directory)
            raise incoming.error
        self.kv_mgr.handover.write(self._row, self._prompt, incoming.result)
        incoming.start_release()
        return KVPoll.Success

    def _stop(self, error: PdxferError) -> None:
        if self._incoming:
            self._incoming.start_release(str(error))
        elif self._found:
            # Prefill would wait for this request, so it is rejected there. The call fails if
            # another request here has the same room, and then prefill's belongs to that one.
            with contextlib.suppress(PdxferError):
                self.kv_mgr.role.ask(str(self.bootstrap_room), self._found.ranks).reject(str(error))

    def _has_released_pages(self) -> bool:
        return not self._incoming or self._incoming.released

    def _on_concluded(self) -> None:
        if self._incoming:
            self.kv_mgr.update_metrics(None if self._error else self._incoming.stats)


def hold_failures(polls: list[int], receivers: Sequence[Any], group: Any) -> None:
    """Keeps a failed request in SGLang's queue until no writer can reach its pages on any rank.

    `polls` is what the ranks of `group` have agreed on, and is changed in place. Without this, a
    rank whose writer is paused would have to stop its scheduler to keep the pages.
    """
    failed = [
        at
        for at, poll in enumerate(polls)
        if poll == KVPoll.Failed and isinstance(receivers[at], Receiver)
    ]
    for at in failed:
        receivers[at].fail_with_the_others()
    are_free = [int(receivers[at].poll() in (KVPoll.Failed, KVPoll.Success)) for at in failed]
    are_free = all_reduce_flags(are_free, group, torch.distributed.ReduceOp.MIN)
    for at, is_free in zip(failed, are_free, strict=True):
        if not is_free:
            polls[at] = KVPoll.Transferring
