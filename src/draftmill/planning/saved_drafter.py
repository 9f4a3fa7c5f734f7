"""The recipe that measures a saved drafter: a warm start from it, with no epochs."""

from draftmill.drafters.warm_start import warm_start
from draftmill.errors import RecipeError
from draftmill.recipe import ExportSettings, Recipe
from draftmill.registry import NGRAM
from draftmill.stages.export import check_backend_can_serve
from draftmill.stages.lookup import Lookup
from draftmill.stages.step import Node
from draftmill.stages.workspace import open_workspace
from draftmill.target.resolve import resolve_target


def recipe_for_saved_drafter(recipe: Recipe, drafter: str) -> Recipe:
    target, _ = resolve_target(recipe.target)
    start = warm_start(drafter, target, key="--drafter")
    start.load(target)
    family = start.family
    training = recipe.training.revised(init=drafter, epochs=0, hosts=(), processes=1)
    drafters = (family, NGRAM) if NGRAM in recipe.drafters else (family,)
    recipe = recipe.revised(training=training, drafters=drafters)
    workspace = open_workspace(recipe)
    lookup = Lookup(workspace, only_reusable=True)
    saved = workspace.drafters[family]
    if not all(lookup.find(Node("extract", dataset.name)) for dataset in recipe.datasets):
        # Only the held-out samples need states, and storing them all could take terabytes.
        recipe = recipe.revised(extraction=recipe.extraction.revised(mode="online"))
    if recipe.export.engine is None:
        try:
            check_backend_can_serve(saved.family, saved.config, workspace.target, recipe.export)
        except RecipeError:
            recipe = recipe.revised(export=ExportSettings(engine="vllm"))
    return recipe
