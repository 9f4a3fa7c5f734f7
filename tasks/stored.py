"""Tasks that only look at the store: for what must be there already, and for the `latest` pointer."""

from collections import defaultdict
from typing import Any

from prefect import task
from prefect.states import Completed

from draftmill.errors import DataError
from draftmill.inspection.lookup import Lookup
from draftmill.recipe import DatasetSettings
from draftmill.stages.validate import enforce_ceilings
from draftmill.store.latest import move_latest
from draftmill.tasks.job import Job, StageResult
from draftmill.tasks.stages import task_options


@task(**task_options("find", "{dataset.name}"))
def find_dataset_task(job: Job, dataset: DatasetSettings, needs_states: bool) -> Any:
    stored = Lookup(job.recipe, job.checked).dataset(dataset)
    count, what = (4, "whole, validated states") if needs_states else (2, "whole generations")
    if len(needed := stored.artifacts[:count]) < count or not all(artifact.is_whole() for artifact in needed):
        raise DataError(f"the store has no {what} for these settings; run build-data first")
    if needs_states and (data := stored.extracted) and stored.verdicts:
        enforce_ceilings(stored.verdicts, job.recipe.validation, job.target, data)
    return Completed(name="Cached", data=[StageResult.of(artifact, dataset.name) for artifact in needed])


@task(**task_options("latest"))
def latest_task(job: Job, stages: list[StageResult]) -> None:
    """After validation, with the datasets' results; or at the end, with the drafters'."""
    parts: dict[str, dict[str, Any]] = defaultdict(lambda: {"model": job.target.model, "revision": job.target.revision})
    for stage in stages:
        if stage.dataset:
            parts["data"].setdefault("datasets", {}).setdefault(stage.dataset, {})[stage.stage] = stage.path
        else:
            parts["ngram" if stage.stage == "ngram" else "drafter"].setdefault("stages", {})[stage.stage] = stage.path
    for part, value in parts.items():
        move_latest(job.store.files, job.recipe.name, part, value)
