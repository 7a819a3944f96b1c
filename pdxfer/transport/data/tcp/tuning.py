"""The options of a data connection."""

import contextlib
import socket


def tune(connection: socket.socket) -> None:
    """For a socket that has yet to connect, or a listener, whose connections inherit them."""
    # A notice or a credit is small, and the peer is waiting for it.
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    # BBR paces a connection at the rate that it has seen lately, which holds back the burst that
    # each layer is. Reno does not pace, and every user may choose it. Any other default is left
    # alone, and a route's `congctl` overrides this.
    with contextlib.suppress(OSError):  # Sandboxes such as gVisor may lack the option.
        if connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).startswith(b"bbr"):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
