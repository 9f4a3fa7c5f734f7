"""The one description of the DAG. `run`, `plan`, `validate`, `gc` and the report all read it.

A stage has one node for each dataset, for each trained drafter, or for the n-gram baseline. Each node is one artifact.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from draftmill.drafters.planned import PlannedDrafter
from draftmill.prompts.sources.resolve import resolve_source
from draftmill.recipe import DatasetSettings, Recipe, StageName, builds_ngram, reaches
from draftmill.registry import NGRAM
from draftmill.samples.dataset import DatasetChain
from draftmill.samples.split import Corpus
from draftmill.stages.evaluate import evaluate_export, evaluate_spec
from draftmill.stages.export import export, export_spec
from draftmill.stages.extract import extract
from draftmill.stages.generate import generate, generate_spec, spec_to_use
from draftmill.stages.importing import import_answers, import_spec
from draftmill.stages.ngram import baseline_spec, build_baseline
from draftmill.stages.state_shards import extract_spec, spec_ahead
from draftmill.stages.tokenize import tokenize, tokenize_spec, warn_if_one_sided
from draftmill.stages.train import train_drafter, training_spec
from draftmill.stages.validate import report_likeness, validate, validate_spec
from draftmill.stages.workspace import Workspace
from draftmill.store import Artifact, Spec


@dataclass(frozen=True)
class Node:
    stage: StageName
    dataset: str | None = None
    drafter: str | None = None


class Step:
    """A node, with the artifacts of all that comes before it."""

    def __init__(
        self, workspace: Workspace, node: Node, inputs: Mapping[Node, Artifact], *, keep_answers: bool = False
    ) -> None:
        self.workspace, self.node, self._inputs = workspace, node, inputs
        self.recipe, self.store, self.target = workspace.recipe, workspace.store, workspace.target
        self.keep_answers = keep_answers
        """Whether a search counts the answers of other weights, where the target's own are not stored."""

    @property
    def dataset_settings(self) -> DatasetSettings:
        return next(dataset for dataset in self.recipe.datasets if dataset.name == self.node.dataset)

    @cached_property
    def data(self) -> DatasetChain:
        return chain_of(str(self.node.dataset), self._inputs)

    @property
    def datasets(self) -> list[DatasetChain]:
        return [chain_of(dataset.name, self._inputs) for dataset in self.recipe.datasets]

    @property
    def drafter(self) -> PlannedDrafter:
        return self.workspace.drafters[str(self.node.drafter)]

    @cached_property
    def corpus(self) -> Corpus:
        return self.workspace.corpus_of(self.datasets, self.drafter.layers)

    def input(self, stage: StageName) -> Artifact:
        """Gives the artifact that an earlier stage made for the same drafter."""
        return self._inputs[Node(stage, drafter=self.node.drafter)]


@dataclass(frozen=True)
class Stage:
    name: StageName
    per: Literal["dataset", "baseline", "drafter"]
    after: StageName | None
    """The stage before it. A node gets that one's artifacts, and all of theirs."""
    spec: Callable[[Step], Spec]
    """Says what determines the artifact, without building anything."""
    build: Callable[[Step], Artifact]
    """Finds the artifact, or makes what is missing of it."""
    also_writes: Callable[[Step], Sequence[Spec]] = lambda step: ()
    """Lists the other artifacts in which a killed run of this node may have left shards."""
    only_describes: bool = False
    """Whether `gc` keeps all of its artifacts for as long as what they are about."""


def _tokenize_spec(step: Step) -> Spec:
    source = resolve_source(step.dataset_settings).identity()
    return tokenize_spec(step.dataset_settings, source, step.target, step.workspace.template)


def _tokenize(step: Step) -> Artifact:
    prompts = tokenize(step.store, step.dataset_settings, step.target, step.workspace.template)
    warn_if_one_sided(prompts, step.dataset_settings.name, step.workspace.held_out_share)
    return prompts


def _own_generate_spec(step: Step) -> Spec:
    recipe, data = step.recipe, step.data
    if step.dataset_settings.imports_answers:
        return import_spec(recipe.generation, step.target, data.prompts, data.name)
    return generate_spec(recipe.generation, step.target, recipe.engine.kind, data.prompts, data.name)


def _generate_spec(step: Step) -> Spec:
    keep_answers = step.keep_answers and not step.dataset_settings.imports_answers
    return spec_to_use(step.store, _own_generate_spec(step), keep_answers=keep_answers, even_damaged=True)


def _generate(step: Step) -> Artifact:
    workspace, data, settings = step.workspace, step.data, step.recipe.generation
    if step.dataset_settings.imports_answers:
        return import_answers(step.store, settings, step.target, data.prompts, data.name)
    return generate(step.store, settings, step.target, workspace.engine, data.prompts, data.name, workspace.one_pass)


