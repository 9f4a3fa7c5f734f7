"""The extract artifact's fingerprint and shards, which both one pass and a second pass write."""

from collections.abc import Callable, Sequence
from typing import Any

from draftmill.data.numbering import rests_on_a_statement
from draftmill.data.prechecks import CHECKED
from draftmill.data.settings import ExtractedWith, GeneratedWith
from draftmill.data.shards import PlannedShard, ids_checksum
from draftmill.engines import ExtractionRequest
from draftmill.hashing import digest
from draftmill.recipe import ExtractionSettings
from draftmill.store import Artifact, ArtifactWriter, Link, Shard, Spec, Store
from draftmill.store.codecs import STORED_DTYPE
from draftmill.store.sample_index import INDEX, index_samples
from draftmill.store.states import SampleStates, StatesHeader, StatesLayout, lay_out_states
from draftmill.store.tensors import PT
from draftmill.target import Shape, Target, defaults

STAGE_VERSION = 1
CAPTURED = "captured-"
"""How the names of the shards start that were filled while the target generated."""

Planned = PlannedShard[ExtractionRequest]
Check = Callable[[list[dict[str, Any]], str], dict[str, Any]]
"""`Precheck.run`, given all but a shard's records and its checksum."""


def extract_spec(
    settings: ExtractionSettings, target: Target, engine_kind: str, generations: Artifact, dataset: str
) -> Spec:
    return _spec(settings, target, engine_kind, generations.link(), dataset)


def spec_ahead(store: Store, settings: ExtractionSettings, target: Target, generations: Spec) -> Spec:
    """Gives the states' place before the generations' content is known, since it follows from their fingerprint."""
    link = Link(path=store.locate(generations), identity=generations.fingerprint, content="")
    return _spec(settings, target, GeneratedWith.of(generations).engine, link, str(generations.dataset))


def _spec(settings: ExtractionSettings, target: Target, engine_kind: str, generations: Link, dataset: str) -> Spec:
    layers, codec = defaults.layers(settings, target.shape), defaults.codec(settings, target.shape)
    # One pass gives the states that a second would, so the two modes share their artifacts.
    extracted_with = ExtractedWith(
        header=StatesHeader(target.revision, list(layers), codec),
        engine=engine_kind,
        shard_bytes=0 if settings.is_online else defaults.shard_bytes(settings, target.shape),
        online=settings.is_online,
        state_module=target.state_module,
        numbering=target.stated_numbering if rests_on_a_statement(target, engine_kind) else None,
    )
    return Spec(
        stage="extract",
        stage_version=STAGE_VERSION,
        dataset=dataset,
        settings=extracted_with.as_settings(),
        upstream=(generations,),
    )


def layout_of(settings: ExtractionSettings, shape: Shape) -> StatesLayout:
    return StatesLayout(shape.hidden_size, len(defaults.layers(settings, shape)), defaults.codec(settings, shape))


def max_bytes_of(header: StatesHeader, shape: Shape, request: ExtractionRequest) -> int:
    layout = StatesLayout(shape.hidden_size, len(header.layers), header.codec)
    return layout.max_bytes(request.prompt_length, len(request.token_ids) - request.prompt_length)


def reuse_key(request: ExtractionRequest) -> str:
    return digest(request.sample_id, request.prompt_length, ids_checksum(request.token_ids))


def planned_shard(requests: Sequence[ExtractionRequest], name: str = "") -> Planned:
    return PlannedShard(name, digest([(r.sample_id, ids_checksum(r.token_ids)) for r in requests]), requests)


def commit_states(
    writer: ArtifactWriter,
    planned: Planned,
    samples: list[SampleStates],
    refused: dict[str, str],
    *,
    timed: bool = True,
    check: Check | None = None,
) -> Shard:
    header = ExtractedWith.of(writer.spec).header
    stats: dict[str, object] = {
        "sample_ids": [request.sample_id for request in planned.requests],
        "keys": [reuse_key(request) for request in planned.requests if request.sample_id not in refused],
        "refused": refused,
    }
    if header.codec == "zstd":
        stats["unzipped_size"] = STORED_DTYPE.itemsize * sum(s.aux.numel() + s.final.numel() for s in samples)
    data, records = lay_out_states(header, samples)

    def examine(shard_checksum: str) -> dict[str, Any]:
        return {INDEX: index_samples(data, records)} | ({CHECKED: check(records, shard_checksum)} if check else {})

    return writer.commit(
        planned.name, planned.inputs, data, suffix=PT, rows=len(samples), stats=stats, timed=timed, meanwhile=examine
    )
