"""A turn's content, sorted into text, reasoning, calls and results, whichever API's parts it is made of."""

import json
from dataclasses import dataclass, field
from typing import Any

from draftmill.prompts.formats.fields import fields_of, first_of, is_text_part, list_of, text_of
from draftmill.prompts.rows import UnusableRowError, column_name

# A part's `type`, or else its key, with no underscores: APIs differ in those.
_KINDS = {
    "call": ("tooluse", "toolcall", "functioncall"),
    "result": ("toolresult", "toolresponse", "toolcallresponse", "functionresponse", "functioncalloutput"),
    "reasoning": ("thinking", "reasoning", "reasoningcontent", "redactedthinking"),
    "tools": ("tools",),
    "nothing": ("cachepoint", "thoughtsignature"),
}
_KIND_OF = {name: kind for kind, names in _KINDS.items() for name in names}
_CALL_ID_KEYS = ("call_id", "tool_call_id", "tool_use_id", "toolcallid", "tooluseid")


@dataclass(frozen=True)
class Result:
    text: str
    call_id: Any = None
    name: Any = None


@dataclass
class Parts:
    text: str = ""
    reasoning: list[str] = field(default_factory=list)
    calls: list[Any] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    tools: list[Any] = field(default_factory=list)


def is_item(fields: dict[str, Any]) -> bool:
    """Tells whether it is a call, a result or reasoning that stands among the turns, as in the Responses API."""
    return _squashed(fields.get("type")) in _KIND_OF


def call_id_of(fields: dict[str, Any]) -> Any:
    # A Responses item has an `id` too, which its result doesn't name.
    return first_of(fields, *_CALL_ID_KEYS, "id")


def split_parts(content: Any) -> Parts:
    if not isinstance(content, list | dict):
        return Parts(text_of(content))
    parts = Parts()
    texts = []
    for part in list_of(content, "the content"):
        kind, fields = _kind(fields_of(part, "a content part")) if isinstance(part, dict) else (None, {})
        if kind == "call":
            parts.calls += list_of(fields["value"], "a tool call") if "value" in fields else [fields]
        elif kind == "result":
            said = first_of(fields, "content", "output", "response", "result", "value", "text")
            parts.results.append(Result(result_text(said), call_id_of(fields), first_of(fields, "name", "toolname")))
        elif kind == "reasoning":
            keys = ("thinking", "reasoning", "reasoningtext", "text", "value", "content", "summary")
            parts.reasoning.append(text_of(next(filter(None, map(fields.get, keys)), None)))
        elif kind == "tools":
            parts.tools += list_of(first_of(fields, "value", "tools"), "tools")
        elif kind is None:
            texts.append(part)
    parts.text = text_of(texts)
    return parts


def _kind(fields: dict[str, Any]) -> tuple[str | None, dict[str, Any]]:
    """Gives what the part is, or None for text and media, and the fields that say it."""
    if fields.get("thought") is True:
        return "reasoning", fields
    named = _KIND_OF.get(_squashed(fields.get("type")))
    if "type" in fields and not named:
        return None, fields
    for key, item in fields.items():
        kind = _KIND_OF.get(_squashed(key))
        if kind not in (None, "nothing") and isinstance(item, dict):
            return kind, fields_of(item, "a content part")
    is_only_a_mark = fields and all(_KIND_OF.get(_squashed(key)) == "nothing" for key in fields)
    return "nothing" if is_only_a_mark else named, fields


def _squashed(name: Any) -> str:
    return column_name(name).replace("_", "")


def result_text(content: Any) -> str:
    """A tool's result is text, parts of text, or data, which is written as JSON."""
    parts = content if isinstance(content, list) else [content]
    if content is None or isinstance(content, str) or (parts and all(map(is_text_part, parts))):
        return text_of(content)
    for kind in (str(part.get("type")) for part in parts if isinstance(part, dict)):
        if kind.removeprefix("input_").removesuffix("_url") in ("image", "audio", "video"):
            raise UnusableRowError(f"a tool's result has a part that is not text: {kind}")
    return json.dumps(content, ensure_ascii=False, default=str)
