"""What nothing in a store needs, and what giving up a recipe or a drafter's states would free."""

import logging
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from draftmill.drafters.stored import TrainedWith
from draftmill.errors import NewerFormatError, RecipeError, StoreError
from draftmill.evaluation.speeds import STAGE as BENCH
from draftmill.history.stored_runs import SHORT_ID
from draftmill.samples.dataset import ExtractedWith
from draftmill.samples.lineage import chain_behind
from draftmill.stages.graph import GRAPH
from draftmill.stages.lookup import Lookup
from draftmill.stages.own_answers import STAGE as OWN_ANSWERS
from draftmill.stages.step import Node
from draftmill.store import Store
from draftmill.store.artifact import read_manifest
from draftmill.store.manifest import COMMITS_FOLDER, MANIFEST_FILE, Manifest, parse_commit
from draftmill.store.pointers import (
    drafter_of,
    forget_recipe,
    move_latest,
    pinned_ids,
    pointer_part,
    read_latest,
    read_work,
    recipe_names,
    retire_work,
)
from draftmill.store.store import read_runs
from draftmill.store.writer import is_own_file

logger = logging.getLogger(__name__)

_REPORT = "report"
_DESCRIPTIONS = (*(stage.name for stage in GRAPH.values() if stage.only_describes), OWN_ANSWERS, _REPORT)
_OF_STATES = ("extract", "validate")
_FINGERPRINT = re.compile(r"[0-9a-f]{20}")


@dataclass(frozen=True)
class Garbage:
    path: str
    files: list[str]
    """These are only those that draftmill wrote, the manifest first."""
    size: int


@dataclass(frozen=True)
class GivenUp:
    """What the user lets go of, although something in the store needs it."""

    recipes: frozenset[str] = frozenset()
    """Each is a name, or NAME:DRAFTER for one of its drafters."""
    states_of: frozenset[str] = frozenset()
    """Drafters' ids."""
    unclaimed: bool = False
    """Answers that were never validated, and whose recipe the store doesn't know, since an earlier release ran it."""

    @property
    def flags(self) -> list[str]:
        return [
            *(word for name in sorted(self.recipes) for word in ("--forget", name)),
            *(word for each in sorted(self.states_of) for word in ("--drop-states", each[:SHORT_ID])),
            *(["--forget-unclaimed"] if self.unclaimed else []),
        ]


