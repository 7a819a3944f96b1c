"""The shared key, and the CURVE key pairs that both sides derive from it."""

import codecs
import hashlib
import os
import secrets
from pathlib import Path
from typing import Any

import zmq
from zmq.utils import z85

from pdxfer.checks import user_path
from pdxfer.errors import InvalidArgument

_SHORTEST = 16
_LONGEST_FILE = 4096


def generate_key() -> str:
    return secrets.token_hex(32)


class SharedKey:
    def __init__(self, text: str) -> None:
        self.server_secret = _derive(text, b"pdxfer server")
        self.client_secret = _derive(text, b"pdxfer client")
        self.server_public = zmq.curve_public(self.server_secret)
        self.client_public = zmq.curve_public(self.client_secret)

    @classmethod
    def find(cls, key: str | None, key_file: str | os.PathLike[str] | None) -> "SharedKey | None":
        """From the arguments, or else from PDXFER_KEY or PDXFER_KEY_FILE."""
        if key is None and key_file is None:
            key, key_file = (
                os.environ.get(name) or None for name in ("PDXFER_KEY", "PDXFER_KEY_FILE")
            )
            if key and key_file:
                raise InvalidArgument("PDXFER_KEY and PDXFER_KEY_FILE are both set. Unset one.")
        if key is not None and key_file is not None:
            raise InvalidArgument(f"There is a key and also the key file {key_file}. Give one.")
        if key_file is not None:
            key = _read(user_path("key_file", key_file))
        if key is None:
            return None
        words = key.split() if isinstance(key, str) else []
        if len(words) != 1 or len(words[0]) < _SHORTEST or not words[0].isprintable():
            raise InvalidArgument(
                f"{f'The key in {key_file}' if key_file else 'The key'} must be one word of "
                f"{_SHORTEST} characters or more. Make one with: pdxfer keygen"
            )
        return cls(words[0])

    def secure_listener(self, socket: zmq.Socket[Any]) -> None:
        """A client cannot even begin without the server's public key, which is secret too."""
        socket.curve_server, socket.curve_secretkey = True, self.server_secret

    def secure_dialler(self, socket: zmq.Socket[Any]) -> None:
        socket.curve_serverkey = self.server_public
        socket.curve_publickey, socket.curve_secretkey = self.client_public, self.client_secret

    def admits(self, client_public: bytes) -> bool:
        return secrets.compare_digest(client_public, z85.decode(self.client_public))


def _derive(text: str, purpose: bytes) -> bytes:
    return z85.encode(hashlib.blake2s(text.encode(), key=purpose).digest())


def _read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(_LONGEST_FILE + 1)
        if len(raw) > _LONGEST_FILE:
            raise OSError(f"it has more than {_LONGEST_FILE} bytes")
        wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return raw.decode("utf-16" if wide else "utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InvalidArgument(f"The key file {path} cannot be read: {error}") from None
