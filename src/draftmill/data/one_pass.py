"""Storing the states that generation computes anyway, where the extract stage will find them."""

import logging
import math
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from draftmill.data.prechecks import Precheck
from draftmill.data.settings import ExtractedWith
from draftmill.data.state_shards import CAPTURED, commit_states, max_bytes_of, planned_shard, spec_ahead
from draftmill.data.workers import in_background
from draftmill.engines import Completion, Engine, ExtractionRequest, GenerationRequest, Refusal, Sampling
from draftmill.integrity.samples import Generated
from draftmill.recipe import ExtractionSettings
from draftmill.store import ArtifactWriter, Spec, Store
from draftmill.store.states import SampleStates
from draftmill.target import Target

logger = logging.getLogger(__name__)

_DISK_LEFT_FREE = 4
"""In shards, so that the generations can still be committed."""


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
        self._store, self._settings, self._target, self._engine = store, settings, target, engine
        self._lock = threading.Lock()
        self._stored_bytes: dict[str, int] = {}
        self._full = False

    def writer_for(self, generations: Spec) -> ArtifactWriter:
        spec = spec_ahead(self._store, self._settings, self._target, generations)
        stored = sum(self._store.files.sizes(self._store.locate(spec)).values())
        with self._lock:
            self._stored_bytes[spec.fingerprint] = stored
        return self._store.writer(spec)

    def generate(
        self, writer: ArtifactWriter, groups: Sequence[Sequence[GenerationRequest]], sampling: Sampling
    ) -> Iterator[Completion | Refusal]:
        """Generates, and fills shards in the order of arrival, since a whole group's states would not fit in memory."""
        extracted_with = ExtractedWith.of(writer.spec)
        header, shard_bytes = extracted_with.header, extracted_with.shard_bytes
        group_of = {request.sample_id: number for number, group in enumerate(groups) for request in group}
        requests = {request.sample_id: request for group in groups for request in group}
        awaited = Counter(group_of.values())
        held: dict[int, list[tuple[Generated, SampleStates]]] = defaultdict(list)
        held_bytes, precheck = Counter[int](), self._precheck

        with in_background() as hand_over:

            def flush(number: int) -> None:
                if (pairs := held.pop(number, None)) and self._reserve(writer.spec, held_bytes.pop(number)):
                    answers, samples = [answer for answer, _ in pairs], [states for _, states in pairs]
                    planned = planned_shard([_request(states) for states in samples])
                    planned = replace(planned, name=CAPTURED + planned.inputs)
                    check = partial(precheck.run, header, sampling.temperature, answers, {}) if precheck else None
                    hand_over(partial(commit_states, writer, planned, samples, {}, timed=False, check=check))

            for result in self._engine.generate(groups, sampling, layers=header.layers):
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
        budget, free = 1e9 * (self._settings.budget_gb or math.inf), self._store.files.free_bytes()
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