class Collector:
    """Raises a StoreError if damage hides what is needed. `lookups` are of recipes whose present settings count too."""

    def __init__(self, store: Store, lookups: Sequence[Lookup]) -> None:
        self._store = store
        self._manifests = _read_manifests(store)
        self._finished = {path: manifest for path, manifest in self._manifests.items() if manifest}
        self._made_from: dict[str, list[str]] = defaultdict(list)
        for path in self._manifests:
            for source in self._sources(path):
                self._made_from[source].append(path)
        self._live = read_runs(store.files)[0]
        self._pinned = {f"{stage}/{each}" for each in pinned_ids(store.files) for stage in ("train", "ngram")}
        self._held: dict[str, set[str]] = defaultdict(set)
        """This has what each recipe needs under its name, and what only one of its drafters needs under
        NAME:DRAFTER."""
        claimed: set[str] = set()
        for name in recipe_names(store.files):
            self._held[name] = set()
            for part, pointed_at in read_latest(store.files, name).items():
                self._held[_holder(name, drafter_of(part))] |= pointed_at.paths
            for (stage, label), work in read_work(store.files, name).items():
                self._held[_holder(name, None if _is_per_dataset(stage) else label)].update(work.paths)
                claimed.update(work.superseded)
        self._retired: list[str] = []
        """The drafters that a recipe has had, and no longer lists."""
        for lookup in lookups:
            name, recipe = lookup.workspace.name, lookup.workspace.recipe
            self._held[name] |= self._reached(lookup)
            listed = {_holder(name, entry if isinstance(entry, str) else entry.name) for entry in recipe.drafters}
            self._retired += (each for each in self._held if each.startswith(f"{name}:") and each not in listed)
        self._recipes = [name for name in self._held if ":" not in name]
        claimed.update(*self._held.values())
        self._unclaimed = {
            path
            for path in self._manifests.keys() - claimed
            if _stage_of(path) == "generate" and "validate" not in map(_stage_of, self._made_from[path])
        }
        self._data_of = cache(self._find_data)
        self._files_of = cache(lambda path: _own_files(store, path, self._manifests[path]))

    def garbage(self, given_up: GivenUp) -> list[Garbage]:
        if unknown := sorted(given_up.recipes - self._held.keys()):
            raise RecipeError(f"--forget: the store has no recipe {unknown[0]:.80}, only {', '.join(self._held)}")
        kept = self._needed(given_up)
        return [found for path in self._manifests if path not in kept and (found := self._files_of(path))]

    def offers(self, given_up: GivenUp) -> list[tuple[GivenUp, int]]:
        """Lists what else could be given up, each with the bytes that this would free, the most first."""
        sharing: dict[frozenset[str], set[str]] = defaultdict(set)
        for drafter in self._drafters_among(self._pinned.union(*self._held.values())):
            sharing[self._states_of(drafter)].add(drafter.removeprefix("train/"))
        choices = [
            *(GivenUp(recipes=frozenset([name])) for name in (*self._recipes, *self._retired)),
            *(GivenUp(states_of=frozenset(ids)) for ids in sharing.values()),
            GivenUp(unclaimed=True),
        ]
        freed = sum(each.size for each in self.garbage(given_up))
        found = []
        for choice in choices:
            both = replace(given_up, unclaimed=given_up.unclaimed or choice.unclaimed)
            both = replace(both, recipes=both.recipes | choice.recipes, states_of=both.states_of | choice.states_of)
            if more := sum(each.size for each in self.garbage(both)) - freed:
                found.append((choice, more))
        return sorted(found, key=lambda offer: -offer[1])

    def delete(self, given_up: GivenUp) -> list[Garbage]:
        """Deletes the garbage that no run has claimed since the listing, and returns that."""
        files = self._store.files
        found = self.garbage(given_up)
        deleted = []
        for holder in sorted(given_up.recipes, reverse=True):
            self._forget(*holder.split(":"))
        for garbage in found:
            if garbage.path not in read_runs(files)[0]:
                for file in garbage.files:
                    files.remove(f"{garbage.path}/{file}")
                files.remove_empty_folders(garbage.path)
                deleted.append(garbage)
        for stale in read_runs(files)[1]:
            files.remove(stale)
        return deleted

    def _forget(self, name: str, drafter: str | None = None) -> None:
        files = self._store.files
        if drafter:
            move_latest(files, name, {pointer_part(drafter): None})
            retire_work(files, name, lambda stage, label: label == drafter and not _is_per_dataset(stage))
        else:
            forget_recipe(files, name)

    def _needed(self, given_up: GivenUp) -> set[str]:
        kept = self._live | (set() if given_up.unclaimed else self._unclaimed)
        stateless = {f"train/{each}" for each in given_up.states_of}
        by_recipe: dict[str, set[str]] = defaultdict(set)
        for holder, paths in self._held.items():
            name = holder.partition(":")[0]
            if given_up.recipes.isdisjoint([holder, name]):
                by_recipe[name] |= paths
        for paths in (self._pinned, *by_recipe.values()):
            drafters = self._drafters_among(paths)
            kept |= paths.difference(*map(self._states_of, drafters & stateless))
            kept.update(*map(self._states_of, drafters - stateless), *map(self._results_of, drafters))
        kept = self._with_sources(kept)
        for path in self._manifests:  # Evaluations come first, so that reports see them.
            sources = self._sources(path)
            if _stage_of(path) in _DESCRIPTIONS and sources and kept.issuperset(sources):
                kept.add(path)
            # A measurement of several drafters stays with any of them. One of saved drafters has no links.
            if _stage_of(path) == BENCH and self._manifests[path] and not (sources and kept.isdisjoint(sources)):
                kept.add(path)
        return kept

    def _with_sources(self, paths: Iterable[str]) -> set[str]:
        """Adds all that they were made from, but for states and their verdicts, which need a reason of their own."""
        found = set()
        waiting = list(paths)
        while waiting:
            path = waiting.pop()
            if path not in found:
                found.add(path)
                if _stage_of(path) not in (_REPORT, BENCH):
                    waiting += (source for source in self._sources(path) if _stage_of(source) not in _OF_STATES)
        return found

    def _sources(self, path: str) -> list[str]:
        manifest = self._manifests.get(path)
        return [link.path for link in manifest.spec.upstream] if manifest else []

    def _drafters_among(self, paths: Collection[str]) -> set[str]:
        return {path for path in paths if _stage_of(path) == "train" and self._manifests.get(path)}

    def _results_of(self, drafter: str) -> set[str]:
        """Finds its exports, their evaluations, all but the states of its data, and its reports on that data."""
        data = [path for path in self._data_of(drafter) if _stage_of(path) != "extract"]
        reports = self._made_of([drafter], _REPORT)
        current = set(reports) & set(self._made_of((path for path in data if _stage_of(path) == "validate"), _REPORT))
        current = current or set(filter(None, [self._newest(reports)]))
        return {*self._made_of([drafter], "export"), *self._evaluations_of(drafter), *current, *data}

    def _states_of(self, drafter: str) -> frozenset[str]:
        return frozenset(path for path in self._data_of(drafter) if _stage_of(path) == "extract")

    def _evaluations_of(self, drafter: str) -> list[str]:
        return self._made_of(self._made_of([drafter], "export"), "evaluate")

    def _made_of(self, sources: Iterable[str], stage: str) -> list[str]:
        return [path for source in sources for path in self._made_from[source] if _stage_of(path) == stage]

    def _newest(self, paths: Iterable[str]) -> str | None:
        return max(paths, key=lambda path: self._finished[path].created, default=None)

    def _find_data(self, drafter: str) -> list[str]:
        """One set of states will do: the newest that are extracted as its own were, and have at least its layers."""
        evaluation = self._newest(self._evaluations_of(drafter))
        links = self._sources(evaluation)[1:] if evaluation else self._sources(drafter)
        layers = tuple(TrainedWith.of(self._finished[drafter].spec).drafter["layers"])
        paths: list[str] = []
        for answers, verdicts in zip(links[::2], links[1::2], strict=True):
            alike = [each for each in self._made_of([answers], "validate") if self._stands_in(each, verdicts, layers)]
            chain = chain_behind(self._store, answers, self._newest(alike) or verdicts, layers)
            paths += (artifact.path for artifact in chain.artifacts)
        return paths

    def _stands_in(self, verdicts: str, own_verdicts: str, layers: Sequence[int]) -> bool:
        states = [
            self._finished.get(self._sources(each)[1]) for each in (verdicts, own_verdicts) if self._sources(each)
        ]
        if len(states) < 2 or not (states[0] and states[1]):
            return False
        other, own = ExtractedWith.of(states[0].spec), ExtractedWith.of(states[1].spec)
        has_layers = set(layers) <= set(other.header.layers)
        return has_layers and replace(other, header=replace(other.header, layers=own.header.layers)) == own

    def _reached(self, lookup: Lookup) -> set[str]:
        lookup.everything()
        if lookup.blocked:
            raise StoreError(f"{lookup.blocked[0]}. Until then, gc can't tell which drafters the recipe reaches")
        # The lookup has also visited the first artifact that is missing, whose shards a killed run may have left.
        behind = (_behind_missing(self._store, node, path, self._manifests) for node, path in lookup.missing.items())
        return lookup.visited.union(lookup.workspace.stored_starts, *behind)


