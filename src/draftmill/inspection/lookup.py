"""Finding a recipe's artifacts, whole or damaged."""

import logging
from contextlib import suppress
from dataclasses import dataclass, field

from draftmill.errors import DataError, StoreError
from draftmill.prompts.sources.resolve import resolve_source
from draftmill.recipe import DatasetSettings, Recipe
from draftmill.stages.corpus import Corpus, DatasetArtifacts
from draftmill.stages.export import export_spec
from draftmill.stages.extract import extract_spec
from draftmill.stages.generate import generate_spec
from draftmill.stages.preflight import Checked
from draftmill.stages.stored_samples import Extracted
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
    def extracted(self) -> Extracted | None:
        if self.prompts and self.generations and self.states:
            return Extracted(self.name, self.prompts, self.generations, self.states)
        return None


@dataclass
class Lookup:
    recipe: Recipe
    checked: Checked
    damaged_manifests: list[str] = field(default_factory=list)
    """Those that were met on the way."""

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
            found.generations = self._recorded(generate_spec(recipe.generation, target, kind, prompts, name))
        if found.generations:
            found.states = self._recorded(extract_spec(recipe.extraction, target, kind, found.generations, name))
        if data := found.extracted:
            found.verdicts = self._recorded(validate_spec(recipe.validation, target, data))
        return found

    def corpus(self, datasets: list[StoredDataset]) -> Corpus | None:
        if not all(dataset.verdicts for dataset in datasets):
            return None
        whole = [DatasetArtifacts(dataset.name, *dataset.artifacts) for dataset in datasets]
        return Corpus(whole, self.checked.benchmarks, keep_cut_off=self.recipe.training.keep_cut_off)

    def drafter(self, datasets: list[StoredDataset]) -> list[Artifact]:
        """The trained weights and the export, as far as they exist."""
        corpus, target = self.corpus(datasets), self.checked.target
        trained = self._recorded(train_spec(self.recipe.training, target, corpus)) if corpus else None
        exported = self._recorded(export_spec(target, trained)) if trained else None
        return [artifact for artifact in (trained, exported) if artifact]

    def _recorded(self, spec: Spec) -> Artifact | None:
        artifact = self.checked.store.recorded(spec)
        if artifact is None and (damaged := self.checked.store.damaged_manifest(spec)):
            self.damaged_manifests.append(damaged)
        return artifact

    def _earlier_prompts(self, dataset: DatasetSettings) -> Artifact | None:
        """A source can change or go, and what was made from it is still worth a look."""
        store, folder = self.checked.store, f"tokenize/{dataset.name}"
        wanted = tokenize_spec(dataset, None, self.checked.target, self.checked.template).settings
        found = []
        for fingerprint in store.files.children(folder):
            with suppress(StoreError):
                found.append(store.open(f"{folder}/{fingerprint}"))
        alike = [artifact for artifact in found if artifact.manifest.spec.settings | {"source": None} == wanted]
        if newest := max(alike, key=lambda artifact: artifact.manifest.created, default=None):
            logger.warning("%s: this is what was read from its source on %s", dataset.name, newest.manifest.created)
        return newest
