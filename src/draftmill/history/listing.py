"""The tables of `draftmill runs` and `draftmill compare`."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import cache, reduce
from typing import Any

import polars as pl

from draftmill.errors import DamagedRecordError, DataError, NewerFormatError, RecipeError
from draftmill.evaluation.counts import difference, stored_counts, tau_interval, tau_of
from draftmill.evaluation.results import DrafterResults, results_in
from draftmill.evaluation.speeds import Speeds, stored_speeds
from draftmill.history.stored_runs import StoredRun, differing_settings, find_run, stored_runs
from draftmill.recipe import Recipe
from draftmill.registry import NGRAM
from draftmill.stages.recipe_names import name_in
from draftmill.stages.revisions import under_stored_name
from draftmill.store import Artifact, Store
from draftmill.store.pointers import pinned_ids, read_latest, recipe_names
from draftmill.target import Target

logger = logging.getLogger(__name__)


def open_store(recipe: Recipe) -> Store:
    recipe.check_store_is_named()
    return Store(recipe.store)


def target_in(store: Store, recipe: Recipe) -> Target:
    from draftmill.target.resolve import resolve_target  # Listing drafters needs neither transformers nor the hub.

    return under_stored_name(store, resolve_target(recipe.target)[0])


def list_runs(recipe: Recipe, *, with_copies: bool = False, with_ngram: bool = False) -> list[dict[str, Any]]:
    store = open_store(recipe)
    runs = [run for run in stored_runs(store) if with_copies or not run.is_copy]
    lister = _Lister(store, recipe)
    rows = lister.trained_rows(runs, [run.stored_counts() for run in runs])
    return [*rows, *lister.ngram_rows()] if with_ngram else rows


def compare_runs(recipe: Recipe, wanted: Sequence[str]) -> dict[str, Any]:
    """Measures each against the first, on the held-out prompts that all of them have."""
    store = open_store(recipe)
    every = stored_runs(store)
    runs = [find_run(every, store, recipe, each) for each in wanted]
    if len({run.id for run in runs}) < max(2, len(runs)):
        raise RecipeError("name two or more different drafters to compare; `draftmill runs` lists them")
    tables = counts_of(runs, recipe)
    shared = reduce(lambda one, other: one.join(other, "sample_id", "semi"), tables)
    if shared.is_empty():
        raise DataError("these drafters have no held-out prompt in common; score each with `evaluate --id --prompts`")
    tables = [table.join(shared, "sample_id", "semi") for table in tables]
    rows = _Lister(store, recipe).trained_rows(runs, tables)
    for row, table in zip(rows, tables, strict=True):
        by_dataset = table.partition_by("dataset", as_dict=True)
        row |= {"tau": tau_of(table), "by_dataset": {name: tau_of(by_dataset[name,]) for (name,) in sorted(by_dataset)}}
    for row, table in zip(rows[1:], tables[1:], strict=True):
        lead = difference(table, tables[0])
        row["difference"] = asdict(lead) | {"verdict": lead.verdict}
    return {"shared_samples": len(shared), "drafters": rows, "cautions": _cautions(rows)}


def counts_of(runs: Sequence[StoredRun], recipe: Recipe) -> list[pl.DataFrame]:
    target = cache(lambda: target_in(runs[0].store, recipe))
    return [counts if (counts := run.stored_counts()) is not None else run.replayed_counts(target()) for run in runs]


class _Lister:
    """Makes the drafters' rows, from one reading of the store's pins, pointers and measured speeds."""

    def __init__(self, store: Store, recipe: Recipe) -> None:
        self._store = store
        self._measured = stored_speeds(store)
        self._load = recipe.evaluation.served_concurrency
        self._pins = pinned_ids(store.files)
        self._latest = _latest_of(store)
        self._recipe_name = None
        with suppress(RecipeError):  # A list of the store's drafters needs no name.
            self._recipe_name = name_in(store, recipe)

    def trained_rows(self, runs: Sequence[StoredRun], tables: Sequence[pl.DataFrame | None]) -> list[dict[str, Any]]:
        return [
            self._row(run.family_name, run.trained, run.export, run.results, counts, run.speeds_among(self._measured))
            | {"settings": settings}
            for run, counts, settings in zip(runs, tables, differing_settings(runs), strict=True)
        ]

    def ngram_rows(self) -> Iterator[dict[str, Any]]:
        for made in self._store.of_stage("ngram"):
            narrowed = (each.narrowed_to({made.path: NGRAM}) for each in self._measured)
            speeds = next((each for each in narrowed if each.served), None)
            yield self._row(NGRAM, made, made, results_in(made), stored_counts(made), speeds) | {"settings": {}}

    def _row(
        self,
        family: str,
        made: Artifact,
        files: Artifact | None,
        results: DrafterResults | None,
        counts: pl.DataFrame | None,
        speeds: Speeds | None,
    ) -> dict[str, Any]:
        drafter_id = made.manifest.spec.fingerprint
        return {
            "id": drafter_id,
            "drafter": family,
            "created": made.manifest.created,
            "tau": results["tau"] if results else None,
            "tau_interval": None if counts is None else tau_interval(counts),
            "draft_length": results["draft_length"] if results else None,
            **_served_speed(results, speeds, self._load),
            "uri": files and files.uri,
            "pinned": drafter_id in self._pins,
            "latest": self._recipe_name in self._latest[made.path],
            "latest_of": self._latest[made.path],
        }


def _latest_of(store: Store) -> dict[str, list[str]]:
    """Gives the recipes whose pointers name each path."""
    recipes = defaultdict(list)
    for name in recipe_names(store.files):
        try:
            for path in {path for part in read_latest(store.files, name).values() for path in part.stages.values()}:
                recipes[path].append(name)
        except (DamagedRecordError, NewerFormatError) as error:
            logger.warning("%s", error)
    return recipes


def _served_speed(results: DrafterResults | None, speeds: Speeds | None, load: int) -> dict[str, Any]:
    """Gives its fastest shape's figures at the load that is nearest to the recipe's, or else the serving gate's."""
    if speeds and (ranked := speeds.ranked(speeds.nearest_load(load))):
        timing = ranked[0].at(speeds.nearest_load(load))
        return timing.model_dump(include={"tokens_per_second", "speed_up", "concurrency"})
    gate = results.get("served") if results else None
    if gate:
        speed_up = gate["tokens_per_second"] / gate["tokens_per_second_without_drafter"]
        return {
            "tokens_per_second": gate["tokens_per_second"],
            "speed_up": speed_up,
            "concurrency": gate["concurrency"],
        }
    return {"tokens_per_second": None, "speed_up": None, "concurrency": None}


def _cautions(rows: Sequence[dict[str, Any]]) -> list[str]:
    cautions = []
    if any(key.startswith(("generation.", "target.")) for row in rows for key in row["settings"]):
        cautions.append("The prompts are the same, but each drafter is measured on the answers of its own run.")
    if len({(row["drafter"], row["draft_length"]) for row in rows}) > 1:
        cautions.append("Their drafts differ in length or in cost, so a higher acceptance length need not be faster.")
    return cautions
