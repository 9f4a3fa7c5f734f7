"""What a run hands back."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any

from pydantic import BaseModel, GetPydanticSchema

from draftmill.drafters.stored import engine_of, family_and_config
from draftmill.engines.registry import SERVING_BACKENDS
from draftmill.engines.serving import ServingBackend, Speculation, ngram_speculation
from draftmill.evaluation.commands import serve_command
from draftmill.evaluation.comparison import title_of
from draftmill.evaluation.learning import learning_advice
from draftmill.evaluation.next_steps import next_steps
from draftmill.evaluation.recommendation import Advisor, Basis, Choice, Option
from draftmill.evaluation.results import BenchmarkScores, Evaluation, results_in
from draftmill.evaluation.servers import ServedDrafter
from draftmill.evaluation.speeds import Speeds
from draftmill.history.standing import sound_export, standing
from draftmill.recipe import LaunchSettings
from draftmill.registry import NGRAM
from draftmill.stages.bench import advisor_for
from draftmill.stages.step import chain_of
from draftmill.stages.workspace import Workspace
from draftmill.store import Artifact
from draftmill.tasks.stages import StageResult, open_all

_AS_IT_IS = GetPydanticSchema(lambda _, handler: handler(Any))
"""Keeps pydantic from dropping or converting any part of a stored result."""


class Recommendation(BaseModel):
    drafter: str | None
    """The one that `command` serves. It is `mtp` for the target's own head, and None if no drafter pays."""
    command: str
    speed_up: float | None
    """This is the fastest drafter's speed over that of plain decoding."""
    basis: Basis
    """`measured`; `assumed`, from the recipe's costs; or `unmeasured`, and then the drafter is simply the first."""
    commands: dict[str, str]
    """There is one for each drafter in its own best shape, the fastest first."""


class RunResult(BaseModel):
    stages: list[StageResult]
    drafter: str | None = None
    """The first trained drafter's export folder; or, if the run exported none, the n-gram drafter's."""
    drafters: dict[str, str] = {}
    """This has each drafter's folder."""
    serve_command: str | None = None
    """This serves `drafter`."""
    serve_commands: dict[str, str] = {}
    """These serve each drafter with the chain that was evaluated. `recommendation` has the best shapes."""
    report: str | None = None
    """The HTML page."""
    acceptance: dict[str, float] = {}
    """Held-out τ of each drafter."""
    evaluation: Annotated[Evaluation, _AS_IT_IS] = {}
    """This has each drafter's τ by dataset, position and context, and its live and served checks."""
    recommended: str | None = None
    """The fastest drafter. It is None if plain decoding is faster, or if nothing says which is."""
    recommended_by_dataset: dict[str, str | None] = {}
    advice: str | None = None
    short_advice: str | None = None
    """This is `advice` without the runners-up and the other loads."""
    next_step: str | None = None
    """This is the one step that would help most. The report lists the others."""
    served_on: str = "sglang"
    """The engine that the recipe's drafters are for."""
    shape_advice: str | None = None
    """Which chain or tree to serve each trained drafter with."""
    shapes: list[Option] = []
    """All that were replayed or served of the first trained drafter, the fastest first."""
    speeds: Speeds | None = None
    """What servers measured of these drafters."""
    recommendation: Recommendation | None = None
    learning_advice: dict[str, str] = {}
    """This says of each trained drafter whether more epochs or more data would help."""
    benchmarks: Annotated[list[BenchmarkScores], _AS_IT_IS] = []
    """This has each drafter's acceptance on each file of `evaluate --prompts`, in all and by category."""
    budget: str | None = None
    """This says what `budget.gpu_hours` chose, and what has been spent of it."""
    no_better: list[str] = []
    """The drafters that did not become the latest. The folders and the commands are then those of the latest."""

    @property
    def recommended_folder(self) -> str | None:
        if self.recommendation:
            return self.drafters.get(self.recommendation.drafter or "")
        return self.drafter

    @property
    def recommended_command(self) -> str | None:
        return self.recommendation.command if self.recommendation else self.serve_command


def name_the_standing(
    workspace: Workspace, result: RunResult, kept_back: Mapping[str, str], untouched: Collection[str]
) -> None:
    """Has the result hand over the latest, for each drafter that was kept back or that the run left untouched."""
    for name in (*kept_back, *untouched):
        if found := standing(workspace, name):
            made = found.get("ngram") or sound_export(
                workspace.store, workspace.target, found["train"], found.get("export")
            )
            result.drafters[name] = made.uri
            if name != NGRAM or name in result.serve_commands:
                result.serve_commands[name] = _serve_command(workspace, made)
    names = (*(each.name for each in workspace.recipe.trained_drafters), NGRAM)
    if first := next((name for name in names if name in result.drafters), None):
        result.drafter = result.drafters[first]
        result.serve_command = result.serve_commands.get(first)
    if kept_back:
        result.no_better = sorted(kept_back)
        reasons = " ".join(f"The new {title_of(name)} drafter stays back: {why}." for name, why in kept_back.items())
        if result.recommendation and set(kept_back) == {NGRAM} and result.recommendation.drafter != NGRAM:
            result.recommendation.commands.pop(NGRAM, None)
        else:
            result.recommended = None
            result.recommendation = None
            result.advice = result.short_advice = "Keep serving the latest."
        result.advice = f"{result.advice} {reasons} `draftmill promote` overrules that."
        result.short_advice = f"{result.short_advice} {reasons} `draftmill promote` overrules that."


