"""Prompts to `prompt_ids`."""

import json
import logging
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from draftmill.errors import DataError
from draftmill.hashing import digest, file_checksum
from draftmill.progress import track
from draftmill.prompts.prompt import Prompt, Reject, UnusableRowError
from draftmill.prompts.reader import read_prompts
from draftmill.prompts.templating import ChatTemplate
from draftmill.recipe import DatasetSettings
from draftmill.stages.shards import ids_checksum
from draftmill.store import Artifact, ArtifactWriter, Shard, Spec, Store
from draftmill.store.tables import PARQUET, encode_rows
from draftmill.target import Target

logger = logging.getLogger(__name__)

STAGE_VERSION = 1
SHARD_ROWS = 4096
MIN_ROOM_FOR_OUTPUT = 16

PROMPTS = "prompts-"
PROMPTS_SCHEMA = pa.schema(
    {
        "sample_id": pa.string(),
        "line": pa.int64(),
        "split_key": pa.float64(),
        "prompt_ids": pa.list_(pa.int32()),
        "messages": pa.string(),
        "tools": pa.string(),
    }
)
REJECTS = "rejects/rows"
REJECTS_SCHEMA = pa.schema({"line": pa.int64(), "duplicate": pa.bool_(), "reason": pa.string()})


def tokenize(store: Store, dataset: DatasetSettings, target: Target, template: ChatTemplate) -> Artifact:
    spec = Spec(
        stage="tokenize",
        stage_version=STAGE_VERSION,
        dataset=dataset.name,
        settings={
            "source": file_checksum(Path(dataset.source)),
            "limit": dataset.limit,
            "tokenizer": template.fingerprint,
            "context_length": target.shape.context_length,
            "vocab_size": target.shape.vocab_size,
        },
    )
    prompts = store.obtain(spec, lambda writer: _build(writer, dataset, target, template))
    _enforce_ceiling(prompts, dataset)
    return prompts


def _build(writer: ArtifactWriter, dataset: DatasetSettings, target: Target, template: ChatTemplate) -> Artifact:
    shards: list[Shard] = []
    rows: list[dict[str, Any]] = []
    rejects: list[dict[str, Any]] = []
    first_lines: dict[str, int] = {}

    def commit_rows() -> None:
        content = digest([(row["sample_id"], ids_checksum(row["prompt_ids"])) for row in rows])
        name, data = f"{PROMPTS}{len(shards):05d}", encode_rows(rows, PROMPTS_SCHEMA)
        shards.append(writer.commit(name, content, data, suffix=PARQUET, rows=len(rows), content=content))
        rows.clear()

    with track(f"tokenize {dataset.name}", "rows", dataset.limit) as meter:
        for item in read_prompts(Path(dataset.source), dataset.limit):
            meter.advance()
            if isinstance(item, Reject):
                rejects.append({"line": item.line, "duplicate": False, "reason": item.reason})
                continue
            line, prompt = item
            if first := first_lines.get(prompt.id):
                rejects.append({"line": line, "duplicate": True, "reason": f"the same prompt as line {first}"})
                continue
            try:
                rows.append(_row(line, prompt, target, template))
            except UnusableRowError as error:
                rejects.append({"line": line, "duplicate": False, "reason": str(error)})
                continue
            first_lines[prompt.id] = line
            if len(rows) == SHARD_ROWS:
                commit_rows()
    if rows:
        commit_rows()
    if file_checksum(Path(dataset.source)) != writer.spec.settings["source"]:
        raise DataError(f"{dataset.source} changed while it was read; run again")

    # Only the prompts count as content, so a file that was merely saved again keeps its generations.
    content = digest([shard.content for shard in shards])
    if rejects:
        data = encode_rows(rejects, REJECTS_SCHEMA)
        shards.append(writer.commit(REJECTS, digest(rejects), data, suffix=PARQUET, rows=len(rejects)))
    unusable = [reject for reject in rejects if not reject["duplicate"]]
    stats = {
        "rows_read": meter.done,
        "duplicates": len(rejects) - len(unusable),
        "rejected": len(unusable),
        "first_reject": f"line {unusable[0]['line']}: {unusable[0]['reason']}" if unusable else None,
    }
    return writer.finish(shards, rows=len(first_lines), content=content, stats=stats)


def _row(line: int, prompt: Prompt, target: Target, template: ChatTemplate) -> dict[str, Any]:
    ids, shape = template.encode(prompt), target.shape
    if not ids:
        raise UnusableRowError("the chat template gave no tokens")
    if len(ids) > shape.context_length - MIN_ROOM_FOR_OUTPUT:
        raise UnusableRowError(f"the prompt has {len(ids):,} tokens, and the context is {shape.context_length:,}")
    if max(ids) >= shape.vocab_size:
        raise UnusableRowError(f"token {max(ids)} is outside the model's vocabulary of {shape.vocab_size}")
    return {
        "sample_id": prompt.id,
        "line": line,
        "split_key": prompt.split_key,
        "prompt_ids": np.array(ids, dtype=np.int32),
        "messages": json.dumps(prompt.messages, ensure_ascii=False),
        "tools": json.dumps(prompt.tools, ensure_ascii=False),
    }


def _enforce_ceiling(prompts: Artifact, dataset: DatasetSettings) -> None:
    """After the commit, so that the rejects can be read, and on cached artifacts too."""
    stats = prompts.manifest.stats
    if not stats["rows_read"]:
        raise DataError(f"{dataset.source} is empty")
    if stats["rejected"]:
        found = f"{stats['rejected']} of {stats['rows_read']} rows can't be used"
        where = f"{stats['first_reject']}. All are in {prompts.shard_uri(prompts.shard(REJECTS))}"
        if not prompts.manifest.rows:
            raise DataError(f"{found}; {where}")
        if stats["rejected"] / stats["rows_read"] > dataset.max_rejected:
            raise DataError(f"{found}, more than datasets.{dataset.name}.max_rejected allows; {where}")
        logger.warning("%s: %s, and are set aside; %s", dataset.name, found, where)
    if stats["duplicates"] and not prompts.cached:
        logger.info("%s: %d of %d rows repeat an earlier prompt", dataset.name, stats["duplicates"], stats["rows_read"])
