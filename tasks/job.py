"""What the tasks of one flow run share, and what they hand each other."""

import logging
from typing import Self

from pydantic import BaseModel

from draftmill.engines.factory import make_engine
from draftmill.integrity.checker import Checker
from draftmill.recipe import Recipe, StageName, reaches
from draftmill.stages.corpus import Corpus, DatasetArtifacts
from draftmill.stages.one_pass import OnePass
from draftmill.stages.online import OnlineStates
from draftmill.stages.preflight import preflight
from draftmill.stages.warm_start import overruled
from draftmill.store import Artifact
from draftmill.target import defaults

logger = logging.getLogger(__name__)


class StageResult(BaseModel):
    """A reference to an artifact. Tasks pass these, never data."""

    stage: str
    dataset: str | None
    cached: bool
    uri: str
    rows: int
    path: str
    """Within the store."""

    @classmethod
    def of(cls, artifact: Artifact, dataset: str | None = None) -> Self:
        stage, rows = artifact.manifest.spec.stage, artifact.manifest.rows
        return cls(
            stage=stage, dataset=dataset, cached=artifact.cached, uri=artifact.uri, rows=rows, path=artifact.path
        )


class DatasetResults(BaseModel):
    prompts: StageResult
    generations: StageResult
    states: StageResult
    verdicts: StageResult


class Job:
    """A plain class, so that Prefect doesn't search it for futures or copy it."""

    def __init__(self, recipe: Recipe, until: StageName) -> None:
        self.checked = checked = preflight(recipe, until)
        for note in overruled(recipe, checked.start) if checked.start else ():
            logger.warning("%s", note)
        self.recipe = recipe = checked.fitted(recipe)
        self.store, self.target, self.template = checked.store, checked.target, checked.template
        self.checker = Checker(self.target, self.template)
        layers = defaults.layers(recipe.extraction, self.target.shape) if reaches(until, "extract") else None
        self.engine = make_engine(self.target, recipe.engine, layers)
        captures = layers and recipe.extraction.mode == "one_pass"
        self.one_pass = OnePass(self.store, recipe.extraction, self.target, self.engine) if captures else None

    def open(self, result: StageResult) -> Artifact:
        return self.store.open(result.path)

    def corpus(self, datasets: dict[str, DatasetResults]) -> Corpus:
        opened = [
            DatasetArtifacts(name, **{kind: self.open(result) for kind, result in results})
            for name, results in datasets.items()
        ]
        return Corpus.of_recipe(self.recipe, opened, self.checked.benchmarks)

    def online(self, corpus: Corpus) -> OnlineStates | None:
        return OnlineStates(self.engine, self.checker, self.recipe, corpus) if corpus.is_online else None
