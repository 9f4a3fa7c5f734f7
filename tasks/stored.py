"""Tasks that only look at the store: for what must be there already, and for the `latest` pointer."""

from typing import Any

from prefect.states import Completed

from draftmill.errors import DataError
from draftmill.evaluation.comparison import MEASURING_STAGES
from draftmill.history.standing import Decision, decide_latest
from draftmill.recipe import DatasetSettings, reaches
from draftmill.stages.graph import nodes_to_run
from draftmill.stages.lookup import Lookup
from draftmill.stages.validate import enforce_thresholds
from draftmill.stages.workspace import Workspace
from draftmill.store.pointers import DATA, Part, move_latest, pointer_part, retire_work
from draftmill.tasks.stages import StageResult, open_all, retried_task


@retried_task("find", "{dataset.name}")
def find_stored_task(workspace: Workspace, dataset: DatasetSettings) -> Any:
    """Finds what the run needs of a dataset, and builds none of it."""
    lookup = Lookup(workspace)
    needs_states = reaches(workspace.until, "train")
    nodes = [node for node in nodes_to_run(workspace.recipe, workspace.until) if node.dataset == dataset.name]
    found = [artifact for node in nodes if (artifact := lookup.find(node)) and artifact.is_whole()]
    if len(found) < len(nodes):
        what = "whole, validated states" if needs_states else "whole generations"
        raise DataError(f"the store has no {what} for these settings; run build-data first")
    if needs_states:
        data = lookup.dataset(dataset.name)
        enforce_thresholds(data.verdicts, workspace.recipe.validation, workspace.target, data)
    return Completed(name="Cached", data=[StageResult.of(artifact, dataset.name) for artifact in found])


@retried_task("latest")
def move_latest_data_task(workspace: Workspace, stages: list[StageResult]) -> None:
    """Points at the datasets' results, and lets go of datasets that the recipe no longer has."""
    files = workspace.store.files
    name = workspace.name
    target = workspace.target
    part = Part(model=target.model, revision=target.revision)
    for stage in stages:
        part.datasets.setdefault(str(stage.dataset), {})[stage.stage] = stage.path
    move_latest(files, name, {DATA: part})
    per_dataset = {stage.stage for stage in stages}
    retire_work(files, name, lambda stage, label: stage in per_dataset and label not in part.datasets)


@retried_task("latest")
def move_latest_drafters_task(
    workspace: Workspace, stages: list[StageResult], only_if_better: bool
) -> dict[str, Decision]:
    """Points at each drafter that was measured, unless it is to stay back. Gives what was decided of each."""
    made = open_all(workspace.store, stages)
    target = workspace.target
    moved = {}
    decisions = {}
    for name in (str(stage.drafter) for stage in stages if stage.stage in MEASURING_STAGES):
        decisions[name] = decide_latest(workspace, name, made, only_if_better=only_if_better)
        if decisions[name].is_taken:
            paths = {stage.stage: stage.path for stage in stages if stage.drafter == name}
            moved[pointer_part(name)] = Part(model=target.model, revision=target.revision, stages=paths)
    move_latest(workspace.store.files, workspace.name, moved)
    return decisions
