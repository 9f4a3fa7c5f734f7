"""A run's result in the Prefect UI: its last log lines, and one card whose history compares runs.

The UI orders a run's cards by their random ids. So the run keeps only this one, which links to the report's tables and
plots, and those belong to the report's task alone.
"""

import json
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from uuid import UUID

from prefect import get_run_logger
from prefect.artifacts import create_markdown_artifact
from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import ArtifactCreate

from draftmill.errors import RecipeError, StoreError, first_line
from draftmill.evaluation.comparison import title_of
from draftmill.experiments.stored_runs import SHORT_ID, differing_settings, stored_runs
from draftmill.flows.result import RunResult
from draftmill.report.build import PAGE_FILE, ui_artifacts
from draftmill.report.rendering import artifact_key, as_code
from draftmill.store import Artifact
from draftmill.tasks.report import write_report_task
from draftmill.tasks.results import StageResult
from draftmill.workspace import Workspace

logger = logging.getLogger(__name__)


def announce_result(workspace: Workspace, result: RunResult) -> str:
    """Writes the report, and gives its address."""
    commands = result.recommendation.commands if result.recommendation else result.serve_commands
    task = write_report_task.submit(workspace, result.stages, commands, None, result.recommended_command)
    report = workspace.store.open(task.result().path)
    taus = ", ".join(f"{title_of(name)} {tau:.2f}" for name, tau in result.acceptance.items() if tau)
    facts = {
        "Acceptance length": taus,
        "Recommendation": result.advice,
        "Drafter": result.recommended_folder,
        "Serve": result.recommended_command,
        "Report": f"{report.uri}/{PAGE_FILE}",
    }
    lines = {label: text for label, text in facts.items() if text}
    for label, text in lines.items():
        get_run_logger().info("%s: %s", label, text)
    changes = {}
    with suppress(StoreError, RecipeError):  # Another run's artifact may be of a newer format or an unknown family.
        changes = _changes(workspace, result.stages)
    summary = "; ".join([f"τ: {taus}" if taus else f"Stopped after {result.stages[-1].stage}", *changes.values()])
    _show(workspace, summary, lines | changes | _samples(result.stages), report, task.task_run_id)
    return lines["Report"]


def announce_failure(workspace: Workspace, stages: list[StageResult], failure: str) -> str:
    """Writes the report, and gives its address."""
    task = write_report_task.submit(workspace, stages, {}, failure)
    report = workspace.store.open(task.result().path)
    page = f"{report.uri}/{PAGE_FILE}"
    _show(workspace, "Failed", {"The run failed": failure, "Report": page}, report, task.task_run_id)
    return page


def _show(workspace: Workspace, summary: str, facts: Mapping[str, str], report: Artifact, task_run_id: UUID) -> None:
    try:
        links = []
        with get_client(sync_client=True) as client:
            for each in ui_artifacts(report):
                data = json.dumps(each["data"]) if each["type"] == "table" else each["data"]
                made = client.create_artifact(ArtifactCreate(**each | {"data": data}, task_run_id=task_run_id))
                links.append(f"- [{each['description']}](../artifact/{made.id})")
        page = "".join(f"**{label}**\n\n{as_code(text)}\n\n" for label, text in facts.items()) + "\n".join(links)
        key = artifact_key(f"result-{workspace.recipe.name}")
        create_markdown_artifact(page, key=key, description=as_code(summary))
    except Exception as error:  # The page has it all, and days of work should not end as a failure for this.
        logger.warning("The result did not reach the Prefect UI: %s", first_line(error))


def _samples(stages: Sequence[StageResult]) -> dict[str, str]:
    counted = [f"{s.stage} {s.dataset}: {s.new:,} new, {s.rows - s.new:,} reused" for s in stages if s.new is not None]
    return {"Samples": "\n".join(counted)} if counted else {}


def _changes(workspace: Workspace, stages: Sequence[StageResult]) -> dict[str, str]:
    """Says how each trained drafter's settings differ from those of the one of its family that was trained before."""
    trained = {stage.path: str(stage.drafter) for stage in stages if stage.stage == "train"}
    runs, changes = stored_runs(workspace.store) if trained else [], {}
    for index, run in enumerate(runs):
        earlier = (other for other in runs[index + 1 :] if other.family_name == run.family_name and not other.is_copy)
        if run.trained.path in trained and (before := next(earlier, None)):
            own, _ = differing_settings([run, before])
            listed = ", ".join(f"{key}={json.dumps(value)}" for key, value in own.items()) or "other data"
            changes[f"Changed for {title_of(trained[run.trained.path])}"] = f"since {before.id[:SHORT_ID]}, {listed}"
    return changes
