"""A recipe, opened: its store, its target, its drafters and its engine. All stages of a run share one."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from draftmill.drafters.planned import PlannedDrafter
from draftmill.drafters.warm_start import WarmStart, warm_start
from draftmill.engines import Engine, Sampling
from draftmill.engines.registry import as_served_by, make_engine
from draftmill.errors import DataError, RecipeError, SourceUnreachableError
from draftmill.evaluation.replay import served_sampling
from draftmill.evaluation.servers import Servers, TimeLimit, make_workload
from draftmill.integrity.checker import Checker
from draftmill.prompts.benchmarks import Benchmarks, read_benchmarks
from draftmill.prompts.templating import ChatTemplate
from draftmill.recipe import EngineSettings, ExtractionSettings, Recipe, StageName, TargetSettings, reaches
from draftmill.recipe.drafters import fill_in
from draftmill.registry import DEFAULT_FAMILY
from draftmill.runtime.gpus import card_name
from draftmill.samples.dataset import DatasetChain
from draftmill.samples.online import OnlineStates
from draftmill.samples.sources import StateSource, StoredStates
from draftmill.samples.split import SampleSet, typical_of
from draftmill.samples.stats import prompt_stats
from draftmill.stages.budget_record import as_chosen
from draftmill.stages.recipe_names import name_in
from draftmill.stages.revisions import under_stored_name
from draftmill.stages.state_shards import OnePass, Precheck
from draftmill.stages.stored_states import with_stored_codec, with_stored_layers
from draftmill.store import Store
from draftmill.store.manifest import Hardware
from draftmill.target import Target, defaults
from draftmill.target.files import fetch
from draftmill.target.resolve import resolve_target
from draftmill.training.launch import on_allocation


class Workspace:
    """It is a plain class, so that Prefect doesn't search it for futures or copy it."""

    def __init__(
        self,
        recipe: Recipe,
        store: Store,
        target: Target,
        template: ChatTemplate,
        benchmarks: Benchmarks | None = None,
        starts: Mapping[str, WarmStart] | None = None,
        until: StageName = "evaluate",
    ) -> None:
        self.recipe = recipe
        self.store = store
        self.target = target
        self.template = template
        self.benchmarks = benchmarks
        self.starts = dict(starts or {})
        self.until = recipe.last_stage(until)
        self.max_new_tokens = defaults.max_new_tokens(recipe.generation, target.shape)
        self.held_out_share = defaults.held_out(recipe.training, target.shape)
        self.keeps_rotated_rows = False
        """Whether a dataset keeps the stored rows of files that its source has lost, as it does under `follow`."""
        self.is_round = False
        """Whether the datasets are only a budget's first few prompts, which say nothing of the whole."""
        self.drafting_engine: Engine | None = None
        """This generates in place of `engine`, where a drafter makes that faster."""
        self.time_limit: TimeLimit | None = None
        """A budget sets this, for the servers that follow the training."""
        self.checker = Checker(target, template)
        self._lock = threading.RLock()  # Datasets run on threads, and must not get an engine each.
        self._engine: Engine | None = None
        self._one_pass: OnePass | None = None
        self._servers: Servers | None = None

    def take(self, recipe: Recipe, *, is_round: bool = False) -> None:
        """Goes on with another amount of data or of training, as a budget chooses them. The engine keeps running."""
        self.recipe = recipe
        self.is_round = is_round
        self.__dict__.pop("drafters", None)

    @cached_property
    def name(self) -> str:
        """Gives the recipe's name in the store."""
        return name_in(self.store, self.recipe)

    @property
    def pinned_target(self) -> TargetSettings:
        """Gives the recipe's target at this run's commit, for another process to resolve."""
        return self.recipe.target.revised(revision=self.target.hub_revision or self.recipe.target.revision)

    @property
    def stored_starts(self) -> list[str]:
        """Gives the paths of the store's own exports that a `training.init` names."""
        exports = Path(self.store.files.uri("export")).resolve()
        folders = (Path(start.model).resolve() for start in self.starts.values())
        return [f"export/{folder.name}" for folder in folders if folder.parent == exports]

    @cached_property
    def drafters(self) -> dict[str, PlannedDrafter]:
        """Gives the trained drafters by name. A recipe that lists none still reaches what the default one has
        stored."""
        entries = self.recipe.trained_drafters or fill_in([DEFAULT_FAMILY], self.recipe.training)
        offered = self.recipe.extraction.layers
        planned = (PlannedDrafter.of(each, self.target, offered, self.starts.get(each.name)) for each in entries)
        if self.recipe.extraction.is_online and not self.recipe.extraction.buffer:  # Other hosts would get no states.
            return {each.name: each for each in planned}
        return {each.name: replace(each, settings=on_allocation(each.settings)) for each in planned}

    def drafters_for(self, output_tokens: Mapping[str, int]) -> dict[str, PlannedDrafter]:
        """Plans the drafters for the answers' tokens in each dataset."""
        total = sum(tokens for name, tokens in output_tokens.items() if self.recipe.weights[name])
        return {name: drafter.for_data(total) for name, drafter in self.drafters.items()}

    @cached_property
    def extraction(self) -> ExtractionSettings:
        """Gives the recipe's settings, with every layer that a drafter reads. One extraction serves them all.

        Where the store has those layers among others, the settings have the others too, and nothing is extracted again.
        """
        layers = {layer for drafter in self.drafters.values() for layer in drafter.layers}
        if not all(drafter.start for drafter in self.drafters.values()):  # Saved drafters overrule the recipe.
            layers.update(self.recipe.extraction.layers or ())
        defaults.check_in_range(sorted(layers), self.target.shape, "extraction.layers")
        needed = self.recipe.extraction.model_copy(update={"layers": tuple(sorted(layers))})
        needed = with_stored_codec(self.store, self.recipe, self.target, needed)
        is_open = not self.recipe.extraction.layers or all(drafter.start for drafter in self.drafters.values())
        if is_open and not needed.is_online:
            return with_stored_layers(self.store, self.recipe, self.target, needed, self.max_new_tokens)
        return needed

    @cached_property
    def engine_hardware(self) -> Hardware:
        settings = self.recipe.engine
        return Hardware(gpus=settings.gpus, card=None if settings.urls else card_name())

    @property
    def engine(self) -> Engine:
        with self._lock:
            if self._engine is None:
                layers = self.extraction.layers if reaches(self.until, "extract") else None
                is_shared = self.recipe.extraction.is_online and reaches(self.until, "train")
                trainings = (each.training for each in self.recipe.trained_drafters if is_shared)
                trainer_gpus = max((each.processes for each in trainings if each.epochs != 0), default=0)
                self._engine = make_engine(self.target, self.recipe.engine, layers, trainer_gpus)
            return self._engine

    @property
    def one_pass(self) -> OnePass | None:
        with self._lock:
            if self._one_pass is None and reaches(self.until, "extract") and self.extraction.mode == "one_pass":
                self._one_pass = OnePass(self.store, self.extraction, self.target, self.engine, self.precheck)
            return self._one_pass

    @property
    def precheck(self) -> Precheck | None:
        """Checks states as they are stored, if the run goes on to validate them."""
        return Precheck(self.checker, self.recipe.validation) if reaches(self.until, "validate") else None

    def sample_set_of(self, datasets: Sequence[DatasetChain], layers: Sequence[int] | None = None) -> SampleSet:
        return SampleSet.of_recipe(self.recipe, datasets, self.benchmarks, layers)

    def servers(
        self, datasets: Sequence[DatasetChain], loads: Sequence[int] = (), engine: EngineSettings | None = None
    ) -> Servers:
        """Gives what launches and times the run's servers. It is made once, so that no server is started twice."""
        if self._servers is None:
            recipe = self.recipe
            workload = make_workload(
                [dataset.prompts for dataset in datasets],
                self.held_out_share,
                self.target,
                self.max_new_tokens,
                self.served_sampling(datasets),
                recipe.evaluation,
                loads,
            )
            self._servers = Servers(self.target, engine or recipe.engine, workload, self.time_limit)
        return self._servers

    def sampling_of(self, data: DatasetChain) -> Sampling:
        """Gives how the dataset's answers were drawn. For imported rows that don't say, the recipe does."""
        if not data.is_imported or prompt_stats(data.prompts)["answers"].get("sampling"):
            return data.generated_with.sampling
        temperature = self.recipe.answer_temperature(data.name)
        return Sampling(temperature, self.recipe.generation.top_p) if temperature else Sampling()

    def served_sampling(self, datasets: Sequence[DatasetChain]) -> Sampling:
        if all(dataset.find("generate") for dataset in datasets):
            return served_sampling(self.recipe.evaluation, self.sampling_of(typical_of(datasets)))
        generation = self.recipe.generation
        return served_sampling(self.recipe.evaluation, Sampling(generation.temperature, generation.top_p))

    def state_source(self, sample_set: SampleSet) -> StateSource:
        return (
            OnlineStates(self.engine, self.checker, self.recipe, sample_set) if sample_set.is_online else StoredStates()
        )


def open_workspace(recipe: Recipe, until: StageName = "evaluate", *, may_lack_weights: bool = False) -> Workspace:
    """Opens enough to find and read what is stored. It writes nothing, and needs neither the sources nor an engine."""
    recipe.check_store_is_named()
    benchmarks = _read_benchmarks(recipe.training.exclude) if until == "ngram" or reaches(until, "train") else None
    store = Store(recipe.store)
    target, tokenizer = resolve_target(recipe.target, may_lack_weights=may_lack_weights)
    target = as_served_by(under_stored_name(store, target), recipe.export.engine)
    starts = {
        drafter.name: warm_start(drafter.training.init, target, drafter.family)
        for drafter in recipe.trained_drafters
        if drafter.training.init
    }
    template = ChatTemplate(
        tokenizer, target.profile, partial(fetch, target.model, target.hub_revision, "tokenizer.json")
    )
    return Workspace(as_chosen(store, recipe, target), store, target, template, benchmarks, starts, until)


def _read_benchmarks(sources: tuple[str, ...]) -> Benchmarks | None:
    try:
        return read_benchmarks(sources) if sources else None
    except SourceUnreachableError:
        raise
    except DataError as error:
        raise RecipeError(f"training.exclude: {error}") from None
