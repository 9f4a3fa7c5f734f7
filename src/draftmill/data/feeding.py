"""Keeping an online training's buffer full."""

import contextvars
import math
import re
import threading
import uuid
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from typing import TYPE_CHECKING

from draftmill.errors import RecipeError, StoreError, WorkerLostError
from draftmill.excerpts import in_bytes
from draftmill.folders import scratch_folder
from draftmill.store import ArtifactWriter
from draftmill.store.files import Files
from draftmill.store.states import StatesLayout, lay_out_states
from draftmill.store.tensors import PT, encode_tensors
from draftmill.training.batching import Samples
from draftmill.training.inputs import TrainingInputs
from draftmill.training.state_buffer import StateBuffer

if TYPE_CHECKING:
    from draftmill.data.online import OnlineStates

MICRO_BATCHES_AHEAD = 8
"""Each is extracted, checked and encoded by a thread of its own, and waits in memory for space in the buffer."""

_LEFT_OUT, _CLOSE_AGAIN_SECONDS = "left-out-", 0.2
_ATTEMPT_FILE = re.compile(r"[0-9a-f]{32}/[^/]+")


@contextmanager
def feeding(job: TrainingInputs, online: "OnlineStates", writer: ArtifactWriter) -> Iterator[str]:
    """Fills a new buffer, and yields its place. If the feeding fails, so does the training, with that error."""
    settings, failures, ended = online.extraction, list[Exception](), threading.Event()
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
    def extract(samples: Samples) -> tuple[memoryview, Samples]:
        passed = online.read(samples)
        ids = {states.sample_id for states in passed}
        return lay_out_states(online.header, passed)[0], [sample for sample in samples if sample.sample_id not in ids]

    start, context = buffer.first_step(), contextvars.copy_context()
    _recall_left_out(online, writer, start)
    upcoming = (
        (step, index, samples)
        for step in range(start, len(job.plan))
        for index, samples in enumerate(job.plan[step].micro_batches)
        if samples
    )
    ahead: deque[tuple[int, int, Future[tuple[memoryview, Samples]]]] = deque()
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
        stack.callback(_clear, attempts, attempt := uuid.uuid4().hex)
        buffer = StateBuffer(attempts.uri(attempt))
        buffer.open()
        yield buffer


def _clear(attempts: Files, prefix: str) -> None:
    with suppress(StoreError):
        for file in attempts.sizes(""):
            if file.startswith(prefix) and _ATTEMPT_FILE.fullmatch(file):
                attempts.remove(file)
        attempts.remove_empty_folders("")
