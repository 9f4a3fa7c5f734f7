"""The target's own answers to held-out prompts, where the stored ones are another model's or other weights'.

A drafter will serve what the target writes, so τ on any other text can be far too high, or far too low.
"""

import posixpath
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from draftmill.engines import Completion, Engine, ExtractionRequest, GenerationRequest, Refusal, TokenIds
from draftmill.errors import EngineError, StoreError
from draftmill.runtime.grouping import group_within
from draftmill.runtime.hashing import digest
from draftmill.runtime.progress import track
from draftmill.samples.dataset import DatasetChain, answered_by
from draftmill.samples.sources import REPLAY_BATCH_TOKENS, StatesBatch, StateSource
from draftmill.samples.split import why_unfit
from draftmill.samples.stats import OnlineStats
from draftmill.samples.tables import read_frame
from draftmill.stages.sharding import answer_key, likely_donors
from draftmill.stages.workspace import Workspace
from draftmill.store import Artifact, ArtifactWriter, Spec
from draftmill.store.states import Fetch, as_stored, with_layers
from draftmill.store.states.index import SampleRef
from draftmill.store.tables import PARQUET, encode_rows, read_rows
from draftmill.training.inputs import TrainingInputs

STAGE = "answer"
STAGE_VERSION = 1
_IDS = pa.list_(pa.int32())
_SCHEMA = pa.schema({"sample_id": pa.string(), "prompt_ids": _IDS, "output_ids": _IDS, "left_out": pa.bool_()})
_LOWEST = 3
"""So many conversations are always answered, since the lowest sound one is held out if no other is."""
_TOKENS_AT_ONCE = 8 * REPLAY_BATCH_TOKENS

Answers = Mapping[str, tuple[TokenIds, TokenIds]]
"""This has each prompt and its output, by the sample's id."""


def own_answers_identity(workspace: Workspace, datasets: Sequence[DatasetChain]) -> dict[str, Any]:
    """Gives what a measurement adds to its fingerprint, which is nothing where the target wrote the stored answers."""
    fingerprints = sorted(_spec(workspace, data).fingerprint for data in _foreign(workspace, datasets))
    return {"own_answers": fingerprints} if fingerprints else {}


def own_answers(workspace: Workspace, datasets: Sequence[DatasetChain]) -> dict[str, Answers]:
    """Gives them by dataset, for those that need them. An answer that fails its checks, as a loop does, is left out."""
    made = {data.name: _obtain(workspace, data) for data in _foreign(workspace, datasets)}
    return {
        name: {
            row["sample_id"]: (row["prompt_ids"], row["output_ids"])
            for row in read_rows(artifact)
            if not row.get("left_out")
        }
        for name, artifact in made.items()
    }


def _foreign(workspace: Workspace, datasets: Sequence[DatasetChain]) -> list[DatasetChain]:
    return [data for data in datasets if not answered_by(data.generations, workspace.target)]


def _spec(workspace: Workspace, data: DatasetChain) -> Spec:
    recipe, target = workspace.recipe, workspace.target
    return Spec(
        stage=STAGE,
        stage_version=STAGE_VERSION,
        settings={
            "revision": target.revision,
            "stop_token_ids": list(target.stop_token_ids),
            "max_new_tokens": recipe.generation.max_new_tokens or data.generated_with.max_new_tokens,
            "sampling": asdict(workspace.sampling_of(data)),
            "held_out": workspace.held_out_share,
            "keep_cut_off": recipe.training.keep_cut_off,
        },
        upstream=(data.generations.link(),),
    )


def _obtain(workspace: Workspace, data: DatasetChain) -> Artifact:
    def build(writer: ArtifactWriter) -> Artifact:
        rows = list(_answer(workspace, data, writer.spec))
        table = encode_rows(rows, _SCHEMA)
        shard = writer.commit("answers", writer.spec.upstream_content, table, suffix=PARQUET, rows=len(rows))
        return writer.finish([shard], rows=len(rows))

    return workspace.store.obtain_verified(_spec(workspace, data), build)


