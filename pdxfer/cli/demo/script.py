"""The user's side of the demo's conversation, in tokens."""

import itertools
from typing import Any

from pdxfer.errors import InvalidArgument

_FOLLOW_UPS = ("Say that more simply.", "Give an example.", "Sum it up in one sentence.")
_ANSWER = "PDXFER-ANSWER"


class Script:
    """Each prompt extends the last one's very tokens, which reading the text anew might not."""

    def __init__(self, tokenizer: Any, text: str, turns: int) -> None:
        if not text.isascii() and text != text.encode(errors="replace").decode():
            raise InvalidArgument(f"The prompt {text!r:.80} is not valid UTF-8.")
        self._tokenizer = tokenizer
        self.questions = [text, *itertools.islice(itertools.cycle(_FOLLOW_UPS), turns - 1)]
        self._asked = [self._opening(text), *map(self._follow_up, self.questions[1:])]
        if not self._asked[0]:
            raise InvalidArgument(f"The prompt {text!r} has no tokens.")
        self.asked_tokens = sum(map(len, self._asked))

    def prompt(self, turn: int, history: list[int]) -> list[int]:
        """`history` is the last prompt and its answer."""
        asked = self._asked[turn]
        # An answer that was not cut short has closed itself.
        closed = history[-1:] == asked[:1] and asked[0] in self._tokenizer.all_special_ids
        return history + asked[closed:]

    def _opening(self, text: str) -> list[int]:
        if not self._tokenizer.chat_template:
            return list(self._tokenizer.encode(text))
        return list(self._chat([("user", text)])["input_ids"])

    def _follow_up(self, question: str) -> list[int]:
        text = f"\n{question}\n"
        if self._tokenizer.chat_template:
            messages = [("user", "Hello"), ("assistant", _ANSWER), ("user", question)]
            text = self._chat(messages, tokenize=False).rpartition(_ANSWER)[2]
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def _chat(self, messages: list[tuple[str, str]], **options: bool) -> Any:
        chat = [{"role": role, "content": content} for role, content in messages]
        return self._tokenizer.apply_chat_template(chat, add_generation_prompt=True, **options)
