"""Training on from a recipe's latest drafters, as its data grows."""

import logging
from collections.abc import Iterable

from draftmill.data.frames import decode_frame
from draftmill.drafters.stored import TrainedWith
from draftmill.evaluation.counts import COUNTS, INITIAL_COUNTS, difference
from draftmill.experiments.listing import open_store
from draftmill.experiments.stored_runs import LATEST, StoredRun, find_run, latest_stages, stored_runs
from draftmill.folders import cache_folder
from draftmill.recipe import Recipe
from draftmill.recipe.drafters import DrafterSettings
from draftmill.store import Artifact
from draftmill.store.files import S3_SCHEME
from draftmill.target import Target

logger = logging.getLogger(__name__)


def latest_runs(recipe: Recipe) -> dict[str, StoredRun]:
    """By the drafter's name in the recipe, for those that have one."""
    store = open_store(recipe)
    runs, names = stored_runs(store), [each.name for each in recipe.trained_drafters]
    pointed_at = (name for name in names if latest_stages(store, recipe, name))
    return {name: find_run(runs, store, recipe, f"{LATEST}:{name}") for name in pointed_at}


def came_from(run: StoredRun, target: Target, generations: Iterable[str]) -> bool:
    """Tells whether the drafter was trained for these weights, on the generations at these paths and on no others."""
    spec = run.trained.manifest.spec
    has_seen_all = {link.path for link in spec.upstream[::2]} == set(generations)
    return has_seen_all and TrainedWith.of(spec).revision == target.revision


def starting_from(recipe: Recipe, runs: dict[str, StoredRun]) -> Recipe:
    entries: list[str | DrafterSettings] = []
    for entry in recipe.drafters:
        own = DrafterSettings(name=entry) if isinstance(entry, str) else entry
        if (run := runs.get(own.name)) and run.export:
            logger.info("%s trains on from drafter %s", own.name, run.label)
            entries.append(own.model_copy(update={"training": own.training | {"init": _local_folder(run.export)}}))
        else:
            entries.append(entry)
    return recipe.model_copy(update={"drafters": tuple(entries)})


def _local_folder(exported: Artifact) -> str:
    if not exported.uri.startswith(S3_SCHEME):
        return exported.uri
    folder = cache_folder("drafters") / exported.manifest.spec.fingerprint
    exported.copy_to(folder)
    return str(folder)


def beats_its_start(evaluation: Artifact, name: str) -> bool:
    """Compares as `draftmill compare` does, on the new held-out samples. A drafter that started from nothing passes."""
    if not evaluation.shards(INITIAL_COUNTS):
        return True
    own, initial = (decode_frame(evaluation.read(evaluation.shard(shard))) for shard in (COUNTS, INITIAL_COUNTS))
    lead = difference(own, initial)
    outcome = "moves" if lead.verdict == "better" else "stays"
    logger.info("%s against the drafter that it started from: τ %s. The latest %s", name, lead.describe(), outcome)
    return lead.verdict == "better"
