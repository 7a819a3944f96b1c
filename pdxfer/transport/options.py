"""The settings that both roles take. docs/interface.md describes each."""

from collections.abc import Sequence
from os import PathLike
from typing import TypedDict, get_args

from pdxfer.checks import choice, flag, seconds, text_list, user_path
from pdxfer.errors import AddressUnavailable, InvalidArgument
from pdxfer.transport.control.addresses import Address, ip_of
from pdxfer.transport.control.auth import SharedKey
from pdxfer.transport.data import rdma
from pdxfer.transport.data.contexts import check_network_works
from pdxfer.transport.data.tcp.ports import DataPorts
from pdxfer.transport.wire.messages import LaneChoice, Transport


class RoleOptions(TypedDict, total=False):
    transport: Transport
    timeout: float
    lane: LaneChoice
    checksums: bool
    key: str | None
    key_file: str | PathLike[str] | None
    insecure: bool
    data_ports: int | str | None
    unchecked_ports: bool
    devices: Sequence[str] | None
    peer_timeout: float
    refused_timeout: float | None
    trace: str | PathLike[str] | None


class Options:
    def __init__(
        self,
        *,
        transport: Transport = "auto",
        timeout: float = 30,
        lane: LaneChoice = "auto",
        checksums: bool = False,
        key: str | None = None,
        key_file: str | PathLike[str] | None = None,
        insecure: bool = False,
        data_ports: int | str | None = None,
        unchecked_ports: bool = True,
        devices: Sequence[str] | None = None,
        peer_timeout: float = 15,
        refused_timeout: float | None = None,
        trace: str | PathLike[str] | None = None,
    ) -> None:
        self.transport: Transport = choice("transport", transport, get_args(Transport))
        self.lane: LaneChoice = choice("lane", lane, get_args(LaneChoice))
        self.timeout = seconds("timeout", timeout)
        self.peer_timeout = seconds("peer_timeout", peer_timeout)
        self.refused_timeout = (
            None if refused_timeout is None else seconds("refused_timeout", refused_timeout)
        )
        self.checksums = flag("checksums", checksums)
        self.key = SharedKey.find(key, key_file)
        self.trace = None if trace in (None, "") else user_path("trace", trace)
        self.insecure = flag("insecure", insecure)
        self.data_ports = None if data_ports is None else DataPorts.parse(data_ports)
        self.unchecked_ports = flag("unchecked_ports", unchecked_ports)
        self.devices = None if devices is None else text_list("devices", devices)
        if not self.timeout or not self.peer_timeout:
            raise InvalidArgument(
                f"timeout is {timeout} and peer_timeout is {peer_timeout}. Both must be above 0."
            )
        if self.lane == "put" and self.transport != "rdma" and not self.unchecked_ports:
            raise InvalidArgument(
                f"lane='put' with transport={transport!r} opens UCX's TCP port, which "
                "unchecked_ports=False forbids. Use lane='auto', or transport='rdma'."
            )
        if self.transport == "rdma" or (self.transport == "tcp" and self.lane == "put"):
            check_network_works()
        if self.transport == "rdma":
            rdma.check_ports(self.devices)

    def check_may_listen(self, address: Address) -> Address:
        """Returns the address resolved."""
        try:
            resolved = address.resolved()
        except OSError as error:
            raise AddressUnavailable(f"Cannot listen on {address}: {error}.") from None
        if not (ip_of(resolved.host).is_loopback or self.key or self.insecure):
            raise InvalidArgument(
                f"{address} is beyond loopback, where anybody could write to this process. Give "
                "both sides a key from `pdxfer keygen`, or pass insecure=True."
            )
        return resolved

    def timeout_or_default(self, timeout: float | None) -> float:
        """A call's own timeout, or else the role's."""
        return self.timeout if timeout is None else seconds("timeout", timeout)
