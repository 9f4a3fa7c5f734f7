"""Planning, running and evaluating a recipe from Python. See docs/api.md."""

from pathlib import Path
from typing import TYPE_CHECKING

from draftmill.errors import RecipeError
from draftmill.recipe import STAGES, Recipe, StageName

if TYPE_CHECKING:  # Each function imports what it needs, so that a mistake in a recipe shows before torch has loaded.
    from draftmill.flows.result import RunResult
    from draftmill.planning.plan import Plan


def plan(recipe: Recipe) -> "Plan":
    """Lists what a run would do and what is cached, with tokens, bytes and hours. It writes nothing."""
    from draftmill.lookup import Lookup
    from draftmill.planning.plan import make_plan
    from draftmill.workspace import open_workspace

    return make_plan(Lookup(open_workspace(recipe), as_a_run_would=True))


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


def evaluate(recipe: Recipe, drafter: str | Path | None = None) -> "RunResult":
    """Measures the recipe's stored drafters, or a saved one from a folder or the hub. Nothing is trained."""
    from draftmill.flows.build import evaluate_drafter
    from draftmill.flows.server import prefect_api

    with prefect_api():
        return evaluate_drafter(recipe, str(drafter) if drafter else None)
