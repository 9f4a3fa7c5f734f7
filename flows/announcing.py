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
from prefect.client.schemas.filters import ArtifactFilter

from draftmill.errors import RecipeError, StoreError, first_line
from draftmill.evaluation.benchmark_scores import describe_rows
from draftmill.evaluation.comparison import describe_tau, title_of
from draftmill.evaluation.results import BenchmarkScores
from draftmill.flows.result import RunResult
from draftmill.history.stored_runs import SHORT_ID, differing_settings, stored_runs
from draftmill.report.build import PAGE_FILE
from draftmill.report.rendering import artifact_key, as_code, as_inline
from draftmill.stages.workspace import Workspace
from draftmill.tasks.report import write_report_task
from draftmill.tasks.stages import StageResult

logger = logging.getLogger(__name__)

_SHOWN_RUNS = 10


def announce_result(workspace: Workspace, result: RunResult) -> str:
    """Writes the report, and gives its address."""
    commands = result.recommendation.commands if result.recommendation else result.serve_commands
    task = write_report_task.submit(workspace, result.stages, commands, None, result.recommended_command, result.advice)
    report = task.result()
    taus = ", ".join(
        f"{title_of(name)} {describe_tau(each)}" for name, each in result.evaluation.items() if each["tau"]
    )
    facts = {
        "Benchmarks": "\n".join(map(_scores, result.benchmarks)),
        "Acceptance length": taus,
        "Recommendation": result.advice,
        "Drafter": result.recommended_folder,
        "Serve": result.recommended_command,
        "Report": f"{report.uri}/{PAGE_FILE}",
    }
    lines = {label: text for label, text in facts.items() if text}
    for label, text in lines.items():
        get_run_logger().info("%s: %s", label, text)
    history = []
    with suppress(StoreError, RecipeError):  # Another run's artifact may be of a newer format or an unknown family.
        history = _history(workspace)
    summary = f"τ: {taus}" if taus else f"Stopped after {result.stages[-1].stage}"
    summary += "".join(f"; {changes}" for path, changes, _ in history if path in {s.path for s in result.stages})
    earlier = {"The store's newest drafters": "\n".join(line for *_, line in history)} if history else {}
    _show(workspace, summary, lines | _samples(result.stages) | earlier, task.task_run_id)
    return lines["Report"]


def announce_failure(workspace: Workspace, stages: list[StageResult], failure: str) -> str:
    """Writes the report, and gives its address."""
    task = write_report_task.submit(workspace, stages, {}, failure)
    page = f"{task.result().uri}/{PAGE_FILE}"
    _show(workspace, "Failed", {"The run failed": failure, "Report": page}, task.task_run_id)
    return page


def _show(workspace: Workspace, summary: str, facts: Mapping[str, str], task_run_id: UUID) -> None:
    try:
        with get_client(sync_client=True) as client:
            details = client.read_artifacts(artifact_filter=ArtifactFilter(task_run_id={"any_": [task_run_id]}))
        details.sort(key=lambda each: str(each.created))
        links = [f"- [{each.description}](../artifact/{each.id})" for each in details]
        # A code block does not wrap. The recommendation holds no text of a user's but drafters' names.
        shown = {label: (as_inline if label == "Recommendation" else as_code)(text) for label, text in facts.items()}
        page = "".join(f"**{label}**\n\n{text}\n\n" for label, text in shown.items()) + "\n".join(links)
        key = artifact_key(f"result-{workspace.name}")
        create_markdown_artifact(page, key=key, description=as_code(summary))
    except Exception as error:  # The page has it all, and days of work should not end as a failure for this.
        logger.warning("The result did not reach the Prefect UI: %s", first_line(error))


def _scores(benchmark: BenchmarkScores) -> str:
    lines = [describe_rows(benchmark)]
    for name, overall in benchmark["drafters"].items():
        parts = {"overall": overall, **overall["by_category"]}.items()
        lines.append(
            f"{title_of(name)} τ: " + ", ".join(f"{key} {each['tau']:.2f}" for key, each in parts if each["tau"])
        )
    return "\n".join(lines)


def _samples(stages: Sequence[StageResult]) -> dict[str, str]:
    counted = [f"{s.stage} {s.dataset}: {s.new:,} new, {s.rows - s.new:,} reused" for s in stages if s.new is not None]
    return {"Samples": "\n".join(counted)} if counted else {}


def _history(workspace: Workspace) -> list[tuple[str, str, str]]:
    """Gives each drafter's path, what changed since the one of its family before it, and a line for the card."""
    runs = [run for run in stored_runs(workspace.store) if not run.is_copy]
    history = []
    for index, run in enumerate(runs[:_SHOWN_RUNS]):
        changes = f"the first {run.family_name}"
        if before := next((other for other in runs[index + 1 :] if other.family_name == run.family_name), None):
            own, _ = differing_settings([run, before])
            changes = "changed " + (", ".join(f"{key}={json.dumps(value)}" for key, value in own.items()) or "the data")
        tau = f"{run.results['tau']:.2f}" if run.results else "   -"
        history.append((run.trained.path, changes, f"{run.id[:SHORT_ID]}  {run.family_name:<7} τ {tau}  {changes}"))
    return history
