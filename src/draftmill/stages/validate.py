"""A verdict on every sample. Only those that pass reach training."""

import logging
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import polars as pl
import pyarrow as pa

from draftmill.errors import DamagedShardError, DataError
from draftmill.hashing import digest
from draftmill.progress import track
from draftmill.recipe import ValidationSettings
from draftmill.stages.checks import Finding, check_sample
from draftmill.stages.shards import refusals
from draftmill.store import Artifact, ArtifactWriter, Shard, Spec, Store
from draftmill.store.states import decode_states
from draftmill.store.tables import PARQUET, encode_rows, read_rows
from draftmill.target import Target

logger = logging.getLogger(__name__)

STAGE_VERSION = 1
STATES_SHARDS_PER_COMMIT = 64
SCHEMA = pa.schema(
    {
        "sample_id": pa.string(),
        "states_shard": pa.string(),
        "split_key": pa.float64(),
        "prompt_tokens": pa.int32(),
        "output_tokens": pa.int32(),
        "quarantined": pa.bool_(),
        "findings": pa.list_(pa.struct({"code": pa.string(), "message": pa.string()})),
    }
)


def validate(
    store: Store, settings: ValidationSettings, target: Target, generations: Artifact, states: Artifact, dataset: str
) -> Artifact:
    spec = Spec(
        stage="validate",
        stage_version=STAGE_VERSION,
        dataset=dataset,
        settings={},
        upstream=(generations.link(), states.link()),
    )
    verdicts = store.obtain(spec, lambda writer: _build(writer, target, generations, states))

    # After the commit, so that the findings can be read, and on cached artifacts too.
    stats = verdicts.manifest.stats
    if stats["quarantined"]:
        causes = ", ".join(f"{count} {code}" for code, count in stats["findings"].items())
        found = f"{stats['quarantined']} of {stats['samples']} samples failed validation ({causes})"
        if stats["quarantined"] / stats["samples"] > settings.max_quarantined:
            raise DataError(f"{found}, more than validation.max_quarantined allows; the findings are in {verdicts.uri}")
        logger.warning("%s: %s, and are left out; the findings are in %s", dataset, found, verdicts.uri)
    return verdicts


def _build(writer: ArtifactWriter, target: Target, generations: Artifact, states: Artifact) -> Artifact:
    columns = ["sample_id", "split_key", "prompt_ids", "output_ids"]
    generated = {row["sample_id"]: row for row in read_rows(generations, columns)}
    sources = states.shards()
    if [sample for source in sources for sample in source.stats["sample_ids"]] != list(generated):
        raise DataError(f"{states.uri} and {generations.uri} list different samples; delete the first and run again")

    shards: list[Shard] = []
    damaged: list[DamagedShardError] = []
    with track(f"validate {writer.spec.dataset}", "samples", len(generated)) as meter:
        for start in range(0, len(sources), STATES_SHARDS_PER_COMMIT):
            group = sources[start : start + STATES_SHARDS_PER_COMMIT]
            name = f"verdicts-{start // STATES_SHARDS_PER_COMMIT:05d}"
            inputs = digest([source.checksum for source in group], generations.manifest.content)
            if shard := writer.committed(name, inputs):
                shards.append(shard)
                meter.resumed += shard.rows
                continue
            rows: list[dict[str, Any]] = []
            for source in group:
                try:
                    rows += _verdicts(states, source, generated, target)
                except DamagedShardError as error:
                    damaged.append(error)  # Go on, so that one more run rebuilds them all.
                meter.advance(len(source.stats["sample_ids"]))
            if len(rows) == sum(len(source.stats["sample_ids"]) for source in group):
                data = encode_rows(rows, SCHEMA)
                shards.append(writer.commit(name, inputs, data, suffix=PARQUET, rows=len(rows), content=digest(rows)))
    if damaged:
        raise DamagedShardError(f"{damaged[0]} and {len(damaged) - 1} more") if damaged[1:] else damaged[0]

    table = pl.concat(pl.read_parquet(writer.read(shard)) for shard in shards)
    failed = table.filter("quarantined")
    codes = failed["findings"].explode().struct.field("code").value_counts().sort("code")
    stats = {"samples": table.height, "quarantined": failed.height, "findings": dict(codes.drop_nulls().rows())}
    return writer.finish(shards, rows=table.height - failed.height, stats=stats)


def _verdicts(
    states: Artifact, source: Shard, generated: dict[str, dict[str, Any]], target: Target
) -> Iterator[dict[str, Any]]:
    header, samples = decode_states(states.read(source))
    by_id = {sample.sample_id: sample for sample in samples}
    refused = refusals([source])
    expected = states.manifest.spec.settings["header"]
    for sample_id in source.stats["sample_ids"]:
        row = generated[sample_id]
        if reason := refused.get(sample_id):
            findings = [Finding("refused", f"The engine could not extract it: {reason}.")]
        else:
            findings = list(check_sample(by_id.get(sample_id), row["prompt_ids"], row["output_ids"], target.shape))
        if asdict(header) != expected:
            findings.append(Finding("wrong_header", f"The shard says it holds {asdict(header)}, not {expected}."))
        yield {
            "sample_id": sample_id,
            "states_shard": source.name,
            "split_key": row["split_key"],
            "prompt_tokens": len(row["prompt_ids"]),
            "output_tokens": len(row["output_ids"]),
            "quarantined": bool(findings),
            "findings": [asdict(finding) for finding in findings],
        }
