"""The options of a data connection."""

import contextlib
import socket


def tune(connection: socket.socket, peer_timeout: float) -> None:
    """For a socket that has yet to connect, or a listener, whose connections inherit them."""
    # A notice or a credit is small, and the peer is waiting for it.
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    # NAT forgets a connection that is idle, and the control connection's heartbeats say nothing
    # about this one. So the kernel probes it, and ends it if the peer's host stops answering.
    probe_seconds = int(min(max(peer_timeout / 5, 1), 30))
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, probe_seconds)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, probe_seconds)
    silence_ms = int(min(max(peer_timeout, 2) * 1000, 2**31 - 1))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, silence_ms)
    # BBR paces a connection at the rate that it has seen lately, which holds back the burst that
    # each layer is. Reno does not pace, and every user may choose it. Any other default is left
    # alone, and a route's `congctl` overrides this.
    with contextlib.suppress(OSError):  # Sandboxes such as gVisor may lack the option.
        if connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).startswith(b"bbr"):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
