"""Whether a sample's tokens make a whole prompt and a well-formed answer, with tool calls that could be carried out."""

import json
import re
import unicodedata
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from draftmill.engines import TokenIds
from draftmill.integrity.samples import Finding, Sample, label_answer, marker_ids, starts_in_thought
from draftmill.prompts.adapting import lost_parts
from draftmill.prompts.rows import UnusableRowError, parse_json
from draftmill.prompts.templating import ChatTemplate
from draftmill.target import Target

# Llama 3 calls a tool by answering with nothing but this.
_BARE_CALL = re.compile(
    r'\s*(?:<\|python_tag\|>)?\s*(\{\s*"(?:name|type)"\s*:.*"(?:parameters|arguments)"\s*:.*)', re.DOTALL
)
_BETWEEN_CALLS = re.compile(r"^[\s;,]*(<\|python_tag\|>\s*)?")

LOOP_REPEATS = 4
LONGEST_LOOP = 2048
# An answer that ended by itself may have been asked to repeat, so it gets more rope.
LOOP_TOKENS = {"length": 48, "stop": 512}

_LOST = {
    "system": Finding("missing_system", "The prompt's tokens lack the system text."),
    "tools": Finding("missing_tools", "The prompt's tokens lack a declared tool."),
    "user": Finding("missing_user", "The prompt's tokens lack a user's turn."),
}
_LOST_HISTORY = Finding("missing_history", "The prompt's tokens lack a recorded answer or a tool's result.")


def bare_call(text: str, sample: Sample, target: Target) -> str | None:
    found = target.profile.call_syntax == "bare-json" and sample.prompt.tools and _BARE_CALL.fullmatch(text)
    return found[1] if found else None


def check_tool_calls(tokens: list[int], sample: Sample, target: Target, template: ChatTemplate) -> Iterator[Finding]:
    """`tokens` are the answer without its reasoning and its stop token."""
    profile = target.profile
    finished = sample.finish_reason == "stop"
    if profile.call is None:
        if finished and (call := bare_call(template.decode(tokens), sample, target)):
            yield from _check_objects(call, sample)
        return

    # One letter for each marker, so that their order can be matched as text.
    names = {"(": profile.call[0], ")": profile.call[1], ":": profile.call_arguments}
    names |= dict(zip("[]", profile.call_section or (), strict=False))
    letters = {profile.token_ids[token]: letter for letter, token in names.items() if token}
    marks = [(position, letters[token]) for position, token in enumerate(tokens) if token in letters]
    order = "".join(letter for _, letter in marks)
    one = "(:)" if profile.call_arguments else "()"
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


def check_structure(sample: Sample, target: Target, template: ChatTemplate) -> Iterator[Finding]:
    tokens = np.concatenate([sample.prompt_ids, sample.output_ids])
    if outside := tokens[(tokens < 0) | (tokens >= target.shape.vocab_size)].tolist():
        yield Finding("token_out_of_range", f"Token {outside[0]} is outside the vocabulary.")
        return  # Nothing else can be decoded.
    yield from _check_prompt(sample, template)
    yield from _check_ending(sample, target)
    yield from _check_answer(sample, target, template)


def _check_prompt(sample: Sample, template: ChatTemplate) -> Iterator[Finding]:
    """Checks the decoded tokens, so that it doesn't just repeat the steps that made them."""
    text = template.decode(sample.prompt_ids.tolist())
    if lost := set(lost_parts(sample.prompt, text)):  # A tokenizer may normalise text, or lack a rare character.
        lost &= set(lost_parts(sample.prompt, text, _letters))
    yield from dict.fromkeys(_LOST.get(part, _LOST_HISTORY) for part in sorted(lost))
    if sample.prompt_ids[:2].tolist() == [template.bos_token_id] * 2:
        yield Finding("doubled_bos", "The prompt starts with two BOS tokens.")
    endings = template.with_args(sample.prompt.template_args).generation_prompts
    ending = endings.get(sample.prompt.messages[-1]["role"], "")
    if not _unspaced(text[-4 * len(ending) - 1 :]).endswith(_unspaced(ending)):
        yield Finding("wrong_prompt_ending", f"The prompt does not end in the template's {ending!r}.")


def _letters(text: str) -> str:
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", text)))


def _unspaced(text: str) -> str:
    return "".join(text.split())


def _check_ending(sample: Sample, target: Target) -> Iterator[Finding]:
    stops = np.isin(sample.output_ids, target.stop_token_ids)
    ends_in_stop = bool(stops[-1:].any())
    if stops[:-1].any():
        yield Finding("stop_mismatch", f"The output goes on after a stop token at position {stops.argmax()}.")
    elif ends_in_stop != (sample.finish_reason == "stop"):
        does = "ends" if ends_in_stop else "does not end"
        yield Finding("stop_mismatch", f"The finish reason is {sample.finish_reason}, and it {does} in a stop token.")
    if sample.finish_reason == "length":
        yield Finding("cut_off", f"The answer was cut off at {len(sample.output_ids):,} tokens.", "warning")


def _check_answer(sample: Sample, target: Target, template: ChatTemplate) -> Iterator[Finding]:
    labels = np.array(label_answer(sample, target), dtype=object)
    body = sample.output_ids[labels != "stop"]
    finished = sample.finish_reason == "stop"
    if not len(body) or (finished and not template.decode(body.tolist()).strip()):
        yield Finding("empty_output", "The output is empty.")
        return
    if loop := _loop(body, LOOP_TOKENS["stop" if finished else "length"]):
        yield Finding("loop", f"The output ends by repeating {loop[0]} tokens, {loop[1]} times or more.")

    opening, closing = marker_ids(target, target.profile.think)
    opened = starts_in_thought(sample, target) + int((body == opening).sum())
    closed = int((body == closing).sum())
    response = sample.output_ids[labels == "response"]
    if opened > 1 or closed > 1:
        yield Finding("think_repeated", f"Reasoning opens {opened} and closes {closed} times.")
    elif closed and (response == closing).any():
        yield Finding("think_not_opened", "Reasoning closes where none was open.")
    elif finished and opened > closed:
        yield Finding("think_not_closed", "The answer ends with its reasoning still open.")
    elif finished and "tool call" not in labels and not template.decode(response.tolist()).strip():
        yield Finding("no_response", "Neither a response nor a tool call follows the reasoning.")

    spoken = sample.output_ids[(labels == "response") | (labels == "tool call")].tolist()
    yield from check_tool_calls(spoken, sample, target, template)


def _loop(tokens: TokenIds, least_tokens: int) -> tuple[int, int] | None:
    """Gives the period and the repeats, if the end is one stretch over and over."""
    backwards = tokens[::-1]
    for period in (np.flatnonzero(backwards[1 : LONGEST_LOOP + 1] == backwards[0]) + 1).tolist():
        span = max(least_tokens, LOOP_REPEATS * period)
        if span <= len(tokens) and np.array_equal(backwards[: span - period], backwards[period:span]):
            return period, span // period
    return None
