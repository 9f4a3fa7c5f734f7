"""Recipes: their keys, and how they are read. See docs/recipes.md."""

from draftmill.recipe.datasets import ColumnSettings, DatasetSettings
from draftmill.recipe.loading import load_dataset_settings, load_recipe, parse_recipe
from draftmill.recipe.schema import (
    EngineSettings,
    EvaluationSettings,
    ExportSettings,
    ExtractionSettings,
    GenerationSettings,
    LaunchSettings,
    NgramSettings,
    Recipe,
    TargetSettings,
    TrainingSettings,
    ValidationSettings,
)
from draftmill.recipe.stage_names import STAGES, StageName, builds_ngram, reaches

__all__ = [
    "STAGES",
    "ColumnSettings",
    "DatasetSettings",
    "EngineSettings",
    "EvaluationSettings",
    "ExportSettings",
    "ExtractionSettings",
    "GenerationSettings",
    "LaunchSettings",
    "NgramSettings",
    "Recipe",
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
