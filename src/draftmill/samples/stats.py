"""The statistics that each stage keeps in its manifest, and the typed way to read them.

A key is `NotRequired` if only some artifacts have it, or if an earlier release did not store it.
"""

from typing import Any, NotRequired, TypedDict, cast

from draftmill.store import Artifact


class ImportedAnswers(TypedDict):
    longest: int
    sampling: tuple[float, float] | None
    """The temperature and top-p that most rows state."""
    temperatures: list[tuple[float | None, int]]
    """This has each stated temperature, with its number of rows."""


class PromptStats(TypedDict):
    rows_read: int
    rows_kept: int
    rows_set_aside: dict[str, int]
    prompts: int
    turns_set_aside: dict[str, int]
    first_reject: str | None
    adaptations: dict[str, int]
    split: NotRequired[dict[str, float]]
    answers: NotRequired[ImportedAnswers]
    rotated: NotRequired[int]
    """This counts the prompts that `follow` has kept from files that are gone."""


class AnswerStats(TypedDict):
    prompt_tokens: int
    output_tokens: int
    stopped: int
    cut_off: int
    refused: int
    source_texts: NotRequired[int]
    """With `regenerate`, this many samples have the source's answer, with `source_tokens` in all."""
    source_tokens: NotRequired[int]


class VerdictStats(TypedDict):
    samples: int
    quarantined: int
    damaged: int
    findings: dict[str, int]
    """This counts the samples that have each code of an error."""
    warnings: dict[str, int]
    second_pass: NotRequired[int]
    second_pass_differs: NotRequired[int]
    second_pass_tolerance: NotRequired[float]
    repeat_error: NotRequired[float | None]
    numbering_confirmed: NotRequired[bool]
    top_choices: NotRequired[dict[str, Any]]
    stated_temperatures: NotRequired[list[tuple[float | None, int]]]


class OnlineStats(TypedDict):
    checked: int
    left_out: dict[str, int]


class EpochTau(TypedDict):
    epoch: int
    tau: float


class ValidationCurve(TypedDict):
    samples: int
    by_epoch: list[EpochTau]
    best_epoch: int


class ChosenSettings(TypedDict):
    """The `training` keys that the recipe left open, and the amount of data that they were chosen for."""

    output_tokens: int
    settings: dict[str, Any]


class TrainingTime(TypedDict):
    """The steps of the last process that trained, which after a resume are not all."""

    tokens: int
    seconds: float
    waited_seconds: float
    ranks: int
    card: NotRequired[str]


class TrainingStats(TypedDict):
    steps: int
    skipped_steps: int
    tokens: int
    training_samples: int
    held_out_samples: int
    timing: NotRequired[TrainingTime]
    validation: NotRequired[ValidationCurve]
    chosen: NotRequired[ChosenSettings]
    online: NotRequired[OnlineStats]


def prompt_stats(prompts: Artifact) -> PromptStats:
    return cast(PromptStats, prompts.manifest.stats)


def answer_stats(generations: Artifact) -> AnswerStats:
    return cast(AnswerStats, generations.manifest.stats)


def verdict_stats(verdicts: Artifact) -> VerdictStats:
    return cast(VerdictStats, verdicts.manifest.stats)


def training_stats(trained: Artifact) -> TrainingStats:
    return cast(TrainingStats, trained.manifest.stats)
