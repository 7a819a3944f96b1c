"""The connector's `kv_connector_extra_config`. docs/engines.md describes each entry."""

import inspect
import ipaddress
from collections.abc import Callable, Collection, Mapping
from typing import Any

from pdxfer.cache.tiered import TieredCache
from pdxfer.checks import seconds
from pdxfer.errors import InvalidArgument
from pdxfer.transport.control.addresses import Address, ip_of
from pdxfer.transport.options import Options, RoleOptions

_OWN = {
    "listen": "tcp://127.0.0.1:0",
    "allow": ["127.0.0.0/8", "::1"],
    "lease": 30,
    "prefill_timeout": 300,
    "model": None,
    "cache": None,
}
# Not `key`, since anybody on the host can read a command line.
_ROLE_OPTIONS = set(RoleOptions.__annotations__) - {"key"}
_CACHE_OPTIONS = set(inspect.signature(TieredCache).parameters) - {"pool", "budget", "group"}


class Settings:
    def __init__(self, extra: Mapping[str, Any]) -> None:
        _check_names("kv_connector_extra_config", extra, {*_OWN, *_ROLE_OPTIONS})
        own: dict[str, Any] = {**_OWN, **extra}
        self.role: dict[str, Any] = {k: v for k, v in extra.items() if k not in _OWN}
        self.timeout = Options(**self.role).timeout
        self.listen = Address.parse(own["listen"], listening=True)
        self.lease = _duration("lease", own["lease"])
        self.prefill_timeout = _duration("prefill_timeout", own["prefill_timeout"])
        self.model: str | None = own["model"]
        self.cache: dict[str, Any] | None = own["cache"]
        if self.cache is not None:
            _check_names("cache", self.cache, _CACHE_OPTIONS)
        self._allow = own["allow"] if isinstance(own["allow"], list) else [own["allow"]]
        self._rules = [_rule(entry) for entry in self._allow]

    def check_allowed(self, address: Address) -> None:
        if not any(rule(address) for rule in self._rules):
            raise InvalidArgument(
                f"The request names a prefill at {address}, and `allow` has only {self._allow}."
            )


def _check_names(where: str, given: object, known: Collection[str]) -> None:
    if not isinstance(given, Mapping):
        raise InvalidArgument(f"{where} is {given!r}, and must be a JSON object.")
    if unknown := [name for name in given if name not in known]:
        raise InvalidArgument(f"{where} has {unknown[0]!r}, and takes {', '.join(sorted(known))}.")


def _duration(name: str, value: object) -> float:
    if (duration := seconds(name, value)) < 0.1:
        raise InvalidArgument(f"{name} is {duration:g} s, and must be 0.1 or more.")
    return duration


def _rule(entry: object) -> Callable[[Address], bool]:
    """A name matches as text: what a client's name resolves to is the client's choice."""
    try:
        if not isinstance(entry, str):
            raise InvalidArgument(entry)
        try:
            network = ipaddress.ip_network(entry, strict=False)
        except ValueError:
            named = Address.parse(entry if ":" in entry else f"{entry}:0", listening=True)
            return lambda address: address.host == named.host and named.port in (0, address.port)
    except InvalidArgument:
        raise InvalidArgument(
            f"allow has {entry!r}, which is not like 10.0.0.0/24, prefill-0 or prefill-0:9881."
        ) from None

    def is_in_network(address: Address) -> bool:
        try:
            return ip_of(address.host) in network
        except ValueError:
            return False

    return is_in_network
