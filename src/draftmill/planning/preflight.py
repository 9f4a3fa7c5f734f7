"""Finding a recipe's mistakes before any heavy work."""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING

from draftmill.engines.registry import check_capturable, check_runnable
from draftmill.errors import DataError, NothingToReadError, RecipeError, SourceUnreachableError, StoreError
from draftmill.prompts.reader import PromptReader, Reject
from draftmill.prompts.sources.resolve import resolve_source
from draftmill.recipe import DatasetSettings, EngineSettings, Recipe, StageName, TrainingSettings, reaches
from draftmill.registry import NGRAM
from draftmill.runtime.gpus import list_gpus
from draftmill.runtime.progress import announce_slow_imports
from draftmill.store import Store
from draftmill.store.pointers import read_latest
from draftmill.target import defaults

if TYPE_CHECKING:
    from draftmill.stages.workspace import Workspace

logger = logging.getLogger(__name__)

SAMPLED_ROWS = 100
_TOO_WIDE_FOR_A_CPU = 4096


def check_recipe(recipe: Recipe, until: StageName = "evaluate", *, keeps_rotated_rows: bool = False) -> "Workspace":
    """Checks all that a run up to `until` will need, and opens the recipe for it."""
    recipe.check_store_is_named()
    _check_not_one_of_many()
    until = recipe.last_stage(until)
    if until == "ngram" and NGRAM not in recipe.drafters:
        raise RecipeError("drafters: it leaves out ngram, so the run can't stop there")
    for dataset in recipe.datasets:
        check_source(dataset, may_be_empty=keeps_rotated_rows)
    check_engine(recipe.engine, until)
    if (
        recipe.export.launch
        and until == recipe.last_stage("evaluate")
        and not shutil.which(recipe.export.launch.python)
    ):
        raise RecipeError(f"export.launch.python: no such program: {recipe.export.launch.python}")

    # torch and transformers take seconds to import, and a missing file should not wait for that.
    announce_slow_imports()
    from draftmill.stages.revisions import remember_revision
    from draftmill.stages.workspace import open_workspace

    workspace = open_workspace(recipe, until)
    workspace.keeps_rotated_rows = keeps_rotated_rows
    if reaches(until, "generate"):
        check_runnable(workspace.target, recipe.engine)
    try:
        _check_store_answers(workspace)
        if reaches(until, "extract"):
            check_states_and_drafters(workspace, until)
        if reaches(until, "train"):
            check_training_can_start(workspace)
        workspace.store.check_writable()
    except StoreError as error:
        raise RecipeError(f"store: {error}") from None
    read_latest(workspace.store.files, workspace.name)  # A doubtful name or a damaged pointer must not wait.
    remember_revision(workspace.store, workspace.target)
    return workspace


def _check_store_answers(workspace: "Workspace") -> None:
    """The checks of the layers read the store. Where that fails, a trial write names the cause best."""
    try:
        workspace.store.folders_of("extract")
    except StoreError:
        workspace.store.check_writable()
        raise


