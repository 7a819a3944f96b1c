"""The sending side: SGLang's scheduler gives it each chunk of a request once that is computed."""

import itertools
import time
import weakref
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from sglang.srt.disaggregation.base.conn import BaseKVSender, KVPoll, KVTransferMetric
from sglang.srt.disaggregation.pp_consensus_store import PPConsensusStore
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_disagg, get_parallel, get_serving
from sglang.srt.utils.network import NetworkAddress, get_local_ip_auto

from pdxfer.cache.layout.planner import Ids
from pdxfer.errors import Aborted, InvalidArgument, PdxferError, PeerUnreachable, Timeout
from pdxfer.integrations.sglang.transfer.directory import (
    Announce,
    DirectoryClient,
    Register,
    Server,
)
from pdxfer.integrations.sglang.transfer.handover import Prompt, check_room
from pdxfer.integrations.sglang.transfer.manager import Manager, Transfer
from pdxfer.prefill.api import Outgoing, Prefill
from pdxfer.transport.control.addresses import Address, ip_of

# The directory's process may load a tokenizer first.
_REGISTER_SECONDS = 300
_LATER_STAGES = weakref.WeakSet["PrefillManager"]()


class PrefillManager(Manager[Prefill]):
    """One rank of a prefill server, which lists itself in the server's directory."""

    side = "prefill"
    deferred_bootstrap = None

    def __init__(self, args: Any) -> None:
        super().__init__(args)
        parallel = get_parallel()
        self.rooms: set[int] = set()
        """The rooms of the requests that have begun and have not concluded."""
        self.follows_rooms: bool = (
            parallel.load_balance_method == "follow_bootstrap_room"
            and not envs.SGLANG_DISAGGREGATION_FORCE_QUERY_PREFILL_DP_RANK.get()
        )
        self.numbers = itertools.count()
        """Every stage makes the same senders in the same order, so they get the same numbers."""
        self.stages: Any = None
        """Each sender's state on each pipeline stage, which only the first can read."""
        self.reporting: dict[int, Sender] = {}
        """The senders whose states this rank puts in `stages`, by number."""
        if parallel.pp_size > 1:
            self.stages = PPConsensusStore(parallel.pp_size, parallel.pp_rank, parallel.pp_group)
            if parallel.pp_rank:
                _LATER_STAGES.add(self)
        self._is_on_first_node: bool = parallel.node_rank == 0
        self._http_port: int = get_serving().port
        self._directory_address = self._find_directory()
        self.directory = DirectoryClient(self._directory_address, self.settings.options.key)

    def register_to_bootstrap(self) -> None:
        address = Address.parse(self.role.address)
        if ip_of(address.host).is_unspecified and not self._is_on_first_node:
            address = replace(address, host=get_local_ip_auto())
        server = Server(
            replicas=self.replicas,
            ranks_in_replica=self.ranks_in_replica,
            follows_rooms=self.follows_rooms,
            http_port=self._http_port,
        )
        entry = Register(server=server, rank=self.rank, address=str(address))
        directory = self.directory
        if not (directory.send(entry, _REGISTER_SECONDS) and directory.receive(_REGISTER_SECONDS)):
            raise PeerUnreachable(
                f"The directory of ranks at {self._directory_address} has not answered in "
                f"{_REGISTER_SECONDS} s. All nodes need the same `listen`, key and bootstrap port."
            )

    def _new_role(self) -> Prefill:
        listen = self.settings.listen
        own = replace(listen, port=listen.port and listen.port + self.rank)
        return Prefill(self.pages.pool, str(own), **self.settings.role)

    def _find_directory(self) -> Address:
        directory = replace(self.settings.listen, port=get_disagg().disaggregation_bootstrap_port)
        if not self._is_on_first_node:
            first_node = NetworkAddress.parse(get_parallel().dist_init_addr)
            return replace(directory, host=first_node.host).resolved()
        if ip_of((directory := directory.resolved()).host).is_unspecified:
            return replace(directory, host="::1" if directory.is_ipv6 else "127.0.0.1")
        return directory


def report_stages() -> None:
    """SGLang polls only the first stage's senders, so the later ones tell it of their own."""
    for manager in _LATER_STAGES:
        for number, sender in manager.reporting.items():
            if (state := sender.poll()) != manager.stages.get(number):
                manager.stages[number] = state


