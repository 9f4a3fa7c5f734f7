"""The way to each drafter's package. Nothing else imports one."""

import pkgutil
from collections.abc import Mapping, Sequence
from typing import Any

from draftmill.drafters.baseline import Baseline, Sides, Tokenizer
from draftmill.drafters.family import AnyFamily
from draftmill.errors import RecipeError
from draftmill.recipe import NgramSettings
from draftmill.registry import DEFAULT_FAMILY, DRAFTER_FAMILIES


def family_named(name: str) -> AnyFamily:
    if name not in DRAFTER_FAMILIES:
        raise RecipeError(f"drafters: {name} is no drafter family that this process has registered")
    family: AnyFamily = pkgutil.resolve_name(DRAFTER_FAMILIES[name])()
    return family


def family_of_saved(saved: Mapping[str, Any]) -> str:
    """Names the family that recognises a config.json. If none does, the default one will say what is wrong with it."""
    return next((name for name in DRAFTER_FAMILIES if family_named(name).recognises(saved)), DEFAULT_FAMILY)


def tune_ngram(
    settings: NgramSettings, budgets: Sequence[int], sides: Sides, datasets: Sequence[str], tokenizer: Tokenizer
) -> Baseline:
    """Finds the n-gram drafter's best settings for each budget of draft tokens, and measures them."""
    from draftmill.drafters.ngram.sweep import tune  # numba takes a second to import, which a cached run is spared.

    return tune(settings, budgets, sides, datasets, tokenizer)
