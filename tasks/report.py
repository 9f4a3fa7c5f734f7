"""The task that writes the report, and shows it in the Prefect UI."""

import logging
from typing import Any

from prefect import task
from prefect.artifacts import create_image_artifact, create_markdown_artifact, create_table_artifact

from draftmill.errors import first_line
from draftmill.inspection.lookup import Lookup
from draftmill.report.build import report, ui_artifacts
from draftmill.tasks.job import Job, StageResult
from draftmill.tasks.stages import finished, task_options

logger = logging.getLogger(__name__)

_CREATE: dict[str, Any] = {
    "table": create_table_artifact,
    "image": create_image_artifact,
    "markdown": create_markdown_artifact,
}


@task(**task_options("report"))
def report_task(job: Job, stages: list[StageResult], serve_commands: dict[str, str], failure: str | None) -> Any:
    """A stage that passes a ceiling commits its artifact and then fails, so the store knows more than `stages`."""
    # A run that got its datasets from the store, or that keeps answers, may have other weights' generations.
    lookup = Lookup(job.recipe, job.checked, keep_answers=bool(stages) or job.recipe.generation.keep_answers)
    tokenized = {stage.dataset: job.open(stage) for stage in stages if stage.stage == "tokenize"}
    datasets = [
        lookup.from_prompts(dataset.name, tokenized.get(dataset.name) or lookup.prompts(dataset))
        for dataset in job.recipe.datasets
    ]
    shared = [job.open(stage) for stage in stages if stage.dataset is None]
    made = report(lookup, datasets, shared, serve_commands=serve_commands, failure=failure)
    try:
        for artifact in ui_artifacts(made):
            _CREATE[artifact["type"]](artifact["data"], key=artifact["key"], description=artifact["description"])
    except Exception as error:  # The page has it all, and days of work should not end as a failure for this.
        logger.warning("The report did not reach the Prefect UI: %s", first_line(error))
    return finished(made)
