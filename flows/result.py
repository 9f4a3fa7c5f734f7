"""What a run hands back."""

import shlex
from typing import Any

from pydantic import BaseModel

from draftmill.engines.sglang.command import serve_command
from draftmill.store.files import S3_SCHEME
from draftmill.tasks.job import Job, StageResult


class RunResult(BaseModel):
    stages: list[StageResult]
    drafter: str | None = None
    """The export folder."""
    serve_command: str | None = None
    report: str | None = None
    """The HTML page."""
    acceptance: dict[str, float] = {}
    """Held-out τ of each drafter."""
    evaluation: dict[str, Any] = {}
    """For each drafter, τ by dataset, position and context, and the live and served checks."""


def summarise(job: Job, stages: list[StageResult]) -> RunResult:
    result = RunResult(stages=stages)
    for stage in stages:
        if stage.stage == "export":
            result.drafter = stage.uri
            result.serve_command = _serve_command(job, stage.uri)
        elif stage.stage == "evaluate":
            result.evaluation = job.open(stage).manifest.stats
            result.acceptance = {drafter: report["tau"] for drafter, report in result.evaluation.items()}
    return result


def _serve_command(job: Job, drafter: str) -> str:
    launch, draft_length = job.recipe.engine.launch, job.recipe.evaluation.draft_length
    flags = ["--tp-size", str(launch.tp), *launch.args] if launch else []
    if not drafter.startswith(S3_SCHEME):
        return serve_command(job.target, drafter, draft_length, flags)
    folder = f"./drafter-{drafter.rsplit('/', 1)[1]}"
    download = shlex.join(["aws", "s3", "sync", drafter, folder])
    return f"{download} && {serve_command(job.target, folder, draft_length, flags)}"
