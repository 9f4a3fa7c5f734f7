"""Recognising a row's shape: OpenAI messages, Alpaca, or one prompt column."""

import json
from typing import Any

from draftmill.prompts.jsonl import parse_json
from draftmill.prompts.prompt import Message, Prompt, UnusableRowError

PROMPT_COLUMNS = ("prompt", "question", "problem", "query", "text", "input")
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


def to_prompt(row: Any) -> Prompt:
    if isinstance(row, str):
        row = {"prompt": row}
    columns = _fields(row, "the row")
    if "messages" in columns:
        messages = _first_exchange(_list(columns["messages"], "messages"))
    elif "instruction" in columns:
        messages = _alpaca(columns)
    else:
        messages = [_message("user", _text(columns[_prompt_column(columns, list(row))]))]
    if "system" in columns and messages[0]["role"] != "system":
        messages.insert(0, _message("system", _text(columns["system"])))
    if not messages[-1]["content"].strip():
        raise UnusableRowError("the prompt is empty")

    tools = [_tool(tool) for tool in _list(columns.get("tools", []), "tools")]
    try:
        json.dumps([messages, tools], ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise UnusableRowError("the text is not valid Unicode; save the file as UTF-8") from None
    return Prompt(messages, tools)


def _fields(value: Any, what: str) -> dict[str, Any]:
    """Keys in lower case, and without the nulls and empty strings that tables fill absent fields with."""
    if not isinstance(value, dict):
        raise UnusableRowError(f"{what} is not a JSON object")
    fields: dict[str, Any] = {}
    for key, item in value.items():
        name = key.strip().lower()
        if item is not None and item != "" and fields.setdefault(name, item) != item:
            raise UnusableRowError(f"{what} has two different values for {name!r}")
    return fields


def _list(value: Any, column: str) -> list[Any]:
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = parse_json(value)
    if not isinstance(value, list):
        raise UnusableRowError(f"{column} is not a list")
    return value


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    if type(content) in (int, float):
        return str(content)
    if not isinstance(content, list):
        raise UnusableRowError("the content is neither text nor a list of parts")
    parts = [_fields(part, "a content part") for part in content]
    if any(part.get("type", "text") not in ("text", "input_text", "output_text") for part in parts):
        raise UnusableRowError("the content has a part that is not text")
    return "".join(_text(part.get("text", "")) for part in parts)


def _message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _first_exchange(turns: list[Any]) -> list[Message]:
    """The turns before the assistant's first answer. The target writes that answer itself."""
    messages: list[Message] = []
    for turn in turns:
        fields = _fields(turn, "a message")
        given = str(fields.get("role", "")).strip().lower()
        if given not in _ROLES:
            raise UnusableRowError(f"a message has the role {given[:40]!r}, not system, user or assistant")
        if given == "assistant" and any(message["role"] == "user" for message in messages):
            break
        if "tool_calls" in fields:
            raise UnusableRowError("a tool call comes before the first user turn")
        messages.append(_message(_ROLES[given], _text(fields.get("content", ""))))
    if not any(message["role"] == "user" for message in messages):
        raise UnusableRowError("the conversation has no user turn")
    return messages


def _alpaca(columns: dict[str, Any]) -> list[Message]:
    messages = []
    for exchange in _list(columns.get("history", []), "history"):
        if not isinstance(exchange, list) or len(exchange) != 2:
            raise UnusableRowError("history is not a list of [question, answer] pairs")
        messages += [_message("user", _text(exchange[0])), _message("assistant", _text(exchange[1]))]
    parts = [_text(columns[name]) for name in ("instruction", "input", "context") if name in columns]
    return [*messages, _message("user", "\n\n".join(part for part in parts if part.strip()))]


def _prompt_column(columns: dict[str, Any], all_keys: list[str]) -> str:
    names = [key.strip().lower() for key in all_keys]
    # Go by the keys and not by which are filled, or a row with an empty prompt would give its answer instead.
    if "instruction" in names or "messages" in names:
        raise UnusableRowError("the prompt is empty")
    candidates = [name for name in PROMPT_COLUMNS if name in names] or (names if len(names) == 1 else [])
    filled = [name for name in candidates if name in columns]
    if not candidates:
        raise UnusableRowError(
            f"no prompt among the keys {', '.join(names)[:200] or '(none)'}; "
            f"use messages, instruction or one of {', '.join(PROMPT_COLUMNS)}"
        )
    if not filled:
        raise UnusableRowError("the prompt is empty")
    if len(rivals := filled + [name for name in ("context",) if name in columns and name not in filled]) > 1:
        raise UnusableRowError(f"the prompt could be in {' or '.join(rivals)}; join them into one column")
    if isinstance(value := columns[filled[0]], list) and any(isinstance(v, dict) and "type" not in v for v in value):
        raise UnusableRowError(f"{filled[0]} holds a conversation; put it under messages, with role and content")
    return filled[0]


def _tool(value: Any) -> dict[str, Any]:
    """Templates expect OpenAI's wrapper, and some print a bare function wrongly without a word."""
    fields = _fields(value, "a tool")
    function = _fields(fields["function"], "a tool's function") if "function" in fields else fields
    if "name" not in function:
        raise UnusableRowError("a tool has no name")
    return {"type": "function", "function": {key: item for key, item in function.items() if key != "type"}}
