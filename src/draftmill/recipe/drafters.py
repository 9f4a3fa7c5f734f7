"""The entries of `drafters`: a name alone, or a mapping that gives a trained drafter settings of its own."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import AfterValidator, Field, TypeAdapter, field_validator

from draftmill.recipe.base import Settings, as_list
from draftmill.recipe.training import TrainingSettings
from draftmill.registry import DRAFTER_FAMILIES, NGRAM

_SPLIT_KEYS = ("held_out", "exclude", "keep_cut_off")


def _rising(layers: tuple[int, ...]) -> tuple[int, ...]:
    if not layers or sorted(set(layers)) != list(layers):
        raise ValueError("give different layers in rising order")
    return layers


Layers = Annotated[tuple[int, ...], AfterValidator(_rising)]


class DrafterSettings(Settings):
    """One trained drafter."""

    name: str = Field(pattern=r"^\w[\w-]{0,63}$")
    """Up to 64 letters, digits, `_` and `-`.

    It names the drafter in the results, and in `--set drafters.NAME.training.seed=1`.
    """
    family: str | None = None
    """One of the trained families, or one that you have registered. By default it is the name."""
    layers: Layers | None = None
    """The target's layers that it reads.

    By default its family chooses among `extraction.layers`. A warm start brings its own.
    """
    training: dict[str, Any] = Field(default_factory=dict)
    """The keys of `training` that differ for this drafter.

    All drafters share `held_out`, `exclude` and `keep_cut_off`.
    """

    options: dict[str, Any] = Field(default_factory=dict)
    """The keys that a family from outside draftmill has of its own."""

    @field_validator("training")
    @classmethod
    def _same_split_for_all(cls, training: dict[str, Any]) -> dict[str, Any]:
        if key := next((key for key in _SPLIT_KEYS if key in training), None):
            raise ValueError(f"set {key} under the recipe's own training, so that drafters are measured on one set")
        return training


class TrainedDrafter(Settings):
    """An entry of `drafters`, with what it takes from the rest of the recipe filled in."""

    name: str
    family: str
    layers: Layers | None
    training: TrainingSettings
    options: dict[str, Any] = Field(default_factory=dict)


def parse_entries(value: Any) -> tuple[str | DrafterSettings, ...]:
    """Checks the list. A name alone stays a string."""
    entries: list[str | DrafterSettings] = []
    for index, given in enumerate(as_list(value)):
        entry = given["name"] if isinstance(given, dict) and list(given) == ["name"] else given
        if not isinstance(entry, str):  # Checked under its name, so that an error's location has that.
            label = str(entry.get("name", index) if isinstance(entry, dict) else index)
            entry = TypeAdapter(dict[str, DrafterSettings]).validate_python({label: entry})[label]
            if entry.name == NGRAM:
                raise ValueError("ngram is not trained; its keys are in the recipe's ngram section")
        if entry != NGRAM and (family := _family_of(entry)) not in DRAFTER_FAMILIES:
            raise ValueError(
                f"{family:.64} is no drafter family; those known are {', '.join([*DRAFTER_FAMILIES, NGRAM])}"
            )
        if entry not in entries:
            entries.append(entry)
    names = [entry if isinstance(entry, str) else entry.name for entry in entries]
    if not names:
        raise ValueError("list at least one drafter")
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise ValueError(f"two drafters are named {repeated}")
    return tuple(entries)


def fill_in(entries: Sequence[str | DrafterSettings], training: TrainingSettings) -> list[TrainedDrafter]:
    """Gives each trained drafter the recipe's `training`, under its own keys."""
    fields = {}
    for entry in entries:
        if entry != NGRAM:
            own = DrafterSettings(name=entry) if isinstance(entry, str) else entry
            merged = training.model_dump(exclude_unset=True) | own.training if own.training else training
            fields[own.name] = {
                "name": own.name,
                "family": _family_of(own),
                "layers": own.layers,
                "training": merged,
                "options": own.options,
            }
    return list(TypeAdapter(dict[str, TrainedDrafter]).validate_python(fields).values())


def _family_of(entry: str | DrafterSettings) -> str:
    return entry if isinstance(entry, str) else entry.family or entry.name
