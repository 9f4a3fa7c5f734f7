"""States that are extracted when they are needed, and checked as stored ones are."""

import logging
import threading
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from draftmill.data.corpus import Corpus
from draftmill.data.dataset import DatasetChain, to_generated
from draftmill.data.feeding import feeding
from draftmill.data.frames import read_frame
from draftmill.data.sources import REPLAY_BATCH_TOKENS, StatesBatch
from draftmill.data.verdicts import VERDICTS, ScaleCheck
from draftmill.drafters.training_defaults import most_micro_batches
from draftmill.engines import Engine, ExtractionRequest, Refusal
from draftmill.errors import IntegrityError
from draftmill.integrity.checker import Checker, Outcome
from draftmill.integrity.findings import Finding
from draftmill.integrity.samples import Generated
from draftmill.recipe import Recipe, ValidationSettings
from draftmill.store import Artifact, ArtifactWriter
from draftmill.store.sample_refs import SampleRef, StatesShard, by_shard, fill_batches
from draftmill.store.states import Fetch, SampleStates, as_stored, with_layers
from draftmill.store.tables import decode_rows
from draftmill.target import defaults
from draftmill.training.batching import max_window_shards
from draftmill.training.inputs import TrainingInputs

logger = logging.getLogger(__name__)

RECENT_SAMPLES = 32
"""If most of these fail, the engine has gone wrong. A dataset's threshold alone would let thousands more go by."""


def extract_and_check(
    engine: Engine, checker: Checker, settings: ValidationSettings, data: DatasetChain, samples: Sequence[Generated]
) -> list[tuple[SampleStates | None, Outcome]]:
    requests = [
        ExtractionRequest(s.sample_id, np.concatenate([s.prompt_ids, s.output_ids]), len(s.prompt_ids)) for s in samples
    ]
    results = list(engine.extract([requests], data.layers))
    refused = {result.sample_id: result.reason for result in results if isinstance(result, Refusal)}
    states = {result.sample_id: as_stored(result) for result in results if not isinstance(result, Refusal)}
    outcomes = checker.check_states(samples, list(states.values()), refused, data.expectations(settings))
    return [(states.get(sample.sample_id), outcome) for sample, outcome in zip(samples, outcomes, strict=True)]


class OnlineStates:
    """The source of states for a corpus that has none stored. It is safe to share between threads."""

    def __init__(self, engine: Engine, checker: Checker, recipe: Recipe, corpus: Corpus) -> None:
        self._engine, self._checker, self._settings = engine, checker, recipe.validation
        self._data = corpus.typical
        self.header = replace(self._data.extracted_with.header, layers=corpus.layers)
        self.extraction = recipe.extraction
        self._datasets = corpus.datasets
        self._lock = threading.Lock()
        self.failed: dict[tuple[str, str], str] = {}
        """The finding's code, by dataset and sample."""
        self._recent: deque[bool] = deque(maxlen=RECENT_SAMPLES)
        self._checked = 0

        trainings = [drafter.training for drafter in recipe.trained_drafters] or [recipe.training]
        accumulation = max(map(most_micro_batches, trainings))

        @lru_cache(2 * max_window_shards(accumulation))
        def generated(source: StatesShard) -> dict[str, Generated]:
            return {row["sample_id"]: to_generated(row) for row in decode_rows(source.artifact.read(source.shard))}

        self._generated = generated

    @cached_property
    def _scale_checks(self) -> dict[str, ScaleCheck]:
        return {d.name: ScaleCheck(read_frame(d.verdicts, ["scales"], VERDICTS), d.layers) for d in self._datasets}

    @property
    def stats(self) -> dict[str, Any]:
        return {"checked": self._checked, "left_out": dict(Counter(self.failed.values()))}

    def batches(self, samples: Sequence[SampleRef], fetch: Fetch = Artifact.read_large) -> Iterator[StatesBatch]:
        for members in by_shard(samples).values():
            for batch in fill_batches(members, REPLAY_BATCH_TOKENS):
                found = {states.sample_id: states for states in self.read(batch)}
                if pairs := [(sample, found[sample.sample_id]) for sample in batch if sample.sample_id in found]:
                    yield pairs

    def feeding(self, job: TrainingInputs, writer: ArtifactWriter) -> AbstractContextManager[str]:
        return feeding(job, self, writer)

    def read(self, wanted: Sequence[SampleRef]) -> list[SampleStates]:
        """Extracts the samples, and returns those that pass. Raises once more have failed than validation allows."""
        distinct = list({sample.sample_id: sample for sample in wanted}.values())
        samples = [self._generated(sample.shard)[sample.sample_id] for sample in distinct]
        results = extract_and_check(self._engine, self._checker, self._settings, self._data, samples)
        passed = []
        for sample, (states, outcome) in zip(distinct, results, strict=True):
            findings = [*outcome.findings, *self._scale_checks[sample.dataset].check(outcome.scales)]
            if error := next((finding for finding in findings if finding.severity == "error"), None):
                logger.warning("%s: leaving out sample %s: %s", sample.dataset, sample.sample_id, error.message)
            elif states:
                passed.append(with_layers(states, self._data.layers, self.header.layers))
            self._count(sample, error)
        return passed

    def _count(self, sample: SampleRef, error: Finding | None) -> None:
        threshold, _ = defaults.quarantine_ceilings(self._settings, self._checker.target.shape)
        with self._lock:
            self._checked += 1
            self._recent.append(error is not None)
            if error is None:
                return
            self.failed[sample.dataset, sample.sample_id] = error.code
            codes = Counter(code for (dataset, _), code in self.failed.items() if dataset == sample.dataset)
            total = next(data.verdicts.manifest.rows for data in self._datasets if data.name == sample.dataset)
            if sum(self._recent) > max(0.5, threshold) * RECENT_SAMPLES:
                which = f"{sum(self._recent)} of the last {RECENT_SAMPLES} samples"
            elif codes.total() > threshold * total:
                which = f"{codes.total()} of the {total} samples of {sample.dataset}"
            else:
                return
            causes = ", ".join(f"{count} {code}" for code, count in codes.items())
            raise IntegrityError(
                f"the states of {which} failed their checks ({causes}), more than validation.max_quarantined allows. "
                f"Such as: {error.message} Once the engine is put right, the same command resumes"
            )
