"""A child of `pdxfer doctor`, so that a UCX that fails or crashes cannot end the report."""

import asyncio
import logging
import traceback
from logging.handlers import BufferingHandler
from typing import Any

import torch
from pydantic import BaseModel

import pdxfer
from pdxfer.cli.children import MessagePipe, serve
from pdxfer.cli.doctor.report import LaneTrial, Ucx

_SPEC = pdxfer.KVSpec("pdxfer doctor", layers=2, kv_heads=2, head_dim=128, dtype="uint8")
_BLOCK_IDS = [5, 0, 3, 6]
_TOKENS = len(_BLOCK_IDS) * _SPEC.block_size
_TIMEOUT_SECONDS = 15


class Started(BaseModel):
    """Python, torch and pdxfer have loaded. A crash between this and `Ucx` is UCX's."""


class Listening(BaseModel):
    address: str


class Order(BaseModel):
    """To be the trial's decode, or with `to` its prefill."""

    trial: LaneTrial
    to: str | None = None


def describe_ucx() -> Ucx:
    """Raises TransportError if UCX is at fault, and Unsupported if pdxfer's own install is."""
    try:
        from pdxfer.transport.data import _ucx, contexts, loader
    except ImportError as error:
        raise pdxfer.Unsupported(f"pdxfer's data path does not import: {error}") from None
    try:
        # It has every transport, and no listener until it has a worker.
        context = _ucx.Context({}, {}, False)
    except RuntimeError as error:
        raise pdxfer.TransportError(f"UCX was found, but does not work: {error}") from None
    transports: dict[str, list[str]] = {}
    for name, device in contexts.transports_of(context):
        transports.setdefault(name, []).append(device)
    loaded = loader.load()
    return Ucx(
        version=_ucx.version(),
        origin=loaded.origin,
        folder=str(loaded.folder),
        verbs=loaded.has_verbs,
        transports=transports,
    )


async def take_part(parent: MessagePipe, order: Order) -> None:
    trial = order.trial
    pool = pdxfer.KVPool(_SPEC, 8, device=trial.device)
    tensors = [tensor for layer in pool.layers for tensor in pool.layer(layer).values()]
    torch.manual_seed(0)
    contents = [torch.randint(256, one[_BLOCK_IDS].shape).to(one) for one in tensors]
    options: Any = {"transport": trial.transport, "lane": trial.lane, "timeout": _TIMEOUT_SECONDS}
    if order.to:
        for tensor, content in zip(tensors, contents, strict=True):
            tensor[_BLOCK_IDS] = content
        async with (
            pdxfer.Prefill(pool, **options) as prefill,
            prefill.send("trial", _BLOCK_IDS, _TOKENS, to=order.to) as out,
        ):
            for layer in pool.layers:
                out.layer(layer)
        return
    async with (
        pdxfer.Decode(pool, **options) as decode,
        decode.expect("trial", _BLOCK_IDS, _TOKENS) as incoming,
    ):
        parent.send(Listening(address=str(decode.address)))
        await incoming.done()
        if not all(map(torch.equal, (tensor[_BLOCK_IDS] for tensor in tensors), contents)):
            raise pdxfer.ChecksumMismatch("The bytes that arrived are not those that were sent.")


def work(parent: MessagePipe) -> None:
    logged = BufferingHandler(capacity=1000)
    logged.setLevel(logging.WARNING)
    logging.getLogger().handlers = [logged]
    parent.send(Started())
    parent.send(describe_ucx())
    while True:
        order = parent.receive(Order)
        trial, faults = order.trial, []
        try:
            asyncio.run(take_part(parent, order))
        except pdxfer.PdxferError as error:
            faults.append(str(error))
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            faults.append(f"{error!r} at {place.filename}:{place.lineno}")
        trial.works = not faults
        trial.notes = [*(record.getMessage() for record in logged.buffer), *faults]
        logged.flush()
        parent.send(trial)


if __name__ == "__main__":
    serve(work)
