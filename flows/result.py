"""What a run hands back."""

from typing import Any

from pydantic import BaseModel

from draftmill.engines.sglang.command import serve_command
from draftmill.stages.evaluate import REPORT_FILE
from draftmill.tasks.job import Job, StageResult


class RunResult(BaseModel):
    stages: list[StageResult]
    drafter: str | None = None
    """The export folder."""
    serve_command: str | None = None
    report: str | None = None
    acceptance: dict[str, float] = {}
    """Held-out τ of each drafter."""
    evaluation: dict[str, Any] = {}
    """The report's content: for each drafter, τ by dataset and by position, and the live and served checks."""


def summarise(job: Job, stages: list[StageResult]) -> RunResult:
    result = RunResult(stages=stages)
    for stage in stages:
        if stage.stage == "export":
            result.drafter = stage.uri
            launch = job.recipe.engine.launch
            flags = ["--tp-size", str(launch.tp), *launch.args] if launch else []
            result.serve_command = serve_command(job.target, stage.uri, job.recipe.evaluation.draft_length, flags)
        elif stage.stage == "evaluate":
            result.report = f"{stage.uri}/{REPORT_FILE}"
            result.evaluation = job.open(stage).manifest.stats
            result.acceptance = {drafter: report["tau"] for drafter, report in result.evaluation.items()}
    return result
