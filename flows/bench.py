"""Serving and timing drafters that are already made."""

from collections.abc import Sequence
from datetime import UTC, datetime

from prefect import flow
from pydantic import BaseModel

from draftmill.engines.registry import SERVING_BACKENDS
from draftmill.engines.server.host import installed_version
from draftmill.engines.timing import Timing
from draftmill.errors import EngineError, RecipeError
from draftmill.evaluation.commands import serve_command
from draftmill.evaluation.speeds import Gain, ServedShape, Speeds, describe_shape
from draftmill.flows.announcing import announce_result
from draftmill.flows.build import FLOW_OPTIONS
from draftmill.flows.pipeline import running
from draftmill.flows.result import summarise_run
from draftmill.history.benching import find_contenders
from draftmill.recipe import EngineSettings, LaunchSettings, Recipe
from draftmill.runtime.devices import default_device
from draftmill.samples.dataset import DatasetChain
from draftmill.stages.bench import Contender
from draftmill.stages.graph import nodes_to_run
from draftmill.stages.lookup import Lookup
from draftmill.stages.step import Node
from draftmill.stages.tokenize import tokenize
from draftmill.stages.workspace import Workspace, open_workspace
from draftmill.store import Artifact
from draftmill.tasks.measuring import Contest, bench_task
from draftmill.tasks.progress import hide_repeated_errors
from draftmill.tasks.stages import StageResult


class BenchRow(BaseModel):
    """A row is one way to serve. Plain decoding has no drafter."""

    drafter: str | None
    draft: str | None = None
    """This describes the draft's shape in words."""
    command: str
    timings: list[Gain]
    fault: str | None = None
    """Why it must not be served. It then has no timings."""


class Fastest(BaseModel):
    concurrency: int
    drafter: str | None
    """None where plain decoding is."""
    draft: str | None
    speed_up: float
    command: str


class BenchResult(BaseModel):
    where: str
    temperature: float
    served: list[BenchRow]
    """Plain decoding comes first."""
    best: list[Fastest]
    stops_paying_at: int | None
    """The lowest load from which on no drafter is faster than plain decoding."""
    advice: str
    uri: str
    report: str | None = None
    """Written again if the recipe's own run is complete."""


@flow(name="bench-drafters", **FLOW_OPTIONS)
def bench_drafters(
    recipe: Recipe,
    ids: Sequence[str] = (),
    drafters: Sequence[str] = (),
    concurrency: Sequence[int] = (),
    launch: LaunchSettings | None = None,
) -> BenchResult:
    """Serve stored or saved drafters beside plain decoding, at several loads. Nothing is trained."""
    hide_repeated_errors()
    workspace = open_workspace(recipe)
    with running(workspace, takes_gpu_slot=default_device().type == "cuda"):
        lookup = Lookup(workspace)
        contenders = find_contenders(lookup, ids, drafters)
        settings = _serving_settings(recipe, launch)
        servers = workspace.servers([_prompts_of(lookup, name) for name in recipe.weights], concurrency, settings)
        stored = bench_task.submit(workspace, Contest(servers, contenders, datetime.now(UTC).isoformat())).result()
        result = _describe(workspace, workspace.store.open(stored.path), contenders)
        found = {node: lookup.find(node) for node in nodes_to_run(recipe)}
        if all(found.values()):
            stages = [StageResult.of(made, node.dataset, node.drafter) for node, made in found.items() if made]
            result.report = announce_result(workspace, summarise_run(workspace, stages), {})
    return result


def _serving_settings(recipe: Recipe, launch: LaunchSettings | None) -> EngineSettings:
    """Servers that someone else runs can't be given a drafter, so one is launched whatever the recipe's engine."""
    settings = recipe.engine.launching(recipe.served_on, launch or recipe.launch_to_serve)
    program = SERVING_BACKENDS[recipe.served_on].program
    try:
        installed_version(program, settings.model_copy(update={"allow_untested_version": True}))
    except EngineError as error:
        raise RecipeError(f"bench launches {program.title}, and {error}, or give --launch python=PATH") from None
    return settings


def _prompts_of(lookup: Lookup, name: str) -> DatasetChain:
    if lookup.find(Node("tokenize", name)):
        return lookup.dataset(name)
    workspace = lookup.workspace
    dataset = next(each for each in workspace.recipe.datasets if each.name == name)
    return DatasetChain(name, [tokenize(workspace.store, dataset, workspace.target, workspace.template)])


def _describe(workspace: Workspace, stored: Artifact, contenders: Sequence[Contender]) -> BenchResult:
    speeds = Speeds.of(stored)
    target = workspace.target
    files = {contender.source: contender.files for contender in contenders}

    def row_of(shape: ServedShape | None) -> BenchRow:
        if shape is None:
            command = speeds.backend.command(target, None, speeds.plain_flags.launch)
            return BenchRow(drafter=None, command=command, timings=list(map(_without_gain, speeds.plain)))
        command = serve_command(speeds.backend, target, files[shape.source], shape.speculation, shape.flags.launch)
        draft = describe_shape(shape.speculation)
        return BenchRow(drafter=shape.drafter, draft=draft, command=command, timings=shape.timings, fault=shape.fault)

    def fastest_at(index: int, load: int) -> Fastest:
        row = row_of(speeds.best(load))
        speed_up = row.timings[index].speed_up
        return Fastest(concurrency=load, drafter=row.drafter, draft=row.draft, speed_up=speed_up, command=row.command)

    return BenchResult(
        where=speeds.where,
        temperature=speeds.temperature,
        served=[row_of(shape) for shape in (None, *speeds.served)],
        best=[fastest_at(index, load) for index, load in enumerate(speeds.loads)],
        stops_paying_at=speeds.stops_paying_at,
        advice=speeds.describe_loads(),
        uri=stored.uri,
    )


def _without_gain(timing: Timing) -> Gain:
    return Gain(**timing.model_dump(), speed_up=1)