def _check_not_one_of_many() -> None:
    """Under torchrun or `srun -n`, every copy would launch an engine and a training of its own."""
    for size, rank in (("WORLD_SIZE", "RANK"), ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID")):
        if os.environ.get(size, "1") not in ("", "1") and os.environ.get(rank, "0") not in ("", "0"):
            raise RecipeError(
                f"training.processes: this is {rank} {os.environ[rank]} of {size} {os.environ[size]}. Start draftmill "
                "once, without a launcher; it starts its own ranks, by this key and training.hosts"
            )


def check_states_and_drafters(workspace: "Workspace", until: StageName) -> None:
    """Checks that the target's class, the layers and the drafters go together. It writes nothing."""
    from draftmill.stages.export import check_backend_can_serve
    from draftmill.target.weights import check_tensor_names

    recipe, target = workspace.recipe, workspace.target
    layers = defaults.layers(workspace.extraction, target.shape)
    defaults.codec(recipe.extraction, target.shape)
    if reaches(until, "validate"):
        check_tensor_names(target)
    drafters = list(workspace.drafters.values()) if reaches(until, "train") else []
    for drafter in drafters:
        with _naming(drafter.name, workspace):
            drafter.family.hyperparameters(drafter.settled, target.shape, drafter.config)
            if reaches(until, "export"):
                check_backend_can_serve(drafter.family, drafter.config, target, recipe.export)
    check_capturable(target, recipe.engine, layers)
    if target.stated_numbering and not (recipe.engine.kind == "sglang" and recipe.validation.second_pass):
        logger.warning("Nothing in this run tests target.layer_numbering: that takes SGLang, and the second pass")


def check_training_can_start(workspace: "Workspace") -> None:
    for drafter in workspace.drafters.values():
        with _naming(drafter.name, workspace):
            _check_training(drafter.settings)
            if drafter.settings.epochs != 0:
                _check_has_a_gpu(workspace.target.shape.hidden_size)
            if drafter.start:  # A wrong tensor must not wait for days of extraction.
                drafter.start.load(workspace.target)
    _check_online(workspace.recipe)


@contextmanager
def _naming(drafter: str, workspace: "Workspace") -> Iterator[None]:
    try:
        yield
    except RecipeError as error:
        raise type(error)(f"{error} (drafter {drafter})" if len(workspace.drafters) > 1 else str(error)) from None


def check_engine(engine: EngineSettings, until: StageName) -> None:
    """Servers are checked when they are first needed, so that a cached run needs none."""
    if engine.launch and not shutil.which(engine.launch.python):
        raise RecipeError(f"engine.launch.python: no such program: {engine.launch.python}")
    if engine.urls and not engine.spool and reaches(until, "extract"):
        raise RecipeError("engine.spool: to extract from running servers, name the folder that they write states to")


def _check_training(settings: TrainingSettings) -> None:
    import torch

    from draftmill.drafters.hyperparameters import most_micro_batches

    batches = most_micro_batches(settings)
    if batches % settings.ranks:
        logger.warning("%d processes can't share %d batches a step evenly, so some will wait", settings.ranks, batches)
    gpus = torch.cuda.device_count()
    if 0 < gpus < settings.processes:
        raise RecipeError(f"training.processes: {settings.processes} is more than this host's {gpus} GPUs")
    if settings.fp8 and gpus and torch.cuda.get_device_capability() < (8, 9):
        raise RecipeError(f"training.fp8: {torch.cuda.get_device_name()} has no FP8")
    if settings.hosts and not shutil.which(settings.ssh[0]):
        raise RecipeError(f"training.ssh: no such program: {settings.ssh[0]}")
    if settings.wandb_project and not find_spec("wandb"):
        raise RecipeError("training.wandb_project: the wandb package is not installed")


def _check_has_a_gpu(hidden_size: int) -> None:
    """torch falls back on the CPU without a word. An empty CUDA_VISIBLE_DEVICES asks for it."""
    import torch

    if torch.cuda.is_available() or os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return
    on_purpose = "To train on the CPU all the same, set CUDA_VISIBLE_DEVICES to nothing"
    if list_gpus():
        raise RecipeError(
            f"training: torch {torch.__version__} sees none of this host's GPUs; install its CUDA build. {on_purpose}"
        )
    if hidden_size >= _TOO_WIDE_FOR_A_CPU:
        raise RecipeError(
            f"training: this host has no GPU, and a drafter of width {hidden_size:,} would take weeks on its CPU. "
            f"Run --until validate here, and train elsewhere. {on_purpose}"
        )


def _check_online(recipe: Recipe) -> None:
    extraction = recipe.extraction
    if not extraction.is_online:
        return
    if any(drafter.training.hosts for drafter in recipe.trained_drafters) and not extraction.buffer:
        raise RecipeError(
            "extraction.buffer: with training.hosts, name a folder or an s3:// prefix that all of them see"
        )
    try:
        if extraction.buffer:
            Store(extraction.buffer).check_writable()
    except StoreError as error:
        raise RecipeError(f"extraction.buffer: {error}") from None


def check_source(dataset: DatasetSettings, *, may_be_empty: bool = False) -> None:
    try:
        source = resolve_source(dataset)
        if source.is_remote:  # Its rows are read within a minute anyway, and would be fetched twice.
            return
        top = dataset.model_copy(update={"limit": min(dataset.limit or SAMPLED_ROWS, SAMPLED_ROWS), "shuffle": False})
        reader = PromptReader(top, source, lambda prompt: None)
        first = next((item for item in list(reader) if isinstance(item, Reject)), None)
        if not reader.tally.rows_read:
            raise NothingToReadError(f"{dataset.source} is empty")
        if first and reader.tally.rows_set_aside["unusable"] == reader.tally.rows_read and dataset.max_rejected < 1:
            raise DataError(f"{dataset.source} does not start with prompts; {first.for_logs}")
    except SourceUnreachableError:
        raise
    except DataError as error:
        if not (may_be_empty and isinstance(error, NothingToReadError)):
            raise RecipeError(f"datasets.{dataset.name}.source: {error}") from None
