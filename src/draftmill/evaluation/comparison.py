"""The drafters' results, side by side.

An evaluation maps each drafter's name to its held-out results. Those give its `family`, if that is not its name.
"""

from collections.abc import Mapping

import polars as pl

from draftmill.drafters.acceptance import AcceptanceSummary
from draftmill.drafters.family import AnyFamily
from draftmill.drafters.registry import family_named
from draftmill.evaluation.counts import SCHEMA, stored_counts, tau_interval
from draftmill.evaluation.results import DrafterResults, Evaluation, results_in
from draftmill.registry import DRAFTER_FAMILIES, MTP, NGRAM
from draftmill.store import Artifact

MEASURING_STAGES = ("evaluate", "ngram")
ABOUT_INTERVALS = "In brackets is the 95% interval, or ? where there are too few conversations for one."
REPLAYS_SGLANG = "That τ is SGLang's, with the corpus. vLLM's n-gram drafter looks only within each request."


def collect_results(measured: Mapping[str, Artifact]) -> Evaluation:
    """Builds an evaluation from each drafter's evaluate or ngram artifact. The baseline comes last."""
    evaluation: Evaluation = {}
    for name in sorted(measured, key=lambda name: name == NGRAM):
        (family,) = measured[name].manifest.stats
        results = _with_intervals(results_in(measured[name]), measured[name])
        evaluation[name] = results if family == name else {**results, "family": family}
    return evaluation


def _with_intervals(results: DrafterResults, measured: Artifact) -> DrafterResults:
    """Adds a `tau_interval` beside each held-out τ. It is None for too few conversations, or without stored counts."""
    counts = stored_counts(measured)
    if counts is None:
        counts = pl.DataFrame(schema=SCHEMA)
    by_dataset = {
        name: each | {"tau_interval": tau_interval(counts.filter(pl.col("dataset") == name))}
        for name, each in results["by_dataset"].items()
    }
    return results | {"tau_interval": tau_interval(counts), "by_dataset": by_dataset}


def describe_tau(results: AcceptanceSummary) -> str:
    """Gives τ with its 95% interval, or with a mark if it has none."""
    if results["tau"] is None:
        return "-"
    interval = results["tau_interval"]
    return f"{results['tau']:.2f} ({interval[0]:.2f}-{interval[1]:.2f})" if interval else f"{results['tau']:.2f} (?)"


def trained_only(evaluation: Evaluation) -> Evaluation:
    return {name: results for name, results in evaluation.items() if name != NGRAM}


def title_of(name: str) -> str:
    """Names a drafter for a reader. One that is called after its family gets the family's title."""
    if name in DRAFTER_FAMILIES:
        return family_named(name).title
    return {NGRAM: "n-gram", MTP: "the MTP head"}.get(name, name)


def describe_lengths(evaluation: Evaluation) -> str:
    lengths = {title_of(name): results["draft_length"] for name, results in evaluation.items()}
    distinct = set(lengths.values())
    if len(distinct) == 1:
        return f"{distinct.pop()} drafted"
    return ", ".join(f"{length} drafted by {title}" for title, length in lengths.items())


def family_of(name: str, results: DrafterResults) -> AnyFamily:
    return family_named(results.get("family", name))


def draft_passes(name: str, results: DrafterResults, draft_length: int) -> int:
    """Counts the forward passes that one draft takes. A look-up takes none."""
    return 0 if name == NGRAM else family_of(name, results).draft_passes(draft_length)
