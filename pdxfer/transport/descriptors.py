"""Keeps a role away from the limit on open files, at which ZeroMQ and UCX abort the process."""

import resource

import psutil

from pdxfer.errors import Overloaded

# A connected peer keeps at most this many.
_OF_A_PEER = 9
# A role and its first UCX context take 20. The rest are for the caller's own threads, which may
# open files at any moment.
_RESERVE = 40


def check_room(what: str, connecting: int = 0) -> None:
    """Raises unless there is room for `what`, and for the peers that are `connecting`."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    try:
        used = psutil.Process().num_fds()
    except OSError:  # Counting them takes a descriptor too.
        used = limit
    needed = _RESERVE + _OF_A_PEER * connecting
    if used + needed > limit:
        raise Overloaded(
            f"There is no room for {what}: this process has {used} files open, needs {needed} to "
            f"spare, and may have {limit}. Raise `ulimit -n`."
        )
