"""What a forked child may do with the roles, and the UCX, that it inherits.

It has its parent's descriptors and none of its threads. Any use of them would hang the child, or
take messages that are meant for the parent.
"""

import ctypes
import os
import weakref
from typing import Protocol

from pdxfer.errors import InvalidState


class Inheritable(Protocol):
    def disown(self) -> None:
        """Called in the child, which must leave the parent's use of this object undisturbed."""


_open = weakref.WeakSet[Inheritable]()


def disown_in_children(owned: Inheritable) -> None:
    _open.add(owned)


class RefusingLock:
    """Stands in for the lock of an inherited role, which every call of that role takes."""

    def __enter__(self) -> None:
        raise InvalidState(
            f"This role belongs to the process that this one, {os.getpid()}, was forked from. "
            "Make roles after the fork, or start processes with 'spawn'."
        )

    def __exit__(self, *_: object) -> None:
        pass


def _after_fork() -> None:
    for owned in list(_open):
        # Its destructors would wait for threads that are not here, so it is never freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owned))
        owned.disown()
    _open.clear()


os.register_at_fork(after_in_child=_after_fork)
