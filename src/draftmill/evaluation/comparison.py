"""Which drafter to serve.

An evaluation maps each drafter's name to its held-out results. Those give its `family`, if that is not its name.
"""

from collections.abc import Mapping
from typing import Any

from draftmill.drafters.family import AnyFamily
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


def describe_lengths(evaluation: Mapping[str, Any]) -> str:
    lengths = {title_of(name): results["draft_length"] for name, results in evaluation.items()}
    if len(distinct := set(lengths.values())) == 1:
        return f"{distinct.pop()} drafted"
    return ", ".join(f"{length} drafted by {title}" for title, length in lengths.items())


def family_of(name: str, results: Mapping[str, Any]) -> AnyFamily:
    return family_named(results.get("family", name))


def draft_passes(name: str, results: Mapping[str, Any], draft_length: int) -> int:
    """Counts the forward passes that one draft takes. A look-up takes none."""
    return 0 if name == NGRAM else family_of(name, results).draft_passes(draft_length)


def extra_time(evaluation: Mapping[str, Any], name: str, draft_cost: float, verify_cost: float) -> float:
    """Charges a drafter for its passes, and for the tokens that it drafts beyond the shortest draft."""
    length, shortest = evaluation[name]["draft_length"], min(each["draft_length"] for each in evaluation.values())
    extra: float = draft_cost * draft_passes(name, evaluation[name], length) + verify_cost * (length - shortest)
    return extra


def better_drafter(
    evaluation: Mapping[str, Any], draft_cost: float, dataset: str | None = None, verify_cost: float = 0
) -> str | None:
    """Picks the drafter with the most tokens for a step's time."""
    speeds = {}
    for name, results in evaluation.items():
        if (tau := (results["by_dataset"][dataset] if dataset else results)["tau"]) is None:
            return None
        speeds[name] = tau / (1 + extra_time(evaluation, name, draft_cost, verify_cost))
    return max(speeds, key=speeds.__getitem__, default=None)


def advice(evaluation: Mapping[str, Any], draft_cost: float, verify_cost: float = 0) -> str | None:
    if len(evaluation) < 2 or not (best := better_drafter(evaluation, draft_cost, None, verify_cost)):
        return None
    (first, lead), *others = (
        (title_of(name), f"{extra_time(evaluation, name, draft_cost, verify_cost):.0%}")
        for name in trained_only(evaluation)
    )
    more = "".join(f", and {title} by {share}," for title, share in others).replace(",,", ",")
    costs = "passes, by the assumption in evaluation.draft_cost."
    if len({results["draft_length"] for results in evaluation.values()}) > 1:
        costs = "passes and any longer draft, by the assumptions in evaluation.draft_cost and verify_cost."
    return f"Serve the {title_of(best)} drafter. {first} has to lead by {lead}{more} to pay for its own forward {costs}"
