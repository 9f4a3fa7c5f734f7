"""Tasks that only look at the store: for what must be there already, and for the `latest` pointer."""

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
def find_dataset_task(job: Job, dataset: DatasetSettings) -> Any:
    stored = Lookup(job.recipe, job.checked).dataset(dataset)
    data = stored.extracted
    if data is None or stored.verdicts is None or not all(artifact.is_whole() for artifact in stored.artifacts):
        raise DataError("the store has no whole, validated states for these settings; run build-data first")
    enforce_ceilings(stored.verdicts, job.recipe.validation, job.target, data)
    return Completed(name="Cached", data=[StageResult.of(artifact, dataset.name) for artifact in stored.artifacts])


@task(**task_options("latest"))
def latest_task(job: Job, stages: list[StageResult]) -> None:
    """After validation, with the datasets' results; or after evaluation, with the drafter's."""
    value: dict[str, Any] = {"model": job.target.model, "revision": job.target.revision}
    for stage in stages:
        paths = (
            value.setdefault("datasets", {}).setdefault(stage.dataset, {})
            if stage.dataset
            else value.setdefault("stages", {})
        )
        paths[stage.stage] = stage.path
    move_latest(job.store.files, job.recipe.name, "data" if "datasets" in value else "drafter", value)
