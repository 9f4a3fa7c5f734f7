"""What a run hands back."""

import shlex
from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel

from draftmill.drafters.stored import engine_of, family_and_config
from draftmill.engines.registry import SERVING_BACKENDS, SGLANG
from draftmill.evaluation.comparison import MEASURING_STAGES, collect_results, title_of
from draftmill.evaluation.learning import learning_advice
from draftmill.evaluation.recommendation import Choice, Option, choose, fastest_on, ranked_options, shape_advice
from draftmill.registry import NGRAM
from draftmill.stages.ngram import CORPUS_FILE
from draftmill.store.files import S3_SCHEME
from draftmill.tasks.results import StageResult
from draftmill.workspace import Workspace


class Recommendation(BaseModel):
    drafter: str | None
    """None if the target is faster without one."""
    command: str
    speed_up: float
    """Of the fastest drafter, over plain decoding."""
    basis: str
    """`measured`; or an estimate, from `fitted` or from `assumed` costs."""
    commands: dict[str, str]
    """For each drafter in its own best shape, the fastest first."""


class RunResult(BaseModel):
    stages: list[StageResult]
    drafter: str | None = None
    """The first trained drafter's export folder; or, if the run exported none, the n-gram drafter's."""
    drafters: dict[str, str] = {}
    """Each drafter's folder."""
    serve_command: str | None = None
    """For `drafter`."""
    serve_commands: dict[str, str] = {}
    """For each drafter, with the chain that was evaluated. `recommendation` has the best shapes."""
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
    recommendation: Recommendation | None = None
    learning_advice: dict[str, str] = {}
    """For each trained drafter, whether more epochs or more data would help."""
    benchmarks: list[dict[str, Any]] = []
    """For each file of `evaluate --prompts`, each drafter's acceptance, in all and by category."""
    no_better: list[str] = []
    """The drafters of `follow --only-if-better` that did not become the latest."""

    @property
    def recommended_folder(self) -> str | None:
        return None if self.no_better else self.drafters.get(self.recommended or "", self.drafter)

    @property
    def recommended_command(self) -> str | None:
        usual = self.recommendation.command if self.recommendation else self.serve_command
        return None if self.no_better else usual

    def withdraw_recommendation(self, no_better: Iterable[str]) -> None:
        self.no_better, self.recommended, self.recommendation = sorted(no_better), None, None
        titles = " and ".join(map(title_of, self.no_better))
        self.advice = f"Keep serving the latest: the new {titles} drafter is not better by more than noise."


def summarise_run(workspace: Workspace, stages: list[StageResult]) -> RunResult:
    settings, store = workspace.recipe.evaluation, workspace.store
    evaluation = collect_results({str(s.drafter): store.open(s.path) for s in stages if s.stage in MEASURING_STAGES})
    servable = [stage for kind in ("export", "ngram") for stage in stages if stage.stage == kind]
    folders = {str(stage.drafter): stage.uri for stage in servable}
    commands = {str(stage.drafter): _serve_command(workspace, stage) for stage in servable}
    choice = choose(evaluation, settings)
    learning = {str(s.drafter): learning_advice(store.open(s.path)) for s in stages if s.stage == "train"}
    return RunResult(
        stages=stages,
        drafter=next(iter(folders.values()), None),
        drafters=folders,
        serve_command=next(iter(commands.values()), None),
        serve_commands=commands,
        evaluation=evaluation,
        acceptance={drafter: results["tau"] for drafter, results in evaluation.items()},
        recommended=choice.drafter if choice else None,
        recommended_by_dataset={
            name: fastest_on(evaluation, settings, name) for name in workspace.recipe.weights if evaluation
        },
        advice=choice.text if choice else None,
        shape_advice=shape_advice(evaluation, settings),
        shapes=ranked_options(evaluation, settings),
        recommendation=_recommend(workspace, choice, servable) if choice else None,
        learning_advice={name: text for name, text in learning.items() if text},
    )


def _recommend(workspace: Workspace, choice: Choice, servable: list[StageResult]) -> Recommendation:
    stages = {stage.drafter: stage for stage in servable}
    commands = {name: _serve_command(workspace, stages[name], option) for name, option in choice.options.items()}
    name, best = next(iter(choice.options.items()))
    backend = SGLANG if name == NGRAM else SERVING_BACKENDS[engine_of(workspace.store.open(stages[name].path))]
    command = (
        commands[name] if choice.drafter else backend.plain_command(workspace.target, workspace.recipe.engine.launch)
    )
    return Recommendation(
        drafter=choice.drafter, command=command, speed_up=best.speed_up, basis=best.basis, commands=commands
    )


def _serve_command(workspace: Workspace, stage: StageResult, option: Option | None = None) -> str:
    recipe, target, on_s3 = workspace.recipe, workspace.target, stage.uri.startswith(S3_SCHEME)
    folder = f"./drafter-{stage.uri.rsplit('/', 1)[1]}" if on_s3 else stage.uri
    made = workspace.store.open(stage.path)
    if stage.stage == "ngram":
        results = made.manifest.stats[NGRAM]
        budgets = {each["settings"]["draft_tokens"]: each["settings"] for each in results["by_budget"]}
        settings = budgets[option.draft_tokens] if option else results["settings"]
        flags = SGLANG.ngram_flags(settings, f"{folder}/{CORPUS_FILE}", recipe.ngram.corpus_tokens)
        command = SGLANG.command_with(target, flags, recipe.engine.launch)
    else:
        family, config = family_and_config(workspace.store.open(made.manifest.spec.upstream[0].path))
        length = recipe.evaluation.for_drafter(family.draft_length(config)).draft_length
        speculation = family.speculation(config, folder, length)
        speculation = option.applied_to(speculation) if option else speculation
        command = SERVING_BACKENDS[engine_of(made)].command(target, speculation, recipe.engine.launch)
    return f"{shlex.join(['aws', 's3', 'sync', stage.uri, folder])} && {command}" if on_s3 else command
