"""Finding the drafters that `draftmill bench` is to serve: the recipe's own, others in the store, or saved ones."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from draftmill.drafters.registry import family_named
from draftmill.drafters.stored import CONFIG_FILE, WEIGHTS_FILE, engine_of
from draftmill.drafters.warm_start import WarmStart, warm_start
from draftmill.engines.registry import SERVING_BACKENDS
from draftmill.engines.serving import CORPUS_FILE, ngram_speculation
from draftmill.errors import DataError, RecipeError, first_line
from draftmill.history.stored_runs import (
    LATEST,
    SHORT_ID,
    StoredRun,
    find_drafter,
    find_run,
    latest_stages,
    stored_runs,
)
from draftmill.registry import NGRAM
from draftmill.runtime.folders import cache_folder, make_folder, write_file
from draftmill.runtime.hashing import digest, file_checksum
from draftmill.stages.bench import Contender, mtp_contenders, worth_serving
from draftmill.stages.export import check_backend_can_serve, export
from draftmill.stages.lookup import Lookup
from draftmill.stages.step import Node
from draftmill.stages.workspace import Workspace
from draftmill.store.artifact import RESULTS_FILE
from draftmill.target.files import fetch

logger = logging.getLogger(__name__)


def find_contenders(lookup: Lookup, ids: Sequence[str], saved: Sequence[str]) -> list[Contender]:
    """Finds the named drafters, or else each of the recipe's: the one that its settings reach, or else its latest.

    The target's own head is always among them, if it has one.
    """
    workspace = lookup.workspace
    runs = stored_runs(workspace.store)
    if ids or saved:
        named = [*(_by_id(workspace, each) for each in ids), *(_saved(workspace, each) for each in saved)]
        return [*{contender.source: contender for contender in named}.values(), *mtp_contenders(workspace)]
    recipe = workspace.recipe
    found = []
    for name in (entry.name for entry in recipe.trained_drafters):
        trained = lookup.find(Node("train", drafter=name))
        if trained or latest_stages(workspace.store, recipe, name):
            wanted = trained.manifest.spec.fingerprint if trained else f"{LATEST}:{name}"
            found.append(_of_run(workspace, name, find_run(runs, workspace.store, recipe, wanted)))
    if NGRAM in recipe.drafters:
        if made := lookup.find(Node("ngram", drafter=NGRAM)):
            found.append(Contender.of_ngram(made))
        elif latest_stages(workspace.store, recipe, NGRAM):
            found.append(_by_id(workspace, f"{LATEST}:{NGRAM}"))
    found += mtp_contenders(workspace)
    if not found:
        raise DataError(
            f"recipe {recipe.name} has no drafter in {workspace.store.files.uri()}; "
            "run it first, or name one with --id or --drafter"
        )
    return found


def _by_id(workspace: Workspace, wanted: str) -> Contender:
    found = find_drafter(workspace.store, workspace.recipe, wanted)
    if isinstance(found, StoredRun):
        return _of_run(workspace, f"{found.family_name}-{found.id[:SHORT_ID]}", found)
    return Contender.of_ngram(found)


def _of_run(workspace: Workspace, name: str, run: StoredRun) -> Contender:
    run.check_is_for(workspace.target)
    exported = next((each for each in run.exports if engine_of(each) == workspace.recipe.served_on), None)
    exported = exported or export(workspace.store, workspace.target, run.trained, workspace.recipe.export)
    return Contender.of_export(name, workspace.store, exported, run.results, workspace.recipe.evaluation)


def _saved(workspace: Workspace, path: str) -> Contender:
    """The printed command names the folder that was served: this one, unless the engine would misread it."""
    folder = Path(path).absolute()
    settings = workspace.recipe.evaluation
    if (folder / CORPUS_FILE).is_file():
        try:
            ngram = json.loads((folder / RESULTS_FILE).read_bytes())["settings"]
            speculation = ngram_speculation(ngram, str(folder), workspace.recipe.ngram.corpus_tokens)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise RecipeError(f"--drafter: {path} has no readable {RESULTS_FILE}: {first_line(error)}") from None
        return Contender(path, file_checksum(folder / CORPUS_FILE), folder, [speculation])
    start = warm_start(path, workspace.target, key="--drafter")
    model = start.load(workspace.target)  # A server would skip a wrong tensor without a word.
    family = family_named(start.family)
    engine = workspace.recipe.served_on
    check_backend_can_serve(family, start.config, workspace.target, workspace.recipe.export)
    config_file = fetch(start.model, start.revision, CONFIG_FILE)
    assert config_file
    is_read = family.is_read_as_saved(json.loads(config_file.read_bytes()), engine)
    folder = config_file.parent if is_read else _converted(workspace, start, model)
    length = settings.for_drafter(family.draft_length(start.config)).draft_length
    shapes = worth_serving(SERVING_BACKENDS[engine], family.speculation(start.config, str(folder), length), ())
    return Contender(path, start.revision, folder, shapes[: 1 + settings.served_shapes])


def _converted(workspace: Workspace, start: WarmStart, model: Any) -> Path:
    """Writes the drafter in the engine's own layout, to a folder that outlasts the command."""
    family = family_named(start.family)
    target = workspace.target
    engine = workspace.recipe.served_on
    backend = SERVING_BACKENDS[engine]
    layer_ids = backend.layer_ids(target, start.config.layers, family.algorithm)
    exported = family.export(start.config, model.state_dict(), target, engine, layer_ids)
    folder = cache_folder("drafters") / f"{engine}-{digest(start.revision, target.revision)}"
    make_folder(folder)
    write_file(folder / WEIGHTS_FILE, exported.weights)
    write_file(folder / CONFIG_FILE, json.dumps(exported.config, indent=2).encode())
    logger.info("%s can't read %s as it is, and serves it from %s", backend.title, start.model, folder)
    return folder
