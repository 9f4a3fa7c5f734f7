"""What more data would give, from trainings on nested shares of what is stored."""

from collections.abc import Sequence
from typing import Any

from draftmill.evaluation.counts import difference, tau_of
from draftmill.history.stored_runs import StoredRun
from draftmill.recipe import Recipe


def on_share(recipe: Recipe, share: float) -> Recipe:
    """A smaller training is only replayed, so it starts no server."""
    if share == 1:
        return recipe
    return recipe.revised(
        training=recipe.training.revised(share=share),
        evaluation=recipe.evaluation.revised(live_samples=0, served_samples=0, sweep_samples=0),
    )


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
