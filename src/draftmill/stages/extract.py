"""The target's hidden states over each prompt and its output."""

from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from itertools import filterfalse, islice

import numpy as np

from draftmill.engines import ExtractionRequest
from draftmill.integrity.samples import Generated
from draftmill.runtime.grouping import group_within
from draftmill.runtime.hashing import digest
from draftmill.samples.dataset import ExtractedWith, GeneratedWith, to_generated
from draftmill.stages.recheck import (
    NUMBERING_CONFIRMED,
    REPEAT_ERROR,
    check_repeat_error,
    confirm_numbering,
    measure_repeat_error,
    uses_stated_layer_numbering,
)
from draftmill.stages.sharding import Reusable, fill_shards, obtain_unless_refused, refusals
from draftmill.stages.state_shards import (
    CAPTURED,
    Planned,
    as_stored_in,
    commit_states,
    extract_spec,
    max_bytes_of,
    planned_shard,
    reuse_key,
)
from draftmill.stages.step import Stage, Step
from draftmill.stages.stored_states import INT8_BY_DEFAULT
from draftmill.store import Artifact, ArtifactWriter, Shard, Spec, Store
from draftmill.store.states import SampleStates, decode_states
from draftmill.store.tables import decode_rows
from draftmill.target import Target

_MOST_TRIAL_SAMPLES = 4
_LINKED = "linked-"


def extract(step: Step) -> Artifact:
    """Stores the states that are missing. Online, the artifact only records which ones the training will ask for.

    If the run goes on to validate the states, it first measures the engine's own error for that.
    """
    store = step.store
    target = step.target
    settings = step.workspace.extraction
    max_refused = step.recipe.extraction.max_refused
    engine = step.workspace.engine
    precheck = step.workspace.precheck
    generations = step.data.generations
    spec = _step_spec(step)
    if settings.is_online:
        return store.obtain(spec, lambda writer: writer.finish([], rows=0, content=generations.manifest.content))

    def build(writer: ArtifactWriter) -> Artifact:
        work = _Work(store, writer, target, generations)
        writer.hardware = step.workspace.engine_hardware
        one_pass = step.workspace.one_pass
        writer.captured = one_pass.captured[spec.fingerprint] if one_pass else 0
        for planned in work.missing:
            if planned.inputs in work.unchanged:
                writer.adopt(planned.name, *work.unchanged[planned.inputs])
        header = ExtractedWith.of(spec).header
        temperature = GeneratedWith.of(generations.manifest.spec).temperature
        stats: dict[str, float] = {}
        if step.recipe.extraction.codec is None and header.codec == "int8":
            stats[INT8_BY_DEFAULT] = True
        trial = work.to_compute(precheck.settings.second_pass) if precheck else []
        if precheck and trial:
            stats[REPEAT_ERROR] = measure_repeat_error(engine, trial, header.layers)
            check_repeat_error(stats[REPEAT_ERROR], precheck.settings)
            if uses_stated_layer_numbering(target, engine.kind):
                stats[NUMBERING_CONFIRMED] = confirm_numbering(target, engine, trial[0], header.layers)

        def commit(planned: Planned, states: list[SampleStates], refused: dict[str, str]) -> Shard:
            check = partial(precheck.run, header, temperature, work.generated(planned), refused) if precheck else None
            return commit_states(writer, planned, states, refused, check=check)

        shards = fill_shards(
            writer,
            work.plan,
            max_refused,
            ceiling_key="extraction.max_refused",
            run=lambda groups: engine.extract(as_stored_in(header, groups), header.layers),
            commit=commit,
            decode=_decode,
            reusable=work.reusable,
        )
        # Verdicts name each sample's shard, so the same bytes under other names are other content.
        is_linked = any(shard.name.startswith(_LINKED) for shard in shards)
        content = digest([[shard.name, shard.content] for shard in shards]) if is_linked else None
        return writer.finish(shards, rows=sum(shard.rows for shard in shards), content=content, stats=stats)

    return obtain_unless_refused(store, spec, max_refused, build)


def still_to_write(store: Store, spec: Spec, target: Target, generations: Artifact) -> list[ExtractionRequest]:
    """Lists the samples whose states are neither committed nor in a shard that can be linked to."""
    work = _Work(store, store.writer(spec), target, generations)
    return [request for planned in work.missing if planned.inputs not in work.unchanged for request in planned.requests]


