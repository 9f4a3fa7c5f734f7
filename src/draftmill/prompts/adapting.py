"""Other ways to put in what a chat template has no place for."""

import json
from collections.abc import Callable, Collection, Iterator

from draftmill.prompts.prompt import Message, Prompt

TOOLS_INTRODUCTION = 'You can call these functions. To call one, answer with only {"name": ..., "arguments": {...}}.'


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
    "tools_in_system": _tools_in_system,
    "system_in_user": _system_in_user,
}
NOTICES = {
    "calls_as_text": "tool calls and their results, so they are written out as assistant and user turns",
    "tools_in_system": "tools, so they are listed in the system text",
    "system_in_user": "the system text, so it opens the first user turn",
}
"""What the template has no place for. The other adaptations change only how it is handed over."""


def adapted(prompt: Prompt, names: Collection[str]) -> tuple[Prompt, list[str]]:
    """The prompt as the template gets it, and those of `names` that changed it."""
    applied = []
    for name, adapt in _ADAPTATIONS.items():
        if name in names and ((changed := adapt(prompt)).messages, changed.tools) != (prompt.messages, prompt.tools):
            prompt = changed
            applied.append(name)
    return prompt, applied


def lost_parts(prompt: Prompt, text: str, reduced: Callable[[str], str] = str) -> Iterator[str]:
    """Which of `system`, `tools`, `user`, `assistant` and `tool` have something that the rendered text lacks."""
    text = reduced(text)
    if not all(reduced(tool["function"]["name"]) in text for tool in prompt.tools):
        yield "tools"
    for message in prompt.messages:
        content = reduced(message["content"].strip())
        # Llama's template prints a call alone, and a result as a JSON string.
        if "tool_calls" in message or content in text or json.dumps(content, ensure_ascii=False)[1:-1] in text:
            continue
        yield message["role"]
