"""The recipe that measures a saved drafter: a warm start from it, with no epochs."""

from draftmill.errors import RecipeError
from draftmill.inspection.lookup import Lookup
from draftmill.recipe import ExportSettings, Recipe
from draftmill.stages.export import check_exportable
from draftmill.stages.preflight import open_recipe


def recipe_for_saved_drafter(recipe: Recipe, drafter: str) -> Recipe:
    training = recipe.training.model_copy(update={"init": drafter, "epochs": 0, "hosts": (), "processes": 1})
    drafters = ("eagle3", *(name for name in recipe.drafters if name != "eagle3"))
    recipe = recipe.model_copy(update={"training": training, "drafters": drafters})
    lookup = Lookup(recipe, open_recipe(recipe), keep_answers=recipe.generation.keep_answers)
    assert lookup.checked.start
    if not all(lookup.from_prompts(d.name, lookup.prompts(d)).states for d in recipe.datasets):
        # Only the held-out samples need states, and storing them all could take terabytes.
        recipe = recipe.model_copy(update={"extraction": recipe.extraction.model_copy(update={"mode": "online"})})
    if recipe.export.engine is None:
        try:
            check_exportable(lookup.checked.start.config, lookup.checked.target, recipe.export)
        except RecipeError:
            recipe = recipe.model_copy(update={"export": ExportSettings(engine="vllm")})
    return recipe
