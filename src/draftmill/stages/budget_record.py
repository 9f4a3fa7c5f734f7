"""What a recipe's budget has chosen and spent. Every command reads the recipe as that choice has filled it in."""

from typing import Any

from pydantic import BaseModel, Field

from draftmill.errors import DamagedRecordError
from draftmill.recipe import BudgetSettings, Recipe
from draftmill.runtime.hashing import digest
from draftmill.stages.recipe_names import name_in
from draftmill.store import Store
from draftmill.store.pointers import RECIPES_FOLDER, Record
from draftmill.target import Target


class Supply(BaseModel):
    """Says what a dataset can give. Lengths are means, in tokens."""

    prompts: int
    prompt_length: float
    answer_length: float
    text_length: float
    """This is the length of the source's own answers."""
    share_with_text: float = 1


class Pace(BaseModel):
    """Says how long this engine takes, in seconds."""

    generated_token: float
    read_token: float
    """This is for extracting and validating it."""
    start: float = 0
    lone_token: float = 0
    """This is for a token of an answer that has the engine to itself."""


class Choice(BaseModel):
    gpu_hours: float
    position: float
    """From 0 to 1, ever more of the prompts are read. From 1 to 2, the target answers ever more of them."""
    prompts: int
    datasets: dict[str, dict[str, Any]]
    """These are the keys that each dataset gets."""
    is_data_settled: bool = False
    training: dict[str, dict[str, Any]] | None = None
    """These are the keys that each drafter gets, once its speed has been measured."""

    def applied_to(self, recipe: Recipe) -> Recipe:
        """Gives the recipe with these keys, and with no budget. A key that a drafter sets itself stays."""
        datasets = tuple(each.revised(**self.datasets[each.name]) for each in recipe.datasets)
        is_open = {each.name for each in recipe.trained_drafters if each.training.epochs is None}
        training = {name: keys for name, keys in (self.training or {}).items() if name in is_open}
        return recipe.revised(datasets=datasets, budget=BudgetSettings()).with_training(training)


class BudgetRecord(Record):
    """Budgets of all sizes share one record, so that a larger one builds on the work of a smaller."""

    spent_gpu_hours: float = 0
    choices: list[Choice] = Field(default_factory=list)
    supplies: dict[str, Supply] = Field(default_factory=dict)
    pace: Pace | None = None
    sources: str = ""
    """This identifies the sources that the supplies were counted in."""
    answered_up_to: float = 0
    read_up_to: float = 0
    """These are the highest positions whose answers, and whose states, a round has finished."""

    def choice_for(self, gpu_hours: float | None) -> Choice | None:
        return next((choice for choice in self.choices if choice.gpu_hours == gpu_hours), None)


def record_path(store: Store, recipe: Recipe, target: Target) -> str:
    """Other weights, datasets or answers share no work with these, and so start a budget of their own."""
    datasets = [
        each.model_dump(mode="json", exclude_defaults=True, exclude={"weight", "max_rejected"})
        for each in recipe.datasets
    ]
    generation = recipe.generation.model_dump(mode="json", exclude_defaults=True, exclude={"keep_answers"})
    return f"{RECIPES_FOLDER}/{name_in(store, recipe)}/budgets/{digest(target.revision, datasets, generation)}.json"


def read_record(store: Store, path: str) -> BudgetRecord:
    try:
        return BudgetRecord.read(store.files, path) or BudgetRecord()
    except DamagedRecordError:
        raise DamagedRecordError(
            f"{store.files.uri(path)} is damaged. Delete it: the budget then counts from 0, and stored work is kept"
        ) from None


def as_chosen(store: Store, recipe: Recipe, target: Target) -> Recipe:
    """Gives the recipe as its budget has filled it in, or as it is if no run has chosen yet."""
    if recipe.budget.gpu_hours is None:
        return recipe
    choice = read_record(store, record_path(store, recipe, target)).choice_for(recipe.budget.gpu_hours)
    return choice.applied_to(recipe) if choice else recipe
