"""The demo's prefill process."""

import asyncio
import time
from typing import Any

from pdxfer.cache.tiered import TieredCache
from pdxfer.cli.children import MessagePipe, serve
from pdxfer.cli.demo.messages import Address, Sent, Settings, Turn
from pdxfer.cli.demo.models import generate, set_up
from pdxfer.cli.demo.reuse import keep, open_cache, reuse
from pdxfer.integrations.transformers import SendingCache
from pdxfer.prefill.api import Prefill


async def run(parent: MessagePipe) -> None:
    model, pool, options = set_up(settings := parent.receive(Settings))
    async with Prefill(pool, **options) as prefill, open_cache(pool, settings.cache) as cache:
        decode = parent.receive(Address)
        await prefill.connect(decode.address)
        parent.send(decode)
        while True:
            parent.send(await send(model, prefill, cache, decode.address, parent.receive(Turn)))


async def send(
    model: Any, prefill: Prefill, cache: TieredCache | None, address: str, turn: Turn
) -> Sent:
    pool, tokens, began = prefill.pool, len(turn.prompt), time.monotonic()
    block_ids = pool.alloc(pool.spec.blocks_for(tokens))
    # The last token is always computed, since its logits give the first of the answer.
    reused = await reuse(cache, turn.prompt[:-1], block_ids)
    async with prefill.send(turn.request_id, block_ids, tokens, to=address) as out:
        kv = SendingCache(model, pool, block_ids, out, reused.tokens)
        (first,) = generate(model, turn.prompt, 1, **kv.kwargs)
        out.set_result({"token": first})
        computed = time.monotonic()
    waited = time.monotonic() - computed
    await keep(cache, turn.prompt, block_ids)
    pool.free(block_ids)
    return Sent(
        layers=len(pool.layers),
        forward_seconds=computed - began,
        wait_seconds=waited,
        stats=out.stats,
        reused=reused,
    )


if __name__ == "__main__":
    serve(lambda parent: asyncio.run(run(parent)))
