"""Checks the arguments that both roles take."""

from collections.abc import Iterable

from pdxfer.errors import InvalidArgument
from pdxfer.transport.wire.messages import MAX_NAME

Addresses = str | Iterable[str]


def check_request_id(request_id: object) -> str:
    if isinstance(request_id, str) and 0 < len(request_id) <= MAX_NAME:
        try:
            request_id.encode()
            return request_id
        except UnicodeError:
            pass
    raise InvalidArgument(
        f"The request id is {request_id!r:.80}, and must be text of 1 to {MAX_NAME} characters."
    )


def address_list(name: str, addresses: Addresses) -> list[str]:
    listed = addresses.split(",") if isinstance(addresses, str) else addresses
    if not isinstance(listed, Iterable) or not (listed := list(listed)):
        raise InvalidArgument(f"{name} is {addresses!r}, and must be one address or more.")
    return listed
