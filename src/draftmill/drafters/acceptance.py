"""Counting acceptance. Replay and the live loop both count here, so that they can be compared."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NotRequired

from typing_extensions import TypedDict  # Before Python 3.12, pydantic takes no other.

SHORTEST_CONTEXT = 64


class ContextAcceptance(TypedDict):
    up_to: int
    steps: int
    tau: float


class AcceptanceSummary(TypedDict):
    tau: float | None
    samples: int
    steps: int
    tokens: int
    by_position: list[float | None]
    by_context: list[ContextAcceptance]
    tau_interval: NotRequired[tuple[float, float] | None]
    """The 95% interval of a held-out τ. It is not stored, but worked out for a run's result."""


class HeldOutSummary(AcceptanceSummary):
    draft_length: int
    by_dataset: dict[str, AcceptanceSummary]


@dataclass
class Acceptance:
    draft_length: int
    samples: int = 0
    steps: int = 0
    tokens: int = 0
    """Produced by verification steps. An output's first token comes from the prefill, and is not counted."""
    reached: list[int] = field(init=False)
    """This counts the steps that reached each draft position: all before it were accepted, and the output went on."""
    accepted: list[int] = field(init=False)
    context_steps: Counter[int] = field(default_factory=Counter)
    """This counts the steps by the power of two that the step's context does not pass."""
    context_tokens: Counter[int] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        self.reached = [0] * self.draft_length
        self.accepted = [0] * self.draft_length

    def record_step(self, matched: int, produced: int, context: int) -> None:
        """`produced` is `matched` plus the target's own token, or fewer where the output ends."""
        bound = max(SHORTEST_CONTEXT, 1 << (context - 1).bit_length())
        self.context_steps[bound] += 1
        self.context_tokens[bound] += produced
        self.steps += 1
        self.tokens += produced
        for position in range(min(produced, self.draft_length)):
            self.reached[position] += 1
            self.accepted[position] += position < matched

    def add(self, other: "Acceptance") -> None:
        self.samples += other.samples
        self.steps += other.steps
        self.tokens += other.tokens
        self.context_steps += other.context_steps
        self.context_tokens += other.context_tokens
        for position in range(self.draft_length):
            self.reached[position] += other.reached[position]
            self.accepted[position] += other.accepted[position]

    @property
    def tau(self) -> float | None:
        return self.tokens / self.steps if self.steps else None

    def summary(self) -> AcceptanceSummary:
        return {
            "tau": self.tau,
            "samples": self.samples,
            "steps": self.steps,
            "tokens": self.tokens,
            "by_position": [a / r if r else None for a, r in zip(self.accepted, self.reached, strict=True)],
            "by_context": [
                {"up_to": bound, "steps": steps, "tau": self.context_tokens[bound] / steps}
                for bound, steps in sorted(self.context_steps.items())
            ],
        }


def walk(matched: Sequence[int], prompt_length: int, draft_length: int) -> Acceptance:
    """Counts the verification steps, from the accepted length of a draft at each output token.

    Only the tokens where a step really starts count; an average over all would flatter easy stretches.
    """
    acceptance = Acceptance(draft_length, samples=1)
    row = 0
    while row < len(matched):
        produced = min(matched[row] + 1, len(matched) - row)
        acceptance.record_step(matched[row], produced, context=prompt_length + 1 + row)
        row += produced
    return acceptance


def summary_by_dataset(
    samples: Iterable[tuple[str, Acceptance]], names: Sequence[str], draft_length: int
) -> HeldOutSummary:
    overall = Acceptance(draft_length)
    by_dataset = {name: Acceptance(draft_length) for name in names}
    for dataset, acceptance in samples:
        overall.add(acceptance)
        by_dataset[dataset].add(acceptance)
    summaries = {name: counts.summary() for name, counts in by_dataset.items()}
    return {"draft_length": draft_length, **overall.summary(), "by_dataset": summaries}