def summarise_run(workspace: Workspace, stages: list[StageResult]) -> RunResult:
    everything = open_all(workspace.store, (stage for stage in stages if stage.drafter or stage.stage == "generate"))
    made = {node: each for node, each in everything.items() if node.drafter}
    advisor = advisor_for(workspace, made)
    evaluation = advisor.evaluation
    choice = advisor.choose()
    servable = {str(n.drafter): each for kind in ("export", "ngram") for n, each in made.items() if n.stage == kind}
    folders = {name: each.uri for name, each in servable.items()}
    commands = {name: _serve_command(workspace, each) for name, each in servable.items() if _can_serve(workspace, each)}
    trained = {str(node.drafter): each for node, each in made.items() if node.stage == "train"}
    learning = {name: learning_advice(each) for name, each in trained.items()}
    datasets = [chain_of(name, everything) for name in workspace.recipe.weights]
    return RunResult(
        stages=stages,
        drafter=next(iter(folders.values()), None),
        drafters=folders,
        serve_command=commands.get(next(iter(folders), "")),
        serve_commands=commands,
        evaluation=dict(evaluation),
        acceptance={drafter: results["tau"] for drafter, results in evaluation.items()},
        recommended=choice.drafter if choice else None,
        recommended_by_dataset={name: advisor.fastest_on(name) for name in workspace.recipe.weights if evaluation},
        advice=choice.text if choice else None,
        short_advice=choice.verdict if choice else None,
        next_step=next_steps(datasets, list(trained.values()), has_speed=bool(advisor.speeds))[0],
        served_on=workspace.recipe.served_on,
        shape_advice=advisor.shape_advice(),
        shapes=advisor.ranked_options(),
        recommendation=_recommend(workspace, advisor, choice, servable) if choice else None,
        speeds=advisor.speeds,
        learning_advice={name: text for name, text in learning.items() if text},
    )


def _recommend(workspace: Workspace, advisor: Advisor, choice: Choice, servable: dict[str, Artifact]) -> Recommendation:
    target = workspace.target
    commands = {}
    for name, option in choice.options.items():
        if advisor.speeds:  # To the letter as it was served, whatever the recipe or this host would give now.
            served = advisor.served(name)[0]
            commands[name] = serve_command(
                advisor.speeds.backend, target, servable.get(name), served.speculation, served.flags.launch
            )
        else:
            commands[name] = _serve_command(workspace, servable[name], option)
    name, best = next(iter(choice.options.items()))
    if best.speed_up is None or choice.drafter:
        drafter = name
        command = commands[name]
    elif advisor.speeds:
        drafter = None
        command = advisor.speeds.backend.command(target, None, advisor.speeds.plain_flags.launch)
    else:
        backend = _backend_of(workspace, servable[name])
        drafter = None
        command = backend.command(target, None, _launch_for(workspace, backend, 0))
    return Recommendation(drafter=drafter, command=command, speed_up=best.speed_up, basis=best.basis, commands=commands)


def _backend_of(workspace: Workspace, made: Artifact) -> ServingBackend:
    return SERVING_BACKENDS[workspace.recipe.served_on if made.manifest.spec.stage == "ngram" else engine_of(made)]


def _can_serve(workspace: Workspace, made: Artifact) -> bool:
    return _backend_of(workspace, made).can_draft(workspace.target, _speculation_of(workspace, made, None))


def _serve_command(workspace: Workspace, made: Artifact, option: Option | None = None) -> str:
    backend = _backend_of(workspace, made)
    speculation = _speculation_of(workspace, made, option)
    launch = _launch_for(workspace, backend, ServedDrafter(made, speculation).weight_bytes)
    return serve_command(backend, workspace.target, made, speculation, launch)


def _launch_for(workspace: Workspace, backend: ServingBackend, drafter_bytes: int) -> LaunchSettings | None:
    """One engine's flags mean nothing to the other, so a command for that one keeps only the number of GPUs."""
    recipe = workspace.recipe
    if recipe.serving and recipe.serving.kind == backend.program.kind:
        return backend.serving_launch(recipe.serving, workspace.target, drafter_bytes)
    launch = recipe.export.launch or recipe.engine.launch
    return LaunchSettings(tp=launch.tp) if launch else None


def _speculation_of(workspace: Workspace, made: Artifact, option: Option | None) -> Speculation:
    recipe = workspace.recipe
    if made.manifest.spec.stage == "ngram":
        results = results_in(made)
        budgets = {each["settings"]["draft_tokens"]: each["settings"] for each in results["by_budget"]}
        settings = budgets[option.draft_tokens] if option else results["settings"]
        return ngram_speculation(settings, "", recipe.ngram.corpus_tokens)
    family, config = family_and_config(workspace.store.open(made.manifest.spec.link_to("train").path))
    length = recipe.evaluation.for_drafter(family.draft_length(config)).draft_length
    speculation = family.speculation(config, "", length)
    return option.applied_to(speculation) if option else speculation