def _answer(workspace: Workspace, data: DatasetChain, spec: Spec) -> Iterator[dict[str, Any]]:
    settings = spec.settings
    keys = read_frame(data.generations, [pl.col("split_key")])["split_key"].unique().sort()
    wanted = {*keys.head(_LOWEST), *keys.filter(keys < settings["held_out"])}
    samples = {sample.sample_id: sample for sample in data.samples() if sample.split_key in wanted}
    requests = []
    for sample_id, sample in samples.items():
        longest = min(settings["max_new_tokens"], workspace.target.shape.context_length - len(sample.prompt_ids))
        requests.append(GenerationRequest(sample_id, sample.prompt_ids, longest, int(digest(sample_id), 16) % 2**31))
    earlier = _answered_before(workspace, spec, requests)
    new = [request for request in requests if request.sample_id not in earlier]
    with track(f"answer the held-out prompts of {data.name}", "samples", len(requests), len(earlier)) as meter:
        fresh = workspace.engine.generate([new], workspace.sampling_of(data)) if new else ()
        for answer in chain(earlier.values(), fresh):
            meter.advance(answer.sample_id not in earlier)
            if isinstance(answer, Refusal):
                continue
            output_ids = np.array(answer.output_ids, np.int32)
            reason = answer.finish_reason
            sample = replace(samples[answer.sample_id], output_ids=output_ids, finish_reason=reason)
            is_unfit = why_unfit(len(output_ids), reason, keep_cut_off=settings["keep_cut_off"])
            left_out = bool(is_unfit) or workspace.checker.check_tokens(sample).fails
            yield {
                "sample_id": sample.sample_id,
                "prompt_ids": sample.prompt_ids,
                "output_ids": output_ids,
                "left_out": left_out,
            }


def _answered_before(workspace: Workspace, spec: Spec, requests: Sequence[GenerationRequest]) -> dict[str, Completion]:
    """Finds the answers that the same weights and sampling gave when the dataset had other rows, as yesterday's log."""

    def how_answered(other: Spec) -> object:
        dataset = posixpath.dirname(other.link_to("generate").path)
        return other.stage_version, dataset, [other.settings[key] for key in ("revision", "stop_token_ids", "sampling")]

    alike = [each for each in workspace.store.of_stage(STAGE) if how_answered(each.manifest.spec) == how_answered(spec)]
    stored: dict[str, TokenIds] = {}
    for donor in reversed(likely_donors(alike)):
        with suppress(StoreError):  # Its prompts are simply answered again.
            stored |= {answer_key(row["sample_id"], row["prompt_ids"]): row["output_ids"] for row in read_rows(donor)}
    answers = {}
    for request in requests:
        whole = stored.get(answer_key(request.sample_id, request.prompt_ids))
        if whole is None or not len(whole):
            continue
        ids = whole[: request.max_new_tokens].tolist()
        has_stopped = ids[-1] in workspace.target.stop_token_ids
        if has_stopped or len(ids) == request.max_new_tokens:
            answers[request.sample_id] = Completion(request.sample_id, ids, "stop" if has_stopped else "length", [])
    return answers


@dataclass(frozen=True)
class WithOwnAnswers:
    """A source of states in which those answers take the place of the stored ones."""

    stored: StateSource
    answers: Mapping[str, Answers]
    engine: Engine
    captured: Sequence[int]
    layers: Sequence[int]

    @property
    def stats(self) -> OnlineStats | None:
        return self.stored.stats

    def batches(self, samples: Sequence[SampleRef], fetch: Fetch = Artifact.read_large) -> Iterator[StatesBatch]:
        yield from self.stored.batches([sample for sample in samples if sample.dataset not in self.answers], fetch)
        requests = {}
        for sample in samples:
            if answer := self.answers.get(sample.dataset, {}).get(sample.sample_id):
                requests[sample] = ExtractionRequest(sample.sample_id, np.concatenate(answer), len(answer[0]))
        for group in group_within(list(requests), _TOKENS_AT_ONCE, lambda sample: len(requests[sample].token_ids)):
            states = {}
            for result in self.engine.extract([[requests[sample] for sample in group]], self.captured):
                if isinstance(result, Refusal):
                    raise EngineError(f"can't extract held-out sample {result.sample_id}: {result.reason}")
                states[result.sample_id] = with_layers(as_stored(result), self.captured, self.layers)
            for batch in group_within(group, REPLAY_BATCH_TOKENS, lambda sample: len(requests[sample].token_ids)):
                yield [(sample, states[sample.sample_id]) for sample in batch]

    def feeding(self, job: TrainingInputs, writer: ArtifactWriter) -> AbstractContextManager[str | None]:
        return self.stored.feeding(job, writer)


def held_out_source(
    workspace: Workspace, datasets: Sequence[DatasetChain], stored: StateSource, layers: Sequence[int]
) -> StateSource:
    """Gives the states on which a drafter that reads `layers` is measured."""
    answers = own_answers(workspace, datasets)
    return WithOwnAnswers(stored, answers, workspace.engine, datasets[0].layers, layers) if answers else stored