def _generate_also_writes(step: Step) -> list[Spec]:
    specs = [_own_generate_spec(step)]
    if step.recipe.extraction.mode == "one_pass":
        specs.append(spec_ahead(step.store, step.workspace.extraction, step.target, _generate_spec(step)))
    return specs


def _extract_spec(step: Step) -> Spec:
    data = step.data
    return extract_spec(step.workspace.extraction, step.target, step.recipe.engine.kind, data.generations, data.name)


def _extract(step: Step) -> Artifact:
    workspace, data, precheck = step.workspace, step.data, step.workspace.precheck
    settings, engine, validation = workspace.extraction, workspace.engine, precheck.settings if precheck else None
    return extract(step.store, settings, step.target, engine, data.generations, data.name, precheck, validation)


def _validate(step: Step) -> Artifact:
    verdicts = validate(step.store, step.recipe.validation, step.workspace.checker, step.workspace.engine, step.data)
    report_likeness(verdicts, step.data.name, step.recipe.answer_temperature(step.data.name))
    return verdicts


def _train(step: Step) -> Artifact:
    workspace = step.workspace
    if not step.corpus.is_online:  # Training needs the GPUs and the memory.
        workspace.engine.release()
        workspace.checker.release()
    return train_drafter(step.store, step.drafter, step.corpus, workspace.state_source(step.corpus))


def _evaluate_spec(step: Step) -> Spec:
    return evaluate_spec(step.workspace, step.corpus, step.input("train"), step.input("export"))


def _evaluate(step: Step) -> Artifact:
    init = step.drafter.settings.init
    return evaluate_export(step.workspace, step.corpus, step.input("train"), step.input("export"), init)


_STAGES = (
    Stage("tokenize", "dataset", None, _tokenize_spec, _tokenize),
    Stage("generate", "dataset", "tokenize", _generate_spec, _generate, _generate_also_writes),
    Stage(
        "ngram",
        "baseline",
        "generate",
        lambda step: baseline_spec(step.workspace, step.datasets),
        lambda step: build_baseline(step.workspace, step.datasets),
    ),
    Stage("extract", "dataset", "generate", _extract_spec, _extract),
    Stage(
        "validate",
        "dataset",
        "extract",
        lambda step: validate_spec(step.recipe.validation, step.target, step.data),
        _validate,
    ),
    Stage("train", "drafter", "validate", lambda step: training_spec(step.drafter, step.corpus), _train),
    Stage(
        "export",
        "drafter",
        "train",
        lambda step: export_spec(step.target, step.input("train"), step.recipe.export),
        lambda step: export(step.store, step.target, step.input("train"), step.recipe.export),
    ),
    Stage(
        "evaluate",
        "drafter",
        "export",
        _evaluate_spec,
        _evaluate,
        only_describes=True,
    ),
)
GRAPH = {stage.name: stage for stage in _STAGES}


def nodes_to_run(recipe: Recipe, until: StageName = "evaluate") -> list[Node]:
    """Lists the nodes of a run, each after its inputs."""
    until = recipe.last_stage(until)
    nodes = all_nodes(recipe, [drafter.name for drafter in recipe.trained_drafters])
    has_baseline = NGRAM in recipe.drafters and builds_ngram(until)
    return [node for node in nodes if (has_baseline if node.drafter == NGRAM else reaches(until, node.stage))]


def all_nodes(recipe: Recipe, drafters: Sequence[str]) -> list[Node]:
    """Lists each dataset's nodes, then the baseline's, and then those of each of the trained `drafters`."""
    return [
        *(Node(s.name, dataset=d.name) for d in recipe.datasets for s in _STAGES if s.per == "dataset"),
        *(Node(s.name, drafter=NGRAM) for s in _STAGES if s.per == "baseline"),
        *(Node(s.name, drafter=name) for name in drafters for s in _STAGES if s.per == "drafter"),
    ]


def inputs_of(recipe: Recipe, node: Node) -> list[Node]:
    """Lists all the nodes that must be finished before this one, the earliest first."""
    inputs: list[Node] = []
    stage = GRAPH[node.stage]
    while stage.after:
        stage = GRAPH[stage.after]
        if stage.per == "dataset":
            names = [node.dataset] if node.dataset else [dataset.name for dataset in recipe.datasets]
            inputs[:0] = (Node(stage.name, dataset=name) for name in names)
        else:
            inputs.insert(0, Node(stage.name, drafter=node.drafter))
    return inputs


def chain_of(dataset: str, artifacts: Mapping[Node, Artifact]) -> DatasetChain:
    nodes = (Node(stage.name, dataset=dataset) for stage in _STAGES)
    return DatasetChain(dataset, [artifacts[node] for node in nodes if node in artifacts])
