"""States that are extracted when they are needed, and checked as stored ones are."""

import logging
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from draftmill.drafters.eagle3.plan import most_shards
from draftmill.drafters.eagle3.samples import SampleRef, StatesShard, by_shard, fill_batches
from draftmill.engines import Engine, ExtractionRequest, Refusal
from draftmill.errors import IntegrityError
from draftmill.integrity.checker import Checker, Outcome
from draftmill.integrity.findings import Finding
from draftmill.integrity.samples import Generated
from draftmill.recipe import Recipe, ValidationSettings
from draftmill.stages.corpus import Corpus
from draftmill.stages.stored_samples import Extracted, to_generated
from draftmill.stages.verdicts import VERDICTS, Verdict, scale_check
from draftmill.store import Artifact
from draftmill.store.states import Fetch, SampleStates, StatesHeader, as_stored
from draftmill.store.tables import decode_rows, read_rows
from draftmill.target import defaults

logger = logging.getLogger(__name__)

REPLAY_BATCH_TOKENS = 4096
RECENT_SAMPLES = 32
"""If most of these fail, the engine has gone wrong. A dataset's ceiling alone would let thousands more go by."""


def extract_and_check(
    engine: Engine, checker: Checker, settings: ValidationSettings, data: Extracted, samples: Sequence[Generated]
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
    """Safe to share between threads."""

    def __init__(self, engine: Engine, checker: Checker, recipe: Recipe, corpus: Corpus) -> None:
        self._engine, self._checker, self._settings = engine, checker, recipe.validation
        self._data = corpus.datasets[0]  # All have the same header and temperature.
        self.header, self.extraction = StatesHeader(**self._data.header), recipe.extraction
        self._datasets = corpus.datasets
        self._lock = threading.Lock()
        self.failed: dict[tuple[str, str], str] = {}
        """The finding's code, by dataset and sample."""
        self._recent: deque[bool] = deque(maxlen=RECENT_SAMPLES)
        self._checked = 0

        @lru_cache(2 * most_shards(defaults.accumulation(recipe.training, checker.target.shape)))
        def generated(source: StatesShard) -> dict[str, Generated]:
            return {row["sample_id"]: to_generated(row) for row in decode_rows(source.artifact.read(source.shard))}

        self._generated = generated

    @cached_property
    def _outliers(self) -> dict[str, Callable[[Verdict], Iterable[Finding]]]:
        return {data.name: scale_check(read_rows(data.verdicts, ["scales"], VERDICTS), data) for data in self._datasets}

    @property
    def stats(self) -> dict[str, Any]:
        return {"checked": self._checked, "left_out": dict(Counter(self.failed.values()))}

    def read(self, wanted: Sequence[SampleRef]) -> list[SampleStates]:
        """Those that pass. It is an error once more have failed than validation allows."""
        distinct = list({sample.sample_id: sample for sample in wanted}.values())
        samples = [self._generated(sample.shard)[sample.sample_id] for sample in distinct]
        results = extract_and_check(self._engine, self._checker, self._settings, self._data, samples)
        passed = []
        for sample, (states, outcome) in zip(distinct, results, strict=True):
            findings = [*outcome.findings, *self._outliers[sample.dataset]({"scales": outcome.scales})]
            if error := next((finding for finding in findings if finding.severity == "error"), None):
                logger.warning("%s: leaving out sample %s: %s", sample.dataset, sample.sample_id, error.message)
            elif states:
                passed.append(states)
            self._count(sample, error)
        return passed

    def _count(self, sample: SampleRef, error: Finding | None) -> None:
        ceiling, _ = defaults.quarantine_ceilings(self._settings, self._checker.target.shape)
        with self._lock:
            self._checked += 1
            self._recent.append(error is not None)
            if error is None:
                return
            self.failed[sample.dataset, sample.sample_id] = error.code
            codes = Counter(code for (dataset, _), code in self.failed.items() if dataset == sample.dataset)
            total = next(data.verdicts.manifest.rows for data in self._datasets if data.name == sample.dataset)
            if sum(self._recent) > max(0.5, ceiling) * RECENT_SAMPLES:
                which = f"{sum(self._recent)} of the last {RECENT_SAMPLES} samples"
            elif codes.total() > ceiling * total:
                which = f"{codes.total()} of the {total} samples of {sample.dataset}"
            else:
                return
            causes = ", ".join(f"{count} {code}" for code, count in codes.items())
            raise IntegrityError(
                f"the states of {which} failed their checks ({causes}), more than validation.max_quarantined allows. "
                f"Such as: {error.message} Once the engine is put right, the same command resumes"
            )


def states_in_batches(
    samples: Sequence[SampleRef], online: OnlineStates | None, fetch: Fetch = Artifact.read_large
) -> Iterator[list[tuple[SampleRef, SampleStates]]]:
    """From the store, or else from the engine."""
    for shard, members in by_shard(samples).items():
        stored = {} if online else shard.read(fetch)
        for batch in fill_batches(members, REPLAY_BATCH_TOKENS):
            found = {states.sample_id: states for states in online.read(batch)} if online else stored
            if pairs := [(sample, found[sample.sample_id]) for sample in batch if sample.sample_id in found]:
                yield pairs


def read_into_memory(
    samples: Sequence[SampleRef], online: OnlineStates | None, fetch: Fetch = Artifact.read_large
) -> list[SampleStates]:
    """As copies, since a view would keep its whole shard."""
    return [
        replace(view, token_ids=view.token_ids.clone(), aux=view.aux.clone(), final=view.final.clone())
        for batch in states_in_batches(samples, online, fetch)
        for _, view in batch
    ]
