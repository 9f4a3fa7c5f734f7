"""A list of turns, in any of the usual spellings, as OpenAI messages with nothing that a template would misprint."""

import re
from collections.abc import Iterable
from typing import Any

from draftmill.prompts.formats import tagged
from draftmill.prompts.formats.fields import fields_of, first_of, joined_once, list_of, media_in, text_of
from draftmill.prompts.formats.parts import Parts, Result, call_id_of, is_item, result_text, split_parts
from draftmill.prompts.formats.tools import name_and_arguments
from draftmill.prompts.prompt import Message
from draftmill.prompts.rows import UnusableRowError, column_name

ROLE_KEYS = ("role", "from", "speaker", "author")
_CONTENT_KEYS = ("content", "value", "text", "system_prompt", "message", "parts", "output", "refusal")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_CALL_KEYS = ("tool_calls", "toolcalls", "function_calls", "function_call")
_SPELLINGS = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bing", "bard", "ai", "model", "bot", "chatbot"),
    "call": ("function_call", "tool_call", "tool_calls"),
    "tool": ("tool", "function", "observation", "function_response", "tool_response", "tool_result", "ipython"),
}
# gpt-oss writes an answer in channels, which its data gives as roles, or under `channel`.
_CHANNELS = {"analysis": "reasoning", "reasoning": "reasoning", "commentary": "assistant", "final": "assistant"}
_ROLES = {
    **{spelling: role for role, spellings in _SPELLINGS.items() for spelling in spellings},
    **{prefix + channel: role for channel, role in _CHANNELS.items() for prefix in ("", "assistant_")},
    "environment": "tool",
}
_FUNCTIONS = "functions."
_REASONING = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)


def to_messages(turns: Iterable[Any]) -> tuple[list[Message], str | None]:
    """Gives the messages up to the first faulty turn, and what is wrong with that one."""
    transcript = Transcript(turns)
    return transcript.messages, transcript.fault


def is_conversation(value: Any) -> bool:
    """One turn is enough: then the others' faults have their own reasons."""
    turns = value if isinstance(value, list) and all(isinstance(turn, dict) for turn in value) else []
    named = ({column_name(key): item for key, item in turn.items() if item is not None} for turn in turns)
    return any(_spelling(turn) is not None or is_item(turn) for turn in named)


def _spelling(turn: dict[str, Any]) -> Any:
    spelling = first_of(turn, *ROLE_KEYS)
    if spelling is None and column_name(turn.get("type")) in _ROLES and not is_item(turn):
        return turn["type"]  # As LangChain writes it.
    if spelling is None and "parts" in turn:
        return "user"  # Gemini's default.
    return spelling.get("role") if isinstance(spelling, dict) else spelling


def _declares_a_tool(content: Any) -> bool:
    """Langfuse lists a request's tools among its messages, as turns of the role `tool`."""
    if not isinstance(content, dict) or content.get("type", "function") != "function":
        return False
    function = content.get("function", content)
    return isinstance(function, dict) and "name" in function and ("function" in content or "input_schema" in function)


