"""The demo's parent process: it hands out the work, shows it, and checks it."""

import itertools

from rich.console import Console
from rich.table import Table

from pdxfer.cli.children import Child, next_to_speak
from pdxfer.cli.demo.messages import Address, Answered, Sent, Settings, Token, Turn
from pdxfer.cli.demo.models import generate, load
from pdxfer.errors import InvalidArgument
from pdxfer.integrations.transformers import spec_of
from pdxfer.transport.options import Options


class Conductor:
    def __init__(self, prefill: Child, decode: Child, model: str, device: str) -> None:
        self._prefill, self._decode = prefill, decode
        self._name, self._device = model, device
        self._console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._numbers = itertools.count(1)
        self._console.print(f"Loading {model} ...", style="dim")
        self._model, self._tokenizer = load(model, device, download=True)
        spec_of(self._model)  # refuses a family before the children load it too

    def ask(self, text: str, max_new_tokens: int) -> Turn:
        tokenizer = self._tokenizer
        if not text.isascii() and text != text.encode(errors="replace").decode():
            raise InvalidArgument(f"The prompt {text!r:.80} is not valid UTF-8.")
        if tokenizer.chat_template:
            chat = [{"role": "user", "content": text}]
            prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        else:
            prompt = tokenizer.encode(text)
        config = self._model.config.get_text_config()
        room = getattr(config, "max_position_embeddings", None)
        if not prompt:
            raise InvalidArgument(f"The prompt {text!r} has no tokens.")
        if room and len(prompt) + max_new_tokens > room:
            raise InvalidArgument(
                f"The prompt has {len(prompt)} tokens and --max-new-tokens is {max_new_tokens}. "
                f"{self._name} has room for {room} in all."
            )
        request_id = f"turn-{next(self._numbers)}"
        return Turn(request_id=request_id, prompt=prompt, max_new_tokens=max_new_tokens)

    def start(self, most_tokens: int, options: Options) -> None:
        """Returns when the children have loaded the model and shaken hands."""
        prefill, decode = self._prefill, self._decode
        settings = Settings(
            model=self._name,
            device=self._device,
            transport=options.transport,
            lane=options.lane,
            most_tokens=most_tokens,
        )
        prefill.send(settings)
        decode.send(settings)
        prefill.send(listening := next_to_speak(decode, prefill).receive(Address))
        next_to_speak(prefill, decode).receive(Address)
        self._console.print(
            f"Prefill (pid {prefill.process.pid}) sends to decode (pid {decode.process.pid}) "
            f"at {listening.address}.\n",
            style="dim",
        )

    def run(self, turn: Turn) -> list[int]:
        """Streams the answer, prints the transfer's figures, and returns the answer's tokens."""
        self._decode.send(turn)
        self._prefill.send(turn)
        answer: list[int] = []
        sent, answered, shown = None, False, ""
        while not (sent and answered):
            match next_to_speak(self._prefill, self._decode).receive(Sent, Token, Answered):
                case Token(token=token):
                    answer.append(token)
                    # A character may take several tokens, and is U+FFFD until it has them all.
                    shown = self._show(shown, self._text(answer).rstrip("\ufffd"))
                case Sent() as report:
                    sent = report
                case Answered():
                    answered = True
        self._show(shown, self._text(answer) + "\n\n")
        self._console.print(_figures(turn, sent))
        return answer

    def agrees(self, turn: Turn, answer: list[int]) -> bool:
        """Whether plain transformers, alone in this process, gives the same tokens."""
        expected = generate(self._model, turn.prompt, turn.max_new_tokens)
        if answer == expected:
            verdict = f"All {len(answer)} tokens equal those of a one-process run."
        else:
            verdict = f"The answer differs from a one-process run's: {self._text(expected)}"
        self._console.print(f"\n{verdict}", style="green" if answer == expected else "red")
        return answer == expected

    def _text(self, tokens: list[int]) -> str:
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return str(self._tokenizer.decode(tokens, **options))

    def _show(self, shown: str, text: str) -> str:
        self._console.print(text[len(shown) :], end="", style="bold")
        return text


def _figures(turn: Turn, sent: Sent) -> Table:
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
