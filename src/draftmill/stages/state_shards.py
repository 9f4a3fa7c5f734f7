"""Writing the extract artifact's shards, whether the states come from generation itself or from a pass of their own.

The outcomes go into the shard's entry in the manifest, under a digest of all that they depend on. If any of that has
changed by the time of validation, the shard is decoded and checked again. `draftmill validate` always does so.
"""

import logging
import math
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from draftmill.engines import Completion, Engine, ExtractionRequest, GenerationRequest, Refusal, Sampling
from draftmill.integrity.checker import Checker, Expectations, Outcome
from draftmill.integrity.samples import Finding, Generated
from draftmill.recipe import ExtractionSettings, ValidationSettings
from draftmill.runtime.hashing import checksum, digest
from draftmill.runtime.threads import in_background
from draftmill.samples.dataset import ExtractedWith, GeneratedWith
from draftmill.stages.recheck import uses_stated_layer_numbering
from draftmill.stages.sharding import PlannedShard, ids_checksum
from draftmill.store import Artifact, ArtifactWriter, Link, Shard, Spec, Store
from draftmill.store.states import SampleStates, StatesHeader, StatesLayout, decode_record, lay_out_states
from draftmill.store.states.codecs import STORED_DTYPE
from draftmill.store.states.index import INDEX, index_samples
from draftmill.store.tensors import PT
from draftmill.target import Shape, Target, defaults

logger = logging.getLogger(__name__)


CHECKED = "checked"
CHECKS_VERSION = 1
"""It goes up when a check of the states changes."""

STAGE_VERSION = 1
CAPTURED = "captured-"
"""How the names of the shards start that were filled while the target generated."""

Request = TypeVar("Request", ExtractionRequest, GenerationRequest)
Planned = PlannedShard[ExtractionRequest]
Check = Callable[[list[dict[str, Any]], str], dict[str, Any]]
"""`Precheck.run`, given all but a shard's records and its checksum."""

_DISK_LEFT_FREE = 4
"""Room for this many shards stays free, so that the generations can still be committed."""


@dataclass(frozen=True)
class Precheck:
    checker: Checker
    settings: ValidationSettings

    def run(
        self,
        header: StatesHeader,
        temperature: float,
        samples: Sequence[Generated],
        refused: Mapping[str, str],
        records: Sequence[Mapping[str, Any]],
        shard_checksum: str,
    ) -> dict[str, Any]:
        """Checks the `records` of an encoded shard, and so the very bytes that will be stored."""
        expected = Expectations(asdict(header), temperature, self.settings.positions)
        stored = [decode_record(record, quantized=True) for record in records]
        outcomes = self.checker.check_states(samples, stored, refused, expected)
        return {"of": _digest(self.checker, expected, samples, shard_checksum), "outcomes": list(map(asdict, outcomes))}


def recall_outcomes(
    checker: Checker, expected: Expectations, samples: Sequence[Generated], shard: Shard
) -> list[Outcome] | None:
    """Gives what the checks of the states found when the shard was made, if that still holds."""
    checked = shard.stats.get(CHECKED)
    if not checked or checked["of"] != _digest(checker, expected, samples, shard.checksum):
        return None
    return [
        Outcome([Finding(**finding) for finding in each["findings"]], each["scales"], each["explained"])
        for each in checked["outcomes"]
    ]


def _digest(checker: Checker, expected: Expectations, samples: Sequence[Generated], shard_checksum: str) -> str:
    answers = [
        [
            sample.sample_id,
            sample.revision,
            ids_checksum(sample.prompt_ids),
            ids_checksum(sample.output_ids),
            checksum(np.asarray(sample.logprobs, "<f4").tobytes()),
        ]
        for sample in samples
    ]
    return digest(CHECKS_VERSION, checker.target.profile.name, asdict(expected), answers, shard_checksum)


def extract_spec(
    settings: ExtractionSettings, target: Target, engine_kind: str, generations: Artifact, dataset: str
) -> Spec:
    return _spec(settings, target, engine_kind, generations.link(), dataset)


def expected_extract_spec(store: Store, settings: ExtractionSettings, target: Target, generations: Spec) -> Spec:
    """Gives the states' place before the generations' content is known, since it follows from their fingerprint."""
    link = Link(path=store.locate(generations), identity=generations.fingerprint, content="")
    return _spec(settings, target, GeneratedWith.of(generations).engine, link, str(generations.dataset))


def extracted_with(settings: ExtractionSettings, target: Target, engine_kind: str) -> ExtractedWith:
    layers = defaults.layers(settings, target.shape)
    codec = defaults.codec(settings, target.shape)
    # One pass gives the states that a second would, so the two modes share their artifacts.
    return ExtractedWith(
        header=StatesHeader(target.revision, list(layers), codec),
        engine=engine_kind,
        shard_bytes=0 if settings.is_online else defaults.shard_bytes(settings, target.shape),
        online=settings.is_online,
        state_module=target.state_module,
        numbering=target.stated_numbering if uses_stated_layer_numbering(target, engine_kind) else None,
    )


def _spec(settings: ExtractionSettings, target: Target, engine_kind: str, generations: Link, dataset: str) -> Spec:
    return Spec(
        stage="extract",
        stage_version=STAGE_VERSION,
        dataset=dataset,
        settings=extracted_with(settings, target, engine_kind).as_settings(),
        upstream=(generations,),
    )


