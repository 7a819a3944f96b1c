"""The benchmark's decode: takes one case after another, and digests what arrives."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any, cast

import zmq
from pydantic import BaseModel

from pdxfer.cli import children
from pdxfer.cli.measure.control import PATIENCE_SECONDS, Control
from pdxfer.cli.measure.workloads import Case, digest
from pdxfer.decode.api import Decode
from pdxfer.errors import InvalidState, PdxferError
from pdxfer.transport.control.addresses import Address
from pdxfer.transport.options import Options, RoleOptions


class Sink:
    """Obeys the driver: "case" opens the roles, "run" and "check" take turns, and "end" closes."""

    def __init__(self, address: Address, device: str, options: RoleOptions) -> None:
        self._address, self._device, self._options = address, device, options
        self._decodes: list[Decode] = []
        self._receiving: asyncio.Task[float] | None = None

    async def obey(self, order: dict[str, Any]) -> dict[str, Any]:
        if "case" in order:
            await self.close()
            self._case = case = Case.model_validate(order["case"])
            return self._start_decodes(case)
        pools = [decode.pool for decode in self._decodes]
        if "run" in order and pools:
            self._ids = self._case.work.block_tables(pools[0].spec, order["run"], side=1)
            self._receiving = asyncio.create_task(self._receive_on_every_rank())
            return {}
        if "check" in order and self._receiving:
            cpu_seconds = await self._receiving
            found = digest(pools, self._ids, self._case.work.tokens)
            return {"digest": found, "cpu_seconds": cpu_seconds}
        if "end" in order:
            await self.close()
            return {}
        raise InvalidState(f"The order {list(order)} is unknown, or comes too early.")

    async def close(self) -> None:
        if self._receiving:
            self._receiving.cancel()
            await asyncio.gather(self._receiving, return_exceptions=True)
        while self._decodes:
            await self._decodes.pop().close()
        self._receiving = None

    def _start_decodes(self, case: Case) -> dict[str, Any]:
        """Returns their ports. An operator who names the data ports must know these too, so they
        then follow the sink's own port, which is given for a caller who knows it by another."""
        are_named = bool(self._options.get("data_ports"))
        for rank, pool in enumerate(case.decode_pools(self._device)):
            listen = Address(self._address.host, self._address.port + 1 + rank if are_named else 0)
            self._decodes.append(Decode(pool, str(listen), **(self._options | case.role_options)))
        ports = [Address.parse(decode.address).port for decode in self._decodes]
        sink_port = self._address.port if are_named else None
        # A driver of version 0.1 knows only one rank, and reads "port".
        return {"ports": ports, "port": ports[0], "sink_port": sink_port}

    async def _receive_on_every_rank(self) -> float:
        """Returns the CPU seconds that it took."""
        before = time.process_time()
        await asyncio.gather(*map(self._receive, self._decodes))
        return time.process_time() - before

    async def _receive(self, decode: Decode) -> None:
        offer = await decode.offer(PATIENCE_SECONDS)
        async with await offer.grant(self._ids) as incoming:
            await incoming.done()


async def serve(
    listen: str, device: str, options: RoleOptions, on_listening: Callable[[str], object]
) -> None:
    """Runs until it is cancelled."""
    address, settings = Address.parse(listen, listening=True), Options(**options)
    settings.check_may_listen(address)
    control = Control(zmq.REP, address, settings.key)
    sink = Sink(control.address, device, options)
    try:
        on_listening(str(control.address))
        while True:
            try:
                answer = await sink.obey(await control.receive())
            except (PdxferError, TypeError, ValueError) as error:
                answer = {"error": f"{type(error).__name__}: {error}"}
            await control.send(**answer)
    finally:
        await sink.close()
        control.close()


class _Settings(BaseModel):
    device: str
    options: dict[str, Any]


class _Listening(BaseModel):
    address: str


@contextlib.contextmanager
def local_sink(device: str, options: RoleOptions) -> Iterator[str]:
    """Runs a sink in a second process, and gives its address."""
    with children.Child("decode", __name__) as child:
        child.send(_Settings(device=device, options=dict(options)))
        yield child.receive(_Listening).address
        child.process.kill()


def _serve_parent(parent: children.MessagePipe) -> None:
    def announce(address: str) -> None:
        parent.send(_Listening(address=address))

    settings = parent.receive(_Settings)
    options = cast(RoleOptions, settings.options)
    asyncio.run(serve("tcp://127.0.0.1:0", settings.device, options, announce))


if __name__ == "__main__":
    children.serve(_serve_parent)
