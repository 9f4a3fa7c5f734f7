"""Telling which commits of a model on the hub have the same weights, so that an edit of its README redoes nothing.

Fingerprints name a commit. So the store keeps the first commit that it saw with given weights as their name, and has a
record for each commit that a run has met. The tokenizer and the template have fingerprints of their own.
"""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from draftmill.errors import DamagedShardError
from draftmill.store import FORMAT_VERSION, Spec, Store
from draftmill.store.manifest import seal, unseal
from draftmill.store.tables import decode_rows
from draftmill.store.writer import ArtifactWriter
from draftmill.target import Target
from draftmill.target.weight_files import weights_digest

logger = logging.getLogger(__name__)

FOLDER = "targets"


def under_stored_name(store: Store, target: Target) -> Target:
    """Gives the target with the revision under which the store knows its weights. It writes nothing."""
    commit = target.hub_revision
    if commit is None:
        return target
    record = _read_record(store, commit)
    name = record["revision"] if record else _find_name(store, target.model, commit)
    return target if name == commit else replace(target, revision=name, commit=commit)


def remember_revision(store: Store, target: Target) -> None:
    """Records the commit's weights now, since the hub may have forgotten the commit by the time of the next."""
    commit = target.hub_revision
    if commit and not _read_record(store, commit) and (weights := weights_digest(target.model, commit)):
        record = {"format_version": FORMAT_VERSION, "weights": weights, "revision": target.revision}
        store.files.write(f"{FOLDER}/{commit}.json", seal(record | {"model": target.model}, indent=1))


def _find_name(store: Store, model: str, commit: str) -> str:
    stored = list(dict.fromkeys(_revisions_in(store)))
    if commit in stored or not stored:
        return commit
    weights = weights_digest(model, commit)
    for earlier in stored:
        record = _read_record(store, earlier)
        theirs = record["weights"] if record else weights_digest(model, earlier)
        if weights and theirs == weights:
            logger.info("%s has a new commit with the config and weights of %s, whose work is kept", model, earlier)
            return earlier
        if not (weights and theirs) and (not record or record["model"] == model):
            logger.warning(
                "The store has answers of revision %s, which can't be compared with today's %s. If that is the same "
                "model, stop now, and set target.revision to it to keep them",
                earlier,
                model,
            )
    return commit


def _revisions_in(store: Store) -> Iterator[str]:
    """Yields the commits whose answers the store has: the newest finished ones first, then unfinished ones."""
    finished = store.of_stage("generate")
    found = [made.manifest.spec.settings["revision"] for made in finished]
    paths = {f"{folder}/{name}" for folder in store.folders_of("generate") for name in store.files.children(folder)}
    for path in sorted(paths - {made.path for made in finished}):
        writer = ArtifactWriter(store.files, path, Spec(stage="generate", stage_version=0, settings={}))
        for shard in writer.all_committed()[-1:]:
            with suppress(DamagedShardError):
                found += [row["revision"] for row in decode_rows(writer.read(shard), ["revision"])]
    yield from (revision for revision in found if re.fullmatch("[0-9a-f]{40}", revision))


def _read_record(store: Store, commit: str) -> dict[str, str] | None:
    """Gives None for a damaged record too, which can be worked out again."""
    with suppress(ValueError, AttributeError):
        return unseal(json.loads(store.files.read(f"{FOLDER}/{commit}.json") or b""), is_required=True)
    return None
