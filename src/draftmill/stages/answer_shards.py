"""Writing the generate artifact's shards, whether the target wrote the answers or they were imported."""

from collections import Counter

import pyarrow as pa

from draftmill.engines import Completion, GenerationRequest
from draftmill.integrity.samples import SOURCE_TEXT
from draftmill.runtime.hashing import digest
from draftmill.samples.dataset import GeneratedWith
from draftmill.stages.sharding import (
    PlannedShard,
    ids_checksum,
    refusals,
)
from draftmill.store import Artifact, ArtifactWriter, Shard, Spec
from draftmill.store.tables import PARQUET, encode_rows

STAGE_VERSION = 1
SCHEMA = pa.schema(
    {
        "sample_id": pa.string(),
        "split_key": pa.float64(),
        "prompt_ids": pa.list_(pa.int32()),
        "output_ids": pa.list_(pa.int32()),
        "output_logprobs": pa.list_(pa.float32()),
        "finish_reason": pa.string(),
        "revision": pa.string(),
    }
)


def answers_spec(generated_with: GeneratedWith, prompts: Artifact | None, dataset: str) -> Spec:
    return Spec(
        stage="generate",
        stage_version=STAGE_VERSION,
        dataset=dataset,
        settings=generated_with.as_settings(),
        upstream=(prompts.link_by_content(),) if prompts else (),
    )


def commit_answers(
    writer: ArtifactWriter,
    planned: PlannedShard[GenerationRequest],
    completions: list[Completion],
    refused: dict[str, str],
    split_keys: dict[str, float],
    revision: str,
) -> Shard:
    answered = [request for request in planned.requests if request.sample_id not in refused]
    rows = [
        {
            "sample_id": request.sample_id,
            "split_key": split_keys[request.sample_id],
            "prompt_ids": request.prompt_ids,
            "output_ids": completion.output_ids,
            "output_logprobs": completion.logprobs,
            "finish_reason": completion.finish_reason,
            "revision": completion.revision or revision,
        }
        for request, completion in zip(answered, completions, strict=True)
    ]
    texts = [len(completion.output_ids) for completion in completions if completion.revision == SOURCE_TEXT]
    reasons = Counter(completion.finish_reason for completion in completions)
    return writer.commit(
        planned.name,
        planned.inputs,
        encode_rows(rows, SCHEMA),
        suffix=PARQUET,
        rows=len(rows),
        content=digest([(completion.sample_id, ids_checksum(completion.output_ids)) for completion in completions]),
        stats={
            "prompt_tokens": sum(len(request.prompt_ids) for request in answered),
            "output_tokens": sum(len(completion.output_ids) for completion in completions),
            "stopped": reasons["stop"],
            "cut_off": reasons["length"],
            "refused": refused,
            **({"source_texts": len(texts), "source_tokens": sum(texts)} if texts else {}),
        },
    )


def finish_answers(writer: ArtifactWriter, shards: list[Shard]) -> Artifact:
    counts = ("prompt_tokens", "output_tokens", "stopped", "cut_off")
    stats = {key: sum(shard.stats[key] for shard in shards) for key in counts} | {"refused": len(refusals(shards))}
    if any("source_texts" in shard.stats for shard in shards):
        stats |= {key: sum(shard.stats.get(key, 0) for shard in shards) for key in ("source_texts", "source_tokens")}
    return writer.finish(shards, rows=sum(shard.rows for shard in shards), stats=stats)
