"""Evaluating a stored drafter, or training on stored data, by an id and not by the settings that made them."""

import logging
from collections.abc import Mapping, Sequence

from draftmill.drafters.stored import engine_of, family_and_config
from draftmill.errors import DataError, RecipeError
from draftmill.history.listing import open_store, target_in
from draftmill.history.stored_runs import LATEST, find_run, is_complete, stored_runs
from draftmill.recipe import BudgetSettings, ExportSettings, Recipe
from draftmill.recipe.drafters import DrafterSettings
from draftmill.registry import NGRAM
from draftmill.samples.dataset import DatasetChain
from draftmill.samples.lineage import chain_behind
from draftmill.stages.graph import GRAPH
from draftmill.stages.recipe_names import name_in
from draftmill.stages.step import Node
from draftmill.store import Artifact, Store
from draftmill.store.pointers import DATA, read_latest

logger = logging.getLogger(__name__)

Taken = tuple[Recipe, dict[Node, Artifact]]
"""The recipe as it has to be to read what was taken, and the nodes that are thereby given."""


def take_drafter(recipe: Recipe, wanted: str) -> Taken:
    """Takes a drafter with the data that it came from."""
    store = open_store(recipe)
    run = find_run(stored_runs(store), store, recipe, wanted)
    run.check_is_for(target_in(store, recipe))
    run.check_has_its_data()
    recipe, given = _on_data(recipe, run.datasets)
    name = run.family_name
    layers = tuple(family_and_config(run.trained)[1].layers)
    drafters = (DrafterSettings(name=name, layers=layers), *((NGRAM,) if NGRAM in recipe.drafters else ()))
    # The n-gram drafter is measured beside it, and so must hold out the same prompts.
    split = {"held_out": run.hyperparameters.held_out, "keep_cut_off": run.settings["training.keep_cut_off"]}
    changes = {"drafters": drafters, "training": type(recipe.training)(exclude=recipe.training.exclude, **split)}
    if run.export and not recipe.export.engine:
        changes["export"] = ExportSettings.model_validate({"engine": engine_of(run.export)})
    return recipe.revised(**changes), given | {Node("train", drafter=name): run.trained}


def take_data(recipe: Recipe, wanted: str) -> Taken:
    """Takes the recipe's latest validated data, or the data that a drafter came from."""
    store = open_store(recipe)
    if wanted != LATEST:
        run = find_run(stored_runs(store), store, recipe, wanted)
        run.check_is_for(target_in(store, recipe))
        run.check_has_its_data()
        return _on_data(recipe, run.datasets)
    pointer = read_latest(store.files, name_in(store, recipe)).get(DATA)
    if not pointer:
        raise DataError(f"recipe {recipe.name} has validated no data in {store.files.uri()}; run build-data first")
    revision = target_in(store, recipe).revision
    if pointer.revision != revision:
        raise RecipeError(f"target.model: the latest data is of revision {pointer.revision}, and not {revision}")
    datasets = [
        DatasetChain(name, chain_behind(store, paths["generate"], paths["validate"]).artifacts)
        for name, paths in pointer.datasets.items()
    ]
    if lacking := [data.name for data in datasets if not is_complete(data)]:
        raise DataError(f"the latest states of {lacking[0]} are no longer whole; run build-data again")
    return _on_data(recipe, datasets)


def _on_data(recipe: Recipe, datasets: Sequence[DatasetChain]) -> Taken:
    names = {data.name for data in datasets}
    if unknown := sorted(names - recipe.weights.keys()):
        raise RecipeError(f"datasets: what was asked for comes from {unknown[0]}, and the recipe has none of that name")
    extraction = {"layers": tuple(datasets[0].layers), "mode": "online" if datasets[0].is_online else "stored"}
    changes = {
        "datasets": tuple(dataset for dataset in recipe.datasets if dataset.name in names),
        "extraction": recipe.extraction.revised(**extraction),
        "budget": BudgetSettings(),
    }
    stages = [stage.name for stage in GRAPH.values() if stage.per == "dataset"]
    given = {Node(stage, data.name): found for data in datasets for stage in stages if (found := data.find(stage))}
    return recipe.revised(**changes), given


def log_reused_artifacts(store: Store, taken: Mapping[Node, Artifact]) -> None:
    """Names the drafters, or else the data, that a run found and did not build. Warns if the store has newer ones."""
    drafters = {node: artifact for node, artifact in taken.items() if node.stage == "train"}
    runs = stored_runs(store) if drafters else []
    for trained in drafters.values():
        run = next(each for each in runs if each.trained.path == trained.path)
        logger.info("Took drafter %s", run.label)
        rivals = (each for each in runs if each.family_name == run.family_name and not each.is_copy)
        newest = next((each for each in rivals if each.trained.path not in {a.path for a in drafters.values()}), None)
        if newest and newest.trained.manifest.created > trained.manifest.created:
            logger.warning("The store has a newer drafter, %s. Give its id, or latest, to take it", newest.label)
    for node, verdicts in () if drafters else taken.items():
        if node.stage == "validate":
            made = verdicts.manifest
            logger.info("%s: took the %d samples that were validated on %s", node.dataset, made.rows, made.created)
            newer = (a.manifest for a in store.of_dataset("validate", str(node.dataset)))
            other = next(newer, made)
            if other.created > made.created:
                logger.warning(
                    "%s: the store has %d samples that were validated later, on %s. Give latest to take those",
                    *(node.dataset, other.rows, other.created),
                )
