"""`pdxfer proxy`."""

import asyncio
import resource
import signal
from typing import Annotated

import typer

_SHUTDOWN_HELP = "Seconds that replies get to finish after SIGTERM or Ctrl-C."


def proxy(
    prefill: Annotated[list[str], typer.Option(help="A prefill server's URL. May be repeated.")],
    decode: Annotated[list[str], typer.Option(help="A decode server's URL. May be repeated.")],
    listen: Annotated[str, typer.Option(help="Where clients connect.")] = "127.0.0.1:8000",
    shutdown_timeout: Annotated[str, typer.Option(help=_SHUTDOWN_HELP, metavar="SECONDS")] = "600",
) -> None:
    """Serve vLLM's API from prefill and decode servers."""
    from pdxfer.integrations.vllm_proxy import Proxy

    front = Proxy(prefill, decode, shutdown_timeout)
    # A stream takes up to three sockets, and the usual soft limit on open files is 1,024.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    async def serve() -> None:
        loop, told_to_end = asyncio.get_running_loop(), asyncio.Event()
        loop.add_signal_handler(signal.SIGTERM, told_to_end.set)
        async with front.serving(listen) as url:
            print(f"Listening on {url}", flush=True)
            try:
                await told_to_end.wait()
            finally:  # Ctrl-C comes here as a cancellation
                print("Finishing the replies under way. Signal again to end now.", flush=True)
                loop.remove_signal_handler(signal.SIGTERM)
                signal.signal(signal.SIGINT, signal.SIG_DFL)

    asyncio.run(serve())
