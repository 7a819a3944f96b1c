"""Ports on loopback."""

import contextlib
import socket

import psutil


def free_port(followed_by=0):
    """One that the system picks, and that has so many more free ones after it."""
    while True:
        with contextlib.suppress(OSError, OverflowError), contextlib.ExitStack() as probes:
            port = probes.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for later in range(port + 1, port + 1 + followed_by):
                probes.enter_context(socket.create_server(("127.0.0.1", later)))
            return port


def listening_ports():
    """Those of this process."""
    sockets = psutil.Process().net_connections("inet")
    return {one.laddr.port for one in sockets if one.status == psutil.CONN_LISTEN}
