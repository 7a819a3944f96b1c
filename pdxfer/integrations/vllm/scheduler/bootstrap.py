"""Answers the one question that vllm-router asks of a prefill in its Mooncake mode."""

import json
import socket
import threading
from collections.abc import Sequence
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from pdxfer.errors import AddressUnavailable
from pdxfer.integrations.vllm.params import engine_id
from pdxfer.transport.control.addresses import Address

# vLLM hides the number of data-parallel replicas from a dense model's engines, so the answer lists
# as many as one host can hold. The router looks up only those that it sends requests to.
_LISTED_REPLICAS = 16


class Bootstrap:
    """Serves `GET /query`: the engine id of each replica, which the router hands to decode."""

    def __init__(self, listen: Address, addresses: Sequence[str]) -> None:
        """`addresses` are those of the first replica's ranks. The others' ports follow them."""
        ranks = [Address.parse(address) for address in addresses]
        engines = {}
        for replica in range(_LISTED_REPLICAS):
            shifted = [Address(rank.host, rank.port + replica * len(ranks)) for rank in ranks]
            engines[replica] = {"engine_id": engine_id([str(one) for one in shifted])}
        body = json.dumps(engines).encode()

        class Handler(BaseHTTPRequestHandler):
            timeout = 5

            def do_GET(self) -> None:
                if self.path != "/query":
                    return self.send_error(HTTPStatus.NOT_FOUND)
                self.send_response(HTTPStatus.OK)
                self.send_header("Content-Type", "application/json")
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
                pass

        class Server(ThreadingHTTPServer):
            address_family = socket.AF_INET6 if ":" in listen.host else socket.AF_INET

        try:
            self._server = Server((listen.host, listen.port), Handler)
        except OSError as error:
            raise AddressUnavailable(f"bootstrap_port cannot be {listen.port}: {error}.") from None
        serve = self._server.serve_forever
        threading.Thread(target=serve, name="pdxfer-bootstrap", daemon=True).start()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
