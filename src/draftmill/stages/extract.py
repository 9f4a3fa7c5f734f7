"""The target's hidden states over each prompt and its output."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial

import numpy as np

from draftmill.engines import Engine, ExtractionRequest
from draftmill.grouping import group_within
from draftmill.hashing import digest
from draftmill.recipe import ExtractionSettings
from draftmill.stages.reuse import Reusable
from draftmill.stages.shards import PlannedShard, fill_shards, ids_checksum, obtain_within_ceiling, refusals
from draftmill.store import Artifact, ArtifactWriter, Link, Shard, Spec, Store
from draftmill.store.codecs import STORED_DTYPE
from draftmill.store.states import SampleStates, StatesHeader, decode_states, encode_states, stored_size
from draftmill.store.tables import decode_rows
from draftmill.store.tensors import PT
from draftmill.target import Target, defaults

STAGE_VERSION = 1
CAPTURED = "captured-"
"""How the names of the shards start that were filled while the target generated."""

Planned = PlannedShard[ExtractionRequest]


def _spec(settings: ExtractionSettings, target: Target, engine_kind: str, generations: Link, dataset: str) -> Spec:
    layers, codec = defaults.layers(settings, target.shape), defaults.codec(settings, target.shape)
    # One pass gives the states that a second would, so the two modes share their artifacts.
    storage = {"online": True} if settings.is_online else {"shard_bytes": defaults.shard_bytes(settings, target.shape)}
    return Spec(
        stage="extract",
        stage_version=STAGE_VERSION,
        dataset=dataset,
        settings={"header": asdict(StatesHeader(target.revision, list(layers), codec)), "engine": engine_kind}
        | storage,
        upstream=(generations,),
    )


def spec_ahead(store: Store, settings: ExtractionSettings, target: Target, generations: Spec) -> Spec:
    """The states' place follows from the generations' fingerprint, before their content is known."""
    link = Link(path=store.locate(generations), identity=generations.fingerprint, content="")
    return _spec(settings, target, generations.settings["engine"], link, str(generations.dataset))


def extract_spec(
    settings: ExtractionSettings, target: Target, engine_kind: str, generations: Artifact, dataset: str
) -> Spec:
    return _spec(settings, target, engine_kind, generations.link(), dataset)


def extract(
    store: Store, settings: ExtractionSettings, target: Target, engine: Engine, generations: Artifact, dataset: str
) -> Artifact:
    """Online, the artifact has no shards. It only records which states the training will ask for."""
    spec = extract_spec(settings, target, engine.kind, generations, dataset)
    if settings.is_online:
        return store.obtain(spec, lambda writer: writer.finish([], rows=0, content=generations.manifest.content))

    def build(writer: ArtifactWriter) -> Artifact:
        work = _Work(store, writer, target, generations)
        for planned in work.missing:
            if planned.inputs in work.unchanged:
                writer.adopt(planned.name, *work.unchanged[planned.inputs])
        shards = fill_shards(
            writer,
            work.plan,
            settings.max_refused,
            ceiling_key="extraction.max_refused",
            run=lambda groups: engine.extract(groups, spec.settings["header"]["layers"]),
            commit=partial(commit_states, writer),
            decode=_decode,
            reusable=work.reusable,
        )
        return writer.finish(shards, rows=sum(shard.rows for shard in shards))

    return obtain_within_ceiling(store, spec, settings.max_refused, build)


def still_to_write(store: Store, spec: Spec, target: Target, generations: Artifact) -> list[ExtractionRequest]:
    """The samples whose states are neither committed nor in a shard that can be linked to."""
    work = _Work(store, store.writer(spec), target, generations)
    return [request for planned in work.missing if planned.inputs not in work.unchanged for request in planned.requests]


def planned_shard(requests: Sequence[ExtractionRequest], name: str = "") -> Planned:
    return PlannedShard(name, digest([(r.sample_id, ids_checksum(r.token_ids)) for r in requests]), requests)


def commit_states(
    writer: ArtifactWriter,
    planned: Planned,
    samples: list[SampleStates],
    refused: dict[str, str],
    *,
    timed: bool = True,
) -> Shard:
    header = StatesHeader(**writer.spec.settings["header"])
    stats: dict[str, object] = {
        "sample_ids": [request.sample_id for request in planned.requests],
        "keys": [_key(request) for request in planned.requests if request.sample_id not in refused],
        "refused": refused,
    }
    if header.codec == "zstd":
        stats["unzipped_size"] = STORED_DTYPE.itemsize * sum(s.aux.numel() + s.final.numel() for s in samples)
    data = encode_states(header, samples)
    return writer.commit(planned.name, planned.inputs, data, suffix=PT, rows=len(samples), stats=stats, timed=timed)


def size_of(target: Target, codec: str, request: ExtractionRequest) -> int:
    output_length = len(request.token_ids) - request.prompt_length
    return stored_size(request.prompt_length, output_length, target.shape.hidden_size, codec)


class _Work:
    """The shards that the artifact will have, and what the store already holds of them."""

    def __init__(self, store: Store, writer: ArtifactWriter, target: Target, generations: Artifact) -> None:
        spec = writer.spec
        alike = (a for a in store.of_dataset("extract", str(spec.dataset)) if a.manifest.spec.settings == spec.settings)
        donors = [artifact for artifact in alike if artifact.manifest.spec.fingerprint != spec.fingerprint]
        self.reusable = Reusable(donors, _key, lambda _, shard: shard.stats["keys"], _decode)
        theirs = self.reusable.shards
        self.unchanged = {shard.inputs: (donor, shard) for donor, shard in theirs[::-1] if not refusals([shard])}
        own = writer.all_committed()
        # A shard that was lost keeps its samples and its place, or a training could not resume.
        listed = earlier.shards() if (earlier := store.recorded(spec)) else []
        captured = [
            shard for shard in (*listed, *own, *(shard for _, shard in theirs)) if shard.name.startswith(CAPTURED)
        ]
        self.plan = list(_plan(generations, spec, target, captured))
        committed = {(shard.name, shard.inputs) for shard in own}
        self.missing = [planned for planned in self.plan if (planned.name, planned.inputs) not in committed]


def _key(request: ExtractionRequest) -> str:
    return digest(request.sample_id, request.prompt_length, ids_checksum(request.token_ids))


def _decode(data: bytes) -> list[SampleStates]:
    return decode_states(data, quantized=True)[1]


def _plan(generations: Artifact, spec: Spec, target: Target, captured: Sequence[Shard]) -> Iterator[Planned]:
    """No shard spans two of the generations', so one that is generated again disturbs only its own states.

    A captured shard counts if all its samples came out as they were captured, and no other shard has one of them.
    """
    starting_with = defaultdict(list)
    for shard in captured:
        starting_with[shard.stats["sample_ids"][0]].append(shard)
    size = partial(size_of, target, spec.settings["header"]["codec"])

    for number, source in enumerate(generations.shards()):
        left = {
            row["sample_id"]: ExtractionRequest(
                row["sample_id"], np.concatenate([row["prompt_ids"], row["output_ids"]]), len(row["prompt_ids"])
            )
            for row in decode_rows(generations.read(source), ["sample_id", "prompt_ids", "output_ids"])
        }
        for shard in [shard for sample_id in left for shard in starting_with.get(sample_id, ())]:
            planned = planned_shard([left[sample_id] for sample_id in shard.stats["sample_ids"] if sample_id in left])
            if planned.inputs == shard.inputs:
                left = {key: request for key, request in left.items() if key not in shard.stats["sample_ids"]}
                yield replace(planned, name=shard.name)
        for part, group in enumerate(group_within(left.values(), spec.settings["shard_bytes"], size)):
            yield planned_shard(group, f"states-{number:05d}-{part:03d}")