class _Work:
    """The shards that the artifact will have, and what the store already holds of them."""

    def __init__(self, store: Store, writer: ArtifactWriter, target: Target, generations: Artifact) -> None:
        spec = writer.spec
        alike = (a for a in store.of_dataset("extract", str(spec.dataset)) if a.manifest.spec.settings == spec.settings)
        donors = [artifact for artifact in alike if artifact.manifest.spec.fingerprint != spec.fingerprint]
        # What is left to copy comes from shards that have lost a sample, and mostly in their order.
        self.reusable = Reusable(donors, reuse_key, lambda _, shard: shard.stats["keys"], _decode, shards_in_memory=2)
        theirs = self.reusable.shards
        self.unchanged = {shard.inputs: (donor, shard) for donor, shard in theirs[::-1] if not refusals([shard])}
        own = writer.all_committed()
        # A shard that was lost keeps its samples and its place, or a training could not resume.
        earlier = store.recorded(spec)
        listed = earlier.shards() if earlier else []
        kept = [shard for shard in (*listed, *own) if shard.name.startswith((CAPTURED, _LINKED))]
        if not listed:
            kept += [_as_linked(shard) for _, shard in theirs if not refusals([shard])]
        groups = _requests_in(generations)
        self.plan = list(_plan(groups, spec, target, kept))
        self._sources = {request.sample_id: number for number, group in enumerate(groups) for request in group}

        @lru_cache(8)
        def rows(number: int) -> dict[str, Generated]:
            data = generations.read(generations.manifest.shards[number])
            return {row["sample_id"]: to_generated(row) for row in decode_rows(data)}

        self._rows = rows
        committed = {(shard.name, shard.inputs) for shard in own}
        self.missing = [planned for planned in self.plan if (planned.name, planned.inputs) not in committed]

    def to_compute(self, most: int) -> list[ExtractionRequest]:
        """Gives the first samples that the engine will be asked for."""
        requests = (request for planned in self.missing for request in planned.requests)
        return list(islice(filterfalse(self.reusable.has, requests), min(most, _MOST_TRIAL_SAMPLES)))

    def generated(self, planned: Planned) -> list[Generated]:
        return [self._rows(self._sources[each.sample_id])[each.sample_id] for each in planned.requests]


def _decode(data: bytes) -> list[SampleStates]:
    return decode_states(data, quantized=True)[1]


def _as_linked(shard: Shard) -> Shard:
    """Names another artifact's shard by its samples, since its place there means nothing here."""
    return shard if shard.name.startswith(CAPTURED) else shard.model_copy(update={"name": _LINKED + shard.inputs})


def _requests_in(generations: Artifact) -> list[list[ExtractionRequest]]:
    """Gives those of each of its shards."""
    return [
        [
            ExtractionRequest(
                row["sample_id"], np.concatenate([row["prompt_ids"], row["output_ids"]]), len(row["prompt_ids"])
            )
            for row in decode_rows(generations.read(shard), ["sample_id", "prompt_ids", "output_ids"])
        ]
        for shard in generations.shards()
    ]


def _plan(
    groups: Sequence[Sequence[ExtractionRequest]], spec: Spec, target: Target, kept: Sequence[Shard]
) -> Iterator[Planned]:
    """Plans the shards. Each of `kept` stays whole, wherever its samples now stand, so that it costs no bytes.

    It counts if all its samples still have the same tokens, and no earlier one has any of them.
    A new shard never spans two groups, so a group that is generated again disturbs only its own states.
    """
    left = {request.sample_id: request for group in groups for request in group}
    starting_with = {}
    for shard in kept:
        planned = planned_shard([left[each] for each in shard.stats["sample_ids"] if each in left], shard.name)
        if planned.inputs == shard.inputs:
            starting_with[shard.stats["sample_ids"][0]] = planned
            for request in planned.requests:
                del left[request.sample_id]
    settings = ExtractedWith.of(spec)
    size = partial(max_bytes_of, settings.header, target.shape)
    for number, group in enumerate(groups):
        yield from (starting_with[request.sample_id] for request in group if request.sample_id in starting_with)
        new = [request for request in group if request.sample_id in left]
        for part, requests in enumerate(group_within(new, settings.shard_bytes, size)):
            yield planned_shard(requests, f"states-{number:05d}-{part:03d}")


def _step_spec(step: Step) -> Spec:
    data = step.data
    return extract_spec(step.workspace.extraction, step.target, step.recipe.engine.kind, data.generations, data.name)


STAGE = Stage("extract", per="dataset", after="generate", spec=_step_spec, build=extract)
