"""Recipes: their keys, and how they are read. See docs/reference/recipes.md."""

from draftmill.recipe.datasets import ColumnSettings, DatasetSettings
from draftmill.recipe.drafters import DrafterSettings
from draftmill.recipe.loading import load_dataset_settings, load_recipe, parse_recipe
from draftmill.recipe.schema import (
    BudgetSettings,
    EngineSettings,
    EvaluationSettings,
    ExportSettings,
    ExtractionSettings,
    GenerationSettings,
    LaunchSettings,
    NgramSettings,
    Recipe,
    TargetSettings,
    ValidationSettings,
)
from draftmill.recipe.training import SettledTraining, TrainingSettings
from draftmill.stage_names import STAGES, StageName, builds_ngram, reaches

__all__ = [
    "STAGES",
    "BudgetSettings",
    "ColumnSettings",
    "DatasetSettings",
    "DrafterSettings",
    "EngineSettings",
    "EvaluationSettings",
    "ExportSettings",
    "ExtractionSettings",
    "GenerationSettings",
    "LaunchSettings",
    "NgramSettings",
    "Recipe",
    "SettledTraining",
    "StageName",
    "TargetSettings",
    "TrainingSettings",
    "ValidationSettings",
    "builds_ngram",
    "load_dataset_settings",
    "load_recipe",
    "parse_recipe",
    "reaches",
]
