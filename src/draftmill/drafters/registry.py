"""The way to each drafter's package. Nothing else imports one."""

import pkgutil
from collections.abc import Mapping, Sequence
from typing import Any

from draftmill.drafters.baseline import Baseline, Sides, Tokenizer
from draftmill.drafters.family import AnyFamily
from draftmill.errors import DrafterFormatError, RecipeError
from draftmill.recipe import NgramSettings
from draftmill.registry import DRAFTER_FAMILIES


def family_named(name: str) -> AnyFamily:
    if name not in DRAFTER_FAMILIES:
        raise RecipeError(f"drafters: {name} is no drafter family that this process has registered")
    family: AnyFamily = pkgutil.resolve_name(DRAFTER_FAMILIES[name])()
    return family


def family_of_saved(saved: Mapping[str, Any]) -> str:
    """Names the family that recognises a config.json."""
    families = {name: family_named(name) for name in DRAFTER_FAMILIES}
    for name, family in families.items():
        if family.recognises(saved):
            return name
    own = saved.get("speculators_model_type") or saved.get("architectures")
    own = own[0] if isinstance(own, list) and own else own
    known = ", ".join(each for family in families.values() for each in family.saved_classes())
    raise DrafterFormatError(f"its architecture is {own!s:.80}, and those known are {known}")


def tune_ngram(
    settings: NgramSettings, budgets: Sequence[int], sides: Sides, datasets: Sequence[str], tokenizer: Tokenizer
) -> Baseline:
    """Finds the n-gram drafter's best settings for each budget of draft tokens, and measures them."""
    from draftmill.drafters.ngram.sweep import tune  # numba takes a second to import, which a cached run is spared.

    return tune(settings, budgets, sides, datasets, tokenizer)
