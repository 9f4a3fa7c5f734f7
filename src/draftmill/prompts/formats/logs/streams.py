"""Joining a streamed response, logged as its chunks or as raw server-sent events, into the whole one."""

import re
from collections.abc import Callable
from typing import Any

from draftmill.prompts.formats.fields import fields_of, first_of, list_of
from draftmill.prompts.formats.logs.outcomes import FINISH_KEYS, check_succeeded
from draftmill.prompts.rows import FilteredError, UnusableRowError, parse_json

Chunk = dict[str, Any]

_EVENTS = re.compile(r"\s*(:.*\s+)*((event|id|retry): ?.*\s+)*data: ?(\{|\[DONE\])")
_JSON_LINES = re.compile(r'\s*\{.*"(choices|done)".*\}[ \t]*[\r\n]+\s*\{')
_BEDROCK_EVENTS = {"messagestart", "contentblockstart", "contentblockdelta", "messagestop"}
_GROWING = {"content", "reasoning_content", "reasoning", "refusal", "thinking", "text", "arguments", "partial_json"}
_GROWING |= {"input", "token_ids", "parts"}
"""A chunk adds to the values of these keys, and replaces those of any other."""


def joined_stream(response: Any) -> dict[str, Any] | None:
    """Gives the response that the stream adds up to, or None if it is no stream."""
    if isinstance(response, dict) and not _has_deltas(response):
        return None
    try:
        chunks = _chunks_in(response)
    except UnusableRowError:
        raise FilteredError("the stream is broken: one of its events is not JSON") from None
    join = next(filter(None, map(_joiner_of, chunks)), None)
    if join or (chunks and isinstance(response, str)):
        for chunk in chunks:
            check_succeeded(chunk)
    whole = join(chunks) if join else None
    if whole is None and (join or (isinstance(response, str) and _EVENTS.match(response))):
        raise FilteredError("the stream broke off before its end")
    return whole


def _chunks_in(response: Any) -> list[Chunk]:
    if isinstance(response, list) and response and all(isinstance(event, str) for event in response):
        # These may be whole events, lines, or pieces as they came off the wire.
        response = "".join(f"\n{each}" if each.startswith(("data:", "event:")) else each for each in response)
    if isinstance(response, str):
        lines = re.split(r"[\r\n]+", response)
        if _EVENTS.match(response):
            lines = [line.removeprefix("data:").strip() for line in lines if line.lstrip().startswith("data:")]
        elif not _JSON_LINES.match(response):
            return []
        response = [parse_json(line) for line in lines if line.strip() not in ("", "[DONE]")]
    if isinstance(response, dict):
        response = [response]
    if not isinstance(response, list):
        return []
    return [fields_of(chunk, "a chunk") for chunk in response if isinstance(chunk, dict)]


def _has_deltas(response: dict[str, Any]) -> bool:
    choices = response.get("choices")
    return isinstance(choices, list) and any(
        isinstance(choice, dict) and choice.get("delta") is not None and not choice.get("message") for choice in choices
    )


def _joiner_of(chunk: Chunk) -> Callable[[list[Chunk]], dict[str, Any] | None] | None:
    kind = str(chunk.get("type"))
    if "choices" in chunk or "candidates" in chunk:
        return _of_choices
    if kind.startswith("response."):
        return _of_responses_api
    if kind in ("message_start", "content_block_start", "content_block_delta") or _BEDROCK_EVENTS & chunk.keys():
        return _of_blocks
    return _of_ollama if "done" in chunk and "message" in chunk else None


def _add(whole: dict[str, Any], part: Any) -> None:
    for key, value in fields_of(part, "a chunk's part").items():
        held = whole.get(key)
        if key in ("tool_calls", "choices", "candidates"):
            for each in list_of(value, key):
                _add(_entry(whole.setdefault(key, []), fields_of(each, key)), each)
        elif isinstance(value, dict):
            whole[key] = held if isinstance(held, dict) else {}
            _add(whole[key], value if key not in ("arguments", "input") else {})
            whole[key] |= value if key in ("arguments", "input") else {}
        elif key in _GROWING and isinstance(value, str | list) and type(held) is type(value):
            whole[key] += value
        else:
            whole[key] = list(value) if isinstance(value, list) else value


