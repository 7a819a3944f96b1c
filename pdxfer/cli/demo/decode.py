"""The demo's decode process. It never runs the model on the prompt."""

import asyncio
from typing import Any

import torch

from pdxfer.cli.children import Line, serve
from pdxfer.cli.demo.messages import Address, Answered, Settings, Token, Turn
from pdxfer.cli.demo.models import ends_answer, generate, set_up
from pdxfer.decode.role import Decode
from pdxfer.integrations.transformers import ResumedCache


async def run(parent: Line) -> None:
    model, pool, options = set_up(parent.receive(Settings))
    async with Decode(pool, **options) as decode:
        parent.send(Address(address=str(decode.address)))
        while True:
            parent.send(await answer(model, decode, parent, parent.receive(Turn)))


async def answer(model: Any, decode: Decode, parent: Line, turn: Turn) -> Answered:
    async with await decode.accept() as incoming:
        cache = await ResumedCache.receive(model, decode.pool, incoming)
    first, more = incoming.result["token"], turn.max_new_tokens - 1
    parent.send(Token(token=first))
    if more and not ends_answer(model, first):
        generate(model, [*turn.prompt, first], more, streamer=Streamer(parent), **cache.kwargs)
    return Answered()


class Streamer:
    """Passes on each new token. `generate` first gives it the tokens that it starts from."""

    def __init__(self, parent: Line) -> None:
        self._parent, self._started = parent, False

    def put(self, tokens: torch.Tensor) -> None:
        if self._started:
            self._parent.send(Token(token=int(tokens)))
        self._started = True

    def end(self) -> None:
        self._started = False


if __name__ == "__main__":
    serve(lambda parent: asyncio.run(run(parent)))
