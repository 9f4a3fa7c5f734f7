"""Which drafter to serve, when both have the same draft budget."""

from collections.abc import Iterable, Mapping
from typing import Any

from draftmill.store import Artifact

DRAFTER_NAMES = {"eagle3": "EAGLE-3", "ngram": "n-gram"}
MEASURING_STAGES = ("evaluate", "ngram")


def evaluation_in(artifacts: Iterable[Artifact]) -> dict[str, Any]:
    """Each drafter's held-out results, as far as the artifacts have them."""
    measured = (artifact for artifact in artifacts if artifact.manifest.spec.stage in MEASURING_STAGES)
    return dict(sorted(item for artifact in measured for item in artifact.manifest.stats.items()))


def better_drafter(evaluation: Mapping[str, Any], draft_cost: float, dataset: str | None = None) -> str | None:
    """By tokens for a step's time. Each token that EAGLE-3 drafts adds `draft_cost` to that; a look-up is free."""
    speeds = {}
    for drafter, results in evaluation.items():
        if (tau := (results["by_dataset"][dataset] if dataset else results)["tau"]) is None:
            return None
        speeds[drafter] = tau / (1 + draft_cost * results["draft_length"] * (drafter == "eagle3"))
    return max(speeds, key=speeds.__getitem__, default=None)


def advice(evaluation: Mapping[str, Any], draft_cost: float) -> str | None:
    if len(evaluation) < 2 or not (best := better_drafter(evaluation, draft_cost)):
        return None
    lead = draft_cost * evaluation["eagle3"]["draft_length"]
    return (
        f"Serve the {DRAFTER_NAMES[best]} drafter. EAGLE-3 has to lead by {lead:.0%} to pay for its own forward "
        "passes, by the assumption in evaluation.draft_cost."
    )
