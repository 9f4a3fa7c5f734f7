"""Finding a recipe's mistakes before any heavy work."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from draftmill.engines.sglang.layers import sglang_layer_ids
from draftmill.errors import DataError, RecipeError, StoreError
from draftmill.prompts.prompt import Reject
from draftmill.prompts.reader import read_prompts
from draftmill.prompts.templating import ChatTemplate
from draftmill.recipe import DatasetSettings, EngineSettings, Recipe, StageName, reaches
from draftmill.store import Store
from draftmill.target import Target, defaults

SAMPLED_ROWS = 100


@dataclass(frozen=True)
class Checked:
    store: Store
    target: Target
    template: ChatTemplate


def preflight(recipe: Recipe, until: StageName = "evaluate") -> Checked:
    for dataset in recipe.datasets:
        _check_source(dataset)
    _check_engine(recipe.engine, until)

    # transformers takes seconds to import, and a missing file should not wait for that.
    from draftmill.target.resolve import resolve_target
    from draftmill.target.weights import check_tensor_names

    target, tokenizer = resolve_target(recipe.target)
    if reaches(until, "extract"):
        layers = defaults.layers(recipe.extraction, target.shape)
        if reaches(until, "train"):
            defaults.draft_vocab_size(recipe.training, target.shape)
            check_tensor_names(target)
        if reaches(until, "export") or recipe.engine.kind == "sglang":
            sglang_layer_ids(target.architecture, layers)

    store = Store(recipe.store)
    try:
        store.check_writable()
    except StoreError as error:
        raise RecipeError(f"store: {error}") from None
    return Checked(store, target, ChatTemplate(tokenizer))


def _check_engine(engine: EngineSettings, until: StageName) -> None:
    """Servers are checked when they are first needed, so that a cached run needs none."""
    if engine.launch and not shutil.which(engine.launch.python):
        raise RecipeError(f"engine.launch.python: no such program: {engine.launch.python}")
    if engine.urls and not engine.spool and reaches(until, "extract"):
        raise RecipeError("engine.spool: to extract from running servers, name the folder that their plugin writes to")


def _check_source(dataset: DatasetSettings) -> None:
    key, path = f"datasets.{dataset.name}.source", Path(dataset.source)
    if "://" in dataset.source:
        raise RecipeError(f"{key}: only a local file can be read")
    try:
        if not path.is_file():
            raise RecipeError(f"{key}: {'not a file' if path.exists() else 'no such file'}: {path}")
        rows = list(read_prompts(path, min(dataset.limit or SAMPLED_ROWS, SAMPLED_ROWS)))
    except OSError as error:
        raise RecipeError(f"{key}: can't read {path}: {error.strerror}") from None
    except DataError as error:
        raise RecipeError(f"{key}: {error}") from None
    rejects = [row for row in rows if isinstance(row, Reject)]
    if not rows:
        raise RecipeError(f"{key}: {path} is empty")
    if len(rejects) == len(rows) and dataset.max_rejected < 1:
        raise RecipeError(f"{key}: {path} does not start with prompts; line {rejects[0].line}: {rejects[0].reason}")
