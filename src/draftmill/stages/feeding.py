"""Keeping an online training's buffer full."""

import contextvars
import math
import re
import uuid
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

from draftmill.drafters.eagle3.plan import Lane
from draftmill.errors import RecipeError, StoreError, WorkerLostError
from draftmill.excerpts import in_bytes
from draftmill.folders import scratch_folder
from draftmill.stages.online import OnlineStates
from draftmill.store.files import Files
from draftmill.store.states import encode_states, stored_size
from draftmill.training.buffer import StateBuffer
from draftmill.training.job import TrainingJob

LANES_AHEAD = 8
"""Each is extracted, checked and encoded by a thread of its own, and waits in memory for room."""

_ATTEMPT_FILE = re.compile(r"[0-9a-f]{32}/[^/]+")


@contextmanager
def feeding(job: TrainingJob, online: OnlineStates) -> Iterator[str]:
    """Yields the buffer's place. If the feeding fails, so does the training, and the feeding's error is raised."""
    header, settings = online.header, online.extraction
    max_bytes = round(1e9 * settings.buffer_gb)
    _check_a_lane_fits(job, header.codec, max_bytes)

    def encode(lane: Lane) -> bytes:
        return encode_states(header, online.read(lane))

    def feed() -> None:
        start, context = buffer.first_step(), contextvars.copy_context()
        lanes = ((s, i, lane) for s in range(start, len(job.plan)) for i, lane in enumerate(job.plan[s].lanes) if lane)
        ahead: deque[tuple[int, int, Future[bytes]]] = deque()
        threads = ThreadPoolExecutor(LANES_AHEAD, thread_name_prefix="online-states")
        try:
            while True:
                while len(ahead) < LANES_AHEAD and (upcoming := next(lanes, None)):
                    step, index, lane = upcoming
                    ahead.append((step, index, threads.submit(context.copy().run, encode, lane)))
                if not ahead:
                    return
                step, index, encoded = ahead.popleft()
                buffer.put(step, index, encoded.result(), max_bytes)
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def feed_or_close() -> None:
        try:
            feed()
        except Exception as error:
            failures.append(error)  # Before the trainer can notice.
            buffer.close()

    failures: list[Exception] = []
    with _new_buffer(settings.buffer, job.spec.fingerprint) as buffer, ThreadPoolExecutor(1) as feeder:
        feeder.submit(contextvars.copy_context().run, feed_or_close)
        try:
            yield buffer.files.uri()
        except WorkerLostError:
            if failures:
                raise failures[0] from None
            raise
        finally:
            buffer.close()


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
