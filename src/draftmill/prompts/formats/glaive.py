"""Glaive's function-calling set as it is published: two strings, with the turns and tools inside them."""

import json
import re
from collections.abc import Iterator
from typing import Any

from draftmill.prompts.rows import UnusableRowError, json_fault, within_nesting

_TURN = re.compile(r"(?:\A\s*|\n\n)(USER|ASSISTANT|FUNCTION RESPONSE): ?")
_ROLES = {"USER": "user", "ASSISTANT": "assistant", "FUNCTION RESPONSE": "tool"}
_END_OF_TURN = "<|endoftext|>"
_CALL = "<functioncall>"
# JSON inside single quotes. Swapping the quotes would break every apostrophe.
_QUOTED_CALL = re.compile(r"""\{\s*"name":\s*"([^"]*)",\s*"arguments":\s*'(.*)'\s*\}""", re.DOTALL)
_FIRST_TOOL = re.compile(r"(?:^| - ?)(?=\{\s*\")", re.MULTILINE)


def is_glaive(chat: Any) -> bool:
    return isinstance(chat, str) and bool(_TURN.match(chat))


def system_and_tools(system: str) -> tuple[str, list[Any]]:
    """Gives the tools follow the text as JSON objects, one after another."""
    text = system.replace("\r\n", "\n").strip().removeprefix("SYSTEM:")
    start = _FIRST_TOOL.search(text)
    if not start:
        return text.strip(), []
    tools = []
    rest = text[start.end() :]
    decoder = json.JSONDecoder(strict=False)
    while rest.startswith("{"):
        try:
            tool, end = decoder.raw_decode(rest)
        except (ValueError, RecursionError) as error:
            raise UnusableRowError(f"a function in `system` is {json_fault(error)}") from None
        tools.append(within_nesting(tool))
        rest = rest[end:].lstrip(", \t\n")
    words = text[: start.start()].strip().removesuffix("-").rstrip()
    return "\n\n".join(part for part in (words, rest) if part), tools


def turns(chat: str) -> Iterator[dict[str, Any]]:
    before, *pieces = _TURN.split(chat.replace("\r\n", "\n"))
    if before.strip():
        raise UnusableRowError("`chat` does not start with USER:")
    for speaker, words in zip(pieces[::2], pieces[1::2], strict=True):
        text = words.strip().removesuffix(_END_OF_TURN).rstrip()
        if speaker != "ASSISTANT" or _CALL not in text:
            yield {"role": _ROLES[speaker], "content": text}
            continue
        text, _, call = text.partition(_CALL)
        quoted = _QUOTED_CALL.fullmatch(call.strip())
        parsed = {"name": quoted[1], "arguments": quoted[2].replace("\\'", "'")} if quoted else call
        yield {"role": "assistant", "content": text.strip(), "tool_calls": [parsed]}
