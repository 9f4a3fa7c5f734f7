"""Fitting the extraction's open settings to the states that the store has, so that none is extracted again."""

from collections.abc import Iterable
from dataclasses import replace

from draftmill.integrity.samples import IMPORTED
from draftmill.recipe import ExtractionSettings, Recipe
from draftmill.samples.dataset import ExtractedWith, GeneratedWith
from draftmill.stages.state_shards import extract_spec, extracted_with
from draftmill.store import Artifact, Store
from draftmill.store.artifact import open_artifact
from draftmill.target import Target, defaults

INT8_BY_DEFAULT = "int8_by_default"
"""This is a key in the stats of the extract artifact."""


def with_stored_codec(store: Store, recipe: Recipe, target: Target, needed: ExtractionSettings) -> ExtractionSettings:
    """Gives the settings with `bf16` in place of a default of `int8`, if the store has such states of the target.

    The recipe's own datasets count first. Shards that an unfinished run has left count too, and so do states that were
    given up. Once the datasets have had `int8` by default they keep it, whatever else is tried on them.
    """
    if needed.codec or defaults.codec(needed, target.shape) == "bf16":
        return needed
    exact = needed.model_copy(update={"codec": "bf16"})

    def codecs_among(artifacts: Iterable[Artifact]) -> set[str]:
        extractions = (ExtractedWith.of(each.manifest.spec) for each in artifacts)
        kept = (each.header for each in extractions if not each.online and each.header.revision == target.revision)
        return {header.codec for header in kept} & {"bf16", "int8"}

    def has_begun(settings: ExtractionSettings, name: str) -> bool:
        generations = store.of_dataset("generate", name)
        specs = (extract_spec(settings, target, recipe.engine.kind, each, name) for each in generations)
        # `gc --drop-states` leaves the verdicts, which the drafters' fingerprints name.
        validated = {each.manifest.spec.link_to("extract").path for each in store.of_dataset("validate", name)}
        return any(path in validated or store.files.sizes(path) for path in map(store.locate, specs))

    own = [each for name in recipe.weights for each in store.of_dataset("extract", name)]
    if codecs_among(each for each in own if each.manifest.stats.get(INT8_BY_DEFAULT)):
        return needed
    if codecs := codecs_among(own):
        return exact if "bf16" in codecs else needed
    for settings in (exact, needed):
        if any(has_begun(settings, name) for name in recipe.weights):
            return settings
    return exact if "bf16" in codecs_among(store.of_stage("extract")) else needed


def with_stored_layers(
    store: Store, recipe: Recipe, target: Target, needed: ExtractionSettings, max_new_tokens: int
) -> ExtractionSettings:
    """Gives the settings with the fewest layers that cover `needed`, and that every dataset has stored."""
    wanted = extracted_with(needed, target, recipe.engine.kind)

    def is_of_these_answers(states: Artifact) -> bool:
        generations = open_artifact(store.files, states.manifest.spec.link_to("generate").path)
        if generations is None:
            return False
        answers = GeneratedWith.of(generations.manifest.spec)
        asked = max_new_tokens, recipe.generation.temperature
        return answers.revision == IMPORTED or (answers.max_new_tokens, answers.temperature) == asked

    def covering_layers(dataset: str) -> set[tuple[int, ...]]:
        found = set()
        for states in store.of_dataset("extract", dataset):
            own = ExtractedWith.of(states.manifest.spec)
            is_alike = replace(own, header=replace(own.header, layers=wanted.header.layers)) == wanted
            if is_alike and set(own.header.layers) >= set(wanted.header.layers) and is_of_these_answers(states):
                found.add(tuple(own.header.layers))
        return found

    shared = set.intersection(*(covering_layers(dataset.name) for dataset in recipe.datasets))
    layers = min(shared, key=lambda layers: (len(layers), layers), default=needed.layers)
    return needed.model_copy(update={"layers": layers})
