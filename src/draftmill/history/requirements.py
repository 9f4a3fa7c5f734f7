"""Holding a finished run to the recipe's `require`."""

from collections.abc import Mapping

from draftmill.errors import BelowRequirementError
from draftmill.evaluation.results import results_in
from draftmill.history.standing import standing
from draftmill.recipe import Recipe
from draftmill.registry import NGRAM
from draftmill.stages.workspace import Workspace


def taus_of_the_latest(workspace: Workspace, names: list[str]) -> dict[str, float]:
    measured = {name: standing(workspace, name).get(NGRAM if name == NGRAM else "evaluate") for name in names}
    return {name: results_in(made)["tau"] or 1 for name, made in measured.items() if made}


def check_tau(recipe: Recipe, taus: Mapping[str, float]) -> None:
    """The n-gram drafter counts only where nothing was trained, or it could hide a training that failed to learn."""
    least = recipe.require.tau
    best = max((tau for name, tau in taus.items() if name != NGRAM or len(taus) == 1), default=None)
    if least and (best is None or best < least):
        found = "no drafter was measured" if best is None else f"the best drafter's τ is {best:.3f}"
        raise BelowRequirementError(f"require.tau is {least:g}, and {found}")


def check_speed_up(recipe: Recipe, measured: float | None) -> None:
    least = recipe.require.speed_up
    if least and (measured is None or measured < least):
        found = "no server has measured a speed" if measured is None else f"the best is {measured:.2f}"
        raise BelowRequirementError(f"require.speed_up is {least:g}, and {found}")
