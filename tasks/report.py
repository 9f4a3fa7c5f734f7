"""The task that writes the report, and shows it in the Prefect UI."""

import json
import logging
from typing import Any

from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import ArtifactCreate
from prefect.runtime import task_run

from draftmill.errors import first_line
from draftmill.report.build import ui_artifacts, write_report
from draftmill.stages.graph import all_nodes
from draftmill.stages.lookup import Lookup
from draftmill.stages.workspace import Workspace
from draftmill.tasks.stages import StageResult, finished, open_all, retried_task

logger = logging.getLogger(__name__)


@retried_task("report")
def write_report_task(
    workspace: Workspace,
    stages: list[StageResult],
    serve_commands: dict[str, str],
    failure: str | None,
    command: str | None = None,
    advice: str | None = None,
) -> Any:
    """A stage that passes a threshold commits its artifact and then fails, so the store knows more than `stages`."""
    results = open_all(workspace.store, stages)
    # A run that got its datasets from the store may have other weights' generations.
    lookup = Lookup(workspace, only_reusable=True, keep_answers=True if stages else None, known=results)
    data = {node: found for node in all_nodes(workspace.recipe, []) if node.dataset and (found := lookup.find(node))}
    made = write_report(
        workspace, data | results, serve_commands=serve_commands, failure=failure, command=command, advice=advice
    )
    try:
        # Without the flow run's id, so that they stay off its page. Its one card links to them.
        with get_client(sync_client=True) as client:
            for each in ui_artifacts(made):
                shown = json.dumps(each["data"]) if each["type"] == "table" else each["data"]
                client.create_artifact(ArtifactCreate(**each | {"data": shown}, task_run_id=task_run.id))
    except Exception as error:  # The page has it all, and days of work should not end as a failure for this.
        logger.warning("The report did not reach the Prefect UI: %s", first_line(error))
    return finished(made)
