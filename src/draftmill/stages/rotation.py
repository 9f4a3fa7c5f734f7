"""Keeping the rows of log files that have been rotated away, so that `follow` never trains on less than it had."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

from draftmill.runtime.hashing import digest
from draftmill.samples.stats import prompt_stats
from draftmill.samples.tables import IMPORTED_SCHEMA, PROMPTS, PROMPTS_SCHEMA, REJECTS
from draftmill.stages.sharding import ids_checksum
from draftmill.store import Artifact, ArtifactWriter, Shard, Spec, Store
from draftmill.store.artifact import open_artifact
from draftmill.store.pointers import DATA, read_latest
from draftmill.store.tables import PARQUET, encode_rows, read_rows

logger = logging.getLogger(__name__)

SHARD_ROWS = 4096
ROTATED = " (rotated away)"
"""This ends the file name of a row that only the store has."""

Row = dict[str, Any]


def latest_prompts(store: Store, recipe_name: str, wanted: Spec) -> Artifact | None:
    """Finds the recipe's latest prompts of the dataset, if they were read as `wanted` reads them, from any files."""
    data = read_latest(store.files, recipe_name).get(DATA)
    path = data.datasets.get(str(wanted.dataset), {}).get("tokenize") if data else None
    found = open_artifact(store.files, path) if path else None
    files = {"source": None, "keeps": None}
    return found if found and found.manifest.spec.settings | files == wanted.settings | files else None


def report_rotated(prompts: Artifact, dataset: str) -> None:
    if count := prompt_stats(prompts).get("rotated"):
        logger.info(
            "%s: %s stored prompts are of files that its source no longer has, and are kept; `run` drops them",
            dataset,
            f"{count:,}",
        )


def with_rotated_rows(store: Store, present: Artifact, earlier: Artifact) -> Artifact:
    """Gives the prompts that the source has now, after those that `earlier` has of files that are gone."""
    gone = _rotated_files(present, earlier)
    if not gone:
        return present

    def build(writer: ArtifactWriter) -> Artifact:
        stats: dict[str, Any] = dict(prompt_stats(present))
        kept: list[int] = []
        rows = _merged_rows(present, earlier, gone, kept)
        shards: list[Shard] = []
        while group := list(islice(rows, SHARD_ROWS)):
            shards.append(commit_prompts(writer, len(shards), group))
        content = digest([shard.content for shard in shards])
        shards += [writer.adopt(shard.name, present, shard) for shard in present.shards(REJECTS)]
        stats |= {key: stats[key] + len(kept) for key in ("rows_read", "rows_kept", "prompts")} | {"rotated": len(kept)}
        del stats["split"]  # It is worked out from the rows where it is missing.
        if "answers" in stats:
            longest = max(stats["answers"]["longest"], *kept)
            stats["answers"] = stats["answers"] | {"longest": longest}
        return writer.finish(shards, rows=stats["prompts"], content=content, stats=stats)

    spec = present.manifest.spec
    return store.obtain(
        spec.model_copy(update={"settings": spec.settings | {"keeps": earlier.manifest.content}}), build
    )


def commit_prompts(writer: ArtifactWriter, number: int, rows: Sequence[Row]) -> Shard:
    content = digest([_row_content(row) for row in rows])
    schema = IMPORTED_SCHEMA if {"import", "texts"} & writer.spec.settings.keys() else PROMPTS_SCHEMA
    inputs = digest(content, schema.names)  # Or mending an older artifact would leave shards with other columns.
    data = encode_rows(rows, schema)
    return writer.commit(f"{PROMPTS}{number:05d}", inputs, data, suffix=PARQUET, rows=len(rows), content=content)


def _row_content(row: Row) -> list[Any]:
    answer = [] if row["output_ids"] is None else [ids_checksum(row["output_ids"])]
    return [row["sample_id"], ids_checksum(row["prompt_ids"]), row["split_key"], *answer]


def _rows(prompts: Artifact) -> Iterator[Row]:
    is_imported = "import" in prompts.manifest.spec.settings
    return ({"output_ids": None, "is_imported": is_imported} | row for row in read_rows(prompts, None, PROMPTS))


def _key(row: Row) -> str:
    return _by_tokens(row) if row["is_imported"] else row["sample_id"]


def _by_tokens(row: Row) -> str:
    return digest(ids_checksum(row["prompt_ids"]), ids_checksum(row["output_ids"]))


def _rotated_files(present: Artifact, earlier: Artifact) -> set[str]:
    """A file that has lost most of its rows was rotated. One that has lost a few was edited, and they stay lost."""
    keys = {_key(row) for row in _rows(present)}
    stored: Counter[str] = Counter()
    lost: Counter[str] = Counter()
    for row in _rows(earlier):
        stored[row["file"]] += 1
        lost[row["file"]] += _key(row) not in keys
    return {file for file, count in lost.items() if count > (0 if file.endswith(ROTATED) else stored[file] / 2)}


def _merged_rows(present: Artifact, earlier: Artifact, gone: set[str], kept: list[int]) -> Iterator[Row]:
    """A row keeps the id that it had, so that its states are reused, and it never counts as unseen.

    `kept` gets the length of each rotated row's answer.
    """
    keys = {_key(row) for row in _rows(present)}
    earlier_ids = {_key(row): row["sample_id"] for row in _rows(earlier)}
    taken = set(earlier_ids.values())

    def rotated() -> Iterator[Row]:
        for row in _rows(earlier):
            if row["file"] in gone and _key(row) not in keys:
                kept.append(0 if row["output_ids"] is None else len(row["output_ids"]))
                yield row | {"file": row["file"].removesuffix(ROTATED) + ROTATED}

    def id_of(row: Row) -> str:
        # Another answer to a prompt that is stored already needs an id of its own.
        return earlier_ids.get(_key(row)) or (_by_tokens(row) if row["sample_id"] in taken else row["sample_id"])

    return chain(rotated(), (row | {"sample_id": id_of(row)} for row in _rows(present)))
