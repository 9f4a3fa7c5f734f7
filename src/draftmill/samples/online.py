"""States that are extracted when a training needs them, checked as stored ones are, and fed to its buffer."""

import contextvars
import logging
import math
import re
import threading
import uuid
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import islice

import numpy as np

from draftmill.drafters.hyperparameters import most_micro_batches
from draftmill.engines import Engine, ExtractionRequest, Refusal
from draftmill.errors import IntegrityError, RecipeError, StoreError, WorkerLostError
from draftmill.integrity.checker import Checker, Outcome
from draftmill.integrity.samples import Finding, Generated
from draftmill.recipe import Recipe, ValidationSettings
from draftmill.runtime.excerpts import in_bytes
from draftmill.runtime.folders import scratch_folder
from draftmill.runtime.pieces import Pieces
from draftmill.samples.dataset import DatasetChain, to_generated
from draftmill.samples.sources import REPLAY_BATCH_TOKENS, StatesBatch
from draftmill.samples.split import SampleSet
from draftmill.samples.stats import OnlineStats
from draftmill.samples.tables import VERDICTS, ScaleCheck, read_frame
from draftmill.store import Artifact, ArtifactWriter
from draftmill.store.files import Files
from draftmill.store.states import Fetch, SampleStates, StatesLayout, as_stored, lay_out_states, with_layers
from draftmill.store.states.index import SampleRef, StatesShard, by_shard, fill_batches
from draftmill.store.tables import decode_rows
from draftmill.store.tensors import PT, encode_tensors
from draftmill.target import defaults
from draftmill.training.batching import Samples, max_window_shards
from draftmill.training.inputs import TrainingInputs
from draftmill.training.state_buffer import StateBuffer

logger = logging.getLogger(__name__)


RECENT_SAMPLES = 32
"""If most of these fail, the engine has gone wrong. A dataset's threshold alone would let thousands more go by."""

MICRO_BATCHES_AHEAD = 8
"""Each is extracted, checked and encoded by a thread of its own, and waits in memory for space in the buffer."""

_LEFT_OUT = "left-out-"
_CLOSE_AGAIN_SECONDS = 0.2
_ATTEMPT_FILE = re.compile(r"[0-9a-f]{32}/[^/]+")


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
    """The source of states for samples that have none stored. It is safe to share between threads."""

    def __init__(self, engine: Engine, checker: Checker, recipe: Recipe, sample_set: SampleSet) -> None:
        self._engine = engine
        self._checker = checker
        self._settings = recipe.validation
        self._data = sample_set.typical
        self.header = replace(self._data.extracted_with.header, layers=sample_set.layers)
        self.extraction = recipe.extraction
        self._datasets = sample_set.datasets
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
    def stats(self) -> OnlineStats:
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


@contextmanager
def feeding(job: TrainingInputs, online: "OnlineStates", writer: ArtifactWriter) -> Iterator[str]:
    """Fills a new buffer, and yields its place. If the feeding fails, so does the training, with that error."""
    settings = online.extraction
    failures = list[Exception]()
    ended = threading.Event()
    max_bytes = round(1e9 * settings.buffer_gb)
    _check_a_micro_batch_fits(job, online.header.codec, max_bytes)

    def feed_or_close() -> None:
        try:
            free = buffer.files.free_bytes()
            _feed(job, online, writer, buffer, max_bytes if free is None else min(max_bytes, free // 2), ended)
        except Exception as error:
            failures.append(error)  # Before the trainer can notice.
            while not ended.wait(_CLOSE_AGAIN_SECONDS):  # The fault may be the buffer's own.
                with suppress(StoreError):
                    buffer.close()

    with _new_buffer(settings.buffer, job.spec.fingerprint) as buffer, ThreadPoolExecutor(1) as feeder:
        feeder.submit(contextvars.copy_context().run, feed_or_close)
        try:
            yield buffer.files.uri()
        except WorkerLostError:
            if failures:
                raise failures[0] from None
            raise
        finally:
            ended.set()
            with suppress(StoreError):  # Then the feeder's next look at the buffer fails too.
                buffer.close()


def _feed(
    job: TrainingInputs,
    online: "OnlineStates",
    writer: ArtifactWriter,
    buffer: StateBuffer,
    max_bytes: int,
    ended: threading.Event,
) -> None:
    def extract(samples: Samples) -> tuple[Pieces, Samples]:
        passed = online.read(samples)
        ids = {states.sample_id for states in passed}
        return lay_out_states(online.header, passed).data, [sample for sample in samples if sample.sample_id not in ids]

    start = buffer.first_step()
    context = contextvars.copy_context()
    _recall_left_out(online, writer, start)
    upcoming = (
        (step, index, samples)
        for step in range(start, len(job.plan))
        for index, samples in enumerate(job.plan[step].micro_batches)
        if samples
    )
    ahead: deque[tuple[int, int, Future[tuple[Pieces, Samples]]]] = deque()
    threads = ThreadPoolExecutor(MICRO_BATCHES_AHEAD, thread_name_prefix="online-states")
    try:
        while not ended.is_set():
            for step, index, samples in islice(upcoming, MICRO_BATCHES_AHEAD - len(ahead)):
                ahead.append((step, index, threads.submit(context.copy().run, extract, samples)))
            if not ahead:
                return
            step, index, extracted = ahead.popleft()
            data, left_out = extracted.result()
            if left_out:
                failed = [(s.dataset, s.sample_id, online.failed[s.dataset, s.sample_id]) for s in left_out]
                stats = {"step": step, "failed": failed}
                writer.commit(f"{_LEFT_OUT}{step}-{index}", "", encode_tensors(stats), suffix=PT, rows=0, stats=stats)
            buffer.put(step, index, data, max_bytes)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def _recall_left_out(online: "OnlineStates", writer: ArtifactWriter, start: int) -> None:
    """Counts the samples that the checkpoint's steps went without. Later steps are done again."""
    for shard in writer.all_committed():
        if shard.name.startswith(_LEFT_OUT):
            if shard.stats["step"] < start:
                online.failed |= {(dataset, sample_id): code for dataset, sample_id, code in shard.stats["failed"]}
            else:
                writer.discard(shard)


def _check_a_micro_batch_fits(job: TrainingInputs, codec: str, max_bytes: int) -> None:
    layout = StatesLayout(job.setup.config.hidden_size, len(job.setup.config.layers), codec)
    largest = max(
        sum(layout.max_bytes(s.prompt_tokens, s.tokens - s.prompt_tokens) for s in samples)
        for step in job.plan
        for samples in step.micro_batches
    )
    if largest > max_bytes:
        raise RecipeError(
            f"extraction.buffer_gb: one batch's states take {in_bytes(largest)}, so give it at least "
            f"{math.ceil(largest / 1e6) / 1e3:g}"
        )


@contextmanager
def _new_buffer(location: str | None, fingerprint: str) -> Iterator[StateBuffer]:
    """Makes a folder for this attempt, and clears what killed attempts at the same training have left."""
    with ExitStack() as stack:
        root = location or str(stack.enter_context(scratch_folder()))
        attempts = Files(f"{root.rstrip('/')}/draftmill-{fingerprint}")
        _clear(attempts, "")
        attempt = uuid.uuid4().hex
        stack.callback(_clear, attempts, attempt)
        buffer = StateBuffer(attempts.uri(attempt))
        buffer.open()
        yield buffer


def _clear(attempts: Files, prefix: str) -> None:
    with suppress(StoreError):
        for file in attempts.sizes(""):
            if file.startswith(prefix) and _ATTEMPT_FILE.fullmatch(file):
                attempts.remove(file)
        attempts.remove_empty_folders("")
