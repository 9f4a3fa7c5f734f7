"""What a stage is, and what it is given. Each stage's module ends with its `STAGE`, which `graph.py` lists."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from draftmill.drafters.planned import PlannedDrafter
from draftmill.recipe import DatasetSettings
from draftmill.samples.dataset import DatasetChain
from draftmill.samples.split import SampleSet
from draftmill.stage_names import STAGES, StageName
from draftmill.stages.workspace import Workspace
from draftmill.store import Artifact, Spec


@dataclass(frozen=True)
class Node:
    """A node is one artifact of a run: a stage's, for one dataset or for one drafter."""

    stage: StageName
    dataset: str | None = None
    drafter: str | None = None


class Step:
    """A node, with the artifacts of all that comes before it."""

    def __init__(
        self, workspace: Workspace, node: Node, inputs: Mapping[Node, Artifact], *, keep_answers: bool = False
    ) -> None:
        self.workspace, self.node, self._inputs = workspace, node, inputs
        self.recipe = workspace.recipe
        self.store = workspace.store
        self.target = workspace.target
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
    def sample_set(self) -> SampleSet:
        return self.workspace.sample_set_of(self.datasets, self.drafter.layers)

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


def chain_of(dataset: str, artifacts: Mapping[Node, Artifact]) -> DatasetChain:
    nodes = (Node(stage, dataset=dataset) for stage in STAGES)
    return DatasetChain(dataset, [artifacts[node] for node in nodes if node in artifacts])
