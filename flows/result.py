"""What a run hands back."""

import shlex
from typing import Any

from pydantic import BaseModel

from draftmill.drafters.stored import engine_of, family_and_config
from draftmill.engines.registry import SERVING_BACKENDS, SGLANG
from draftmill.evaluation.comparison import MEASURING_STAGES, advice, better_drafter, collect_results
from draftmill.evaluation.recommendation import Option, ranked_options, shape_advice
from draftmill.registry import NGRAM
from draftmill.stages.ngram import CORPUS_FILE
from draftmill.store.files import S3_SCHEME
from draftmill.tasks.results import StageResult
from draftmill.workspace import Workspace


class RunResult(BaseModel):
    stages: list[StageResult]
    drafter: str | None = None
    """The first trained drafter's export folder; or, if the run exported none, the n-gram drafter's."""
    drafters: dict[str, str] = {}
    """Each drafter's folder."""
    serve_command: str | None = None
    """For `drafter`."""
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
    """Which chain or tree to serve each trained drafter with."""
    shapes: list[Option] = []
    """All that were measured of the first trained drafter, the fastest first."""


def summarise_run(workspace: Workspace, stages: list[StageResult]) -> RunResult:
    settings, store = workspace.recipe.evaluation, workspace.store
    evaluation = collect_results({str(s.drafter): store.open(s.path) for s in stages if s.stage in MEASURING_STAGES})
    servable = [stage for kind in ("export", "ngram") for stage in stages if stage.stage == kind]
    folders = {str(stage.drafter): stage.uri for stage in servable}
    commands = {str(stage.drafter): _serve_command(workspace, stage) for stage in servable}
    return RunResult(
        stages=stages,
        drafter=next(iter(folders.values()), None),
        drafters=folders,
        serve_command=next(iter(commands.values()), None),
        serve_commands=commands,
        evaluation=evaluation,
        acceptance={drafter: results["tau"] for drafter, results in evaluation.items()},
        recommended=better_drafter(evaluation, settings.draft_cost, None, settings.verify_cost),
        recommended_by_dataset={
            name: better_drafter(evaluation, settings.draft_cost, name, settings.verify_cost)
            for name in workspace.recipe.weights
            if evaluation
        },
        advice=advice(evaluation, settings.draft_cost, settings.verify_cost),
        shape_advice=shape_advice(evaluation, settings),
        shapes=ranked_options(evaluation, settings),
    )


def _serve_command(workspace: Workspace, stage: StageResult) -> str:
    recipe, target, on_s3 = workspace.recipe, workspace.target, stage.uri.startswith(S3_SCHEME)
    folder = f"./drafter-{stage.uri.rsplit('/', 1)[1]}" if on_s3 else stage.uri
    made = workspace.store.open(stage.path)
    if stage.stage == "ngram":
        settings = made.manifest.stats[NGRAM]["settings"]
        flags = SGLANG.ngram_flags(settings, f"{folder}/{CORPUS_FILE}", recipe.ngram.corpus_tokens)
        command = SGLANG.command_with(target, flags, recipe.engine.launch)
    else:
        family, config = family_and_config(workspace.store.open(made.manifest.spec.upstream[0].path))
        length = recipe.evaluation.for_drafter(family.draft_length(config)).draft_length
        speculation = family.speculation(config, folder, length)
        command = SERVING_BACKENDS[engine_of(made)].command(target, speculation, recipe.engine.launch)
    return f"{shlex.join(['aws', 's3', 'sync', stage.uri, folder])} && {command}" if on_s3 else command