def _entry(entries: list[dict[str, Any]], part: dict[str, Any]) -> dict[str, Any]:
    """Finds the choice or the call that a part continues. With no index, a call that has a name is a new one."""
    is_new = "index" not in part and isinstance(part.get("function"), dict) and part["function"].get("name")
    index = part.get("index", entries[-1].get("index", 0) if entries else 0)
    entry = None if is_new else next((each for each in reversed(entries) if each.get("index", 0) == index), None)
    if entry is None:
        entry = {}
        entries.append(entry)
    return entry


def _of_choices(chunks: list[Chunk]) -> dict[str, Any] | None:
    if sum(map(_is_whole_response, chunks)) > 1:
        raise UnusableRowError("the response is a list of whole responses; name one with columns.answer")
    whole: dict[str, Any] = {}
    for chunk in chunks:
        _add(whole, chunk)
    choices = first_of(whole, "choices", "candidates") or []
    for choice in choices:
        if "delta" in choice:
            choice["message"] = choice.pop("delta")
        if isinstance(choice.get("content"), dict):
            choice["content"]["parts"] = _with_texts_joined(list_of(choice["content"].get("parts"), "parts"))
    return whole if choices and all(first_of(choice, *FINISH_KEYS) for choice in choices) else None


def _is_whole_response(chunk: Chunk) -> bool:
    listed = list_of(first_of(chunk, "choices", "candidates"), "choices")
    choices = [fields_of(choice, "a choice") for choice in listed]
    return any(first_of(each, "message", "content") and first_of(each, *FINISH_KEYS) for each in choices)


def _with_texts_joined(parts: list[Any]) -> list[Any]:
    """Gemini streams a text as many parts, and parts would otherwise count as paragraphs."""
    joined: list[dict[str, Any]] = []
    for part in (fields_of(each, "a part") for each in parts):
        if joined and "text" in part and "text" in joined[-1] and part.get("thought") == joined[-1].get("thought"):
            _add(joined[-1], part)
        elif part:
            joined.append(part)
    return joined


def _of_responses_api(chunks: list[Chunk]) -> dict[str, Any] | None:
    last_kinds = ("response.completed", "response.incomplete", "response.failed")
    ends = [chunk for chunk in chunks if chunk.get("type") in last_kinds]
    return fields_of(ends[-1].get("response"), "the stream's last event") if ends else None


def _of_blocks(chunks: list[Chunk]) -> dict[str, Any] | None:
    """Joins Anthropic's events, or those of Bedrock's Converse, which wraps each in its own name."""
    blocks: dict[str, dict[str, Any]] = {}
    ending: dict[str, Any] = {}
    for chunk in chunks:
        event = fields_of(first_of(chunk, *_BEDROCK_EVENTS) or chunk, "an event")
        index = first_of(event, "index", "contentblockindex")
        if index is None:
            ending |= event | fields_of(event.get("delta", {}), "an event")
            continue
        block = blocks.setdefault(str(index), {})
        _add(block, first_of(event, "content_block", "start") or {})
        delta = fields_of(event.get("delta", {}), "an event")
        _add(block, {key: value for key, value in delta.items() if key != "type"})
        if "partial_json" in block:
            block["input"] = block["partial_json"]
    reason = first_of(ending, "stop_reason", "stopreason")
    content = [block for block in blocks.values() if block]
    return {"role": "assistant", "content": content, "stop_reason": reason} if reason else None


def _of_ollama(chunks: list[Chunk]) -> dict[str, Any] | None:
    whole: dict[str, Any] = {}
    for chunk in chunks:
        _add(whole, chunk)
    return whole if whole.get("done") is True else None
