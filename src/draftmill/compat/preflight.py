"""`Checked`, which a workspace has replaced, and the released checks before a run."""

from dataclasses import dataclass
from typing import Any

from draftmill.compat.store import expected_size
from draftmill.drafters.planned import PlannedDrafter
from draftmill.drafters.warm_start import WarmStart
from draftmill.planning.disk_budget import Amount, bytes_for_training, check_disk_budget
from draftmill.planning.preflight import check_recipe
from draftmill.prompts.overlap import Benchmarks
from draftmill.prompts.templating import ChatTemplate
from draftmill.recipe import Recipe, StageName
from draftmill.registry import DEFAULT_FAMILY
from draftmill.store import Store
from draftmill.target import Shape, Target
from draftmill.workspace import Workspace, open_workspace

check_room = check_disk_budget


@dataclass(frozen=True)
class Checked:
    store: Store
    target: Target
    template: ChatTemplate
    benchmarks: Benchmarks | None
    start: WarmStart | None = None

    def fitted(self, recipe: Recipe) -> Recipe:
        """Gives the recipe with the layers that its warm start reads."""
        if self.start is None:
            return recipe
        extraction = recipe.extraction.model_copy(update={"layers": tuple(self.start.config.layers)})
        return recipe.model_copy(update={"extraction": extraction})


def to_checked(workspace: Workspace) -> Checked:
    start = workspace.starts.get(DEFAULT_FAMILY)
    return Checked(workspace.store, workspace.target, workspace.template, workspace.benchmarks, start)


def to_workspace(recipe: Recipe, checked: Checked) -> Workspace:
    starts = {DEFAULT_FAMILY: checked.start} if checked.start else {}
    return Workspace(recipe, checked.store, checked.target, checked.template, checked.benchmarks, starts)


def preflight(recipe: Recipe, until: StageName = "evaluate") -> Checked:
    return to_checked(check_recipe(recipe, until))


def open_recipe(recipe: Recipe, until: StageName = "evaluate") -> Checked:
    return to_checked(open_workspace(recipe, until))


def overruled(recipe: Recipe, start: WarmStart) -> list[str]:
    no_target: Any = None  # The notes read only the saved config.
    drafter = PlannedDrafter(start.family, start.family, recipe.training, no_target, tuple(start.config.layers), start)
    return drafter.warm_start_notes(recipe.extraction.layers)


def drafter_weights(recipe: Recipe, checked: Checked) -> int:
    return to_workspace(recipe, checked).drafters[DEFAULT_FAMILY].count_parameters()


def training_room(recipe: Recipe, checked: Checked) -> int:
    return bytes_for_training(to_workspace(recipe, checked).drafters.values())


def _states_bytes(self: Amount, shape: Shape, codec: str) -> int:
    return expected_size(self.samples, self.prompt_tokens, self.output_tokens, shape.hidden_size, codec)


# On the class itself, since today's code makes the amounts that released calls return.
Amount.states_bytes = _states_bytes  # type: ignore[attr-defined]
