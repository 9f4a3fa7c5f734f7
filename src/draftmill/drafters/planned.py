"""A recipe's trained drafter, fitted to the target and to the amount of data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from pydantic import BaseModel, ValidationError

from draftmill.drafters.family import AnyFamily, TrainingCost
from draftmill.drafters.hyperparameters import TOKENS, Hyperparameters, for_warm_start, shared_defaults
from draftmill.drafters.registry import family_named
from draftmill.drafters.warm_start import WarmStart, load_start
from draftmill.errors import RecipeError
from draftmill.recipe import SettledTraining, TrainingSettings
from draftmill.recipe.drafters import TrainedDrafter
from draftmill.target import Target, defaults


@dataclass(frozen=True)
class PlannedDrafter:
    name: str
    family_name: str
    settings: TrainingSettings
    """These are as the recipe gives them."""
    target: Target
    layers: tuple[int, ...]
    start: WarmStart | None = None
    tokens: int = TOKENS[-1]
    """The output tokens that it trains on. Until those are known, it is planned for much data."""
    options: BaseModel | None = None
    """The family's own keys."""

    @classmethod
    def of(cls, entry: TrainedDrafter, target: Target, offered: Sequence[int] | None, start: WarmStart | None) -> Self:
        """Settles the layers: a warm start's, or the entry's own, or the family's choice among those `offered`."""
        key = f"drafters.{entry.name}.layers" if entry.layers else "extraction.layers"
        offered = entry.layers or offered
        if not start:
            defaults.check_in_range(offered or (), target.shape, key)
        try:
            layers = start.config.layers if start else _choose_layers(entry, target, offered)
        except RecipeError as error:
            raise RecipeError(f"{key}: {error}") from None
        options = _checked_options(entry)
        return cls(entry.name, entry.family, entry.training, target, tuple(layers), start, options=options)

    @property
    def family(self) -> AnyFamily:
        return family_named(self.family_name)

    def for_data(self, output_tokens: int) -> Self:
        """Plans it for datasets whose answers have that many tokens, the held-out ones included."""
        trained_share = (1 - defaults.held_out(self.settings, self.target.shape)) * self.settings.share
        return replace(self, tokens=round(trained_share * output_tokens))

    @cached_property
    def chosen(self) -> dict[str, Any]:
        """Gives the value of each `training` key that the recipe leaves to the rules."""
        shape = self.target.shape
        saved = self.start.config if self.start else None
        rules = shared_defaults(self.settings, shape, self.tokens)
        rules |= self.family.defaults(self.settings, shape, self.tokens, saved)
        if self.start:
            rules = for_warm_start(rules)
        return {key: value for key, value in rules.items() if getattr(self.settings, key) is None}

    @cached_property
    def settled(self) -> SettledTraining:
        """Gives all its settings, with no more processes than a step has micro-batches, since the rest would only
        wait."""
        fields = self.settings.model_dump(exclude_unset=True) | self.chosen
        processes = min(self.settings.processes, fields["accumulation"])
        hosts = self.settings.hosts[: fields["accumulation"] // processes - 1]
        return SettledTraining.model_validate(
            fields | {"processes": processes, "hosts": hosts, "options": self.options}
        )

    @cached_property
    def config(self) -> Any:
        if self.start:
            return self.start.config
        return self.family.for_target(self.family.configure(self.settled, self.target.shape, self.layers), self.target)

    @cached_property
    def hyperparameters(self) -> Hyperparameters:
        filled = self.family.hyperparameters(self.settled, self.target.shape, self.config)
        return replace(filled, init=self.start.revision if self.start else None)

    @property
    def training_cost(self) -> TrainingCost:
        return self.family.training_cost(self.config, self.hyperparameters, self.target.shape)

    def count_parameters(self) -> int:
        with torch.device("meta"):
            return sum(parameter.numel() for parameter in self.family.new_model(self.config).parameters())

    def load_start(self) -> Any:
        """Loads the saved drafter that training starts from, or gives None."""
        init = self.settings.init
        start = self.start
        return load_start(init, start.revision, self.target, self.family_name) if init and start else None

    def warm_start_notes(self, given_layers: Sequence[int] | None, key: str = "extraction.layers") -> list[str]:
        """Lists what a user should know of how the saved drafter was taken."""
        if self.start is None:
            return []
        notes = self.family.overruled_keys(self.config, self.settings, self.start.model)
        if given_layers and tuple(given_layers) != self.layers:
            notes.insert(0, f"{key} is {self.layers}, as in {self.start.model}, and not {given_layers}")
        return [*notes, self.start.doubt] if self.start.doubt else notes


def _choose_layers(entry: TrainedDrafter, target: Target, offered: Sequence[int] | None) -> Sequence[int]:
    family = family_named(entry.family)
    layers = family.choose_layers(target.shape, offered)
    if entry.layers and tuple(layers) != entry.layers:
        raise RecipeError(f"{family.title} reads {len(layers)} layers, not {len(entry.layers)}")
    if offered and not set(layers) <= set(offered):
        raise RecipeError(
            f"{family.title} reads {len(layers)} layers, by default {list(layers)}. Include those, give "
            f"{len(layers)} others, or choose its own in drafters.{entry.name}.layers"
        )
    return layers


def _checked_options(entry: TrainedDrafter) -> BaseModel | None:
    family = family_named(entry.family)
    known = family.options_type.model_fields if family.options_type else {}
    key = f"drafters.{entry.name}.options"
    for name in entry.options:
        if name not in known:
            raise RecipeError(f"{key}: {family.title} has no option {name:.64}; it has {', '.join(known) or 'none'}")
    try:
        return family.options_type.model_validate(entry.options) if family.options_type else None
    except ValidationError as error:
        first = error.errors()[0]
        raise RecipeError(f"{'.'.join(map(str, [key, *first['loc']]))}: {first['msg']}") from None
