"""`pdxfer demo`: a real model, prefilled in one process and decoded in another."""

import contextlib
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from pdxfer.cache.layout.shard import Shard
from pdxfer.cache.pool import usable_device
from pdxfer.cache.storage import open_storage
from pdxfer.cache.tiered.shared_pool import remove_shared
from pdxfer.cli import flags
from pdxfer.cli.children import Child

if TYPE_CHECKING:
    from pdxfer.cli.demo.messages import CacheSettings

PROMPT = "Explain in two sentences why the sky is blue."


def demo(
    model: Annotated[
        str, typer.Option(help="A hub name, a folder, or with no download: tiny, tiny-hybrid.")
    ] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    prompt: Annotated[str, typer.Option(help="What to ask.")] = PROMPT,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 64,
    turns: Annotated[int, typer.Option(min=1, max=100, help="Go on talking, with the cache.")] = 1,
    storage: Annotated[
        str | None, typer.Option(help="Keep the cache here too, such as file:///tmp/kv.")
    ] = None,
    device: flags.Device = "cpu",
    transport: flags.Transport = "auto",
    lane: flags.Lane = "auto",
    trace: Annotated[Path | None, typer.Option(help="Write a timeline, and draw it.")] = None,
) -> None:
    """Prefill a model in one process, decode it in another, and check the answer."""
    # These load UCX, which other commands do without.
    from pdxfer.cli.demo.timeline import draw
    from pdxfer.transport.options import Options
    from pdxfer.transport.trace import read_spans, start_afresh

    options = Options(transport=transport, lane=lane, trace=trace)  # type: ignore[arg-type]
    usable_device(device)
    if storage is not None:
        open_storage(storage).close()  # a bad URL is refused before the model loads
    if trace:
        start_afresh(trace)
    cached = turns > 1 or storage is not None
    # The children start first, so that all three processes import transformers at once.
    with (
        _cache_settings(storage) if cached else contextlib.nullcontext() as cache,
        Child("prefill", f"{__name__}.prefill") as prefill,
        Child("decode", f"{__name__}.decode") as decode,
    ):
        from pdxfer.cli.demo.conductor import Conductor

        conductor = Conductor(prefill, decode, model, device, cache)
        agrees = conductor.converse(prompt, turns, max_new_tokens, options)
    if trace and (spans := read_spans(trace)):  # the children wrote it as they ended
        Console().print("", draw(spans))
        print(f"Open {trace} at https://ui.perfetto.dev for each layer's times.")
    if not agrees:
        raise typer.Exit(1)


@contextlib.contextmanager
def _cache_settings(storage: str | None) -> Iterator["CacheSettings"]:
    from pdxfer.cli.demo.messages import CacheSettings

    settings = CacheSettings(name=f"demo-{secrets.token_hex(8)}", storage=storage)
    try:
        yield settings
    finally:  # children that are killed cannot remove it
        remove_shared(settings.name, Shard())
