"""Whether a sample's tokens make a whole prompt and a well-formed answer."""

import unicodedata
from collections.abc import Iterator

import numpy as np

from draftmill.engines import TokenIds
from draftmill.integrity.findings import Finding
from draftmill.integrity.samples import Sample, label_answer, marker_ids, starts_in_thought
from draftmill.integrity.tool_calls import check_tool_calls
from draftmill.prompts.adapting import lost_parts
from draftmill.prompts.templating import ChatTemplate
from draftmill.target import Target

LOOP_REPEATS, LONGEST_LOOP = 4, 2048
# An answer that ended by itself may have been asked to repeat, so it gets more rope.
LOOP_TOKENS = {"length": 48, "stop": 512}

_LOST = {
    "system": Finding("missing_system", "The prompt's tokens lack the system text."),
    "tools": Finding("missing_tools", "The prompt's tokens lack a declared tool."),
    "user": Finding("missing_user", "The prompt's tokens lack a user's turn."),
}
_LOST_HISTORY = Finding("missing_history", "The prompt's tokens lack a recorded answer or a tool's result.")


def check_structure(sample: Sample, target: Target, template: ChatTemplate) -> Iterator[Finding]:
    tokens = np.concatenate([sample.prompt_ids, sample.output_ids])
    if outside := tokens[(tokens < 0) | (tokens >= target.shape.vocab_size)].tolist():
        yield Finding("token_out_of_range", f"Token {outside[0]} is outside the vocabulary.")
        return  # Nothing else can be decoded.
    yield from _check_prompt(sample, template)
    yield from _check_ending(sample, target)
    yield from _check_answer(sample, target, template)


def _check_prompt(sample: Sample, template: ChatTemplate) -> Iterator[Finding]:
    """On the decoded tokens, so that it doesn't just repeat the steps that made them."""
    text = template.decode(sample.prompt_ids.tolist())
    if lost := set(lost_parts(sample.prompt, text)):  # A tokenizer may normalise text, or lack a rare character.
        lost &= set(lost_parts(sample.prompt, text, _letters))
    yield from dict.fromkeys(_LOST.get(part, _LOST_HISTORY) for part in sorted(lost))
    if sample.prompt_ids[:2].tolist() == [template.bos_token_id] * 2:
        yield Finding("doubled_bos", "The prompt starts with two BOS tokens.")
    ending = template.generation_prompts.get(sample.prompt.messages[-1]["role"], "")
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
    body, finished = sample.output_ids[labels != "stop"], sample.finish_reason == "stop"
    if not len(body) or (finished and not template.decode(body.tolist()).strip()):
        yield Finding("empty_output", "The output is empty.")
        return
    if loop := _loop(body, LOOP_TOKENS["stop" if finished else "length"]):
        yield Finding("loop", f"The output ends by repeating {loop[0]} tokens, {loop[1]} times or more.")

    opening, closing = marker_ids(target, target.profile.think)
    opened, closed = starts_in_thought(sample, target) + int((body == opening).sum()), int((body == closing).sum())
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
    """The period and the repeats, if the end is one stretch over and over."""
    backwards = tokens[::-1]
    for period in (np.flatnonzero(backwards[1 : LONGEST_LOOP + 1] == backwards[0]) + 1).tolist():
        span = max(least_tokens, LOOP_REPEATS * period)
        if span <= len(tokens) and np.array_equal(backwards[: span - period], backwards[period:span]):
            return period, span // period
    return None
