"""Where a role may take data connections, as the operator names it."""

import os
import re
import socket
from dataclasses import dataclass

import psutil

from pdxfer.errors import InvalidArgument
from pdxfer.transport.control.addresses import ip_of

_RANGE = re.compile(r"([0-9]{1,5})(?:-([0-9]{1,5}))?")
_UCX_RANGE = "UCX_TCP_PORT_RANGE"


@dataclass(frozen=True)
class DataPorts:
    """A role takes the first of `local` that is free. Port 0 has the system pick one."""

    local: range
    published_offset: int = 0
    """What a peer adds to the port, where a container or NAT publishes it under another number."""

    @classmethod
    def parse(cls, given: object) -> "DataPorts":
        """Takes a port or a range, or `published:local` as Docker writes it."""
        ranges = [_range(part) for part in str(given).split(":")]
        published, local = ranges[0], ranges[-1]
        if len(ranges) > 2 or not local or len(published) != len(local):
            raise InvalidArgument(
                f"data_ports is {given!r}, and must be like 9900, '9900-9907' or, with the "
                "published ports first, '30000-30007:9900-9907'. Ports go from 1 to 65535."
            )
        return cls(local, published.start - local.start)

    @classmethod
    def default(cls) -> "DataPorts":
        """A firewall that was set up for UCX's ports lets the data connections through as well."""
        return cls(_range(os.environ.get(_UCX_RANGE, "")) or range(1))

    def __str__(self) -> str:
        first, last = self.local[0], self.local[-1]
        return f"port {first}" if first == last else f"any port from {first} to {last}"


def host_of_ucx_devices(control_host: str) -> str | None:
    """The address to which UCX_NET_DEVICES moves the data, as it did when UCX carried it.

    That is of the first interface that it names, unless the control connection may use one too.
    """
    control, interfaces = ip_of(control_host), psutil.net_if_addrs()
    names = {name.strip(): None for name in os.environ.get("UCX_NET_DEVICES", "").split(",")}
    named = [
        ip_of(entry.address)
        for name in names
        for entry in interfaces.get(name, ())
        if entry.family in (socket.AF_INET, socket.AF_INET6)
    ]
    may_be_any = control.is_unspecified and len(names.keys() & interfaces.keys()) > 1
    if control.is_loopback or control in named or may_be_any:
        return None
    usable = (ip for ip in named if not ip.is_loopback and not ip.is_link_local)
    return next(map(str, usable), None)


def _range(text: str) -> range:
    """It is empty unless the text names ports."""
    found = _RANGE.fullmatch(text.strip())
    first, last = (int(found[1]), int(found[2] or found[1])) if found else (0, 0)
    return range(first, last + 1) if first >= 1 and last <= 65535 else range(0)
