"""A list of turns, in any of the usual spellings, as OpenAI messages with nothing that a template would misprint."""

import json
import re
from collections.abc import Iterable
from typing import Any

from draftmill.prompts.formats.fields import fields_of, first_of, list_of, text_of
from draftmill.prompts.formats.tools import name_and_arguments
from draftmill.prompts.prompt import Message
from draftmill.prompts.rows import UnusableRowError, column_name

ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text", "system_prompt", "message", "parts", "output")
_SPELLINGS = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bing", "bard", "ai", "model", "bot"),
    "call": ("function_call", "tool_call"),
    "tool": ("tool", "function", "observation", "function_response", "tool_response", "tool_result", "ipython"),
}
_ROLES = {spelling: role for role, spellings in _SPELLINGS.items() for spelling in spellings}
_REASONING = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)


def to_messages(turns: Iterable[Any]) -> tuple[list[Message], str | None]:
    """The messages up to the first faulty turn, and what is wrong with that one."""
    transcript = _Transcript()
    try:
        for turn in turns:
            transcript.add(fields_of(turn, "a message"))
    except UnusableRowError as error:
        return transcript.messages, str(error)
    return transcript.messages, None


class _Transcript:
    def __init__(self) -> None:
        self.messages: list[Message] = []
        self._asked = False
        self._calls = 0
        self._unanswered: list[tuple[Any, str, str]] = []  # Each call's recorded id, its name, and our id.

    def add(self, turn: dict[str, Any]) -> None:
        spelling, content = first_of(turn, *ROLE_KEYS), first_of(turn, *_CONTENT_KEYS)
        if spelling is None:
            raise UnusableRowError("a message has no role")
        match _ROLES.get(column_name(spelling)):
            case "system":
                if (text := text_of(content)).strip():
                    self.messages.append({"role": "system", "content": text})
            case "user":
                results, rest = _take_parts(content, "tool_result")
                for result in results:
                    self._result(result.get("content"), result.get("tool_use_id"))
                if rest or not results:
                    self._question(text_of(rest))
            case "assistant":
                self._answer(turn, content)
            case "call":
                self._answer({"tool_calls": content}, None)
            case "tool":
                self._result(content, turn.get("tool_call_id"), turn.get("name"))
            case _:
                raise UnusableRowError(f"a message has the unknown role {str(spelling)[:40]!r}")

    def _question(self, text: str) -> None:
        if not text.strip():
            raise UnusableRowError("the prompt is empty")
        self.messages.append({"role": "user", "content": text})
        self._asked = True
        self._unanswered.clear()

    def _answer(self, turn: dict[str, Any], content: Any) -> None:
        if not self._asked:  # It answers something that the row doesn't hold, and many templates refuse it.
            return
        # First, so that the turn before counts as answered even if this one proves faulty.
        if self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant", "content": ""})
            self._unanswered.clear()
        message = self.messages[-1]
        uses, content = _take_parts(content, "tool_use")
        thoughts, content = _take_parts(content, "thinking", "reasoning")
        text = text_of(content)
        reasoning = text_of(first_of(turn, "reasoning_content", "reasoning"))
        reasoning += "".join(text_of(first_of(thought, "thinking", "text")) for thought in thoughts)
        if inline := _REASONING.match(text):
            reasoning, text = reasoning or inline[1].strip(), text[inline.end() :]
        message["content"] = "\n\n".join(part for part in (message["content"], text) if part)
        if reasoning:
            message["reasoning_content"] = reasoning
        for call in [*list_of(first_of(turn, "tool_calls", "function_call"), "tool_calls"), *uses]:
            name, arguments = name_and_arguments(call)
            # Kimi's template prints only the id, so the name must be in it.
            call_id = f"functions.{name}:{self._calls}"
            self._calls += 1
            self._unanswered.append((fields_of(call, "a tool call").get("id"), name, call_id))
            function = {"name": name, "arguments": arguments}
            message.setdefault("tool_calls", []).append({"id": call_id, "type": "function", "function": function})

    def _result(self, content: Any, recorded_id: Any, name: Any = None) -> None:
        try:
            text = text_of(content)
        except UnusableRowError:  # A result that was kept as an object.
            if any(isinstance(part, dict) and "image" in str(part.get("type")) for part in _as_parts(content)):
                raise
            text = json.dumps(content, ensure_ascii=False, default=str)
        if self._unanswered:
            call = max(self._unanswered, key=lambda c: (recorded_id is not None and c[0] == recorded_id, c[1] == name))
            self._unanswered.remove(call)
            # No `name`: Kimi's template would print it in place of the role.
            self.messages.append({"role": "tool", "content": text, "tool_call_id": call[2]})
        elif self._asked:  # An agent that acts in plain text gets its observations as user turns.
            self._question(text)


def _as_parts(content: Any) -> list[Any]:
    return content if isinstance(content, list) else []


def _take_parts(content: Any, *kinds: str) -> tuple[list[dict[str, Any]], Any]:
    """The typed parts of these kinds, and the rest of the content."""
    taken, rest = [], []
    for part in _as_parts(content):
        if isinstance(part, dict) and (fields := fields_of(part, "a content part")).get("type") in kinds:
            taken.append(fields)
        else:
            rest.append(part)
    return taken, rest if taken else content
