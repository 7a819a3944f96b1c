"""Puts the back end into SGLang's schedulers, once a server has chosen it.

SGLang's interface gives a back end only addresses and page numbers. The wrappers here add the
pools behind the addresses and the request behind the pages, and let ranks agree on failures.
"""

import functools
from collections.abc import Callable
from typing import Any

from sglang.srt.disaggregation import decode, utils
from sglang.srt.disaggregation.base.conn import KVArgs
from sglang.srt.disaggregation.decode import DecodePreallocQueue, DecodeTransferQueue
from sglang.srt.disaggregation.prefill import PrefillBootstrapQueue

from pdxfer.integrations.sglang.transfer.decode import DecodeManager, Receiver, hold_failures
from pdxfer.integrations.sglang.transfer.directory import Directory
from pdxfer.integrations.sglang.transfer.manager import Manager
from pdxfer.integrations.sglang.transfer.prefill import PrefillManager, Sender, report_stages


def _new_manager(args: Any, disaggregation_mode: Any, *_: object) -> Manager[Any]:
    return PrefillManager(args) if disaggregation_mode.value == "prefill" else DecodeManager(args)


CLASSES = {
    "kvargs": KVArgs,
    "manager": _new_manager,
    "sender": Sender,
    "receiver": Receiver,
    "bootstrap_server": Directory,
}
"""By the values of SGLang's KVClassType."""


def install() -> None:
    # SGLang's HookRegistry would skip a target that another plugin has hooked before.
    _after(PrefillBootstrapQueue, "_init_kv_manager", _start_manager)
    _after(DecodePreallocQueue, "_init_kv_manager", _start_manager)
    _after(PrefillBootstrapQueue, "create_sender", _begin_sending)
    _after(DecodePreallocQueue, "_create_receiver_and_enqueue", _begin_receiving)
    _after(DecodeTransferQueue, "_poll_with_metadata_gate", _hold_failures)
    _after(utils, "pp_sync_polls", lambda *_, **__: report_stages())
    # SGLang's own raises without a host, which would end the scheduler. The receiver fails instead.
    address_of = decode._bootstrap_addr
    decode._bootstrap_addr = lambda req: address_of(req) if req.bootstrap_host else ""


def _after(owner: object, name: str, hook: Callable[..., None]) -> None:
    """After each call of a function, calls `hook` with its result and then its arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        hook(result, *args, **kwargs)
        return result

    setattr(owner, name, wrapper)


def _start_manager(manager: object, queue: Any) -> None:
    if isinstance(manager, Manager):
        manager.start(queue)


# Warm-up and health checks get SGLang's fake sender and receiver.


def _begin_sending(_: None, queue: Any, req: Any, num_kv_heads: int) -> None:
    if isinstance(req.disagg_kv_sender, Sender):
        req.disagg_kv_sender.begin(req)


def _begin_receiving(queued: Any, queue: Any, req: Any, is_rebootstrap: bool = False) -> None:
    if isinstance(queued.kv_receiver, Receiver):
        queued.kv_receiver.begin(req)


def _hold_failures(polls: list[int], queue: Any) -> None:
    hold_failures(polls, [queued.kv_receiver for queued in queue.queue.items()], queue.gloo_group)
