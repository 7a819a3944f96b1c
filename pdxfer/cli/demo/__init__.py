"""`pdxfer demo`: a real model, prefilled in one process and decoded in another."""

from typing import Annotated

import typer

from pdxfer.cache.pool import _usable_device
from pdxfer.cli.children import Child

PROMPT = "Explain in two sentences why the sky is blue."


def demo(
    model: Annotated[
        str, typer.Option(help="A hub name, a folder, or 'tiny' for a random one with no download.")
    ] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    prompt: Annotated[str, typer.Option(help="What to ask.")] = PROMPT,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 64,
    device: Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")] = "cpu",
    transport: Annotated[str, typer.Option(help="auto, tcp or rdma.")] = "auto",
    lane: Annotated[str, typer.Option(help="auto, mapped, put or packed.")] = "auto",
) -> None:
    """Prefill a model in one process, decode it in another, and check the answer."""
    from pdxfer.transport.options import Options  # loads UCX, which other commands do without

    options = Options(transport=transport, lane=lane)  # type: ignore[arg-type]
    _usable_device(device)
    # The children start first, so that all three processes import transformers at once.
    with (
        Child("prefill", f"{__name__}.prefill") as prefill,
        Child("decode", f"{__name__}.decode") as decode,
    ):
        from pdxfer.cli.demo.conductor import Conductor

        conductor = Conductor(prefill, decode, model, device)
        turn = conductor.ask(prompt, max_new_tokens)
        conductor.start(turn.most_tokens, options)
        if not conductor.agrees(turn, conductor.run(turn)):
            raise typer.Exit(1)
