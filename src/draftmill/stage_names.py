"""The stages, in the order in which they run."""

from typing import Literal, get_args

StageName = Literal["tokenize", "generate", "ngram", "extract", "validate", "train", "export", "evaluate"]
STAGES: tuple[StageName, ...] = get_args(StageName)
DATASET_STAGES: tuple[StageName, ...] = ("tokenize", "generate", "extract", "validate")
"""These have an artifact for each dataset, which the store keeps in a folder of the dataset's name."""


def reaches(until: StageName, stage: StageName) -> bool:
    return STAGES.index(stage) <= STAGES.index(until)


def builds_ngram(until: StageName) -> bool:
    """Only the comparison at the end needs it, so a run that stops on the way there leaves it out."""
    return until in ("ngram", STAGES[-1])
