"""The released `Lookup`, and the calls that took one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from draftmill import lookup as graph_lookup
from draftmill.compat.data import Answered, ChainOfFields, DatasetArtifacts, Extracted
from draftmill.compat.preflight import Checked, to_workspace
from draftmill.data.corpus import Corpus
from draftmill.maintenance.audit import Audit, audit_store
from draftmill.maintenance.garbage import Garbage, list_garbage
from draftmill.planning.amounts import Estimate, estimate_amount
from draftmill.planning.plan import Plan, make_plan
from draftmill.planning.rates import Rate, StageRates
from draftmill.recipe import DatasetSettings, EvaluationSettings, Recipe, StageName
from draftmill.registry import DEFAULT_FAMILY, NGRAM
from draftmill.report.build import write_report
from draftmill.report.content import Content
from draftmill.report.drafter_sections import add_held_out_results
from draftmill.stages.graph import GRAPH, Node
from draftmill.store import Artifact, Store

_DATA_STAGES = [stage.name for stage in GRAPH.values() if stage.per == "dataset"]
Known = Mapping[Node, Artifact | None]


@dataclass
class StoredDataset(ChainOfFields):
    name: str
    prompts: Artifact | None = None  # type: ignore[assignment]
    generations: Artifact | None = None  # type: ignore[assignment]
    states: Artifact | None = None  # type: ignore[assignment]
    verdicts: Artifact | None = None  # type: ignore[assignment]

    @property
    def answered(self) -> Answered | None:
        return Answered(self.name, self.prompts, self.generations) if self.prompts and self.generations else None

    @property
    def extracted(self) -> Extracted | None:
        return Extracted(self.name, *self.artifacts[:3]) if len(self.artifacts) >= 3 else None


@dataclass
class Lookup:
    recipe: Recipe
    checked: Checked
    keep_answers: bool = True
    visited: set[str] = field(default_factory=set)
    damaged_manifests: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.recipe = self.checked.fitted(self.recipe)

    def dataset(self, dataset: DatasetSettings) -> StoredDataset:
        return StoredDataset(dataset.name, *_walker(self, dataset=dataset).dataset(dataset.name).artifacts)

    def prompts(self, dataset: DatasetSettings) -> Artifact | None:
        return _walker(self, dataset=dataset, as_a_run_would=True).find(Node("tokenize", dataset.name))

    def from_prompts(self, name: str, prompts: Artifact | None) -> StoredDataset:
        renamed = self.recipe.datasets[0].model_copy(update={"name": name})
        return StoredDataset(name, *_walker(self, {Node("tokenize", name): prompts}, renamed).dataset(name).artifacts)

    def corpus(self, datasets: list[StoredDataset]) -> Corpus | None:
        if not all(dataset.verdicts for dataset in datasets):
            return None
        whole = [DatasetArtifacts(dataset.name, *dataset.artifacts) for dataset in datasets]
        return Corpus.of_recipe(self.recipe, whole, self.checked.benchmarks)

    def ngram(self, datasets: list[StoredDataset]) -> Artifact | None:
        return _walker(self, _by_node(datasets)).find(_shared_node("ngram"))

    def drafter(self, datasets: list[StoredDataset]) -> list[Artifact]:
        walker = _walker(self, _by_node(datasets))
        found = (walker.find(_shared_node(stage)) for stage in ("ngram", "train", "export"))
        return [artifact for artifact in found if artifact]


def _walker(
    lookup: Lookup, known: Known | None = None, dataset: DatasetSettings | None = None, *, as_a_run_would: bool = False
) -> graph_lookup.Lookup:
    """Makes today's kind of lookup, which records what it meets in the released one."""
    recipe = lookup.recipe.model_copy(update={"datasets": (dataset,)}) if dataset else lookup.recipe
    workspace = to_workspace(recipe, lookup.checked)
    walker = graph_lookup.Lookup(
        workspace, as_a_run_would=as_a_run_would, keep_answers=lookup.keep_answers, known=known
    )
    lookup.visited |= walker.visited
    walker.visited, walker.damaged_manifests = lookup.visited, lookup.damaged_manifests
    return walker


def _by_node(datasets: Sequence[StoredDataset]) -> Known:
    return {Node(stage, dataset.name): dataset.find(stage) for dataset in datasets for stage in _DATA_STAGES}


def _shared_node(stage: str) -> Node:
    return Node(cast(StageName, stage), drafter=NGRAM if stage == "ngram" else DEFAULT_FAMILY)


class Rates(StageRates):
    def __init__(self, lookup: Lookup) -> None:
        self._workspace = to_workspace(lookup.recipe, lookup.checked)
        super().__init__(self._workspace)

    def of(self, stage: str) -> Rate:
        return self.of_training(self._workspace.drafters[DEFAULT_FAMILY]) if stage == "train" else super().of(stage)


def estimate(lookup: Lookup, dataset: DatasetSettings, stored: StoredDataset) -> Estimate:
    return estimate_amount(to_workspace(lookup.recipe, lookup.checked), dataset, stored)


def plan_run(lookup: Lookup) -> Plan:
    return make_plan(_walker(lookup, as_a_run_would=True))


def audit(lookup: Lookup) -> Audit:
    return audit_store(_walker(lookup))


def find_garbage(store: Store, lookups: Sequence[Lookup]) -> list[Garbage]:
    return list_garbage(store, [_walker(lookup) for lookup in lookups])


def report(
    lookup: Lookup,
    datasets: Sequence[StoredDataset],
    shared: Sequence[Artifact],
    *,
    serve_commands: Mapping[str, str] | None = None,
    failure: str | None = None,
) -> Artifact:
    found = {node: artifact for node, artifact in _by_node(datasets).items() if artifact}
    found |= {_shared_node(artifact.manifest.spec.stage): artifact for artifact in shared}
    workspace = to_workspace(lookup.recipe, lookup.checked)
    return write_report(workspace, found, serve_commands=serve_commands, failure=failure)


def add_acceptance(content: Content, evaluation: Mapping[str, Any], draft_cost: float) -> None:
    add_held_out_results(content, evaluation, EvaluationSettings.model_construct(draft_cost=draft_cost, verify_cost=0))
