"""Tasks that only look at the store: for what must be there already, and for the `latest` pointer."""

from collections import defaultdict
from typing import Any

from prefect import task
from prefect.states import Completed

from draftmill.errors import DataError
from draftmill.experiments.standing import why_kept_back
from draftmill.lookup import Lookup
from draftmill.recipe import DatasetSettings, reaches
from draftmill.stages.graph import GRAPH, nodes_to_run
from draftmill.stages.validate import enforce_thresholds
from draftmill.store.latest import DATA, Part, move_latest, pointer_part
from draftmill.store.recipes import retire_work
from draftmill.tasks.results import StageResult, open_all
from draftmill.tasks.stages import task_options
from draftmill.workspace import Workspace


@task(**task_options("find", "{dataset.name}"))
def find_stored_task(workspace: Workspace, dataset: DatasetSettings) -> Any:
    """Finds what the run needs of a dataset, and builds none of it."""
    lookup, needs_states = Lookup(workspace), reaches(workspace.until, "train")
    nodes = [node for node in nodes_to_run(workspace.recipe, workspace.until) if node.dataset == dataset.name]
    found = [artifact for node in nodes if (artifact := lookup.find(node)) and artifact.is_whole()]
    if len(found) < len(nodes):
        what = "whole, validated states" if needs_states else "whole generations"
        raise DataError(f"the store has no {what} for these settings; run build-data first")
    if needs_states:
        data = lookup.dataset(dataset.name)
        enforce_thresholds(data.verdicts, workspace.recipe.validation, workspace.target, data)
    return Completed(name="Cached", data=[StageResult.of(artifact, dataset.name) for artifact in found])


@task(**task_options("latest"))
def move_latest_task(workspace: Workspace, stages: list[StageResult]) -> None:
    """Points at the datasets' results, or at the drafters'. Each drafter has a part of the pointer."""
    target = workspace.target
    parts: dict[str, Part] = defaultdict(lambda: Part(model=target.model, revision=target.revision))
    for stage in stages:
        if stage.drafter:
            parts[pointer_part(stage.drafter)].stages[stage.stage] = stage.path
        else:
            parts[DATA].datasets.setdefault(str(stage.dataset), {})[stage.stage] = stage.path
    files, name = workspace.store.files, workspace.name
    move_latest(files, name, parts)
    if DATA in parts:
        per_dataset = {stage.name for stage in GRAPH.values() if stage.per == "dataset"}
        retire_work(files, name, lambda stage, label: stage in per_dataset and label not in workspace.recipe.weights)


@task(**task_options("compare with the latest"))
def keep_back_task(
    workspace: Workspace, stages: list[StageResult], drafters: list[str], only_if_better: bool
) -> dict[str, str]:
    """Gives those of the run's `drafters` that are not to become the latest, each with the reason."""
    made = open_all(workspace.store, stages)
    reasons = {name: why_kept_back(workspace, name, made, only_if_better=only_if_better) for name in drafters}
    return {name: reason for name, reason in reasons.items() if reason}
