"""The demo's prefill process."""

import asyncio
import time
from typing import Any

from pdxfer.cli.children import Line, serve
from pdxfer.cli.demo.messages import Address, Sent, Settings, Turn
from pdxfer.cli.demo.models import generate, set_up
from pdxfer.integrations.transformers import SendingCache
from pdxfer.prefill.role import Prefill


async def run(parent: Line) -> None:
    model, pool, options = set_up(parent.receive(Settings))
    async with Prefill(pool, **options) as prefill:
        decode = parent.receive(Address)
        await prefill.connect(decode.address)
        parent.send(decode)
        while True:
            parent.send(await send(model, prefill, decode.address, parent.receive(Turn)))


async def send(model: Any, prefill: Prefill, address: str, turn: Turn) -> Sent:
    pool, tokens, began = prefill.pool, len(turn.prompt), time.monotonic()
    block_ids = pool.alloc(pool.spec.blocks_for(tokens))
    async with prefill.send(turn.request_id, block_ids, tokens, to=address) as out:
        cache = SendingCache(model, pool, block_ids, out)
        (first,) = generate(model, turn.prompt, 1, **cache.kwargs)
        out.set_result({"token": first})
        computed = time.monotonic()
    waited = time.monotonic() - computed
    pool.free(block_ids)
    return Sent(
        layers=len(pool.layers),
        forward_seconds=computed - began,
        wait_seconds=waited,
        stats=out.stats,
    )


if __name__ == "__main__":
    serve(lambda parent: asyncio.run(run(parent)))