def layout_of(settings: ExtractionSettings, shape: Shape) -> StatesLayout:
    return StatesLayout(shape.hidden_size, len(defaults.layers(settings, shape)), defaults.codec(settings, shape))


def max_bytes_of(header: StatesHeader, shape: Shape, request: ExtractionRequest) -> int:
    layout = StatesLayout(shape.hidden_size, len(header.layers), header.codec)
    return layout.max_bytes(request.prompt_length, len(request.token_ids) - request.prompt_length)


def as_stored_in(header: StatesHeader, groups: Sequence[Sequence[Request]]) -> Sequence[Sequence[Request]]:
    """Lets the engine quantize the states where it computes them, if they are to be stored so."""
    return (
        [[replace(each, takes_int8=True) for each in group] for group in groups] if header.codec == "int8" else groups
    )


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
    laid_out = lay_out_states(header, samples)

    def examine(shard_checksum: str) -> dict[str, Any]:
        checked = {CHECKED: check(laid_out.records, shard_checksum)} if check else {}
        return {INDEX: index_samples(laid_out)} | checked

    return writer.commit(
        planned.name,
        planned.inputs,
        laid_out.data,
        suffix=PT,
        rows=len(samples),
        stats=stats,
        timed=timed,
        stats_while_writing=examine,
    )


class OnePass:
    """Captures for all of a run's datasets, within one budget. Whatever is not captured is extracted later."""

    def __init__(
        self,
        store: Store,
        settings: ExtractionSettings,
        target: Target,
        engine: Engine,
        precheck: Precheck | None = None,
    ) -> None:
        self._precheck = precheck
        self._store = store
        self._settings = settings
        self._target = target
        self._engine = engine
        self._lock = threading.Lock()
        self._stored_bytes: dict[str, int] = {}
        self._full = False
        self.captured = Counter[str]()
        """This counts the samples, by the fingerprint of their states."""

    def writer_for(self, generations: Spec) -> ArtifactWriter:
        spec = expected_extract_spec(self._store, self._settings, self._target, generations)
        stored = sum(self._store.files.sizes(self._store.locate(spec)).values())
        with self._lock:
            self._stored_bytes[spec.fingerprint] = stored
        return self._store.writer(spec)

    def generate(
        self, writer: ArtifactWriter, groups: Sequence[Sequence[GenerationRequest]], sampling: Sampling
    ) -> Iterator[Completion | Refusal]:
        """Generates, and fills shards in the order of arrival, since a whole group's states would not fit in memory."""
        stored_as = ExtractedWith.of(writer.spec)
        header, shard_bytes = stored_as.header, stored_as.shard_bytes
        group_of = {request.sample_id: number for number, group in enumerate(groups) for request in group}
        requests = {request.sample_id: request for group in groups for request in group}
        awaited = Counter(group_of.values())
        held: dict[int, list[tuple[Generated, SampleStates]]] = defaultdict(list)
        held_bytes = Counter[int]()
        precheck = self._precheck

        with in_background() as hand_over:

            def flush(number: int) -> None:
                pairs = held.pop(number, None)
                if pairs and self._reserve(writer.spec, held_bytes.pop(number)):
                    answers = [answer for answer, _ in pairs]
                    samples = [states for _, states in pairs]
                    self.captured[writer.spec.fingerprint] += len(pairs)
                    planned = planned_shard([_request(states) for states in samples])
                    planned = replace(planned, name=CAPTURED + planned.inputs)
                    check = partial(precheck.run, header, sampling.temperature, answers, {}) if precheck else None
                    hand_over(partial(commit_states, writer, planned, samples, {}, timed=False, check=check))

            for result in self._engine.generate(as_stored_in(header, groups), sampling, layers=header.layers):
                number = group_of.get(result.sample_id, -1)
                if isinstance(result, Completion) and (states := result.states):
                    size = max_bytes_of(header, self._target.shape, _request(states))
                    if held_bytes[number] + size > shard_bytes:
                        flush(number)
                    held[number].append((self._as_generated(requests[result.sample_id], result), states))
                    held_bytes[number] += size
                    result = replace(result, states=None)
                awaited[number] -= 1
                if not awaited[number]:
                    flush(number)
                yield result

    def _as_generated(self, request: GenerationRequest, answer: Completion) -> Generated:
        """Gives the sample as the generations will have it. The checks of states don't read its split key."""
        output, logprobs = np.array(answer.output_ids, np.int32), np.array(answer.logprobs, np.float32)
        return Generated(
            answer.sample_id, request.prompt_ids, output, logprobs, answer.finish_reason, 0, self._target.revision
        )

    def _reserve(self, spec: Spec, size: int) -> bool:
        budget = 1e9 * (self._settings.budget_gb or math.inf)
        free = self._store.files.free_bytes()
        with self._lock:
            over_budget = sum(self._stored_bytes.values()) + size > budget
            if not self._full and (
                over_budget or (free is not None and free < size + _DISK_LEFT_FREE * ExtractedWith.of(spec).shard_bytes)
            ):
                logger.warning("There is no room for more states, so generation goes on without storing them")
                self._full = True
            if not self._full:
                self._stored_bytes[spec.fingerprint] += size
            return not self._full


def _request(states: SampleStates) -> ExtractionRequest:
    return ExtractionRequest(states.sample_id, states.token_ids.numpy(), states.prompt_length)
