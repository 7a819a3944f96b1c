"""A port that is published under another number, as by a container's runtime or by NAT."""

import contextlib
import socket
import threading

HOST = "127.0.0.1"


class Forwarder:
    """Passes connections on to `target`, a port on loopback. It keeps what the diallers said.

    `tamper` is given a connection's number, the offset in it and the bytes that the dialler sent,
    and returns those to pass on. It may also wait.
    """

    def __init__(self, target, tamper=lambda _number, _offset, data: data):
        self.target, self.tamper = target, tamper
        self.said, self.heard = [], []
        self._sockets = [socket.create_server((HOST, 0))]
        self.port = self._sockets[0].getsockname()[1]
        self._threads = []
        self._start(self._accept)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for one in self._sockets:
            with contextlib.suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)
        for thread in self._threads:
            thread.join()
        for one in self._sockets:
            one.close()

    def _start(self, work, *arguments):
        self._threads.append(threading.Thread(target=work, args=arguments, daemon=True))
        self._threads[-1].start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                self._sockets.append(outer := self._sockets[0].accept()[0])
                self._sockets.append(inner := socket.create_connection((HOST, self.target)))
                self.said.append(bytearray())
                self.heard.append(bytearray())
                self._start(self._pump, outer, inner, self.said[-1], len(self.said) - 1)
                self._start(self._pump, inner, outer, self.heard[-1], None)

    def _pump(self, source, sink, record, number):
        with contextlib.suppress(OSError):
            while data := source.recv(4096 if number is not None else 1 << 20):
                offset = len(record)
                record += data
                sink.sendall(data if number is None else self.tamper(number, offset, data))
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
