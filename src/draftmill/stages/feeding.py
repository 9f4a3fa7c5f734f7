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

from draftmill.drafters.eagle3.plan import Lane
from draftmill.errors import RecipeError, StoreError, WorkerLostError
from draftmill.excerpts import in_bytes
from draftmill.folders import scratch_folder
from draftmill.stages.online import OnlineStates
from draftmill.store import ArtifactWriter
from draftmill.store.files import Files
from draftmill.store.states import encode_states, stored_size
from draftmill.store.tensors import PT, encode_tensors
from draftmill.training.buffer import StateBuffer
from draftmill.training.job import TrainingJob

LANES_AHEAD = 8
"""Each is extracted, checked and encoded by a thread of its own, and waits in memory for room."""

_LEFT_OUT, _CLOSE_AGAIN_SECONDS = "left-out-", 0.2
_ATTEMPT_FILE = re.compile(r"[0-9a-f]{32}/[^/]+")


@contextmanager
def feeding(job: TrainingJob, online: OnlineStates, writer: ArtifactWriter) -> Iterator[str]:
    """Yields the buffer's place. If the feeding fails, so does the training, and the feeding's error is raised."""
    settings, failures, ended = online.extraction, list[Exception](), threading.Event()
    max_bytes = round(1e9 * settings.buffer_gb)
    _check_a_lane_fits(job, online.header.codec, max_bytes)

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
    job: TrainingJob,
    online: OnlineStates,
    writer: ArtifactWriter,
    buffer: StateBuffer,
    max_bytes: int,
    ended: threading.Event,
) -> None:
    def extract(lane: Lane) -> tuple[bytes, Lane]:
        passed = online.read(lane)
        ids = {states.sample_id for states in passed}
        return encode_states(online.header, passed), [sample for sample in lane if sample.sample_id not in ids]

    start, context = buffer.first_step(), contextvars.copy_context()
    _recall_left_out(online, writer, start)
    lanes = ((s, i, lane) for s in range(start, len(job.plan)) for i, lane in enumerate(job.plan[s].lanes) if lane)
    ahead: deque[tuple[int, int, Future[tuple[bytes, Lane]]]] = deque()
    threads = ThreadPoolExecutor(LANES_AHEAD, thread_name_prefix="online-states")
    try:
        while not ended.is_set():
            for step, index, lane in islice(lanes, LANES_AHEAD - len(ahead)):
                ahead.append((step, index, threads.submit(context.copy().run, extract, lane)))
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


def _recall_left_out(online: OnlineStates, writer: ArtifactWriter, start: int) -> None:
    """What the checkpoint's steps went without still counts. Later steps are done again."""
    for shard in writer.all_committed():
        if shard.name.startswith(_LEFT_OUT):
            if shard.stats["step"] < start:
                online.failed |= {(dataset, sample_id): code for dataset, sample_id, code in shard.stats["failed"]}
            else:
                writer.discard(shard)


def _check_a_lane_fits(job: TrainingJob, codec: str, max_bytes: int) -> None:
    hidden_size = job.embedding.shape[1]
    largest = max(
        sum(stored_size(s.prompt_tokens, s.tokens - s.prompt_tokens, hidden_size, codec) for s in lane)
        for step in job.plan
        for lane in step.lanes
    )
    if largest > max_bytes:
        raise RecipeError(
            f"extraction.buffer_gb: one batch's states take {in_bytes(largest)}, so give it at least "
            f"{math.ceil(largest / 1e6) / 1e3:g}"
        )


@contextmanager
def _new_buffer(location: str | None, fingerprint: str) -> Iterator[StateBuffer]:
    """Each attempt has a folder of its own, and clears what killed attempts at the same training have left."""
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
