"""Lets a thread without an event loop make the same calls as a coroutine."""

from collections.abc import Coroutine
from typing import Any, TypeVar, cast

from pdxfer.cache.tiered.pending import Pending
from pdxfer.errors import InvalidArgument
from pdxfer.transport.signals import waits_block

T = TypeVar("T")


def blocking(call: Coroutine[Any, Any, T]) -> T:
    """Waits on this thread for a call of a role, a request or a cache: `blocking(out.finish())`.

    KeyboardInterrupt does to it what cancellation does to a task.
    """
    if isinstance(call, Pending):
        return cast(T, call.result())
    if not isinstance(call, Coroutine):
        raise InvalidArgument(f"blocking() takes a call that one would await, not {call!r:.80}.")
    token = waits_block.set(True)
    try:
        call.send(None)
    except StopIteration as stop:
        return cast(T, stop.value)
    finally:
        waits_block.reset(token)
    call.close()
    raise InvalidArgument(f"blocking() runs only pdxfer's calls, and {call!r} awaits another.")
