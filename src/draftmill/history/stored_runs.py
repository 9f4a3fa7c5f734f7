"""The trained drafters in a store, whichever recipe made them, and the data that each came from."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

import polars as pl

from draftmill.drafters.hyperparameters import Hyperparameters
from draftmill.drafters.stored import TrainedWith, engine_of, family_and_config, load_trained
from draftmill.engines.registry import DEFAULT_BACKEND
from draftmill.errors import DataError, RecipeError
from draftmill.evaluation.counts import count_table, replay_each, stored_counts
from draftmill.evaluation.results import DrafterResults, results_in
from draftmill.evaluation.speeds import Speeds, speeds_of
from draftmill.recipe import Recipe
from draftmill.registry import DRAFTER_FAMILIES, NGRAM
from draftmill.runtime.devices import default_device
from draftmill.samples.dataset import DatasetChain
from draftmill.samples.lineage import chain_behind
from draftmill.samples.sources import StoredStates
from draftmill.samples.split import SampleSet
from draftmill.stages.recipe_names import name_in
from draftmill.store import Artifact, Store
from draftmill.store.pointers import pointer_part, read_latest
from draftmill.target import Target

LATEST = "latest"
SHORT_ID = 8


@dataclass(frozen=True)
class StoredRun:
    """A stored run is one training. Its exports and their evaluations are listed the newest first."""

    store: Store
    trained: Artifact
    exports: list[Artifact]
    evaluations: list[Artifact]
    find_chain: Callable[[str, str, tuple[int, ...]], DatasetChain]
    """`chain_behind`, remembered for all runs of a listing: most share their data, whose manifests are large."""

    @property
    def id(self) -> str:
        return self.trained.manifest.spec.fingerprint

    @property
    def family_name(self) -> str:
        return TrainedWith.of(self.trained.manifest.spec).family

    @property
    def label(self) -> str:
        return f"{self.id[:SHORT_ID]} ({self.family_name}, trained {self.trained.manifest.created})"

    @property
    def hyperparameters(self) -> Hyperparameters:
        return Hyperparameters.of(self.trained.manifest.spec)

    @property
    def is_copy(self) -> bool:
        """Tells whether it is someone's saved drafter, which was only measured here."""
        return not self.hyperparameters.epochs

    @cached_property
    def evaluation(self) -> Artifact | None:
        """Gives the newest at the first one's draft length, a served one if possible, so that τ stays as listed."""
        if not self.evaluations:
            return None
        length = self.evaluations[-1].manifest.spec.settings["draft_length"]
        alike = [each for each in self.evaluations if each.manifest.spec.settings["draft_length"] == length]
        return next((each for each in alike if each.manifest.spec.settings["served"]), alike[0])

    @property
    def results(self) -> DrafterResults | None:
        return results_in(self.evaluation) if self.evaluation else None

    @property
    def export(self) -> Artifact | None:
        """Gives the export that was evaluated, if any was."""
        path = self.evaluation and self.evaluation.manifest.spec.link_to("export").path
        return next((each for each in self.exports if each.path == path), self.exports[0] if self.exports else None)

    def narrowed_to(self, wanted: Callable[[Artifact], bool]) -> "StoredRun":
        """Keeps the `wanted` exports and their evaluations, if there are any."""
        paths = {each.path for each in self.exports if wanted(each)}
        exports = [each for each in self.exports if each.path in paths]
        evaluations = [each for each in self.evaluations if each.manifest.spec.link_to("export").path in paths]
        return replace(self, exports=exports, evaluations=evaluations) if exports else self

    @cached_property
    def datasets(self) -> list[DatasetChain]:
        """Gives what the store still has of its data."""
        newest = self.evaluations[0].manifest.spec if self.evaluations else None  # Whose states `gc` keeps.
        spec = newest or self.trained.manifest.spec
        pairs = zip(spec.links_to("generate"), spec.links_to("validate"), strict=True)
        layers = tuple(TrainedWith.of(self.trained.manifest.spec).drafter["layers"])
        chains = [self.find_chain(generations.path, verdicts.path, layers) for generations, verdicts in pairs]
        # A renamed dataset stays in its old folder.
        names = newest.settings["datasets"] if newest else [each.name for each in chains]
        return [DatasetChain(name, chain.artifacts) for name, chain in zip(names, chains, strict=True)]

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Gives all that shaped it, by the recipe's keys where it has one."""
        spec = self.trained.manifest.spec
        training = asdict(self.hyperparameters)
        training |= training.pop("objective") | {key: spec.settings.get(key) for key in ("exclude", "weights")}
        training["keep_cut_off"] = spec.settings.get("keep_cut_off", True)
        settings: dict[str, Any] = {"target.revision": TrainedWith.of(spec).revision}
        settings |= {f"training.{key}": value for key, value in training.items()}
        is_known = self.family_name in DRAFTER_FAMILIES  # Another program may have registered its family.
        config = asdict(family_and_config(self.trained)[1]) if is_known else TrainedWith.of(spec).drafter
        settings |= {f"drafter.{key}": value for key, value in config.items()}
        for data in self.datasets:
            if generations := data.find("generate"):
                settings[f"datasets.{data.name}.samples"] = generations.manifest.rows
                if data.generated_with.answered_below < 1:
                    settings[f"datasets.{data.name}.regenerate"] = data.generated_with.answered_below
                for key in () if data.is_imported else ("max_new_tokens", "temperature", "top_p", "seed"):
                    settings[f"generation.{key}"] = getattr(data.generated_with, key)
            if data.find("extract"):
                settings["extraction.codec"] = data.extracted_with.header.codec
        return settings

    def speeds_among(self, measured: list[Speeds]) -> Speeds | None:
        """Finds the newest measurement of any of its exports, or of the saved drafter that it is a copy of."""
        sources = [each.path for each in self.exports]
        if self.is_copy and self.hyperparameters.init:
            sources.append(self.hyperparameters.init)
        revision = TrainedWith.of(self.trained.manifest.spec).revision
        return speeds_of(measured, revision, dict.fromkeys(sources, self.family_name))

    def stored_counts(self) -> pl.DataFrame | None:
        """Gives its acceptance on each held-out prompt. An evaluation of format 1 has only the totals."""
        return stored_counts(self.evaluation) if self.evaluation else None

    def replayed_counts(self, target: Target) -> pl.DataFrame:
        self.check_is_for(target)
        self.check_has_its_data()
        if self.datasets[0].is_online:
            raise DataError(f"drafter {self.label} has no stored states to replay; run `draftmill evaluate --id` on it")
        family, config = family_and_config(self.trained)
        sample_set = SampleSet(self.datasets, keep_cut_off=self.settings["training.keep_cut_off"], layers=config.layers)
        drafter = family.drafter(load_trained(self.trained), target, default_device())
        length = self.results["draft_length"] if self.results else family.draft_length(config)
        (replayed,) = replay_each([drafter], sample_set.split(self.hyperparameters.held_out)[1], StoredStates(), length)
        return count_table(replayed, self.datasets)

    def check_is_for(self, target: Target) -> None:
        revision = TrainedWith.of(self.trained.manifest.spec).revision
        if revision != target.revision:
            raise RecipeError(
                f"target.model: drafter {self.label} is for the weights of revision {revision}, "
                f"and the recipe's are {target.revision}"
            )

    def check_has_its_data(self) -> None:
        if lacking := [data.name for data in self.datasets if not is_complete(data)]:
            raise DataError(
                f"the store no longer has all the states of {lacking[0]} that drafter {self.label} came from"
            )


