"""The settings of transfers that are the same under every engine. docs/engines.md lists them."""

import ipaddress
from collections.abc import Callable, Collection, Mapping
from typing import Any

from pdxfer.checks import seconds, text_list
from pdxfer.errors import InvalidArgument
from pdxfer.transport.control.addresses import Address, ip_of
from pdxfer.transport.options import Options, RoleOptions

_DEFAULTS = {
    "listen": "tcp://127.0.0.1:0",
    "allow": ["127.0.0.0/8", "::1"],
    "lease": 30,
    "prefill_timeout": 300,
    "model": None,
    "draft_model": None,
    # A router names only servers that are up, so a closed port means that one has died.
    "refused_timeout": 1,
}
# There is no `key`, since anybody on the host can read a command line.
_ROLE_OPTIONS = set(RoleOptions.__annotations__) - {"key"}


class TransferSettings:
    """`where` is what errors call `given`. `also` has the names that one engine adds."""

    def __init__(self, given: Mapping[str, Any], where: str, also: Collection[str] = ()) -> None:
        check_names(where, given, {*_DEFAULTS, *_ROLE_OPTIONS, *also})
        own: dict[str, Any] = {**_DEFAULTS, **given}
        self.role: dict[str, Any] = {k: v for k, v in own.items() if k in _ROLE_OPTIONS}
        """The keyword arguments of Prefill or Decode."""
        self.options = Options(**self.role)
        self.timeout = self.options.timeout
        self.listen = Address.parse(own["listen"], listening=True)
        self.lease = _duration("lease", own["lease"])
        self.prefill_timeout = _duration("prefill_timeout", own["prefill_timeout"])
        self.model: str | None = own["model"]
        self.draft_model: str | None = own["draft_model"]
        self._allow = text_list("allow", own["allow"])
        self._rules = [_rule(entry) for entry in self._allow]

    def check_allowed(self, address: Address) -> None:
        """Clients name the prefill to dial, so decode dials only where `allow` says it may."""
        if not any(rule(address) for rule in self._rules):
            raise InvalidArgument(
                f"The request names a prefill at {address}, and `allow` has only {self._allow}."
            )


def check_names(where: str, given: object, known: Collection[str]) -> None:
    if not isinstance(given, Mapping):
        raise InvalidArgument(f"{where} is {given!r}, and must be a JSON object.")
    if unknown := [name for name in given if name not in known]:
        raise InvalidArgument(f"{where} has {unknown[0]!r}, and takes {', '.join(sorted(known))}.")


def _duration(name: str, value: object) -> float:
    if (duration := seconds(name, value)) < 0.1:
        raise InvalidArgument(f"{name} is {duration:g} s, and must be 0.1 or more.")
    return duration


def _rule(entry: str) -> Callable[[Address], bool]:
    """A name matches as text: what a client's name resolves to is the client's choice."""
    try:
        network = ipaddress.ip_network(entry, strict=False)
    except ValueError:
        try:
            named = Address.parse(entry if ":" in entry else f"{entry}:0", listening=True)
        except InvalidArgument:
            raise InvalidArgument(
                f"allow has {entry!r}, which is not like 10.0.0.0/24, prefill-0 or prefill-0:9881."
            ) from None
        return lambda address: address.host == named.host and named.port in (0, address.port)

    def is_in_network(address: Address) -> bool:
        try:
            return ip_of(address.host) in network
        except ValueError:
            return False

    return is_in_network
