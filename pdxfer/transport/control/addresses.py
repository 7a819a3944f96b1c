"""Addresses as people write them, and the network interface behind each."""

import functools
import ipaddress
import re
import socket
from dataclasses import dataclass
from urllib.parse import urlsplit

from pdxfer.errors import InvalidArgument


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: object, listening: bool = False) -> "Address":
        """Takes `host:port`, with or without `tcp://`, and IPv6 as `[::1]:port`."""
        address = _parse(text) if isinstance(text, str) else None
        if not address or not (address.port or listening):
            raise InvalidArgument(
                f"The address {text!r} is not like tcp://127.0.0.1:9881, host:9881 or [::1]:9881."
            )
        return address

    def __str__(self) -> str:
        return (
            f"tcp://[{self.host}]:{self.port}" if self.is_ipv6 else f"tcp://{self.host}:{self.port}"
        )

    @property
    def is_ipv6(self) -> bool:
        return ":" in self.host

    @property
    def is_number(self) -> bool:
        """False for a host name."""
        return self.is_ipv6 or re.fullmatch(r"\d+(\.\d+){3}", self.host) is not None

    def all_resolved(self) -> list["Address"]:
        """With numbers for a host name, those of IPv4 first. Raises OSError."""
        found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        addresses = dict.fromkeys(Address(str(entry[4][0]), self.port) for entry in found)
        return sorted(addresses, key=lambda address: address.is_ipv6)

    def resolved(self) -> "Address":
        return self.all_resolved()[0]


@functools.lru_cache(maxsize=4096)  # every request names its peers again
def _parse(text: str) -> Address | None:
    try:
        url = urlsplit(text.strip() if "://" in text else f"tcp://{text.strip()}")
        host, port = (url.hostname or "").encode("idna").decode(), url.port
    except ValueError:
        return None
    host = "0.0.0.0" if host == "*" else host
    has_more = url.path.strip("/") or url.query or url.fragment or "@" in url.netloc
    if url.scheme != "tcp" or has_more or port is None or not re.fullmatch(r"[\w.:%-]+", host):
        return None
    return Address(host, port)


def ip_of(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    ip = ipaddress.ip_address(host.partition("%")[0])
    return ip.ipv4_mapped or ip if isinstance(ip, ipaddress.IPv6Address) else ip


def interface_for(local_host: str | None, peer_host: str) -> str:
    """This host's address towards a peer: `local_host`, or else that of the route to the peer."""
    if local_host and not ip_of(local_host).is_unspecified:
        return local_host
    peer = ip_of(peer_host)
    family = socket.AF_INET if peer.version == 4 else socket.AF_INET6
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((str(peer), 9))  # picks a route, and sends nothing
        return str(probe.getsockname()[0])
