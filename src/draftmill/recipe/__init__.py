"""Recipes: their keys, and how they are read. See docs/recipes.md."""

from draftmill.recipe.loading import load_recipe, parse_recipe
from draftmill.recipe.schema import (
    DatasetSettings,
    EngineSettings,
    EvaluationSettings,
    ExtractionSettings,
    GenerationSettings,
    LaunchSettings,
    Recipe,
    TargetSettings,
    TrainingSettings,
    ValidationSettings,
)
from draftmill.recipe.stage_names import STAGES, StageName, reaches

__all__ = [
    "STAGES",
    "DatasetSettings",
    "EngineSettings",
    "EvaluationSettings",
    "ExtractionSettings",
    "GenerationSettings",
    "LaunchSettings",
    "Recipe",
    "StageName",
    "TargetSettings",
    "TrainingSettings",
    "ValidationSettings",
    "load_recipe",
    "parse_recipe",
    "reaches",
]
