"""Finding a recipe's mistakes before any heavy work."""

import logging
import shutil
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING

from draftmill.engines.sglang.layers import sglang_layer_ids
from draftmill.errors import DataError, RecipeError, SourceUnreachableError, StoreError
from draftmill.prompts.benchmark_files import read_benchmarks
from draftmill.prompts.overlap import Benchmarks
from draftmill.prompts.reader import PromptReader, Reject
from draftmill.prompts.sources.resolve import resolve_source
from draftmill.prompts.templating import ChatTemplate
from draftmill.recipe import DatasetSettings, EngineSettings, Recipe, StageName, TrainingSettings, reaches
from draftmill.store import Store
from draftmill.target import Shape, Target, defaults

if TYPE_CHECKING:
    from draftmill.stages.warm_start import WarmStart

logger = logging.getLogger(__name__)

SAMPLED_ROWS = 100


@dataclass(frozen=True)
class Checked:
    store: Store
    target: Target
    template: ChatTemplate
    benchmarks: Benchmarks | None
    start: "WarmStart | None" = None

    def fitted(self, recipe: Recipe) -> Recipe:
        """The recipe, with the layers that its warm start reads."""
        if self.start is None:
            return recipe
        extraction = recipe.extraction.model_copy(update={"layers": tuple(self.start.config.layers)})
        return recipe.model_copy(update={"extraction": extraction})


def preflight(recipe: Recipe, until: StageName = "evaluate") -> Checked:
    _check_store_is_named(recipe)
    if (until := recipe.last_stage(until)) == "ngram" and "ngram" not in recipe.drafters:
        raise RecipeError("drafters: it leaves out ngram, so the run can't stop there")
    for dataset in recipe.datasets:
        _check_source(dataset)
    _check_engine(recipe.engine, until)
    checked = open_recipe(recipe, until)

    from draftmill.stages.export import check_exportable
    from draftmill.stages.train import config_to_train
    from draftmill.target.weights import check_tensor_names

    target = checked.target
    if reaches(until, "extract"):
        layers = defaults.layers(checked.fitted(recipe).extraction, target.shape)
        defaults.codec(recipe.extraction, target.shape)
        if reaches(until, "validate"):
            check_tensor_names(target)
        if reaches(until, "train"):
            _check_training(recipe.training, target.shape)
            _check_online(recipe)
            config = config_to_train(recipe, target.shape, checked.start)
            if reaches(until, "export"):
                check_exportable(config, target, recipe.export)
        if recipe.engine.kind == "sglang":
            sglang_layer_ids(target.architecture, layers)
        if checked.start and reaches(until, "train"):  # A wrong tensor must not wait for days of extraction.
            checked.start.load(target)

    try:
        checked.store.check_writable()
    except StoreError as error:
        raise RecipeError(f"store: {error}") from None
    return checked


def open_recipe(recipe: Recipe, until: StageName = "evaluate") -> Checked:
    """Enough to find and read what is stored. It writes nothing, and needs neither the sources nor an engine."""
    _check_store_is_named(recipe)
    benchmarks = _read_benchmarks(recipe.training.exclude) if until == "ngram" or reaches(until, "train") else None

    # transformers takes seconds to import, and a missing file should not wait for that.
    from draftmill.stages.warm_start import warm_start
    from draftmill.target.resolve import resolve_target

    target, tokenizer = resolve_target(recipe.target)
    start = warm_start(recipe.training.init, target) if recipe.training.init and "eagle3" in recipe.drafters else None
    return Checked(Store(recipe.store), target, ChatTemplate(tokenizer, target.profile), benchmarks, start)


def _check_store_is_named(recipe: Recipe) -> None:
    if "YOUR_BUCKET" in recipe.store:
        raise RecipeError("store: name a bucket of your own, as in --set store=s3://BUCKET/PREFIX")


def _check_engine(engine: EngineSettings, until: StageName) -> None:
    """Servers are checked when they are first needed, so that a cached run needs none."""
    if engine.launch and not shutil.which(engine.launch.python):
        raise RecipeError(f"engine.launch.python: no such program: {engine.launch.python}")
    if engine.urls and not engine.spool and reaches(until, "extract"):
        raise RecipeError("engine.spool: to extract from running servers, name the folder that their plugin writes to")


def _check_training(settings: TrainingSettings, shape: Shape) -> None:
    import torch

    defaults.trains_head(settings, shape)
    if (batches := defaults.accumulation(settings, shape)) % settings.ranks:
        logger.warning("%d processes can't share %d batches a step evenly, so some will wait", settings.ranks, batches)
    if 0 < (gpus := torch.cuda.device_count()) < settings.processes:
        raise RecipeError(f"training.processes: {settings.processes} is more than this host's {gpus} GPUs")
    if settings.fp8 and gpus and torch.cuda.get_device_capability() < (8, 9):
        raise RecipeError(f"training.fp8: {torch.cuda.get_device_name()} has no FP8")
    if settings.hosts and not shutil.which(settings.ssh[0]):
        raise RecipeError(f"training.ssh: no such program: {settings.ssh[0]}")
    if settings.wandb_project and not find_spec("wandb"):
        raise RecipeError("training.wandb_project: the wandb package is not installed")


def _check_online(recipe: Recipe) -> None:
    extraction, launch = recipe.extraction, recipe.engine.launch
    if not extraction.is_online:
        return
    if recipe.training.hosts and not extraction.buffer:
        raise RecipeError(
            "extraction.buffer: with training.hosts, name a folder or an s3:// prefix that all of them see"
        )
    if launch and not any(word.startswith(("--base-gpu-id", "--mem-fraction-static")) for word in launch.args):
        logger.warning(
            "Online, SGLang runs while the trainer does, and both start from the first GPU. Give engine.launch.args a "
            "--base-gpu-id past the trainer's, or a lower --mem-fraction-static"
        )
    try:
        if extraction.buffer:
            Store(extraction.buffer).check_writable()
    except StoreError as error:
        raise RecipeError(f"extraction.buffer: {error}") from None


def _check_source(dataset: DatasetSettings) -> None:
    try:
        source = resolve_source(dataset)
        if source.is_remote:  # Its rows are read within a minute anyway, and would be fetched twice.
            return
        top = dataset.model_copy(update={"limit": min(dataset.limit or SAMPLED_ROWS, SAMPLED_ROWS), "shuffle": False})
        reader = PromptReader(top, source, lambda prompt: None)
        first = next((item for item in list(reader) if isinstance(item, Reject)), None)
        if not reader.tally.rows_read:
            raise DataError(f"{dataset.source} is empty")
        if first and reader.tally.rows_set_aside["unusable"] == reader.tally.rows_read and dataset.max_rejected < 1:
            raise DataError(f"{dataset.source} does not start with prompts; {first.place}: {first.reason}")
    except SourceUnreachableError:
        raise
    except DataError as error:
        raise RecipeError(f"datasets.{dataset.name}.source: {error}") from None


def _read_benchmarks(sources: tuple[str, ...]) -> Benchmarks | None:
    try:
        return read_benchmarks(sources) if sources else None
    except SourceUnreachableError:
        raise
    except DataError as error:
        raise RecipeError(f"training.exclude: {error}") from None