def _holder(recipe: str, drafter: str | None) -> str:
    return f"{recipe}:{drafter}" if drafter else recipe


def _is_per_dataset(stage: str) -> bool:
    return any(each.name == stage and each.per == "dataset" for each in GRAPH.values())


def _read_manifests(store: Store) -> dict[str, Manifest | None]:
    """Reads the manifest of each artifact, in the order of the stages. An unfinished one has none.

    One of a newer format is left out, since what it holds and what needs it can't be known.
    """
    manifests = {}
    for path in _artifact_paths(store):
        try:
            manifest = read_manifest(store.files, path)
        except NewerFormatError:
            continue
        if manifest is None and (damaged := store.damaged_manifest_at(path)):
            raise StoreError(
                f"{damaged} is damaged, so gc can't tell what depends on it, and has deleted nothing. "
                "Run its recipe again, which rebuilds it; or delete its folder, if no recipe needs it"
            )
        manifests[path] = manifest
    return manifests


def _behind_missing(store: Store, node: Node, path: str | None, manifests: Mapping[str, Manifest | None]) -> set[str]:
    """Finds what the recipe may reach once a missing artifact is there again. Its manifest may only have been lost."""
    if path is None:
        raise StoreError(f"the source of {node.dataset} can't be read, so gc can't tell what the recipe reaches")
    behind = {path}
    if store.files.sizes(path):
        next_stages = [stage.name for stage in GRAPH.values() if stage.after == node.stage]
        for other, manifest in manifests.items():
            is_next = _stage_of(other) in next_stages and other.split("/")[1:-1] in ([], path.split("/")[1:-1])
            # An unfinished artifact does not say what it is made from. Generations name prompts by content alone.
            if is_next and (manifest is None or node.stage == "tokenize"):
                behind.add(other)
    for other, manifest in manifests.items():
        if manifest is None:
            earlier = GRAPH[_stage_of(other)].after if _stage_of(other) in GRAPH else None
            if any(_stage_of(each) == earlier and each != path for each in behind):
                behind.add(other)
        elif any(link.path in behind for link in manifest.spec.upstream):
            behind.add(other)
    if behind - {path}:
        logger.warning(
            "%s is not whole, so the %d artifacts that may follow from it stay", store.files.uri(path), len(behind) - 1
        )
    return behind


def _stage_of(path: str) -> Any:
    return path.partition("/")[0]


def _artifact_paths(store: Store) -> Iterator[str]:
    for stage in (*GRAPH, OWN_ANSWERS, BENCH, _REPORT):
        for folder in store.folders_of(stage):
            yield from (f"{folder}/{name}" for name in store.files.children(folder) if _FINGERPRINT.fullmatch(name))


def _own_files(store: Store, path: str, manifest: Manifest | None) -> Garbage | None:
    sizes = store.files.sizes(path)
    records = [file for file in sizes if file.startswith(f"{COMMITS_FOLDER}/") and is_own_file(file)]
    if manifest is None and not records:
        return None
    named = {shard.file for shard in manifest.shards} if manifest else set()
    for record in () if manifest else records:
        if shard := parse_commit(store.files.read(f"{path}/{record}") or b""):
            named.add(shard.file)
    # The records go last, so that a deletion that is cut short can be finished.
    shards = [file for file in sizes if (file in named or is_own_file(file)) and file not in records]
    files = [*([MANIFEST_FILE] if MANIFEST_FILE in sizes else []), *shards, *records]
    return Garbage(path, files, sum(sizes.get(file, 0) for file in files))
