"""The demo's decode process. It never runs the model on the prompt."""

import asyncio
from typing import Any

import torch

from pdxfer.cache.tiered import TieredCache
from pdxfer.cli.children import MessagePipe, serve
from pdxfer.cli.demo.messages import Address, Answered, Settings, Token, Turn
from pdxfer.cli.demo.models import ends_answer, generate, set_up
from pdxfer.cli.demo.reuse import keep, open_cache, reuse
from pdxfer.decode.api import Decode
from pdxfer.integrations.transformers import ResumedCache


async def run(parent: MessagePipe) -> None:
    model, pool, options = set_up(settings := parent.receive(Settings))
    async with Decode(pool, **options) as decode, open_cache(pool, settings.cache) as cache:
        parent.send(Address(address=str(decode.address)))
        while True:
            parent.send(await answer(model, decode, cache, parent, parent.receive(Turn)))


async def answer(
    model: Any, decode: Decode, cache: TieredCache | None, parent: MessagePipe, turn: Turn
) -> Answered:
    pool, offer = decode.pool, await decode.offer()
    block_ids = pool.alloc(pool.spec.blocks_for(offer.tokens + turn.max_new_tokens))
    reused = await reuse(cache, turn.prompt, block_ids)
    async with await offer.grant(block_ids, cached_tokens=reused.tokens) as incoming:
        kv = await ResumedCache.receive(model, pool, incoming, store=bool(cache))
    first, more = incoming.result["token"], turn.max_new_tokens - 1
    parent.send(Token(token=first))
    tokens = [*turn.prompt, first]
    if more and not ends_answer(model, first):
        tokens += generate(model, tokens, more, streamer=Streamer(parent), **kv.kwargs)
    await keep(cache, tokens[:-1], block_ids)  # the last token has not been through the model
    pool.free(block_ids)
    return Answered(reused=reused)


class Streamer:
    """Passes on each new token. `generate` first gives it the tokens that it starts from."""

    def __init__(self, parent: MessagePipe) -> None:
        self._parent, self._started = parent, False

    def put(self, tokens: torch.Tensor) -> None:
        if self._started:
            self._parent.send(Token(token=int(tokens)))
        self._started = True

    def end(self) -> None:
        self._started = False


if __name__ == "__main__":
    serve(lambda parent: asyncio.run(run(parent)))
