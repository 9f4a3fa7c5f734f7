"""What a run hands back."""

import shlex
from typing import Any

from pydantic import BaseModel

from draftmill.engines.sglang.command import launch_command, ngram_flags, serve_command
from draftmill.stages.comparison import MEASURING_STAGES, advice, better_drafter, evaluation_in
from draftmill.stages.export import engine_of, vllm_command
from draftmill.stages.ngram import CORPUS_FILE
from draftmill.stages.recommendation import Option, ranked_options, shape_advice
from draftmill.store.files import S3_SCHEME
from draftmill.tasks.job import Job, StageResult


class RunResult(BaseModel):
    stages: list[StageResult]
    drafter: str | None = None
    """EAGLE-3's export folder; or, if the run made no such drafter, the n-gram drafter's."""
    serve_command: str | None = None
    """For that drafter."""
    serve_commands: dict[str, str] = {}
    """For each drafter."""
    report: str | None = None
    """The HTML page."""
    acceptance: dict[str, float] = {}
    """Held-out τ of each drafter."""
    evaluation: dict[str, Any] = {}
    """For each drafter, τ by dataset, position and context, and the live and served checks."""
    recommended: str | None = None
    """The drafter to serve."""
    recommended_by_dataset: dict[str, str | None] = {}
    advice: str | None = None
    shape_advice: str | None = None
    """Which chain or tree to serve EAGLE-3 with."""
    shapes: list[Option] = []
    """All that were measured, the fastest first."""


def summarise(job: Job, stages: list[StageResult]) -> RunResult:
    evaluation = evaluation_in(job.open(stage) for stage in stages if stage.stage in MEASURING_STAGES)
    cost = job.recipe.evaluation.draft_cost
    result = RunResult(
        stages=stages,
        evaluation=evaluation,
        acceptance={drafter: results["tau"] for drafter, results in evaluation.items()},
        recommended=better_drafter(evaluation, cost),
        recommended_by_dataset={
            d.name: better_drafter(evaluation, cost, d.name) for d in job.recipe.datasets if evaluation
        },
        advice=advice(evaluation, cost),
        shape_advice=shape_advice(evaluation, job.recipe.evaluation),
        shapes=ranked_options(evaluation, job.recipe.evaluation),
    )
    for stage in stages:  # The export comes later, and so takes the n-gram drafter's place.
        if drafter := {"ngram": "ngram", "export": "eagle3"}.get(stage.stage):
            result.drafter, result.serve_command = stage.uri, _serve_command(job, stage)
            result.serve_commands = {drafter: result.serve_command, **result.serve_commands}
    return result


def _serve_command(job: Job, stage: StageResult) -> str:
    on_s3, launch = stage.uri.startswith(S3_SCHEME), job.recipe.engine.launch
    folder = f"./drafter-{stage.uri.rsplit('/', 1)[1]}" if on_s3 else stage.uri
    made, length = job.open(stage), job.recipe.evaluation.draft_length
    own_flags = ["--tp-size", str(launch.tp), *launch.args] if launch else []
    if stage.stage == "ngram":
        settings = made.manifest.stats["ngram"]["settings"]
        flags = ngram_flags(settings, f"{folder}/{CORPUS_FILE}", job.recipe.ngram.corpus_tokens)
        command = launch_command(job.target, [*flags, *own_flags])
    elif engine_of(made) == "vllm":
        command = vllm_command(job.target, folder, length, launch.tp if launch else 1)
    else:
        uses_mla = "mla" in job.store.open(made.manifest.spec.upstream[0].path).manifest.spec.settings["drafter"]
        command = serve_command(job.target, folder, length, own_flags, drafter_uses_mla=uses_mla)
    return f"{shlex.join(['aws', 's3', 'sync', stage.uri, folder])} && {command}" if on_s3 else command
