"""The target answers each prompt."""

from collections import Counter
from dataclasses import replace
from functools import partial

import pyarrow as pa

from draftmill.engines import Completion, Engine, GenerationRequest, Sampling, TokenIds
from draftmill.errors import DamagedShardError
from draftmill.recipe import GenerationSettings
from draftmill.runtime.hashing import digest
from draftmill.samples.dataset import GeneratedWith
from draftmill.samples.tables import PROMPTS
from draftmill.stages.sharding import (
    MOST_DONORS,
    PlannedShard,
    Reusable,
    fill_shards,
    ids_checksum,
    obtain_unless_refused,
    refusals,
)
from draftmill.stages.state_shards import OnePass
from draftmill.store import Artifact, ArtifactWriter, Shard, Spec, Store
from draftmill.store.tables import PARQUET, decode_rows, encode_rows, read_rows
from draftmill.target import Target, defaults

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


def generate_spec(
    settings: GenerationSettings, target: Target, engine_kind: str, prompts: Artifact | None, dataset: str
) -> Spec:
    """Describes the target's own answers. Without `prompts`, only the settings mean anything."""
    # Greedy decoding uses neither top-p nor a seed, so changing them must not cost the generations.
    sampling = Sampling(settings.temperature, settings.top_p) if settings.temperature else Sampling()
    generated_with = GeneratedWith(
        revision=target.revision,
        engine=engine_kind,
        stop_token_ids=list(target.stop_token_ids),
        max_new_tokens=defaults.max_new_tokens(settings, target.shape),
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        seed=settings.seed if settings.temperature else 0,
        shard_rows=settings.shard_rows,
    )
    return answers_spec(generated_with, prompts, dataset)


def answers_spec(generated_with: GeneratedWith, prompts: Artifact | None, dataset: str) -> Spec:
    return Spec(
        stage="generate",
        stage_version=STAGE_VERSION,
        dataset=dataset,
        settings=generated_with.as_settings(),
        upstream=(prompts.link_by_content(),) if prompts else (),
    )


def spec_to_use(store: Store, own: Spec, *, keep_answers: bool, even_damaged: bool = False) -> Spec:
    """Chooses the generations. With `keep_answers`, other weights' answers stand in where these have given none."""
    donors = _donors(store, own, of_other_weights=True) if keep_answers and not store.recorded(own) else []
    same_prompts = [donor for donor in donors if donor.manifest.spec.upstream_content == own.upstream_content]
    # These weights must not mend another's artifact under its name.
    if same_prompts and (even_damaged or same_prompts[0].is_whole()):
        return same_prompts[0].manifest.spec.model_copy(update={"dataset": own.dataset, "upstream": own.upstream})
    settings = GeneratedWith.of(own)
    if any(GeneratedWith.of(donor.manifest.spec).weights != settings.weights for donor in donors):
        # A mix, which must not pass for these weights' own answers.
        mixed = replace(settings, keeps=donors[0].manifest.spec.fingerprint)
        return own.model_copy(update={"settings": mixed.as_settings()})
    return own


def _donors(store: Store, spec: Spec, *, of_other_weights: bool) -> list[Artifact]:
    def comparable(other: Spec) -> object:
        settings = replace(GeneratedWith.of(other), shard_rows=0)
        return other.stage_version, replace(settings, revision="", keeps=None) if of_other_weights else settings

    others = (
        a for a in store.of_dataset("generate", str(spec.dataset)) if a.manifest.spec.fingerprint != spec.fingerprint
    )
    return [artifact for artifact in others if comparable(artifact.manifest.spec) == comparable(spec)]


def answered_before(store: Store, spec: Spec) -> set[str]:
    """Finds the ids of the samples whose answers other artifacts of the dataset can give."""
    donors = _donors(store, spec, of_other_weights=False)[:MOST_DONORS]
    shards = ((donor, shard) for donor in donors for shard in donor.whole_shards())
    return {row["sample_id"] for donor, shard in shards for row in decode_rows(donor.read(shard), ["sample_id"])}


def generate(
    store: Store,
    settings: GenerationSettings,
    target: Target,
    engine: Engine,
    prompts: Artifact,
    dataset: str,
    one_pass: OnePass | None = None,
) -> Artifact:
    own = generate_spec(settings, target, engine.kind, prompts, dataset)
    spec = spec_to_use(store, own, keep_answers=settings.keep_answers)
    generated_with = GeneratedWith.of(spec)
    run = partial(one_pass.generate, one_pass.writer_for(spec)) if one_pass else engine.generate

    def build(writer: ArtifactWriter) -> Artifact:
        rows = list(read_rows(prompts, ["sample_id", "split_key", "prompt_ids"], PROMPTS))
        split_keys = {row["sample_id"]: row["split_key"] for row in rows}
        requests = [
            GenerationRequest(
                sample_id=row["sample_id"],
                prompt_ids=row["prompt_ids"],
                max_new_tokens=min(generated_with.max_new_tokens, target.shape.context_length - len(row["prompt_ids"])),
                seed=int(digest(generated_with.seed, row["sample_id"]), 16) % 2**31,
            )
            for row in rows
        ]
        groups = (requests[start : start + settings.shard_rows] for start in range(0, len(rows), settings.shard_rows))
        plan = [
            PlannedShard(f"samples-{number:05d}", digest([request.sample_id for request in group]), group)
            for number, group in enumerate(groups)
        ]
        donors = _donors(store, spec, of_other_weights=spec != own)
        reusable = Reusable(donors, _key_of_request, _keys_in, _decode)
        shards = fill_shards(
            writer,
            plan,
            settings.max_refused,
            ceiling_key="generation.max_refused",
            run=lambda groups: run(groups, generated_with.sampling),
            commit=lambda planned, completions, refused: commit_answers(
                writer, planned, completions, refused, split_keys, target.revision
            ),
            decode=_decode,
            reusable=reusable,
        )
        return finish_answers(writer, shards)

    return obtain_unless_refused(store, spec, settings.max_refused, build)


def finish_answers(writer: ArtifactWriter, shards: list[Shard]) -> Artifact:
    counts = ("prompt_tokens", "output_tokens", "stopped", "cut_off")
    stats = {key: sum(shard.stats[key] for shard in shards) for key in counts} | {"refused": len(refusals(shards))}
    return writer.finish(shards, rows=sum(shard.rows for shard in shards), stats=stats)


def _key(sample_id: str, prompt_ids: TokenIds) -> str:
    return sample_id + ids_checksum(prompt_ids)


def _key_of_request(request: GenerationRequest) -> str:
    return _key(request.sample_id, request.prompt_ids)


def _keys_in(artifact: Artifact, shard: Shard) -> list[str]:
    try:
        return [_key(**row) for row in decode_rows(artifact.read(shard), ["sample_id", "prompt_ids"])]
    except DamagedShardError:  # Its samples are simply answered again.
        return []


def _decode(data: bytes) -> list[Completion]:
    return [
        Completion(
            row["sample_id"],
            row["output_ids"].tolist(),
            row["finish_reason"],
            row["output_logprobs"].tolist(),
            revision=row["revision"],
        )
        for row in decode_rows(data)
    ]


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
        },
    )
