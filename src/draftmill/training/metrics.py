"""Each step's figures, for TensorBoard and, on request, Weights & Biases. A failed write never stops a training."""

import io
import logging
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from draftmill.errors import StoreError, first_line
from draftmill.runtime.folders import make_folder
from draftmill.store.files import S3_SCHEME, Files
from draftmill.training.inputs import TrainingInputs

logger = logging.getLogger(__name__)

FOLDER = "tensorboard"
FLUSH_SECONDS = 30


class Metrics:
    """Gathers events in memory, and stores them from this thread. TensorBoard's writer would raise in another."""

    def __init__(self, job: TrainingInputs, files: Files, steps_done: int) -> None:
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._files = files
        self._file = f"{FOLDER}/{job.spec.fingerprint}/events.out.tfevents.{time.time():.6f}.{uuid.uuid4().hex[:8]}"
        self._events = io.BytesIO()
        self._stored_bytes = 0
        self._has_warned = False
        self._writer: Any = RecordWriter(self._events)
        self._event_type: Any = event_pb2.Event
        self._record(file_version="brain.Event:2")
        # A killed run has written steps past its checkpoint, and the start of a session hides them.
        self._record(step=steps_done + 1, session_log={"status": "START"})
        self._flush()
        self._wandb = _start_wandb(job) if job.settings.wandb_project else None

    def add(self, step: int, values: Mapping[str, float]) -> None:
        self._record(step=step, summary={"value": [{"tag": tag, "simple_value": x} for tag, x in values.items()]})
        if self._wandb:
            self._wandb.log({"step": step, **values})
        if time.monotonic() - self._flushed > FLUSH_SECONDS:
            self._flush()

    def close(self) -> None:
        self._flush()
        if self._wandb:
            self._wandb.finish()

    def _record(self, **fields: Any) -> None:
        self._writer.write(self._event_type(wall_time=time.time(), **fields).SerializeToString())

    def _flush(self) -> None:
        try:
            if self._files.uri().startswith(S3_SCHEME):  # S3 can't append.
                self._files.write(self._file, self._events.getvalue())
            else:  # TensorBoard keeps the file open, so it must grow in place.
                self._append(Path(self._files.uri(self._file)))
        except (StoreError, OSError) as error:
            if not self._has_warned:
                logger.warning("TensorBoard's file is behind, and training goes on: %s", first_line(error))
            self._has_warned = True
        self._flushed = time.monotonic()

    def _append(self, path: Path) -> None:
        make_folder(path.parent)
        path.touch(0o660)
        with path.open("ab", buffering=0) as file:
            self._stored_bytes += file.write(self._events.getvalue()[self._stored_bytes :])


def _start_wandb(job: TrainingInputs) -> Any:
    import wandb

    try:
        run = wandb.init(
            project=job.settings.wandb_project,
            id=job.spec.fingerprint,
            resume="allow",
            config=job.spec.settings,
            settings=wandb.Settings(console="off", silent=True),
        )
    except wandb.Error as error:
        logger.warning("Training without Weights & Biases: %s", first_line(error))
        return None
    # Its own step can't go back to a checkpoint's.
    run.define_metric("*", step_metric="step")
    return run
