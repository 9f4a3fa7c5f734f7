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
from draftmill.evaluation.counts import tau_interval
from draftmill.evaluation.results import BenchmarkScores
from draftmill.flows.report_pages import offer_report
from draftmill.flows.result import RunResult
from draftmill.history.standing import Decision, standing
from draftmill.history.stored_runs import SHORT_ID, StoredRun, differing_settings, stored_runs
from draftmill.registry import NGRAM
from draftmill.report.build import PAGE_FILE
from draftmill.report.rendering import artifact_key, as_code, as_inline, as_plain
from draftmill.samples.stats import training_stats
from draftmill.stages.workspace import Workspace
from draftmill.store.pointers import read_latest
from draftmill.tasks.report import write_report_task
from draftmill.tasks.stages import StageResult

logger = logging.getLogger(__name__)

_SHOWN_RUNS = 10


def announce_result(workspace: Workspace, result: RunResult, decisions: Mapping[str, Decision]) -> str:
    """Writes the report, and gives its address."""
    commands = result.recommendation.commands if result.recommendation else result.serve_commands
    task = write_report_task.submit(workspace, result.stages, commands, None, result.recommended_command, result.advice)
    report = task.result()
    taus = ", ".join(
        f"{title_of(name)} {describe_tau(each)}" for name, each in result.evaluation.items() if each["tau"]
    )
    facts = {
        "Benchmarks": "\n".join(map(_scores, result.benchmarks)),
        "The latest drafter": "\n".join(
            _describe(workspace, name, each) for name, each in decisions.items() if each.why
        ),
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
    summary = f"τ: {taus}" if taus else "No new data" if decisions else f"Finished as far as {result.stages[-1].stage}"
    if any(not each.is_taken for name, each in decisions.items() if name in result.evaluation and name != NGRAM):
        summary += "; the latest stays"
    summary += "".join(f"; {changes}" for path, changes, _ in history if path in {s.path for s in result.stages})
    earlier = {"The store's newest drafters": "\n".join(line for *_, line in history)} if history else {}
    _show(workspace, summary, lines | _samples(result.stages) | earlier, task.task_run_id, report.uri)
    return lines["Report"]


def announce_failure(workspace: Workspace, stages: list[StageResult], failure: str) -> str:
    """Writes the report, and gives its address."""
    task = write_report_task.submit(workspace, stages, {}, failure)
    report = task.result()
    page = f"{report.uri}/{PAGE_FILE}"
    _show(workspace, "Failed", {"The run failed": failure, "Report": page}, task.task_run_id, report.uri)
    return page


def _show(workspace: Workspace, summary: str, facts: Mapping[str, str], task_run_id: UUID, report_uri: str) -> None:
    try:
        with get_client(sync_client=True) as client:
            details = client.read_artifacts(artifact_filter=ArtifactFilter(task_run_id={"any_": [task_run_id]}))
        details.sort(key=lambda each: str(each.created))
        # The UI shows a card at three addresses, each two levels below its root.
        links = [f"- [{each.description}](../../artifacts/artifact/{each.id})" for each in details]
        if address := offer_report(report_uri):
            links.insert(0, f"- [The whole report]({address})")
        # A code block does not wrap. The recommendation holds no text of a user's but drafters' names.
        shown = {label: (as_inline if label == "Recommendation" else as_code)(text) for label, text in facts.items()}
        page = "".join(f"**{label}**\n\n{text}\n\n" for label, text in shown.items()) + "\n".join(links)
        key = artifact_key(f"result-{workspace.name}")
        create_markdown_artifact(page, key=key, description=as_plain(summary))
    except Exception as error:  # The page has it all, and days of work should not end as a failure for this.
        logger.warning("The result did not reach the Prefect UI: %s", first_line(error))


def _describe(workspace: Workspace, name: str, decision: Decision) -> str:
    latest = standing(workspace, name)
    made = latest.get("train") or latest.get("ngram")
    stands = f" {made.manifest.spec.fingerprint[:SHORT_ID]} stands." if made else ""
    verdict = "The new drafter was taken" if decision.is_taken else "No new drafter was taken"
    return f"{title_of(name)}: {verdict}: {decision.why}.{stands}"


def _scores(benchmark: BenchmarkScores) -> str:
    lines = [describe_rows(benchmark)]
    for name, overall in benchmark["drafters"].items():
        parts = {"overall": overall, **overall["by_category"]}.items()
        lines.append(
            f"{title_of(name)} τ: " + ", ".join(f"{key} {each['tau']:.2f}" for key, each in parts if each["tau"])
        )
    return "\n".join(lines)


def _samples(stages: Sequence[StageResult]) -> dict[str, str]:
    counted = [
        f"{each.stage} {each.dataset}: {each.new:,} new, {each.reused:,} reused"
        for each in stages
        if each.new is not None
    ]
    return {"Samples": "\n".join(counted)} if counted else {}


def _history(workspace: Workspace) -> list[tuple[str, str, str]]:
    """Gives each drafter's path, what changed since the one of its family before it, and a line for the card."""
    runs = [run for run in stored_runs(workspace.store) if not run.is_copy]
    latest = {part.stages.get("train") for part in read_latest(workspace.store.files, workspace.name).values()}
    history = []
    for index, run in enumerate(runs[:_SHOWN_RUNS]):
        before = next((other for other in runs[index + 1 :] if other.family_name == run.family_name), None)
        changes = _changes(run, before) if before else f"the first {run.family_name}"
        counts = run.stored_counts()
        interval = None if counts is None else tau_interval(counts)
        tau = describe_tau(run.results | {"tau_interval": interval}) if run.results else "-"
        date = run.trained.manifest.created[:16].replace("T", " ")
        mark = "latest" if run.trained.path in latest else ""
        line = f"{run.id[:SHORT_ID]}  {date}  {run.family_name:<7} τ {tau:<16}  {mark:<6}  {changes}"
        history.append((run.trained.path, changes, line))
    return history


def _changes(run: StoredRun, before: StoredRun) -> str:
    """Leaves out what followed from the data or from a warm start, since the user set none of that."""
    by_rules = [set(training_stats(each.trained).get("chosen", {"settings": {}})["settings"]) for each in (run, before)]
    unset = set.intersection(*by_rules) | {"init", "samples"}
    own, _ = differing_settings([run, before])
    listed = [f"{key}={json.dumps(value)}" for key, value in own.items() if key.rpartition(".")[2] not in unset]
    return "changed " + (", ".join(listed) or "the data")
