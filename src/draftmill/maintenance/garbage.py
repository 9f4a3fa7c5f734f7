"""What a store holds that no given recipe reaches."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from draftmill.errors import StoreError
from draftmill.lookup import Lookup
from draftmill.stages.graph import GRAPH
from draftmill.store import Store
from draftmill.store.latest import pointed_at
from draftmill.store.live import read_runs
from draftmill.store.manifest import COMMITS_FOLDER, MANIFEST_FILE, Manifest, parse_manifest
from draftmill.store.writer import is_own_file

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
    kept = {*pointed_at(store.files), *read_runs(store.files)[0]}
    paths = list(_artifact_paths(store))
    for lookup in lookups:
        lookup.everything()
        if lookup.blocked:
            raise StoreError(f"{lookup.blocked[0]}. Until then, gc can't tell which drafters the recipe reaches")
        kept |= lookup.visited  # With the first artifact that is missing, whose shards a killed run may have left.
        for start in lookup.workspace.starts.values():
            kept |= {path for path in paths if _same_folder(store.files.uri(path), start.model)}
    found = []
    for path in paths:
        with suppress(_NewerFormatError):
            if path not in kept and not _only_describes(store, path, kept) and (garbage := _own_files(store, path)):
                found.append(garbage)
    return found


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


class _NewerFormatError(Exception):
    """What such an artifact holds, and what needs it, can't be known."""


def _artifact_paths(store: Store) -> Iterator[str]:
    for stage in (*GRAPH, _REPORT):
        for folder in store.folders_of(stage):
            yield from (f"{folder}/{name}" for name in store.files.children(folder) if _FINGERPRINT.fullmatch(name))


def _same_folder(one: str, other: str) -> bool:
    return Path(one).resolve() == Path(other).resolve()


def _manifest(store: Store, path: str) -> Manifest | None:
    data = store.files.read(f"{path}/{MANIFEST_FILE}")
    try:
        return parse_manifest(data, path) if data else None
    except StoreError:
        raise _NewerFormatError from None


def _only_describes(store: Store, path: str, kept: set[str]) -> bool:
    """Keeps an evaluation or a report if all that it is about is kept. Evaluations come first, so reports see them."""
    if path.partition("/")[0] not in _DESCRIPTIONS:
        return False
    manifest = _manifest(store, path)
    if stays := manifest is not None and all(link.path in kept for link in manifest.spec.upstream):
        kept.add(path)
    return stays


def _own_files(store: Store, path: str) -> Garbage | None:
    sizes = store.files.sizes(path)
    manifest = _manifest(store, path)
    records = [file for file in sizes if file.startswith(f"{COMMITS_FOLDER}/") and is_own_file(file)]
    if manifest is None and not records:
        return None
    named = {shard.file for shard in manifest.shards} if manifest else set()
    for record in () if manifest else records:
        with suppress(ValueError, KeyError, TypeError):
            named.add(json.loads(store.files.read(f"{path}/{record}") or b"")["file"])
    # The records go last, so that a deletion that is cut short can be finished.
    shards = [file for file in sizes if (file in named or is_own_file(file)) and file not in records]
    files = [*([MANIFEST_FILE] if MANIFEST_FILE in sizes else []), *shards, *records]
    return Garbage(path, files, sum(sizes.get(file, 0) for file in files))