class Sender(Transfer, BaseKVSender):
    """One request. It waits until decode has pages, and then sends each chunk."""

    kv_mgr: PrefillManager

    def __init__(
        self,
        mgr: PrefillManager,
        bootstrap_addr: str,
        bootstrap_room: int,
        req_has_disagg_prefill_dp_rank: bool = False,
    ) -> None:
        super().__init__(mgr, bootstrap_room)
        self._names_replica, self._number = req_has_disagg_prefill_dp_rank, next(mgr.numbers)
        self._deadline = time.monotonic() + mgr.settings.prefill_timeout
        self._out: Outgoing | None = None
        self._chunks: list[Ids] = []
        self._row = self._pages_given = self._tokens_sent = 0
        self._next_send_wait_event: Any = None
        """SGLang sets it where the next chunk is computed on another stream than the current."""
        if mgr.stages is not None:
            mgr.reporting[self._number] = self

    def begin(self, req: Any) -> None:
        """Offers the request before any of it is computed, so each side hears of a failure."""
        manager, self._prompt = self.kv_mgr, Prompt.of(req, self.kv_mgr.scheduler)
        try:
            room = check_room(self.bootstrap_room)
            if room in manager.rooms:
                raise InvalidArgument(f"Another request in flight has the bootstrap_room {room}.")
            no_pages = manager.pages.chunk_ids(np.empty(0, np.int64))
            self._out = manager.role.send(str(room), no_pages, self._prompt.tokens)
            manager.rooms.add(room)
            manager.update_metrics()
            if manager.replicas > 1 and not self._names_replica:
                self._make_replica_known(room)
        except PdxferError as error:
            self.fail(error)

    def init(self, num_kv_indices: int, aux_index: int | None = None) -> None:
        self._row = aux_index or 0
        if num_kv_indices != self.kv_mgr.pages.count(self._prompt.tokens):
            self.fail(Aborted("SGLang has cut the prompt since it came."))

    def send(
        self, kv_indices: Any, state_indices: Any = None, num_kv_tokens: int | None = None
    ) -> None:
        event, self._next_send_wait_event = self._next_send_wait_event, None
        if self._out and not self._error and not self._out.error:
            try:
                self._send(self._out, np.array(kv_indices, np.int64), state_indices, event)
            except PdxferError as error:
                self.fail(error)

    def poll_pp_consensus(self) -> int:
        self.kv_mgr.stages[self._number] = self.poll()
        states = self.kv_mgr.stages.collect(self._number)
        return int(min(KVPoll.Bootstrapping if state is None else state for state in states))

    # A stage that has not failed itself stops its readers in `failure_exception`.
    poll_pp_release = poll_pp_consensus

    def failed_by_requested_abort(self) -> bool:
        return self._is_aborted_here

    def get_transfer_metric(self) -> Any:
        assert self._out, "SGLang asks only about a request that has succeeded"
        stats = self._out.stats
        return KVTransferMetric(stats.busy or None, stats.grant_wait, stats.bytes)

    def _wait_until_concluded(self) -> None:
        """SGLang calls this when the first stage is done too, so `stages` can forget it."""
        super()._wait_until_concluded()
        if self.kv_mgr.reporting.pop(self._number, None):
            self.kv_mgr.stages.pop(self._number)

    def _make_replica_known(self, room: int) -> None:
        manager = self.kv_mgr
        if manager.follows_rooms:
            if manager.replica != room % manager.replicas:
                raise InvalidArgument(
                    f"Room {room} came to data-parallel rank {manager.replica}, and decode looks "
                    f"for it on {room % manager.replicas}. Give disagg_prefill_dp_rank, or start "
                    "prefill with SGLANG_DISAGGREGATION_FORCE_QUERY_PREFILL_DP_RANK=1."
                )
        elif manager.rank_in_replica == 0 and not manager.directory.send(
            Announce(room=room, replica=manager.replica)
        ):
            raise PeerUnreachable("This server's directory of ranks takes no more rooms.")

    def _send(self, out: Outgoing, chunk: Ids, state_indices: Any, event: Any) -> None:
        manager, pages = self.kv_mgr, self.kv_mgr.pages
        self._chunks.append(chunk)
        self._pages_given += len(chunk)
        is_last = self._pages_given >= pages.count(out.tokens)
        if is_last:
            out.extend(pages.last_chunk_ids(out.tokens, self._chunks, state_indices))
            end = out.tokens
        else:
            out.extend(pages.chunk_ids(chunk))
            end = min(self._pages_given * pages.size, pages.known_before_the_end(out.tokens))
        if pages.pool.device.type != "cuda":
            event = None
        elif event is None:
            event = torch.cuda.current_stream(pages.pool.device).record_event()
        if end > self._tokens_sent:
            for layer in pages.pool.layers:
                out.layer(layer, self._tokens_sent, end, event)
            self._tokens_sent = end
        if is_last:
            out.set_result(manager.handover.read(self._row, self._prompt))
            out.start_finish(manager.settings.lease)
            self._state = KVPoll.Transferring

    def _advance(self) -> Any:
        assert self._out, "hooks.py calls begin() before SGLang polls"
        is_finished = self._out.finished
        if self._out.error:
            raise self._out.error
        if is_finished:
            return KVPoll.Success
        if self._state != KVPoll.Bootstrapping:
            return self._state
        # Decode asks once it has pages. To compute any earlier would hold pages here meanwhile,
        # perhaps those that the request ahead of it in decode's queue needs.
        if self._out.asked:
            return KVPoll.WaitingForInput
        if time.monotonic() > self._deadline:
            seconds = self.kv_mgr.settings.prefill_timeout
            raise Timeout(f"No decode asked for room {self.bootstrap_room} in {seconds:g} s.")
        return KVPoll.Bootstrapping

    def _stop(self, error: PdxferError) -> None:
        if self._out:
            self._out.start_abort(str(error))

    def _has_released_pages(self) -> bool:
        return not self._out or self._out.finished

    def _on_concluded(self) -> None:
        if self._out:
            self.kv_mgr.rooms.remove(self.bootstrap_room)
            self.kv_mgr.update_metrics(None if self._error else self._out.stats)
