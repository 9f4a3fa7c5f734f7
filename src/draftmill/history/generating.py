"""Generating with a drafter, for `engine.launch.drafter`. It changes how fast the answers come, and nothing else."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from draftmill.drafters.stored import TrainedWith
from draftmill.engines import Engine
from draftmill.engines.registry import SERVING_BACKENDS
from draftmill.errors import RecipeError
from draftmill.evaluation.servers import ServedDrafter, Servers, make_workload
from draftmill.history.benching import find_contenders
from draftmill.history.stored_runs import LATEST, stored_runs
from draftmill.registry import DRAFTER_FAMILIES
from draftmill.runtime.folders import cache_folder
from draftmill.stages.bench import Contender, serve_beside_plain
from draftmill.stages.generate import sampling_in
from draftmill.stages.lookup import Lookup
from draftmill.stages.workspace import Workspace
from draftmill.store import Artifact

logger = logging.getLogger(__name__)

LEAST_SPEED_UP = 1.05
"""Less is within the noise of one timing."""

_STORED_ID = re.compile(rf"[0-9a-f]{{4,}}|{LATEST}(:.+)?")


def drafter_to_generate_with(workspace: Workspace) -> Contender | None:
    """Finds the drafter that the recipe names. With `auto`, there may be none yet."""
    recipe = workspace.recipe
    wanted = recipe.engine.launch.drafter if recipe.engine.launch else "none"
    if wanted == "none":
        return None
    if recipe.extraction.mode == "one_pass" and recipe.trained_drafters:
        raise RecipeError("engine.launch.drafter: a server can't draft while it captures; leave out one_pass")
    if recipe.served_on != recipe.engine.kind:
        raise RecipeError(f"engine.launch.drafter: this needs an export.engine of {recipe.engine.kind}")
    if wanted == "auto":
        runs = (
            run
            for run in stored_runs(workspace.store)
            if run.results
            and run.family_name in DRAFTER_FAMILIES
            and TrainedWith.of(run.trained.manifest.spec).revision == workspace.target.revision
        )
        best = max(runs, key=lambda run: (run.results and run.results["tau"]) or 1, default=None)
        if best is None:
            logger.info("The store has no drafter for these weights yet, so the target generates alone")
            return None
        wanted = best.id
    is_stored = _STORED_ID.fullmatch(wanted) and not Path(wanted).is_dir()
    ids, saved = ([wanted], []) if is_stored else ([], [wanted])
    try:
        return find_contenders(Lookup(workspace), ids, saved)[0]
    except RecipeError as error:
        raise RecipeError(f"engine.launch.drafter: {error}") from None


def faster_engine(workspace: Workspace, contender: Contender, prompts: Sequence[Artifact]) -> Engine | None:
    """Times the target with the drafter and without, at the generation's load. Gives an engine if that pays.

    The timing also shows whether the server changes greedy answers with it, or ignores the temperature.
    """
    recipe = workspace.recipe
    target = workspace.target
    drafter = ServedDrafter(contender.files, contender.speculations[0])
    backend = SERVING_BACKENDS[recipe.engine.kind]
    fit = backend.fit_here(recipe.engine, target, drafter.weight_bytes)
    load = min(fit.concurrency if fit else recipe.engine.concurrency, sum(each.manifest.rows for each in prompts))
    sampling = sampling_in(recipe.generation)
    share = workspace.held_out_share
    workload = make_workload(prompts, share, target, workspace.max_new_tokens, sampling, recipe.evaluation, [load])
    servers = Servers(target, backend.for_generation(recipe.engine), workload)
    shape = serve_beside_plain(servers, contender, drafter.speculation, servers.serve(None, "the target alone"))
    if shape.fault:
        return None
    speed_up = shape.timings[0].speed_up
    pays = speed_up >= LEAST_SPEED_UP
    verdict = "generates with it" if pays else "generates alone"
    logger.info("At %d requests, %s gives %.2f times the speed, so the target %s", load, shape.title, speed_up, verdict)
    if not pays:
        return None
    folder = drafter.files
    if isinstance(folder, Artifact):  # The store may be on S3, and the copy is verified.
        stored = folder
        folder = cache_folder("drafters") / stored.manifest.spec.fingerprint
        stored.copy_to(folder)
    settings = recipe.engine.model_copy(update={"launch": servers.launch_for(drafter), "concurrency": load})
    return backend.engine(target, settings, speculation=replace(drafter.speculation, path=str(folder)))
