"""The task that writes the report."""

from typing import Any

from prefect import task

from draftmill.lookup import Lookup
from draftmill.report.build import write_report
from draftmill.stages.graph import all_nodes
from draftmill.tasks.results import StageResult, open_all
from draftmill.tasks.stages import finished, task_options
from draftmill.workspace import Workspace


@task(**task_options("report"))
def write_report_task(
    workspace: Workspace,
    stages: list[StageResult],
    serve_commands: dict[str, str],
    failure: str | None,
    command: str | None = None,
) -> Any:
    """A stage that passes a threshold commits its artifact and then fails, so the store knows more than `stages`."""
    results = open_all(workspace.store, stages)
    # A run that got its datasets from the store may have other weights' generations.
    lookup = Lookup(workspace, as_a_run_would=True, keep_answers=True if stages else None, known=results)
    data = {node: found for node in all_nodes(workspace.recipe, []) if node.dataset and (found := lookup.find(node))}
    made = write_report(workspace, data | results, serve_commands=serve_commands, failure=failure, command=command)
    return finished(made)
