"""Which drafter to serve, when all have the same draft budget.

An evaluation maps each drafter's name to its held-out results. Those give its `family`, if that is not its name.
"""

from collections.abc import Mapping
from typing import Any

from draftmill.drafters.registry import family_named
from draftmill.registry import DRAFTER_FAMILIES, NGRAM
from draftmill.store import Artifact

MEASURING_STAGES = ("evaluate", "ngram")


def collect_results(measured: Mapping[str, Artifact]) -> dict[str, Any]:
    """Builds an evaluation from each drafter's evaluate or ngram artifact. The baseline comes last."""
    evaluation = {}
    for name in sorted(measured, key=lambda name: name == NGRAM):
        ((family, results),) = measured[name].manifest.stats.items()
        evaluation[name] = results if family == name else {**results, "family": family}
    return evaluation


def trained_only(evaluation: Mapping[str, Any]) -> dict[str, Any]:
    return {name: results for name, results in evaluation.items() if name != NGRAM}


def title_of(name: str) -> str:
    """Names a drafter for a reader. One that is called after its family gets the family's title."""
    return "n-gram" if name == NGRAM else family_named(name).title if name in DRAFTER_FAMILIES else name


def draft_passes(name: str, results: Mapping[str, Any], draft_length: int) -> int:
    """Counts the forward passes that one draft takes. A look-up takes none."""
    return 0 if name == NGRAM else family_named(results.get("family", name)).draft_passes(draft_length)


def better_drafter(evaluation: Mapping[str, Any], draft_cost: float, dataset: str | None = None) -> str | None:
    """Picks the drafter with the most tokens for a step's time. Each of its passes adds `draft_cost` to that time."""
    speeds = {}
    for name, results in evaluation.items():
        if (tau := (results["by_dataset"][dataset] if dataset else results)["tau"]) is None:
            return None
        speeds[name] = tau / (1 + draft_cost * draft_passes(name, results, results["draft_length"]))
    return max(speeds, key=speeds.__getitem__, default=None)


def advice(evaluation: Mapping[str, Any], draft_cost: float) -> str | None:
    if len(evaluation) < 2 or not (best := better_drafter(evaluation, draft_cost)):
        return None
    (first, lead), *others = (
        (title_of(name), f"{draft_cost * draft_passes(name, results, results['draft_length']):.0%}")
        for name, results in trained_only(evaluation).items()
    )
    more = "".join(f", and {title} by {share}," for title, share in others).replace(",,", ",")
    return (
        f"Serve the {title_of(best)} drafter. {first} has to lead by {lead}{more} to pay for its own forward "
        "passes, by the assumption in evaluation.draft_cost."
    )
