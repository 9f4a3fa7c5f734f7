"""The stages, in the order in which they run."""

from typing import Literal, get_args

StageName = Literal["tokenize", "generate", "extract", "validate", "train", "export", "evaluate"]
STAGES: tuple[StageName, ...] = get_args(StageName)


def reaches(until: StageName, stage: StageName) -> bool:
    return STAGES.index(stage) <= STAGES.index(until)
