"""The target's hidden states over each prompt and its output."""

from collections.abc import Iterator
from dataclasses import asdict
from functools import partial

import numpy as np

from draftmill.engines import Engine, ExtractionRequest
from draftmill.errors import StoreError
from draftmill.excerpts import in_bytes
from draftmill.grouping import group_within
from draftmill.hashing import digest
from draftmill.recipe import ExtractionSettings
from draftmill.stages.reuse import Reusable
from draftmill.stages.shards import PlannedShard, fill_shards, ids_checksum, obtain_within_ceiling, refusals
from draftmill.store import Artifact, ArtifactWriter, Shard, Spec, Store
from draftmill.store.states import SampleStates, StatesHeader, decode_states, encode_states, stored_size
from draftmill.store.tables import decode_rows
from draftmill.store.tensors import PT
from draftmill.target import Target, defaults

STAGE_VERSION = 1


def extract_spec(
    settings: ExtractionSettings, target: Target, engine_kind: str, generations: Artifact, dataset: str
) -> Spec:
    header = StatesHeader(target.revision, list(defaults.layers(settings, target.shape)), settings.codec)
    shard_bytes = defaults.shard_bytes(settings, target.shape)
    return Spec(
        stage="extract",
        stage_version=STAGE_VERSION,
        dataset=dataset,
        settings={"header": asdict(header), "engine": engine_kind, "shard_bytes": shard_bytes},
        upstream=(generations.link(),),
    )


def extract(
    store: Store, settings: ExtractionSettings, target: Target, engine: Engine, generations: Artifact, dataset: str
) -> Artifact:
    spec = extract_spec(settings, target, engine.kind, generations, dataset)
    header, shard_bytes = StatesHeader(**spec.settings["header"]), spec.settings["shard_bytes"]

    def build(writer: ArtifactWriter) -> Artifact:
        def commit(
            planned: PlannedShard[ExtractionRequest], samples: list[SampleStates], refused: dict[str, str]
        ) -> Shard:
            stats = {
                "sample_ids": [request.sample_id for request in planned.requests],
                "keys": [_key(request) for request in planned.requests if request.sample_id not in refused],
                "refused": refused,
            }
            data = encode_states(header, samples)
            return writer.commit(planned.name, planned.inputs, data, suffix=PT, rows=len(samples), stats=stats)

        plan = list(_plan(generations, shard_bytes, target.shape.hidden_size))
        alike = (a for a in store.of_dataset("extract", dataset) if a.manifest.spec.settings == spec.settings)
        donors = [artifact for artifact in alike if artifact.manifest.spec.fingerprint != spec.fingerprint]
        reusable = Reusable(donors, _key, lambda _, shard: shard.stats["keys"], _decode)
        unchanged = {shard.inputs: (donor, shard) for donor, shard in reusable.shards[::-1] if not refusals([shard])}
        missing = [planned for planned in plan if not writer.committed(planned.name, planned.inputs)]
        _check_room(store, [planned for planned in missing if planned.inputs not in unchanged], target)
        for planned in missing:
            if planned.inputs in unchanged:
                writer.adopt(planned.name, *unchanged[planned.inputs])
        shards = fill_shards(
            writer,
            plan,
            settings.max_refused,
            ceiling_key="extraction.max_refused",
            run=lambda groups: engine.extract(groups, header.layers),
            commit=commit,
            decode=_decode,
            reusable=reusable,
        )
        return writer.finish(shards, rows=sum(shard.rows for shard in shards))

    return obtain_within_ceiling(store, spec, settings.max_refused, build)


def _key(request: ExtractionRequest) -> str:
    return digest(request.sample_id, request.prompt_length, ids_checksum(request.token_ids))


def _decode(data: bytes) -> list[SampleStates]:
    return decode_states(data)[1]


def _size(hidden_size: int, request: ExtractionRequest) -> int:
    return stored_size(request.prompt_length, len(request.token_ids) - request.prompt_length, hidden_size)


def _check_room(store: Store, plan: list[PlannedShard[ExtractionRequest]], target: Target) -> None:
    needed = sum(_size(target.shape.hidden_size, request) for planned in plan for request in planned.requests)
    if (free := store.files.free_bytes()) is not None and needed > free:
        raise StoreError(f"the states need {in_bytes(needed)}, and {store.files.uri()} has {in_bytes(free)} free")


def _plan(generations: Artifact, shard_bytes: int, hidden_size: int) -> Iterator[PlannedShard[ExtractionRequest]]:
    """No shard spans two of the generations', so one that is generated again disturbs only its own states."""

    for number, source in enumerate(generations.shards()):
        requests = [
            ExtractionRequest(
                row["sample_id"], np.concatenate([row["prompt_ids"], row["output_ids"]]), len(row["prompt_ids"])
            )
            for row in decode_rows(generations.read(source), ["sample_id", "prompt_ids", "output_ids"])
        ]
        for part, group in enumerate(group_within(requests, shard_bytes, partial(_size, hidden_size))):
            inputs = digest([(request.sample_id, ids_checksum(request.token_ids)) for request in group])
            yield PlannedShard(f"states-{number:05d}-{part:03d}", inputs, group)