class Transcript:
    def __init__(self, turns: Iterable[Any], earlier_calls: int = 0) -> None:
        self.messages: list[Message] = []
        self.fault: str | None = None
        """What is wrong with the first faulty turn. `messages` end before it."""
        self.tools: list[Any] = []
        """These are the tools that the turns declare."""
        self.unasked = 0
        """How many answers and results came before any question. Many templates refuse those."""
        self._asked = False
        self._calls = earlier_calls
        self._unanswered: list[tuple[Any, str, str]] = []  # Each call's recorded id, its name, and our id.
        self.extend(turns)

    def extend(self, turns: Iterable[Any]) -> None:
        try:
            for turn in () if self.fault else turns:
                self._add(fields_of(turn, "a message"))
        except UnusableRowError as error:
            self.fault = str(error)

    def _add(self, turn: dict[str, Any]) -> None:
        role, content = self._role_and_content(turn)
        if role in ("assistant", "reasoning", "call") and not self._start_answer():
            return
        if media := media_in(turn):
            raise UnusableRowError(f"a message has {media}, and only text is read")
        if role == "call":
            self._answer(Parts(calls=list_of(content, "a tool call")), turn)
        elif role == "tool" and _declares_a_tool(content):
            self.tools.append(content)
        elif role == "tool":
            self._results(content, turn)
        else:
            parts = split_parts(content)
            self.tools += [*parts.tools, *list_of(first_of(turn, "tools", "functions"), "tools")]
            if role == "reasoning":
                parts.reasoning = [*parts.reasoning, parts.text]
                parts.text = ""
            if role in ("assistant", "reasoning"):
                self._answer(parts, turn)
            elif parts.calls or parts.reasoning or (parts.results and role == "system"):
                raise UnusableRowError(f"a {role} turn holds an assistant's or a tool's part")
            elif role == "user":
                self._user_turn(parts)
            elif parts.text.strip():
                self.messages.append({"role": "system", "content": parts.text})

    def _role_and_content(self, turn: dict[str, Any]) -> tuple[str, Any]:
        spelling = _spelling(turn)
        content = first_of(turn, *_CONTENT_KEYS)
        if spelling is None and is_item(turn):
            return "tool" if split_parts(turn).results else "assistant", [turn]
        if spelling is None:
            kind = f": it is a {str(turn['type'])[:40]}" if "type" in turn else ""
            raise UnusableRowError(f"a message has no role{kind}")
        role = "tool" if str(spelling).startswith(_FUNCTIONS) else _ROLES.get(column_name(spelling))
        if role is None:
            raise UnusableRowError(f"a message has the unknown role {str(spelling)[:40]!r}")
        recipient = str(first_of(turn, "recipient", "to"))
        if role in ("assistant", "reasoning") and recipient.startswith(_FUNCTIONS):
            arguments = content if isinstance(content, dict) else text_of(content)
            return "call", {"name": recipient.removeprefix(_FUNCTIONS), "arguments": arguments}
        if role == "call" and content is None and "name" in turn:
            return role, turn
        return "reasoning" if role == "assistant" and turn.get("channel") == "analysis" else role, content

    def _user_turn(self, parts: Parts) -> None:
        text, results = tagged.take_results(parts.text) if self._unanswered else (parts.text, [])
        results = parts.results + results
        for result in results:
            self._result(result)
        if text.strip() or not results:
            self._question(text)

    def _question(self, text: str) -> None:
        if not text.strip():
            raise UnusableRowError("the prompt is empty")
        self.messages.append({"role": "user", "content": text})
        self._asked = True
        self._unanswered.clear()

    def _start_answer(self) -> bool:
        """Comes before the answer is read, so that the turn before counts as answered even if this one is faulty."""
        if not self._asked:
            self.unasked += 1
        elif self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant", "content": ""})
            self._unanswered.clear()
        return self._asked

    def _answer(self, parts: Parts, turn: dict[str, Any]) -> None:
        message = self.messages[-1]
        text = parts.text
        named = (text_of(turn[key]) for key in _REASONING_KEYS if key in turn and not isinstance(turn[key], bool))
        inline = []
        end = 0
        while block := _REASONING.match(text, end):
            inline.append(block[1].strip())
            end = block.end()
        text = text[end:]
        thoughts = [
            *(() if is_item(turn) else named),
            *("\n\n".join(filter(None, x)) for x in (parts.reasoning, inline)),
        ]
        if reasoning := "\n\n".join(filter(None, [message.get("reasoning_content"), joined_once(thoughts)])):
            message["reasoning_content"] = reasoning
        text, written = tagged.take_calls(text)
        message["content"] = "\n\n".join(part for part in (message["content"], text) if part)

        # Loggers often keep a call in two forms.
        listed = next(filter(None, (list_of(turn.get(key), key) for key in _CALL_KEYS)), [])
        earlier: list[tuple[str, dict[str, Any]]] = []
        for calls in (listed, parts.calls, written):
            read = [(call, name_and_arguments(call)) for call in calls]
            for call, function in read:
                if function not in earlier:
                    self._call(*function, call_id_of(fields_of(call, "a tool call")))
            earlier += [function for _, function in read]
        for result in parts.results:
            self._result(result)

    def _call(self, name: str, arguments: dict[str, Any], recorded_id: Any) -> None:
        # Kimi's template prints only the id, so the name must be in it.
        call_id = f"{_FUNCTIONS}{name}:{self._calls}"
        self._calls += 1
        self._unanswered.append((recorded_id, name, call_id))
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self.messages[-1].setdefault("tool_calls", []).append(call)

    def _results(self, content: Any, turn: dict[str, Any]) -> None:
        try:
            parts = split_parts(content)
        except UnusableRowError:  # It is data, or `result_text` says what is wrong.
            parts = Parts()
        if not parts.results:
            text = result_text(content)
            parts.text, parts.results = tagged.take_results(text) if self._unanswered else (text, [])
        if parts.results:
            self._user_turn(parts)
        else:
            name = str(turn.get("name") or _spelling(turn)).removeprefix(_FUNCTIONS)
            self._result(Result(parts.text, call_id_of(turn), name))

    def _result(self, result: Result) -> None:
        if self._unanswered:
            call = max(
                self._unanswered,
                key=lambda c: (result.call_id is not None and c[0] == result.call_id, c[1] == result.name),
            )
            self._unanswered.remove(call)
            # No `name`: Kimi's template would print it in place of the role.
            self.messages.append({"role": "tool", "content": result.text, "tool_call_id": call[2]})
        elif self._asked:  # An agent that acts in plain text gets its observations as user turns.
            self._question(result.text)
        else:
            self.unasked += 1
