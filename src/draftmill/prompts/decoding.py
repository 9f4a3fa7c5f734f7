"""Finding the user's turns in a prompt that came as token ids, so that it splits and overlaps as its text would."""

from collections.abc import Sequence
from os.path import commonprefix

from draftmill.prompts.prompt import Prompt
from draftmill.prompts.rows import UnusableRowError
from draftmill.prompts.templating import ChatTemplate

DECODED = "decoded"
"""The key that marks such a turn. Its prompt's system text, tools and earlier answers are not known apart."""

_FIRST = "PROBEQUESTION"
_ANSWER = "PROBEANSWER"
_SECOND = "PROBEFOLLOWUP"


class PromptDecoder:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._head, _, self._tail = self._written(_FIRST).partition(_FIRST)
        try:
            text = self._written(_FIRST, _ANSWER, _SECOND)
        except UnusableRowError:
            text = self._head + _FIRST
        # What stands before both a first user turn and a later one, and the first control token after one.
        opening = commonprefix([self._head[::-1], text.partition(_SECOND)[0][::-1]])[::-1]  # noqa: RUF071 (these are no paths)
        marks = (mark for mark in template.control_tokens.values() if mark in self._tail)
        first = min(marks, key=self._tail.index, default="")
        closing = self._tail[: self._tail.index(first) + len(first)] if first else self._tail
        self._marks = (opening, closing) if opening and closing else None

    def decode(self, prompt_ids: Sequence[int]) -> tuple[Prompt, bool]:
        """Gives the user's turns, or else the whole text as one; and whether they are the whole prompt."""
        text = self._template.decode(prompt_ids)
        turns = self._user_turns(text)
        is_whole = len(turns) == 1 and text == self._head + turns[0] + self._tail
        return Prompt([{"role": "user", "content": turn} for turn in turns or [text]]), is_whole

    def _user_turns(self, text: str) -> list[str]:
        if not self._marks:
            return []
        opening, closing = self._marks
        return [turn for piece in text.split(opening)[1:] if (turn := piece.partition(closing)[0]).strip()]

    def _written(self, *texts: str) -> str:
        """Gives the text as it reads once it has been through the tokenizer, which may respace it."""
        turns = [{"role": "assistant" if number % 2 else "user", "content": text} for number, text in enumerate(texts)]
        return self._template.decode(self._template.encode(self._template.render(Prompt(turns)).text))
