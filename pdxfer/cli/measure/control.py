"""The socket over which the benchmark's prefill tells its decode what to do next."""

from typing import Any

import zmq
import zmq.asyncio

from pdxfer.errors import AddressUnavailable, PeerUnreachable, ProtocolError
from pdxfer.transport.control.addresses import Address
from pdxfer.transport.control.auth import SharedKey
from pdxfer.transport.wire.codec import MAX_METADATA_BYTES, pack, unpack_mapping

# Enough to import torch and fill a pool on a busy host.
PATIENCE_SECONDS = 120


class Control:
    """One end of it: a `kind` of zmq.REQ dials `address`, and zmq.REP listens there."""

    def __init__(self, kind: int, address: Address, key: SharedKey | None) -> None:
        self.address = address
        self._context = zmq.asyncio.Context()
        self._socket = socket = self._context.socket(kind)
        socket.ipv6, socket.maxmsgsize = address.is_ipv6, MAX_METADATA_BYTES
        if kind == zmq.REQ:
            if key:
                key.secure_dialler(socket)
            socket.connect(str(address))
            return
        if key:
            key.secure_listener(socket)
        try:
            socket.bind(str(address.resolved()))
        except (zmq.ZMQError, OSError) as error:
            self.close()
            raise AddressUnavailable(f"Cannot listen on {address}: {error}.") from None
        self.address = Address(
            address.host, Address.parse(socket.get_string(zmq.LAST_ENDPOINT)).port
        )

    async def send(self, **fields: Any) -> None:
        await self._socket.send(pack(fields))

    async def receive(self, seconds: float | None = None) -> dict[str, Any]:
        if not await self._socket.poll(None if seconds is None else int(seconds * 1000)):
            raise PeerUnreachable(
                f"No answer from {self.address} in {seconds:g} s. "
                "Is `pdxfer bench --listen` running there, with the same key?"
            )
        return unpack_mapping((await self._socket.recv_multipart())[0])

    async def ask(self, **fields: Any) -> dict[str, Any]:
        await self.send(**fields)
        return await self.answer()

    async def answer(self) -> dict[str, Any]:
        answer = await self.receive(PATIENCE_SECONDS)
        if "error" in answer:
            raise ProtocolError(f"The benchmark's decode failed: {answer['error']!r}")
        return answer

    def close(self) -> None:
        self._context.destroy(linger=200)