def is_complete(data: DatasetChain) -> bool:
    """Tells whether the store has all of a dataset that a training reads."""
    found = data.find("tokenize"), data.find("generate"), data.find("extract"), data.find("validate")
    return all(artifact and artifact.is_whole() for artifact in found)


def stored_runs(store: Store) -> list[StoredRun]:
    """Lists them, the newest first."""

    exports_of = _by_source(store.of_stage("export"))
    evaluations_of = _by_source(store.of_stage("evaluate"))
    runs = []
    find_chain = cache(partial(chain_behind, store))
    for trained in store.of_stage("train"):
        exports = exports_of[trained.path, trained.manifest.content]
        evaluations = [each for made in exports for each in evaluations_of[made.path, made.manifest.content]]
        evaluations.sort(key=lambda each: each.manifest.created, reverse=True)
        runs.append(StoredRun(store, trained, exports, evaluations, find_chain))
    return runs


def _by_source(artifacts: Sequence[Artifact]) -> dict[tuple[str, str], list[Artifact]]:
    """Groups them by the path and the content of each artifact that they were made from."""
    grouped = defaultdict(list)
    for artifact in artifacts:
        for link in artifact.manifest.spec.upstream:
            grouped[link.path, link.content].append(artifact)
    return grouped


def latest_stages(store: Store, recipe: Recipe, name: str | None = None) -> dict[str, str]:
    """Follows the recipe's pointer for the drafter of that name, or else for its first trained drafter that has one."""
    pointer = read_latest(store.files, name_in(store, recipe))
    names = [name] if name else [each.name for each in recipe.trained_drafters]
    return next((pointer[part].stages for part in map(pointer_part, names) if part in pointer), {})


