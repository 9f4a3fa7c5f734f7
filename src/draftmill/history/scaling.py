"""What more data would give, from trainings on nested shares of what is stored."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from draftmill.drafters.planned import PlannedDrafter
from draftmill.evaluation.counts import difference, tau_of
from draftmill.history.stored_runs import StoredRun
from draftmill.recipe import Recipe
from draftmill.samples.split import SampleSet
from draftmill.stages.train import training_spec


def on_share(recipe: Recipe, share: float) -> Recipe:
    """A smaller training is only replayed, so it starts no server."""
    if share == 1:
        return recipe
    return recipe.revised(
        training=recipe.training.revised(share=share),
        evaluation=recipe.evaluation.revised(live_samples=0, served_samples=0, sweep_samples=0),
    )


def runs_on_shares(runs: Sequence[StoredRun], drafter: PlannedDrafter, sample_set: SampleSet) -> list[StoredRun]:
    """Finds the evaluated trainings that differ from this drafter's only in their share, the smallest first."""

    def is_on_a_share(run: StoredRun) -> bool:
        share = run.hyperparameters.share
        alike = replace(drafter, settings=drafter.settings.revised(share=share))
        return run.id == training_spec(alike, sample_set).fingerprint

    if all(run.hyperparameters.share == 1 for run in runs):
        return []
    found = [run for run in runs if run.results and run.family_name == drafter.family_name and is_on_a_share(run)]
    lengths = {run.results["draft_length"] for run in found if run.results}
    return sorted(found, key=lambda run: run.hyperparameters.share) if len(found) > 1 and len(lengths) == 1 else []


def describe_scaling(runs: Sequence[StoredRun], tables: Sequence[Any]) -> dict[str, Any]:
    """`runs` are one drafter's, on rising shares, and `tables` their counts on the held-out prompts."""
    rows = [
        {"id": run.id, "share": run.hyperparameters.share, "samples": run.trained.manifest.rows, "tau": tau_of(table)}
        for run, table in zip(runs, tables, strict=True)
    ]
    gain = difference(tables[-1], tables[-2])
    meaning = {
        "better": "so more data would probably help",
        "too few prompts to tell": "so hold out more of them",
    }.get(gain.verdict, "so nothing shows that more data of this kind would help")
    step = f"From {rows[-2]['samples']:,} to {rows[-1]['samples']:,} samples"
    return {"shares": rows, "advice": f"{step}, τ changes by {gain.describe()}, {meaning}."}
