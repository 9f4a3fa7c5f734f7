"""Finding a recipe's artifacts, whole or damaged."""

import logging
from dataclasses import dataclass, field

from draftmill.errors import DataError
from draftmill.prompts.sources.resolve import resolve_source
from draftmill.recipe import DatasetSettings, Recipe
from draftmill.stages.corpus import Corpus, DatasetArtifacts
from draftmill.stages.export import export_spec
from draftmill.stages.extract import extract_spec, spec_ahead
from draftmill.stages.generate import generate_spec, spec_to_use
from draftmill.stages.ngram import ngram_spec
from draftmill.stages.preflight import Checked
from draftmill.stages.stored_samples import Answered, Extracted
from draftmill.stages.tokenize import tokenize_spec
from draftmill.stages.train import train_spec
from draftmill.stages.validate import validate_spec
from draftmill.store import Artifact, Spec

logger = logging.getLogger(__name__)


@dataclass
class StoredDataset:
    """Each artifact is there only if the one before it is."""

    name: str
    prompts: Artifact | None = None
    generations: Artifact | None = None
    states: Artifact | None = None
    verdicts: Artifact | None = None

    @property
    def artifacts(self) -> list[Artifact]:
        return [artifact for artifact in (self.prompts, self.generations, self.states, self.verdicts) if artifact]

    @property
    def answered(self) -> Answered | None:
        return Answered(self.name, self.prompts, self.generations) if self.prompts and self.generations else None

    @property
    def extracted(self) -> Extracted | None:
        if self.prompts and self.generations and self.states:
            return Extracted(self.name, self.prompts, self.generations, self.states)
        return None


@dataclass
class Lookup:
    recipe: Recipe
    checked: Checked
    keep_answers: bool = True
    """Whether answers of other weights count, where the target's own are not stored."""
    visited: set[str] = field(default_factory=set)
    """The path of each artifact that was looked for, there or not."""
    damaged_manifests: list[str] = field(default_factory=list)
    """Those that were met on the way."""

    def __post_init__(self) -> None:
        self.recipe = self.checked.fitted(self.recipe)

    def dataset(self, dataset: DatasetSettings) -> StoredDataset:
        return self.from_prompts(dataset.name, self.prompts(dataset) or self._earlier_prompts(dataset))

    def prompts(self, dataset: DatasetSettings) -> Artifact | None:
        try:
            identity = resolve_source(dataset).identity()
        except DataError as error:
            logger.warning("%s: %s", dataset.name, error)
            return None
        return self._recorded(tokenize_spec(dataset, identity, self.checked.target, self.checked.template))

    def from_prompts(self, name: str, prompts: Artifact | None) -> StoredDataset:
        recipe, target, kind = self.recipe, self.checked.target, self.recipe.engine.kind
        found = StoredDataset(name, prompts)
        if prompts:
            self.visited.add(prompts.path)
            own = generate_spec(recipe.generation, target, kind, prompts, name)
            self.visited.add(self.checked.store.locate(own))
            spec = spec_to_use(self.checked.store, own, keep_answers=self.keep_answers, even_damaged=True)
            found.generations = self._recorded(spec)
            if recipe.extraction.mode == "one_pass":
                self.visited.add(
                    self.checked.store.locate(spec_ahead(self.checked.store, recipe.extraction, target, spec))
                )
        if found.generations:
            found.states = self._recorded(extract_spec(recipe.extraction, target, kind, found.generations, name))
        if data := found.extracted:
            found.verdicts = self._recorded(validate_spec(recipe.validation, target, data))
        return found

    def corpus(self, datasets: list[StoredDataset]) -> Corpus | None:
        if not all(dataset.verdicts for dataset in datasets):
            return None
        whole = [DatasetArtifacts(dataset.name, *dataset.artifacts) for dataset in datasets]
        return Corpus.of_recipe(self.recipe, whole, self.checked.benchmarks)

    def ngram(self, datasets: list[StoredDataset]) -> Artifact | None:
        answered = [data for dataset in datasets if (data := dataset.answered)]
        return (
            self._recorded(ngram_spec(self.recipe, self.checked, answered)) if len(answered) == len(datasets) else None
        )

    def drafter(self, datasets: list[StoredDataset]) -> list[Artifact]:
        """The n-gram drafter, the trained weights and the export, as far as they exist."""
        corpus, target = self.corpus(datasets), self.checked.target
        trained = self._recorded(train_spec(self.recipe.training, target, corpus)) if corpus else None
        exported = self._recorded(export_spec(target, trained, self.recipe.export)) if trained else None
        return [artifact for artifact in (self.ngram(datasets), trained, exported) if artifact]

    def _recorded(self, spec: Spec) -> Artifact | None:
        self.visited.add(self.checked.store.locate(spec))
        artifact = self.checked.store.recorded(spec)
        if artifact is None and (damaged := self.checked.store.damaged_manifest(spec)):
            self.damaged_manifests.append(damaged)
        return artifact

    def _earlier_prompts(self, dataset: DatasetSettings) -> Artifact | None:
        """A source can change or go, and what was made from it is still worth a look."""
        wanted = tokenize_spec(dataset, None, self.checked.target, self.checked.template).settings
        found = self.checked.store.of_dataset("tokenize", dataset.name)
        if newest := next((each for each in found if each.manifest.spec.settings | {"source": None} == wanted), None):
            logger.warning("%s: this is what was read from its source on %s", dataset.name, newest.manifest.created)
        return newest
