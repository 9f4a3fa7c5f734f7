"""Other ways to put in what a chat template has no place for."""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import Any

from draftmill.prompts.formats.tools import parameters_of
from draftmill.prompts.prompt import Message, Prompt

TOOLS_INTRODUCTION = 'You can call these functions. To call one, answer with only {"name": ..., "arguments": {...}}.'
# Each count reads the whole text, and a call's arguments can be a table.
MOST_COUNTED = 64


def _arguments_as_text(prompt: Prompt) -> Prompt:
    def changed(call: Message) -> Message:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    return _with_calls(prompt, changed, lambda call_id: call_id)


def _short_call_ids(prompt: Prompt) -> Prompt:
    def short(call_id: str) -> str:
        return f"call{int(call_id.rpartition(':')[2]):05d}"  # Mistral's takes nine letters or digits.

    return _with_calls(prompt, lambda call: call | {"id": short(call["id"])}, short)


def _with_calls(prompt: Prompt, call: Callable[[Message], Message], result_id: Callable[[str], str]) -> Prompt:
    def changed(message: Message) -> Message:
        if "tool_calls" in message:
            return message | {"tool_calls": [call(each) for each in message["tool_calls"]]}
        return message | {"tool_call_id": result_id(message["tool_call_id"])} if "tool_call_id" in message else message

    return Prompt([changed(message) for message in prompt.messages], prompt.tools)


def _text_before_calls(prompt: Prompt) -> Prompt:
    messages: list[Message] = []
    for message in prompt.messages:
        if "tool_calls" in message and message["content"].strip():
            messages += [{"role": "assistant", "content": message["content"]}, message | {"content": ""}]
        else:
            messages.append(message)
    return Prompt(messages, prompt.tools)


def _calls_as_text(prompt: Prompt) -> Prompt:
    messages: list[Message] = []
    for before, message in zip([{}, *prompt.messages], prompt.messages, strict=False):
        if message["role"] == "tool":
            earlier = messages.pop()["content"] if before.get("role") == "tool" else ""
            message = {"role": "user", "content": _joined(earlier, f"Function result: {message['content']}")}
        elif "tool_calls" in message:
            calls = (json.dumps(call["function"], ensure_ascii=False) for call in message["tool_calls"])
            message = {"role": "assistant", "content": _joined(message["content"], *calls)}
        messages.append(message)
    return Prompt(messages, prompt.tools)


def _tools_in_system(prompt: Prompt) -> Prompt:
    if not prompt.tools:
        return prompt
    listed = "\n".join([TOOLS_INTRODUCTION, *(json.dumps(t["function"], ensure_ascii=False) for t in prompt.tools)])
    first, *rest = prompt.messages
    system, rest = (first["content"], rest) if first["role"] == "system" else ("", prompt.messages)
    return Prompt([{"role": "system", "content": _joined(system, listed)}, *rest])


def _system_in_user(prompt: Prompt) -> Prompt:
    messages = [message for message in prompt.messages if message["role"] != "system"]
    messages[0] = messages[0] | {"content": _joined(*prompt.texts("system"), messages[0]["content"])}
    return Prompt(messages, prompt.tools)


def _joined(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text)


# In the order in which they apply.
_ADAPTATIONS = {
    "arguments_as_text": _arguments_as_text,
    "short_call_ids": _short_call_ids,
    "calls_as_text": _calls_as_text,
    "text_before_calls": _text_before_calls,
    "tools_in_system": _tools_in_system,
    "system_in_user": _system_in_user,
}
NOTICES = {
    "calls_as_text": "tool calls and their results, so they are written out as assistant and user turns",
    "text_before_calls": "words beside a tool call, so they get a turn of their own before it",
    "tools_in_system": "tools, so they are listed in the system text",
    "system_in_user": "the system text, so it opens the first user turn",
}
"""What the template has no place for. The other adaptations change only how it is handed over."""


def adapted(prompt: Prompt, names: Collection[str]) -> tuple[Prompt, list[str]]:
    """Gives the prompt as the template gets it, and those of `names` that changed it."""
    applied = []
    for name, adapt in _ADAPTATIONS.items():
        if name in names and ((changed := adapt(prompt)).messages, changed.tools) != (prompt.messages, prompt.tools):
            prompt = changed
            applied.append(name)
    return prompt, applied


def lost_parts(prompt: Prompt, text: str, reduced: Callable[[str], str] = str) -> Iterator[str]:
    """Tells which of `system`, `tools`, `user`, `assistant`, `calls` and `tool` have something that the rendered
    text lacks.

    It counts, because a tool's name or a parameter's is usually also in the question, and calls repeat each other.
    """
    text = reduced(text)
    # Llama's template prints a call without the words beside it. `lost_call_text` tells.
    turns = [message for message in prompt.messages if "tool_calls" not in message]
    found = []
    for (role, content), times in Counter((m["role"], reduced(m["content"].strip())) for m in turns).items():
        if _count(content, text) < times:
            yield role
        else:
            found += [content] * times

    functions = [tool["function"] for tool in prompt.tools]
    calls = [call["function"] for message in prompt.messages for call in message.get("tool_calls", ())]
    declared = [word for each in functions for word in _words([each["name"], *parameters_of(each)])]
    called = [word for each in calls for word in _words([*_leaves(each["arguments"])] or [each["name"]])]
    if not declared and not called:
        return
    # A template may leave out a description, so one counts only where it is seen, and is too long to be so by chance.
    described = (reduced(str(each.get("description", ""))) for each in functions)
    found += [description for description in described if len(description) > 16 and description in text]
    for part, words in (("tools", declared), ("calls", called)):
        expected = "\0".join([*found, *words])
        if any(text.count(word) < expected.count(word) for word in set(words)):
            yield part
        else:
            found += words


def lost_call_text(prompt: Prompt, text: str) -> bool:
    """Tells whether the rendered text lacks words that an assistant turn has beside its calls."""
    return not all(_count(m["content"].strip(), text) for m in prompt.messages if "tool_calls" in m)


def _count(content: str, text: str) -> int:
    escaped = json.dumps(content, ensure_ascii=False)[1:-1]  # Llama's template prints a result as a JSON string.
    return text.count(content) + (text.count(escaped) if escaped != content else 0)


def _leaves(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _leaves(item)
    elif type(value) in (str, int):  # Templates spell the others in several ways.
        yield str(value)


def _words(texts: list[str]) -> list[str]:
    """Gives the longest run of ASCII letters and digits in each text, which no quoting changes."""
    runs = (re.findall("[0-9A-Za-z]+", str(text)) for text in texts[:MOST_COUNTED])
    return [max(found, key=len) for found in runs if found]
