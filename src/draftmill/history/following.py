"""Training on from a recipe's latest drafters, as its data grows."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from draftmill.drafters.hyperparameters import Hyperparameters
from draftmill.drafters.stored import TrainedWith
from draftmill.errors import DataError
from draftmill.history.standing import sound_export
from draftmill.history.stored_runs import LATEST, StoredRun, find_run, latest_stages, stored_runs
from draftmill.recipe import Recipe
from draftmill.runtime.folders import cache_folder
from draftmill.samples.dataset import DatasetChain
from draftmill.samples.lineage import seen_by
from draftmill.samples.split import SampleSet
from draftmill.stages.train import sides_for
from draftmill.stages.workspace import Workspace
from draftmill.store import Artifact
from draftmill.store.files import S3_SCHEME
from draftmill.store.pointers import read_latest, recipe_names

logger = logging.getLogger(__name__)

OLD_FOR_EACH_NEW = 1
FEWEST_OLD = 256


def latest_runs(workspace: Workspace) -> dict[str, StoredRun]:
    """Gives the recipe's latest drafters by their names in it, for those that have one."""
    store, recipe = workspace.store, workspace.recipe
    runs = stored_runs(store)
    names = [each.name for each in recipe.trained_drafters]
    pointed_at = (name for name in names if latest_stages(store, recipe, name))
    return {name: find_run(runs, store, recipe, f"{LATEST}:{name}") for name in pointed_at}


def check_no_latest_is_lost(workspace: Workspace) -> None:
    """An earlier release kept no copy of a pointer. Without the pointer, `follow` would start from nothing."""
    files = workspace.store.files
    recipe = workspace.recipe
    if read_latest(files, workspace.name) or set(recipe_names(files)) - {workspace.name}:
        return
    for run in stored_runs(workspace.store):
        if run.evaluation and not run.is_copy and any(data.name in recipe.weights for data in run.datasets):
            raise DataError(
                f"recipe {workspace.name} has no latest drafter, but the store has {run.label}, of its datasets. "
                "Name the one to train on from with `draftmill promote`, or start afresh with `draftmill run`"
            )


def is_up_to_date(run: StoredRun, workspace: Workspace, datasets: Sequence[DatasetChain]) -> bool:
    """Tells whether the drafter was trained for these weights, on the very samples that the recipe now selects."""
    spec = run.trained.manifest.spec
    return (
        {link.path for link in spec.links_to("generate")} == {data.generations.path for data in datasets}
        and TrainedWith.of(spec).revision == workspace.target.revision
        and Hyperparameters.of(spec).held_out == workspace.held_out_share
        and SampleSet.selection_in(spec) == workspace.sample_set_of(datasets).selection
    )


def starting_from(workspace: Workspace, runs: Mapping[str, StoredRun], datasets: Sequence[DatasetChain]) -> Recipe:
    """Gives the recipe in which each drafter trains on from its run. What has learnt a benchmark starts afresh."""
    excluded = workspace.sample_set_of(datasets).excluded_ids
    keys: dict[str, dict[str, Any]] = {}
    for name, run in runs.items():
        seen = seen_by(run.trained)
        if excluded and not excluded.isdisjoint(seen["sample_id"]):
            logger.info("%s starts afresh: drafter %s was trained on prompts of training.exclude", name, run.label)
            continue
        logger.info("%s trains on from drafter %s", name, run.label)
        keys[name] = {"init": _local_folder(sound_export(workspace.store, workspace.target, run.trained, run.export))}
        if (
            _has_learnt_these_answers(run, workspace, datasets)
            and "share" not in workspace.drafters[name].settings.model_fields_set
        ):
            keys[name]["share"] = _share_to_train_on(workspace, name, datasets, set(seen["sample_id"]))
    return workspace.recipe.with_training(keys)


def _has_learnt_these_answers(run: StoredRun, workspace: Workspace, datasets: Sequence[DatasetChain]) -> bool:
    """Tells whether a prompt that the drafter has seen is an old sample. With other weights or answers, it is not."""
    earlier = {data.name: data.generated_with for data in run.datasets if data.find("generate")}
    generated = (data for data in datasets if data.name in earlier and not data.is_imported)
    has_same_weights = TrainedWith.of(run.trained.manifest.spec).revision == workspace.target.revision
    return has_same_weights and all(
        replace(earlier[each.name], keeps=None) == replace(each.generated_with, keeps=None) for each in generated
    )


def _share_to_train_on(workspace: Workspace, name: str, datasets: Sequence[DatasetChain], seen: set[str]) -> float:
    """Takes all that is new, and a bounded number of old samples, which keep the drafter's τ on earlier traffic."""
    samples = sides_for(workspace.drafters[name], workspace.sample_set_of(datasets))[0]
    new = sum(sample.sample_id not in seen for sample in samples)
    old = max(OLD_FOR_EACH_NEW * new, FEWEST_OLD)
    if new + old >= len(samples):
        return 1
    logger.info("%s trains on %s new samples, and on %s of the earlier ones", name, f"{new:,}", f"{old:,}")
    return (new + old - 0.5) / len(samples)  # A share is rounded up to whole samples.


def _local_folder(exported: Artifact) -> str:
    if not exported.uri.startswith(S3_SCHEME):
        return exported.uri
    folder = cache_folder("drafters") / exported.manifest.spec.fingerprint
    exported.copy_to(folder)
    return str(folder)
