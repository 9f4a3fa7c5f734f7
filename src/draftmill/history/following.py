"""Training on from a recipe's latest drafters, as its data grows."""

import logging
from collections.abc import Mapping, Sequence

from draftmill.drafters.hyperparameters import Hyperparameters
from draftmill.drafters.stored import TrainedWith
from draftmill.errors import DataError
from draftmill.history.standing import sound_export
from draftmill.history.stored_runs import LATEST, StoredRun, find_run, latest_stages, stored_runs
from draftmill.recipe import Recipe
from draftmill.recipe.drafters import DrafterSettings
from draftmill.runtime.folders import cache_folder
from draftmill.samples.dataset import DatasetChain
from draftmill.samples.lineage import seen_by
from draftmill.samples.split import SampleSet
from draftmill.stages.workspace import Workspace
from draftmill.store import Artifact
from draftmill.store.files import S3_SCHEME
from draftmill.store.pointers import read_latest, recipe_names

logger = logging.getLogger(__name__)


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
    entries: list[str | DrafterSettings] = []
    for entry in workspace.recipe.drafters:
        own = DrafterSettings(name=entry) if isinstance(entry, str) else entry
        run = runs.get(own.name)
        if not run:
            entries.append(entry)
        elif excluded and not excluded.isdisjoint(seen_by(run.trained)["sample_id"]):
            logger.info("%s starts afresh: drafter %s was trained on prompts of training.exclude", own.name, run.label)
            entries.append(entry)
        else:
            logger.info("%s trains on from drafter %s", own.name, run.label)
            exported = sound_export(workspace.store, workspace.target, run.trained, run.export)
            entries.append(own.revised(training=own.training | {"init": _local_folder(exported)}))
    return workspace.recipe.revised(drafters=tuple(entries))


def _local_folder(exported: Artifact) -> str:
    if not exported.uri.startswith(S3_SCHEME):
        return exported.uri
    folder = cache_folder("drafters") / exported.manifest.spec.fingerprint
    exported.copy_to(folder)
    return str(folder)
