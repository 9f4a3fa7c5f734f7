"""Planning, running and evaluating a recipe from Python. See docs/reference/api.md."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from draftmill.errors import RecipeError
from draftmill.recipe import STAGES, LaunchSettings, Recipe, StageName
from draftmill.recipe.schema import MOST_CONCURRENCY
from draftmill.runtime.progress import announce_slow_imports

if TYPE_CHECKING:  # Each function imports what it needs, so that a mistake in a recipe shows before torch has loaded.
    from draftmill.flows.bench import BenchResult
    from draftmill.flows.result import RunResult
    from draftmill.planning.plan import Plan


def plan(recipe: Recipe) -> "Plan":
    """Lists what a run would do and what is cached, with tokens, bytes and hours. It writes nothing."""
    announce_slow_imports()

    from draftmill.planning.plan import make_plan
    from draftmill.stages.lookup import Lookup
    from draftmill.stages.workspace import open_workspace

    return make_plan(Lookup(open_workspace(recipe), only_reusable=True))


def run(recipe: Recipe, until: StageName = "evaluate") -> "RunResult":
    """Takes the recipe's prompts to evaluated drafters, or as far as `until`, reusing what the store has.

    It reports to the Prefect server that is configured, or else starts one for the length of the run.
    """
    from draftmill.planning.preflight import check_recipe

    if until not in STAGES:
        raise RecipeError(f"until: {until!r} is no stage; they are {', '.join(STAGES)}")
    check_recipe(recipe, until)  # The flow checks too, but only after Prefect's server has taken its seconds to start.

    from draftmill.flows.build import build_drafter
    from draftmill.flows.server import prefect_api

    with prefect_api():
        return build_drafter(recipe, until)


def evaluate(
    recipe: Recipe,
    drafter: str | Path | None = None,
    *,
    drafter_id: str | None = None,
    prompts: Sequence[str | Path] = (),
) -> "RunResult":
    """Measures the recipe's stored drafters, the one with that id, or a saved one from a folder or the hub.

    They are also scored on every row of the files in `prompts`. Nothing is trained, and `latest` does not move.
    """
    announce_slow_imports()

    from draftmill.flows.build import evaluate_drafter
    from draftmill.flows.server import prefect_api

    with prefect_api():
        return evaluate_drafter(recipe, str(drafter) if drafter else None, drafter_id, list(map(str, prompts)))


def bench(
    recipe: Recipe,
    *,
    ids: Sequence[str] = (),
    drafters: Sequence[str | Path] = (),
    concurrency: Sequence[int] = (),
    launch: LaunchSettings | None = None,
) -> "BenchResult":
    """Serves the recipe's drafters, or the stored and saved ones that are named, beside plain decoding.

    It launches the recipe's `export.engine` by `launch`, or else as the recipe says, and stores the timings.
    """
    if not all(1 <= load <= MOST_CONCURRENCY for load in concurrency):
        raise RecipeError(f"concurrency: each is from 1 to {MOST_CONCURRENCY:,}")
    announce_slow_imports()

    from draftmill.flows.bench import bench_drafters
    from draftmill.flows.server import prefect_api

    with prefect_api():
        return bench_drafters(recipe, ids, list(map(str, drafters)), concurrency, launch)


def follow(recipe: Recipe, *, only_if_better: bool = False) -> "RunResult":
    """Takes in what is new in the sources, and trains on from the recipe's latest drafters."""
    from draftmill.flows.build import follow_traffic
    from draftmill.flows.server import prefect_api

    with prefect_api():
        return follow_traffic(recipe, only_if_better)


def scaling(recipe: Recipe, shares: Sequence[float]) -> dict[str, Any]:
    """Trains on these shares of the stored states, and on all of them. Gives τ at each, for each trained drafter."""
    if not recipe.trained_drafters or recipe.training.share != 1 or not shares or not all(0 < s < 1 for s in shares):
        raise RecipeError(
            "scaling takes shares between 0 and 1, and a recipe with a trained drafter and no training.share"
        )

    from draftmill.flows.build import train_on_shares
    from draftmill.flows.server import prefect_api
    from draftmill.history.listing import counts_of, open_store
    from draftmill.history.scaling import describe_scaling
    from draftmill.history.stored_runs import stored_runs

    with prefect_api():
        results = train_on_shares(recipe, [*sorted(set(shares)), 1])
    by_path = {run.trained.path: run for run in stored_runs(open_store(recipe))}
    trained = {}
    for name in (each.name for each in recipe.trained_drafters):
        runs = [by_path[s.path] for result in results for s in result.stages if (s.stage, s.drafter) == ("train", name)]
        trained[name] = describe_scaling(runs, counts_of(runs, recipe))
    return trained
