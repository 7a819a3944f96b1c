"""Gets a role the data connections to a peer, whichever of the two dialled."""

import logging
import socket
import threading
from collections.abc import Callable

from pdxfer.errors import Overloaded, PdxferError, ProtocolError
from pdxfer.transport.control.addresses import Address, interface_for, ip_of
from pdxfer.transport.control.reactor import Reactor
from pdxfer.transport.data.tcp.dialler import DataDialler
from pdxfer.transport.data.tcp.listener import DataListener, Invited
from pdxfer.transport.data.tcp.ports import DataPorts, host_of_ucx_devices
from pdxfer.transport.options import Options
from pdxfer.transport.peer import AnyPeer
from pdxfer.transport.wire.messages import Invitation

log = logging.getLogger(__name__)

OnConnected = Callable[[list[socket.socket]], None]


class TcpConnector:
    """It runs under the role's lock. `drop` has a peer dropped soon, from any thread."""

    def __init__(
        self,
        reactor: Reactor,
        options: Options,
        drop: Callable[[AnyPeer, Exception], None],
    ) -> None:
        self._reactor, self._options, self._drop = reactor, options, drop
        self._ports = options.data_ports or DataPorts.default()
        self._host = ""
        self._other_host: str | None = None
        """Where the data port is, if not beside the control port."""
        self._listener: DataListener | None = None
        self._invited: dict[AnyPeer, Invited] = {}
        self._awaiting_invitation: dict[AnyPeer, OnConnected] = {}

    def listen(self, host: str) -> None:
        """Ports that the operator named are taken now, so that a clash shows at the start. Any
        other is opened only once a peer needs it."""
        self._host = host
        if self._options.data_ports:
            self._open_listener()
        else:
            self._other_host = host_of_ucx_devices(host)

    def connect(self, peer: AnyPeer, then: OnConnected) -> None:
        """Both sides call this. `then` takes over the connections, unless the peer is dropped."""
        if peer.address:
            self._awaiting_invitation[peer] = then
            return
        listener = self._open_listener()
        invited = listener.invite(lambda connections: self._hand_over(peer, connections, then))
        self._invited[peer] = invited
        invitation = Invitation(
            secret=invited.secret,
            port=None if self._other_host else listener.port + self._ports.published_offset,
            own_host=self._other_host or interface_for(peer.local_host, peer.connection.peer_host),
            own_port=listener.port,
        )
        peer.send(invitation)

    def on_invitation(self, peer: AnyPeer, invitation: Invitation) -> None:
        then = self._awaiting_invitation.pop(peer, None)
        if not then:
            raise ProtocolError(f"{peer} sent an invitation that this side does not wait for.")
        addresses = _addresses(peer.connection.peer_host, invitation)
        dialler = DataDialler(
            secret=invitation.secret,
            timeout=self._options.timeout,
            peer_timeout=self._options.peer_timeout,
            is_wanted=lambda: not peer.error,
        )

        def work() -> None:
            try:
                made = dialler.dial(addresses)
            except PdxferError as error:
                return self._drop(peer, error)
            with self._reactor.lock:
                self._hand_over(peer, made, then)

        try:
            threading.Thread(target=work, name="pdxfer-dial", daemon=True).start()
        except RuntimeError as error:
            raise Overloaded(f"The data port of {peer} cannot be dialled: {error}.") from None

    def forget(self, peer: AnyPeer) -> None:
        """Its secret admits nobody from now on."""
        self._awaiting_invitation.pop(peer, None)
        if self._listener and (invited := self._invited.pop(peer, None)):
            self._listener.withdraw(invited)

    def close(self) -> None:
        if self._listener:
            self._listener.close()
            self._listener = None

    def _open_listener(self) -> DataListener:
        if not self._listener:
            self._listener = DataListener(
                self._reactor,
                self._other_host or self._host,
                self._ports,
                self._options.peer_timeout,
            )
            log.info("Data connections are taken on port %d.", self._listener.port)
        return self._listener

    def _hand_over(
        self, peer: AnyPeer, connections: list[socket.socket], then: OnConnected
    ) -> None:
        try:
            if not peer.error:
                then(connections)
        except Exception as error:
            self._drop(peer, error)
        finally:
            for connection in connections:
                connection.close()  # This does nothing to those that the engine has taken.


def _addresses(dialled_host: str, invitation: Invitation) -> list[Address]:
    """The host that answered the control connection comes first, which works through NAT. The
    peer's own address is for where only the control port is forwarded, as by a load balancer."""
    own = Address(invitation.own_host, invitation.own_port)
    if invitation.port is None:
        return [own]
    dialled = Address(dialled_host, invitation.port)
    # Another host's loopback address would lead to this one.
    leads_astray = ip_of(own.host).is_loopback and not ip_of(dialled_host).is_loopback
    return [dialled] if own == dialled or leads_astray else [dialled, own]
