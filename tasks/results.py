"""What the tasks of a run hand each other."""

from collections.abc import Iterable
from typing import Self, cast

from pydantic import BaseModel

from draftmill.recipe import StageName
from draftmill.stages.graph import Node
from draftmill.store import Artifact, Store


class StageResult(BaseModel):
    """A reference to an artifact. Tasks pass these, never data."""

    stage: str
    dataset: str | None
    cached: bool
    uri: str
    rows: int
    path: str
    """Within the store."""
    drafter: str | None = None
    new: int | None = None
    """Of the rows of `generate` and `extract`, those that this run computed. The rest were reused."""

    @classmethod
    def of(cls, artifact: Artifact, dataset: str | None = None, drafter: str | None = None) -> Self:
        counts = artifact.manifest.new_and_reused
        return cls(
            stage=artifact.manifest.spec.stage,
            dataset=dataset,
            cached=artifact.cached,
            uri=artifact.uri,
            rows=artifact.manifest.rows,
            path=artifact.path,
            drafter=drafter,
            new=counts and (0 if artifact.cached else counts[0]),
        )

    @property
    def node(self) -> Node:
        return Node(cast(StageName, self.stage), self.dataset, self.drafter)


def open_all(store: Store, results: Iterable[StageResult]) -> dict[Node, Artifact]:
    return {result.node: store.open(result.path) for result in results}
