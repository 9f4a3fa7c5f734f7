"""What every check reads and reports: a generated sample, the parts of its answer, and a finding."""

from dataclasses import dataclass
from itertools import groupby
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from draftmill.engines import TokenIds
from draftmill.prompts.prompt import Prompt
from draftmill.target import Target

Severity = Literal["error", "warning"]

BAD_ANSWERS = frozenset(
    {
        "empty_output",
        "loop",
        "think_not_closed",
        "think_not_opened",
        "think_repeated",
        "no_response",
        "unbalanced_tool_call",
        "bad_tool_arguments",
        "undeclared_tool",
    }
)
"""Errors that a sound pipeline has too, because the target itself sometimes answers so."""

AnswerLabel = Literal["thinking", "response", "tool call", "stop"]

IMPORTED = "imported"
"""The revision of an answer that came from the source. Nobody knows which weights gave it."""
SOURCE_TEXT = "source"
"""The revision of an answer that `regenerate` has left as the source has it. It is known not to be the target's."""


@dataclass(frozen=True)
class Finding:
    code: str
    message: str
    severity: Severity = "error"
    """An error quarantines the sample. A warning is only counted."""


@dataclass(frozen=True)
class Generated:
    sample_id: str
    prompt_ids: TokenIds
    output_ids: TokenIds
    logprobs: NDArray[np.float32]
    finish_reason: str
    split_key: float
    revision: str
    """This names the weights that answered."""


@dataclass(frozen=True)
class Sample(Generated):
    prompt: Prompt


def marker_ids(target: Target, tokens: tuple[str, str] | None) -> tuple[int | None, int | None]:
    ids = target.profile.token_ids
    return (ids[tokens[0]], ids[tokens[1]]) if tokens else (None, None)


def starts_in_thought(sample: Sample, target: Target) -> bool:
    """Tells whether the prompt has opened the reasoning, as Kimi's does."""
    opening, closing = marker_ids(target, target.profile.think)
    ends = (opening, closing, *target.stop_token_ids)
    return next((token == opening for token in sample.prompt_ids[:-9:-1].tolist() if token in ends), False)


def label_answer(sample: Sample, target: Target) -> list[AnswerLabel]:
    """Gives one label for each output token. A marker belongs to the part that it opens or closes."""
    think = target.profile.think
    calls = target.profile.call_section or target.profile.call
    opens: dict[int | None, AnswerLabel] = {marker_ids(target, think)[0]: "thinking"}
    opens[marker_ids(target, calls)[0]] = "tool call"
    closes = {"thinking": marker_ids(target, think)[1], "tool call": marker_ids(target, calls)[1]}

    labels: list[AnswerLabel] = []
    part: AnswerLabel = "thinking" if starts_in_thought(sample, target) else "response"
    for token in sample.output_ids.tolist():
        if part == "response":
            part = opens.get(token, part)
        labels.append("stop" if token in target.stop_token_ids else part)
        if token == closes.get(part):
            part = "response"
    return labels


def runs(labels: list[str] | list[AnswerLabel]) -> list[tuple[str, int, int]]:
    """Gives each stretch of one label, with its start and end."""
    found = []
    start = 0
    for label, group in groupby(labels):
        end = start + len(list(group))
        found.append((str(label), start, end))
        start = end
    return found
