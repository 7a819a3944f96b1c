"""The demo's parent process: it hands out the work, shows it, and checks it."""

import time
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table

from pdxfer.cache.layout.shard import Shard
from pdxfer.cache.tiered.shared_pool import remove_shared
from pdxfer.cli.children import Child, next_to_speak
from pdxfer.cli.demo.messages import (
    Address,
    Answered,
    CacheSettings,
    Reused,
    Sent,
    Settings,
    Token,
    Turn,
)
from pdxfer.cli.demo.models import generate, load
from pdxfer.cli.demo.script import Script
from pdxfer.errors import InvalidArgument
from pdxfer.integrations.transformers import spec_of
from pdxfer.transport.options import Options


class Outcome(NamedTuple):
    turn: Turn
    answer: list[int]
    first_token_seconds: float
    sent: Sent
    answered: Answered


class Conductor:
    def __init__(
        self, prefill: Child, decode: Child, model: str, device: str, cache: CacheSettings | None
    ) -> None:
        self._prefill, self._decode = prefill, decode
        self._name, self._device, self._cache = model, device, cache
        self._console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._console.print(f"Loading {model} ...", style="dim")
        self._model, self._tokenizer = load(model, device, download=True, cached=bool(cache))
        spec_of(self._model)  # refuses a family before the children load it too

    def converse(self, text: str, turns: int, max_new_tokens: int, options: Options) -> bool:
        """Whether every answer equals that of plain transformers, with no cache."""
        script = Script(self._tokenizer, text, turns)
        self._check_room(script.asked_tokens, max_new_tokens, turns)
        self._start(script.asked_tokens + turns * max_new_tokens, options)
        outcomes: list[Outcome] = []
        history: list[int] = []
        for number, question in enumerate(script.questions):
            if turns > 1:
                self._console.print(f"> {question}", style="cyan")
            prompt = script.prompt(number, history)
            turn = Turn(
                request_id=f"turn-{number + 1}", prompt=prompt, max_new_tokens=max_new_tokens
            )
            outcomes.append(self._run(turn))
            history = prompt + outcomes[-1].answer
        self._console.print(_reuse(outcomes) if self._cache else _figures(outcomes[0]))
        return self._agrees(outcomes)

    def _check_room(self, asked_tokens: int, max_new_tokens: int, turns: int) -> None:
        room = getattr(self._model.config.get_text_config(), "max_position_embeddings", None)
        if room and asked_tokens + turns * max_new_tokens > room:
            each = f" for each of {turns} turns" if turns > 1 else ""
            raise InvalidArgument(
                f"The prompt has {asked_tokens} tokens and --max-new-tokens is {max_new_tokens}"
                f"{each}. {self._name} has room for {room} in all."
            )

    def _start(self, most_tokens: int, options: Options) -> None:
        """Returns when the children have loaded the model and shaken hands."""
        prefill, decode = self._prefill, self._decode
        settings = Settings(
            model=self._name,
            device=self._device,
            transport=options.transport,
            lane=options.lane,
            trace=str(options.trace) if options.trace else None,
            most_tokens=most_tokens,
            cache=self._cache,
        )
        prefill.send(settings)
        decode.send(settings)
        prefill.send(listening := next_to_speak(decode, prefill).receive(Address))
        next_to_speak(prefill, decode).receive(Address)
        if self._cache:  # both have mapped it, and without a name it cannot outlive them
            remove_shared(self._cache.name, Shard())
        self._console.print(
            f"Prefill (pid {prefill.process.pid}) sends to decode (pid {decode.process.pid}) "
            f"at {listening.address}.\n",
            style="dim",
        )

    def _run(self, turn: Turn) -> Outcome:
        """Streams the answer."""
        began, waited = time.monotonic(), 0.0
        self._decode.send(turn)
        self._prefill.send(turn)
        answer: list[int] = []
        sent, answered, shown = None, None, ""
        while not (sent and answered):
            match next_to_speak(self._prefill, self._decode).receive(Sent, Token, Answered):
                case Token(token=token):
                    waited = waited or time.monotonic() - began
                    answer.append(token)
                    # A character may take several tokens, and is U+FFFD until it has them all.
                    shown = self._show(shown, self._text(answer).rstrip("\ufffd"))
                case Sent() as report:
                    sent = report
                case Answered() as report:
                    answered = report
        self._show(shown, self._text(answer) + "\n\n")
        return Outcome(turn, answer, waited, sent, answered)

    def _agrees(self, outcomes: list[Outcome]) -> bool:
        for turn, answer, *_ in outcomes:
            if answer != (expected := generate(self._model, turn.prompt, turn.max_new_tokens)):
                verdict = f"The answer differs from a one-process run's: {self._text(expected)}"
                self._console.print(f"\n{verdict}", style="red")
                return False
        tokens = sum(len(outcome.answer) for outcome in outcomes)
        run = "a one-process run with no cache" if self._cache else "a one-process run"
        self._console.print(f"\nAll {tokens} tokens equal those of {run}.", style="green")
        return True

    def _text(self, tokens: list[int]) -> str:
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return str(self._tokenizer.decode(tokens, **options))

    def _show(self, shown: str, text: str) -> str:
        self._console.print(text[len(shown) :], end="", style="bold")
        return text


def _reuse(outcomes: list[Outcome]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, caption="Tokens of each prompt, by where a role got them.")
    for heading in ("turn", "role", "host", "storage", "the rest", "first token"):
        table.add_column(heading, justify="right")
    for number, (turn, _, seconds, sent, answered) in enumerate(outcomes, 1):
        tokens, received = len(turn.prompt), f"received, {sent.stats.bytes >> 10:,} KiB"
        table.add_row(str(number), "prefill", *_sources(tokens, sent.reused, "computed"))
        table.add_row(
            "", "decode", *_sources(tokens, answered.reused, received), f"{seconds * 1e3:,.0f} ms"
        )
    return table


def _sources(tokens: int, reused: Reused, rest: str) -> tuple[str, str, str]:
    return str(reused.host), str(reused.storage), f"{tokens - reused.tokens} {rest}"


def _figures(outcome: Outcome) -> Table:
    turn, sent = outcome.turn, outcome.sent
    stats, table = sent.stats, Table.grid(padding=(0, 2))
    table.add_column(style="dim")
    table.add_row("Prefill", f"{len(turn.prompt):,} tokens in {sent.forward_seconds * 1e3:,.0f} ms")
    table.add_row("Moved", f"{stats.bytes:,} bytes in {sent.layers} layers")
    table.add_row("Lane", ", ".join(stats.lanes) or "none")
    table.add_row("Speed", f"{stats.bytes / stats.busy / 1e9:.2f} GB/s" if stats.busy else "-")
    # The rest of the forward pass lies between the last layer's K and V and its end.
    since_kv = f"{stats.last_layer_wait * 1e3:.2f} ms after its K and V"
    table.add_row("Wait after the last layer", f"{sent.wait_seconds * 1e3:.2f} ms ({since_kv})")
    return table
