"""What a store holds that no given recipe reaches."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from draftmill.errors import NewerFormatError, StoreError
from draftmill.evaluation.speeds import STAGE as BENCH
from draftmill.lookup import Lookup
from draftmill.stages.graph import GRAPH, Node
from draftmill.store import Store
from draftmill.store.artifact import read_manifest
from draftmill.store.latest import pointed_at
from draftmill.store.live import read_runs
from draftmill.store.manifest import COMMITS_FOLDER, MANIFEST_FILE, Manifest, parse_commit
from draftmill.store.pins import pinned_ids
from draftmill.store.writer import is_own_file

logger = logging.getLogger(__name__)

_REPORT = "report"
_DESCRIPTIONS = (*(stage.name for stage in GRAPH.values() if stage.only_describes), _REPORT)
_FINGERPRINT = re.compile(r"[0-9a-f]{20}")


@dataclass(frozen=True)
class Garbage:
    path: str
    files: list[str]
    """Only those that draftmill wrote, the manifest first."""
    size: int


def list_garbage(store: Store, lookups: Sequence[Lookup]) -> list[Garbage]:
    """Lists what can be proved to be garbage. Raises a StoreError if damage hides what the recipes reach."""
    kept = {*pointed_at(store.files), *read_runs(store.files)[0]}
    manifests = _read_manifests(store)
    kept |= _pinned(store, manifests)
    for lookup in lookups:
        lookup.everything()
        if lookup.blocked:
            raise StoreError(f"{lookup.blocked[0]}. Until then, gc can't tell which drafters the recipe reaches")
        kept |= lookup.visited  # With the first artifact that is missing, whose shards a killed run may have left.
        for node, path in lookup.missing.items():
            kept |= _behind_missing(store, node, path, manifests)
        for start in lookup.workspace.starts.values():
            kept |= {path for path in manifests if _same_folder(store.files.uri(path), start.model)}
    for path, manifest in manifests.items():  # Evaluations come first, so that reports see them.
        if _stage_of(path) in _DESCRIPTIONS and manifest and all(link.path in kept for link in manifest.spec.upstream):
            kept.add(path)
        # A measurement of several drafters stays with any of them. One of saved drafters has no links.
        links = manifest.spec.upstream if manifest and _stage_of(path) == BENCH else None
        if links is not None and (not links or any(link.path in kept for link in links)):
            kept.add(path)
    found = (_own_files(store, path, manifest) for path, manifest in manifests.items() if path not in kept)
    return [garbage for garbage in found if garbage]


def delete_garbage(store: Store, found: Sequence[Garbage]) -> list[Garbage]:
    """Deletes the artifacts that no run has claimed since, and returns those."""
    deleted = []
    for garbage in found:
        if garbage.path not in read_runs(store.files)[0]:  # A run may have started since the listing.
            for file in garbage.files:
                store.files.remove(f"{garbage.path}/{file}")
            store.files.remove_empty_folders(garbage.path)
            deleted.append(garbage)
    for stale in read_runs(store.files)[1]:
        store.files.remove(stale)
    return deleted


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


def _pinned(store: Store, manifests: Mapping[str, Manifest | None]) -> set[str]:
    """Finds the pinned drafters, their exports, and the small artifacts that describe their data. Not their states."""
    upstream = {path: {link.path for link in each.spec.upstream} for path, each in manifests.items() if each}
    trained = {f"train/{drafter_id}" for drafter_id in pinned_ids(store.files)}
    exports = {path for path, sources in upstream.items() if sources & trained}
    evaluations = {path for path, sources in upstream.items() if sources & exports and _stage_of(path) == "evaluate"}
    data = {source for path in trained | evaluations for source in upstream.get(path, ())}
    prompts = {source for path in data if _stage_of(path) == "generate" for source in upstream.get(path, ())}
    return trained | {path for path in exports if _stage_of(path) == "export"} | data | prompts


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
    for stage in (*GRAPH, BENCH, _REPORT):
        for folder in store.folders_of(stage):
            yield from (f"{folder}/{name}" for name in store.files.children(folder) if _FINGERPRINT.fullmatch(name))


def _same_folder(one: str, other: str) -> bool:
    return Path(one).resolve() == Path(other).resolve()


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
