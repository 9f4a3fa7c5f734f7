"""The target answers each prompt."""

from dataclasses import replace
from functools import partial
from typing import Any

from draftmill.engines import Completion, GenerationRequest, Sampling
from draftmill.errors import DamagedShardError
from draftmill.integrity.samples import SOURCE_TEXT
from draftmill.recipe import GenerationSettings
from draftmill.runtime.hashing import digest
from draftmill.samples.dataset import GeneratedWith
from draftmill.samples.tables import PROMPTS
from draftmill.stages.answer_shards import answers_spec, commit_answers, finish_answers
from draftmill.stages.importing import import_answers, import_spec
from draftmill.stages.sharding import (
    PlannedShard,
    Reusable,
    answer_key,
    fill_shards,
    likely_donors,
    obtain_unless_refused,
)
from draftmill.stages.source_texts import answered_below, source_completions
from draftmill.stages.state_shards import expected_extract_spec
from draftmill.stages.step import Stage, Step
from draftmill.stages.workspace import Workspace
from draftmill.store import Artifact, ArtifactWriter, Shard, Spec, Store
from draftmill.store.tables import decode_rows, read_rows


def sampling_in(settings: GenerationSettings) -> Sampling:
    """Greedy decoding uses neither top-p nor a seed, so changing them must not cost the generations."""
    return Sampling(settings.temperature, settings.top_p) if settings.temperature else Sampling()


def generate_spec(workspace: Workspace, prompts: Artifact | None, dataset: str) -> Spec:
    """Describes the target's own answers. Without `prompts`, only the settings mean anything."""
    settings = workspace.recipe.generation
    target = workspace.target
    sampling = sampling_in(settings)
    generated_with = GeneratedWith(
        revision=target.revision,
        engine=workspace.recipe.engine.kind,
        stop_token_ids=list(target.stop_token_ids),
        max_new_tokens=workspace.max_new_tokens,
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        seed=settings.seed if settings.temperature else 0,
        shard_rows=settings.shard_rows,
        answered_below=answered_below(workspace, dataset),
    )
    return answers_spec(generated_with, prompts, dataset)


def spec_to_use(store: Store, own: Spec, *, keep_answers: bool, even_damaged: bool = False) -> Spec:
    """Chooses the generations. With `keep_answers`, other weights' answers stand in where these have given none."""
    donors = _donors(store, own, of_other_weights=True) if keep_answers and not store.recorded(own) else []
    same_prompts = [donor for donor in donors if _what_was_asked(donor.manifest.spec) == _what_was_asked(own)]
    # These weights must not mend another's artifact under its name.
    if same_prompts and (even_damaged or same_prompts[0].is_whole()):
        return same_prompts[0].manifest.spec.model_copy(update={"dataset": own.dataset, "upstream": own.upstream})
    settings = GeneratedWith.of(own)
    if any(GeneratedWith.of(donor.manifest.spec).weights != settings.weights for donor in donors):
        # A mix, which must not pass for these weights' own answers.
        mixed = replace(settings, keeps=donors[0].manifest.spec.fingerprint)
        return own.model_copy(update={"settings": mixed.as_settings()})
    return own


def _what_was_asked(spec: Spec) -> tuple[str, float]:
    return spec.upstream_content, GeneratedWith.of(spec).answered_below


def _donors(store: Store, spec: Spec, *, of_other_weights: bool) -> list[Artifact]:
    def comparable(other: Spec) -> object:
        settings = replace(GeneratedWith.of(other), shard_rows=0, answered_below=1)
        return other.stage_version, replace(settings, revision="", keeps=None) if of_other_weights else settings

    others = (
        a for a in store.of_dataset("generate", str(spec.dataset)) if a.manifest.spec.fingerprint != spec.fingerprint
    )
    return [artifact for artifact in others if comparable(artifact.manifest.spec) == comparable(spec)]


def answered_before(store: Store, spec: Spec) -> set[str]:
    """Finds the ids of the samples whose answers other artifacts of the dataset can give."""
    donors = likely_donors(_donors(store, spec, of_other_weights=False))
    shards = ((donor, shard) for donor in donors for shard in donor.whole_shards())
    return {row["sample_id"] for donor, shard in shards for row in _own_rows(donor, shard, "sample_id")}


def generate(step: Step) -> Artifact:
    store = step.store
    target = step.target
    settings = step.recipe.generation
    prompts = step.data.prompts
    if step.dataset_settings.imports_answers:
        return import_answers(store, settings, target, prompts, step.data.name)
    one_pass = step.workspace.one_pass
    own = _own_spec(step)
    spec = spec_to_use(store, own, keep_answers=settings.keep_answers)
    generated_with = GeneratedWith.of(spec)
    engine = step.workspace.drafting_engine or step.workspace.engine
    run = partial(one_pass.generate, one_pass.writer_for(spec)) if one_pass else engine.generate

    def build(writer: ArtifactWriter) -> Artifact:
        writer.hardware = step.workspace.engine_hardware
        rows = list(read_rows(prompts, ["sample_id", "split_key", "prompt_ids", "output_ids"], PROMPTS))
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
        texts = source_completions(rows, requests, generated_with.answered_below, target)
        # The rows may have another order now, and answers are small enough to hold.
        reusable = Reusable(donors, _key_of_request, _keys_in, _decode, texts, shards_in_memory=None)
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


def _key_of_request(request: GenerationRequest) -> str:
    return answer_key(request.sample_id, request.prompt_ids)


def _own_rows(artifact: Artifact, shard: Shard, *columns: str) -> list[dict[str, Any]]:
    return [row for row in decode_rows(artifact.read(shard), [*columns, "revision"]) if row["revision"] != SOURCE_TEXT]


def _keys_in(artifact: Artifact, shard: Shard) -> list[str]:
    try:
        return [
            answer_key(row["sample_id"], row["prompt_ids"])
            for row in _own_rows(artifact, shard, "sample_id", "prompt_ids")
        ]
    except DamagedShardError:  # Its samples are simply answered again.
        return []


def _decode(data: bytes) -> list[Completion]:
    return [
        Completion(
            row["sample_id"],
            row["output_ids"],
            row["finish_reason"],
            row["output_logprobs"],
            revision=row["revision"],
        )
        for row in decode_rows(data)
    ]


def _own_spec(step: Step) -> Spec:
    if step.dataset_settings.imports_answers:
        return import_spec(step.recipe.generation, step.target, step.data.prompts, step.data.name)
    return generate_spec(step.workspace, step.data.prompts, step.data.name)


def _step_spec(step: Step) -> Spec:
    keep_answers = step.keep_answers and not step.dataset_settings.imports_answers
    return spec_to_use(step.store, _own_spec(step), keep_answers=keep_answers, even_damaged=True)


def _also_writes(step: Step) -> list[Spec]:
    specs = [_own_spec(step)]
    if step.recipe.extraction.mode == "one_pass":
        specs.append(expected_extract_spec(step.store, step.workspace.extraction, step.target, _step_spec(step)))
    return specs


STAGE = Stage("generate", per="dataset", after="tokenize", spec=_step_spec, build=generate, also_writes=_also_writes)
