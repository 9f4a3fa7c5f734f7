"""Whether an answer's tool calls could be carried out."""

import json
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from draftmill.integrity.findings import Finding
from draftmill.integrity.samples import Sample
from draftmill.prompts.rows import UnusableRowError, parse_json
from draftmill.prompts.templating import ChatTemplate
from draftmill.target import Target

# Llama 3 calls a tool by answering with nothing but this.
_BARE_CALL = re.compile(
    r'\s*(?:<\|python_tag\|>)?\s*(\{\s*"(?:name|type)"\s*:.*"(?:parameters|arguments)"\s*:.*)', re.DOTALL
)
_BETWEEN_CALLS = re.compile(r"^[\s;,]*(<\|python_tag\|>\s*)?")


def bare_call(text: str, sample: Sample, target: Target) -> str | None:
    found = target.profile.call_syntax == "bare-json" and sample.prompt.tools and _BARE_CALL.fullmatch(text)
    return found[1] if found else None


def check_tool_calls(tokens: list[int], sample: Sample, target: Target, template: ChatTemplate) -> Iterator[Finding]:
    """`tokens` are the answer without its reasoning and its stop token."""
    profile, finished = target.profile, sample.finish_reason == "stop"
    if profile.call is None:
        if finished and (call := bare_call(template.decode(tokens), sample, target)):
            yield from _check_objects(call, sample)
        return

    # One letter for each marker, so that their order can be matched as text.
    names = {"(": profile.call[0], ")": profile.call[1], ":": profile.call_arguments}
    names |= dict(zip("[]", profile.call_section or (), strict=False))
    letters = {profile.token_ids[token]: letter for letter, token in names.items() if token}
    marks = [(position, letters[token]) for position, token in enumerate(tokens) if token in letters]
    order, one = "".join(letter for _, letter in marks), "(:)" if profile.call_arguments else "()"
    whole = rf"(\[({re.escape(one)})+\])*" if profile.call_section else f"({re.escape(one)})*"
    # An answer that was cut off is balanced if some ending would make it so.
    endings = [one[cut:] + end for cut in range(len(one) + 1) for end in ("", "]")]
    if not any(re.fullmatch(whole, order + ending) for ending in ([""] if finished else endings)):
        yield Finding("unbalanced_tool_call", "The markers of a tool call don't pair up.")
        return

    for call_marks in re.finditer(re.escape(one), order):
        edges = [position for position, _ in marks[call_marks.start() : call_marks.end()]]
        texts = [template.decode(tokens[start + 1 : end]) for start, end in pairwise(edges)]
        if profile.call_syntax == "id-then-json":
            yield from _check_call(re.sub(r"^functions\.|:\d+$", "", texts[0].strip()), _parsed(texts[1]), sample)
        elif profile.call_syntax == "json":
            yield from _check_objects(texts[0], sample)


def _parsed(text: Any) -> Any:
    try:
        return parse_json(text) if isinstance(text, str) else text
    except UnusableRowError:
        return None


def _check_objects(text: str, sample: Sample) -> Iterator[Finding]:
    for call in _objects_in(text) or [None]:
        if isinstance(call, dict):
            arguments = _parsed(call.get("arguments", call.get("parameters", {})))
            yield from _check_call(call.get("name"), arguments, sample)
        else:
            yield from _check_call(None, None, sample)


def _objects_in(text: str) -> list[Any]:
    """Parallel calls come as a list, or one after another, with semicolons, commas or line breaks between."""
    found: list[Any] = []
    rest = text.strip()
    while rest:
        try:
            _, end = json.JSONDecoder().raw_decode(rest)
        except (ValueError, RecursionError):
            return []
        value = _parsed(rest[:end])
        found += value if isinstance(value, list) else [value]
        rest = _BETWEEN_CALLS.sub("", rest[end:])
    return found


def _check_call(name: Any, arguments: Any, sample: Sample) -> Iterator[Finding]:
    declared = [tool["function"]["name"] for tool in sample.prompt.tools]
    if not isinstance(arguments, dict):
        yield Finding("bad_tool_arguments", "A tool call's arguments are not a JSON object.")
    # Some datasets describe their tools in the system text.
    elif name not in declared and not (name and any(str(name) in text for text in sample.prompt.texts("system"))):
        yield Finding("undeclared_tool", f"The answer calls {ascii(name)[:80]}, which the prompt does not declare.")