def find_drafter(store: Store, recipe: Recipe, wanted: str) -> StoredRun | Artifact:
    """Finds a trained drafter as `find_run` does, or an n-gram drafter by `latest:ngram` or the start of its id."""
    runs = stored_runs(store)
    if wanted == f"{LATEST}:{NGRAM}" or (wanted == LATEST and not recipe.trained_drafters):
        if stages := latest_stages(store, recipe, NGRAM):
            return store.open(stages["ngram"])
    elif wanted and not any(run.id.startswith(wanted) for run in runs):
        found = _ngram_drafters(store, wanted)
        if len(found) == 1:
            return found[0]
    return find_run(runs, store, recipe, wanted)


def _ngram_drafters(store: Store, start_of_id: str) -> list[Artifact]:
    return [made for made in store.of_stage("ngram") if made.manifest.spec.fingerprint.startswith(start_of_id)]


def id_of(drafter: StoredRun | Artifact) -> str:
    return drafter.id if isinstance(drafter, StoredRun) else drafter.manifest.spec.fingerprint


def find_run(runs: Sequence[StoredRun], store: Store, recipe: Recipe, wanted: str) -> StoredRun:
    """`wanted` is `latest`, `latest:NAME`, or the start of an id or of an export folder's name.

    Of several exports, it keeps the one that is named, or else those for the recipe's engine.
    """
    word, _, name = wanted.partition(":")
    if word == LATEST and "export" not in (stages := latest_stages(store, recipe, name or None)):
        if stages:
            raise RecipeError(f"{wanted:.80}: this command takes a trained drafter")
        raise RecipeError(f"{wanted:.80}: recipe {recipe.name} has finished no such drafter in {store.files.uri()}")
    start = stages["export"].rpartition("/")[2] if word == LATEST else wanted

    def is_named(exported: Artifact) -> bool:
        return exported.manifest.spec.fingerprint.startswith(start)

    found = [run for run in runs if start and (run.id.startswith(start) or any(map(is_named, run.exports)))]
    if len(found) != 1:
        if start and not found and _ngram_drafters(store, start):
            raise RecipeError(f"{wanted:.80}: this command takes a trained drafter")
        problem = f"{len(found)} drafters have an id that starts so" if found else "no drafter has this id"
        raise RecipeError(f"{wanted!r:.80}: in {store.files.uri()}, {problem}; `draftmill runs` lists them")
    engine = recipe.export.engine or DEFAULT_BACKEND
    return found[0].narrowed_to(is_named).narrowed_to(lambda exported: engine_of(exported) == engine)


def differing_settings(runs: Sequence[StoredRun]) -> list[dict[str, Any]]:
    """Gives each run's values of the settings that differ between runs. Sizes count only within a family."""

    def scope(run: StoredRun, key: str) -> str | None:
        return run.family_name if key.startswith(("drafter.", "training.")) else None

    @cache
    def differs(family: str | None, key: str) -> bool:
        first, *others = (run.settings.get(key) for run in runs if family in (None, run.family_name))
        return any(value != first for value in others)

    return [{key: value for key, value in run.settings.items() if differs(scope(run, key), key)} for run in runs]
