"""`pdxfer proxy`."""

import asyncio
from typing import Annotated

import typer


def proxy(
    prefill: Annotated[list[str], typer.Option(help="A prefill server's URL. May be repeated.")],
    decode: Annotated[list[str], typer.Option(help="A decode server's URL. May be repeated.")],
    listen: Annotated[str, typer.Option(help="Where clients connect.")] = "127.0.0.1:8000",
) -> None:
    """Serve the OpenAI completion endpoints from vLLM prefill and decode servers."""
    from pdxfer.integrations.vllm_proxy import Proxy

    async def serve() -> None:
        async with Proxy(prefill, decode).serving(listen) as url:
            print(f"Listening on {url}", flush=True)
            await asyncio.Event().wait()

    asyncio.run(serve())
