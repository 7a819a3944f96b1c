"""The first bytes of a data connection, by which each end proves that it has the secret.

The secret itself never crosses a data connection. Each proof holds for one connection of one
invitation and for one direction, so nothing that is overheard or echoed can be used again.
"""

import hmac

CONNECTIONS = 5
"""One for notices and credits, and four for frames. Networks often limit a single connection's
rate, and a thread can fill only part of a fast link."""

_MAGIC = b"pdxfer\0\1"
_NAME_BYTES = 16
ANSWER_BYTES = 32
GREETING_BYTES = len(_MAGIC) + _NAME_BYTES + ANSWER_BYTES


def greeting(secret: bytes, number: int) -> bytes:
    """What the dialler says on the connection with this number."""
    name = _proof(secret, b"name", number)[:_NAME_BYTES]
    return _MAGIC + name + _proof(secret, b"dial", number)


def answer(secret: bytes, number: int) -> bytes:
    """What the listener says once it has admitted that connection."""
    return _proof(secret, b"admit", number)


def name_of(said: bytes) -> bytes:
    """The part of a greeting by which the listener looks it up. It proves nothing, since a look-up
    does not take constant time."""
    return said[len(_MAGIC) : len(_MAGIC) + _NAME_BYTES]


def may_begin_greeting(said: bytes) -> bool:
    return _MAGIC.startswith(said[: len(_MAGIC)])


def _proof(secret: bytes, purpose: bytes, number: int) -> bytes:
    return hmac.digest(secret, purpose + bytes([number]), "sha256")
