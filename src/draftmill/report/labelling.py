"""A sample decoded from its stored tokens, in labelled parts."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from draftmill.integrity.samples import Sample, label_answer, runs
from draftmill.integrity.structure import bare_call
from draftmill.prompts.templating import ChatTemplate
from draftmill.samples.listing import Entry
from draftmill.target import Target

TEMPLATE = "template"
_ROLE_LABELS = {"system": "system", "user": "user", "assistant": "history", "tool": "tool result"}
_UNFINISHED_CHARACTER = "\ufffd"
_MOST_TOKENS_A_CHARACTER = 4


@dataclass(frozen=True)
class Part:
    label: str
    start: int
    """This counts from the start of the prompt, or of the output."""
    tokens: int
    text: str


@dataclass(frozen=True)
class SpecialToken:
    position: int
    id: int
    text: str


@dataclass(frozen=True)
class Side:
    tokens: int
    parts: list[Part]
    special_tokens: list[SpecialToken]

    @property
    def counts(self) -> dict[str, int]:
        labels = dict.fromkeys(part.label for part in self.parts)
        return {label: sum(part.tokens for part in self.parts if part.label == label) for label in labels}


@dataclass(frozen=True)
class Labelled:
    sample_id: str
    dataset: str
    finish_reason: str
    quarantined: bool | None
    explained: float | None
    findings: list[dict[str, Any]]
    prompt: Side
    output: Side

    @property
    def verdict(self) -> str:
        return {None: "not validated", True: "quarantined", False: "passed"}[self.quarantined]


def label_sample(entry: Entry, sample: Sample, target: Target, template: ChatTemplate) -> Labelled:
    prompt_ids = sample.prompt_ids.tolist()
    output_ids = sample.output_ids.tolist()
    prompt, output = _pieces(prompt_ids, template), _pieces(output_ids, template)
    answer: list[str] = list(label_answer(sample, target))
    if bare_call("".join(output), sample, target):
        answer = ["tool call" if label == "response" else label for label in answer]

    def side(ids: list[int], pieces: list[str], labels: list[str]) -> Side:
        parts = [Part(label, start, end - start, "".join(pieces[start:end])) for label, start, end in runs(labels)]
        known = template.control_tokens
        special = [SpecialToken(position, token, known[token]) for position, token in enumerate(ids) if token in known]
        return Side(len(ids), parts, special)

    return Labelled(
        sample_id=entry.sample_id,
        dataset=entry.dataset,
        finish_reason=entry.finish_reason,
        quarantined=entry.quarantined,
        explained=entry.explained,
        findings=entry.findings,
        prompt=side(prompt_ids, prompt, _label_prompt(sample, prompt, target, template)),
        output=side(output_ids, output, answer),
    )


def _pieces(ids: Sequence[int], template: ChatTemplate) -> list[str]:
    """Gives each token's text. A character that spans tokens goes to the last of them."""
    pieces: list[str] = []
    before = start = 0
    for end in range(1, len(ids) + 1):
        # After the piece before it, since some tokenizers drop a text's first space.
        text = template.decode(ids[before:end])[len(template.decode(ids[before:start])) :]
        if text.endswith(_UNFINISHED_CHARACTER) and end - start < _MOST_TOKENS_A_CHARACTER and end < len(ids):
            pieces.append("")
        else:
            pieces.append(text)
            before = start
            start = end
    return pieces


def _label_prompt(sample: Sample, pieces: list[str], target: Target, template: ChatTemplate) -> list[str]:
    """Only what the tokens hold gets a label, so a turn that was dropped shows as absent."""
    text = "".join(pieces)
    ends = list(accumulate(map(len, pieces)))
    is_control = [token in template.control_tokens for token in sample.prompt_ids.tolist()]
    stops = (at for at, token in enumerate(sample.prompt_ids.tolist()) if token in target.stop_token_ids)
    turn_ends = {ends[at] - len(pieces[at]) for at in stops}
    labels = [TEMPLATE] * len(pieces)
    cursor = 0
    for message in sample.prompt.messages:
        for label, words in (
            ("thinking", message.get("reasoning_content")),
            (_ROLE_LABELS[message["role"]], message["content"]),
        ):
            words = (words or "").strip()
            if words and (at := _find(text, words, cursor, turn_ends)) >= 0:
                cursor = at + len(words)
                first = bisect_right(ends, at)
                last = bisect_left(ends, cursor)
                while first and not pieces[first - 1] and labels[first - 1] == TEMPLATE:
                    first -= 1
                labels[first : last + 1] = [label] * (last + 1 - first)

    # Each template writes tools and calls in its own way, so they are the other stretches that name one.
    calls = [call for message in sample.prompt.messages for call in message.get("tool_calls", ())]
    names = {item["function"]["name"] for item in (*sample.prompt.tools, *calls)}
    tools_seen = not sample.prompt.tools
    opening, closing = (template.profile.token_ids.get(token) for token in template.profile.call or ("", ""))
    in_call = False
    for label, start, end in runs(["control" if c else label for c, label in zip(is_control, labels, strict=True)]):
        if label == "control":
            markers = [token for token in sample.prompt_ids[start:end].tolist() if token in (opening, closing)]
            in_call = markers[-1] == opening if markers else in_call
        elif label == TEMPLATE and in_call and "user" in labels[:start]:
            labels[start:end] = ["tool call"] * (end - start)
        elif label == TEMPLATE and any(name in "".join(pieces[start:end]) for name in names):
            if not tools_seen:
                labels[start:end], tools_seen = ["tools"] * (end - start), True
            elif opening is None:
                labels[start:end] = ["tool call"] * (end - start)
    return labels


def _find(text: str, words: str, start: int, turn_ends: set[int]) -> int:
    """A short turn, such as "user", can also be part of the template. The real one ends where a turn does."""
    at = first = text.find(words, start)
    # Only nearby, or a later turn with the same words would be taken.
    while 0 <= at <= first + 64:
        end = at + len(words)
        if end in turn_ends or end + len(text[end : end + 16]) - len(text[end : end + 16].lstrip()) in turn_ends:
            return at
        at = text.find(words, at + 1)
    return first
