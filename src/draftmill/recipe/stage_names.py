"""The stages, in the order in which they run."""

from typing import Literal, get_args

StageName = Literal["tokenize", "generate", "ngram", "extract", "validate", "train", "export", "evaluate"]
STAGES: tuple[StageName, ...] = get_args(StageName)


def reaches(until: StageName, stage: StageName) -> bool:
    return STAGES.index(stage) <= STAGES.index(until)


def builds_ngram(until: StageName) -> bool:
    """Only the comparison at the end needs it, so a run that stops on the way there leaves it out."""
    return until in ("ngram", STAGES[-1])
