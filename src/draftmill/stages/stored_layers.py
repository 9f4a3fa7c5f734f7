"""Finding stored states that have the layers which a recipe needs, among others."""

from dataclasses import replace

from draftmill.integrity.samples import IMPORTED
from draftmill.recipe import ExtractionSettings, Recipe
from draftmill.samples.dataset import ExtractedWith, GeneratedWith
from draftmill.stages.state_shards import extracted_with
from draftmill.store import Artifact, Store
from draftmill.store.artifact import open_artifact
from draftmill.target import Target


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
